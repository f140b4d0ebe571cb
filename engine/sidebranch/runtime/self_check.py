"""Compares each Triton kernel with its reference before first use, once for each device, version and model shape."""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from sidebranch.errors import ModelError, one_line
from sidebranch.models.decoder import DecoderArchitecture
from sidebranch.models.encoder import EncoderArchitecture
from sidebranch.models.hosted.decoder import HostedDecoder
from sidebranch.models.hosted.experts import find_fused_experts
from sidebranch.planning.request import Readout
from sidebranch.runtime.long_runs import long_run_error
from sidebranch.runtime.placement import Placement
from sidebranch_kernels.cache import cache_folder, is_private, software_version
from sidebranch_kernels.cases import FLOAT8_CASES, TOLERANCE, Sizes, error_against_reference
from sidebranch_kernels.long_runs import shortest_long_run
from sidebranch_kernels.tuning import LONG_RUNS, stored_choices

_VOCABULARY = 1000
_WINDOW = 40  # A sliding window short enough to take effect in the check's small tree.
_FOR_DECODERS = ["add_rms_norm", "rope_kv_write", "tree_attention", "gated_activation"]
_FOR_ENCODERS = ["add_layer_norm", "packed_attention", "pool_embedding"]
_FOR_READOUTS = {
    Readout.HEAD: ["reward_head", "mlp_head"],
    Readout.LOG_PROB: ["token_log_prob", "top_log_probs"],
    Readout.NEXT_TOKEN: ["decode_attention", "add_lora", "sample"],
    Readout.EMBEDDING: ["pool_embedding"],
}


def check_kernels_once(
    placement: Placement,
    architecture: DecoderArchitecture | EncoderArchitecture,
    device_name: str,
    readouts: Collection[Readout] = (),
) -> None:
    """Raises ModelError if a kernel that this model will launch fails, or differs from its PyTorch reference."""
    plain = Sizes(architecture.attention, architecture.hidden, architecture.intermediate, _VOCABULARY)
    if isinstance(architecture, EncoderArchitecture):
        names = _FOR_ENCODERS
        variants = {replace(plain, window=layer.reach and _WINDOW) for layer in architecture.layers}
    else:
        names = _FOR_DECODERS + _for_readouts(readouts) + (list(FLOAT8_CASES) if placement.is_float8 else [])
        variants = {
            replace(
                plain, window=attention.window and _WINDOW, soft_cap=attention.soft_cap, qk_norm=bool(attention.qk_norm)
            )
            for attention in (layer.attention for layer in architecture.layers)
        }
    _check(placement, device_name, names, variants)


def check_hosted_kernels_once(
    placement: Placement, decoder: HostedDecoder, device_name: str, readouts: Collection[Readout]
) -> None:
    """Like `check_kernels_once`, for a model on transformers' layers, whose shapes are known only after it has run."""
    names = ["tree_attention", *_for_readouts(set(readouts) - {Readout.HEAD})]
    sizes = partial(Sizes, hidden=decoder.hidden, intermediate=decoder.hidden, vocabulary=_VOCABULARY)
    variants = {
        sizes(call.shape, window=call.window and _WINDOW, soft_cap=call.soft_cap, sinks=call.sinks is not None)
        for call in decoder.calls
    }
    _check(placement, device_name, names, variants)
    plain = sizes(decoder.calls[0].shape)
    with_experts = {replace(plain, experts=(count, 3)) for count in find_fused_experts(decoder.backbone)}
    _check(placement, device_name, ["combine_experts"], with_experts)
    for size in {shape.size for shape in decoder.state_shapes}:
        if len(size) == 2:
            _check(placement, device_name, ["tree_convolution"], {replace(plain, taps=size[0] + 1, channels=size[1])})
        else:
            _check(placement, device_name, ["gated_delta_rule"], {replace(plain, delta=(1, 2, size[1], size[2]))})


def _for_readouts(readouts: Collection[Readout]) -> list[str]:
    return [name for readout in Readout if readout in readouts for name in _FOR_READOUTS.get(readout, ())]


def _check(placement: Placement, device_name: str, names: list[str], variants: set[Sizes]) -> None:
    for sizes in variants:
        choices = stored_choices(sizes.attention, sizes.hidden, placement.dtype)
        subject = f"{device_name} {placement.dtype} {sizes} {names} {choices}"
        with suppress(OSError, RuntimeError):  # Without a writable, private cache folder, the check always runs.
            if is_private(_marker(subject)):
                continue
        has_long_runs = "tree_attention" in names and shortest_long_run(sizes.attention, placement.dtype)
        for name in [*names, LONG_RUNS] if has_long_runs else names:
            if fault := _find_fault(name, placement, sizes):
                remedy = "use --dtype bfloat16" if name in FLOAT8_CASES else "use --backend torch"
                if choices and name not in FLOAT8_CASES:
                    remedy += f", or undo the tuning by deleting {' and '.join(map(str, choices))}"
                raise ModelError(f"the Triton kernel {name} {fault} on {device_name}; {remedy}")
        with suppress(OSError, RuntimeError):
            passed = _marker(subject)
            passed.unlink(missing_ok=True)
            passed.touch(mode=0o600)


def _find_fault(name: str, placement: Placement, sizes: Sizes) -> str | None:
    try:
        if name == LONG_RUNS:
            error = long_run_error(placement.ops, sizes.attention, placement.device, placement.dtype)
        else:
            error = error_against_reference(name, placement.ops, sizes, placement.device, placement.dtype)
    except Exception as failure:
        return f"failed ({one_line(failure)[:300]})"
    return f"differs from its PyTorch reference by {error:.1e}" if error > TOLERANCE[placement.dtype] else None


def _marker(subject: str) -> Path:
    """Returns the file that records a pass. Its name changes with the kernels' source and the libraries' versions."""
    return cache_folder() / f"self-check-{hashlib.sha256(f'{subject} {software_version()}'.encode()).hexdigest()}"
