"""Runs every kind of step on meta tensors, where reading a value back raises."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoModel

from gpu.models import config_of
from sidebranch.checkpoints.adapters import Adapter
from sidebranch.checkpoints.heads import Head
from sidebranch.checkpoints.tensors import Shapes
from sidebranch.models.decoder import Decoder
from sidebranch.models.encoder import Encoder
from sidebranch.models.families import describe_decoder, describe_encoder
from sidebranch.models.families.gemma2 import Gemma2Layer
from sidebranch.models.hosted import hook
from sidebranch.models.hosted.decoder import HostedDecoder
from sidebranch.models.hosted.logits import LogitRule
from sidebranch.models.hosted.recurrent import replace_recurrent_layers
from sidebranch.models.hosted.survey import survey
from sidebranch.models.layers.module import WeightLoader
from sidebranch.models.model import TreeDecoder
from sidebranch.planning.budget import Budget
from sidebranch.planning.request import Generation, Readout, Request, Stopping, next_token_request
from sidebranch.planning.step import Phase
from sidebranch.rows import all_good
from sidebranch.runtime.decoder_runner import DecoderRunner
from sidebranch.runtime.decoding import Decoding
from sidebranch.runtime.encoder_runner import EncoderRunner
from sidebranch.runtime.engine import Engine
from sidebranch.runtime.graphs import Capture
from sidebranch.runtime.job import Groups, Job
from sidebranch.runtime.memory import Allowance
from sidebranch.runtime.model_runner import ModelRunner, Resources
from sidebranch.runtime.streams import InlineStream, Launch, Streams
from sidebranch_kernels import SamplingRule, torch_ops, triton_ops

_META, _CPU = torch.device("meta"), torch.device("cpu")
HOSTED, HYBRID, WIDE_HEADS = "hosted", "Qwen3.5-0.8B", "Gemma-4"
ENCODER_BESIDE = {
    HOSTED: "ModernBERT-base",
    HYBRID: "MiniLM-L6",
    "Llama-3.1-8B": "mpnet-base",
    "Qwen3-0.6B": "MiniLM-L6",
    "Gemma-2-9B": "MiniLM-L6",
    "ragged": "ragged encoder",
}
_RULES = SamplingRule(), SamplingRule(0.7), SamplingRule(0.7, top_p=0.9, repetition_penalty=1.1)
_STOPPING = Stopping(1, 1, frozenset([0]), closing_token=0)
_RANK = 16


@dataclass(frozen=True)
class Batch:
    """One prompt's responses, and the budget to run them in."""

    budget: Budget
    prompt_tokens: int
    responses: int
    response_tokens: int


class _MetaStream(InlineStream):
    """Meta tensors hold no values, so every read-out reaches the host as zeros."""

    def submit(self, work: Callable[[], object], after: Sequence[Launch] = ()) -> Launch:
        def as_zeros() -> object:
            if not isinstance(result := work(), dict):
                return result
            return {readout: torch.zeros_like(values, device=_CPU) for readout, values in result.items()}

        return super().submit(as_zeros)


def run_steps(shape: str, dtype: torch.dtype, batches: Sequence[Batch]) -> None:
    """Scores, continues and embeds each batch. Every second one is padded, as CUDA graphs pad it."""
    scorer, critic = (
        [_meta_hosted(shape, dtype)] * 2
        if shape in (HOSTED, HYBRID, WIDE_HEADS)
        else [_meta_decoder(shape, dtype, is_critic) for is_critic in (False, True)]
    )
    encoder = _meta_encoder(ENCODER_BESIDE[shape], dtype) if shape in ENCODER_BESIDE else None
    streams = Streams(InlineStream(_CPU), dict.fromkeys(Phase, _MetaStream(_CPU)))
    for number, batch in enumerate(batches):
        resources = Resources(_META, dtype, streams, Allowance(), _eager_capture if number % 2 else None)
        prompt, length, budget = batch.prompt_tokens, batch.prompt_tokens + batch.response_tokens, batch.budget
        budget = replace(budget, states=budget.decode_rows + 2) if scorer.state_shapes else budget
        sequences = [
            np.array([0] * prompt + [index + 1] * batch.response_tokens, np.int32) for index in range(batch.responses)
        ]
        for readout in (Readout.HEAD, Readout.EMBEDDING):
            reads = [Request(tokens, readout, [length - 1], prompt) for tokens in sequences]
            _run(DecoderRunner(scorer, resources), budget, [reads])
        log_probs = [next_token_request(tokens, prompt, prompt) for tokens in sequences]
        _run(DecoderRunner(scorer, resources), budget, [log_probs])
        for rule in _RULES:
            generations = [Generation(tokens, adapter=index % 3) for index, tokens in enumerate(sequences)]
            _run(DecoderRunner(critic, resources, Decoding(rule, _STOPPING)), budget, [generations])
        if encoder:
            whole_sequences = replace(budget, step_tokens=max(budget.step_tokens, length))
            means = [Request(tokens, Readout.MEAN, [0]) for tokens in sequences]
            _run(EncoderRunner(encoder, resources), whole_sequences, [means])


def _run(runner: ModelRunner, budget: Budget, requests: Groups) -> None:
    engine = Engine()
    engine.add_model(runner)
    with patch.object(runner, "choose_budget", return_value=budget), Job(engine) as job:
        for _ in range(3 if runner.resources.new_capture else 1):  # A size is captured on its third use.
            engine.reset(free_memory=False)
            all_good(job.run(requests))


def _eager_capture() -> Capture:
    return lambda work: work


def _meta_decoder(shape: str, dtype: torch.dtype, is_critic: bool) -> TreeDecoder:
    """Builds two layers, which cover every launch. A critic has an MLP head, and two adapters on every matmul."""
    architecture = describe_decoder(config_of(shape, num_hidden_layers=2))
    shapes, hidden = architecture.shapes(), architecture.hidden
    factors = {
        name.removesuffix(".weight"): (torch.zeros(_RANK, size[1]), torch.zeros(size[0], _RANK))
        for name, size in shapes.items()
        if name.endswith("_proj.weight")
    }
    adapters = [Adapter(Path(), factors, None)] * 2 if is_critic else []
    dense, out = ((torch.empty(rows, hidden, device=_META), torch.empty(rows, device=_META)) for rows in (hidden, 1))
    activation = "relu" if isinstance(architecture.layers[0], Gemma2Layer) else "tanh"  # to compile both
    head = Head((dense, out) if is_critic else (out,), activation)
    return Decoder(shape, architecture, _meta_loader(shapes, dtype, adapters), set(Readout), head)


def _meta_hosted(shape: str, dtype: torch.dtype) -> TreeDecoder:
    """Builds a model on transformers' layers, probed on the CPU. A windowed layer gets sinks, as in gpt-oss."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]} if shape == HYBRID else {}
    config = config_of(shape, vocab_size=4096, intermediate_size=64, **layers)
    backbone = AutoModel.from_config(config, dtype=dtype).eval().requires_grad_(False)
    hook.install(backbone)
    replace_recurrent_layers(surveyed := copy.deepcopy(backbone), torch_ops)
    found = survey(surveyed, config.max_position_embeddings)
    assert not found.reads_back
    if found.calls[0].window:
        found.calls[0] = replace(found.calls[0], sinks=torch.empty(config.num_attention_heads, device=_META))
    head, state_shapes = (
        Head(((torch.empty(1, config.hidden_size), None),)),
        replace_recurrent_layers(backbone.to(_META), triton_ops),
    )
    logits = LogitRule(backbone.get_input_embeddings().weight, 1, 1, None)
    return HostedDecoder(shape, backbone, found, triton_ops, set(Readout), head, logits, state_shapes)


def _meta_encoder(shape: str, dtype: torch.dtype) -> Encoder:
    architecture = describe_encoder(config_of(shape, num_hidden_layers=2))
    return Encoder(shape, architecture, _meta_loader(architecture.shapes(), dtype))


def _meta_loader(shapes: Shapes, dtype: torch.dtype, adapters: Sequence[Adapter] = ()) -> WeightLoader:
    return WeightLoader(lambda name: torch.empty(shapes[name], device=_META), triton_ops, _META, dtype, adapters)
