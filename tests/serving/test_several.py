"""A server of several named rewards."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
from typer.testing import CliRunner

import sidebranch
from sidebranch.api.several import load_rewards
from sidebranch.cli.app import app
from sidebranch.runtime import background, pacing
from sidebranch.serving import gate
from sidebranch.serving.names import ROUTE_NAMES, read_models
from sidebranch.verl import compute_score
from testing import reference, servers, tiny, traffic
from testing.waiting import wait_until

WORDS = tiny.WORDS[:3]
BODY = {"prompts": "river?", "responses": WORDS}


@pytest.fixture
def folders(checkpoint):
    return {"a": checkpoint(), "b": checkpoint(seed=1)}


@pytest.fixture
def rewards(folders):
    return load_rewards(folders, {"dtype": "float32"})


def expected(folder):
    return pytest.approx(reference.scalar_scores(folder, ["river?"] * len(WORDS), WORDS), abs=1e-4)


def test_the_path_or_the_model_picks_a_reward(serve, rewards, folders):
    server, tokenizer = serve(rewards), tiny.make_tokenizer()
    for name, folder in folders.items():
        for route in traffic.ROUTES:
            bodies = [traffic.request(route, tokenizer, "river?", word) for word in WORDS]
            assert [traffic.score_in(server.json(f"/{name}{route}", body)) for body in bodies] == expected(folder)
            assert [traffic.score_in(server.json(route, body | {"model": name})) for body in bodies] == expected(folder)
    assert server.json("/a/v1/score", BODY | {"model": "b"})["scores"] == expected(folders["a"])
    listed = server.json("/v1/models")["data"]
    assert [(each["id"], each["path"]) for each in listed] == [("a", "/a"), ("b", "/b")]


def test_a_request_that_picks_no_reward_is_told_the_names(serve, rewards):
    server = serve(rewards)
    for route, body in [
        *(("/v1/score", BODY | given) for given in ({}, {"model": "c"}, {"model": ["a"]}, {"model": ""})),
        ("/v1/score", ["a"]),
        ("/c/v1/score", BODY),
        ("/v1/completions", {"model": "a", "prompt": [5, 6], "max_tokens": 0, "prompt_logprobs": 0}),
    ]:
        reply = server.ask(route, body)
        assert (reply.status_code, reply.json()["error"]["message"][-14:]) == (404, "names are a, b"), (route, body)
    assert [server.ask("/v1/score", data=data).status_code for data in (b"{", b"\xff", b"[" * 10**5)] == [400] * 3
    with pytest.raises(sidebranch.InputError, match="add one of /a, /b"):
        sidebranch.load(server.url)


def test_trainers_reach_a_reward_by_its_url_with_the_key(serve, rewards, folders, monkeypatch):
    server = serve(rewards, api_key="secret")
    guarded = ["/b/v1/models", "/b/metrics", "/b/openapi.json", "/metrics", "/v1/models", "/c/health", "/a/b/health"]
    assert {server.ask(route).status_code for route in guarded} == {401}
    assert {server.ask(route, BODY | {"model": "b"}).status_code for route in ("/v1/score", "/b/v1/score")} == {401}
    assert {server.ask(route).status_code for route in ("/health", "/b/health")} == {200}
    monkeypatch.setenv("SIDEBRANCH_API_KEY", "secret")
    client = sidebranch.load(url := f"{server.url}/b")
    assert (client.describe().name, client.score("river?", WORDS)) == ("b", expected(folders["b"]))
    found = [compute_score("", word, None, {"prompt": "river?"}, model=url)["score"] for word in WORDS]
    assert found == expected(folders["b"])
    body = traffic.request("/get_reward", tiny.make_tokenizer(), "river?", WORDS[0])
    with requests.Session() as session:
        session.trust_env = False
        reply = session.post(url.replace("//", "//user:secret@") + "/get_reward", json=body)
    assert reply.json()["rewards"] == pytest.approx(found[:1], abs=1e-4)


def test_a_teacher_and_a_judge_on_one_model_keep_their_own_metrics(serve, checkpoint):
    model = checkpoint(head=False)
    judge = {"kind": "judge", "model": model, "criteria": {"only": "It is right."}, "min_mass": 0}
    recipes = {"judge": judge, "teacher": {"kind": "implicit", "model": model, "reference": "none"}}
    server = serve(load_rewards(recipes, {}))
    replies = {name: server.json("/v1/score", BODY | {"model": name}) for name in recipes}
    for name, reply in replies.items():
        scores = np.array(reply["scores"])
        for bound in ("-10.0", "-5.0", "0.0", "0.5", "1.0", "+Inf"):
            assert server.metric("sidebranch_scores_bucket", reward=name, le=bound) == sum(scores <= float(bound))
        assert server.metric("sidebranch_scores_sum", reward=name) == pytest.approx(scores.sum())
        assert server.metric("sidebranch_input_tokens_total", reward=name) == reply["usage"]["input_tokens"]
        assert server.metric("sidebranch_requests_total", reward=name, route="/v1/score", status="200") == 1
    [found] = sidebranch.load(f"{server.url}/teacher").log_probs([5, 6], [[7, 8]])
    reference.assert_log_probs(found, reference.language_model(model), [5, 6], [7, 8])
    assert [server.metric("sidebranch_responses_total", reward=name) for name in recipes] == [3, 4]
    assert "sidebranch_responses_total 3.0" in server.ask("/judge/metrics").text


def test_a_floor_is_left_out_of_the_scores(serve, scalar):
    server = serve(scalar)
    reply = server.json("/v1/score", BODY | {"responses": ["yes", "stone " * 9000], "allow_gaps": True})
    assert server.metric("sidebranch_scores_count") == 1
    assert server.metric("sidebranch_scores_sum") == pytest.approx(reply["scores"][0])


@pytest.mark.parametrize("full", ["queue", "bodies"])
def test_a_reward_that_is_full_holds_up_no_other(full, serve, rewards, folders, monkeypatch):
    """The stuck reward has also taken all the threads that it may have."""
    monkeypatch.setattr(background, "MOST_JOBS", 1)
    monkeypatch.setattr(gate, "_BODIES_HELD", 1)
    server = serve(rewards, **{"max_queue": 3} if full == "queue" else {"max_body": 1024})
    let, evaluate = threading.Event(), rewards["a"].evaluator.evaluate
    rewards["a"].evaluator.evaluate = lambda *arguments: let.wait(60) and evaluate(*arguments)
    large = BODY | {"prompts": "river " * 150, "model": "a"}
    with ThreadPoolExecutor() as threads:
        stuck = threads.submit(server.ask, "/v1/score", large)
        try:
            server.wait_for_queue(3)
            assert [server.ask(route, large).status_code for route in ("/v1/score", "/a/v1/score")] == [429] * 2
            assert server.ask("/v1/score", large | {"model": "b"}).status_code == 200
            assert server.json("/b/v1/score", BODY)["scores"] == expected(folders["b"])
        finally:
            let.set()
    assert stuck.result().status_code == 200


def test_requests_that_are_slow_to_prepare_do_not_pile_up(serve, rewards, folders, monkeypatch):
    """With waits of 0.01 s, 0.1 s and so on, a sixth request would start only after 100 s."""
    monkeypatch.setattr(pacing, "_FIRST_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(pacing, "_WAIT_GROWTH", 10)
    server, started = serve(rewards), []
    let, evaluate = threading.Event(), rewards["a"].evaluator.evaluate
    rewards["a"].evaluator.evaluate = lambda *given: started.append(1) or (let.wait(60) and evaluate(*given))
    with ThreadPoolExecutor(12) as threads:
        replies = [threads.submit(server.json, "/a/v1/score", BODY) for _ in range(12)]
        try:
            wait_until(lambda: len(started) >= 3)
            assert server.json("/b/v1/score", BODY)["scores"] == expected(folders["b"])
            time.sleep(0.3)
            assert len(started) <= 5
        finally:
            let.set()
    assert [reply.result()["scores"] for reply in replies] == [expected(folders["a"])] * 12


@pytest.mark.parametrize("prefix", ["", "async "])
def test_a_sums_slow_function_keeps_no_request_from_starting(prefix, serve, folders, tmp_path, monkeypatch):
    """The function returns only once all four requests have called it."""
    monkeypatch.setattr(pacing, "_FIRST_WAIT_SECONDS", 60)
    wait = "await asyncio.to_thread(MET.wait)" if prefix else "MET.wait()"
    (tmp_path / "slow.py").write_text(
        "import asyncio, threading\nMET = threading.Barrier(4, timeout=20)\n"
        f"{prefix}def meet(completions, **_):\n    {wait}\n    return [0.0] * len(completions)\n"
    )
    parts = {
        "model": {"kind": "scalar", "model": str(folders["a"])},
        "slow": {"kind": "function", "function": "slow.py:meet"},
    }
    recipe = tiny.write_recipe(tmp_path / "sum.toml", kind="sum", part=parts)
    server = serve(load_rewards({"a": recipe, "b": folders["b"]}, {"dtype": "float32"}))
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda _: server.json("/a/v1/score", BODY)["scores"], range(4)))
    assert replies == [expected(folders["a"])] * 4


def test_a_reward_that_dies_fails_no_request_of_another(serve, rewards, folders):
    def broken(*_):
        raise RuntimeError("bad kernel")

    server, let, evaluate = serve(rewards), threading.Event(), rewards["b"].evaluator.evaluate
    rewards["a"].engine.runners[0].forward = broken
    started = []
    rewards["b"].evaluator.evaluate = lambda *arguments: started.append(1) or (let.wait(60) and evaluate(*arguments))
    with ThreadPoolExecutor() as threads:
        under_way = threads.submit(server.json, "/b/v1/score", BODY)
        wait_until(lambda: started)
        status = server.ask("/a/v1/score", BODY).status_code
        let.set()
    assert (status, under_way.result()["scores"]) == (503, expected(folders["b"]))
    assert [server.ask(route).status_code for route in ("/a/health", "/b/health")] == [503, 200]
    assert "a: the engine has died: bad kernel" in server.ask("/health").text


def test_the_command_serves_named_models_and_recipes(folders, tmp_path):
    rule = tiny.write_recipe(tmp_path / "rule.toml", kind="reasoning")
    with servers.as_a_command(f"rm-1.b={folders['b']}", "--model", f"rule={rule}", "--memory-limit", "1GB") as server:
        assert sidebranch.load(f"{server.url}/rm-1.b").score("river?", WORDS) == expected(folders["b"])
        assert sidebranch.load(f"{server.url}/rule").score("river?", ["<think>a</think>b", "b"]).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model a=m --model m", "each must be NAME=MODEL"),
        ("--model a=m --model a=n", "'a' twice"),
        ("--model v1=m", "belongs to the server's routes"),
        ("--model runs/lr=1", "neither a path that exists nor NAME=MODEL"),
        ("--model a=", "neither a path"),
        ("--model a=m --name b", "--name has no effect"),
        ("--model a=m --model b=m --reference none", "--reference is for one model"),
    ],
)
def test_wrong_names_are_refused(flags, cause):
    result = CliRunner().invoke(app, ["serve", "--port", "0", *flags.split()])
    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr


def test_a_path_that_exists_is_not_split(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=1").mkdir()
    assert read_models(["lr=1"]) == {"": "lr=1"}
    assert read_models(["a=lr=1", "lr=2"]) == {"a": "lr=1", "lr": "2"}


def test_no_name_can_hide_a_route(serve, scalar):
    paths = [*serve(scalar).json("/openapi.json")["paths"], "/docs", "/openapi.json"]
    assert {path.split("/")[1] for path in paths} == set(ROUTE_NAMES)


def test_typed_questions_go_to_the_judge_that_is_named(serve, checkpoint):
    recipes = {
        name: {"kind": "judge", "model": checkpoint(head=False, seed=seed), "min_mass": 0}
        for seed, name in enumerate("ab")
    }
    server = serve(load_rewards(recipes, {}))
    body = {"state": "river", "questions": {"wet": {"type": "noul", "instructions": "Is it wet?"}}}
    alone = serve(sidebranch.load(recipes["b"])).json("/v1/systemone", body)["answers"]
    assert server.json("/b/v1/systemone", body)["answers"] == alone
    assert server.json("/v1/systemone", body | {"model": "b"})["answers"] == alone
    assert server.json("/v1/systemone", body | {"model": "a"})["answers"] != alone
