import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from typer.testing import CliRunner

import sidebranch
from sidebranch.cli.app import app
from sidebranch.rewards.wire import MOST_MARKS
from sidebranch.serving import bodies, calls, gate
from testing import reference, servers, traffic
from testing.waiting import wait_until

GOOD = {"prompts": "river?", "responses": ["yes"]}


def test_a_key_guards_all_but_health(serve, scalar):
    server = serve(scalar, api_key="secret")
    assert server.ask("/health").status_code == 200
    for route, body in [("/v1/score", GOOD), *((path, None) for path in ("/v1/models", "/metrics", "/openapi.json"))]:
        for wrong in ["", "Bearer", "Bearer secre", "Bearer sécret", "secret", "Basic !", "Basic é"]:
            assert server.ask(route, body, headers={"Authorization": wrong}).status_code == 401
        assert server.ask(route, body, headers={"Authorization": "bearer secret"}).status_code == 200


def test_bodies_are_bounded_with_or_without_a_length(serve, scalar):
    server = serve(scalar, max_body=2000)
    for data in (b" " * 2001, iter([b" " * 1000] * 3)):
        reply = server.ask("/v1/score", data=data)
        assert (reply.status_code, "over 2,000 bytes" in reply.text) == (413, True)
    fitting = json.dumps(GOOD).ljust(2000)
    assert server.ask("/v1/score", data=fitting, headers={"Content-Type": "application/json"}).status_code == 200


def test_stalled_uploads_are_bounded_and_then_dropped(serve, scalar, monkeypatch):
    monkeypatch.setattr(gate, "_BODIES_HELD", 1)
    server = serve(scalar, max_body=2000)
    with socket.create_connection(("127.0.0.1", server.port)) as stalled:
        stalled.sendall(traffic.raw("/v1/score", b" " * 2000)[:-10])
        wait_until(lambda: server.ask("/v1/score", GOOD).status_code == 429)
        monkeypatch.setattr(gate, "_SILENT_SECONDS", 0.01)
        stalled.sendall(b" ")
        assert stalled.recv(100).startswith(b"HTTP/1.1 408")
    monkeypatch.undo()
    assert server.ask("/v1/score", GOOD).status_code == 200


def test_the_queue_is_bounded(serve, held):
    server = serve(held, max_queue=3)
    assert server.ask("/v1/score", GOOD | {"responses": ["a"] * 4}).status_code == 413
    with ThreadPoolExecutor() as threads:
        first = threads.submit(server.ask, "/v1/score", GOOD | {"responses": ["a"] * 3})
        server.wait_for_queue(3)
        full = server.ask("/v1/score", GOOD)
        held.let.release(10)
    assert (full.status_code, int(full.headers["Retry-After"])) == (429, 1)
    assert first.result().status_code == server.ask("/v1/score", GOOD).status_code == 200


def test_a_long_request_that_fills_the_queue_leaves_room_for_a_short_one(serve, held):
    server, long = serve(held, max_queue=40), GOOD | {"responses": ["a"] * 40}
    with ThreadPoolExecutor() as threads:
        threads.submit(server.ask, "/v1/score", long)
        server.wait_for_queue(40)
        assert server.ask("/v1/score", long).status_code == 429
        short = threads.submit(server.ask, "/v1/score", GOOD)
        server.wait_for_queue(41)
        held.let.release(100)
    assert short.result().status_code == 200


def test_a_short_request_leaves_room_for_one_that_fills_the_queue(serve, held):
    server = serve(held, max_queue=40)
    with ThreadPoolExecutor() as threads:
        threads.submit(server.ask, "/v1/score", GOOD)
        server.wait_for_queue(1)
        long = threads.submit(server.ask, "/v1/score", GOOD | {"responses": ["a"] * 40})
        wait_until(lambda: long.done() or server.metric("sidebranch_waiting_responses") == 41)
        held.let.release(100)
    assert long.result().status_code == 200


def test_too_many_variables_are_refused(serve, scalar):
    variables = json.dumps(dict.fromkeys(range(1001), 1))
    reply = serve(scalar).ask("/v1/score", GOOD | {"chat_template_kwargs": variables})
    assert (reply.status_code, "response 0: it has 1,001 variables" in reply.text) == (400, True)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_no_undocumented_reply(serve, scalar, tmp_path):
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    flags = ["--checks", checks, "--max-examples", "40", "--seed", "0", "--phases", "coverage,fuzzing"]
    flags += ["--exclude-path", "/rerank", "--exclude-path", "/v2/rerank"]  # These are /v1/rerank by other names.
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{serve(scalar).url}/openapi.json", *flags]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"no_proxy": "*"})
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Tested: 14" in result.stdout


# Its engine waits for a line of input before its first step.
HELD = """
from functools import cache
from sidebranch.cli import app
from sidebranch.runtime.engine import Engine
step, wait = Engine.step, cache(input)
Engine.step = lambda engine: (wait(), step(engine))
app.main()
"""


def test_the_command_takes_its_key_from_the_environment_and_drains_on_sigterm(checkpoint):
    options = {"program": ("-c", HELD), "stdin": subprocess.PIPE, "env": os.environ | {"SIDEBRANCH_API_KEY": "secret"}}
    key = {"Authorization": "Bearer secret"}

    def is_refusing():
        try:
            return not server.ask("/health")
        except requests.ConnectionError:
            return True

    with servers.as_a_command(checkpoint(), "--dtype", "float32", **options) as server, ThreadPoolExecutor() as threads:
        assert server.ask("/v1/score", GOOD).status_code == 401
        reply = threads.submit(server.ask, "/v1/score", GOOD, headers=key)
        wait_until(lambda: "waiting_responses 1" in server.ask("/metrics", headers=key).text)
        server.process.send_signal(signal.SIGTERM)
        wait_until(is_refusing)
        print(file=server.process.stdin, flush=True)
        right = reference.scalar_scores(checkpoint(), ["river?"], ["yes"])
        assert reply.result().json()["scores"] == pytest.approx(right, abs=1e-4)
        assert server.process.wait(60) == 0


def test_a_wrong_start_is_refused_with_its_cause():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, cause in [
            (["--port", taken.getsockname()[1]], "Address already in use"),
            (["--api-key", ""], "not empty"),
            (["--port", 0], "absent"),
            (["--ray-address", "auto"], "needs --replicas"),
        ]:
            result = CliRunner().invoke(app, ["serve", "--model", "./absent", *map(str, flags)])
            assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr


def test_a_chat_with_too_many_turns_is_refused_before_it_is_read(serve):
    server, turn = serve(sidebranch.load({"kind": "reasoning"})), {"role": "assistant", "content": "a"}
    too_long = [turn] * bodies.MAX_TURNS + [{}]  # Reading it would find its last turn at fault.
    for route, body, cause in [
        ("/v1/score", GOOD | {"prompts": too_long}, "response 0: its prompt"),
        ("/v1/score", GOOD | {"responses": ["a", too_long]}, "response 1: it"),
        ("/classify", {"messages": too_long}, "response 0: its chat"),
    ]:
        message = server.ask(route, body).json()["error"]["message"]
        assert message == f"{cause} has 10,001 turns, but a server takes at most 10,000"
    assert server.json("/v1/score", GOOD | {"prompts": too_long[:-1]})["scores"] == [0]


def test_a_body_with_too_many_values_or_too_long_a_templated_text_is_refused(serve):
    server = serve(sidebranch.load({"kind": "reasoning"}), max_body=1 << 24)
    commas = "," * MOST_MARKS
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": commas}}]}
    for fields in (
        {"prompts": '"\\', "responses": [0] * MOST_MARKS},
        {"columns": {"tools": [commas]}},
        {"responses": [[call]]},
    ):
        reply = server.ask("/v1/score", GOOD | fields)
        assert (reply.status_code, "over 1,048,576 opening brackets and commas" in reply.text) == (413, True)
    assert server.json("/v1/score", GOOD | {"responses": [f'"{commas}']})["scores"] == [0]
    larger = serve(sidebranch.load({"kind": "reasoning"}), max_body=1 << 25)
    assert larger.json("/v1/score", GOOD | {"responses": [[call]]})["scores"] == [0]
    texts = ["?<think>a</think>", "?<think>a</think>" + "a" * (bodies.MAX_TEMPLATED - 16)]
    reply = server.json("/get_reward", {"query": texts, "prompts": ["?", "?"]})
    assert (reply["rewards"], reply["extra_logs"]) == ([1, 0], {"unscored": 0.5})
    reply = server.ask("/classify", {"input": texts})
    assert (reply.status_code, "response 1: its input has 4,194,305 characters" in reply.text) == (400, True)
    reply = server.ask("/rerank", dict.fromkeys(map(str, range(1001))))
    assert (reply.status_code, "1,001 fields" in reply.text) == (400, True)


def test_a_request_is_answered_while_the_text_of_another_is_being_read(serve, scalar, monkeypatch):
    server, has_started, may_end, read = serve(scalar), threading.Event(), threading.Event(), calls.rerank_call

    def read_slowly(*arguments):
        has_started.set()
        assert may_end.wait(60)
        return read(*arguments)

    monkeypatch.setattr(calls, "rerank_call", read_slowly)
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(server.ask, "/rerank", {"query": "a", "documents": "b"})
        assert has_started.wait(60)
        assert server.ask("/v1/score", GOOD).status_code == 200
        may_end.set()
    assert slow.result().status_code == 200


def test_other_projects_clients_are_asked_to_retry_when_the_queue_is_full(serve, held):
    server = serve(held, max_queue=1)
    others = {"/classify": {"input": "a"}, "/get_reward": {"query": ["a"]}, "/rerank": {"query": "?", "documents": "a"}}
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(server.json, "/v1/score", GOOD)
        server.wait_for_queue(1)
        replies = [server.ask(route, body) for route, body in (others | {"/v1/score": GOOD}).items()]
        held.let.release(10)
    assert waiting.result()["scores"]
    assert [(reply.status_code, reply.headers["Retry-After"]) for reply in replies] == [(503, "1")] * 3 + [(429, "1")]


def test_long_templated_text_is_cut_and_counted(serve, checkpoint):
    server = serve(sidebranch.load(checkpoint(), max_length=60, overflow="truncate"))
    prompt = "<|im_start|>user\n?<|im_end|><|im_start|>assistant\n"
    with pytest.warns(UserWarning, match="truncated"):
        [expected] = sidebranch.load(checkpoint(), max_length=60, overflow="truncate").score("?", ["stone " * 500])
    reply = server.json("/get_reward", {"query": [prompt + "stone " * 500], "prompts": [prompt]})
    assert (reply["rewards"], reply["extra_logs"]["truncated"]) == (pytest.approx([expected], abs=1e-4), 1)
    reply = server.json("/classify", {"input": prompt + "stone " * 500 + "<|im_end|>", "use_activation": False})
    assert reply["data"][0]["probs"] == pytest.approx([expected], abs=1e-4)
    assert server.metric("sidebranch_truncated_responses_total") == 2
