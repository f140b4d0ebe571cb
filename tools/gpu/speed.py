"""Times whole jobs beside transformers, from text to scores, on random weights and with a cold cache."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

import sidebranch
from gpu.folders import language_model, reward_model
from gpu.row import Row
from sidebranch.api.building import prepare
from sidebranch.benchmark.gpu_watch import find_gpu, watching
from sidebranch.benchmark.peers.judging import JudgingPeer
from sidebranch.benchmark.peers.loading import Float32Compute
from sidebranch.benchmark.peers.scoring import PeerTokenizer, Tokens, TransformersScorer
from sidebranch.benchmark.timing import score_cold, seconds
from sidebranch.benchmark.tolerances import ENOUGH_SCORES, Agreement, within_peer_error
from sidebranch.benchmark.workloads import PATTERNS, Pattern, Workload
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.runtime.placement import choose_placement


@dataclass(frozen=True)
class Case:
    prompts: int
    prompt_tokens: int
    candidates: int
    response_tokens: int
    tokens_a_second: int | None = None  # the targets, on an H100
    items_a_second: int | None = None
    speed_up: int | None = None
    busy_percent: int | None = None

    def make(self) -> Workload:
        sizes = (self.prompt_tokens,) * 2, self.candidates, (self.response_tokens,) * 2
        return Pattern("scalar", *sizes, (0, 0)).make(self.prompts)


_CASES = {
    "Qwen3-0.6B": [Case(1024, 100, 1, 200, items_a_second=1400, busy_percent=95)],
    "Llama-3.1-8B": [Case(32, 512, 1, 512, tokens_a_second=42_000), Case(1, 2000, 16, 200, speed_up=7)],
    "rehearsal": [Case(2, 20, 3, 5, speed_up=1)],
}


def measure_scoring(device: torch.device, shape: str) -> Iterator[Row]:
    shape, dtype = shape if device.type == "cuda" else "rehearsal", choose_placement(device, "auto", "auto").dtype
    checkpoint = Checkpoint(folder := reward_model(shape, device, byte_level=True))
    reward, peer = sidebranch.load(folder, device=str(device)), TransformersScorer.load([checkpoint], device, dtype)
    for case in _CASES[shape]:
        job = case.make()
        name, encode = f"{shape}, {job.description}", partial(PeerTokenizer(checkpoint.tokenizer).encode, job.prompts)
        sequences, score = encode(job.responses), partial(score_cold, reward, job)
        yield Row.check(f"{name}, against float32 transformers", check_sample(score(), sequences, peer))
        with watching(find_gpu(device)) as readings:
            ours = median(seconds(score) for _ in range(5))
        yield Row.figure(name, sum(len(each.ids) for each in sequences) / ours, "tokens/s", case.tokens_a_second)
        yield Row.figure(name, len(sequences) / ours, "items/s", case.items_a_second)
        yield from (Row.figure(f"{name}, {key}", value, "") for key, value in readings.items() if key != "throttled_by")

        sizes = (1, 8, 32, 32) if len(sequences) <= 32 else (32, 128)  # Equal lengths need no sort.
        best = min(seconds(partial(peer.score, sequences, size)) for size in sizes)
        best += seconds(partial(encode, job.responses))
        yield Row.figure(name, best / ours, "x transformers' best batching", case.speed_up)
        if device.type == "cuda":
            with profile(activities=[ProfilerActivity.CUDA]) as trace:
                score()
            busy = sum(event.device_time for event in trace.events() if event.device_type.name == "CUDA") / 1e6
            yield Row.figure(f"{name}, GPU busy", 100 * busy / ours, "%", case.busy_percent)


def measure_judge(device: torch.device, kind: str) -> Iterator[Row]:
    """The peer starts from our token ids."""
    shape, pattern = "Llama-3.1-8B", PATTERNS[kind]
    if device.type != "cuda":
        shape, pattern = "rehearsal", replace(pattern, prompt_tokens=(9, 9), responses=2, response_tokens=(5, 5))
    keys = {"kind": kind, "model": language_model(shape, device), "device": str(device), **pattern.settings}
    job, reward, (recipe, setup) = pattern.make(1), sidebranch.load(keys), prepare(keys)
    explained, name = reward.explain(job.prompts, job.responses), f"a judge, {shape}, {job.description}, 12 criteria"
    ours = median(seconds(partial(score_cold, reward, job)) for _ in range(5))

    # One response's verdicts are checked, since float32 is slow at this shape.
    peer, first = JudgingPeer(kind, recipe, setup, device, setup.placement.dtype), explained[0]
    alone = [replace(first, token_ids={criterion: ids}) for criterion, ids in first.token_ids.items()]
    with Float32Compute():
        exact = peer.score(job, alone)
    verdicts = [first.parts[criterion] * len(alone) for criterion in first.token_ids]  # Each part is an equal share.
    yield Row.check(f"{name}, against float32 transformers", within_peer_error(verdicts, exact, peer.score(job, alone)))
    best = min(map(seconds, peer.strategies(job, explained).values()))
    yield Row.figure(name, best / ours, "x transformers' best batching", 10)


def check_sample(scores: Any, sequences: list[Tokens], peer: TransformersScorer) -> Agreement:
    """Checks evenly spaced scores, since float32 is slow at these shapes."""
    spaced = slice(None, None, max(len(sequences) // ENOUGH_SCORES, 1))
    with Float32Compute():
        exact = peer.score(sequences[spaced])
    return within_peer_error(scores[spaced], exact, peer.score(sequences[spaced]))
