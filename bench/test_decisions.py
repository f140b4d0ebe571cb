"""Typed questions on /v1/systemone, beside vLLM's engine on the same tokens. `beside_vllm.py` has the method.

Our times also include HTTP. Each text is one request, and all are sent at once.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest

from bench.beside_vllm import CHOICES, compare_with_vllm, save_models, softmax, start_engines
from bench.models import MODEL
from performance.figures import Figure
from sidebranch.benchmark.workloads import RandomText
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.rewards.judging.choices import YES_OR_NO
from testing import reference, servers
from testing.decisions import sequences_of

# Each job has its texts' lengths in tokens, and the least speed-up wanted in float32. vLLM shares only whole blocks, so
# its work depends on where a text ends in a block. The second job's texts end at even intervals across a block of 32.
JOBS = {"equal": ([200] * 8, 2), "varied": (range(186, 215, 4), None)}
QUESTIONS = 24
QUESTION_WORDS = 10


def make_bodies(lengths):
    texts = RandomText()
    asked = [f"{texts.text(QUESTION_WORDS).strip()}?" for _ in range(QUESTIONS)]
    questions = {str(number): {"type": "noul", "instructions": text} for number, text in enumerate(asked)}
    return [{"state": texts.text(tokens), "questions": questions} for tokens in lengths]


@pytest.fixture(scope="module")
def models(scalar_model, tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("vllm"), scalar_model)


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture(scope="module")
def engines(models, dtype, pytestconfig):
    with start_engines(models, dtype, pytestconfig) as started:
        yield started


@pytest.mark.parametrize("name", JOBS)
def test_typed_questions(name, dtype, engines, rounds, report):
    lengths, target = JOBS[name]
    bodies = make_bodies(lengths)
    tokenizer = Checkpoint(MODEL).tokenizer
    sequences = [ids for body in bodies for ids in sequences_of(tokenizer, body)]
    started = {}

    def ask(reward):
        """Starts a reward's server in its first round, which takes milliseconds, and sends all the requests."""
        if id(reward) not in started:
            started[id(reward)] = stack.enter_context(servers.in_a_thread(reward))
        replies = list(clients.map(partial(started[id(reward)].json, "/v1/systemone"), bodies))
        assert sum(reply["usage"]["input_tokens"] for reply in replies) == sum(map(len, sequences))
        return np.array([answer["noul"] for reply in replies for answer in reply["answers"].values()])

    def on_vllm(engine):
        return softmax(engine.classify(sequences)[:, CHOICES]) @ list(YES_OR_NO.values())

    with ExitStack() as stack, ThreadPoolExecutor(len(bodies)) as clients:
        job = {"kind": "judge", "model": MODEL, "min_mass": 0}, ask, on_vllm
        comparison = compare_with_vllm(job, dtype, engines, rounds)
    tokens = {"input": Figure(sum(map(len, sequences))), "distinct": Figure(reference.distinct_tokens(sequences))}
    speed_up = Figure.speed_up(comparison, at_least=target if dtype == "float32" else None)
    report.add("decisions", name, **tokens, **{dtype: speed_up})
