"""Checks what a trainer on the same GPU relies on: releasing memory, running short of it, and a failed capture."""

import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

import sidebranch
from gpu.correctness import REAL_HEADS, score_singly
from gpu.results import Row
from sidebranch.benchmark.timing import seconds
from sidebranch.benchmark.tolerances import Agreement, within
from sidebranch.runtime import graphs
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
    with reading_back, warnings.catch_warnings(record=True, action="always") as caught:
        yield Row.check("scores after a failed capture", within(score_singly(reward, job), expected))
    yield Row.check("one notice of eager steps", _once("without CUDA graphs", caught))
    yield Row.check("random numbers after it", within([torch.rand(4096, device=device).mean().item()], [0.5], 0.05))


def _once(words: str, caught: list[warnings.WarningMessage] | None) -> Agreement:
    return Agreement(abs(sum(words in str(each.message) for each in caught or ()) - 1), 0)
