"""`/v1/score` with `turns`, and the client's `score_turns`."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sidebranch
from sidebranch.rewards.connection import Connection
from tests.rewards.odd_rows import LONG
from tests.rewards.test_turns import PROMPTS, ROLLOUTS, TOLERANCE, draw_rollout, result, said

BODY = {"prompts": PROMPTS, "responses": ROLLOUTS}


def against_the_longest(completions):
    return [len(each) - max(map(len, completions)) for each in completions]


@pytest.fixture(params=["scalar", "structural", "function"])
def reward(request, scalar, structural):
    recipes = {"structural": structural, "function": lambda: {"kind": "function", "function": against_the_longest}}
    return scalar if request.param == "scalar" else sidebranch.load(recipes[request.param]())


@pytest.fixture
def sent(monkeypatch):
    """The bodies that clients send."""
    bodies, ask = [], Connection.ask

    def watched(self, route, body=None, **options):
        bodies.extend([body.decode()] if body else [])
        return ask(self, route, body, **options)

    monkeypatch.setattr(Connection, "ask", watched)
    return bodies


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_turns_add_their_scores_and_change_nothing_else(reward, serve):
    server = serve(reward)
    plain, reply = (server.json("/v1/score", BODY | {"explain": True, "turns": turns}) for turns in (False, True))
    assert reply.keys() - plain.keys() == {"turn_scores"}
    assert reply["scores"] == pytest.approx(plain["scores"], abs=TOLERANCE, rel=0)
    for found, right in zip(reply["explanations"], plain["explanations"], strict=True):
        assert found["relative"] == pytest.approx(right["relative"], abs=1e-4)
        assert found["token_ids"] == right["token_ids"]
    for found, right in zip(reply["turn_scores"], reward.score_turns(PROMPTS, ROLLOUTS), strict=True):
        assert found == pytest.approx(right.tolist(), abs=TOLERANCE, rel=0)
    assert server.json("/v1/score", {"prompts": "?", "responses": [], "turns": True})["turn_scores"] == []


def test_a_turn_that_cannot_be_scored_is_named_or_gets_the_floor(checkpoint, serve):
    server = serve(sidebranch.load(checkpoint(), max_length=400, floor=-99))
    body = {"prompts": "?", "responses": [ROLLOUTS[0], [said("a"), result(LONG), said("b")], None], "turns": True}
    error = server.ask("/v1/score", body | {"responses": body["responses"][:2]}).json()["error"]
    assert (error["index"], error["message"][-8:]) == (1, "(turn 1)")
    reply = server.json("/v1/score", body | {"allow_gaps": True})
    assert [[value == -99 for value in row] for row in reply["turn_scores"]] == [[False] * 3, [False, True], [True]]
    assert (reply["scores"][1:], reply["unscored"]) == ([-99, -99], [1, 2])
    assert "gets the floor" in reply["warnings"][0]
    assert reply["warnings"][0].endswith("(turn 1)")


def test_cuts_count_against_the_servers_limits(scalar, serve):
    server, body = serve(scalar, max_queue=70, max_body=1 << 13), {"prompts": "?", "turns": True}
    many = server.ask("/v1/score", body | {"responses": [draw_rollout(0, turns=36, words=1)] * 2})
    assert (many.status_code, "72 turns, but --max-queue is 70" in many.text) == (413, True)
    large = server.ask("/v1/score", body | {"responses": [draw_rollout(0, turns=70, words=1)]})
    assert (large.status_code, "16 times the server's --max-body" in large.text) == (413, True)
    for cuts in ([[0, 1]], [[1, 0]], [[-1, 0]], [[0, 0]] * 71, [[0]], "a"):
        reply = server.ask("/v1/score", {"prompts": "?", "responses": ["a"], "rows": {"cuts": cuts}})
        assert reply.status_code in (400, 413)
    assert server.metric("sidebranch_input_tokens_total") == 0


def test_waiting_cuts_take_room_in_the_queue(held, serve):
    server = serve(held, max_queue=30)
    body = {"prompts": "?", "responses": [draw_rollout(0, turns=20, words=1)], "turns": True}
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(server.ask, "/v1/score", body)
        server.wait_for_queue(20)
        assert server.ask("/v1/score", body).status_code == 429
        held.let.release(100)
    assert first.result().status_code == 200


@pytest.mark.parametrize("is_function", [False, True])
def test_the_client_sends_each_rollout_once(is_function, scalar, serve, sent):
    reward = sidebranch.load({"kind": "function", "function": against_the_longest}) if is_function else scalar
    rollouts = [[said(f"<{number}>"), *draw_rollout(number, turns=6)[1:]] for number in range(5)]
    sidebranch.load(serve(reward, max_queue=16).url).score_turns("?", rollouts)
    assert [len(json.loads(body)["responses"]) for body in sent] == [2, 2, 1]
    assert ["".join(sent).count(f"<{number}>") for number in range(5)] == [1] * 5


@pytest.mark.parametrize("limits", [{"max_queue": 25}, {"max_body": 1 << 13}])
def test_the_client_divides_a_rollout_whose_cuts_are_over_a_limit(limits, serve, sent):
    def count(completions):
        return list(map(len, completions))

    remote = sidebranch.load(serve(sidebranch.load({"kind": "function", "function": count}), **limits).url)
    [found] = remote.score_turns("?", [draw_rollout(0, turns=70, words=1)])
    np.testing.assert_array_equal(found, range(1, 140, 2))
    assert len(sent) > 1
