"""`ascore` gives what `score` does, and leaves the event loop free."""

import asyncio
import gc
import os
import pickle
import random
import resource
import subprocess
import sys
import threading
import time
import warnings
import weakref
from functools import partial

import numpy as np
import pytest

import sidebranch
from sidebranch.api.reward import Reward, TruncationWarning
from sidebranch.errors import ResponseError
from testing import reference, servers, tiny
from testing.waiting import wait_until

MANY = [f"{number} " + "stone " * 40 for number in range(200)]


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


@pytest.fixture(params=["here", "served"])
def reach(request, serve):
    return lambda reward: reward if request.param == "here" else sidebranch.load(serve(reward).url)


def test_concurrent_calls_get_their_own_scores_and_compute_each_prompt_once(scalar, checkpoint, reach):
    generator, reward = random.Random(0), reach(scalar)
    prompts = [tiny.text(generator, 60) for _ in range(4)] * 8
    responses = [word for word in tiny.WORDS[:8] for _ in range(4)]

    async def main():
        return await asyncio.gather(*(reward.ascore(p, [r]) for p, r in zip(prompts, responses, strict=True)))

    right = reference.scalar_scores(checkpoint(), prompts, responses)
    np.testing.assert_allclose(np.concatenate(asyncio.run(main())), right, atol=1e-4)
    chats = map(partial(reference.chat_ids, tiny.make_tokenizer()), prompts, responses)
    assert reward.stats.computed_tokens <= 1.03 * reference.distinct_tokens(chats)
    assert len(asyncio.run(main())) == 32  # Another loop may follow.


def test_calls_that_wait_share_the_next_step(held, reach):
    reward = reach(held)

    async def main():
        calls = [asyncio.create_task(reward.ascore("river?", ["first"]))]
        await until(lambda: held.plans)
        calls += [asyncio.create_task(reward.ascore("river?", [word])) for word in tiny.WORDS[:6]]
        await until(lambda: len(held.submitted) == 7)
        held.let.release(100)
        await asyncio.gather(*calls)

    asyncio.run(main())
    assert [len(plan.read_rows) for plan in held.plans] == [1, 6]


def test_cancelling_a_call_drops_its_work_and_no_others(held, reach):
    reward = reach(held)

    async def main():
        long = asyncio.create_task(reward.ascore("river?", MANY))
        await until(lambda: held.plans)
        short = asyncio.create_task(reward.ascore("river?", ["yes"]))
        await until(lambda: len(held.submitted) == len(MANY) + 1)
        long.cancel()
        await until(lambda: all(future.done() for future in held.submitted[:-1]))
        held.let.release(100)
        return await short, long.cancelled()

    scores, is_cancelled = asyncio.run(main())
    assert is_cancelled
    assert [len(plan.read_rows) for plan in held.plans[1:]] == [1]
    assert scores == pytest.approx(held.score("river?", ["yes"]), abs=1e-4)


def test_an_error_or_a_warning_stays_with_its_call(checkpoint, reach):
    reward = reach(sidebranch.load(checkpoint(), max_length=100, overflow="truncate"))

    async def main():
        batches = (["yes"], ["no", None], ["a", "b", "stone " * 200], "no list", ["no"])
        return await asyncio.gather(*(reward.ascore("?", batch) for batch in batches), return_exceptions=True)

    with warnings.catch_warnings():
        warnings.simplefilter("error", TruncationWarning)
        first, bad, cut, wrong, last = asyncio.run(main())
    assert (type(bad), bad.index, type(wrong)) == (ResponseError, 1, sidebranch.InputError)
    assert (type(cut), cut.indices) == (TruncationWarning, [2])
    assert [*first, *last] == pytest.approx(reward.score("?", ["yes", "no"]).tolist(), abs=1e-4)


def test_progress_is_reported_and_its_failure_is_its_callers(scalar):
    def broken(_):
        raise LookupError("the bar is gone")

    async def main():
        calls = (scalar.ascore(prompt, MANY, progress=tell) for prompt, tell in (("a", broken), ("b", shares.append)))
        return await asyncio.gather(*calls, return_exceptions=True)

    shares = []
    failed, scores = asyncio.run(main())
    assert (type(failed), len(scores)) == (LookupError, len(MANY))
    assert (shares, shares[-1], len(shares) > 1) == (sorted(shares), 1, True)


def test_neither_loading_nor_reading_nor_a_function_runs_on_the_loops_thread(monkeypatch):
    threads, build = [], Reward._build_again

    def note(value):
        threads.append(threading.current_thread())
        return value

    reward = sidebranch.load({"kind": "function", "function": lambda completions: note([1] * len(completions))})
    unloaded = Reward(reward._build, reward._files_digest, reward.columns)
    monkeypatch.setattr(Reward, "_build_again", lambda self: note(build(self)))

    async def main():
        return await asyncio.gather(*(unloaded.ascore("?", map(note, ["a"])) for _ in range(2)))

    assert np.concatenate(asyncio.run(main())).tolist() == [1, 1]
    assert len(threads) == 5
    assert threading.current_thread() not in threads


def test_a_reward_that_is_dropped_frees_its_engine(checkpoint):
    reward = sidebranch.load(checkpoint())
    asyncio.run(reward.ascore("?", ["a"]))
    engine = weakref.ref(reward.engine)
    del reward
    wait_until(lambda: gc.collect() >= 0 and engine() is None)


def test_a_client_needs_no_torch_and_exits_with_a_call_cancelled(held, serve):
    program = """
import asyncio, pickle, sys
reward = pickle.load(sys.stdin.buffer)
async def main():
    print(len(await reward.ascore("?", ["a"])))
    await asyncio.wait([asyncio.create_task(reward.ascore("?", ["b"]))], timeout=0.2)
asyncio.run(main())
print("torch" in sys.modules)
"""
    held.let.release()
    client = pickle.dumps(sidebranch.load(serve(held).url))
    assert subprocess.check_output([sys.executable, "-c", program], input=client, timeout=30).split() == [
        b"1",
        b"False",
    ]
    held.let.release(100)


def test_progress_never_runs_on_the_loops_thread(scalar):
    seen = []
    asyncio.run(scalar.ascore("?", ["a"], progress=lambda share: seen.append((share, threading.current_thread()))))
    assert [share for share, _ in seen] == [1]
    assert seen[0][1] is not threading.current_thread()


def test_calls_of_a_loop_that_has_stopped_do_not_hold_up_the_exit():
    program = """
import asyncio, threading, time, sidebranch
from sidebranch.runtime import background
background.MOST_JOBS, started = 2, threading.Event()
reward = sidebranch.load({"kind": "function", "function": lambda completions: started.set() or time.sleep(600)})
loop = asyncio.new_event_loop()
calls = [loop.create_task(reward.ascore("?", ["a"])) for _ in range(4)]
loop.run_until_complete(asyncio.to_thread(started.wait))
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_just_after_a_call_can_score(scalar, monkeypatch):
    finish = scalar.engine._finish
    monkeypatch.setattr(scalar.engine, "_finish", lambda: (finish(), time.sleep(0.3)))
    right = asyncio.run(scalar.ascore("?", ["a"]))
    if not (child := os.fork()):
        is_right = False
        try:
            is_right = asyncio.run(asyncio.wait_for(scalar.ascore("?", ["a"]), 30)) == pytest.approx(right, abs=1e-4)
        finally:
            os._exit(0 if is_right else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_server_takes_more_connections_than_its_soft_limit_on_files(tmp_path):
    pytest.importorskip("fastapi")
    (tmp_path / "meet.py").write_text("""
import asyncio
everyone = asyncio.Barrier(100)
async def meet(completions):
    await asyncio.wait_for(everyone.wait(), 20)
    return [1]
""")
    recipe = tiny.write_recipe(tmp_path / "meet.toml", kind="function", function="meet.py:meet")
    limits = 64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]

    async def main(reward):
        return await asyncio.gather(*(reward.ascore("?", ["a"]) for _ in range(100)))

    with servers.as_a_command(recipe, preexec_fn=partial(resource.setrlimit, resource.RLIMIT_NOFILE, limits)) as server:
        assert np.concatenate(asyncio.run(main(sidebranch.load(server.url)))).tolist() == [1] * 100
