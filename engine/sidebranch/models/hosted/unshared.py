"""Any causal model, run by transformers alone on one sequence at a time. Also the reference for our other paths."""

import inspect
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from sidebranch.checkpoints.heads import Head
from sidebranch.models.hosted.hook import setting
from sidebranch.models.hosted.layers import ROW_ADAPTERS
from sidebranch.models.hosted.survey import probe_tokens, row_errors
from sidebranch.models.model import Model
from sidebranch_kernels import KernelSet, RowAdapters

_CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")


@dataclass(frozen=True)
class Pass:
    """The outputs of a forward pass at the last positions of a sequence."""

    hidden: Tensor | None  # [positions, hidden]
    logits: Tensor | None  # [positions, vocabulary]
    cache: Any = None


def find_backbones(model: Any) -> list[Any]:
    """Returns the model without its LM head, followed by the text decoder inside it if that is a separate module."""
    found = (model.base_model, model.get_decoder())
    return [
        each for each in dict.fromkeys(found) if isinstance(each, transformers.PreTrainedModel) and each is not model
    ]


class UnsharedDecoder(Model):
    def __init__(self, name: str, model: Any, ops: KernelSet, head: Head | None, predicts: bool) -> None:
        super().__init__(name, model.get_input_embeddings().weight, ops, head)
        self._model = model
        self._predicts = predicts
        self._backbones = find_backbones(model)
        self._keywords = inspect.signature(model.forward).parameters
        self.cache_keyword: str | None = None
        self.lm_head_size: int = getattr(model.get_output_embeddings(), "out_features", self.vocabulary)

    @torch.no_grad()
    def run(self, tokens: Tensor, last: int, adapters: Tensor | None = None, **cache: Any) -> Pass:
        """Runs one sequence, [length], and returns the outputs at its last `last` positions."""
        states = list[Tensor]()
        with ExitStack() as hooks, setting(ROW_ADAPTERS, None if adapters is None else RowAdapters(adapters)):
            if not self._predicts:
                return Pass(self._backbones[0](input_ids=tokens.long()[None])[0][0, -last:], None)
            for backbone in self._backbones if self.head else ():
                hooks.enter_context(backbone.register_forward_hook(lambda _, __, output: states.append(output[0])))
            keep = {"logits_to_keep": last} if "logits_to_keep" in self._keywords else {}
            output = self._model(input_ids=tokens.long()[None], **keep, **cache)
        kept = next((value for value in output.values() if isinstance(value, transformers.Cache)), None)
        return Pass(states[-1][0, -last:] if states else None, output.logits[0, -last:], kept)

    def extend(self, tokens: Tensor, adapters: Tensor | None, cache: Any) -> Pass:
        """Runs `tokens` after those in `cache`, which may be None. Returns no cache unless `cache_keyword` is set."""
        if self.cache_keyword is None:
            result = self.run(tokens, 1, adapters)
            return Pass(result.hidden, result.logits)
        return self.run(tokens, 1, adapters, use_cache=True, **{self.cache_keyword: cache})

    def enable_cache(self) -> None:
        """Turns on transformers' KV cache for decoding, if its logits match those of an uncached forward pass."""
        tokens = probe_tokens(12, self.vocabulary, self.device)
        self.cache_keyword = next((name for name in _CACHE_KEYWORDS if name in self._keywords), None)
        with suppress(Exception):  # A model's own code may raise anything.
            result = self.extend(tokens[:9], None, None)
            for token in tokens[9:].split(1):
                result = self.extend(token, None, result.cache)
            found = result.logits
            expected = self.run(tokens, 1).logits
            assert found is not None
            assert expected is not None
            if result.cache is not None and row_errors(found, expected) < (
                1e-4 if self.dtype == torch.float32 else 0.1
            ):
                return
        self.cache_keyword = None

    def read_head(self, result: Pass) -> Tensor:
        """Returns the reward head's values, [positions, outputs], in float32."""
        assert self.head is not None
        if self.head.tokens:
            assert result.logits is not None
            chosen = result.logits[:, list(self.head.tokens)].float()
            return chosen[:, :1] - chosen[:, 1:].sum(1, keepdim=True)
        assert result.hidden is not None
        return self.head.apply(result.hidden.float())
