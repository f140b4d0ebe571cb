"""Loads a decoder that has no family file: onto the tree if the probe allows that, and otherwise unshared."""

import gc
import warnings
from collections.abc import Callable, Collection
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
from sidebranch.models.hosted.layers import attach_adapters, use_our_kernels
from sidebranch.models.hosted.logits import find_logit_rule
from sidebranch.models.hosted.recurrent import replace_recurrent_layers
from sidebranch.models.hosted.survey import ROWS, probe_tokens, row_errors, survey
from sidebranch.models.hosted.unshared import UnsharedDecoder, find_backbones
from sidebranch.models.layers.module import WeightLoader
from sidebranch.planning.budget import Budget
from sidebranch.planning.recurrent import INITIAL, RunStates
from sidebranch.planning.request import Readout
from sidebranch.planning.step import Phase, StepBuilder
from sidebranch.runtime.decoder_runner import prepare_trunk, run_trunk
from sidebranch.runtime.pools import Pools
from sidebranch.runtime.staging import upload

_FIRST, _FORK = 24, 9  # The probe is a sequence of this length, and a second that leaves it here.


def warn_of_slower_path(name: str, cause: str, library: str = "transformers") -> str:
    """Warns that the model runs unshared, and returns the text for `ModelRunner.path`."""
    slower = "which is the slower path: it shares no prefixes, and uses none of our kernels"
    warnings.warn(f"{name}: runs on {library} itself, {slower}. That is because {cause}", stacklevel=1)
    return f"unshared, on {library}, since {cause}"


def load_hosted(
    checkpoint: Checkpoint,
    architecture: HostedArchitecture,
    loader: WeightLoader,
    readouts: Collection[Readout],
    head: Head | None,
    longest: int,
    needs_tree: bool = False,
) -> HostedDecoder | UnsharedDecoder:
    """With `needs_tree`, it raises `UnsupportedError` where it would take the slower path."""
    predicts = any(readout.needs_lm_head for readout in readouts) or bool(head and head.tokens)
    # A generator may have a reward head that nothing reads.
    known = {*(head.tensors if head else ()), *[SCORE] * (Readout.NEXT_TOKEN in readouts)}

    def load() -> Any:
        model = load_language_model(checkpoint, predicts, known, loader.device, loader.dtype)
        # This shows that transformers can run it at all, and compressed-tensors unpacks its weights at a first run.
        with checkpoint.reading("a first sequence with transformers"), torch.no_grad():
            is_whole = predicts or getattr(model.config, "quantization_config", None)
            (model if is_whole else find_backbones(model)[0])(
                input_ids=probe_tokens(min(8, longest), architecture.vocabulary, loader.device)[None]
            )
        with checkpoint.reading("its adapters"):
            attach_adapters(model, loader)
        return model

    if (cause := architecture.obstacle(longest)) is None:
        model = load()
        try:
            decoder = _host(checkpoint.name, model, loader, readouts, head, predicts, longest)
            why = "and our recurrent ones" if decoder.state_shapes else f"since {architecture.cause}"
            decoder.path = f"hosted, on the tree with transformers' layers, {why}"
            return decoder
        except UnsupportedError as error:
            cause = str(error)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # A model is a program, and may raise anything on a packed step.
            cause = f"its layers fail on a packed step ({type(error).__name__}: {one_line(error)[:100]})"
            cause = "it computes with a dense attention mask" if hook.MaskRule.__name__ in str(error) else cause
        del model  # The probe has changed it.
        gc.collect()
    if needs_tree:
        raise UnsupportedError(cause)
    unshared = UnsharedDecoder(checkpoint.name, load(), loader.ops, head, predicts)
    if Readout.NEXT_TOKEN in readouts and not architecture.rope_obstacle(longest):
        unshared.enable_cache()
    unshared.path = warn_of_slower_path(checkpoint.name, cause)
    return unshared


@torch.no_grad()
def _host(
    name: str,
    model: Any,
    loader: WeightLoader,
    readouts: Collection[Readout],
    head: Head | None,
    predicts: bool,
    longest: int,
) -> HostedDecoder:
    if not (backbones := find_backbones(model)):
        raise UnsupportedError("its layers cannot be run apart from its LM head")
    table = model.get_input_embeddings().weight
    tokens = probe_tokens(ROWS, len(table), loader.device)
    sequences = [tokens[:_FIRST][:longest], torch.cat([tokens[:_FORK], tokens[_FIRST:]])[:longest]]
    first, second = (backbones[0](input_ids=ids[None])[0][0] for ids in sequences)
    logits = find_logit_rule(model, sequences[0], first) if predicts else None
    if logits and len(logits.table) != len(table):
        raise UnsupportedError("its LM head and its embeddings differ in their vocabularies")
    head = logits.as_head(head, first.shape[1]) if logits and head and head.tokens else head

    hook.install(backbones[-1])
    state_shapes, found = replace_recurrent_layers(backbones[-1], loader.ops), survey(backbones[-1], longest)
    decoder = HostedDecoder(name, backbones[-1], found, loader.ops, readouts, head, logits, state_shapes)
    run = _probe_step(decoder, sequences)
    use_our_kernels(backbones[-1], loader.ops, run)
    errors = row_errors(run(), torch.cat([first, second[_FORK:]]))
    # In 16 bits, rounding alone may send a token to another expert, so the worst row says little.
    error, limit = (errors.max(), 1e-4) if loader.dtype == torch.float32 else (errors.median(), 0.05)
    if error > limit:
        raise UnsupportedError(f"on a small tree, its hidden states are off by {error:.1e} of their size")
    return decoder


def _probe_step(decoder: HostedDecoder, sequences: list[Tensor]) -> Callable[[], Tensor]:
    """Returns what runs the two sequences as one tree, and gives each row's last hidden state."""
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
