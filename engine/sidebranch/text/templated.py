"""Finds the reply in text that is already templated, so that it is read as the same reply in a chat would be."""

from dataclasses import replace

from sidebranch.errors import InputError
from sidebranch.text.chats import Chat, Exchange, common_start, joined_text
from sidebranch.text.guard import Guard
from sidebranch.text.markers import CLOSING
from sidebranch.text.rollout import drop_reasoning, has_reasoning, opening_cue, opens_reasoning, past_reasoning
from sidebranch.text.template import Template


class ReplyFinder:
    """A rollout ends at the policy's EOS, or is cut short. A reward model was trained on its template's whole turn."""

    def __init__(self, template: Template, renders_again: bool, drops_reasoning: bool, needs_split: bool) -> None:
        self._template, self._marker = template, template.reply_marker
        self._renders_again, self._drops_reasoning = renders_again or drops_reasoning, drops_reasoning
        self._needs_split = needs_split
        self._guard = Guard(template.after_prompt)
        self._texts: dict[int, str] = {}  # by the id of a given prompt
        self._prompts: dict[str, Chat] = {}
        self._notices: list[str] = []

    def read(self, exchange: Exchange) -> tuple[Exchange, tuple[str, ...]]:
        """Ends the prompt where the reply starts, and drops the reasoning if asked to. Returns any notices too."""
        if not (self._renders_again or self._needs_split):
            return exchange, ()
        if any(len(turn) > 2 for turn in exchange.response):  # These are messages, and not rendered text.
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
        """The prompt settles it where it can, so that a policy cannot move the split by writing a marker."""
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
        """Returns the marker and the reply, as the template writes a finished turn."""
        template, pieces = self._template, self._template.pieces
        ending = template.reply_ending
        opening = template.reply_opening.removeprefix(self._marker)
        turns = _as_reply(pieces.without_ending(reply.removeprefix(opening).removesuffix(ending)))
        if reply.startswith(opening) and has_reasoning(_as_reply(opening)[0]):  # The template's block is empty.
            turns = list(map(past_reasoning, turns))
        turns = drop_reasoning(turns) if self._drops_reasoning else turns
        if pieces.has_special(reply := joined_text(turns)):  # An agent's rollout has turns that are rendered already.
            return self._marker + reply + ending
        turns = list(map(template.hide_stray_tags, turns))
        self._notices += self._guard.check_response([], turns)
        return pieces.reveal(template.after_prompt(turns))

    def _without_template(self, prompt: str, response: str) -> tuple[str, str]:
        if not self._drops_reasoning or prompt.rstrip().endswith(CLOSING):
            return prompt, response
        cue, body = opening_cue(prompt), self._template.pieces.without_ending(response)
        kept = drop_reasoning(_as_reply(body), is_open=bool(cue))[0]["content"] + response[len(body) :]
        return prompt.removesuffix(cue), kept


def _as_reply(text: str) -> Chat:
    return [{"role": "assistant", "content": text}]
