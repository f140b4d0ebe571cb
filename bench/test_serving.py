"""The server against one offline call, and under a long run of mixed requests. All of it is on loopback."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import aiohttp
import numpy as np
import psutil
import pytest
import torch

import sidebranch
from performance.figures import Figure
from sidebranch.benchmark.comparison import Comparison, Rounds
from sidebranch.benchmark.timing import timed
from sidebranch.benchmark.tolerances import within
from sidebranch.benchmark.workloads import RandomText
from sidebranch.checkpoints.checkpoint import Checkpoint
from testing import servers, tiny, traffic

COMPUTED = "sidebranch_computed_tokens_total"


async def send_singly(url, bodies, clients):
    """Each client sends the next sample as soon as it has its last reply."""
    work, scores = iter(enumerate(bodies)), np.full(len(bodies), np.nan)

    async def client(session):
        for index, body in work:
            async with session.post(url, json=body) as reply:
                scores[index] = traffic.score_in(await reply.json())

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    return scores


@pytest.mark.parametrize(("route", "order"), [("/v1/score", "in order"), ("/classify", "shuffled")])
def test_64_clients_send_single_samples(route, order, scalar_model, report, rounds):
    """A round has 16 new 256-token prompts with 8 x 64, which keeps the cache cold.

    With OMP_NUM_THREADS=1 the two sides run at once, on a core each, so that a drifting machine slows them alike.
    """
    tokenizer, reward = Checkpoint(scalar_model).tokenizer, sidebranch.load(scalar_model, dtype="float32")
    source = RandomText()
    served_seconds, offline_seconds, tokens = [], [], []
    with servers.as_a_command(scalar_model, "--dtype", "float32") as server:
        for groups in [2] + [16] * rounds:
            pairs = [(prompt, source.text(64)) for prompt in map(source.text, [256] * groups) for _ in range(8)]
            if order == "shuffled":
                source.random.shuffle(pairs)
            bodies = [traffic.request(route, tokenizer, *pair) for pair in pairs]
            reward.clear_cache()
            before = reward.stats.computed_tokens, server.metric(COMPUTED)
            with ThreadPoolExecutor(1) as thread:
                send = partial(asyncio.run, send_singly(server.url + route, bodies, clients=64))
                sending = partial(thread.submit, timed, send)
                served = sending() if torch.get_num_threads() == 1 else None
                expected, offline = timed(partial(reward.score, *map(list, zip(*pairs, strict=True))))
                scores, seconds = (served or sending()).result()
            within(scores, expected).require()
            served_seconds.append(seconds)
            offline_seconds.append(offline)
            tokens.append((server.metric(COMPUTED) - before[1]) / (reward.stats.computed_tokens - before[0]))
    # The first round only warms up.
    comparison = Comparison(Rounds(seconds=served_seconds[1:]), {"offline": Rounds(seconds=offline_seconds[1:])})
    throughput = Figure.speed_up(comparison, at_least=0.85, unit="%")
    report.add("serving", route, throughput=throughput, tokens=Figure(max(tokens[1:]), "%", at_most=1.1))


def test_ten_thousand_mixed_requests(report, tmp_path):
    """The server's memory is that of its own process. Only one in this process can have its KV slots counted."""
    folder = tiny.save(tmp_path, tiny.make_model())
    library, reward = sidebranch.load(folder, dtype="float32"), sidebranch.load(folder, dtype="float32")
    with servers.as_a_command(folder, "--dtype", "float32", "--max-body", traffic.MAX_BODY) as server:
        statuses, memory = Counter(), []
        for seed in range(4):
            statuses += traffic.send_mixed(server, library, traffic.ROUTES, 2500, seed)
            memory.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
        assert not any(server.metric("sidebranch_requests_total", status=status) for status in ("500", "503"))
    with servers.in_a_thread(reward, max_body=traffic.MAX_BODY) as server:
        traffic.send_mixed(server, library, traffic.ROUTES, 10_000, seed=4)
        traffic.assert_no_slot_is_lost(server, reward)
    print(f"statuses: {dict(statuses)}")
    before, after = memory[1], memory[-1]
    growth = Figure(after / before - 1, "%", at_most=0.02)
    report.add("long_run", "server", before=Figure(before, "MiB"), after=Figure(after, "MiB"), growth=growth)
