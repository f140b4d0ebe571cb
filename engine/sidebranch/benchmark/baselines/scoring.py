"""Loads checkpoints with plain transformers, and computes scalar and DPO rewards with them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.inputs import InputFormat
from sidebranch.config.options import Options
from sidebranch.planning.request import common_prefix
from sidebranch.rows import all_good
from sidebranch.runtime.transformers_runner import classifier_options
from sidebranch.text.chats import Chat, Exchange, Turns, pair_up
from sidebranch.text.encoding import as_scored
from sidebranch.text.rendering import Renderer
from sidebranch.text.tool_text import with_tools
from sidebranch.text.variables import check_variables

CPU = torch.device("cpu")
_BYTES_PER_WEIGHT = 5  # four for float32, and one to spare for activations
Scores = NDArray[np.float64]  # [responses]
Strategies = dict[str, Callable[[], Scores]]  # the ways to batch one job, by name


def load_model(
    auto_class: Any, checkpoint: Checkpoint, device: torch.device = CPU, dtype: torch.dtype = torch.float32, **more: Any
) -> Any:
    """Loads the model as one of transformers' built-in classes, never with code from the checkpoint."""
    options = checkpoint.transformers_options | {"trust_remote_code": False, "dtype": dtype, **more}
    return auto_class.from_pretrained(**options).to(device).eval()


def float32_device(checkpoints: Iterable[Checkpoint], device: torch.device) -> torch.device:
    """Returns `device`, or the CPU if that is a GPU with no room for the checkpoints in float32."""
    if device.type != "cuda":
        return device
    torch.cuda.empty_cache()
    weights = sum(math.prod(shape) for checkpoint in checkpoints for shape in checkpoint.shapes.values())
    return device if torch.cuda.mem_get_info(device)[0] >= _BYTES_PER_WEIGHT * weights else CPU


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    response_start: int = 0  # needed for DPO only

    @property
    def response_length(self) -> int:
        return len(self.ids) - self.response_start


@dataclass(frozen=True)
class BaselineTokenizer:
    """Renders and tokenises each chat whole, as a user of transformers does."""

    tokenizer: Any
    templated: bool = False
    options: Options = field(default_factory=Options)  # the chat template, its variables, and `reasoning`
    input_format: InputFormat = field(default_factory=InputFormat)

    def encode(self, prompts: Sequence[Turns], responses: Sequence[Turns], find_start: bool = False) -> list[Tokens]:
        exchanges: Sequence[Exchange] = pair_up(prompts, responses)[0]
        if self.options.reasoning == "drop":
            exchanges = all_good(as_scored(exchanges, drops_reasoning=True))
        chats = self._encode([[*exchange.prompt, *exchange.response] for exchange in exchanges], are_prompts=False)
        if not find_start:
            return [Tokens(ids) for ids in chats]
        openings = self._encode([exchange.prompt for exchange in exchanges], are_prompts=True)
        return [
            Tokens(ids, max(common_prefix(np.array(ids), np.array(opening)), 1))
            for ids, opening in zip(chats, openings, strict=True)
        ]

    def _render(self, chats: Sequence[Chat], are_prompts: bool) -> list[str]:
        """Renders the chats. If the template ignores tools, they go in the first user turn, as the reward puts them."""
        render = partial(Renderer(self.tokenizer, self.options.chat_template).apply, is_prompt=are_prompts)
        variables = check_variables(self.options.chat_template_kwargs)
        tools = self.options.tools
        if tools and render(chats[:1], {**variables, "tools": tools}) != render(chats[:1], variables):
            return render(chats, {**variables, "tools": tools})
        return render([with_tools(chat, tools) for chat in chats], variables)

    def _encode(self, chats: Sequence[Chat], are_prompts: bool) -> list[Any]:
        template = self.options.chat_template
        eos = self.tokenizer.eos_token
        if is_joined := self.templated or not (template or self.tokenizer.chat_template):
            texts = ["".join(turn["content"] for turn in chat) for chat in chats]
        else:  # Render as `apply_chat_template` does, but with a fixed date.
            texts = self._render(chats, are_prompts)
        if self.input_format.ends_in_eos and not are_prompts:
            texts = [text.rstrip("\n") for text in texts]
            texts = [text if text.endswith(eos) else f"{text} {eos}" for text in texts]
        if self.input_format.ends_plain_text and not are_prompts:
            texts = [text.removesuffix(eos) + eos for text in texts]
        return list(self.tokenizer(texts, add_special_tokens=is_joined or self.input_format.adds_bos)["input_ids"])


@dataclass(frozen=True)
class TransformersScorer:
    """Scores token sequences with transformers' models."""

    models: Sequence[Any]  # a classifier; or a DPO policy, and its reference if it has one

    @classmethod
    def load(
        cls,
        checkpoints: Sequence[Checkpoint],
        device: torch.device = CPU,
        dtype: torch.dtype = torch.float32,
        implicit: bool = False,
    ) -> "TransformersScorer":
        if implicit:
            return cls([load_model(AutoModelForCausalLM, checkpoint, device, dtype) for checkpoint in checkpoints])
        [checkpoint] = checkpoints
        return cls(
            [
                load_model(
                    AutoModelForSequenceClassification, checkpoint, device, dtype, **classifier_options(checkpoint)
                )
            ]
        )

    @property
    def batch_size(self) -> int:
        return 32 if self.models[0].device.type == "cuda" else 8

    def strategies(self, encode: Callable[[], Sequence[Tokens]]) -> Strategies:
        """Returns the batching strategies. Each run tokenises again, since our own times include tokenising."""
        return {
            "one at a time": lambda: self.score(encode()),
            "padded batches": lambda: self.score(encode(), self.batch_size),
            "sorted batches": lambda: self.score(encode(), self.batch_size, sort=True),
        }

    @torch.inference_mode()
    def score(self, sequences: Sequence[Tokens], batch_size: int = 1, sort: bool = False) -> Scores:
        order = sorted(range(len(sequences)), key=lambda index: len(sequences[index].ids) if sort else 0)
        batches = [order[first : first + batch_size] for first in range(0, len(order), batch_size)]
        values = torch.cat([self._score_batch([sequences[index] for index in batch]) for batch in batches])
        scores = np.empty(len(sequences))
        scores[order] = values.double().cpu().numpy()
        return scores

    def _score_batch(self, batch: Sequence[Tokens]) -> Tensor:
        if hasattr(self.models[0], "score"):
            return _classify(self.models[0], batch)
        policy, *reference = (_sum_log_probs(model, batch) for model in self.models)
        if reference:
            return policy - reference[0]
        return policy / policy.new_tensor([tokens.response_length for tokens in batch])


def _pad(batch: Sequence[Tokens], pad_id: int, device: torch.device) -> Tensor:
    """Pads to [batch, longest] on the right, where causal attention needs no mask and transformers is fastest."""
    width = max(len(tokens.ids) for tokens in batch)
    return torch.tensor([tokens.ids + [pad_id] * (width - len(tokens.ids)) for tokens in batch], device=device)


def _classify(model: Any, batch: Sequence[Tokens]) -> Tensor:
    configured_pad_id = model.config.pad_token_id
    if configured_pad_id is None and len(batch) > 1:  # Pad with any id that is not the last token of a sequence.
        model.config.pad_token_id = min(set(range(len(batch) + 1)) - {tokens.ids[-1] for tokens in batch})
    try:
        logits: Tensor = model(_pad(batch, model.config.pad_token_id, model.device), use_cache=False).logits
    finally:
        model.config.pad_token_id = configured_pad_id
    return logits[:, 0]


def _sum_log_probs(model: Any, batch: Sequence[Tokens]) -> Tensor:
    rows = response_rows(model, batch)
    return torch.stack([log_probs.gather(1, targets).sum(dtype=torch.float64) for log_probs, targets in rows])


def response_rows(model: Any, batch: Sequence[Tokens]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each response's log-probabilities, [tokens, vocabulary], and its own ids, [tokens, 1]."""
    ids = _pad(batch, 0, model.device)
    skipped = min(tokens.response_start for tokens in batch) - 1
    logits = model(ids, use_cache=False, logits_to_keep=ids.shape[1] - skipped).logits
    for row, tokens in enumerate(batch):
        start = tokens.response_start
        stop = len(tokens.ids)
        yield logits[row, start - 1 - skipped : stop - 1 - skipped].float().log_softmax(-1), ids[row, start:stop, None]
