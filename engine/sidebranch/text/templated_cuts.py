"""Shortens text that is already templated, by the rules for chats. Its opening, reply marker and ending stay."""

import re
from collections import ChainMap
from contextlib import suppress
from functools import cached_property

from sidebranch.errors import InputError
from sidebranch.text.chats import Chat, Exchange, joined_text
from sidebranch.text.rendering import MARK
from sidebranch.text.rollout_cuts import fit_rollout, is_one_text
from sidebranch.text.template import Template
from sidebranch.text.tokenizing import Pieces
from sidebranch.text.truncation import prompt_room, shorten_text

_LONGEST_ENDING = 64  # A text's last special token is looked for in this many characters.


class TemplatedCutter:
    """Serves one call, whose texts must have at most `limit` tokens."""

    def __init__(self, template: Template, limit: int, known: Pieces) -> None:
        self._template, self._limit, self._known = template, limit, known
        self._prompts: dict[str, str] = {}

    def cut(self, exchange: Exchange) -> Exchange:
        """Returns the same exchange if nothing must go."""
        prompt, response = (
            self._template.render(chat, is_prompt=True) for chat in (exchange.prompt, exchange.response)
        )
        if not response:
            prompt, response = self._split(prompt)
        if not response:  # Nothing shows where the response starts, but it is at the end.
            kept = self._cut_prompt(prompt, self._limit, is_prompt=False), ""
        else:
            if prompt not in self._prompts:
                self._prompts[prompt] = self._cut_prompt(prompt, prompt_room(self._limit), is_prompt=True)
            kept = self._prompts[prompt], self._cut_response(self._prompts[prompt], response)
        if kept == (prompt, response):
            return exchange
        return Exchange([{"role": "user", "content": kept[0]}], [{"role": "assistant", "content": kept[1]}])

    def _split(self, text: str) -> tuple[str, str]:
        """A text that came whole has its response after its last reply marker."""
        marker = self._template.reply_marker
        start = text.removesuffix(self._ending_of(text)).rfind(marker) if marker else -1
        return (text, "") if start < 0 else (text[: start + len(marker)], text[start + len(marker) :])

    def _cut_prompt(self, prompt: str, limit: int, is_prompt: bool) -> str:
        """The oldest text goes. The turn in which the cut falls keeps its header, and so its role."""
        opening = self._opening_of(prompt)
        marker = self._template.reply_marker if prompt[len(opening) :].endswith(self._template.reply_marker) else ""
        body = prompt[len(opening) :].removesuffix(marker)
        headers = [found.span() for found in self._headers.finditer(body)]

        def rebuild(kept: str) -> str:
            cut = self._template.pieces.special_around(body, len(body) - len(kept))[1]
            start, end = max((span for span in headers if span[0] < cut), default=(0, 0))
            return opening + body[start:end] + body[max(cut, end) :] + marker

        return rebuild(
            shorten_text(self._template, body, lambda kept: self._count(rebuild(kept), is_prompt), limit, True)
        )

    def _cut_response(self, prompt: str, response: str) -> str:
        ending = self._ending_of(response)
        body = response.removesuffix(ending)

        def count_turns(turns: Chat) -> int:
            return self._count(prompt + joined_text(turns) + ending, is_prompt=False)

        if not is_one_text(turns := [{"role": "assistant", "content": body}]):
            body = joined_text(fit_rollout(turns, count_turns, self._limit, self._template.pieces.special_around))

        def rebuild(kept: str) -> str:
            return body[: self._template.pieces.special_around(body, len(kept))[0]] + ending

        def count(kept: str) -> int:
            return self._count(prompt + rebuild(kept), is_prompt=False)

        return rebuild(shorten_text(self._template, body, count, self._limit, keep_end=False))

    def _count(self, text: str, is_prompt: bool) -> int:
        return self._template.count([{"role": "user", "content": text}], is_prompt, ChainMap({}, self._known))

    def _opening_of(self, prompt: str) -> str:
        """A client may have stripped the BOS, or added a second. Another template's text keeps its first tokens."""
        without_start = self._template.pieces.without_start
        rest = without_start(prompt)
        openings = (without_start(texts[0]) for texts in self._frames)
        opening = max((text for text in openings if rest.startswith(text)), key=len, default="")
        return prompt[: len(prompt) - len(rest)] + opening

    def _ending_of(self, text: str) -> str:
        ending, last = self._template.reply_ending, text[-_LONGEST_ENDING:]
        endings = ending, ending.rstrip(), last[len(self._template.pieces.without_ending(last)) :]
        return next((ending for ending in endings if ending and text.endswith(ending)), "")

    @cached_property
    def _frames(self) -> list[list[str]]:
        """The template's own texts before each turn's text, in a chat with a system turn and in one without."""
        chat = [{"role": role, "content": MARK} for role in ("system", "user", "assistant", "user")]
        frames = []
        for turns in chat, chat[1:]:
            with suppress(InputError):
                frames.append(self._template.apply_bare(turns).split(MARK)[:-1])
        return [texts for texts in frames if texts]

    @cached_property
    def _headers(self) -> re.Pattern[str]:
        texts = {text for texts in self._frames for text in texts[1:] if text.strip()}
        return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
