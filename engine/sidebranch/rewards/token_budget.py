"""Keeps room within `max_length` for the instructions and the generated text that follow a response."""

from collections.abc import Sequence
from dataclasses import replace

from sidebranch.config.recipe import Recipe
from sidebranch.errors import RowError
from sidebranch.planning.request import Ints
from sidebranch.rows import Rows, each, good
from sidebranch.runtime.loading import DecoderCheckpoint
from sidebranch.text.encoding import ChatEncoder
from sidebranch.text.template import SAMPLE, Template

_LEAST_ROOM = 8  # A prompt and its response need at least this many tokens.
_BATCH = 1024  # This many texts are tokenised together.


def turn_length(template: Template, text: str, is_prompt: bool = False) -> int:
    """Counts the tokens that a further user turn adds to a chat."""
    return template.count(template.with_user_turn(SAMPLE, text), is_prompt) - template.count(SAMPLE)


def reserving(encoder: ChatEncoder, tokens: int, recipe: Recipe, model: DecoderCheckpoint) -> ChatEncoder:
    """Returns an encoder that leaves `tokens` free after each response."""
    if tokens + _LEAST_ROOM > encoder.max_length:
        raise recipe.error(
            f"instructions and generated text may take {tokens} tokens, but {model.checkpoint.name} is limited to "
            f"{encoder.max_length} with the prompt and response; lower max_new_tokens"
        )
    return replace(encoder, reserved=tokens)


def encode_open(encoder: ChatEncoder, groups: Rows[Sequence[str]], new_tokens: int) -> list[list[Ints] | RowError]:
    """Tokenises each response's rendered texts, which are left open and must leave room for `new_tokens`."""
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
