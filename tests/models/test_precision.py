"""What a float32 residual gains in bfloat16, against transformers in the same dtype.

The tests compare the last hidden state of every token. One head's scores would be a single, noisy projection of it.
"""

import numpy as np
import pytest
import torch
import transformers

import sidebranch
from sidebranch.planning.request import Readout, Request
from sidebranch.runtime import placement
from sidebranch.runtime.job import Job
from testing import reference, tiny
from tests.models.test_decoder import SMOL

# The residual's rounding adds up over the layers, so these models are deep, and narrow enough for the interpreter.
DEEP = {"num_hidden_layers": 12, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
SEQUENCES = np.random.default_rng(0).integers(4, 352, (2, 12), np.int32)


@pytest.fixture(params=["reference", pytest.param("triton", marks=pytest.mark.slow)])
def kernels(request, monkeypatch):
    """The options of `load` for the PyTorch reference kernels, or for the Triton kernels in the strict interpreter."""
    if request.param == "reference":
        monkeypatch.setattr(placement.processor, "suits", lambda *_: False)
        return {"device": "cpu"}
    device = request.getfixturevalue("triton_device")
    monkeypatch.setattr(placement, "_check_triton", lambda *_: None)  # Only the strict interpreter has bfloat16.
    return {"device": device, "backend": "triton"}


def read_every_token(folder, sequences, options):
    with Job(sidebranch.load(folder, dtype="bfloat16", **options).engine) as job:
        [values] = job.run([[Request(np.int32(ids), Readout.HIDDEN, list(range(len(ids)))) for ids in sequences]])
    return np.concatenate(values)


@torch.no_grad()
def read_with_transformers(folder, sequences, dtype):
    # Some versions' fused attention drops Gemma's soft cap.
    is_gemma = transformers.AutoConfig.from_pretrained(folder).model_type == "gemma2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager" if is_gemma else None
    )
    states = torch.cat([model.base_model(torch.tensor([list(ids)]).long())[0][0] for ids in sequences])
    return states.float().numpy()


def assert_seven_tenths_of_transformers_error(folder, sequences, options):
    exact, theirs = (read_with_transformers(folder, sequences, each) for each in (torch.float32, torch.bfloat16))
    ours = read_every_token(folder, sequences, options).reshape(exact.shape)
    ratio = np.abs(ours - exact).mean() / np.abs(theirs - exact).mean()
    print(f"{ratio:.2f} of transformers' mean error")
    assert 0 < ratio <= 0.7
    assert (torch.from_numpy(ours).bfloat16().float().numpy() != ours).mean() > 0.95


@pytest.mark.parametrize("family", ["llama", "gemma2", "bert", "modernbert"])
def test_the_hidden_state_that_a_head_reads(family, kernels, tmp_path):
    if family in tiny.FAMILIES:
        model, tokenizer = tiny.make_model(family, num_key_value_heads=1, **DEEP), None
    else:
        ids = {"bos_token_id": 2, "eos_token_id": 3, "cls_token_id": 2, "sep_token_id": 3}
        model, tokenizer = tiny.make_encoder(family, head=True, **DEEP, **ids), tiny.make_pair_tokenizer()
    # In a trained model, a layer's update is a fraction of the residual. With updates as large as the residual, the
    # rounding of the matmuls' inputs would make most of the error on both sides.
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data /= 2
    folder = tiny.save(tmp_path, model.bfloat16(), tokenizer)
    assert_seven_tenths_of_transformers_error(folder, SEQUENCES, kernels)


_UNSHARED_IN_5_5 = pytest.mark.skipif(transformers.__version__.startswith("5.5."), reason="it runs unshared there")


@pytest.mark.parametrize("name", ["gpt2", "gemma3_text", "phi3", pytest.param("nemotron", marks=_UNSHARED_IN_5_5)])
def test_the_same_on_transformers_layers(name, family, tmp_path):
    source = family(name, head=True, num_hidden_layers=16, layer_types=None)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    for weight in model.parameters():
        weight.data /= 2 if weight.dim() == 2 and len(weight) < model.config.vocab_size else 1
    folder = tiny.save(tmp_path, model.bfloat16(), transformers.AutoTokenizer.from_pretrained(source))
    assert_seven_tenths_of_transformers_error(folder, SEQUENCES, {"device": "cpu"})


@pytest.mark.hub
@pytest.mark.slow
def test_the_same_on_real_weights(kernels, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(SMOL, num_labels=1, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    ids = reference.chat_ids(tokenizer, "Why is the sky blue?", "Air scatters the blue in sunlight the most.")
    assert_seven_tenths_of_transformers_error(tiny.save(tmp_path, model, tokenizer), [ids], kernels)
