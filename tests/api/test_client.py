import json
import pickle
import socket
import subprocess
import sys
from concurrent.futures import CancelledError, ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import urllib3
from typer.testing import CliRunner

import sidebranch
from sidebranch.cli.app import app
from sidebranch.rewards.connection import Connection
from sidebranch.runtime.engine import Engine
from sidebranch.runtime.job import Job
from sidebranch.runtime.stats import Stats, since
from testing import reference, tiny
from testing.waiting import wait_until

PROMPTS, TEXTS = tiny.candidates(prompts=2, responses=2)
RESPONSES = [f"<explanation>{text}</explanation>" for text in TEXTS]
PARTS = ("meaning", "correct", "format", "thinks")
COLUMNS = {"answer": [4] * len(PROMPTS), "explanation": ["stone"] * len(PROMPTS)}


@pytest.fixture(params=["scalar", "structural", "critique", "four_parts"])
def local(request):
    given = request.getfixturevalue(request.param)
    return given if request.param == "scalar" else sidebranch.load(given() if callable(given) else given)


def test_it_is_the_same_reward_in_requests_of_any_size(local, serve):
    remote = sidebranch.load(serve(local, max_body=1024, max_queue=4).url + "/v1/")
    assert (remote.describe().name, remote.columns) == (local.describe().name, local.columns)
    shares, before, explained = [], local.stats, remote.explain(PROMPTS, RESPONSES, columns=COLUMNS)
    assert remote.stats == since(before, local.stats) != Stats()
    for theirs, ours in zip(explained, local.explain(PROMPTS, RESPONSES, columns=COLUMNS), strict=True):
        assert (theirs.texts, theirs.token_ids, theirs.weakest) == (ours.texts, ours.token_ids, ours.weakest)
        assert theirs.relative == pytest.approx(ours.relative, abs=1e-4)
        assert {"": theirs.score, **theirs.parts} == pytest.approx({"": ours.score, **ours.parts}, abs=1e-4)
    scores = remote.score(PROMPTS, RESPONSES, columns=COLUMNS, progress=shares.append)
    assert (scores.dtype, shares[-1], len(shares) > 2) == (np.float32, 1, True)
    np.testing.assert_allclose(scores, [result.score for result in explained], atol=1e-4)
    assert remote.score([], [], columns=dict.fromkeys(COLUMNS, ())).shape == (0,)


def test_trl_and_verl_call_it_with_no_torch(serve, four_parts):
    local, logged = sidebranch.load(four_parts), {}
    url = serve(local, api_key="secret").url
    remote = sidebranch.load(url, api_key="secret")
    scores = remote(PROMPTS, RESPONSES, log_metric=logged.__setitem__, trainer_state=object(), **COLUMNS)
    assert scores == pytest.approx(local(PROMPTS, RESPONSES, **COLUMNS), abs=1e-4)
    assert logged.keys() == {
        f"rewards/{remote.__name__}/{name}" for name in (*PARTS, "unscored", "truncated", "warned")
    }
    program = f"""
import pickle, sys
from sidebranch.verl import compute_score
[unpickled] = pickle.load(sys.stdin.buffer)(["?"], ["<answer>4</answer>"], answer=[4], explanation=["a"])
result = compute_score("d", "<answer>4</answer>", "4", {{"explanation": "a"}}, model="{url}", api_key="secret")
print(unpickled, result["score"], result["reward/correct"], sys.modules.keys() & {{"torch", "transformers", "fastapi"}})
"""
    output = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(remote))
    assert output.split() == [b"1.0", b"1.0", b"1.0", b"set()"]


def test_errors_and_truncation_name_the_callers_own_responses(serve, checkpoint, scalar):
    responses = ["a", "b", "c", "stone " * 2000]
    with pytest.raises(sidebranch.InputError, match=r"^response 3: with its prompt it has \d+ tokens"):
        sidebranch.load(serve(scalar, max_queue=2).url).score("?", responses)
    with pytest.raises(sidebranch.InputError, match=r"^response 3: .* --max-body is 2,000"):
        sidebranch.load(serve(scalar, max_body=2000).url).score("?", responses)
    remote = sidebranch.load(serve(sidebranch.load(checkpoint(), overflow="truncate"), max_queue=2).url)
    with pytest.warns(UserWarning, match="truncated 1 of 4 .* a max_length of") as caught:
        remote.score("?", responses)
    assert caught[-1].message.indices == [3]


def test_the_commands_take_a_url(serve, scalar, checkpoint, tmp_path):
    (file := tmp_path / "in.csv").write_text(f"prompt,response\nriver?,yes\nriver?,{'stone ' * 2000}\nriver?,no\n")
    flags = ["--model", serve(scalar, api_key="secret").url, "--api-key", "secret", "--skip-bad"]
    first, bad, last = map(json.loads, CliRunner().invoke(app, ["score", str(file), *flags]).stdout.splitlines())
    right = reference.scalar_scores(checkpoint(), ["river?"] * 2, ["yes", "no"])
    assert [first["score"], last["score"]] == pytest.approx(right, abs=1e-4)
    assert "max_length" in bad["sidebranch_error"]


def test_a_full_queue_is_waited_out(serve, held):
    server = serve(held, max_queue=1)
    remote = sidebranch.load(server.url)
    with ThreadPoolExecutor() as threads:
        calls = [threads.submit(remote.score, "?", ["yes"]) for _ in range(2)]
        wait_until(lambda: server.metric("sidebranch_requests_total", status="429"))
        held.let.release(10)
    assert calls[0].result() == pytest.approx(calls[1].result(), abs=1e-4)


@pytest.fixture
def clock(monkeypatch):
    """A clock that advances only by sleeping, for a client whose every request meets a full queue."""
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr("sidebranch.rewards.connection.time", clock)
    body = b'{"error": {"message": "the queue is full", "index": null}}'
    monkeypatch.setattr(
        "urllib3.HTTPConnectionPool._make_request",
        lambda *_, **__: urllib3.HTTPResponse(body, {"Retry-After": "1"}, 429),
    )
    return clock


def test_a_full_queue_is_retried_until_the_timeout_however_long_that_is(clock):
    with pytest.raises(sidebranch.ModelError, match="429: the queue is full"):
        Connection("http://127.0.0.1", None, timeout=86_400).ask("/v1/score", b"{}")
    assert 86_400 <= clock.now < 90_000


def test_a_long_wait_for_a_full_queue_outlasts_several_restarts(clock, monkeypatch):
    statuses = iter([*([503] * 8 + [429]) * 3, 200])
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(sleep=clock.sleep))
    monkeypatch.setattr(
        "urllib3.HTTPConnectionPool._make_request", lambda *_, **__: urllib3.HTTPResponse(b"[1]", {}, next(statuses))
    )
    connection = Connection("http://127.0.0.1", None, timeout=600)
    assert connection.ask("/v1/score", b"{}") == [1]
    statuses = iter([429, *[503] * 11, 200])
    with pytest.raises(sidebranch.ModelError, match="answers with 503"):
        connection.ask("/v1/score", b"{}")


def test_cancelling_ends_a_long_wait_for_a_full_queue_at_once(clock):
    job = Job(Engine())

    def sleep(seconds):
        clock.now += seconds
        if clock.now > 3600:
            job.cancel()

    clock.sleep = sleep
    with pytest.raises(CancelledError):
        Connection("http://127.0.0.1", None, timeout=86_400).ask("/v1/score", b"{}", job=job)
    assert 3600 < clock.now <= 3601


def test_a_server_whose_reward_has_changed_is_refused(serve, scalar, checkpoint):
    remote = sidebranch.load(serve(scalar).url)
    remote.evaluator._connection = sidebranch.load(serve(sidebranch.load(checkpoint(seed=1))).url).evaluator._connection
    with pytest.raises(sidebranch.ModelError, match="now serves a reward with other files"):
        remote.score("?", ["yes"])


def test_a_silent_server_times_out_after_bounded_retries(serve, held):
    server = serve(held)
    remote = sidebranch.load(server.url)
    remote.evaluator._connection = Connection(server.url, None, timeout=0.2)
    with pytest.raises(sidebranch.ModelError, match=r"does not answer.*timed out"):
        remote.score("?", ["yes"])
    wait_until(lambda: server.metric("sidebranch_requests_total", route="/v1/score") == 3)


def test_a_wrong_url_key_or_option_is_named(serve, scalar, checkpoint, monkeypatch):
    url = serve(scalar, api_key="secret").url
    for model, options, cause in [
        (url, {}, "401: this server needs its API key"),
        (url, {"api_key": "other"}, "the API key is wrong"),
        (url, {"api_key": "a\nb"}, "printable ASCII"),
        (url, {"dtype": "float32"}, "dtype is the server's to set"),
        (url, {"timeout": 0}, "timeout must be"),
        (url.replace("//", "//me:secret@"), {}, "give any key as api_key$"),
        (checkpoint(), {"api_key": "secret"}, "api_key is for a server's URL"),
    ]:
        with pytest.raises(sidebranch.InputError, match=cause):
            sidebranch.load(model, **options)
    monkeypatch.setenv("SIDEBRANCH_API_KEY", "secret")
    assert b"secret" not in pickle.dumps(sidebranch.load(url))
    with pytest.raises(sidebranch.ModelError, match="404"):
        sidebranch.load(f"{url}/elsewhere")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(sidebranch.ModelError, match="does not answer"):
            sidebranch.load(f"http://127.0.0.1:{unused.getsockname()[1]}")
