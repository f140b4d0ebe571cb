"""Loads a decoder that runs on transformers' layers, and probes whether those layers can share prefixes."""

import gc
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.heads import Head
from sidebranch.checkpoints.pretrained import load_language_model
from sidebranch.checkpoints.tensors import SCORE
from sidebranch.errors import UnsupportedError, one_line
from sidebranch.models.hosted import hook
from sidebranch.models.hosted.architecture import HostedArchitecture
from sidebranch.models.hosted.decoder import HostedDecoder
from sidebranch.models.hosted.experts import use_grouped_experts
from sidebranch.models.hosted.layers import attach_adapters, use_our_kernels
from sidebranch.models.hosted.logits import find_logit_rule
from sidebranch.models.hosted.recurrent import replace_recurrent_layers
from sidebranch.models.hosted.residual import widen_residual
from sidebranch.models.hosted.survey import ROWS, probe_tokens, row_errors, survey
from sidebranch.models.hosted.unshared import UnsharedDecoder, find_backbones
from sidebranch.models.layers.module import WeightLoader
from sidebranch.planning.budget import Budget
from sidebranch.planning.recurrent import INITIAL, RunStates
from sidebranch.planning.request import Readout
from sidebranch.planning.step import Phase, StepBuilder
from sidebranch.runtime.decoder_runner import prepare_trunk, run_trunk
from sidebranch.runtime.memory import Pools
from sidebranch.runtime.staging import upload

# The probe is a test step with two sequences, which share their first `_FORK` tokens.
_FIRST_LENGTH = 24
_FORK = 9


@dataclass(frozen=True)
class HostedLoader:
    """Loads one checkpoint with transformers, to run either with prefix sharing or one sequence at a time."""

    checkpoint: Checkpoint
    architecture: HostedArchitecture
    weights: WeightLoader
    readouts: Collection[Readout]
    head: Head | None
    longest: int  # The longest sequence that the model will be given, in tokens.

    def try_tree(self) -> HostedDecoder | str:
        """Returns the decoder with our attention in its layers, or the reason why it cannot share prefixes."""
        if reason := self.architecture.obstacle(self.longest):
            return reason
        model = self.load_model()
        try:
            return self._host(model)
        except UnsupportedError as error:
            reason = str(error)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # A model's own code may raise anything on a packed batch.
            if hook.MaskRule.__name__ in str(error):
                reason = "it computes with a dense attention mask"
            else:
                reason = f"its layers fail on a packed step ({type(error).__name__}: {one_line(error)[:100]})"
        del model  # The failed attempt has patched the model, so the fallback must load a fresh one.
        gc.collect()
        return reason

    def load_unshared(self) -> UnsharedDecoder:
        decoder = UnsharedDecoder(
            self.checkpoint.name, self.load_model(), self.weights.ops, self.head, self._needs_logits
        )
        if Readout.NEXT_TOKEN in self.readouts and not self.architecture.rope_obstacle(self.longest):
            decoder.enable_cache()
        return decoder

    @property
    def _needs_logits(self) -> bool:
        return any(readout.needs_lm_head for readout in self.readouts) or bool(self.head and self.head.tokens)

    def load_model(self) -> Any:
        """Returns transformers' own model, with a hook on each layer that an adapter changes."""
        checkpoint, device = self.checkpoint, self.weights.device
        head_tensors = set(self.head.tensors if self.head else ())
        if Readout.NEXT_TOKEN in self.readouts:
            head_tensors.add(SCORE)  # A generating model's checkpoint may also hold an unused reward head.
        model = load_language_model(checkpoint, self._needs_logits, head_tensors, device, self.weights.dtype)
        # One forward pass shows that transformers can run the model, and makes compressed-tensors unpack its weights.
        with checkpoint.reading("a first sequence with transformers"), torch.no_grad():
            runs_whole = self._needs_logits or getattr(model.config, "quantization_config", None)
            module = model if runs_whole else find_backbones(model)[0]
            module(input_ids=probe_tokens(min(8, self.longest), self.architecture.vocabulary, device)[None])
        with checkpoint.reading("its adapters"):
            attach_adapters(model, self.weights)
        return model

    @torch.no_grad()
    def _host(self, model: Any) -> HostedDecoder:
        """Patches the model to use our attention and share prefixes, and checks it against its unpatched outputs."""
        if not (backbones := find_backbones(model)):
            raise UnsupportedError("its layers cannot be run apart from its LM head")
        vocabulary = len(model.get_input_embeddings().weight)
        tokens = probe_tokens(ROWS, vocabulary, self.weights.device)
        sequences = [tokens[:_FIRST_LENGTH], torch.cat([tokens[:_FORK], tokens[_FIRST_LENGTH:]])]
        sequences = [ids[: self.longest] for ids in sequences]
        first, second = (backbones[0](input_ids=ids[None])[0][0] for ids in sequences)  # each [length, hidden]
        logits = find_logit_rule(model, sequences[0], first) if self._needs_logits else None
        if logits and len(logits.table) != vocabulary:
            raise UnsupportedError("its LM head and its embeddings differ in their vocabularies")
        head = self.head
        if logits and head and head.tokens:
            head = logits.as_head(head, first.shape[1])

        backbone, ops = backbones[-1], self.weights.ops
        hook.install(backbone)
        use_grouped_experts(backbone, ops)
        state_shapes = replace_recurrent_layers(backbone, ops)
        found = survey(backbone, self.longest)
        decoder = HostedDecoder(self.checkpoint.name, backbone, found, ops, self.readouts, head, logits, state_shapes)
        run = _probe_step(decoder, sequences)
        use_our_kernels(backbone, ops, run)
        errors = row_errors(run(), torch.cat([first, second[_FORK:]]))
        # In 16 bits, rounding alone may route a token to another expert, so the median is compared and not the maximum.
        error, limit = (errors.max(), 1e-4) if self.weights.dtype == torch.float32 else (errors.median(), 0.05)
        if error > limit:
            raise UnsupportedError(f"on a small tree, its hidden states are off by {error:.1e} of their size")
        # Widen only now, since the check above compares with a 16-bit residual.
        if self.weights.dtype != torch.float32:
            widen_residual(backbone, run)
        return decoder


def _probe_step(decoder: HostedDecoder, sequences: list[Tensor]) -> Callable[[], Tensor]:
    """Returns a function that runs both sequences in one step and gives the last hidden states, [rows, hidden]."""
    budget, step = Budget(ROWS, ROWS, states=1 if decoder.state_shapes else 0), StepBuilder(Phase.SCORE)
    first, second = (ids.int().cpu().numpy() for ids in sequences)
    shared = np.array(budget.cache_slots[: min(_FORK, len(first))], np.int32)
    step.add(first, 0, len(first), shared, states=RunStates(INITIAL, {len(shared): 1}) if budget.states else None)
    if len(shared) < len(second):
        step.add(second, len(shared), len(second), shared, states=RunStates(1, {}) if budget.states else None)
    plan, _ = step.build()
    inputs = upload(prepare_trunk(plan, decoder.tile_rows), decoder.device)
    (pools := Pools(decoder)).grow(budget, budget.cache_tokens, budget.states)
    return lambda: run_trunk(decoder, pools.kv, pools.states, True, inputs)[0]
