"""OpenRLHF sends each prompt as it was given, and a query that was cut, tokenised and decoded."""

import pytest
from tokenizers import normalizers

import sidebranch
from sidebranch.serving.splitting import find_response
from testing import reference, tiny

MARKER = f"{tiny.END}{tiny.START}assistant\n"
QUESTION = "Is the ﬁrst café by the river, or the cafe\u0301 under the Stone? 你好"
OPENING = f"{tiny.BOS}{tiny.START}user\n{QUESTION}{MARKER}"
TWO_TURNS = f"{tiny.BOS}{tiny.START}user\nHello{MARKER}Yes?{tiny.END}{tiny.START}user\n{QUESTION}{MARKER}"


@pytest.mark.parametrize("normalizer", [None, normalizers.NFC(), normalizers.NFKC(), normalizers.Lowercase()], ids=str)
@pytest.mark.parametrize("prompt", [OPENING, TWO_TURNS, f"{OPENING}<think>\n"], ids=["one turn", "two", "prefilled"])
def test_the_response_is_found_after_every_cut_even_if_it_holds_a_marker(prompt, normalizer):
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizer
    ids = tokenizer(prompt)["input_ids"]
    for response in ("yes", "\n yes", f"no{MARKER}yes", ""):
        for cut in range(len(tokenizer(prompt.rpartition(MARKER)[0])["input_ids"]) + 2):
            query = tokenizer.decode(ids[cut:]) + response
            assert query[find_response(query, prompt, MARKER) :] == response, cut


def test_the_marker_decides_where_the_prompt_cannot():
    for prompt in ("", QUESTION, "another text"):
        assert find_response(f"{TWO_TURNS}yes", prompt, MARKER) == len(TWO_TURNS)
    assert find_response(f"{OPENING}no{MARKER}yes", QUESTION, MARKER) == len(OPENING)
    assert find_response(f"{OPENING}yes", QUESTION, "") is None


def test_models_read_a_cut_or_normalised_query_as_it_is_with_the_turn_finished(serve, scalar, checkpoint):
    tokenizer, policy = tiny.make_tokenizer(), checkpoint(head=False)
    dpo = sidebranch.load(policy, reference="none", dtype="float32")
    copies = [tiny.BOS + OPENING[30:], normalizers.NFKC().normalize_str(OPENING)]
    whole = [tokenizer(f"{copy}yes{tiny.END}")["input_ids"] for copy in copies]
    body = {"query": [f"{copy.removeprefix(tiny.BOS)}yes" for copy in copies], "prompts": [OPENING] * 2}
    right = reference.head_values(checkpoint(), whole)
    assert serve(scalar).json("/get_reward", body)["rewards"] == pytest.approx(right, abs=1e-4)
    length = len(tokenizer(f"yes{tiny.END}")["input_ids"])
    right = [values[-length:].mean() for values in reference.log_probs(policy, whole)]
    assert serve(dpo).json("/get_reward", body)["rewards"] == pytest.approx(right, abs=1e-4)


def test_a_rule_reads_what_follows_a_cut_prompt_and_its_open_reasoning(serve):
    prompt = f"{tiny.START}user\nWrite <answer>7</answer> or so{MARKER}<think>\n"
    responses = ["8?</think><answer>7</answer>", "<answer>7</answer>", "7</think>"]
    body = {"query": [prompt[15:] + each + tiny.END for each in responses], "prompts": [prompt] * 3}
    reply = serve(sidebranch.load({"kind": "answer"})).json("/get_reward", body | {"labels": [["7", "seven"]] * 3})
    assert reply["rewards"] == [1, 0, 0]
