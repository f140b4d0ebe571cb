"""The work of `sidebranch bench --tune`: checks and times each kernel's candidates, and keeps the fastest right one."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor

from sidebranch.benchmark.kernel_jobs import KernelJob, KernelJobs
from sidebranch.benchmark.run import HEADLESS, opened_model
from sidebranch.benchmark.subject import open_subject
from sidebranch.benchmark.timing import kernel_seconds
from sidebranch.benchmark.workloads import PATTERNS
from sidebranch.errors import InputError, one_line
from sidebranch.models.decoder import Decoder
from sidebranch.models.encoder import Encoder
from sidebranch.models.hosted.decoder import HostedDecoder
from sidebranch.models.hosted.survey import row_errors
from sidebranch.models.model import TreeDecoder
from sidebranch.runtime.decoder_runner import DecoderRunner
from sidebranch.runtime.encoder_runner import EncoderRunner
from sidebranch.runtime.long_runs import long_run_error
from sidebranch.runtime.model_runner import ModelRunner
from sidebranch.runtime.modes import engine_modes
from sidebranch_kernels import HeadShape, long_runs, torch_ops, triton_ops
from sidebranch_kernels.cache import cache_folder
from sidebranch_kernels.cases import TOLERANCE, Sizes, error_against_reference
from sidebranch_kernels.triton_ops.attention import tree_tilings
from sidebranch_kernels.triton_ops.decode_attention import decode_tilings
from sidebranch_kernels.triton_ops.log_prob import log_prob_tilings
from sidebranch_kernels.triton_ops.packed_attention import packed_tilings
from sidebranch_kernels.triton_ops.target import Tiling
from sidebranch_kernels.tuning import LONG_RUNS, Choice, Key, keep, trying

TILINGS: dict[str, Callable[[Any, torch.dtype], list[Tiling]]] = {
    "tree_attention": tree_tilings,
    "decode_attention": decode_tilings,
    "packed_attention": packed_tilings,
    "token_log_prob": log_prob_tilings,
}
# The jobs that each kernel is timed on, as the arguments of its method in `KernelJobs`.
JOBS: dict[str, list[tuple[int, ...]]] = {
    # Short and long unshared sequences, Best-of-N after a prompt, and a judge's criteria after a response.
    "tree_attention": [(0, 32, 256), (0, 4, 2048), (1024, 64, 64), (1000, 96, 20)],
    LONG_RUNS: [(512, 8192 // length, length) for length in long_runs.LENGTHS],
    "decode_attention": [(16, 5, 128), (128, 1, 256)],
    "packed_attention": [(128, 96), (32, 512)],
    "token_log_prob": [(4096, 32768)],
}
_ROUNDS = 2  # Candidates take turns, so that a change in the GPU's clock does not favour the first or the last.
_LEAST_GAIN = 1.03  # A smaller speed-up may be noise, and does not replace the default.


@dataclass(frozen=True)
class Target:
    """One kernel at one shape, as a model launches it."""

    key: Key
    device: torch.device
    layers: frozenset[Sizes]  # The kinds of layer that launch it, which differ in their window, soft cap or sinks.
    head_shapes: frozenset[HeadShape]  # of all the model's layers

    @property
    def title(self) -> str:
        kernel, shape, dtype = self.key
        sizes = (
            f"width {shape}" if isinstance(shape, int) else f"{shape.heads}/{shape.kv_heads} heads of {shape.head_dim}"
        )
        return f"{kernel}, {sizes}, {str(dtype).removeprefix('torch.')}"


@dataclass
class Trial:
    """One candidate's results."""

    choice: Choice
    name: str
    fault: str | None = None  # Why the candidate cannot be kept.
    is_wrong: bool = False  # Whether it ran, and gave other values than the reference.
    seconds: list[float] = field(default_factory=list)  # For each round, the geometric mean over the jobs.


@dataclass(frozen=True)
class Tuned:
    target: Target
    trials: list[Trial]  # The default comes first.
    kept: Trial | None  # None if no candidate was right.

    def speed_up(self, trial: Trial) -> float | None:
        """Returns how many times faster than the default a candidate is, if both are right."""
        default = self.trials[0]
        return None if trial.fault or default.fault else min(default.seconds) / min(trial.seconds)


def tune_model(options: dict[str, Any], workloads: Sequence[str], say: Callable[[str], object]) -> list[Tuned]:
    """Tunes the kernels of the reward that `load(**options)` gives, or of the rewards that the workloads make of it."""
    try:
        cache_folder()
    except (OSError, RuntimeError) as error:
        raise InputError(f"--tune has nowhere to keep its choices: {error}; set XDG_CACHE_HOME") from None
    targets: list[Target] = []
    for name in workloads or [""]:
        with opened_model(options, (), has_head=name not in HEADLESS) as (arguments, _):
            targets += find_targets(open_subject(arguments, PATTERNS.get(name)).reward.engine.runners)
        gc.collect()  # Frees the weights, whose memory the kernels' inputs may need.
    if not targets:
        raise InputError(f"{options['model']}: runs none of our Triton kernels on a GPU, so there is nothing to tune")
    return list(tune(targets, say))


def find_targets(runners: Iterable[ModelRunner]) -> list[Target]:
    """Lists the tunable kernels that the loaded models launch, once for each layer."""
    targets = []
    for runner in runners:
        model = runner.model if isinstance(runner, DecoderRunner | EncoderRunner) else None
        if model is None or model.device.type != "cuda" or model.ops is not triton_ops:
            continue
        layers = _attention_layers(model)
        head_shapes = frozenset(sizes.attention for sizes in layers)
        for kernel, sizes in _launches(model, layers, generates=runner.stopping is not None):
            key = Key(kernel, sizes.hidden if kernel == "token_log_prob" else sizes.attention, model.dtype)
            targets.append(Target(key, model.device, frozenset([sizes]), head_shapes))
    return targets


def _attention_layers(model: TreeDecoder | Encoder) -> list[Sizes]:
    """Returns the head shape and the options of each layer's attention."""
    sizes = partial(Sizes, hidden=model.hidden, intermediate=0, vocabulary=model.vocabulary)
    if isinstance(model, Encoder):
        return [sizes(model.architecture.attention, window=layer.reach) for layer in model.architecture.layers]
    if isinstance(model, Decoder):
        attentions = (layer.attention for layer in model.architecture.layers)
        return [sizes(each.shape, window=each.window, soft_cap=each.soft_cap) for each in attentions]
    if isinstance(model, HostedDecoder):
        return [
            sizes(call.shape, window=call.window, soft_cap=call.soft_cap, sinks=call.sinks is not None)
            for call in model.calls
        ]
    # Under tensor parallelism the layers are in other processes, and only one rank's head shapes are known here.
    return list(map(sizes, model.head_shapes))


def _launches(model: TreeDecoder | Encoder, layers: list[Sizes], generates: bool) -> Iterator[tuple[str, Sizes]]:
    """Yields the tunable kernels of each attention layer and of the LM head, each with its sizes."""
    if isinstance(model, Encoder):
        yield from (("packed_attention", sizes) for sizes in layers)
        return
    for sizes in layers:
        yield "tree_attention", sizes
        # torch's FlashAttention is tried only for 16-bit layers with no soft cap or sinks, which it cannot compute, and
        # with no sliding window, under which our kernel is already fast.
        if model.dtype != torch.float32 and not (sizes.window or sizes.soft_cap or sizes.sinks):
            yield LONG_RUNS, sizes
        if generates:
            yield "decode_attention", sizes
    if model.lm_head is not None:
        cap = model.architecture.logit_cap if isinstance(model, Decoder) else None
        yield "token_log_prob", replace(layers[0], window=None, soft_cap=cap, sinks=False)


def tune(targets: Iterable[Target], say: Callable[[str], object]) -> Iterator[Tuned]:
    """Tunes each target, and stores its choice at once. Targets with one key share a choice, so they are merged."""
    merged: dict[tuple[Key, torch.device], Target] = {}
    for target in targets:
        earlier = merged.get((target.key, target.device), target)
        merged[target.key, target.device] = replace(earlier, layers=earlier.layers | target.layers)
    with ExitStack() as earlier_choices:
        # torch's attention comes last, because it must beat the best tiling of ours.
        for target in sorted(merged.values(), key=lambda target: target.key.kernel == LONG_RUNS):
            say(f"Tuning {target.title}")
            device = target.device
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext(), engine_modes(device):
                tuned = _search(target)
                choice = tuned.kept.choice if tuned.kept else ()
                keep(target.key, choice)
            earlier_choices.enter_context(trying(target.key, choice))
            yield tuned


def _search(target: Target) -> Tuned:
    key = target.key
    method = "tree_attention" if key.kernel == LONG_RUNS else key.kernel
    makers = [KernelJobs(sizes, target.head_shapes, target.device, key.dtype) for sizes in target.layers]
    jobs: list[KernelJob] = [getattr(maker, method)(*sizes) for maker in makers for sizes in JOBS[key.kernel]]
    expected = [job(torch_ops, torch.float32)() for job in jobs]
    trials = _candidates(key)
    with ExitStack() as context:
        if key.kernel == "tree_attention":  # Turn off torch's attention, so that our kernel is timed on long runs.
            context.enter_context(trying(key._replace(kernel=LONG_RUNS), ()))
        for trial in trials:
            with trying(key, trial.choice):
                _check(trial, target, jobs, expected)
        right = [trial for trial in trials if not trial.fault]
        for trial in right * _ROUNDS:
            with trying(key, trial.choice):
                times = [kernel_seconds(job(triton_ops, key.dtype), target.device) for job in jobs]
            trial.seconds.append(geometric_mean(times))
    fastest = min(right, key=lambda trial: min(trial.seconds) * (_LEAST_GAIN if trial.choice else 1), default=None)
    return Tuned(target, trials, fastest)


def _candidates(key: Key) -> list[Trial]:
    """Returns a kernel's candidates, with its default first."""
    if key.kernel == LONG_RUNS:
        theirs = [Trial((length,), f"torch's attention from {length:,} tokens") for length in long_runs.LENGTHS]
        return [Trial((), "our attention at every length"), *theirs]
    default, *others = TILINGS[key.kernel](key.shape, key.dtype)
    return [Trial((), f"{default} (default)"), *(Trial(tiling.sizes, str(tiling)) for tiling in others)]


def _check(trial: Trial, target: Target, jobs: Sequence[KernelJob], expected: Sequence[Tensor]) -> None:
    """Compares the candidate in force with the reference, on the small ragged cases and on the timed jobs."""
    kernel, _, dtype = target.key
    try:
        errors = [_small_case_error(kernel, sizes, target.device, dtype) for sizes in target.layers]
        for job, wanted in zip(jobs, expected, strict=True):
            errors.append(float(row_errors(job(triton_ops, dtype)(), wanted).max()))
    except Exception as error:  # A compiler or a launch may raise anything, most often for lack of shared memory.
        trial.fault = f"does not run: {one_line(error)[:100] or type(error).__name__}"
        return
    if max(errors) > TOLERANCE[dtype]:
        trial.fault = f"wrong by {max(errors):.1e}"
        trial.is_wrong = True


def _small_case_error(kernel: str, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> float:
    if kernel == LONG_RUNS:
        return long_run_error(triton_ops, sizes.attention, device, dtype)
    small = replace(sizes, window=sizes.window and 40, vocabulary=1000)  # The case's sequences outgrow this window.
    return error_against_reference(kernel, triton_ops, small, device, dtype)


def table_of(results: Sequence[Tuned]) -> list[list[str]]:
    rows = [["kernel and candidate", "speed", "result"]]
    for tuned in results:
        rows.append([tuned.target.title, "", "" if tuned.kept else "no candidate is right"])
        for trial in tuned.trials:
            speed_up = tuned.speed_up(trial)
            result = trial.fault or ("kept" if trial is tuned.kept else "")
            rows.append([f" {trial.name}", f"{speed_up:.2f}x" if speed_up else "", result])
    return rows
