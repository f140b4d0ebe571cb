import asyncio
import json

import aiohttp
import numpy as np
import pytest
import torch
from tokenizers import processors

import sidebranch
from testing import reference, tiny

PROMPTS, RESPONSES = tiny.candidates(prompts=2, responses=2)
TOKENIZER = tiny.make_tokenizer()
CHATS = [
    [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    for prompt, response in zip(PROMPTS, RESPONSES, strict=True)
]
TEXTS = [TOKENIZER.apply_chat_template(chat, tokenize=False) for chat in CHATS]
OPENINGS = [TOKENIZER.apply_chat_template(chat[:1], tokenize=False, add_generation_prompt=True) for chat in CHATS]
RAW = {"use_activation": False}


@pytest.fixture
def expected(checkpoint):
    return reference.scalar_scores(checkpoint(), PROMPTS, RESPONSES)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def probs(reply):
    return [item["probs"][-1] for item in reply["data"]]


def test_each_route_gives_the_scores_of_transformers(serve, scalar, expected):
    server = serve(scalar)
    assert_close(server.json("/v1/score", {"prompts": PROMPTS, "responses": RESPONSES})["scores"], expected)
    assert_close(
        server.json("/v1/score", {"prompts": CHATS[0][:1], "responses": [CHATS[0][1:]]})["scores"], expected[:1]
    )
    assert_close(server.json("/get_reward", {"query": TEXTS, "prompts": OPENINGS, "labels": []})["rewards"], expected)
    assert_close(server.json("/get_reward", {"query": TEXTS})["scores"], expected)
    assert_close(probs(server.json("/classify", {"input": TEXTS, **RAW})), expected)
    assert_close(probs(server.json("/classify", {"messages": CHATS[0], **RAW})), expected[:1])
    assert_close([item["data"][-1] for item in server.json("/pooling", {"input": TEXTS, **RAW})["data"]], expected)
    assert server.json("/v1/score", {"prompts": [], "responses": []})["scores"] == []


def test_vllms_forms_its_default_sigmoid_and_its_usage(serve, scalar, expected):
    server = serve(scalar)
    [model] = [item["id"] for item in server.json("/v1/models")["data"]]
    assert_close(
        probs(server.json("/classify", {"model": model, "input": TEXTS[0], "activation": False})), expected[:1]
    )
    reply = server.json("/classify", {"model": "any", "input": TEXTS, "priority": 0, "truncate_prompt_tokens": -1})
    assert_close(probs(reply), torch.tensor(expected).sigmoid())
    assert [item["index"] for item in reply["data"]] == list(range(len(TEXTS)))
    assert reply["usage"]["prompt_tokens"] == sum(len(TOKENIZER(text)["input_ids"]) for text in TEXTS)


def test_rerank_gives_the_best_first(serve, scalar, checkpoint):
    documents, server = ["yes", "no", "maybe \ud83d", "yes"], serve(scalar)
    expected = reference.scalar_scores(checkpoint(), ["river?"] * 4, ["yes", "no", "maybe \ufffd", "yes"])
    results = server.json("/v1/rerank", {"query": "river?", "documents": documents, "top_n": 0})["results"]
    assert [result["index"] for result in results] == np.argsort(-expected, kind="stable").tolist()
    assert_close([result["relevance_score"] for result in results], sorted(expected, reverse=True))
    assert all(result["document"]["text"] == documents[result["index"]] for result in results)
    body = {
        "query": "river?",
        "documents": [{"text": text} for text in documents],
        "top_n": 1,
        "return_documents": False,
    }
    [best] = server.json("/v1/rerank", body)["results"]
    assert best == {"index": expected.argmax(), "relevance_score": pytest.approx(expected.max(), abs=1e-4)}


@pytest.mark.parametrize("tokenizer_adds_it", [False, True])
@pytest.mark.parametrize("given", [0, 1, 2])
def test_templated_text_is_read_with_exactly_one_bos(given, tokenizer_adds_it, serve, expected, tmp_path):
    tokenizer = tiny.make_tokenizer()
    adding = processors.TemplateProcessing(f"{tiny.BOS} $A", special_tokens=[(tiny.BOS, tokenizer.bos_token_id)])
    if tokenizer_adds_it:
        tokenizer.backend_tokenizer.post_processor = adding
    server = serve(sidebranch.load(tiny.save(tmp_path, tiny.make_model(), tokenizer), dtype="float32"))
    texts = [tiny.BOS * given + text.removeprefix(tiny.BOS) for text in TEXTS]
    assert_close(probs(server.json("/classify", {"input": texts, **RAW})), expected)
    assert_close(server.json("/get_reward", {"query": texts})["rewards"], expected)


def test_openrlhfs_client_with_a_key_in_its_url(serve, scalar, expected):
    url = serve(scalar, api_key="secret").url.replace("//", "//anyone:secret@") + "/get_reward"

    async def post(query, prompts, labels):
        payload = {"query": query, "prompts": prompts, "labels": labels}
        async with aiohttp.ClientSession() as session, session.post(url, json=payload) as reply:
            reply.raise_for_status()
            return await reply.json()

    reply = asyncio.run(post(TEXTS[:1], OPENINGS[:1], [None]))
    assert_close(torch.tensor([reply["rewards"]]).flatten(), expected[:1])
    assert asyncio.run(post([], [], [])) == {
        "rewards": [],
        "scores": [],
        "extra_logs": {"unscored": 0, "truncated": 0, "warned": 0},
    }


def test_dpo_on_templated_text_scores_the_response_alone(serve, checkpoint):
    reward = sidebranch.load(checkpoint(head=False), reference=checkpoint(head=False, seed=1), dtype="float32")
    policy, base = (
        np.array([log_probs.sum() for log_probs in reference.response_log_probs(folder, TOKENIZER, PROMPTS, RESPONSES)])
        for folder in (checkpoint(head=False), checkpoint(head=False, seed=1))
    )
    reply = serve(reward).json("/get_reward", {"query": TEXTS, "prompts": OPENINGS, "labels": []})
    np.testing.assert_allclose(reply["rewards"], policy - base, atol=1e-3)
    assert reply["extra_logs"]["policy"] == pytest.approx(policy.mean(), abs=1e-3)


def test_labels_are_columns_and_rules_see_neither_the_prompt_nor_the_end_of_turn(serve, recipe, four_parts):
    opening = "<|im_start|>user\nUse <answer>these</answer> tags<|im_end|>\n<|im_start|>assistant\n"
    responses = ["42<|im_end|>\n" + "<|endoftext|><pad>" * 20, "<answer>7</answer></s>", "41<|im_end|>"]
    body = {"query": [opening + response for response in responses], "prompts": [opening] * 3}
    rule = tiny.write_recipe(four_parts.with_name("rule.toml"), kind="answer")
    assert serve(sidebranch.load(rule)).json("/get_reward", body | {"labels": [42, "7", "42"]})["rewards"] == [1, 1, 0]

    server, labels = serve(sidebranch.load(four_parts)), [{"answer": 7, "explanation": "stone"}] * 3
    assert server.json("/get_reward", body | {"labels": labels})["extra_logs"]["correct"] == pytest.approx(1 / 3)
    assert "must be an object with the columns" in server.ask("/get_reward", body | {"labels": [1, 2, 3]}).text


def test_a_cross_encoder_reads_a_pair_on_rerank_and_one_text_on_classify(serve, tmp_path):
    tokenizer, model = tiny.make_pair_tokenizer(), tiny.make_encoder(head=True)
    server = serve(sidebranch.load(tiny.save(tmp_path, model, tokenizer), dtype="float32"))
    pair, single = (
        model(**tokenizer(*texts, return_tensors="pt")).logits.item() for texts in (("river", "yes"), ("no",))
    )
    assert_close(
        server.json("/v1/rerank", {"query": "river", "documents": ["yes"]})["results"][0]["relevance_score"], pair
    )
    assert_close(probs(server.json("/classify", {"input": "no", **RAW})), [single])


def test_a_route_that_a_reward_cannot_serve_says_why(serve, structural, checkpoint, four_parts):
    writer, rules = serve(sidebranch.load(structural())), serve(sidebranch.load(four_parts))
    dpo = serve(sidebranch.load(checkpoint(head=False), reference="none"))
    for server, route, body, cause in [
        (writer, "/get_reward", {"query": TEXTS, "prompts": OPENINGS}, "cannot score templated text"),
        (writer, "/pooling", {"input": TEXTS}, "cannot score templated text"),
        (dpo, "/classify", {"input": "no marker"}, "where the response starts"),
        (dpo, "/get_reward", {"query": ["no marker"], "prompts": ["another"]}, "start with its templated prompt"),
        (dpo, "/score", {"text_1": "a", "text_2": "b"}, "use_activation: false"),
        (dpo, "/classify", {"messages": CHATS[0]}, "use_activation: false"),
        (rules, "/v1/rerank", {"query": "a", "documents": ["b"]}, "needs the column 'explanation'"),
        (rules, "/v1/score", {"prompts": "a", "responses": ["b"]}, "needs the column 'explanation'"),
    ]:
        reply = server.ask(route, body)
        assert reply.status_code == 400
        assert cause in reply.json()["error"]["message"]


def test_a_bad_request_gets_a_4xx_that_names_the_cause(serve, scalar):
    server, as_json = serve(scalar), {"Content-Type": "application/json"}
    deep = '{"responses": ["a"], "prompts": [{"role": "user", "content": "a", "x": %s}]}' % ("[" * 700 + "]" * 700)
    for route, body, status, cause in [
        ("/v1/score", {"prompts": "a"}, 400, "responses: Field required"),
        ("/v1/score", {"prompts": "a", "responses": "b"}, 400, "responses must be a list"),
        ("/v1/score", {"prompts": ["a"], "responses": ["b", "c"]}, 400, "1 prompts for 2 responses"),
        ("/v1/score", {"prompts": "a", "responses": ["b", None]}, 400, "response 1: it must be a string"),
        ("/v1/score", {"prompts": "a", "responses": ["b", "stone " * 9000]}, 400, "response 1: with its prompt it has"),
        ("/v1/score", {"prompts": "a", "responses": [], "explian": True}, 400, "unknown field 'explian'"),
        ("/v1/score", '{"prompts": ', 400, "not JSON"),
        ("/v1/score", deep, 400, "nested too deeply"),
        ("/v1/score", "[" * 100_000, 400, "parsing the body"),
        ("/classify", {"input": [1, 2]}, 400, "token ids are not taken"),
        ("/classify", {"input": "stone " * 9000}, 400, "pass --overflow truncate"),
        ("/classify", {"input": "a", "truncate_prompt_tokens": 5}, 400, "truncate_prompt_tokens is not supported"),
        ("/classify", {"messages": CHATS[0][:1]}, 400, "end in an assistant turn"),
        ("/pooling", {"input": "a", "task": "embed"}, 400, "task: Input should be 'classify'"),
        ("/get_reward", {"query": TEXTS, "prompts": OPENINGS[:1]}, 400, "prompts has 1"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, 400, "top_n"),
        ("/v2/score", {}, 404, "Not Found"),
    ]:
        reply = server.ask(route, data=body if isinstance(body, str) else json.dumps(body), headers=as_json)
        assert (reply.status_code, cause in reply.json()["error"]["message"]) == (status, True), reply.text
    assert server.ask("/v1/score", data={"prompts": "a"}).status_code == 415
    assert server.json("/health") == {"status": "ok"}


def test_a_gap_is_null_only_if_the_request_allows_it(serve):
    parts = {"right": {"kind": "answer"}, "thinks": {"kind": "reasoning"}}
    responses, columns = ["<think>a</think><answer>7</answer>"] * 2, {"answer": [None, ["8", 7]]}
    body = {"prompts": "?", "responses": responses, "columns": columns}
    for recipe, right in ((parts["right"], [None, 1]), ({"kind": "sum", "part": parts}, [1, 2])):
        server = serve(sidebranch.load(recipe))
        assert "response 0: has no value in the column 'answer'" in server.ask("/v1/score", body).text
        reply = server.json("/v1/score", body | {"allow_gaps": True, "explain": True})
        assert reply["scores"] == [each["score"] for each in reply["explanations"]] == right
        assert sidebranch.load(server.url)(["?"] * 2, responses, **columns) == right


def test_warnings_reach_every_caller(serve, scalar):
    server, tools = serve(scalar), ["a hammer"]
    [warning] = server.json("/v1/score", {"prompts": "a", "responses": ["b"], "tools": tools})["warnings"]
    assert "'tools' holds no tool schemas" in warning
    with pytest.warns(UserWarning, match=warning):
        sidebranch.load(server.url).score("a", ["b"], columns={"tools": [tools]})
    assert server.json("/v1/score", {"prompts": "a", "responses": ["b"]})["warnings"] == []


def test_a_group_that_is_scored_in_pieces_keeps_its_order_and_its_indices(serve, scalar, expected, monkeypatch):
    monkeypatch.setattr("sidebranch.serving.engines._MOST_CANDIDATES", 2)
    server = serve(scalar)
    assert_close(server.json("/v1/score", {"prompts": PROMPTS, "responses": RESPONSES})["scores"], expected)
    responses = [*RESPONSES[:5], "stone " * 2000, *RESPONSES[6:]]
    assert server.ask("/v1/score", {"prompts": PROMPTS, "responses": responses}).json()["error"]["index"] == 5
