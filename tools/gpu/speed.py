"""Times whole jobs against transformers, from text to scores, on random weights and with a cold cache."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM

import sidebranch
from gpu.correctness import without_float8
from gpu.models import language_model, reward_model
from gpu.results import Row
from sidebranch.api.building import prepare
from sidebranch.benchmark.baselines.float8 import float8_rounding
from sidebranch.benchmark.baselines.generating import generate
from sidebranch.benchmark.baselines.judging import JudgingBaseline
from sidebranch.benchmark.baselines.scoring import BaselineTokenizer, Scores, Tokens, TransformersScorer
from sidebranch.benchmark.comparison import Comparison, Rounds, alternate, repeat
from sidebranch.benchmark.machine import find_gpu, watching
from sidebranch.benchmark.timing import score_cold
from sidebranch.benchmark.tolerances import (
    ENOUGH_SCORES,
    SIXTEEN_BIT_TOLERANCE,
    Agreement,
    within,
    within_baseline_error,
)
from sidebranch.benchmark.workloads import PATTERNS, Pattern, Workload, exactly
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.runtime import graphs
from sidebranch.runtime.placement import choose_placement
from testing.baselines import Float32Compute


@dataclass(frozen=True)
class Case:
    prompts: int
    prompt_tokens: int
    candidates: int
    response_tokens: int
    tokens_per_second: int | None = None  # from here on, the targets for an H100
    items_per_second: int | None = None
    speed_up: int | None = None
    busy_percent: int | None = None
    float8_speed_up: float | None = None  # over our own bfloat16

    def make(self) -> Workload:
        sizes = (self.prompt_tokens,) * 2, self.candidates, (self.response_tokens,) * 2
        return Pattern("scalar", *sizes, (0, 0)).make(self.prompts)


_REHEARSAL = "rehearsal", Case(1, 20, 2, 5), 2  # the shape, the job, and the new tokens of each branch
_ROUNDS = 5
_CASES = {
    "Qwen3-0.6B": [Case(1024, 100, 1, 200, items_per_second=1400, busy_percent=95)],
    "Llama-3.1-8B": [
        Case(32, 512, 1, 512, tokens_per_second=42_000, float8_speed_up=1.35),
        Case(1, 2000, 16, 200, speed_up=7),
    ],
    "rehearsal": [Case(4, 20, 4, 5, speed_up=1, float8_speed_up=1)],
}


def measure_scoring(device: torch.device, shape: str) -> Iterator[Row]:
    shape = shape if device.type == "cuda" else "rehearsal"
    folder = reward_model(shape, device, byte_level=True)
    reward = sidebranch.load(folder, device=str(device))
    baseline = load_baseline(folder, device)
    tokenizer = BaselineTokenizer(Checkpoint(folder).tokenizer)
    for case in _CASES[shape]:
        job = case.make()
        name = f"{shape}, {job.description}"
        encode = partial(tokenizer.encode, job.prompts, job.responses)
        score = partial(score_cold, reward, job)
        sequences = encode()
        yield Row.check(f"{name}, against float32 transformers", check_sample(score(), sequences, baseline.score))
        with watching(find_gpu(device)) as readings:
            ours = repeat(score, _ROUNDS)
        typical = median(ours.seconds)
        tokens = sum(len(each.ids) for each in sequences)
        yield Row.figure(name, tokens / typical, "tokens/s", case.tokens_per_second)
        yield Row.figure(name, len(sequences) / typical, "items/s", case.items_per_second)
        yield from (Row.figure(f"{name}, {key}", value, "") for key, value in readings.items() if key != "throttled_by")

        # The sequences have equal lengths, so sorting gains nothing. A small job runs twice, to warm up.
        is_small = len(sequences) <= 32
        strategies = {
            f"batches of {size}": partial(_encode_and_score, baseline, encode, size)
            for size in ((1, 8, 32) if is_small else (32, 128))
        }
        comparison = Comparison(ours, alternate(strategies, 2 if is_small else 1))
        yield Row.figure(name, comparison.speed_up().ratio, "x transformers' best batching", case.speed_up)
        if device.type == "cuda":
            with profile(activities=[ProfilerActivity.CUDA]) as trace:
                score()
            busy = sum(event.device_time for event in trace.events() if event.device_type.name == "CUDA") / 1e6
            yield Row.figure(f"{name}, GPU busy", 100 * busy / typical, "%", case.busy_percent)
    reward.release()
    for case in _CASES[shape]:
        if case.float8_speed_up:
            yield from _measure_float8(shape, case, reward, baseline, folder, device)


def _measure_float8(
    shape: str, case: Case, usual: sidebranch.Reward, baseline: TransformersScorer, folder: Path, device: torch.device
) -> Iterator[Row]:
    """Times FP8 against our default dtype. The check leaves the baseline's weights rounded, so it must come last."""
    if lack := without_float8(device):
        yield lack
        return
    job = case.make()
    name = f"{shape} in float8, {job.description}"
    reward = sidebranch.load(folder, device=str(device), dtype="float8")
    scores = score_cold(reward, job)
    score_cold(usual, job)
    rounds = alternate({"float8": partial(score_cold, reward, job), "usual": partial(score_cold, usual, job)}, 3)
    comparison = Comparison(rounds["float8"], {"bfloat16": rounds["usual"]})
    yield Row.figure(name, comparison.speed_up().ratio, "x bfloat16", case.float8_speed_up)
    sequences = BaselineTokenizer(Checkpoint(folder).tokenizer).encode(job.prompts, job.responses)
    agreement = check_sample(scores, sequences, baseline.score, rounding=float8_rounding())
    yield Row.check(f"{name}, against float32 transformers", agreement)


def measure_graphs(device: torch.device, shape: str) -> Iterator[Row]:
    """Times one step of each size with and without a CUDA graph, also above the size that the engine captures."""
    on_gpu = device.type == "cuda"
    folder = reward_model(shape if on_gpu else "rehearsal", device)
    rewards = {
        name: sidebranch.load(folder, device=str(device), graphs=name == "graphs") for name in ("graphs", "eager")
    }
    with patch.object(graphs, "_MOST_ROWS", 4096):
        for tokens in (2048, 1024, 512, 128) if on_gpu else (128,):
            job = Case(1, tokens - 64, 4, 8).make()
            calls = {name: partial(score_cold, reward, job) for name, reward in rewards.items()}
            alternate(calls, 4)  # A size is captured on its third use.
            rounds = alternate(calls, 20 if on_gpu else 1)
            name = f"{shape}, a step of about {tokens:,} tokens"
            eager = rounds["eager"].scores[-1]
            allowed = SIXTEEN_BIT_TOLERANCE * max(1, *map(abs, eager))
            yield Row.check(f"{name}, graphs against eager", within(rounds["graphs"].scores, eager, allowed))
            yield Row.figure(name, Comparison(rounds.pop("graphs"), rounds).speed_up().ratio, "x eager")


def _encode_and_score(baseline: TransformersScorer, encode: Callable[[], list[Tokens]], batch_size: int) -> Scores:
    return baseline.score(encode(), batch_size)


def measure_judge(device: torch.device, kind: str) -> Iterator[Row]:
    """Times a rubric against transformers, which starts from our token ids."""
    shape = "Llama-3.1-8B"
    pattern = PATTERNS[kind]
    if device.type != "cuda":
        shape = "rehearsal"
        pattern = replace(pattern, prompt_tokens=(9, 9), responses=2, response_tokens=(5, 5))
    keys = {"kind": kind, "model": language_model(shape, device), "device": str(device), **pattern.settings}
    job = pattern.make(1)
    name = f"a judge, {shape}, {job.description}, 12 criteria"
    reward = sidebranch.load(keys)
    explained = reward.explain(job.prompts, job.responses)
    ours = repeat(partial(score_cold, reward, job), _ROUNDS)

    # Check only the first response's verdicts, each as a rubric of one criterion.
    recipe, setup = prepare(keys)
    baseline = JudgingBaseline(kind, recipe, setup, device, setup.placement.dtype)
    first = explained[0]
    alone = [replace(first, token_ids={criterion: ids}) for criterion, ids in first.token_ids.items()]
    verdicts = [first.parts[criterion] * len(alone) for criterion in first.token_ids]  # A part is verdict / criteria.
    agreement = check_sample(verdicts, alone, partial(baseline.score, job))
    yield Row.check(f"{name}, against float32 transformers", agreement)
    comparison = Comparison(ours, alternate(baseline.strategies(job, explained), 1))
    yield Row.figure(name, comparison.speed_up().ratio, "x transformers' best batching", 10)


def check_sample(
    scores: Any,
    inputs: list[Any],
    score_on_baseline: Callable[[list[Any]], Scores],
    rounding: AbstractContextManager[object] | None = None,
) -> Agreement:
    """Checks an evenly spaced sample of the scores against float32, which is too slow at these shapes for them all.

    The allowed error is twice that of the baseline in its own dtype, with any further `rounding` in force.
    """
    spaced = slice(None, None, max(len(inputs) // ENOUGH_SCORES, 1))
    with Float32Compute():
        exact = score_on_baseline(inputs[spaced])
    with rounding or nullcontext():
        return within_baseline_error(scores[spaced], exact, score_on_baseline(inputs[spaced]))


def measure_branches(device: torch.device, shape: str) -> Iterator[Row]:
    """Times five side branches against `generate` followed by scoring."""
    shape, case, new = (shape, Case(1, 256, 16, 128), 128) if device.type == "cuda" else _REHEARSAL
    folder = reward_model(shape, device)
    job = case.make()
    baseline = load_baseline(folder, device)
    name = f"{shape}, 5 branches x {len(job.responses)} responses x {new} tokens"
    ours, explained = _time(folder, job, new, device, streams=True)
    yield _check(name, explained, baseline)

    [classifier] = baseline.models
    with torch.device("meta"):
        generator = AutoModelForCausalLM.from_config(classifier.config, dtype=classifier.dtype).eval()
    generator.model = classifier.model
    generator.lm_head.weight = classifier.model.embed_tokens.weight

    def theirs() -> None:
        for branch in explained[0].texts:
            generate(generator, [each.token_ids[branch][:-new] for each in explained], do_sample=False, **exactly(new))
        baseline.score([Tokens(each.token_ids["reward"]) for each in explained], len(explained))

    yield Row.figure(name, median(ours.seconds), "s")
    yield Row.figure(
        name, Comparison(ours, {"generate": repeat(theirs, 1)}).speed_up().ratio, "x generate, then scoring", 10
    )


def measure_streams(device: torch.device, shape: str) -> Iterator[Row]:
    """Times several streams against one. The job fills five decode steps, so that prefill overlaps with decoding."""
    shape, case, new = (shape, Case(32, 256, 8, 128), 32) if device.type == "cuda" else _REHEARSAL
    folder = reward_model(shape, device)
    job = case.make()
    baseline = load_baseline(folder, device)
    name = f"{shape}, 5 branches x {len(job.responses)} responses x {new} tokens"
    rounds = {}
    for streams in (True, False):
        rounds[streams], explained = _time(folder, job, new, device, streams)
        yield _check(f"{name}, streams={streams}", explained, baseline)
    comparison = Comparison(rounds[True], {"one stream": rounds[False]})
    yield Row.figure(name, comparison.speed_up().ratio, "x one stream", 1.1)


def load_baseline(folder: Path, device: torch.device, dtype: torch.dtype | None = None) -> TransformersScorer:
    dtype = dtype or choose_placement(device, "auto", "auto").dtype
    return TransformersScorer.load([Checkpoint(folder)], device, dtype)


def _time(
    folder: Path, job: Workload, new: int, device: torch.device, streams: bool
) -> tuple[Rounds, list[sidebranch.Explanation]]:
    keys = {"kind": "structural", "model": folder, "generator": folder, "trained": True, **exactly(new)}
    reward = sidebranch.load(keys, device=str(device), streams=streams)
    explained = reward.explain(job.prompts, job.responses)  # The first call compiles and captures graphs.
    rounds = repeat(partial(score_cold, reward, job), 3)
    reward.release()
    return rounds, explained


def _check(name: str, explained: list[sidebranch.Explanation], baseline: TransformersScorer) -> Row:
    scores = [each.score for each in explained]
    sequences = [Tokens(each.token_ids["reward"]) for each in explained]
    return Row.check(f"{name}, against float32 transformers", check_sample(scores, sequences, baseline.score))
