"""A plan is plain data: a pickled copy runs to the same bits, and nothing that waits for it travels with it."""

import pickle
from dataclasses import fields, is_dataclass

import numpy as np
import pytest

import sidebranch
from sidebranch.planning.request import Readout
from sidebranch.planning.step import Phase
from sidebranch.runtime import memory
from sidebranch.runtime.model_runner import ModelRunner
from testing import tiny
from tests.runtime.test_streams import SAMPLED


def assert_is_plain(value):
    if is_dataclass(value):
        for field in fields(value):
            assert_is_plain(getattr(value, field.name))
    elif isinstance(value, dict):
        assert all(isinstance(key, Readout) for key in value)
        for item in value.values():
            assert_is_plain(item)
    elif isinstance(value, np.ndarray):
        assert value.dtype == np.int32
    else:
        assert value is None or isinstance(value, Phase)


@pytest.mark.parametrize("kind", ["scalar", "implicit", "critique", "hybrid", "encoder"])
def test_a_pickled_plan_gives_the_same_bits(kind, checkpoint, family, critique, semantic, monkeypatch):
    monkeypatch.setattr(memory, "_CPU_STEP", 48)
    loaders = {
        "scalar": lambda: sidebranch.load(checkpoint(), device="cpu"),
        "implicit": lambda: sidebranch.load(checkpoint(head=False), reference=checkpoint(head=False, seed=1)),
        "critique": lambda: sidebranch.load(critique(samples=2, instruction="because", **SAMPLED)),
        "hybrid": lambda: sidebranch.load(family("lfm2"), reference="none", dtype="float32"),
        "encoder": lambda: sidebranch.load(semantic()),
    }
    reward, plans = loaders[kind](), []
    prompts, responses = tiny.candidates(prompts=2, responses=2)
    columns = {"explanation": prompts} if kind == "encoder" else {}
    expected = reward.score(prompts, responses, columns=columns)
    launch = ModelRunner.launch

    def launch_a_copy(runner, plan):
        plans.append(pickle.loads(pickle.dumps(plan)))
        launch(runner, plans[-1])

    monkeypatch.setattr(ModelRunner, "launch", launch_a_copy)
    reward.clear_cache()
    assert reward.score(prompts, responses, columns=columns).tobytes() == expected.tobytes()
    assert {plan.phase for plan in plans} >= ({Phase.PREFILL, Phase.DECODE} if kind == "critique" else {Phase.SCORE})
    assert any(plan.states for plan in plans) == (kind == "hybrid")
    for plan in plans:
        assert_is_plain(plan)
