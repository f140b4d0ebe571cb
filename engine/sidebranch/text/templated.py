"""Handles input that a chat template has already rendered: finds where the response starts, and truncates the text.

Truncation follows the same rules as for a list of messages.
"""

import re
from collections import ChainMap
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from sidebranch.errors import InputError
from sidebranch.text.chats import Chat, Exchange, common_start, joined_text
from sidebranch.text.guard import DroppedTextCheck
from sidebranch.text.markers import CLOSING
from sidebranch.text.rendering import SENTINEL
from sidebranch.text.rollout import (
    as_reply_only,
    drop_reasoning,
    has_reasoning,
    opens_reasoning,
    trailing_reasoning_tag,
)
from sidebranch.text.rollout_cuts import fit_rollout, is_one_text
from sidebranch.text.template import Template
from sidebranch.text.tokenizing import TokenCache
from sidebranch.text.truncation import prompt_room, shorten_text

_LONGEST_ENDING = 64  # How many characters at a text's end are searched for trailing special tokens.


class ReplyFinder:
    """Finds where the response starts in already templated text, and can render the response again as a completed turn.

    A policy's raw sample ends at its own EOS or is cut off, whereas a reward model was trained on turns that its own
    chat template had closed.
    """

    def __init__(self, template: Template, renders_again: bool, drops_reasoning: bool, needs_split: bool) -> None:
        self._template = template
        self._marker = template.reply_marker
        self._renders_again = renders_again or drops_reasoning
        self._drops_reasoning = drops_reasoning
        self._needs_split = needs_split
        self._guard = DroppedTextCheck(template.after_prompt)
        self._texts: dict[int, str] = {}  # Each prompt's text, keyed by the `id()` of its message list.
        self._prompts: dict[str, Chat] = {}
        self._notices: list[str] = []

    def read(self, exchange: Exchange) -> tuple[Exchange, tuple[str, ...]]:
        """Moves the boundary between prompt and response to the start of the assistant's text.

        Reasoning is removed if `drops_reasoning` was set. Also returns any warnings for the user.
        """
        if not (self._renders_again or self._needs_split):
            return exchange, ()
        # A message with fields such as `tool_calls` is not rendered text.
        if any(len(turn) > 2 for turn in exchange.response):
            if not self._drops_reasoning:
                return exchange, ()
            return replace(exchange, response=drop_reasoning(exchange.response, opens_reasoning(exchange.prompt))), ()
        if id(exchange.prompt) not in self._texts:
            self._texts[id(exchange.prompt)] = self._template.render(exchange.prompt, is_prompt=True)
        self._notices = []
        prompt, response = self._split(self._texts[id(exchange.prompt)], joined_text(exchange.response))
        chat = self._prompts.setdefault(prompt, [{"role": "user", "content": prompt}])
        return Exchange(chat, _as_reply(response)), tuple(self._notices)

    def _split(self, prompt: str, response: str) -> tuple[str, str]:
        if (start := self._find_marker(prompt, response)) is None:
            if self._needs_split and self._marker and self._marker in response:
                raise InputError(
                    "it holds the template's reply marker, and its prompt does not end in one, so where the response "
                    "starts is not known; end each prompt where generation starts"
                )
            return self._without_template(prompt, response)
        end = start + len(self._marker)
        if not self._renders_again:
            moved = max(end - len(prompt), 0)
            return prompt + response[:moved], response[moved:]
        text = prompt + response
        turn = self._render_turn(text[end:])
        cue = len(common_start(turn, self._template.after_prompt()))
        return text[:start] + turn[:cue], turn[cue:]

    def _find_marker(self, prompt: str, response: str) -> int | None:
        """Returns the index in `prompt + response` of the response's assistant header, or None if there is none.

        The header is text such as <|im_start|>assistant. The prompt is searched first, so that a policy cannot move the
        start of its response by writing a header itself.
        """
        if not (marker := self._marker):
            return None
        if (start := prompt.rfind(marker)) >= 0:
            prefill = prompt[start + len(marker) :]
            is_cue = self._template.after_prompt().startswith(marker + prefill) if prefill else True
            if is_cue or not response or not self._template.pieces.has_special(prefill):
                return start
        first = max(len(prompt) - len(marker), 0)
        start = (prompt[first:] + response[: len(marker)]).find(marker)
        return first + start if start >= 0 else None

    def _render_turn(self, reply: str) -> str:
        """Returns `reply` with its header and end-of-turn text, as the chat template writes a completed turn."""
        template = self._template
        pieces = self._template.pieces
        ending = template.reply_ending
        opening = template.reply_opening.removeprefix(self._marker)
        turns = _as_reply(pieces.strip_trailing_specials(reply.removeprefix(opening).removesuffix(ending)))
        if reply.startswith(opening) and has_reasoning(_as_reply(opening)[0]):
            # The chat template wrote an empty <think></think> first, so any later <think> is part of the reply.
            turns = list(map(as_reply_only, turns))
        turns = drop_reasoning(turns) if self._drops_reasoning else turns
        # The reply holds several rendered turns, so it is not rendered again.
        if pieces.has_special(reply := joined_text(turns)):
            return self._marker + reply + ending
        turns = list(map(template.hide_stray_tags, turns))
        self._notices += self._guard.check_response([], turns)
        return pieces.reveal(template.after_prompt(turns))

    def _without_template(self, prompt: str, response: str) -> tuple[str, str]:
        if not self._drops_reasoning or prompt.rstrip().endswith(CLOSING):
            return prompt, response
        cue = trailing_reasoning_tag(prompt)
        body = self._template.pieces.strip_trailing_specials(response)
        kept = drop_reasoning(_as_reply(body), is_open=bool(cue))[0]["content"] + response[len(body) :]
        return prompt.removesuffix(cue), kept


def _as_reply(text: str) -> Chat:
    return [{"role": "assistant", "content": text}]


class TemplatedCutter:
    """Truncates already templated texts to `limit` tokens.

    The chat template's own text is kept: the BOS, the first turn's header, the response's assistant header, and the
    final end-of-turn token.
    """

    def __init__(self, template: Template, limit: int, known: TokenCache) -> None:
        self._template = template
        self._limit = limit
        self._known = known
        self._prompts: dict[str, str] = {}

    def cut(self, exchange: Exchange) -> Exchange:
        """Returns the (prompt, response) pair truncated to the limit, or the same object if it already fits."""
        prompt, response = (
            self._template.render(chat, is_prompt=True) for chat in (exchange.prompt, exchange.response)
        )
        if not response:
            prompt, response = self._split(prompt)
        if not response:  # The response's start is unknown, so keep the end of the text, where the response is.
            kept = self._cut_prompt(prompt, self._limit, is_prompt=False), ""
        else:
            if prompt not in self._prompts:
                self._prompts[prompt] = self._cut_prompt(prompt, prompt_room(self._limit), is_prompt=True)
            kept = self._prompts[prompt], self._cut_response(self._prompts[prompt], response)
        if kept == (prompt, response):
            return exchange
        return Exchange([{"role": "user", "content": kept[0]}], [{"role": "assistant", "content": kept[1]}])

    def _split(self, text: str) -> tuple[str, str]:
        """Splits a rendered chat into its prompt and response, after the last assistant header."""
        marker = self._template.reply_marker
        start = text.removesuffix(self._ending_of(text)).rfind(marker) if marker else -1
        return (text, "") if start < 0 else (text[: start + len(marker)], text[start + len(marker) :])

    def _cut_prompt(self, prompt: str, limit: int, is_prompt: bool) -> str:
        """Truncates a rendered prompt from its start. A partly dropped turn keeps its header, which shows its role."""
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
        """Returns the start of a rendered prompt that truncation must keep: any BOS, and the first turn's header."""
        strip_leading_specials = self._template.pieces.strip_leading_specials
        rest = strip_leading_specials(prompt)
        openings = (strip_leading_specials(texts[0]) for texts in self._frames)
        opening = max((text for text in openings if rest.startswith(text)), key=len, default="")
        return prompt[: len(prompt) - len(rest)] + opening

    def _ending_of(self, text: str) -> str:
        ending = self._template.reply_ending
        last = text[-_LONGEST_ENDING:]
        endings = ending, ending.rstrip(), last[len(self._template.pieces.strip_trailing_specials(last)) :]
        return next((ending for ending in endings if ending and text.endswith(ending)), "")

    @cached_property
    def _frames(self) -> list[list[str]]:
        """The text that the chat template writes before each message, in sample chats with and without a system
        message.
        """
        chat = [{"role": role, "content": SENTINEL} for role in ("system", "user", "assistant", "user")]
        frames = []
        for turns in chat, chat[1:]:
            with suppress(InputError):
                frames.append(self._template.apply_bare(turns).split(SENTINEL)[:-1])
        return [texts for texts in frames if texts]

    @cached_property
    def _headers(self) -> re.Pattern[str]:
        texts = {text for texts in self._frames for text in texts[1:] if text.strip()}
        return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
