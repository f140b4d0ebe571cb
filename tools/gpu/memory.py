"""Checks what a trainer relies on: releasing memory, running short of it, a failed capture, and a server's cache."""

import asyncio
import random
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import sidebranch
from gpu.correctness import REAL_HEADS, small_steps
from gpu.results import Row
from sidebranch.benchmark.timing import seconds
from sidebranch.benchmark.tolerances import Agreement, within
from sidebranch.rewards.call import make_call
from sidebranch.runtime import graphs
from sidebranch.serving.engines import LocalEngine
from testing import tiny


def check_memory(device: torch.device) -> Iterator[Row]:
    on_gpu = device.type == "cuda"
    job = tiny.candidates(0, 48, 4, 300, 150) if on_gpu else tiny.candidates()
    with tempfile.TemporaryDirectory() as name:
        folder = tiny.save(Path(name), tiny.make_model("qwen3", **(REAL_HEADS if on_gpu else {})))
        reward = sidebranch.load(folder, device=str(device), dtype="float32")
    score = partial(reward.score, *job)
    expected = score()
    reward.clear_cache()
    usual = seconds(score)
    for weights in (False, True, True):
        took = seconds(partial(reward.release, weights=weights)) + seconds(score)
        yield Row.figure(f"release(weights={weights}) and a call, beyond a call", 1000 * (took - usual), "ms")
        yield Row.check(f"scores after release(weights={weights})", within(score(), expected))
    if not on_gpu:
        return

    reward.release()
    total = torch.cuda.mem_get_info(device)[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(device) + (128 << 20)) / total, device)
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield Row.check("scores when memory is short", within(score(), expected))
    yield Row.check("one notice of smaller steps", _once("ran out of memory", caught))
    torch.cuda.set_per_process_memory_fraction(1.0, device)

    reward.release()
    reading_back = patch.object(graphs, "_run_on_buffers", lambda _, inputs, __: inputs.rows.tokens.tolist())
    with small_steps(), reading_back, warnings.catch_warnings(record=True, action="always") as caught:
        yield Row.check("scores after a failed capture", within(score(), expected))
    yield Row.check("one notice of eager steps", _once("without CUDA graphs", caught))
    yield Row.check("random numbers after it", within([torch.rand(4096, device=device).mean().item()], [0.5], 0.05))


def check_server_pool(device: torch.device, front_end: str) -> Iterator[Row]:
    """Sends 64 prompts' samples to a server's engine one at a time, shuffled. Their KV takes over 2 GB."""
    on_gpu = device.type == "cuda"
    prompts, samples, words = (64, 8, 300) if on_gpu else (3, 2, 30)
    pairs = [(f"{prompt:03}{' a' * words}", f"{sample} a a") for prompt in range(prompts) for sample in range(samples)]
    random.Random(0).shuffle(pairs)
    # In float32, 16 of these layers have as many bytes of KV for each token as Llama-3.1-8B has in bfloat16.
    real = {"num_hidden_layers": 16, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    sizes: dict[str, Any] = real if on_gpu else {"num_attention_heads": 2}
    with tempfile.TemporaryDirectory() as name:
        folder = tiny.save(Path(name), tiny.make_model("llama", hidden_size=64, **sizes))
        load = partial(sidebranch.load, folder, device=str(device), dtype="float32")
        reward = load()
        expected = reward.score(*zip(*pairs, strict=True))
        reward.release()
        server = LocalEngine(load)

    async def send() -> list[float]:
        calls = (make_call((), prompt, [response], None, traits=server.info) for prompt, response in pairs)
        return [float((await server.score(call)).evaluation.scores[0]) for call in calls]

    try:
        yield Row.check(f"a {front_end}'s single samples against one call", within(asyncio.run(send()), expected))
        ratio = server.stats.computed_tokens / reward.stats.computed_tokens
        yield Row.check(f"a {front_end}'s computed tokens over the distinct tokens", Agreement(ratio, 1.1))
    finally:
        server.close()


def _once(words: str, caught: list[warnings.WarningMessage] | None) -> Agreement:
    return Agreement(abs(sum(words in str(each.message) for each in caught or ()) - 1), 0)
