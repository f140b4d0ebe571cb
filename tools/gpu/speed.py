"""Times whole jobs against transformers, from text to scores, on random weights and with a cold cache."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM

import sidebranch
from gpu.models import language_model, reward_model
from gpu.results import Row
from sidebranch.api.building import prepare
from sidebranch.benchmark.baselines.generating import generate
from sidebranch.benchmark.baselines.judging import JudgingBaseline
from sidebranch.benchmark.baselines.scoring import BaselineTokenizer, Tokens, TransformersScorer
from sidebranch.benchmark.machine import find_gpu, watching
from sidebranch.benchmark.timing import score_cold, seconds
from sidebranch.benchmark.tolerances import ENOUGH_SCORES, Agreement, within_baseline_error
from sidebranch.benchmark.workloads import PATTERNS, Pattern, Workload, exactly
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.runtime.placement import choose_placement
from testing.baselines import Float32Compute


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


_REHEARSAL = "rehearsal", Case(1, 20, 2, 5), 2  # the shape, the job, and the new tokens of each branch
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
        name, encode = (
            f"{shape}, {job.description}",
            partial(BaselineTokenizer(checkpoint.tokenizer).encode, job.prompts),
        )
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
    peer, first = JudgingBaseline(kind, recipe, setup, device, setup.placement.dtype), explained[0]
    alone = [replace(first, token_ids={criterion: ids}) for criterion, ids in first.token_ids.items()]
    with Float32Compute():
        exact = peer.score(job, alone)
    verdicts = [first.parts[criterion] * len(alone) for criterion in first.token_ids]  # Each part is an equal share.
    yield Row.check(
        f"{name}, against float32 transformers", within_baseline_error(verdicts, exact, peer.score(job, alone))
    )
    best = min(map(seconds, peer.strategies(job, explained).values()))
    yield Row.figure(name, best / ours, "x transformers' best batching", 10)


def check_sample(scores: Any, sequences: list[Tokens], peer: TransformersScorer) -> Agreement:
    """Checks evenly spaced scores, since float32 is slow at these shapes."""
    spaced = slice(None, None, max(len(sequences) // ENOUGH_SCORES, 1))
    with Float32Compute():
        exact = peer.score(sequences[spaced])
    return within_baseline_error(scores[spaced], exact, peer.score(sequences[spaced]))


def measure_branches(device: torch.device, shape: str) -> Iterator[Row]:
    shape, case, new = (shape, Case(1, 256, 16, 128), 128) if device.type == "cuda" else _REHEARSAL
    folder, job = reward_model(shape, device), case.make()
    peer, name = _load_peer(folder, device), f"{shape}, 5 branches x {len(job.responses)} responses x {new} tokens"
    ours, explained = _time(folder, job, new, device, streams=True)
    yield _check(name, explained, peer)

    [classifier] = peer.models
    with torch.device("meta"):
        generator = AutoModelForCausalLM.from_config(classifier.config, dtype=classifier.dtype).eval()
    generator.model, generator.lm_head.weight = classifier.model, classifier.model.embed_tokens.weight

    def theirs() -> None:
        for branch in explained[0].texts:
            generate(generator, [each.token_ids[branch][:-new] for each in explained], do_sample=False, **exactly(new))
        peer.score([Tokens(each.token_ids["reward"]) for each in explained], len(explained))

    yield Row.figure(name, ours, "s")
    yield Row.figure(name, seconds(theirs) / ours, "x generate, then scoring", 10)


def measure_streams(device: torch.device, shape: str) -> Iterator[Row]:
    """The job has five times a step's rows, so that some texts are prefilled and scored while others decode."""
    shape, case, new = (shape, Case(32, 256, 8, 128), 32) if device.type == "cuda" else _REHEARSAL
    folder, job = reward_model(shape, device), case.make()
    peer, name = _load_peer(folder, device), f"{shape}, 5 branches x {len(job.responses)} responses x {new} tokens"
    times = {}
    for streams in (True, False):
        times[streams], explained = _time(folder, job, new, device, streams)
        yield _check(f"{name}, streams={streams}", explained, peer)
    yield Row.figure(name, times[False] / times[True], "x one stream", 1.1)


def _load_peer(folder: Path, device: torch.device) -> TransformersScorer:
    return TransformersScorer.load([Checkpoint(folder)], device, choose_placement(device, "auto", "auto").dtype)


def _time(
    folder: Path, job: Workload, new: int, device: torch.device, streams: bool
) -> tuple[float, list[sidebranch.Explanation]]:
    keys = {"kind": "structural", "model": folder, "generator": folder, "trained": True, **exactly(new)}
    reward = sidebranch.load(keys, device=str(device), streams=streams)
    explained = reward.explain(job.prompts, job.responses)  # This compiles and captures.
    typical = median(seconds(partial(score_cold, reward, job)) for _ in range(3))
    reward.release()
    return typical, explained


def _check(name: str, explained: list[sidebranch.Explanation], peer: TransformersScorer) -> Row:
    scores, sequences = [each.score for each in explained], [Tokens(each.token_ids["reward"]) for each in explained]
    return Row.check(f"{name}, against float32 transformers", check_sample(scores, sequences, peer))
