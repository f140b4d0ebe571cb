"""Checks every candidate of `sidebranch bench --tune`, and measures what tuning gains."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import sidebranch
from gpu.correctness import score_on_graphs
from gpu.models import config_of, reward_model
from gpu.results import Row
from gpu.speed import Case, check_sample, load_baseline
from sidebranch.benchmark import tuning
from sidebranch.benchmark.baselines.scoring import BaselineTokenizer
from sidebranch.benchmark.comparison import Comparison, repeat
from sidebranch.benchmark.timing import score_cold
from sidebranch.benchmark.tolerances import Agreement
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.models.families import describe_decoder
from sidebranch_kernels import HeadShape, long_runs
from sidebranch_kernels.cases import Sizes
from sidebranch_kernels.triton_ops import attention
from sidebranch_kernels.tuning import LONG_RUNS, Key, keep, read_choices_again
from testing import flash_attention, tiny

_SHAPE = "Qwen3-0.6B"
_REHEARSED_JOBS = {
    "tree_attention": [(20, 2, 5)],
    LONG_RUNS: [(4, 2, 16)],
    "decode_attention": [(1, 2, 16)],
    "packed_attention": [(2, 5)],
    "token_log_prob": [(3, 200)],
}


@contextmanager
def _own_cache(device: torch.device) -> Iterator[None]:
    """Keeps this job's choices from the user's cache and from the other jobs. On a CPU, also shrinks the search."""
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, XDG_CACHE_HOME=stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback(read_choices_again)
        read_choices_again()
        if device.type != "cuda":
            flash_attention.install()
            two_of = {name: partial(_first_and_last, tilings) for name, tilings in tuning.TILINGS.items()}
            stack.enter_context(patch.dict(tuning.TILINGS, two_of))
            stack.enter_context(patch.dict(tuning.JOBS, _REHEARSED_JOBS))
            stack.enter_context(patch.object(long_runs, "LENGTHS", (16,)))
            stack.enter_context(patch.object(tuning, "kernel_seconds", lambda *_: 1.0))
        yield


def _first_and_last(tilings: Any, *arguments: Any) -> Any:
    first, *_, last = tilings(*arguments)
    return [first, last]


def _options(device: torch.device) -> dict[str, Any]:
    """Returns the options of `load`. Triton's own interpreter has no bfloat16."""
    return {"device": str(device), "backend": "triton", "dtype": "bfloat16" if device.type == "cuda" else "float16"}


def _targets(device: torch.device, kernels: Sequence[str]) -> list[tuning.Target]:
    model = describe_decoder(config_of(_SHAPE if device.type == "cuda" else "rehearsal"))
    dtype = getattr(torch, _options(device)["dtype"])
    targets = []
    for kernel in kernels:
        shape = model.attention
        if kernel == "packed_attention":
            shape = HeadShape(12, 12, 64) if device.type == "cuda" else replace(shape, heads=shape.kv_heads)
        key = Key(kernel, model.hidden if kernel == "token_log_prob" else shape, dtype)
        sizes = Sizes(shape, model.hidden, 0, model.vocabulary)
        targets.append(tuning.Target(key, device, frozenset([sizes]), frozenset([shape])))
    return targets


def _tune_model(device: torch.device, folder: Path) -> list[tuning.Tuned]:
    """Does the work of `bench --tune --model folder`. That finds no kernels on a CPU, so a rehearsal lists them."""
    listed = patch.object(tuning, "find_targets", lambda _: _targets(device, ["tree_attention", LONG_RUNS]))
    with nullcontext() if device.type == "cuda" else listed:
        return tuning.tune_model({"model": str(folder), **_options(device)}, [], print)


def _check_trials(tuned: tuning.Tuned) -> Iterator[Row]:
    """A tiling may be too large for a GPU, but none may be wrong. torch's attention must run."""
    for trial in tuned.trials:
        name = f"{tuned.target.title}: {trial.name}"
        if not trial.fault:
            yield Row.check(name, Agreement(0, 0))
        elif trial.is_wrong or not trial.choice or tuned.target.key.kernel == LONG_RUNS:
            yield Row.failure(f"{name}: {trial.fault}")
        else:
            yield Row(f"{name}: {trial.fault}", None)


def check_candidates(device: torch.device, *kernels: str) -> Iterator[Row]:
    with _own_cache(device):
        for tuned in tuning.tune(_targets(device, kernels), print):
            yield from _check_trials(tuned)


def check_tuned_model(device: torch.device) -> Iterator[Row]:
    """Scores long and short responses under 128-row tiles and torch's attention, whether or not those are fastest."""
    on_gpu = device.type == "cuda"
    real = config_of(_SHAPE if on_gpu else "rehearsal")
    sizes = {name: getattr(real, name) for name in ("num_attention_heads", "num_key_value_heads", "head_dim")}
    jobs = [Case(2, 300, 4, 1500), Case(8, 100, 8, 20)] if on_gpu else [Case(1, 4, 2, 12), Case(1, 4, 8, 1)]
    with _own_cache(device), tempfile.TemporaryDirectory() as name:
        model = tiny.make_model("qwen3", max_position_embeddings=8192, num_hidden_layers=2, **sizes)
        folder = tiny.save(Path(name), model)
        shape = describe_decoder(model.config).attention
        dtype = getattr(torch, _options(device)["dtype"])
        keep(Key("tree_attention", shape, dtype), (128, 64, 8, 3))
        keep(Key(LONG_RUNS, shape, dtype), long_runs.LENGTHS[:1])
        read_choices_again()
        reward = sidebranch.load(folder, **_options(device))
        baseline = load_baseline(folder, device, dtype)
        tokenizer = BaselineTokenizer(Checkpoint(folder).tokenizer)
        long, short = ((job.prompts, job.responses) for job in map(Case.make, jobs))
        with patch.object(attention, "attend_to_long_runs", wraps=long_runs.attend_to_long_runs) as theirs:
            scores = reward.score(*long)
        yield Row.check("long runs", check_sample(scores, tokenizer.encode(*long), baseline.score))
        if not theirs.called:
            yield Row.failure("no long run went to torch's attention")
        scores = score_on_graphs(reward, short, device)
        yield Row.check("128-row tiles in graphs", check_sample(scores, tokenizer.encode(*short), baseline.score))


def measure_tuning(device: torch.device, shape: str) -> Iterator[Row]:
    """Times long rollouts before and after `bench --tune`, and reports each candidate's speed."""
    on_gpu = device.type == "cuda"
    folder = reward_model(shape if on_gpu else "rehearsal", device)
    job = (Case(4, 500, 8, 4000) if on_gpu else Case(1, 4, 2, 16)).make()
    name = f"{shape}, {job.description}"
    rounds = {}
    with _own_cache(device):
        for is_tuned in (False, True):
            for tuned in _tune_model(device, folder) if is_tuned else ():
                yield from _check_trials(tuned)
                for trial in tuned.trials[1:]:
                    if speed_up := tuned.speed_up(trial):
                        yield Row.figure(f"{tuned.target.title}: {trial.name}", speed_up, "x the default")
            read_choices_again()
            reward = sidebranch.load(folder, **_options(device))
            score_cold(reward, job)
            rounds[is_tuned] = repeat(partial(score_cold, reward, job), 3 if on_gpu else 1)
            reward.release()
    sequences = BaselineTokenizer(Checkpoint(folder).tokenizer).encode(job.prompts, job.responses)
    baseline = load_baseline(folder, device, getattr(torch, _options(device)["dtype"]))
    yield Row.check(f"{name}, tuned", check_sample(rounds[True].scores[-1], sequences, baseline.score))
    yield Row.figure(name, Comparison(rounds[True], {"untuned": rounds[False]}).speed_up().ratio, "x untuned")
