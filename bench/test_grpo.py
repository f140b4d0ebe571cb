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
from sidebranch.benchmark.baselines.scoring import load_model
from sidebranch.benchmark.tolerances import within
from sidebranch.benchmark.workloads import PATTERNS, RandomText, Workload
from sidebranch.checkpoints.checkpoint import Checkpoint
from testing import tiny


def test_semantic(tmp_path, race):
    model, job = SentenceTransformer(EMBEDDER, device="cpu"), PATTERNS["semantic"].make(16, ["explanation"])
    reward = sidebranch.load({"kind": "semantic", "model": EMBEDDER}, device="cpu", overflow="truncate")
    scores, peer_scores = reward.score(job.prompts, job.responses, columns=job.columns), []

    def run_peer(encode, batch_size):
        units = encode(job.responses + job.columns["explanation"][::8], batch_size=batch_size)
        peer_scores.append((units[:128] * units[128:].repeat(8, 0)).sum(1))

    plain = {
        f"sentence-transformers, batches of {size}": partial(run_peer, model.encode, size) for size in (4, 8, 16, 32)
    }
    onnx = {
        f"ONNX Runtime, {graph}, batches of {size}": partial(run_peer, encode, size)
        for graph, encode in onnx_encoders(Checkpoint(EMBEDDER), tmp_path).items()
        for size in (1, 4, 16)
    }
    race.run(reward, job, plain | onnx)
    agreement = within(peer_scores, scores, 1e-5)
    agreement.require()
    race.report(f"semantic, 16 x 8: largest difference {agreement.difference:.1e}")
    race.judge((plain, 1.5), (onnx, 1))


def test_scalar_model_in_trl(scalar_model, tmp_path, race):
    """The peer is the trainer's own method, with the reward model loaded as TRL loads it."""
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

    def run_peer():
        within(trainer._calculate_rewards(inputs, prompts, job.responses, None)[:, 0].numpy(), scores).require()

    race.run(reward, job, {"TRL's reward-model path": run_peer})
    race.report("a scalar model in TRL, 2 x (512 + 8 x 128)")
    race.judge((["TRL's reward-model path"], 3))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_over_a_thousand_calls(tmp_path, benchmark, report):
    """Every text is new, and the references overflow their cache. Run it alone, since it reads the process's memory."""
    scorer = tiny.save(tmp_path / "scorer", tiny.make_model())
    parts = {"meaning": {"kind": "semantic", "model": EMBEDDER}, "head": {"kind": "scalar", "model": scorer}}
    reward = sidebranch.load(tiny.write_recipe(tmp_path / "r.toml", kind="sum", part=parts), device="cpu")
    source, resident = RandomText(), []

    def call():
        references, responses = ([source.text(source.random.randint(3, 25)) for _ in range(12)] for _ in range(2))
        reward(references, responses, explanation=references)
        resident.append(int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024)

    benchmark.pedantic(call, rounds=1000)
    report(
        "memory after 100, 250, 500, 750 and 1,000 calls: "
        + ", ".join(f"{resident[calls - 1]:.0f}" for calls in (100, 250, 500, 750, 1000))
        + " MiB"
    )
    assert resident[-1] < 1.03 * resident[249]
