"""A plan for a model that sentence-transformers runs holds all that the model needs, including its texts."""

import pickle

import numpy as np
import pytest

import sidebranch
from sidebranch.runtime import embedder_runner
from testing import reference, tiny


@pytest.mark.filterwarnings("ignore:.*runs on sentence-transformers")
def test_a_pickled_plan_runs_on_a_copy_of_the_model_that_has_seen_no_text(tmp_path, monkeypatch):
    folder = tiny.save_embedder(tmp_path, pooling={"pooling_mode_max_tokens": True})
    monkeypatch.setattr(embedder_runner, "_STEP_TOKENS", 64)
    reward = sidebranch.load({"kind": "semantic", "model": folder, "prompt": "question "}, dtype="float32")
    [runner] = reward.engine.runners
    [other] = sidebranch.load({"kind": "semantic", "model": folder}, dtype="float32").engine.runners
    plans = []

    def run_elsewhere(plan, inputs):
        plans.append(pickle.loads(pickle.dumps(plan)))
        return other.forward(plans[-1], inputs)

    monkeypatch.setattr(runner, "forward", run_elsewhere)
    responses = [text for text in tiny.candidates()[1] if text]
    references = ["a blue river", "stone"] * (len(responses) // 2)
    scores = reward.score("?", responses, columns={"explanation": references})
    expected = reference.adjusted_cosines(folder, responses, references, prompt="question ")
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    assert len(plans) > 1
    assert sorted(text for plan in plans for text in plan.texts) == sorted({*responses, *references})
