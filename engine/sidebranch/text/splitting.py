"""Finds the first of a response's tokens in its whole chat, for a reward that scores only those."""

import secrets
from bisect import bisect_right
from functools import cached_property

from sidebranch.errors import InputError
from sidebranch.planning.request import Ints, common_prefix
from sidebranch.text.chats import Chat
from sidebranch.text.template import Template
from sidebranch.text.tokenizing import SEAM, Pieces

_MARK = str(secrets.randbits(64))  # No text can hold this, and digits survive whatever filter a template applies.


class Splitter:
    """Serves one escaped prompt. `text` and `ids` are the prompt's own, as it is rendered for generation."""

    def __init__(self, template: Template, prompt: Chat, text: str, ids: Ints) -> None:
        self._template, self._prompt, self._text, self._ids = template, prompt, text, ids

    def find_start(self, response: Chat, text: str, ids: Ints, known: Pieces) -> int:
        """`text` and `ids` are the whole chat's. A token that holds any of the response's text is the response's."""
        opening, opening_ids = self._text, self._ids
        if (start := common_prefix(opening_ids, ids)) == len(opening_ids):
            return start
        if not text.startswith(opening) and not text.startswith(opening.removesuffix(self._cue)):
            # The template writes the prompt differently now that this response follows it.
            opening = self._around_end([*self._marked, *response], is_prompt=False, text=text)[0] + self._cue
            [opening_ids] = self._template.encode([opening], is_prompt=True, known=known)
            start = common_prefix(opening_ids, ids)
        # A finished turn may lack the end of the cue, such as an opening <think>.
        return self._after_seam(opening_ids, ids, start) if text.startswith(opening) else start

    @cached_property
    def _cue(self) -> str:
        """What the template writes after the prompt's last text."""
        return self._around_end(self._marked, is_prompt=True, text=self._text)[1]

    @cached_property
    def _marked(self) -> Chat:
        """The prompt with a mark after its last text. White space stays outside, since a template may trim it."""
        *earlier, last = self._prompt
        text = last["content"].rstrip()
        return [*earlier, {**last, "content": text + _MARK + last["content"][len(text) :]}]

    def _around_end(self, chat: Chat, is_prompt: bool, text: str) -> tuple[str, str]:
        """Cuts a rendering where the prompt's last text ends, which the marked chat shows."""
        _, found, after = self._template.render_escaped([chat], is_prompt)[0].rpartition(_MARK)
        if not (found and text.endswith(after)):
            raise InputError(
                "the chat template renders the prompt differently once a response follows, and where the response "
                "starts cannot be found; end the prompt in a user's turn, or give another chat_template"
            )
        return text.removesuffix(after), after

    def _after_seam(self, opening: Ints, ids: Ints, shared: int) -> int:
        """Tokens form anew where two texts meet. Those that still hold only the prompt's text are the prompt's."""
        first = max(shared - 1, 0)

        def length(tokens: Ints) -> int:
            return len(self._template.pieces.decode(tokens[first:], keep_special=True))

        ends = range(shared + 1, min(len(opening) + SEAM, len(ids)) + 1)
        return shared + bisect_right(ends, length(opening), key=lambda end: length(ids[:end]))
