"""Compares each Triton kernel with its reference before first use, once for each device, version and model shape."""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import sidebranch_kernels
from sidebranch.errors import ModelError, one_line
from sidebranch.models.decoder import DecoderArchitecture
from sidebranch.models.encoder import EncoderArchitecture
from sidebranch.models.hosted.decoder import HostedDecoder
from sidebranch.planning.request import Readout
from sidebranch.runtime.placement import Placement
from sidebranch_kernels.cache import cache_folder, is_private
from sidebranch_kernels.cases import FLOAT8_CASES, TOLERANCE, Sizes, error_against_reference

_VOCABULARY = 1000
_WINDOW = 40  # A sliding window short enough to take effect in the check's small tree.
_FOR_DECODERS = ["add_rms_norm", "rope_kv_write", "tree_attention", "gated_activation"]
_FOR_ENCODERS = ["add_layer_norm", "packed_attention", "pool_embedding"]
_FOR_READOUTS = {
    Readout.HEAD: ["reward_head", "mlp_head"],
    Readout.LOG_PROB: ["token_log_prob"],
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
    for size in {shape.size for shape in decoder.state_shapes}:
        if len(size) == 2:
            _check(placement, device_name, ["tree_convolution"], {replace(plain, taps=size[0] + 1, channels=size[1])})
        else:
            _check(placement, device_name, ["gated_delta_rule"], {replace(plain, delta=(1, 2, size[1], size[2]))})


def _for_readouts(readouts: Collection[Readout]) -> list[str]:
    return [name for readout in Readout if readout in readouts for name in _FOR_READOUTS.get(readout, ())]


def _check(placement: Placement, device_name: str, names: list[str], variants: set[Sizes]) -> None:
    for sizes in variants:
        subject = f"{device_name} {placement.dtype} {sizes} {names}"
        with suppress(OSError, RuntimeError):  # Without a writable, private cache folder, the check always runs.
            if is_private(_marker(subject)):
                continue
        for name in names:
            if fault := _find_fault(name, placement, sizes):
                remedy = "--dtype bfloat16" if name in FLOAT8_CASES else "--backend torch"
                raise ModelError(f"the Triton kernel {name} {fault} on {device_name}; use {remedy}")
        with suppress(OSError, RuntimeError):
            passed = _marker(subject)
            passed.unlink(missing_ok=True)
            passed.touch(mode=0o600)


def _find_fault(name: str, placement: Placement, sizes: Sizes) -> str | None:
    try:
        error = error_against_reference(name, placement.ops, sizes, placement.device, placement.dtype)
    except Exception as failure:
        return f"failed ({one_line(failure)[:300]})"
    return f"differs from its PyTorch reference by {error:.1e}" if error > TOLERANCE[placement.dtype] else None


def _marker(subject: str) -> Path:
    """Returns the file that records a pass. Its name changes with the kernels' source and the libraries' versions."""
    import triton

    digest = hashlib.sha256(f"{subject} {torch.__version__} {triton.__version__}".encode())
    folder = Path(sidebranch_kernels.__file__).parent
    for source in sorted([*folder.rglob("*.py"), *folder.rglob("*.json")]):
        digest.update(source.read_bytes())
    return cache_folder() / f"self-check-{digest.hexdigest()}"
