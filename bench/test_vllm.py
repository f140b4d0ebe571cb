"""Speed beside vLLM, on single responses. `beside_vllm.py` says how the two are compared."""

import numpy as np
import pytest

import sidebranch
from bench.beside_vllm import PROCESS, SCALAR, compare_with_vllm, judged_on_vllm, save_models, softmax, start_engines
from bench.models import MODEL
from bench.test_reasoning import beam_search
from bench.test_scoring import make_workload
from performance.figures import Figure
from sidebranch.benchmark.baselines.scoring import BaselineTokenizer
from sidebranch.benchmark.workloads import PATTERNS
from sidebranch.checkpoints.checkpoint import Checkpoint
from testing.process_models import AuthorsWay

# Each job has the least speed-up wanted over the faster mode of vLLM, in float32 and in bfloat16.
TARGETS = {
    "no_sharing": (1.2, 1.1),
    "rm_bench": (1.35, 1.15),
    "best_of_n": (1.25, 1.25),
    "judge": (1.25, 1.25),
    "process": (1, 1),
}
DTYPES = ("float32", "bfloat16")


@pytest.fixture(scope="module")
def models(scalar_model, tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("vllm"), scalar_model)


@pytest.fixture(scope="module", params=DTYPES)
def dtype(request):
    return request.param


@pytest.fixture(scope="module")
def engines(models, dtype, pytestconfig):
    with start_engines(models, dtype, pytestconfig) as started:
        yield started


def scalar_job(name, models, config):
    job, templated = make_workload(name, config), name == "no_sharing"
    tokenizer = BaselineTokenizer(Checkpoint(MODEL).tokenizer, templated)
    sequences = [tokens.ids for tokens in tokenizer.encode(job.prompts, job.responses)]
    return (
        {"kind": "scalar", "model": str(models.scalar), "templated": templated},
        lambda reward: reward.score(job.prompts, job.responses),
        lambda engine: engine.classify(sequences)[:, SCALAR],
    )


def judge_job(name, models, config):
    job, keys = PATTERNS["judge"].make(1), {"kind": "judge", "model": MODEL, **PATTERNS["judge"].settings}
    explained = sidebranch.load(keys, device="cpu").explain(job.prompts, job.responses)
    return keys, lambda reward: reward.score(job.prompts, job.responses), judged_on_vllm(explained)


def process_job(name, models, config):
    """vLLM skips its cache when every token is read, so it reads only the newest step, and we keep the minimum."""
    (problem, rounds), authors = beam_search(), AuthorsWay(models.process, "trl")
    sequences = [[authors.trl_ids(problem, steps)[0] for steps in chains] for chains in rounds]

    def on_vllm(engine):
        lowest = {(): 1.0}
        for chains, ids in zip(rounds, sequences, strict=True):
            for chain, value in zip(chains, softmax(engine.classify(ids)[:, PROCESS])[:, 1], strict=True):
                lowest[tuple(chain)] = min(lowest[tuple(chain[:-1])], value)
        return [lowest[tuple(chain)] for chains in rounds for chain in chains]

    def search(reward):
        return np.concatenate([reward.score(problem, map("\n".join, chains)) for chains in rounds])

    return {"kind": "process", "model": str(models.process)}, search, on_vllm


@pytest.mark.parametrize("name", TARGETS)
def test_beside_vllm(name, dtype, models, engines, rounds, report, pytestconfig):
    job = {"judge": judge_job, "process": process_job}.get(name, scalar_job)(name, models, pytestconfig)
    comparison = compare_with_vllm(job, dtype, engines, rounds)
    report.add("vllm", name, **{dtype: Figure.speed_up(comparison, at_least=TARGETS[name][DTYPES.index(dtype)])})
