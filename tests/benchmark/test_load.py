"""Load tests of our own server, and of a stand-in whose pace and failures a test sets. Both are on loopback."""

import json
import subprocess
import sys
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import sidebranch
from sidebranch.benchmark.clients import Clients
from sidebranch.cli.app import app
from testing import servers

SCORED = 200, {"data": [{"probs": [0.5]}], "usage": {"prompt_tokens": 7}}


@pytest.fixture
def stand_in():
    """A server that records each request, and replies with `answer(number)`. An answer of None hangs up."""
    state = SimpleNamespace(bodies=[], paths=set(), answer=lambda number: SCORED)
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            with lock:
                state.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                state.paths.add(self.path)
                number = len(state.bodies) - 1
            if reply := state.answer(number):
                self.send_response(reply[0])
                self.end_headers()
                self.wfile.write(json.dumps(reply[1]).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        state.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        server.shutdown()


@pytest.fixture
def load(tmp_path):
    def run(url, *flags, status=0):
        arguments = ["bench", "--model", url, "--json", tmp_path / "out.json", "--force", "--clients", 4, *flags]
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        result.workloads = json.loads((tmp_path / "out.json").read_text())["workloads"] if status < 2 else None
        return result

    return run


def test_our_server_with_a_key_computes_as_much_in_a_second_run(load, checkpoint, tmp_path):
    reward = sidebranch.load(checkpoint(num_hidden_layers=1), device="cpu")
    flags = "--shape", "20:4x3", "--prompts", 2, "--rounds", 2
    with servers.in_a_thread(reward, api_key="key") as server:
        assert "status 401" in load(server.url, *flags, status=2).stderr
        computed = []
        for name in ("first.json", "second.json"):
            before = reward.stats.computed_tokens
            figures = load(server.url, *flags, "--api-key", "key", "--plot", tmp_path / "a.svg").workloads["20:4x3"]
            computed.append(reward.stats.computed_tokens - before)
            (tmp_path / "out.json").rename(tmp_path / name)
    assert computed[1] > 0.7 * computed[0]
    assert (figures["requests"], figures["failed"]) == (16, 0)
    assert figures["request_latency"].keys() == {"calls", "p50", "p90"}
    assert figures["input_tokens_per_second"] > 23 * figures["responses_per_second"]
    files = [str(tmp_path / name) for name in ("first.json", "second.json")]
    assert CliRunner().invoke(app, ["bench", "--compare", *files, "--max-slowdown", "1e9"]).exit_code == 0


def test_each_sample_is_one_request_under_the_urls_path(load, stand_in):
    result = load(f"{stand_in.url}/name/", "--shape", "9:5x3", "--prompts", 10, "--rounds", 2)
    assert stand_in.paths == {"/name/classify"}
    chats = [[turn["content"] for turn in body["messages"]] for body in stand_in.bodies]
    assert {tuple(len(text.split()) for text in chat) for chat in chats} == {(9, 3)}
    assert (len(chats), len({prompt for prompt, _ in chats})) == (5 + 2 * 50, 1 + 2 * 10)
    assert "latency of a request, p99" in result.stdout


def test_a_files_prompts_get_a_new_opening_in_each_round(load, stand_in, tmp_path):
    (file := tmp_path / "in.jsonl").write_text('{"prompt": "Why?", "responses": ["a", "b"]}\n')
    load(stand_in.url, "--file", file, "--rounds", 2)
    prompts = [body["messages"][0]["content"] for body in stand_in.bodies]
    assert (len(prompts), len(set(prompts))) == (6, 3)
    assert all(prompt.endswith(" Why?") for prompt in prompts)


def test_failures_are_counted_and_never_retried(load, stand_in):
    answers = {2: (503, {"error": {"message": "full"}}), 3: (200, {"data": [{"probs": [None]}]}), 4: None}
    stand_in.answer = lambda number: answers.get(number, SCORED)
    result = load(stand_in.url, "--shape", "3:1x3", "--prompts", 10, "--rounds", 1, status=1)
    [figures] = result.workloads.values()
    assert (len(stand_in.bodies), figures["failed"], len(figures["failures"])) == (11, 3, 3)
    assert figures["request_latency"]["calls"] == 7
    assert figures["responses_per_second"] == pytest.approx(7 / figures["seconds"][0])
    assert "1 of 10 requests failed: status 503: full" in result.stderr


def test_a_key_that_a_server_quotes_is_neither_shown_nor_stored(load, stand_in):
    stand_in.answer = lambda number: (401, {"error": {"message": "sesame has expired"}}) if number else SCORED
    flags = "--shape", "3:1x3", "--prompts", 1, "--api-key", "sesame"
    for status in (1, 2):
        result = load(stand_in.url, *flags, status=status)
        assert "*** has expired" in result.stderr
        assert "sesame" not in f"{result.output}{result.workloads}"


def test_a_low_limit_on_open_files_fails_no_request(stand_in):
    everyone = threading.Barrier(40, timeout=10)
    stand_in.answer = lambda number: (number and everyone.wait(), SCORED)[1]
    limit = "import resource as r; r.setrlimit(r.RLIMIT_NOFILE, (32, r.getrlimit(r.RLIMIT_NOFILE)[1]))"
    program = f"{limit}; from sidebranch.cli.app import main; main()"
    flags = f"--model {stand_in.url} --clients 40 --prompts 40 --shape 3:1x3 --rounds 1".split()
    done = subprocess.run([sys.executable, "-c", program, "bench", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_round_in_which_every_request_fails_is_reported(load, stand_in):
    stand_in.answer = lambda number: None if number else SCORED
    [figures] = load(stand_in.url, "--shape", "3:1x3", "--prompts", 2, status=1).workloads.values()
    assert (figures["failed"], figures["responses_per_second"]) == (6, 0)


def test_at_a_rate_a_stall_counts_against_the_requests_that_it_held_up(stand_in):
    stand_in.answer = lambda number: time.sleep(0 if number else 0.4) or SCORED
    with closing(Clients(stand_in.url, None, 30, count=1)) as clients:
        latencies = clients.send_all([b"{}"] * 10, rate=100).latencies
    assert all(latency >= 0.4 - index / 100 for index, latency in enumerate(latencies))


def test_at_a_rate_requests_wait_for_their_time_and_not_for_replies(stand_in):
    arrivals, everyone = [], threading.Barrier(4, timeout=30)

    def answer(number):
        arrivals.append(time.perf_counter())
        everyone.wait()
        return SCORED

    stand_in.answer = answer
    started = time.perf_counter()
    with closing(Clients(stand_in.url, None, 30, count=4)) as clients:
        assert len(clients.send_all([b"{}"] * 4, rate=20).latencies) == 4
    assert all(arrival - started >= index / 20 for index, arrival in enumerate(sorted(arrivals)))


def test_a_load_test_imports_no_torch(stand_in, tmp_path):
    program = "import sys; sys.modules['torch'] = None; from sidebranch.cli.app import main; main()"
    (output := tmp_path / "out.json").touch()
    flags = ["--model", stand_in.url, "--clients", "2", "--prompts", "1", "--json", output]
    done = subprocess.run([sys.executable, "-c", program, "bench", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "1 x (512 + 8 x 128) words" in done.stdout


def test_wrong_flags_are_named(load, stand_in):
    for model, flags, cause in [
        (stand_in.url, ["--dtype", "float32"], "--dtype has no effect with a URL"),
        (stand_in.url, ["--workload", "judge"], "needs a model in this process"),
        (stand_in.url, ["--rate", 0], "above 0"),
        (stand_in.url, ["--shape", "8x64"], "must be PROMPT:COUNTxRESPONSE"),
        (stand_in.url, ["--shape", "8:0x64"], "each at least 1"),
        (stand_in.url, ["--max-slowdown", 5], "--compare"),
        ("Qwen3-0.6B", [], "--clients has no effect"),
    ]:
        assert cause in load(model, *flags, status=2).stderr
    assert not stand_in.bodies
