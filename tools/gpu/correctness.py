"""Checks the kernels against their PyTorch references, and the rewards against transformers."""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import sidebranch
from gpu.models import config_of
from gpu.results import Row
from sidebranch.benchmark.baselines.scoring import BaselineTokenizer, TransformersScorer
from sidebranch.benchmark.tolerances import Agreement, within, within_baseline_error
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.errors import InputError
from sidebranch.models.families import describe_decoder, describe_encoder
from sidebranch.models.sharding import Shard, shard_architecture
from sidebranch.runtime import graphs, memory
from sidebranch.runtime.placement import choose_placement
from sidebranch_kernels import HeadShape, KernelSet, torch_ops, triton_ops
from sidebranch_kernels.cases import CASES, FLOAT8_CASES, TOLERANCE, Sizes, error_against_reference
from testing import tiny

# Real head sizes make the kernels choose the tilings that real models get.
REAL_HEADS: dict[str, Any] = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "head_dim": 128}


def _sizes(shape: str, rows: int, ranks: int = 1) -> Sizes:
    decoder = shard_architecture(describe_decoder(config_of(shape)), Shard(0, ranks, lambda _: None))
    vocabulary = 2048 + decoder.vocabulary % 256  # small, but with the real vocabulary's last tile
    last = decoder.layers[-1].attention
    return Sizes(
        last.shape, decoder.hidden, decoder.intermediate, vocabulary, last.window, None, bool(last.qk_norm), rows
    )


def _compare(
    shape: str, sizes: Sizes, names: list[str], device: torch.device, dtype: torch.dtype, ops: KernelSet | None = None
) -> Iterator[Row]:
    for name in names:
        error = error_against_reference(name, ops or triton_ops, sizes, device, dtype)
        yield Row.check(f"{name}, {shape}, {dtype}", Agreement(float(error), TOLERANCE[dtype]))


def check_kernels(device: torch.device, shape: str, dtype_name: str) -> Iterator[Row]:
    shape, dtype = (shape, getattr(torch, dtype_name)) if device.type == "cuda" else ("ragged", torch.float16)
    sizes = _sizes(shape, rows=5 if shape == "ragged" else 1100)
    if shape != "ragged":
        sizes = replace(sizes, delta=(2, 4, 128, 128), channels=6144)  # Qwen3.5's sizes, with fewer heads
        sizes = replace(sizes, experts=(128, 8))  # Qwen3-30B-A3B's
    yield from _compare(shape, sizes, list(CASES), device, dtype)
    if shape == "ragged":
        capped = replace(sizes, window=None, soft_cap=2.0, sinks=True)
        names = ["tree_attention", "decode_attention", "token_log_prob", "top_log_probs"]
        yield from _compare("ragged with a soft cap and sinks", capped, names, device, dtype)


def check_wide_heads(device: torch.device, shape: str) -> Iterator[Row]:
    on_gpu = device.type == "cuda"
    sizes = Sizes(HeadShape(8 if on_gpu else 1, 1, 512), 0, 0, 0)
    for dtype in (torch.bfloat16, torch.float32) if on_gpu else (torch.float16,):
        yield from _compare(f"{shape}'s heads of 512", sizes, ["tree_attention", "decode_attention"], device, dtype)


def check_shard_kernels(device: torch.device, shape: str) -> Iterator[Row]:
    """Checks the kernels whose sizes tensor parallelism changes, at one of four ranks' sizes."""
    on_gpu = device.type == "cuda"
    sizes = _sizes(shape, 300, ranks=4) if on_gpu else _sizes("rehearsal", 5)
    names = ["add_rms_norm", "rope_kv_write", "tree_attention", "decode_attention", "gated_activation"]
    yield from _compare(f"{shape} on 4 ranks", sizes, names, device, torch.bfloat16 if on_gpu else torch.float16)


def check_float8_kernels(device: torch.device, dtype_name: str) -> Iterator[Row]:
    """A rehearsal runs the reference kernels, since Triton's own interpreter rounds to FP8 wrongly."""
    if lack := without_float8(device):
        yield lack
    elif device.type != "cuda":
        yield from _compare(dtype_name, _sizes("rehearsal", 5), list(FLOAT8_CASES), device, torch.bfloat16, torch_ops)
    else:
        for shape, ranks in (("Llama-3.1-8B", 1), ("Llama-3-70B", 2)):
            sizes = _sizes(shape, 70, ranks)
            yield from _compare(f"{shape} in {dtype_name}", sizes, list(FLOAT8_CASES), device, torch.bfloat16)


def without_float8(device: torch.device) -> Row | None:
    """Returns a note if this GPU has no FP8, which is no failure."""
    try:
        choose_placement(device, "float8", "auto")
    except InputError as error:
        return Row(str(error), None)
    return None


def check_encoder_kernels(device: torch.device, shape: str) -> Iterator[Row]:
    rows, dtype = (1100, torch.bfloat16) if device.type == "cuda" else (5, torch.float16)
    encoder = describe_encoder(config_of(shape if device.type == "cuda" else "ragged encoder"))
    sizes = Sizes(encoder.attention, encoder.hidden, encoder.intermediate, encoder.vocabulary, rows=rows)
    yield from _compare(shape, sizes, ["add_layer_norm", "packed_attention", "pool_embedding"], device, dtype)


def check_reward(device: torch.device, family: str, kind: str) -> Iterator[Row]:
    """Checks one family's reward against transformers. `kind` is "scalar", "DPO", or "policy" for no reference."""
    sizes = REAL_HEADS if device.type == "cuda" else {}
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(seed)) for seed in range(2 if kind == "DPO" else 1)]
        for seed, folder in enumerate(folders):
            tiny.save(folder, tiny.make_model(family, kind == "scalar", seed, **sizes))
        yield from _check_reward(f"{family} {kind}", folders, kind != "scalar", device)


def small_steps() -> AbstractContextManager[object]:
    """Limits the steps of the budgets that are chosen meanwhile to the size that CUDA graphs capture."""
    return patch.multiple(memory, _GPU_STEP=graphs._MOST_ROWS, _GPU_ENCODER_STEP=graphs._MOST_ROWS)


def score_on_graphs(reward: sidebranch.Reward, job: Any, device: torch.device) -> Any:
    """Scores until a CUDA graph is replayed. Capture waits for the pool to stop growing and for a size to repeat."""
    reward.release()
    with small_steps():
        for _ in range(6):
            reward.clear_cache()
            scores = reward.score(*job)
            captured = [each for runner in reward.engine.runners for each in runner.resources.streams.graphs.values()]
            if device.type != "cuda" or any(graphed.has_replayed for graphed in captured):
                return scores
    raise RuntimeError("no graph was replayed")


def _check_reward(name: str, folders: list[Path], implicit: bool, device: torch.device) -> Iterator[Row]:
    # On a GPU the job is several steps long, so that steps overlap.
    job = tiny.candidates(0, 24, 4, 300, 150) if device.type == "cuda" else tiny.candidates(prompts=2, prompt_words=8)
    sequences = BaselineTokenizer(Checkpoint(folders[0]).tokenizer).encode(job[0], job[1], find_start=True)
    summed_tokens = [tokens.response_length if len(folders) == 2 else 1 for tokens in sequences]
    reference = (folders[1] if len(folders) == 2 else "none") if implicit else None

    def load(dtype: str, **options: Any) -> sidebranch.Reward:
        return sidebranch.load(folders[0], reference=reference, device=str(device), dtype=dtype, **options)

    def check(what: str, scores: Any, expected: Any) -> Row:
        return Row.check(f"{name}: {what}", within(scores, expected, per=summed_tokens))

    load_baseline = partial(TransformersScorer.load, list(map(Checkpoint, folders)), device, implicit=implicit)
    exact = load_baseline().score(sequences)
    reward = load("float32")
    cold = reward.score(*job)
    yield check("float32 against transformers", cold, exact)
    yield check("a warm cache", reward.score(*job), cold)
    reward.release()
    yield check("after release", reward.score(*job), cold)
    yield check("graphs against the first call", score_on_graphs(reward, job, device), cold)
    reward.release()
    variants: dict[str, dict[str, Any]] = {
        "no graphs": {"graphs": False},
        "small steps": {"memory_limit": 64 << 20},
        "the reference kernels": {"backend": "torch"},
    }
    if len(folders) == 2:
        variants["one stream"] = {"streams": False}
    for variant, options in variants.items():
        yield check(variant, load("float32", **options).score(*job), cold)

    ours = score_on_graphs(load("bfloat16"), job, device)
    theirs = load_baseline(torch.bfloat16).score(sequences)
    yield Row.check(f"{name}: bfloat16", within_baseline_error(ours, exact, theirs, per=summed_tokens))
