"""The work of `sidebranch check`: runs one job on this engine and on transformers, and compares them."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from numpy.typing import ArrayLike
from transformers.utils.logging import disable_progress_bar

from sidebranch.api.building import build, kind_of, parts_of, read_arguments, set_up
from sidebranch.api.reward import Reward
from sidebranch.benchmark.baselines.choosing import (
    LoadBaseline,
    ScoringBaseline,
    baseline_checkpoints,
    baseline_tokenizer,
    has_judge,
    has_scorer,
    starts_from_text,
)
from sidebranch.benchmark.baselines.float8 import runs_in_float8
from sidebranch.benchmark.baselines.judging import JudgingBaseline
from sidebranch.benchmark.baselines.replay import ReplayBaseline, record
from sidebranch.benchmark.baselines.scoring import (
    BaselineTokenizer,
)
from sidebranch.benchmark.comparison import compare_with_transformers, repeat, score_with_our_rounding
from sidebranch.benchmark.records import UserRecords
from sidebranch.benchmark.subject import Subject
from sidebranch.benchmark.timing import score_cold
from sidebranch.benchmark.tolerances import Agreement, within, within_baseline_error
from sidebranch.benchmark.workloads import Pattern, Workload
from sidebranch.config.recipe import Recipe
from sidebranch.data.fields import check_mappings
from sidebranch.errors import InputError
from sidebranch.rewards.results import Explanation
from sidebranch.rewards.setup import Setup
from sidebranch.runtime.placement import Placement
from sidebranch.runtime.stats import Stats, since

BEST_OF_N = Pattern("scalar", (200, 200), 8, (20, 60), (1, 8))
# FP8 is checked on at least this many prompts. One would be a poor sample, since its responses have similar errors.
_FLOAT8_PROMPTS = 4


@dataclass(frozen=True)
class CheckResult:
    placement: Placement
    reward: str  # the reward's name in the report
    paths: list[str]  # how each of its models runs, and why
    is_implicit: bool
    job: str  # its description
    responses: int
    tokens: int
    shared: float  # the fraction of the input tokens that sharing saved us from computing
    agreement: Agreement  # with float32 transformers; for a DPO reward, per token
    seconds: float
    baseline_seconds: float
    baseline_strategy: str  # the fastest batching strategy
    texts: tuple[int, int]  # how many of the texts that transformers generated again equal ours, and how many in all
    bfloat16_difference: float | None = None  # under float8: how far transformers in bfloat16 is from float32

    @property
    def holds(self) -> bool:
        """Whether the scores agree, and in float32 half of the texts too, since a near tie can change a text."""
        equal, count = self.texts
        return self.agreement.holds and (2 * equal >= count or self.placement.dtype != torch.float32)


@dataclass(frozen=True)
class _Method:
    """How to check one kind of reward, with what a first, untimed run of the job gave."""

    title: str
    job: Workload
    stats: Stats
    tokens: int
    load_baseline: LoadBaseline
    explained: Sequence[Explanation] = ()
    values: ArrayLike | None = None  # what the baseline must reproduce, if not the scores of our timed rounds
    summed_tokens: ArrayLike = 1  # how many tokens' log-probabilities each score adds up
    error_strategies: Sequence[str] | None = None  # the strategies whose 16-bit error bounds ours; by default, all
    our_rounds: int = 2
    baseline_rounds: int = 1


def check_model(arguments: dict[str, Any], records: UserRecords | None = None) -> Iterator[CheckResult]:
    """Checks the reward that `load(**arguments)` gives, or each part of a sum that has a model.

    The job is the user's `records`, or else a built-in Best-of-N.
    """
    disable_progress_bar()
    with records.naming_errors() if records else nullcontext():
        yield from _check(*read_arguments(**arguments), records, is_part=False)


def _check(named: Recipe, given: dict[str, Any], records: UserRecords | None, is_part: bool) -> Iterator[CheckResult]:
    recipe, setup = set_up(named, given)
    kind = kind_of(recipe, setup)
    if not recipe.has_models:
        build(named, given)
    elif recipe.parts:
        for part, overrides in parts_of(kind, recipe, given):
            for result in _check(part, overrides, records, is_part=True):
                yield replace(result, reward=f"part {part.name}: {result.reward}")
            gc.collect()  # Free this part's baseline before the next part loads.
    else:
        yield _check_reward(lambda changes: build(named, given | changes), kind, recipe, setup, records, is_part)


def _check_reward(
    rebuild: Callable[[dict[str, Any]], Reward],
    kind: str,
    recipe: Recipe,
    setup: Setup,
    records: UserRecords | None,
    is_part: bool,
) -> CheckResult:
    """Runs the job on this engine and then on transformers, with one copy of the weights in memory at a time."""
    subject = Subject(rebuild({}), kind, recipe, setup, has_workload_settings=False, rebuild=rebuild)
    job = _users_job(subject, records, is_part) if records else None
    if has_judge(kind, recipe, setup):
        method = _judging_method(subject, job or _job_for(subject))
    elif has_scorer(kind, setup) and (job is None or starts_from_text(subject, job)):
        method = _scoring_method(subject, job)
    else:
        method = _replay_method(subject, job or _job_for(subject))
    ours = repeat(partial(score_cold, subject.reward, method.job), method.our_rounds)
    if method.values is not None:
        ours = replace(ours, scores=[method.values])
    paths = subject.reward.paths
    subject.reward.release()
    del subject

    jobs = [(method.job, method.explained)]
    comparison, baseline = compare_with_transformers(ours, method.load_baseline, setup, jobs, method.baseline_rounds)
    if comparison.exact is None:
        # With large scores, transformers' strategies disagree even in float32, so they are measured against the first.
        unbatched = next(iter(comparison.baselines.values()))
        agreement = replace(comparison, exact=unbatched.scores[-1]).agreement(per=method.summed_tokens)
    else:
        agreement = comparison.agreement(per=method.summed_tokens, names=method.error_strategies)
    texts = baseline.count_equal_texts() if isinstance(baseline, ReplayBaseline) else (0, 0)
    bfloat16_difference = None
    if runs_in_float8(setup):
        assert comparison.exact is not None
        unrounded = next(iter(comparison.baselines.values())).scores
        bfloat16_difference = within(unrounded, comparison.exact, per=method.summed_tokens).difference
        rounded = score_with_our_rounding(baseline, setup, jobs)
        agreement = within_baseline_error(ours.scores, comparison.exact, rounded, per=method.summed_tokens)
    # Neither side is warmed up separately, so each side's time is that of its best round.
    best_times = {name: min(rounds.seconds) for name, rounds in comparison.baselines.items()}
    fastest = min(best_times, key=best_times.__getitem__)
    return CheckResult(
        setup.placement,
        method.title,
        paths,
        is_implicit=kind == "implicit",
        job=method.job.description,
        responses=len(method.job.responses),
        tokens=method.tokens,
        shared=1 - method.stats.computed_tokens / method.stats.input_tokens,
        agreement=agreement,
        seconds=min(ours.seconds),
        baseline_seconds=best_times[fastest],
        baseline_strategy=f"{fastest}, and given the generated texts" if method.stats.generated_tokens else fastest,
        texts=texts,
        bfloat16_difference=bfloat16_difference,
    )


def _users_job(subject: Subject, records: UserRecords, is_part: bool) -> Workload:
    if not is_part:  # In a sum, a mapped field may be for another part.
        check_mappings(records.reader, subject.reward.columns)
    job = records.workload(subject.reward.columns)
    if subject.setup.placement.dtype != torch.float32 and len(job.responses) < BEST_OF_N.responses:
        raise InputError(
            f"{records.file}: gives {len(job.responses)} responses, but rounding errors can be compared only over at "
            f"least {BEST_OF_N.responses}; add some, or pass --dtype float32"
        )
    return job


def _scoring_method(subject: Subject, job: Workload | None) -> _Method:
    """For a classifier or a DPO pair, transformers starts from the text."""
    setup = subject.setup
    is_implicit = subject.kind == "implicit"
    checkpoints = baseline_checkpoints(setup)
    tokenizer = baseline_tokenizer(setup)
    limit = setup.options.max_length or min(checkpoint.config.max_position_embeddings for checkpoint in checkpoints)
    job = job or _job_that_fits(tokenizer, _count_prompts(setup.placement), limit)
    score_cold(subject.reward, job)  # This comes first, since its error for a bad record is the clearer one.
    sequences = tokenizer.encode(job.prompts, job.responses, is_implicit)
    return _Method(
        "DPO" if is_implicit else "scalar head",
        job,
        subject.reward.stats,
        sum(len(tokens.ids) for tokens in sequences),
        partial(ScoringBaseline, subject.kind, setup),
        summed_tokens=[tokens.response_length for tokens in sequences] if len(checkpoints) == 2 else 1,
        error_strategies=["one at a time"],
        baseline_rounds=2,
    )


def _judging_method(subject: Subject, job: Workload) -> _Method:
    """For a judge, transformers reads the token ids that our verdicts were read after, with any generated text."""
    explained = subject.reward.explain(job.prompts, job.responses, columns=job.columns)
    stats = subject.reward.stats
    return _Method(
        {"scalar": "reranker", "structural": "side branches and a judge"}.get(subject.kind, subject.kind),
        job,
        stats,
        stats.input_tokens,
        partial(JudgingBaseline, subject.kind, subject.recipe, subject.setup),
        explained,
        values=[explanation.score for explanation in explained],
    )


def _replay_method(subject: Subject, job: Workload) -> _Method:
    """For any other reward, the baseline is the same reward with `backend="transformers"`.

    The two are compared on each request to the model, except that embedders are compared on their final scores.
    """
    earlier_stats = subject.reward.stats
    recording = record(subject.reward, job)
    stats = since(earlier_stats, subject.reward.stats)
    replayed = None if subject.kind == "semantic" else recording
    load_baseline = partial(ReplayBaseline.load, subject.rebuild, replayed)
    values = replayed.values if replayed else None
    return _Method(subject.kind, job, stats, stats.input_tokens, load_baseline, values=values, our_rounds=1)


def _job_for(subject: Subject) -> Workload:
    return subject.make_job(BEST_OF_N, _count_prompts(subject.setup.placement))


def _count_prompts(placement: Placement) -> int:
    prompts = BEST_OF_N.default_prompts(placement.device.type)
    return max(prompts, _FLOAT8_PROMPTS) if placement.is_float8 else prompts


def _job_that_fits(tokenizer: BaselineTokenizer, prompts: int, limit: int) -> Workload:
    """Halves the job's texts until they fit the model."""
    for max_words in (None, 128, 64, 32, 16, 8, 4):
        job = BEST_OF_N.make(prompts, max_words=max_words)
        if all(len(tokens.ids) <= limit for tokens in tokenizer.encode(job.prompts, job.responses)):
            return job
    raise InputError(f"even the shortest sample is longer than max_length, {limit}")
