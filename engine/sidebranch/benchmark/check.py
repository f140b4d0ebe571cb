"""The work of `sidebranch check`: runs one Best-of-N job on this engine and on transformers, and compares them."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.utils.logging import disable_progress_bar

from sidebranch.api.building import build, kind_of, parts_of, read_arguments, set_up
from sidebranch.api.reward import Reward
from sidebranch.benchmark.baselines.choosing import baseline_checkpoints, baseline_tokenizer, has_judge, has_scorer
from sidebranch.benchmark.baselines.judging import JudgingBaseline
from sidebranch.benchmark.baselines.scoring import (
    BaselineTokenizer,
    Scores,
    Strategies,
    TransformersScorer,
    float32_device,
)
from sidebranch.benchmark.subject import Subject
from sidebranch.benchmark.timing import score_cold, timed
from sidebranch.benchmark.tolerances import Agreement, within_baseline_error
from sidebranch.benchmark.workloads import Pattern, Workload
from sidebranch.config.recipe import Recipe
from sidebranch.errors import InputError
from sidebranch.planning.request import Generation, Readout, Request
from sidebranch.rewards.setup import Setup
from sidebranch.rows import all_good
from sidebranch.runtime.job import Job
from sidebranch.runtime.placement import Placement
from sidebranch.runtime.stats import since

BEST_OF_N = Pattern("scalar", (200, 200), 8, (20, 60), (1, 8))
_TEXTS = 4  # This many are generated again, which is slow with nothing shared.


@dataclass(frozen=True)
class CheckResult:
    placement: Placement
    reward: str  # what the report calls it
    paths: list[str]  # how each of its models runs, and why
    is_implicit: bool
    responses: int
    tokens: int
    shared: float  # the share of the tokens that we did not compute
    agreement: Agreement  # with float32 transformers; for a DPO reward, for each token
    seconds: float
    peer_seconds: float
    peer_strategy: str  # the fastest
    texts: tuple[int, int] = (0, 0)  # the equal ones among the texts that transformers generated again, and all

    @property
    def holds(self) -> bool:
        """The scores must agree, and in float32 half of the texts too. A near tie may send a text another way."""
        equal, count = self.texts
        return self.agreement.holds and (2 * equal >= count or self.placement.dtype != torch.float32)


def check_model(arguments: dict[str, Any]) -> Iterator[CheckResult]:
    """Checks the reward that `load(**arguments)` gives, or each part of a sum that has a model."""
    disable_progress_bar()
    return _check(*read_arguments(**arguments))


def _check(named: Recipe, given: dict[str, Any]) -> Iterator[CheckResult]:
    """Only one copy of the weights is in memory at a time."""
    recipe, setup = set_up(named, given)
    kind, load = kind_of(recipe, setup), partial(build, named, given)
    if not recipe.has_models:
        load()
    elif recipe.parts:
        for part, overrides in parts_of(kind, recipe, given):
            yield from (replace(each, reward=f"part {part.name}: {each.reward}") for each in _check(part, overrides))
    elif has_judge(kind, recipe, setup):
        yield _check_judge(load, kind, recipe, setup)
    elif has_scorer(kind, setup):
        yield _check_scorer(load, setup)
    else:
        yield _check_by_replay(named, given, kind, recipe, setup)


def _check_by_replay(named: Recipe, given: dict[str, Any], kind: str, recipe: Recipe, setup: Setup) -> CheckResult:
    """The peer is the same reward with `backend="transformers"`. An embedder's scores are compared whole."""
    placement, reward = setup.placement, build(named, given)
    max_words = Subject(reward, kind, recipe, setup, has_workload_settings=False).max_words
    job = BEST_OF_N.make(BEST_OF_N.default_prompts(placement.device.type), reward.columns, max_words)
    before, recording = reward.stats, record(reward, job)
    stats, paths = since(before, reward.stats), reward.paths
    scores, our_seconds = _best_of(partial(score_cold, reward, job), runs=1)
    reward.release()
    del reward

    def run_peer(**options: Any) -> tuple[Scores, float, int]:
        gc.collect()
        with warnings.catch_warnings(action="ignore"):
            peer = build(named, given | {"backend": "transformers"} | options)
        read = partial(score_cold, peer, job) if kind == "semantic" else partial(recording.read_again, peer)
        values, seconds = timed(read)
        return np.asarray(values), seconds, recording.count_equal_texts(peer) if recording.texts and not options else 0

    theirs, peer_seconds, equal_texts = run_peer()
    exact = theirs
    if placement.dtype != torch.float32:
        exact = run_peer(dtype="float32", device=str(float32_device([setup.checkpoint], placement.device)))[0]
    return CheckResult(
        placement,
        kind,
        paths,
        is_implicit=kind == "implicit",
        responses=len(job.responses),
        tokens=stats.input_tokens,
        shared=1 - stats.computed_tokens / stats.input_tokens,
        agreement=within_baseline_error(scores if kind == "semantic" else recording.values, exact, [theirs]),
        seconds=our_seconds,
        peer_seconds=peer_seconds,
        peer_strategy="unshared" + ", and given the generated texts" * bool(recording.texts),
        texts=(equal_texts, len(recording.texts)),
    )


def _check_scorer(load: Callable[[], Reward], setup: Setup) -> CheckResult:
    placement, implicit = setup.placement, setup.options.reference is not None
    reward = load()
    checkpoints, tokenizer = baseline_checkpoints(setup), baseline_tokenizer(setup)
    limit = setup.options.max_length or min(checkpoint.config.max_position_embeddings for checkpoint in checkpoints)
    job = _make_job(tokenizer, BEST_OF_N.default_prompts(placement.device.type), limit)
    encode = partial(tokenizer.encode, job.prompts, job.responses, implicit)
    sequences = encode()

    ours, our_seconds = _best_of(partial(score_cold, reward, job), runs=3)
    stats, paths = reward.stats, reward.paths
    reward.release()
    del reward

    load_peer = partial(TransformersScorer.load, checkpoints, placement.device, placement.dtype, implicit)
    scores, fastest, peer_seconds = _run_strategies(lambda: load_peer().strategies(encode), runs=2)
    theirs = scores["one at a time"]
    if placement.dtype == torch.float32:  # With large scores, transformers' strategies disagree among themselves.
        exact, peer_scores = theirs, list(scores.values())
    else:
        device = float32_device(checkpoints, placement.device)
        exact, peer_scores = TransformersScorer.load(checkpoints, device, implicit=implicit).score(sequences), [theirs]
    summed_tokens = [tokens.response_length if len(checkpoints) == 2 else 1 for tokens in sequences]
    return CheckResult(
        placement,
        "DPO" if implicit else "scalar head",
        paths,
        implicit,
        responses=len(sequences),
        tokens=sum(len(tokens.ids) for tokens in sequences),
        shared=1 - stats.computed_tokens / stats.input_tokens,
        agreement=within_baseline_error(ours, exact, peer_scores, per=summed_tokens),
        seconds=our_seconds,
        peer_seconds=peer_seconds,
        peer_strategy=fastest,
    )


def _check_judge(load: Callable[[], Reward], kind: str, recipe: Recipe, setup: Setup) -> CheckResult:
    """transformers reads the token ids that our verdicts followed, with any text that was generated."""
    placement, reward = setup.placement, load()
    subject = Subject(reward, kind, recipe, setup, has_workload_settings=False)
    job = BEST_OF_N.make(BEST_OF_N.default_prompts(placement.device.type), reward.columns, subject.max_words)
    explained, stats = reward.explain(job.prompts, job.responses, columns=job.columns), reward.stats
    our_seconds, paths = _best_of(partial(score_cold, reward, job), runs=2)[1], reward.paths
    reward.release()
    del reward, subject

    load_peer = partial(JudgingBaseline, kind, recipe, setup, placement.device, placement.dtype)
    scores, fastest, peer_seconds = _run_strategies(lambda: load_peer().strategies(job, explained), runs=1)
    exact = scores["one at a time"]
    if placement.dtype != torch.float32:
        device = float32_device([setup.checkpoint], placement.device)
        exact = JudgingBaseline(kind, recipe, setup, device, torch.float32).score(job, explained)
    generated = ", and given the generated texts" * bool(stats.generated_tokens)
    return CheckResult(
        placement,
        {"scalar": "reranker", "structural": "side branches and a judge"}.get(kind, kind),
        paths,
        is_implicit=False,
        responses=len(explained),
        tokens=stats.input_tokens,
        shared=1 - stats.computed_tokens / stats.input_tokens,
        agreement=within_baseline_error([each.score for each in explained], exact, list(scores.values())),
        seconds=our_seconds,
        peer_seconds=peer_seconds,
        peer_strategy=fastest + generated,
    )


def _make_job(tokenizer: BaselineTokenizer, prompts: int, limit: int) -> Workload:
    """Halves the job's texts until they fit the model."""
    for max_words in (None, 128, 64, 32, 16, 8, 4):
        job = BEST_OF_N.make(prompts, max_words=max_words)
        if all(len(tokens.ids) <= limit for tokens in tokenizer.encode(job.prompts, job.responses)):
            return job
    raise InputError(f"even the shortest sample is longer than max_length, {limit}")


def _run_strategies(load: Callable[[], Strategies], runs: int) -> tuple[dict[str, Scores], str, float]:
    """Returns each strategy's scores, the fastest one and its time. Unused weights are freed before and after."""
    gc.collect()
    results = {name: _best_of(strategy, runs) for name, strategy in load().items()}
    gc.collect()
    fastest = min(results, key=lambda name: results[name][1])
    return {name: scores for name, (scores, _) in results.items()}, fastest, results[fastest][1]


def _best_of(score: Callable[[], Any], runs: int) -> tuple[Scores, float]:
    """Returns the last run's scores and the best time, since the first run warms up."""
    results = [timed(score) for _ in range(runs)]
    return results[-1][0], min(seconds for _, seconds in results)


@dataclass(frozen=True)
class Recording:
    """What a reward asked of its models for one job, and got. A head's value after a text counts as a request."""

    models: int
    reads: list[tuple[Request, np.ndarray]]
    texts: list[tuple[Generation, np.ndarray]]

    @property
    def values(self) -> Scores:
        return _flat([values for _, values in self.reads])

    def read_again(self, reward: Reward) -> Scores:
        """A generator and a scorer with equal weights may be one model in the recording, and two here."""
        shift = len(reward.engine.runners) - self.models
        with Job(reward.engine) as job:
            return _flat(
                all_good(job.run([[replace(request, model=request.model + shift) for request, _ in self.reads]]))[0]
            )

    def count_equal_texts(self, reward: Reward) -> int:
        with Job(reward.engine) as job:
            [again] = all_good(job.run([[request for request, _ in self.texts]]))
        return sum(np.array_equal(result.tokens, tokens) for result, (_, tokens) in zip(again, self.texts, strict=True))


def record(reward: Reward, job: Workload) -> Recording:
    engine, asked = reward.engine, list[tuple[Request | Generation, Future[Any]]]()
    submit = engine.submit

    def recording(requests: Sequence[Request | Generation], *arguments: Any) -> list[Future[Any]]:
        asked.extend(zip(requests, futures := submit(requests, *arguments), strict=True))
        return futures

    vars(engine)["submit"] = recording
    try:
        reward.clear_cache()
        reward.score(job.prompts, job.responses, columns=job.columns)
    finally:
        del vars(engine)["submit"]
    reads, texts = [], []
    for request, result in ((request, future.result()) for request, future in asked):
        if isinstance(request, Request):
            reads.append((request, result))
            continue
        texts.append((request, result.tokens))
        if result.head_value is not None:
            reads.append((Request(result.tokens, Readout.HEAD, [len(result.tokens) - 1]), np.array(result.head_value)))
    return Recording(len(engine.runners), reads, texts[:: max(len(texts) // _TEXTS, 1)][:_TEXTS])


def _flat(results: Sequence[np.ndarray]) -> Scores:
    return np.concatenate([np.ravel(each) for each in results]).astype(np.float64)
