"""Other APIs' forms of a chat pass through every route that takes chats, and score as the plain form does."""

import pytest

import sidebranch
from tests.text.test_forms import ASK, FORMS, PLAIN, says


@pytest.fixture
def reward(qwen_like):
    return sidebranch.load(qwen_like, dtype="float32")


@pytest.mark.parametrize("form", FORMS)
def test_a_form_scores_as_its_plain_form(form, reward, serve):
    server, rollout = serve(reward), FORMS[form][0]
    [turns] = reward.score_turns(ASK, [PLAIN])
    reply = server.json("/v1/score", {"prompts": ASK, "responses": [rollout], "turns": True})
    assert reply["turn_scores"] == [pytest.approx(turns.tolist(), abs=1e-5)]
    [classified] = server.json("/classify", {"messages": [*ASK, *rollout], "use_activation": False})["data"]
    assert classified["probs"] == pytest.approx([turns[-1]], abs=1e-5)
    query = [*ASK, *rollout, says("And tomorrow?", "user")]
    [ranked] = server.json("/v1/rerank", {"query": query, "documents": ["No."]})["results"]
    assert [ranked["relevance_score"]] == pytest.approx(reward.score([*ASK, *PLAIN, query[-1]], ["No."]), abs=1e-5)


def test_one_message_is_a_prompt_a_response_or_a_query(reward, serve):
    server, right = serve(reward), pytest.approx(reward.score(ASK, ["Yes.", "No."]).tolist(), abs=1e-5)
    choices = [says(text, refusal=None, annotations=[]) for text in ("Yes.", "No.")]
    assert server.json("/v1/score", {"prompts": ASK[0], "responses": choices})["scores"] == right
    ranked = server.json("/v1/rerank", {"query": ASK[0], "documents": ["Yes.", "No."]})["results"]
    assert [each["relevance_score"] for each in sorted(ranked, key=lambda each: each["index"])] == right


@pytest.mark.parametrize(
    ("query", "cause"),
    [([], "empty list"), (["a", "b"], "message 0 of query"), ([1, 2], "message 0 of query"), (ASK * 10_001, "turns")],
)
def test_a_query_that_is_no_chat_is_refused(query, cause, scalar, serve):
    reply = serve(scalar).ask("/v1/rerank", {"query": query, "documents": ["a"]})
    assert (reply.status_code, cause in reply.text) == (400, True)
