"""How long a small request waits beside the worst ones that the server's default limits allow.

The model has 2 layers and a max_length of 4,096, so that the host's work shows. The server is the command itself.
"""

import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from unittest import mock

import pytest
import urllib3

from performance.figures import Figure
from sidebranch.rewards.wire import MOST_MARKS
from sidebranch.serving.bodies import MAX_TEMPLATED, MAX_TURNS
from testing import servers, tiny

MAX_BODY, MAX_QUEUE = 16 << 20, 8192
ROOM = MAX_BODY - 4096
MARKS = MOST_MARKS - 100
TARGET_SECONDS = 1.0
SMALL = {"prompts": "river?", "responses": ["yes", "no"]}
LARGE_OPTIONS = {"headers": {"Content-Type": "application/json"}, "timeout": 900, "retries": False}
OPENING, MARKER = f"{tiny.BOS}{tiny.START}user\n", f"{tiny.END}{tiny.START}assistant\n"


def prose(size, seed=0):
    """Returns ASCII words, so that its length is also its size in a body."""
    block = " ".join(random.Random(seed).choices([word for word in tiny.WORDS if word.isascii()], k=min(size, 20_000)))
    return (block * (size // len(block) + 1))[:size]


def chat(turns, size, seed=0):
    text = prose(size, seed)
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn in range(turns)]


def texts(count, room=ROOM):
    return [prose(room // count - 4, seed) for seed in range(count)]


def scoring(prompts="a", responses=("b",), **fields):
    return "/v1/score", {"prompts": prompts, "responses": responses, **fields}


def calling(calls):
    return [[{"role": "assistant", "tool_calls": calls}]]


def tool(name, **fields):
    return {"function": {"name": str(name), **fields}}


def rollouts(queries, prompts=None):
    return "/get_reward", {"query": queries, "prompts": prompts}


def long_prompt():
    return OPENING + prose(MAX_TEMPLATED - 1000) + MARKER


def variables(count):
    return {"chat_template_kwargs": [{"number": number} for number in range(count)]}


# Each kind has the status that it must get, so that none passes by being refused early by mistake.
KINDS = {
    "one 16 MB prompt, 256 responses": (200, lambda: scoring(prose(ROOM - 9000), texts(256, 8000))),
    "one 16 MB response": (200, lambda: scoring(responses=texts(1))),
    "every turn of a rollout of 500 turns": (200, lambda: scoring(responses=[chat(1000, 900)[1:]], turns=True)),
    "every turn of a rollout of 5,000 turns": (413, lambda: scoring(responses=[chat(10_000, 1)[1:]], turns=True)),
    "one 16 MB word": (200, lambda: scoring(responses=["a" * ROOM])),
    "16 MB of special tokens": (200, lambda: scoring(responses=[tiny.BOS * (ROOM // 3)])),
    "16 MB of reasoning": (200, lambda: scoring(responses=[f"<think>{prose(ROOM)}</think>a"])),
    "8,192 responses of 2 kB, explained": (200, lambda: scoring(responses=texts(MAX_QUEUE), explain=True)),
    "8,192 responses to a long prompt": (200, lambda: scoring(prose(20_000), texts(MAX_QUEUE, 1 << 17), explain=True)),
    "8,192 sets of variables": (200, lambda: scoring(responses=["b"] * MAX_QUEUE, columns=variables(MAX_QUEUE))),
    "a chat of 300,000 turns": (400, lambda: scoring(chat(300_001, 8))),
    "a 16 MB chat with the most turns": (200, lambda: scoring(chat(MAX_TURNS - 1, ROOM // MAX_TURNS - 40))),
    "34 chats with the most turns": (200, lambda: scoring([chat(MAX_TURNS - 1, 8, n) for n in range(34)], ["b"] * 34)),
    "200,000 tool calls": (200, lambda: scoring(responses=calling([tool(n, arguments={}) for n in range(MARKS // 5)]))),
    "350,000 tools": (400, lambda: scoring(tools=[tool(number) for number in range(MARKS // 3)])),
    "a million numbers as JSON text": (200, lambda: scoring(chat_template_kwargs=f'{{"a":[{"1," * MARKS}1]}}')),
    "500,000 empty lists": (200, lambda: scoring(chat_template_kwargs={"a": [[]] * (MARKS // 2)})),
    "a million variables": (400, lambda: scoring(chat_template_kwargs=dict.fromkeys(map(str, range(MARKS)), 1))),
    "500,000 text parts": (200, lambda: scoring([{"role": "user", "content": [{"text": "a"}] * (MARKS // 2)}])),
    "8,192 short documents": (200, lambda: ("/rerank", {"query": "a", "documents": texts(MAX_QUEUE, 1 << 19)})),
    "16 templated texts of 1 MB": (200, lambda: ("/classify", {"input": texts(16)})),
    "4 rollouts of special tokens": (200, lambda: rollouts([MARKER + tiny.BOS * (MAX_TEMPLATED // 3 - 400)] * 4)),
    "2 rollouts whose 4 MB prompts were cut": (200, lambda: rollouts([long_prompt()[99:]] * 2, [long_prompt()] * 2)),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = tiny.make_model(num_hidden_layers=2, max_position_embeddings=4096)
    folder = tiny.save(tmp_path_factory.mktemp("model"), model)
    one_thread = mock.patch.dict(os.environ, OMP_NUM_THREADS="1")  # The other core is for the clients and the text.
    with one_thread, servers.as_a_command(folder, "--overflow", "truncate") as server:
        server.json("/v1/score", SMALL)
        yield server


@pytest.fixture(scope="module")
def all_waits():
    """The small requests' waits beside each kind that has run."""
    return []


@pytest.mark.parametrize("kind", KINDS)
def test_a_small_request_is_answered_within_a_second(kind, server, all_waits, report):
    status, make_request = KINDS[kind]
    route, fields = make_request()
    body, waits, started = json.dumps(fields, separators=(",", ":")).encode(), [], time.perf_counter()
    with ThreadPoolExecutor() as threads:
        large = threads.submit(urllib3.request, "POST", server.url + route, body=body, **LARGE_OPTIONS)
        while not (waits and large.done()):
            sent = time.perf_counter()
            server.json("/v1/score", SMALL)
            waits.append(time.perf_counter() - sent)
            time.sleep(0.05)
    assert large.result().status == status, large.result().data[:300]
    report.add("worst_requests", kind, seconds=Figure(time.perf_counter() - started, "s"))
    longest = Figure(max(waits), "s", at_most=TARGET_SECONDS)
    report.add("worst_requests", kind, median_wait=Figure(median(waits), "s"), longest_wait=longest)
    all_waits.append(waits)
    if len(all_waits) == len(KINDS):
        worst = {"median_wait": max(map(median, all_waits)), "longest_wait": max(map(max, all_waits))}
        report.add("worst_requests", "worst", **{name: Figure(seconds, "s") for name, seconds in worst.items()})
