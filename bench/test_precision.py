"""What bfloat16 and float8 cost in error, and what keeping a checkpoint's weights in bfloat16 gains under float32."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import sidebranch
from bench.models import critique_recipe
from bench.test_scoring import rm_bench
from performance.figures import TIMES, Figure
from sidebranch.benchmark.baselines.scoring import BaselineTokenizer, TransformersScorer
from sidebranch.benchmark.comparison import compare
from sidebranch.benchmark.timing import score_cold
from sidebranch.benchmark.tolerances import within
from sidebranch.benchmark.workloads import PATTERNS, Workload
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.models.layers.module import WeightLoader
from sidebranch.runtime.offloading import tensors_of
from sidebranch_kernels.numba_ops import matmul
from testing.workloads import rm_bench_sample

_FLOAT8_RECORDS = 10  # from each RM-Bench file. A share of reversed pairs needs a few hundred pairs to be steady.


def test_the_error_of_bfloat16(scalar_model, report, pytestconfig):
    job, checkpoint = rm_bench(pytestconfig), Checkpoint(scalar_model)
    exact, ours = (
        sidebranch.load(scalar_model, device="cpu", dtype=dtype).score(job.prompts, job.responses)
        for dtype in ("float32", "bfloat16")
    )
    sequences = BaselineTokenizer(checkpoint.tokenizer, False).encode(job.prompts, job.responses)
    theirs = TransformersScorer.load([checkpoint], dtype=torch.bfloat16).score(sequences)
    errors = {}
    for name, scores in [("sidebranch", ours), ("transformers", theirs)]:
        errors[name] = {"mean": np.abs(scores - exact).mean(), "largest": np.abs(scores - exact).max()}
        signs = _signs_of_pairs(scores) * _signs_of_pairs(exact)
        report.add("precision", name, **{column: Figure(error) for column, error in errors[name].items()})
        report.add("precision", name, reversed=Figure(np.mean(signs < 0), "%"), tied=Figure(np.mean(signs == 0), "%"))
    for column, error in errors["sidebranch"].items():
        report.add("precision", "ratio", **{column: Figure(error / errors["transformers"][column], TIMES, at_most=0.7)})


def test_the_error_of_float8(scalar_model, report, pytestconfig):
    if not (folder := pytestconfig.getoption("--rm-bench")):
        pytest.skip("needs --rm-bench")
    job = rm_bench_sample(Path(folder), _FLOAT8_RECORDS)
    exact, *narrow = (
        sidebranch.load(scalar_model, device="cpu", dtype=dtype).score(job.prompts, job.responses)
        for dtype in ("float32", "bfloat16", "float8")
    )
    for name, scores in zip(("bfloat16", "float8"), narrow, strict=True):
        assert np.isfinite(scores).all()
        errors = np.abs(scores - exact)
        signs = _signs_of_pairs(scores) * _signs_of_pairs(exact)
        report.add("float8", name, mean=Figure(errors.mean()), largest=Figure(errors.max()))
        report.add("float8", name, reversed=Figure(np.mean(signs < 0), "%"), pairs=Figure(signs.size))
    report.add("float8", "float32", spread=Figure(exact.reshape(-1, 6).std(1).mean()))


def _signs_of_pairs(scores):
    """Each record has three chosen responses, and then three rejected ones."""
    records = scores.reshape(-1, 6)
    return np.sign(records[:, :3, None] - records[:, None, 3:])


@pytest.mark.parametrize(("job", "target"), [("decoding", 1.3), ("prefill", 0.97)])
def test_weights_that_stay_in_bfloat16(job, target, scalar_model, tmp_path, report, rounds, monkeypatch):
    """Decoding is eight critiques of 128 tokens after a short chat. The baseline loads its weights in float32."""
    source, work = scalar_model, PATTERNS["no-sharing"].make(8)
    if job == "decoding":
        source, work = critique_recipe(tmp_path, scalar_model, 128), Workload("", ["What is 2 + 2?"], ["It is 4."])
    narrow = sidebranch.load(source, device="cpu")
    monkeypatch.setattr(WeightLoader, "read_matrix", WeightLoader.read)
    monkeypatch.setattr(matmul, "_in_fewest_bytes", torch.Tensor.float)
    rewards = {"narrow": narrow, "wide": sidebranch.load(source, device="cpu")}
    runs = {name: partial(score_cold, reward, work) for name, reward in rewards.items()}
    if matmul.HAS_AMX:  # AMX sums in another order.
        within(runs["narrow"](), runs["wide"]()).require()
    else:
        assert runs["narrow"]().tolist() == runs["wide"]().tolist()
    comparison = compare(runs["narrow"], {"wide": runs["wide"]}, rounds)
    kept, widened = map(_weight_bytes, rewards.values())
    report.add_speed_ups("weights", job, comparison, speed=(["wide"], target))
    report.add("weights", job, memory=Figure(kept / widened, "%", at_most=0.55))


def _weight_bytes(reward):
    [runner] = reward.engine.runners
    storages = [tensor.untyped_storage() for tensor in tensors_of(runner.model, set())]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
