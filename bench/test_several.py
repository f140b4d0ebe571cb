"""Several rewards in one server: the memory of two judges on one model, and a small request's wait beside a flood."""

import asyncio
import os
import time
from collections import Counter
from statistics import median
from unittest import mock

import aiohttp
import numpy as np
import psutil
import pytest

from bench.models import MODEL
from performance.figures import TIMES, Figure
from sidebranch.benchmark.tolerances import within
from sidebranch.benchmark.workloads import RandomText
from testing import servers, tiny

CRITERIA = {"right": "The response is correct.", "kind": "The response is polite."}
SMALL = {"prompts": "river?", "responses": ["yes", "no"]}
CLIENTS = 48
FLOOD_RESPONSES = 256  # With this many from each client, the default queue of 8,192 overflows.
SMALL_REQUESTS = 40


def judge_flags(folder, models, **keys):
    """Returns the arguments that serve a judge on each of `models`, by name."""
    recipes = {name: folder / f"{name}.toml" for name in models}
    for name, recipe in recipes.items():
        tiny.write_recipe(recipe, kind="judge", model=models[name], **keys, **{"criteria.only": CRITERIA[name]})
    return [word for name, recipe in recipes.items() for word in ("--model", f"{name}={recipe}")][1:]


def test_two_judges_on_one_model_take_the_memory_of_one(report, tmp_path):
    """Each judge scores a 256-token prompt with 8 x 64. The memory is all that the server's process then holds."""
    source = RandomText()
    body = {"prompts": source.text(256), "responses": [source.text(64) for _ in range(8)]}

    def run(*names):
        with servers.as_a_command(*judge_flags(tmp_path, dict.fromkeys(names, MODEL)), "--dtype", "float32") as server:
            scores = [server.json(f"/{name}/v1/score", body)["scores"] for name in names]
            return scores, psutil.Process(server.process.pid).memory_info().rss / 2**20

    scores, together = run(*CRITERIA)
    scores_alone, alone = zip(*map(run, CRITERIA), strict=True)
    within(np.ravel(scores), np.ravel(scores_alone)).require()
    ratio = Figure(together / min(alone), TIMES, at_most=1.15)
    report.add("several_memory", "judges", one=Figure(min(alone), "MiB"), two=Figure(together, "MiB"), ratio=ratio)


async def wait_beside_a_flood(url, body):
    """Returns the waits of small requests to one judge, and the statuses of the flood that the other gets meanwhile."""
    statuses, waits = Counter(), []

    async def flood(session):
        while True:
            async with session.post(f"{url}/right/v1/score", json=body) as reply:
                await reply.read()
                statuses[reply.status] += 1
            await asyncio.sleep(float(reply.headers.get("Retry-After", 0)))

    async with aiohttp.ClientSession() as session:
        clients = [asyncio.create_task(flood(session)) for _ in range(CLIENTS)]
        while len(waits) < SMALL_REQUESTS or not statuses[200]:
            await asyncio.sleep(0.1)
            sent = time.perf_counter()
            async with session.post(f"{url}/kind/v1/score", json=SMALL, raise_for_status=True) as reply:
                await reply.read()
            waits.append(time.perf_counter() - sent)
            assert not any(client.done() for client in clients)
        for client in clients:
            client.cancel()
    return waits, statuses


@pytest.mark.parametrize("weights", ["shared", "separate"])
def test_a_small_request_is_answered_within_a_second_beside_a_saturated_reward(weights, report, tmp_path):
    first = tiny.save(tmp_path / "first", tiny.make_model(head=False, num_hidden_layers=2))
    second = tiny.save(tmp_path / "second", tiny.make_model(head=False, num_hidden_layers=2, seed=1))
    flags = judge_flags(tmp_path, {"right": first, "kind": first if weights == "shared" else second}, min_mass=0)
    body = {"prompts": "river?", "responses": [f"{number} " + "stone " * 40 for number in range(FLOOD_RESPONSES)]}
    one_thread = mock.patch.dict(os.environ, OMP_NUM_THREADS="1")  # The other core is for the clients and the text.
    with one_thread, servers.as_a_command(*flags) as server:
        for name in CRITERIA:
            server.json(f"/{name}/v1/score", SMALL)
        waits, statuses = asyncio.run(wait_beside_a_flood(server.url, body))
    assert statuses.keys() == {200, 429}, "the flood must overflow its queue"
    longest = Figure(max(waits), "s", at_most=1.0)
    report.add("several_waits", weights, median_wait=Figure(median(waits), "s"), longest_wait=longest)
