import importlib
import weakref

import pytest
import torch

from sidebranch.runtime import graphs, memory, placement, self_check, streams
from sidebranch.runtime.decoder_runner import DecoderRunner


@pytest.fixture
def card(triton_device, monkeypatch, tmp_path):
    """A simulated GPU with small steps, so that a short job has many. A fault on it fails the test."""
    if triton_device != "cpu":
        pytest.skip("this machine has a real GPU")
    from tests.cuda.card import Card

    # transformers uses the classes of `torch.cuda` as it is imported, so that must come before they are replaced.
    importlib.import_module("transformers.modeling_utils")
    importlib.import_module("transformers.generation.utils")

    monkeypatch.setattr(placement, "_is_interpreted", lambda: False)
    monkeypatch.setattr(self_check, "error_against_reference", lambda *_: 0.0)  # tests/kernels runs those cases.
    monkeypatch.setattr(self_check, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(streams, "_HOLDERS", weakref.WeakValueDictionary())
    monkeypatch.setattr(graphs, "_EAGER_USES", 1)
    monkeypatch.setattr(memory, "_GPU_STEP", 24)
    monkeypatch.setattr(memory, "_GPU_ENCODER_STEP", 24)
    monkeypatch.setattr(memory, "_GPU_DECODE_ROWS", 3)
    monkeypatch.setattr(memory, "_SMALLEST_POOL", 128)
    with Card().installed(monkeypatch) as simulated:
        yield simulated


@pytest.fixture
def planned_only(card, monkeypatch):
    """Gives the card its real step size, and leaves out the model's forward pass."""

    def forward(runner, plan, inputs):
        return {readout: torch.zeros(len(reads.rows), 1) for readout, reads in plan.reads.items()}

    monkeypatch.setattr(memory, "_GPU_STEP", 8192)
    monkeypatch.setattr(memory, "_SMALLEST_POOL", 1024)
    monkeypatch.setattr(DecoderRunner, "forward", forward)


@pytest.fixture
def with_8b_kv(checkpoint, card):
    sizes = {"num_hidden_layers": 32, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    with card.outside():
        return checkpoint(hidden_size=8, intermediate_size=8, max_position_embeddings=8192, **sizes)
