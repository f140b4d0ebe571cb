import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import sidebranch
from sidebranch.benchmark.ceilings import work_done
from sidebranch_kernels import processor
from sidebranch_kernels.torch_ops import matmul


@pytest.mark.parametrize("kind", ["scalar", "implicit", "semantic"])
def test_operations_are_those_that_torch_counts(kind, checkpoint, semantic, monkeypatch):
    """Attention is counted by hand, since the reference kernel also computes pairs that it then masks."""
    monkeypatch.setattr(matmul, "uses_onednn", lambda *_: False)
    monkeypatch.setattr(processor, "suits", lambda *_: False)
    model = semantic() if kind == "semantic" else checkpoint(head=kind == "scalar")
    reward = sidebranch.load(model, reference="none" if kind == "implicit" else None, device="cpu")
    text = "stone river " * 16
    with FlopCounterMode(display=False) as counter:
        [explanation] = reward.explain(text, [text], columns={"explanation": [text]})
    counts, length = counter.get_flop_counts()["Global"], len(explanation.token_ids["reward"])
    matmuls = sum(counts.get(operator, 0) for operator in (torch.ops.aten.mm, torch.ops.aten.addmm))
    # The tiny encoder has two layers. The tiny decoder has three, and its last attends only for the rows that are read.
    pairs = 2 * length**2 if kind == "semantic" else 2 * length * (length + 1) / 2
    assert work_done(reward).operations == pytest.approx(matmuls + 4 * 48 * pairs, rel=0.02)
