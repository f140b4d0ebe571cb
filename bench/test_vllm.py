"""Speed beside vLLM, eager and compiled, with cold caches. Our times run from text, and vLLM's from token ids.

One classifier serves vLLM for every job. Its head has the scalar head's row, the LM head's rows for a judge's choices,
and the process head's rows. So vLLM generates nothing, and can use its prefix cache throughout.
"""

from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

import sidebranch
from bench import tiny
from bench.models import MODEL
from bench.process_models import AuthorsWay
from bench.test_reasoning import beam_search
from bench.test_scoring import make_workload
from bench.vllm_peer import MODES, Vllm
from sidebranch.benchmark.peers.scoring import PeerTokenizer
from sidebranch.benchmark.tolerances import within, within_peer_error
from sidebranch.benchmark.workloads import PATTERNS, Workload
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.rewards.judging.choices import YES_OR_NO

# Each job has the least speed-up wanted over the faster mode of vLLM, in float32 and in bfloat16.
TARGETS = {
    "no_sharing": (1.2, 1.1),
    "rm_bench": (1.35, 1.15),
    "best_of_n": (1.25, 1.25),
    "judge": (1.25, 1.25),
    "process": (1, 1),
}
DTYPES = ("float32", "bfloat16")
SCALAR, CHOICES, PROCESS = 0, slice(1, 5), slice(5, 7)  # the outputs of vLLM's head


@pytest.fixture(scope="module")
def models(scalar_model, tmp_path_factory):
    torch.manual_seed(0)
    tokenizer, folder = Checkpoint(MODEL).tokenizer, tmp_path_factory.mktemp("vllm")
    process = AutoModelForTokenClassification.from_pretrained(MODEL)
    torch.nn.init.zeros_(process.score.bias)  # The head that vLLM gets has none.
    joint = AutoModelForSequenceClassification.from_pretrained(scalar_model)
    choices = [token for text in YES_OR_NO for token in tokenizer.encode(text, add_special_tokens=False)]
    rows = torch.cat([joint.score.weight, joint.model.embed_tokens.weight[choices], process.score.weight])
    joint.score.weight, joint.config.num_labels = torch.nn.Parameter(rows), len(rows)
    saved = {
        name: tiny.save(folder / name, model, tokenizer) for name, model in [("joint", joint), ("process", process)]
    }
    return SimpleNamespace(scalar=scalar_model, **saved)


@pytest.fixture(scope="module", params=DTYPES)
def dtype(request):
    return request.param


@pytest.fixture(scope="module")
def engines(models, dtype, pytestconfig):
    start = partial(Vllm, models.joint, dtype, block_size=pytestconfig.getoption("--vllm-block-size"))
    with ExitStack() as stack:
        started = {f"vLLM {mode}": stack.enter_context(start(mode)) for mode in MODES}
        for engine in started.values():
            engine.classify([list(range(5, 300)), list(range(5, 400))])
        yield started


def scalar_job(name, models, config):
    job, templated = make_workload(name, config), name == "no_sharing"
    tokenizer = PeerTokenizer(Checkpoint(MODEL).tokenizer, templated)
    sequences = [tokens.ids for tokens in tokenizer.encode(job.prompts, job.responses)]
    return (
        {"kind": "scalar", "model": str(models.scalar), "templated": templated},
        lambda reward: reward.score(job.prompts, job.responses),
        lambda engine: engine.classify(sequences)[:, SCALAR],
    )


def judge_job(name, models, config):
    job, keys = PATTERNS["judge"].make(1), {"kind": "judge", "model": MODEL, **PATTERNS["judge"].settings}
    explained = sidebranch.load(keys, device="cpu").explain(job.prompts, job.responses)
    sequences = [list(map(int, ids)) for explanation in explained for ids in explanation.token_ids.values()]

    def on_vllm(engine):
        verdicts = softmax(engine.classify(sequences)[:, CHOICES]) @ list(YES_OR_NO.values())
        return verdicts.reshape(len(explained), -1).mean(1)

    return keys, lambda reward: reward.score(job.prompts, job.responses), on_vllm


def process_job(name, models, config):
    """To read every token, vLLM would skip its cache. So it reads the newest step, and the lowest is kept here."""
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


def softmax(logits):
    return torch.from_numpy(logits).softmax(1).numpy()


@pytest.mark.parametrize("name", TARGETS)
def test_beside_vllm(name, dtype, models, engines, race, pytestconfig):
    keys, ours, theirs = {"judge": judge_job, "process": process_job}.get(name, scalar_job)(name, models, pytestconfig)
    reward, scores, peer_scores = sidebranch.load(keys, device="cpu", dtype=dtype), [], []
    reward.score("Warm up.", ["Yes.", "No."])

    def run_peer(engine):
        peer_scores.append(theirs(engine))

    def clear_caches():
        for each in (*engines.values(), reward):
            each.clear_cache()

    clear_caches()
    contestant = SimpleNamespace(score=lambda *_, **__: scores.append(ours(reward)), clear_cache=clear_caches)
    race.run(contestant, Workload("", [], []), {mode: partial(run_peer, engine) for mode, engine in engines.items()})
    if dtype == "float32":
        agreement = within(peer_scores, scores[0])
    else:
        exact = ours(sidebranch.load(keys, device="cpu"))
        assert np.corrcoef([exact, *peer_scores])[0].min() > 0.9, "vLLM's scores are not those of this model"
        agreement = within_peer_error(scores, exact, peer_scores)
    # If a check fails, these show whether it was one mode of vLLM, or one of our rounds, that strayed.
    runs = {mode: peer_scores[index :: len(engines)] for index, mode in enumerate(engines)} | {"our rounds": scores}
    differences = ", ".join(f"{who} {within(each, scores[0]).difference:.1e}" for who, each in runs.items())
    race.report(f"{name}, {dtype}: {len(scores[0])} scores; from our first round, {differences}")
    agreement.require()
    race.judge((engines, TARGETS[name][DTYPES.index(dtype)]))
