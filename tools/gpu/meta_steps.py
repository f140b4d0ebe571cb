"""Runs every kind of step on meta tensors, where reading a value back raises."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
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
from sidebranch.models.hosted import experts, hook
from sidebranch.models.hosted.decoder import HostedDecoder
from sidebranch.models.hosted.logits import LogitRule
from sidebranch.models.hosted.recurrent import replace_recurrent_layers
from sidebranch.models.hosted.survey import survey
from sidebranch.models.layers.module import WeightLoader
from sidebranch.models.model import TreeDecoder
from sidebranch.models.sharding import Shard, shard_decoder
from sidebranch.planning.budget import Budget
from sidebranch.planning.request import Generation, Ints, Readout, Request, Stopping, TopLogProbs, next_token_request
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
HOSTED, HYBRID, WIDE_HEADS, EXPERTS = "hosted", "Qwen3.5-0.8B", "Gemma-4", "Qwen3-30B-A3B"
ENCODER_BESIDE = {
    HOSTED: "ModernBERT-base",
    HYBRID: "MiniLM-L6",
    "Llama-3.1-8B": "mpnet-base",
    "Qwen3-0.6B": "MiniLM-L6",
    "Gemma-2-9B": "MiniLM-L6",
    "ragged": "ragged encoder",
}
_RULES = SamplingRule(), SamplingRule(0.7), SamplingRule(0.7, top_p=0.9, repetition_penalty=1.1)
STOPPING = Stopping(1, 1, frozenset([0]), closing_token=0)
_RANK = 16


@dataclass(frozen=True)
class Variant:
    """A model's shape, and how it is loaded."""

    shape: str
    dtype_name: str = "bfloat16"
    ranks: int = 1  # With several, the model is rank 0's shard.

    @property
    def is_float8(self) -> bool:
        return self.dtype_name == "float8"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.is_float8 else getattr(torch, self.dtype_name)

    def __str__(self) -> str:
        return f"{self.shape + (f' / {self.ranks}' if self.ranks > 1 else ''):<17}{self.dtype_name:<10}"


@dataclass(frozen=True)
class Batch:
    """One prompt's responses, and the budget to run them in."""

    budget: Budget
    prompt_tokens: int
    responses: int
    response_tokens: int

    def sequences(self) -> list[Ints]:
        prompt = [0] * self.prompt_tokens
        return [np.array(prompt + [index + 1] * self.response_tokens, np.int32) for index in range(self.responses)]


class _MetaStream(InlineStream):
    """Meta tensors hold no values, so every read-out reaches the host as zeros."""

    def submit(self, work: Callable[[], object], after: Sequence[Launch] = ()) -> Launch:
        def as_zeros() -> object:
            if not isinstance(result := work(), dict):
                return result
            return {readout: torch.zeros_like(values, device=_CPU) for readout, values in result.items()}

        return super().submit(as_zeros)


def run_steps(variant: Variant, batches: Sequence[Batch]) -> None:
    """Scores, continues and embeds each batch. Every second one is padded, as CUDA graphs pad it."""
    shape = variant.shape
    scorer, critic = (
        [_meta_hosted(shape, variant.dtype)] * 2
        if shape in (HOSTED, HYBRID, WIDE_HEADS, EXPERTS)
        else [meta_decoder(variant, is_critic) for is_critic in (False, True)]
    )
    encoder = _meta_encoder(ENCODER_BESIDE[shape], variant.dtype) if has_encoder(variant) else None
    for number, batch in enumerate(batches):
        for _ in run_batch(scorer, critic, batch, is_padded=number % 2 == 1):
            pass
        if encoder:
            sequences = batch.sequences()
            whole_sequences = replace(batch.budget, step_tokens=max(batch.budget.step_tokens, len(sequences[0])))
            means = [Request(tokens, Readout.MEAN, [0]) for tokens in sequences]
            _run(EncoderRunner(encoder, _resources(variant.dtype, number % 2 == 1)), whole_sequences, [means])


def has_encoder(variant: Variant) -> bool:
    """Returns whether an encoder runs beside this decoder. Some have none, since it would compile nothing new."""
    return variant.shape in ENCODER_BESIDE and not variant.is_float8


def run_batch(scorer: TreeDecoder, critic: TreeDecoder, batch: Batch, is_padded: bool) -> Iterator[ModelRunner]:
    """Runs the batch for each read-out and each sampling rule, and yields each runner once it has finished."""
    resources = _resources(scorer.dtype, is_padded)
    prompt = batch.prompt_tokens
    budget = replace(batch.budget, states=batch.budget.decode_rows + 2) if scorer.state_shapes else batch.budget
    sequences = batch.sequences()
    for readout in (Readout.HEAD, Readout.EMBEDDING):
        reads = [Request(tokens, readout, [len(tokens) - 1], prompt) for tokens in sequences]
        yield _run(DecoderRunner(scorer, resources), budget, [reads])
    log_probs = [next_token_request(tokens, prompt, prompt) for tokens in sequences]
    yield _run(DecoderRunner(scorer, resources), budget, [log_probs])
    # k and the temperature vary with the batch, so a kernel that is compiled for each value shows as a fault.
    top = TopLogProbs(batch.responses, 1 / batch.responses)
    yield _run(DecoderRunner(scorer, resources), budget, [[replace(request, readout=top) for request in log_probs]])
    for rule in _RULES:
        generations = [Generation(tokens, adapter=index % 3) for index, tokens in enumerate(sequences)]
        yield _run(DecoderRunner(critic, resources, Decoding(rule, STOPPING)), budget, [generations])


def _resources(dtype: torch.dtype, is_padded: bool) -> Resources:
    streams = Streams(InlineStream(_CPU), dict.fromkeys(Phase, _MetaStream(_CPU)))
    return Resources(_META, dtype, streams, Allowance(), _eager_capture if is_padded else None)


def _run(runner: ModelRunner, budget: Budget, requests: Groups) -> ModelRunner:
    engine = Engine()
    engine.add_model(runner)
    with patch.object(runner, "choose_budget", return_value=budget), Job(engine) as job:
        for _ in range(3 if runner.resources.new_capture else 1):  # A size is captured on its third use.
            engine.reset(free_memory=False)
            all_good(job.run(requests))
    return runner


def _eager_capture() -> Capture:
    return lambda work: work


def meta_decoder(variant: Variant, is_critic: bool, layers: int | None = 2) -> TreeDecoder:
    """Builds two layers, which cover every launch, or with None all of them.

    A critic has an MLP head, and two adapters on every matmul.
    """
    architecture = describe_decoder(config_of(variant.shape, **({"num_hidden_layers": layers} if layers else {})))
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
    loader = replace(_meta_loader(shapes, variant.dtype, adapters), is_float8=variant.is_float8)
    if variant.ranks > 1:
        architecture, loader = shard_decoder(architecture, loader, Shard(0, variant.ranks, lambda _: None))
    return Decoder(variant.shape, architecture, loader, set(Readout), head)


def _meta_hosted(shape: str, dtype: torch.dtype) -> TreeDecoder:
    """Builds a model on transformers' layers, probed on the CPU. A windowed layer gets sinks, as in gpt-oss."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]} if shape == HYBRID else {}
    config = config_of(shape, vocab_size=4096, intermediate_size=64, **layers)
    # The probe needs values, and the same attention with a few narrow experts gives the same findings.
    narrow = config_of(shape, num_experts=8, moe_intermediate_size=16) if shape == EXPERTS else config
    surveyed = _backbone(narrow, dtype)
    replace_recurrent_layers(surveyed, torch_ops)
    found = survey(surveyed, config.max_position_embeddings)
    # On a CPU, torch's grouped matmul reads its offsets back. The meta steps show that nothing else does.
    assert shape == EXPERTS or not found.reads_back
    found = replace(found, reads_back=False)
    with _META:
        backbone = _backbone(config, dtype)
    # Meta tensors have no values to compare, so the experts' activation is taken to be SiLU.
    with patch.object(experts, "identify_activation", return_value=False):
        experts.use_grouped_experts(backbone, triton_ops)
    if found.calls[0].window:
        found.calls[0] = replace(found.calls[0], sinks=torch.empty(config.num_attention_heads, device=_META))
    head = Head(((torch.empty(1, config.hidden_size), None),))
    state_shapes = replace_recurrent_layers(backbone, triton_ops)
    logits = LogitRule(backbone.get_input_embeddings().weight, 1, 1, None)
    return HostedDecoder(shape, backbone, found, triton_ops, set(Readout), head, logits, state_shapes)


def _backbone(config: Any, dtype: torch.dtype) -> Any:
    backbone = AutoModel.from_config(config, dtype=dtype).eval().requires_grad_(False)
    hook.install(backbone)
    return backbone


def _meta_encoder(shape: str, dtype: torch.dtype) -> Encoder:
    architecture = describe_encoder(config_of(shape, num_hidden_layers=2))
    return Encoder(shape, architecture, _meta_loader(architecture.shapes(), dtype))


def _meta_loader(shapes: Shapes, dtype: torch.dtype, adapters: Sequence[Adapter] = ()) -> WeightLoader:
    return WeightLoader(lambda name: torch.empty(shapes[name], device=_META), triton_ops, _META, dtype, adapters)
