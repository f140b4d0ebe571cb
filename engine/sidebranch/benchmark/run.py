"""The work of `sidebranch bench`: measures each workload alone and against its baseline, and builds the bench JSON."""

import gc
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile, record_function
from transformers.utils.logging import disable_progress_bar

from sidebranch.benchmark.baselines.choosing import choose_baseline, has_scorer, starts_from_text
from sidebranch.benchmark.baselines.teaching import as_scores
from sidebranch.benchmark.ceilings import Work, measure_ceilings, work_done
from sidebranch.benchmark.comparison import (
    ExplainedJob,
    Rounds,
    compare,
    compare_with_transformers,
    score_with_our_rounding,
)
from sidebranch.benchmark.figures import FORMAT_VERSION, latency_figures
from sidebranch.benchmark.machine import describe_machine, find_gpu, watching
from sidebranch.benchmark.records import FILE, UserRecords
from sidebranch.benchmark.shapes import SHAPES, save_shape, template_texts
from sidebranch.benchmark.subject import Subject, default_workloads, detect_kind, open_subject
from sidebranch.benchmark.timing import log_probs_cold, run_cold, score_cold, seconds
from sidebranch.benchmark.tolerances import ENOUGH_SCORES, FLOAT32_TOLERANCE
from sidebranch.benchmark.workloads import PATTERNS, Pattern, RolloutWorkload, TeacherWorkload, Workload
from sidebranch.data.fields import check_mappings
from sidebranch.data.tasks import Task
from sidebranch.errors import InputError, ResponseError
from sidebranch.runtime.placement import choose_placement
from sidebranch.runtime.stats import since
from sidebranch.text.chats import well_formed
from sidebranch.tracing import marking_with

HEADLESS = ("judge", "compare", "teacher", "process")  # the workloads whose model has no reward head
_LEAST_GPU_SECONDS = 2  # NVML updates its counters slowly.
_MOST_CALLS = 200


@dataclass(frozen=True)
class BenchRun:
    """One run of `sidebranch bench`. The fields are its flags."""

    patterns: Mapping[str, Pattern]
    records: UserRecords | None
    prompts: int | None
    rounds: int
    peer: bool
    save_trace: Callable[[bytes], object] | None

    def measure(self, options: dict[str, Any], say: Callable[[str], object]) -> dict[str, Any]:
        """Returns the bench JSON of the reward that `load(**options)` gives. `say` prints progress messages."""
        results: dict[str, Any] = {}
        ceilings = None
        with ExitStack() as folders:
            tasks = self.records.tasks if self.records else ()
            opened = cache(lambda has_head: folders.enter_context(opened_model(options, tasks, has_head)))
            patterns: dict[str, Pattern | None] = {**self.patterns, **({FILE: None} if self.records else {})}
            patterns = patterns or {name: PATTERNS[name] for name in default_workloads(detect_kind(opened(True)[0]))}
            for name, pattern in patterns.items():
                say(f"Measuring {name}")
                arguments, title = opened(name not in HEADLESS)
                subject = open_subject(arguments, pattern)
                if self.records:
                    check_mappings(self.records.reader, subject.reward.columns)
                placement = subject.setup.placement
                settings = _settings(subject)
                ceilings = ceilings or measure_ceilings(placement)
                results[name] = self._measure_workload(name, pattern, subject, ceilings, is_first=not results)
                if self.peer and "peer" not in results[name]:
                    say(
                        "sidebranch: note: transformers has no plain equal of this reward, on this job, to compare with"
                    )
                del subject  # The next workload loads the weights again.
                gc.collect()
        assert ceilings is not None
        return {
            "format_version": FORMAT_VERSION,
            "model": title,
            **describe_machine(placement),
            "settings": settings,
            "ceilings": {"operations_per_second": ceilings.operations, "bytes_per_second": ceilings.bytes},
            "workloads": results,
        }

    def _measure_workload(
        self, name: str, pattern: Pattern | None, subject: Subject, ceilings: Work, is_first: bool
    ) -> dict[str, Any]:
        with self.records.naming_errors() if self.records and not pattern else _naming_errors(name):
            job = self._make_job(pattern, subject)
            figures = measure_alone(subject, job, self.rounds, ceilings)
        if is_first and self.save_trace:
            self.save_trace(make_trace(subject, job))
        if self.peer and not pattern and has_scorer(subject.kind, subject.setup) and not starts_from_text(subject, job):
            return figures
        if self.peer and (baseline_figures := _measure_against_baseline(subject, job, self.rounds)):
            figures["peer"] = baseline_figures
        return figures

    def _make_job(self, pattern: Pattern | None, subject: Subject) -> Workload:
        columns = subject.reward.columns
        if pattern is None:
            assert self.records is not None
            return self.records.workload(columns)
        if pattern.kind == "process":
            pattern = replace(pattern, separator=subject.step_separator)
        prompts = self.prompts or pattern.default_prompts(subject.setup.placement.device.type)
        job = subject.make_job(pattern, prompts)
        if pattern.top_k is None:
            return job
        return TeacherWorkload.of(job, subject.setup.checkpoint.tokenizer, pattern.top_k)


@contextmanager
def _naming_errors(workload: str) -> Iterator[None]:
    try:
        yield
    except ResponseError as error:
        raise InputError(f"the workload {workload}: {error.cause}") from None


def _settings(subject: Subject) -> dict[str, Any]:
    placement = subject.setup.placement
    return {
        "device": str(placement.device),
        "dtype": placement.dtype_name,
        "backend": placement.backend,
        "kernels": placement.ops.__name__.rpartition(".")[2],  # type: ignore[attr-defined]
        **{
            key: getattr(subject.setup.options, key) for key in ("streams", "graphs", "memory_limit", "tensor_parallel")
        },
    }


@contextmanager
def opened_model(
    options: dict[str, Any], tasks: Sequence[Task], has_head: bool
) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields the arguments of `load` and the model's title. A named shape is saved in a temporary folder."""
    disable_progress_bar()
    shape = next((name for name in SHAPES if name.lower() == options["model"].lower()), None)
    if shape is None or os.path.exists(options["model"]):
        yield options, options["model"]
        return
    texts = template_texts()
    turns = (turn for task in tasks for chat in (task.prompt, *task.responses) for turn in chat)
    texts += [well_formed(turn.get("content") or "") for turn in turns]
    device = choose_placement(*(options[key] or "auto" for key in ("device", "dtype", "backend"))).device
    with tempfile.TemporaryDirectory(prefix="sidebranch-") as folder:
        save_shape(shape, Path(folder), texts, device, has_head)
        yield options | {"model": folder}, f"{shape}, with random weights"


def measure_alone(subject: Subject, job: Workload, rounds: int, ceilings: Work) -> dict[str, Any]:
    """Returns a workload's figures in the bench JSON.

    Every run is a whole call, with cold caches. One untimed run first compiles and allocates.
    """
    reward = subject.reward
    device = subject.setup.placement.device
    run = partial(run_cold, reward, job)
    earlier_stats = reward.stats
    before = work_done(reward)
    run()
    stats = since(earlier_stats, reward.stats)
    after = work_done(reward)
    times: list[float] = []
    with watching(find_gpu(device)) as gpu:
        while len(times) < rounds or (device.type == "cuda" and sum(times) < _LEAST_GPU_SECONDS):
            times.append(seconds(run))
    if "joules" in gpu:
        gpu["joules_per_1000_scores"] = 1000 * gpu.pop("joules") / (len(times) * len(job.responses))
    typical = median(times)
    rates = {f"{name}_per_second": count / typical for name, count in vars(stats).items() if count}
    shares = {
        "share_of_product_ceiling": (after.operations - before.operations) / typical / ceilings.operations,
        "share_of_copy_ceiling": (after.bytes - before.bytes) / typical / ceilings.bytes,
    }
    return {
        **{"job": job.description, "reward": subject.kind, "responses": len(job.responses), **vars(stats)},
        "sharing_ceiling": stats.input_tokens / max(stats.computed_tokens, 1),
        **{"seconds": times, "responses_per_second": len(job.responses) / typical, **rates},
        **{name: share for name, share in shares.items() if share},
        "latency": _latency(subject, job, times),
        **({"gpu": gpu} if gpu else {}),
    }


def _latency(subject: Subject, job: Workload, times: list[float]) -> dict[str, float]:
    """Times calls with one prompt each, for as long as the rounds took. A percentile needs enough calls to appear."""
    if len(parts := job.by_prompt()) > 1:
        deadline = time.perf_counter() + sum(times)
        times = []
        for part in cycle(parts):
            times.append(seconds(partial(run_cold, subject.reward, part)))
            if len(times) == _MOST_CALLS or time.perf_counter() > deadline:
                break
    return latency_figures(times)


def make_trace(subject: Subject, job: Workload) -> bytes:
    """Returns a Chrome trace of one run of the job."""
    activities = [ProfilerActivity.CPU]
    if subject.setup.placement.device.type == "cuda":
        activities.append(ProfilerActivity.CUDA)
    with profile(activities=activities) as trace, marking_with(record_function):
        run_cold(subject.reward, job)
    with TemporaryDirectory() as folder:
        trace.export_chrome_trace(str(path := Path(folder, "trace.json")))
        # The profiler raises nothing when its disk is full.
        if not path.exists() or not (data := path.read_bytes()).rstrip().endswith(b"}"):
            raise OSError(f"the profiler could not write its trace in {Path(folder).parent}")
    return data


def _measure_against_baseline(subject: Subject, job: Workload, rounds: int) -> dict[str, Any] | None:
    """Returns the "peer" figures of the bench JSON, or None with no baseline. Scores that differ get no ratio."""
    if not (load_baseline := choose_baseline(subject, job)):
        return None
    reward = subject.reward
    jobs, scores, parts = _results_to_check(subject, job)
    ours = Rounds([scores])
    reward.release()  # The baseline needs the memory.

    trial, baseline = compare_with_transformers(ours, load_baseline, subject.setup, jobs, rounds=1, warm_up=True)
    fastest = trial.fastest()
    if trial.exact is not None:  # The exact scores cover every job, but the strategies ran only the first.
        unbatched = score_with_our_rounding(baseline, subject.setup, jobs)
        trial = replace(trial, baselines={"unbatched": Rounds([unbatched])})
    agreement = trial.agreement(_float32_tolerance([*scores, *parts]))
    figures = {"way": fastest, "difference": agreement.difference, "allowed_difference": agreement.allowed}
    if not agreement.holds:
        return figures

    strategies = baseline.strategies(*jobs[0])
    run = partial(run_cold, reward, job)
    run()  # Allocate again what `release` freed.
    return figures | asdict(compare(run, {fastest: strategies[fastest]}, rounds).speed_up())


def _results_to_check(subject: Subject, job: Workload) -> tuple[Sequence[ExplainedJob], list[float], list[float]]:
    """Returns the jobs to check with our results, all their scores, and all the parts of those scores."""
    reward = subject.reward
    if isinstance(job, TeacherWorkload):
        results = log_probs_cold(reward, job)
        return [(job, results)], as_scores(results).tolist(), []
    plain = job.cuts() if isinstance(job, RolloutWorkload) else job
    checked = [plain] if subject.setup.placement.dtype == torch.float32 else _with_enough_scores(subject, plain)
    jobs = [(each, reward.explain(each.prompts, each.responses, columns=each.columns)) for each in checked]
    explained = [explanation for _, explanations in jobs for explanation in explanations]
    scores = [each.score for each in explained]
    if isinstance(job, RolloutWorkload):  # The scores to check are those of the call that is timed.
        scores[: len(plain.responses)] = score_cold(reward, job).tolist()
    return jobs, scores, [part for each in explained for part in each.parts.values()]


def _with_enough_scores(subject: Subject, job: Workload) -> list[Workload]:
    """Returns the job, and a second one of short texts if it has too few responses for the 16-bit rule."""
    if (missing := ENOUGH_SCORES - len(job.responses)) <= 0:
        return [job]
    return [job, Pattern("scalar", (20, 20), missing, (20, 60), (1, 1)).make(1, list(job.columns), subject.max_words)]


def _float32_tolerance(scores_and_parts: Sequence[float]) -> float:
    """Scales the tolerance by the largest score or part, since a DPO score has its two large parts' rounding errors."""
    sizes = np.abs(scores_and_parts)
    return FLOAT32_TOLERANCE * float(sizes[np.isfinite(sizes)].max(initial=1))
