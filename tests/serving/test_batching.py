import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import sidebranch
from testing import reference, tiny, traffic
from testing.waiting import wait_until

LONG = [f"{number} " + "stone " * 40 for number in range(400)]


def body(*responses):
    return {"prompts": "river?", "responses": list(responses)}


def behind_a_held_step(server, held, bodies, submitted):
    """Returns the replies to requests that all arrive during one step, and of which `submitted` responses are good."""
    with ThreadPoolExecutor(1 + len(bodies)) as threads:
        threads.submit(server.ask, "/v1/score", body("first"))
        wait_until(lambda: held.plans)
        replies = [threads.submit(server.ask, "/v1/score", each) for each in bodies]
        wait_until(lambda: len(held.submitted) == 1 + submitted)
        held.let.release(10_000)
        return [reply.result() for reply in replies]


@pytest.mark.parametrize("route", ["/v1/score", "/get_reward", "/classify"])
def test_a_group_that_arrives_one_sample_at_a_time_computes_its_prompt_once(route, serve, scalar):
    server, tokenizer, prompt = serve(scalar), tiny.make_tokenizer(), tiny.text(random.Random(0), 100)
    for response in tiny.WORDS[:8]:
        server.json(route, traffic.request(route, tokenizer, prompt, response))
    distinct = reference.distinct_tokens(reference.chat_ids(tokenizer, prompt, word) for word in tiny.WORDS[:8])
    assert distinct <= server.metric("sidebranch_computed_tokens_total") <= 1.02 * distinct
    assert server.metric("sidebranch_input_tokens_total") > 6 * distinct


def test_waiting_requests_join_one_step_and_a_bad_one_fails_alone(serve, held, checkpoint):
    server, words = serve(held), tiny.WORDS[:6]
    *good, bad = behind_a_held_step(server, held, [*map(body, words), body("fine", "stone " * 9000)], submitted=6)
    assert [len(plan.read_rows) for plan in held.plans] == [1, 6]
    right = reference.scalar_scores(checkpoint(), ["river?"] * 6, words)
    assert [reply.json()["scores"][0] for reply in good] == pytest.approx(right, abs=1e-4)
    assert (bad.status_code, bad.json()["error"]["index"]) == (400, 1)
    lengths = [len(reference.chat_ids(tiny.make_tokenizer(), "river?", word)) for word in words]
    assert [reply.json()["usage"]["input_tokens"] for reply in good] == lengths
    assert sum(reply.json()["usage"]["computed_tokens"] for reply in good) == len(held.plans[1].tokens)


def test_a_short_request_does_not_wait_for_a_long_one(serve, held, checkpoint):
    server = serve(held)
    with ThreadPoolExecutor(2) as threads:
        long = threads.submit(server.json, "/v1/score", body(*LONG))
        wait_until(lambda: held.plans)
        short = threads.submit(server.json, "/v1/score", body("short"))
        wait_until(lambda: len(held.submitted) == len(LONG) + 1)
        held.let.release(2)
        assert len(short.result(60)["scores"]) == 1
        assert not long.done()
        held.let.release(10_000)
    right = reference.scalar_scores(checkpoint(), ["river?"] * 8, LONG[::50])
    assert long.result()["scores"][::50] == pytest.approx(right, abs=1e-4)


def test_a_dropped_connection_cancels_its_work(serve, held):
    server = serve(held)
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(traffic.raw("/v1/score", json.dumps(body(*LONG)).encode()))
        wait_until(lambda: held.plans)
    server.wait_for_queue(0)
    held.let.release(10_000)
    server.json("/v1/score", body("next"))
    assert [len(plan.read_rows) for plan in held.plans[1:]] == [1]
    assert server.metric("sidebranch_requests_total", status="499") == 1


def test_a_request_that_breaks_a_step_fails_alone(serve, held):
    [runner], [poison] = held.engine.runners, tiny.make_tokenizer()("~")["input_ids"]
    forward = runner.forward

    def fragile(plan, inputs):
        if poison in plan.tokens:
            raise RuntimeError("out of memory")
        return forward(plan, inputs)

    runner.forward, server = fragile, serve(held)
    replies = behind_a_held_step(server, held, [body("yes"), body("~"), body("no")], submitted=3)
    assert [reply.status_code for reply in replies] == [200, 500, 200]
    assert "out of memory" in replies[1].text
    assert server.ask("/health").status_code == 200


def test_health_says_when_the_engine_has_died(serve, scalar, monkeypatch):
    def broken(*_):
        raise RuntimeError("CUDA error: an illegal memory access")

    server = serve(scalar)
    monkeypatch.setattr(scalar.engine.runners[0], "forward", broken)
    for reply in server.ask("/v1/score", body("a")), server.ask("/health"), server.ask("/v1/score", body("b")):
        assert reply.status_code == 503
        assert "the engine has died: CUDA error" in reply.text


@pytest.mark.parametrize("kind", ["scalar", "critique"])
def test_mixed_traffic_gets_its_own_replies_and_loses_no_slot(kind, serve, checkpoint, critique):
    model = checkpoint() if kind == "scalar" else critique(max_new_tokens=3)
    reward, library = sidebranch.load(model, dtype="float32"), sidebranch.load(model, dtype="float32")
    routes = traffic.ROUTES if kind == "scalar" else ["/v1/score", "/v1/rerank"]
    server = serve(reward, max_body=traffic.MAX_BODY)
    statuses = traffic.send_mixed(server, library, routes, count=300, seed=0)
    assert statuses.keys() == {200, 400, 413, None}
    traffic.assert_no_slot_is_lost(server, reward)
