"""The graph path's padding and fixed buffers, with a capture whose replay runs the same launches eagerly."""

import threading
from dataclasses import replace

import numpy as np
import torch

import sidebranch
from sidebranch.runtime import graphs, memory
from testing import reference, tiny
from tests.runtime.test_streams import SAMPLED, SHORT, assert_same_results


def use_graphs(reward, capture):
    [runner] = reward.engine.runners
    runner.resources = replace(runner.resources, new_capture=lambda: capture)


def test_padded_replays_match_transformers(checkpoint, monkeypatch):
    monkeypatch.setattr(memory, "_CPU_STEP", 72)
    folder, captured, replayed = checkpoint("qwen3", num_hidden_layers=2), [], []

    def capture(work):
        captured.append(work)
        return lambda: replayed.append(work) or work()

    reward = sidebranch.load(folder, device="cpu")
    use_graphs(reward, capture)
    # Steps shrink within a bucket, so rows of an earlier step remain in the padding. Then its prompt comes again.
    jobs = [tiny.candidates(seed, 1, 1, words, 3) for seed, words in ((0, 60), (1, 25), (2, 18), (1, 25), (0, 60))]
    for job in jobs * 2:
        np.testing.assert_allclose(reward.score(*job), reference.scalar_scores(folder, *job), atol=1e-4)
    assert len(captured) <= 3 < len(replayed)


def test_a_thread_runs_the_model_once_before_it_captures():
    """cuBLAS has a handle for each thread, and cannot create one during a capture."""
    events = []

    def forward(inputs):
        events.append("run")
        return [inputs[0]]

    graphed = graphs.Graphed(forward, 32, (graphs.PerRow(),), lambda work: events.append("capture") or work)
    for steps in (2, 2, 1):
        thread = threading.Thread(target=lambda n=steps: [graphed((torch.ones(3),)) for _ in range(n)])
        thread.start()
        thread.join()
    assert events == ["run", "run", "run", "capture", "run", "run"]


def test_only_small_steps_are_captured_in_few_buckets_that_waste_little():
    computed, captured = [], []

    def forward(inputs):
        computed.append(len(inputs[0]))
        return [inputs[0] * 2]

    graphed = graphs.Graphed(forward, 8192, (graphs.PerRow(),), lambda work: captured.append(work) or work)
    for rows in [*range(1, 600), 8192] * 3:
        [doubled] = graphed((torch.arange(rows),))
        assert torch.equal(doubled, torch.arange(0, 2 * rows, 2))
        assert rows <= computed[-1] <= (rows + 31 if rows <= 512 else rows)
    assert len(captured) == 16


def test_large_eager_steps_between_replays_match_transformers(checkpoint, monkeypatch):
    monkeypatch.setattr(graphs, "_MOST_ROWS", 32)
    folder, replayed = checkpoint("qwen3", num_hidden_layers=2), []
    reward = sidebranch.load(folder, device="cpu")
    use_graphs(reward, lambda work: lambda: replayed.append(work) or work())
    for responses in [["yes"], ["no " * 60, "blue"], ["maybe", "no"]] * 3:
        before = len(replayed)
        expected = reference.scalar_scores(folder, ["a stone"] * len(responses), responses)
        np.testing.assert_allclose(reward.score("a stone", responses), expected, atol=1e-4)
        assert len(replayed) == before or len(responses[0]) < 60
    assert len(replayed) >= 3


def test_padded_decode_replays_match_eager_steps(structural, checkpoint, tmp_path, monkeypatch):
    """Rows finish one by one, so padding takes the place of rows whose batch indices and slots others then use."""
    monkeypatch.setattr(memory, "_CPU_STEP", 48)
    monkeypatch.setattr(memory, "_CPU_DECODE_ROWS", 3)
    model = checkpoint(num_hidden_layers=1, tie_word_embeddings=True, **tiny.STOPS)
    adapter = tiny.save_adapter(tmp_path / "lora", model, target_modules=["v_proj"])
    branch = {**SHORT, "blue": {"instruction": "blue", "adapter": adapter}}
    path = structural(model=model, generator=model, branches=list(SHORT), branch=branch, max_new_tokens=6, **SAMPLED)
    job, replayed = ("a stone", list(tiny.WORDS)), []
    reward = sidebranch.load(path)
    use_graphs(reward, lambda work: lambda: replayed.append(work) or work())
    assert_same_results(reward.explain(*job), sidebranch.load(path).explain(*job))
    assert len(replayed) > 8
