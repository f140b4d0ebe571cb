"""What a family's file states, and how little a new family takes."""

from dataclasses import replace

import pytest
import torch

import sidebranch
from sidebranch.models.decoder import Decoder, DecoderArchitecture
from sidebranch.models.families import DECODERS, ENCODERS, describe_decoder, describe_encoder
from sidebranch.models.families.gemma2 import GemmaNorm
from sidebranch.models.layers.attention import Attention, read_head_shape
from sidebranch.models.layers.embedding import ScaledEmbedding
from sidebranch.models.layers.mlp import GatedMLP, is_gelu
from sidebranch.models.layers.module import WeightLoader
from sidebranch.models.layers.rotary import read_rotary
from sidebranch.models.layers.transformer import DecoderLayer
from sidebranch.planning.request import Readout
from sidebranch_kernels import torch_ops
from testing import tiny
from tests.models.test_decoder import assert_head_matches, assert_log_probs_match, token_ids


def describe_gemma(config):
    """This is all that the file of the first Gemma would hold."""
    hidden, eps, shape = config.hidden_size, config.rms_norm_eps, read_head_shape(config)

    def layer(index):
        name, bias = f"model.layers.{index}", config.attention_bias
        return DecoderLayer(
            attention_norm=GemmaNorm(f"{name}.input_layernorm", hidden, eps),
            attention=Attention(f"{name}.self_attn", hidden, shape, qkv_bias=bias, output_bias=bias),
            mlp_norm=GemmaNorm(f"{name}.post_attention_layernorm", hidden, eps),
            mlp=GatedMLP(f"{name}.mlp", hidden, config.intermediate_size, is_gelu(config.hidden_act)),
        )

    return DecoderArchitecture(
        embedding=ScaledEmbedding("model.embed_tokens", config.vocab_size, hidden, scale=hidden**0.5),
        rotary=read_rotary(config, shape.head_dim),
        layers=tuple(map(layer, range(config.num_hidden_layers))),
        final_norm=GemmaNorm("model.norm", hidden, eps),
        max_length=config.max_position_embeddings,
    )


@pytest.mark.filterwarnings("error:.*slower path")
def test_a_new_family_is_one_function_and_one_line_in_the_table(checkpoint, monkeypatch):
    policy, job = checkpoint("gemma", head=False, head_dim=16), tiny.candidates()
    assert sidebranch.load(policy, reference="none").paths[0].startswith("hosted")

    monkeypatch.setitem(DECODERS, "gemma", describe_gemma)
    assert sidebranch.load(policy, reference="none").paths[0].startswith("native")
    assert_head_matches(checkpoint("gemma", head_dim=16), *job)
    assert_log_probs_match(policy, token_ids(policy, *job))


def shapes_in(model):
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("family", DECODERS)
def test_a_decoder_states_and_reads_each_of_transformers_tensors_once(family):
    assert family in tiny.FAMILIES, "list it there, so that the other tests compare it with transformers"
    model, read = tiny.make_model(family, head=False), []
    architecture, tensors = describe_decoder(model.config), model.state_dict()
    assert architecture.shapes() == shapes_in(model)

    loader = WeightLoader(
        lambda name: read.append(name) or tensors[name], torch_ops, torch.device("cpu"), torch.float32
    )
    Decoder(family, architecture, loader, {Readout.LOG_PROB, Readout.NEXT_TOKEN})
    assert sorted(read) == sorted(tensors)


@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_states_each_of_transformers_tensors_but_the_poolers(family):
    model = tiny.make_encoder(family)
    expected = {name: shape for name, shape in shapes_in(model).items() if not name.startswith("pooler.")}
    assert describe_encoder(model.config).shapes() == expected


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama", {"rms_norm_eps": 1e-3}),
        ("llama", {"hidden_act": "gelu_new"}),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}),
        ("mistral", {"sliding_window": 25}),
        ("gemma2", {"query_pre_attn_scalar": 6}),
        ("gemma2", {"attn_logit_softcapping": 5.0}),
        ("gemma2", {"final_logit_softcapping": 5.0}),
    ],
)
def test_architectures_are_equal_only_if_equal_weights_give_equal_results(family, change):
    """Two checkpoints share one decoder, and an adapter accepts its base, on the strength of this."""
    first, again, changed = (
        describe_decoder(tiny.make_model(family, **options).config) for options in ({}, {}, change)
    )
    assert first == replace(again, max_length=7)
    assert first != changed
