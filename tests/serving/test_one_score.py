"""A chat has one score, whichever way it comes in. The right one is what transformers gives for its rendering."""

import asyncio
import json

import pytest
from transformers import AutoTokenizer
from typer.testing import CliRunner

import sidebranch
from sidebranch import verl
from sidebranch.cli.app import app
from testing import reference, tiny

TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Leith"}}}
QUESTION = [{"role": "user", "content": "When is high tide?"}]
AFTER_A_CALL = [*QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "7"}]
CHATS = {
    "plain": (QUESTION, "At seven.", {}),
    "reasoning": (QUESTION, "<think>\nThe moon is up.\n</think>\n\nAt seven.", {}),
    "tools and variables": (AFTER_A_CALL, "At seven.", {"tools": TOOLS, "chat_template_kwargs": {"tone": "Be brief."}}),
    "no thinking": (QUESTION, "At seven.", {"chat_template_kwargs": {"enable_thinking": False}}),
}


@pytest.mark.parametrize("name", CHATS)
def test_a_chat_has_one_score_through_every_front_end(name, qwen_like, serve, tmp_path):
    prompt, response, fields = CHATS[name]
    tokenizer, chat = AutoTokenizer.from_pretrained(qwen_like), [*prompt, {"role": "assistant", "content": response}]
    variables = {"tools": fields.get("tools"), "tokenize": False, **fields.get("chat_template_kwargs", {})}
    text = tokenizer.apply_chat_template(chat, **variables)
    opening = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, **variables)
    [right] = reference.head_values(qwen_like, [tokenizer(text, add_special_tokens=False)["input_ids"]])

    options = {"model": str(qwen_like), "dtype": "float32"}
    reward, columns = sidebranch.load(**options), {key: [value] for key, value in fields.items()}
    server, raw = serve(sidebranch.load(**options)), {"use_activation": False}

    def command(verb, **record):
        (path := tmp_path / f"{verb}.jsonl").write_text(json.dumps({"prompt": prompt, **record, **fields}))
        result = CliRunner().invoke(app, [verb, str(path), "--model", str(qwen_like), "--dtype", "float32"])
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    def rollout(query):
        return server.json("/get_reward", {"query": [query], "prompts": [opening], "labels": [None]})["rewards"][0]

    sample = "set", response, None, {"prompt": prompt, **fields}
    scores = {
        "score": reward.score(prompt, [response], columns=columns)[0],
        "TRL": reward(prompts=[prompt], completions=[chat[-1:]], **columns)[0],
        "the client": sidebranch.load(server.url).score(prompt, [response], columns=columns)[0],
        "the score command": command("score", response=response)["score"],
        "the rerank command": command("rerank", responses=[response])["scores"][0],
        "/v1/score": server.json("/v1/score", {"prompts": prompt, "responses": [response], **fields})["scores"][0],
        "/get_reward": rollout(opening + response + tiny.END),
        "/get_reward, stopped before EOS": rollout(opening + response),
        "/get_reward, padded": rollout(opening + response + tiny.END + tiny.PAD * 3),
        "/classify, messages": server.json("/classify", {"messages": chat, **fields, **raw})["data"][0]["probs"][0],
        "/classify, input": server.json("/classify", {"input": text, **raw})["data"][0]["probs"][0],
        "verl": verl.compute_score(*sample, **options)["score"],
        "verl, awaited": asyncio.run(verl.compute_score_async(*sample, model=server.url))["score"],
    }
    assert scores == pytest.approx(dict.fromkeys(scores, right), abs=1e-4)
