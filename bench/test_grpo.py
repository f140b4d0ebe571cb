"""The reward's part of a GRPO step, beside sentence-transformers and TRL, and its memory over a long run."""

import re
import sys
from functools import partial
from pathlib import Path

import pytest
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForSequenceClassification
from trl import GRPOConfig, GRPOTrainer

import sidebranch
from bench.models import EMBEDDER
from bench.onnx_baseline import onnx_encoders
from performance.figures import Figure
from sidebranch.benchmark.baselines.scoring import load_model
from sidebranch.benchmark.tolerances import within
from sidebranch.benchmark.workloads import PATTERNS, RandomText, Workload
from sidebranch.checkpoints.checkpoint import Checkpoint
from testing import tiny


def test_semantic(tmp_path, race, report):
    model, job = SentenceTransformer(EMBEDDER, device="cpu"), PATTERNS["semantic"].make(16, ["explanation"])
    reward = sidebranch.load({"kind": "semantic", "model": EMBEDDER}, device="cpu", overflow="truncate")
    reward.score(job.prompts, job.responses, columns=job.columns)  # Warm up.

    def run_baseline(encode, batch_size):
        units = encode(job.responses + job.columns["explanation"][::8], batch_size=batch_size)
        return (units[:128] * units[128:].repeat(8, 0)).sum(1)

    plain = {
        f"sentence-transformers, batches of {size}": partial(run_baseline, model.encode, size)
        for size in (4, 8, 16, 32)
    }
    onnx = {
        f"ONNX Runtime, {graph}, batches of {size}": partial(run_baseline, encode, size)
        for graph, encode in onnx_encoders(Checkpoint(EMBEDDER), tmp_path).items()
        for size in (1, 4, 16)
    }
    comparison = race(reward, job, plain | onnx)
    comparison.agreement(1e-5).require()
    report.add_speed_ups("semantic", "semantic", comparison, plain=(plain, 1.5), onnx=(onnx, 1))


def test_scalar_model_in_trl(scalar_model, tmp_path, race, report):
    """The baseline is the trainer's own method, with the reward model loaded as TRL loads it."""
    checkpoint = Checkpoint(scalar_model)
    texts = PATTERNS["grpo"].make(2)
    prompts = [[{"role": "user", "content": text}] for text in texts.prompts]
    job = Workload("", prompts, [[{"role": "assistant", "content": text}] for text in texts.responses])
    inputs = [{"prompt": prompt} for prompt in prompts]
    trainer = GRPOTrainer(
        tiny.make_model(head=False),
        load_model(AutoModelForSequenceClassification, checkpoint),
        GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none"),
        Dataset.from_list(inputs),
        processing_class=checkpoint.tokenizer,
    )
    reward = sidebranch.load(scalar_model, device="cpu")
    scores = reward(job.prompts, job.responses)

    def run_baseline():
        return trainer._calculate_rewards(inputs, prompts, job.responses, None)[:, 0].numpy()

    comparison = race(reward, job, {"TRL": run_baseline})
    comparison.agreement().require()
    within(scores, comparison.baselines["TRL"].scores[0]).require()  # `scores` came through TRL's calling convention.
    report.add_speed_ups("trl", "scalar", comparison, trl=(["TRL"], 3))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_over_a_thousand_calls(tmp_path, report):
    """Every text is new, and the references overflow their cache. Run it alone, since it reads the process's memory."""
    scorer = tiny.save(tmp_path / "scorer", tiny.make_model())
    parts = {"meaning": {"kind": "semantic", "model": EMBEDDER}, "head": {"kind": "scalar", "model": scorer}}
    reward = sidebranch.load(tiny.write_recipe(tmp_path / "r.toml", kind="sum", part=parts), device="cpu")
    source, resident = RandomText(), []

    for _ in range(1000):
        references, responses = ([source.text(source.random.randint(3, 25)) for _ in range(12)] for _ in range(2))
        reward(references, responses, explanation=references)
        resident.append(int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024)

    before, after = resident[249], resident[-1]
    growth = Figure(after / before - 1, "%", at_most=0.03)
    report.add("long_run", "library", before=Figure(before, "MiB"), after=Figure(after, "MiB"), growth=growth)
