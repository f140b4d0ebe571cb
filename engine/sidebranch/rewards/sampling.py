"""Helpers for the rewards that generate text: sampling parameters, seeds, and room for new tokens in `max_length`."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from sidebranch.config.recipe import Recipe
from sidebranch.config.values import Number, Table
from sidebranch.errors import RowError
from sidebranch.planning.request import Ints, Stopping
from sidebranch.rewards.setup import Setup
from sidebranch.rows import Rows, each, good
from sidebranch.runtime.decoding import Decoding, SamplingRule
from sidebranch.runtime.paths import DecoderCheckpoint
from sidebranch.text.encoding import ChatEncoder
from sidebranch.text.rendering import SAMPLE
from sidebranch.text.template import Template

_COLDEST = 1e-6
_SAMPLING_TEMPERATURE = 0.5
_MOST_SAMPLES = 1024

_LEAST_ROOM = 8  # The fewest tokens that must remain for the prompt and response.
_BATCH = 1024  # The number of texts that are tokenised together.


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int
    min_new_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0

    def seed_of(self, tokens: Ints, sample: int = 0) -> int:
        """Derives a sampling seed from a sequence's tokens, so that its generated text does not depend on the batch."""
        digest = hashlib.blake2b(f"{self.seed} {sample} ".encode() + tokens.astype("<i4").tobytes(), digest_size=8)
        return int.from_bytes(digest.digest())

    def decoding(self, model: DecoderCheckpoint, end_of_turn: int | None, is_read: bool = False) -> Decoding:
        """Returns the sampling and stopping rules. Generation stops at the end-of-turn token, or at any EOS token.

        `is_read` means that a reward head will score the generated text, so the end-of-turn token is appended to it.
        """
        size = model.architecture.vocabulary
        if is_read and (end_of_turn is None or end_of_turn >= size):
            raise model.checkpoint.error("has no end-of-turn token or EOS for the head to read")
        stops = {end_of_turn, model.checkpoint.tokenizer.eos_token_id, *model.checkpoint.eos_tokens}
        stop_tokens = frozenset(token for token in stops if token is not None and 0 <= token < size)
        stopping = Stopping(self.max_new_tokens, self.min_new_tokens, stop_tokens, end_of_turn if is_read else None)
        return Decoding(SamplingRule(self.temperature, self.top_p, self.repetition_penalty), stopping)


class SamplingKeys(Table):
    """The sampling settings that a recipe may have, for any reward that generates text."""

    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    temperature: Number | None = None
    top_p: Number | None = None
    repetition_penalty: Number | None = None
    seed: int | None = None


def merge_sampling(recipe: Recipe, stored: Recipe) -> dict[str, Any]:
    """Merges a recipe's settings over `stored`, the recipe that training saved in the model's folder.

    If the recipe sets `samples` or `top_p` but no temperature, a stored temperature of 0 is dropped.
    """
    settings = stored.settings | recipe.settings
    asks_to_sample = recipe.settings.keys() & {"samples", "top_p"} and "temperature" not in recipe.settings
    if asks_to_sample and not settings.get("temperature"):
        settings.pop("temperature", None)
    return settings


def read_sampling_params(recipe: Recipe, setup: Setup, **defaults: Any) -> SamplingParams:
    given = {key.name: recipe.settings[key.name] for key in fields(SamplingParams) if key.name in recipe.settings}
    params = SamplingParams(**defaults | given)
    for name, is_allowed, wanted in (
        ("max_new_tokens", params.max_new_tokens >= 1, "at least 1"),
        ("min_new_tokens", 0 <= params.min_new_tokens <= params.max_new_tokens, "from 0 to max_new_tokens"),
        (
            "temperature",
            params.temperature == 0 or _COLDEST <= params.temperature <= 1 / _COLDEST,
            "0, or from 1e-6 to 1e6",
        ),
        ("top_p", 0 < params.top_p <= 1, "above 0 and at most 1"),
        ("repetition_penalty", _COLDEST <= params.repetition_penalty <= 1 / _COLDEST, "from 1e-6 to 1e6"),
    ):
        if not is_allowed:
            raise recipe.error(f"{name} must be {wanted}, not {getattr(params, name)}")
    if params.top_p < 1 and not params.temperature and "temperature" not in given:
        raise recipe.error("top_p has no effect on greedy text; set a temperature too")
    if setup.options.templated:
        raise recipe.error("this reward adds a turn to the chat, so it cannot score text that is already templated")
    return params


def read_samples(recipe: Recipe, setup: Setup, **defaults: Any) -> tuple[int, SamplingParams]:
    """Returns how many texts to generate per input, and their sampling parameters. One text is greedy by default."""
    if not 1 <= (samples := recipe.settings.get("samples", 1)) <= _MOST_SAMPLES:
        raise recipe.error(f"samples must be from 1 to {_MOST_SAMPLES}, not {samples}")
    params = read_sampling_params(recipe, setup, temperature=_SAMPLING_TEMPERATURE if samples > 1 else 0.0, **defaults)
    if samples > 1 and not params.temperature:
        raise recipe.error("at temperature 0 all samples would be the same; raise it, or set samples = 1")
    return samples, params


def turn_length(template: Template, text: str, is_prompt: bool = False) -> int:
    """Counts the tokens that appending a user message with this text adds to a rendered chat."""
    return template.count(template.with_user_turn(SAMPLE, text), is_prompt) - template.count(SAMPLE)


def with_reserved_tokens(encoder: ChatEncoder, tokens: int, recipe: Recipe, model: DecoderCheckpoint) -> ChatEncoder:
    """Returns a copy of the encoder that keeps `tokens` of `max_length` free for text added after the response."""
    if tokens + _LEAST_ROOM > encoder.max_length:
        raise recipe.error(
            f"instructions and generated text may take {tokens} tokens, but {model.checkpoint.name} is limited to "
            f"{encoder.max_length} with the prompt and response; lower max_new_tokens"
        )
    return replace(encoder, reserved=tokens)


def encode_for_generation(
    encoder: ChatEncoder, groups: Rows[Sequence[str]], new_tokens: int
) -> list[list[Ints] | RowError]:
    """Tokenises rendered prompts for generation. `groups` has a list of prompts for each response that is being scored.

    A response fails if one of its prompts leaves no room for `new_tokens` within `max_length`.
    """
    texts = [text for group in good(groups) for text in group]
    batches = (texts[first : first + _BATCH] for first in range(0, len(texts), _BATCH))
    sequences = (ids for batch in batches for ids in encoder.template.encode(batch, is_prompt=True))

    def take(group: Sequence[str]) -> list[Ints]:
        encoded = [next(sequences) for _ in group]
        if (length := max(map(len, encoded))) + new_tokens > encoder.max_length:
            raise RowError(
                f"with its prompt and all that the generator is given, it has {length} tokens, and {new_tokens} more "
                f"may be generated, but max_length is {encoder.max_length}; shorten it, or lower max_new_tokens"
            )
        return encoded

    return each(take, groups)
