"""Whatever a user's function does stays within its call, or its record."""

import asyncio
import json
import signal
import sys
import threading

import pytest
import requests
from typer.testing import CliRunner

import sidebranch
from sidebranch import InputError
from sidebranch.cli.app import app
from testing import servers, tiny
from testing.waiting import wait_until

FILE = '''
import asyncio, time

def share(prompts, completions):
    """Each response's share of its prompt's total."""
    total = {prompt: sum(int(c) for p, c in zip(prompts, completions) if p == prompt) for prompt in prompts}
    return [int(text) / total[prompt] for prompt, text in zip(prompts, completions)]

def hang(completions):
    time.sleep(1000)

async def hang_in_a_pool(completions):
    await asyncio.to_thread(time.sleep, 1000)
'''


def load(function, **keys):
    return sidebranch.load({"kind": "function", "function": function, **keys})


@pytest.fixture
def recipe_for(tmp_path):
    (tmp_path / "f.py").write_text(FILE)
    return lambda name: tiny.write_recipe(tmp_path / "f.toml", kind="function", function=f"f.py:{name}")


def test_a_record_on_which_it_raises_fails_alone_and_the_rest_of_its_group_stays_whole(recipe_for, tmp_path):
    rows = [("a", "1"), ("a", "\x1b[2Jx"), ("a", "3"), ("b", "2"), ("b", "2"), ("c", "y")]
    (file := tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"prompt": p, "response": r}) for p, r in rows))
    result = CliRunner().invoke(app, ["score", str(file), "--model", str(recipe_for("share")), "--skip-bad"])
    records = list(map(json.loads, result.stdout.splitlines()))
    assert [record.get("score") for record in records] == [0.25, None, 0.75, 0.5, 0.5, None]
    assert "record 2" in records[1]["sidebranch_error"]
    assert "raised ValueError" in records[1]["sidebranch_error"]


def test_score_names_the_row_and_a_trainers_call_raises_too():
    def fussy(completions):
        if "\x1b[2J" in completions:
            raise ValueError("cannot read \x1b[2J")
        return [1] * len(completions)

    with pytest.raises(InputError, match=r"^response 5: .* raised ValueError: cannot read \\x1b\[2J") as caught:
        load(fussy).score("?", [*"abcde", "\x1b[2J", "f"])
    assert isinstance(caught.value.__cause__, ValueError)
    with pytest.raises(InputError, match=r"raised ValueError: cannot read \\x1b"):
        load(fussy)(["?"] * 2, ["a", "\x1b[2J"])


def test_its_edits_reach_neither_the_caller_nor_its_other_rows():
    def greedy(prompts, completions, tests):
        completions[0][0]["content"] = prompts[0][0]["content"] = "changed"
        return [cell["cases"].pop() for cell in tests]

    prompt, response = [{"role": "user", "content": "?"}], [{"role": "assistant", "content": "a"}]
    cell = {"cases": [1, 2]}
    assert load(greedy)([prompt] * 2, [response] * 2, tests=[cell] * 2) == [2, 2]
    assert (prompt[0]["content"], response[0]["content"], cell) == ("?", "a", {"cases": [1, 2]})


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, asyncio.CancelledError])
@pytest.mark.parametrize("in_a_task", [False, True])
def test_an_async_function_that_exits_fails_only_that_call(error, in_a_task):
    async def leave():
        raise error

    async def function(completions):
        if completions == ["exit"]:
            await (asyncio.gather(leave()) if in_a_task else leave())
        return [1]

    reward = load(function)
    with pytest.raises(InputError, match=f"raised {error.__name__}"):
        reward(["?"], ["exit"])
    assert reward(["?"], ["a"]) == [1]


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt])
def test_a_served_function_that_exits_fails_only_that_request(error, serve):
    def function(completions):
        if completions == ["exit"]:
            raise error
        return [1]

    remote = sidebranch.load(serve(load(function)).url)
    with pytest.raises(InputError, match=f"raised {error.__name__}"):
        remote.score("?", ["exit"])
    assert remote.score("?", ["a"]).tolist() == [1]


def test_it_runs_on_the_callers_thread():
    assert load(lambda completions: [threading.current_thread() is threading.main_thread()])(["?"], ["a"]) == [1]


@pytest.mark.skipif(sys.platform == "win32", reason="It sends a signal.")
@pytest.mark.parametrize("name", ["hang", "hang_in_a_pool"])
def test_an_abandoned_call_does_not_hold_up_the_servers_exit(name, recipe_for):
    program = "-c", "from sidebranch.cli import app, serve; serve._LINGER_SECONDS = 0.1; app.main()"
    with servers.as_a_command(recipe_for(name), program=program) as server, requests.Session() as session:
        session.trust_env = False
        with pytest.raises(requests.Timeout):
            session.post(f"{server.url}/v1/score", json={"prompts": "?", "responses": ["a"]}, timeout=1)
        wait_until(lambda: server.metric("sidebranch_requests_total", status="499"))
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0


@pytest.mark.parametrize("keys", [{}, {"group_column": "task"}])
def test_a_group_reaches_it_whole_through_the_client(keys, serve):
    def group_size(task):
        return [task.count(name) for name in task]

    tasks = [f"{index % 3}" for index in range(3300)]
    prompts = list(map(str, range(3300))) if keys else tasks
    remote = sidebranch.load(serve(load(group_size, **keys)).url)
    assert set(remote.score(prompts, ["a"] * 3300, columns={"task": tasks}).tolist()) == {1100}


@pytest.mark.filterwarnings("ignore:a response could not be scored")
def test_a_large_group_still_fits_a_request(serve):
    def sizes(completion_ids, tests, **_):
        return [len(ids) + len(cell) for ids, cell in zip(completion_ids, tests, strict=True)]

    remote = sidebranch.load(serve(load(sizes), max_body=1 << 20).url, floor=-1)
    columns = {"tests": ["x" * 200_000 for _ in range(40)], "completion_ids": [[7] * size for size in range(40)]}
    assert remote(["?"] * 40, ["a"] * 40, **columns) == [200_000 + size for size in range(40)]
    columns["completion_ids"][3] = [7] * 1_000_000
    assert remote(["?"] * 40, ["a"] * 40, **columns) == [-1 if size == 3 else 200_000 + size for size in range(40)]
