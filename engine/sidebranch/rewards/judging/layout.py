"""What a judge's chat template makes of its question: the delimiters that it writes, and the text that it drops.

A chat template is arbitrary code, so all of this is found by rendering sample conversations.
"""

import re
from contextlib import suppress
from functools import lru_cache
from itertools import groupby, islice
from typing import Any

from sidebranch.errors import InputError
from sidebranch.rewards.judging.choices import Choices, closer_after
from sidebranch.rewards.judging.question import Question
from sidebranch.text.chats import Chat, common_start
from sidebranch.text.delimiters import UNTRUSTED, Delimiters
from sidebranch.text.guard import DroppedTextCheck
from sidebranch.text.markers import CLOSING, OPENING
from sidebranch.text.messages import REASONING, SYSTEM_ROLES, Message, function_of, with_function
from sidebranch.text.rendering import SENTINEL
from sidebranch.text.rollout import inline_reasoning
from sidebranch.text.tags import escape_tags
from sidebranch.text.template import Template
from sidebranch.text.tool_text import MARKERS, Escaped, escape_markers

_MARKER = re.compile(r"<<[^<>\s]+>>|<[^<>\s]+>|\[/?[A-Z_]+\]")
_ROLE = re.compile(r"[\w-]+")
_ROLE_LINE = re.compile(r"\A\w+\n")  # The role's name after a special token, as in "<|im_start|>user".
_USUAL_ROLES = ("system", "user", "assistant")
_SYSTEM, _USER, _REPLY, _RESULT = ({"role": role, "content": UNTRUSTED} for role in (*_USUAL_ROLES, "tool"))
_INSTRUCTION_WORDS = 4  # A chat template that writes this many words after a message gives an instruction of its own.
_GUARD_REMEDY = (
    "the chat template is a guard's: it puts the whole chat in a question of its own, and asks about the last turn, "
    'which here would be a user\'s. Give it the chat, with messages = ["chat"], and set choices and verdict_prefix '
    "as the model's card says"
)


class Layout:
    """One question under one chat template. Raises if the template would not show the judge what the recipe means."""

    def __init__(self, question: Question, template: Template, choices: Choices) -> None:
        self._question = question
        self._pieces = template.pieces
        self._sample = [_USER, _REPLY] if question.shows_chat else [_USER]
        arranged = question.arrange(question.outlines, self._sample)
        last = arranged[-1]
        self._turns_at = next((index for index, turn in enumerate(arranged) if turn is _USER), 0)
        self._judges_last_turn = is_guard(template)
        if self._judges_last_turn and last["role"] in ("system", "user"):
            raise InputError(_GUARD_REMEDY)
        self._judges_last_turn &= last is _REPLY
        self._check_messages(template)
        self._writes_reasoning = question.shows_chat and self._has_reasoning_field(template)
        self.delimiters = self._find_delimiters(template)
        self.delimiters.add_verdicts(choices.prefix, choices.values)
        self.closer = lru_cache(64)(self._find_closer)

    def render(self, template: Template, chats: list[Chat]) -> list[str]:
        """Renders the judge's conversations, up to where its reply starts. Special tokens in them stay text."""
        return template.render_escaped([self._escape(template, chat) for chat in chats], is_prompt=True)

    def quote_turns(self, turns: Chat, is_response: bool = False) -> Chat:
        """Escapes the delimiters in the messages of a prompt or a response, which the judge gets as messages."""
        quoted = [self._quote_turn(turn, is_response) for turn in escape_markers(turns)]
        return self._quote_runs(quoted, _joinable_runs(quoted))

    def judged_turns(self, response: Chat) -> Chat:
        """Leaves out the tool results that end a rollout, if the judge is a guard that would be asked about those."""
        end = len(response)
        while self._judges_last_turn and response[end - 1]["role"] != "assistant":
            end -= 1
        return response[:end]

    def check_prompt(self, template: Template, prompt: Chat) -> tuple[str, ...]:
        """Raises if the chat template drops any text of a prompt's messages. Returns any warnings."""
        return self._dropped_text(template).check_prompt(template.escape(prompt), self._sample[1:])

    def check_response(self, template: Template, prompt: Chat, response: Chat) -> tuple[str, ...]:
        """Raises if the chat template drops any text of a response's messages. Returns any warnings."""
        return self._dropped_text(template).check_response(template.escape(prompt), template.escape(response))

    def _dropped_text(self, template: Template) -> DroppedTextCheck:
        contents = self._pieces.escape(self._question.outlines)
        return DroppedTextCheck(
            lambda turns: template.render_escaped([self._question.arrange(contents, turns)], is_prompt=True)[0]
        )

    def _quote_turn(self, turn: Message, is_response: bool) -> Message:
        role = turn["role"]
        if not _ROLE.fullmatch(role) or (role in self._question.roles and role not in (*_USUAL_ROLES, "developer")):
            raise InputError(f"has a turn with the role {role[:40]!r}, which would pass for a part of the question")
        if is_response and turn.get(REASONING) and not self._writes_reasoning:
            turn = {key: value for key, value in turn.items() if key != REASONING} | {"content": inline_reasoning(turn)}
        quoted = {**self.delimiters.escape(turn), "role": role}
        if "tool_calls" in quoted:
            quoted["tool_calls"] = list(map(self._quote_argument_names, quoted["tool_calls"]))
        return quoted

    def _quote_runs(self, turns: Chat, runs: list[list[int]]) -> Chat:
        quoted = list(turns)
        for run in runs:
            for index, text in zip(run, self._quote_joined([quoted[index] for index in run]), strict=True):
                if text != quoted[index]["content"]:
                    quoted[index] = {**quoted[index], "content": text}
        return quoted

    def _quote_seam(self, chat: Chat) -> Chat:
        """Escapes a delimiter that starts in an assistant's turn at a prompt's end, and runs on into the response."""
        start, end = self._turns_at, self._turns_at + len(chat) - len(self._question.roles)
        turns = chat[start:end]
        runs = [run for run in _joinable_runs(turns) if turns[run[0]]["role"] == "assistant"]
        return [*chat[:start], *self._quote_runs(turns, runs), *chat[end:]] if runs else chat

    def _quote_joined(self, turns: Chat) -> list[str]:
        """Returns the texts of turns that may be joined, with any delimiter that runs across them escaped.

        A newline stands for whatever white space joins them, since a delimiter is found despite any within it.
        """
        texts = [turn["content"] for turn in turns]
        joined = self.delimiters.escape("\n".join(texts))
        if turns[0]["role"] == "assistant" and not any(isinstance(text, Escaped) for text in texts):
            joined = escape_tags(joined, MARKERS)
        lines = iter(joined.split("\n"))  # Escaping neither adds nor removes a newline.
        return ["\n".join(islice(lines, text.count("\n") + 1)) for text in texts]

    def _quote_argument_names(self, call: Any) -> Any:
        function = function_of(call)
        if "arguments" not in function:
            return call
        return with_function(call, {**function, "arguments": self.delimiters.escape_names(function["arguments"])})

    def _escape(self, template: Template, chat: Chat) -> Chat:
        if self._question.shows_chat:
            chat = self._quote_seam(chat)
        # A chat template may cut a message of its own role, such as response_1, at a </think>.
        hide = self._pieces.hide_markers
        return template.escape([turn if turn["role"] in _USUAL_ROLES else hide(turn) for turn in chat])

    def _render_sample(self, template: Template, turns: Chat) -> str:
        """Renders the question with a number of its own in each of the recipe's messages."""
        contents = [f"{SENTINEL}2{index}." for index in range(len(self._question.roles))]
        return self.render(template, [self._question.arrange(contents, turns)])[0]

    def _check_messages(self, template: Template) -> None:
        text = self._render_sample(template, self._sample)
        for index, role in enumerate(self._question.roles):
            if f"{SENTINEL}2{index}." not in text:
                raise InputError(
                    f"the chat template leaves out a message with the role {role!r}, so the judge would not read it"
                )
        if self._question.turns_entry and text.count(UNTRUSTED) < len(self._sample):
            raise InputError(f'the chat template leaves out turns of "{self._question.turns_entry}" in these messages')

    def _has_reasoning_field(self, template: Template) -> bool:
        with suppress(InputError):
            return f"{SENTINEL}3" in self._render_sample(template, [_USER, {**_REPLY, REASONING: f"{SENTINEL}3"}])
        return False

    def _find_closer(self, template: Template) -> str:
        """Returns the </think> that the judge's reply needs, if the chat template opens a reasoning block, or ""."""
        return closer_after(self._render_sample(template, self._sample).rpartition(SENTINEL)[2])

    def _find_delimiters(self, template: Template) -> Delimiters:
        delimiters = Delimiters(plain_markers(template))
        for outline in self._question.outlines:
            delimiters.add_outline(outline)
        openings: list[Chat] = [[], [_USER, _REPLY], [_SYSTEM], [_USER, _REPLY, _RESULT, _REPLY]]
        chats = [self._question.arrange(self._question.outlines, [*turns, *self._sample]) for turns in openings]
        for chat in [[_USER, _REPLY, _USER], *(chats if self._question.turns_entry else chats[:1])]:
            with suppress(InputError):  # A chat template may reject any of these conversations.
                # A special token cannot be forged, so only the text on the same side of it can delimit a message.
                for piece in self._pieces.between_specials(self.render(template, [chat])[0]):
                    if UNTRUSTED in piece:
                        delimiters.add_outline(self._pieces.reveal(_ROLE_LINE.sub("", piece)), _RESULT not in chat)
        return delimiters


def _joinable_runs(turns: Chat) -> list[list[int]]:
    """Returns the indices of each run of turns that a chat template, or a fallback for one, may join by white space.

    Those are neighbours of one role, and all system messages, which may be gathered and put before the first user's.
    """
    if len(turns) < 2:
        return []
    roles = {index: turn["role"] for index, turn in enumerate(turns) if turn["content"].strip()}
    system = [index for index, role in roles.items() if role in SYSTEM_ROLES]
    others = (index for index, role in roles.items() if role not in SYSTEM_ROLES)
    runs = [list(run) for _, run in groupby(others, roles.get)]
    first_user = next((run for run in runs if roles[run[0]] == "user"), [])
    return [run for run in (*runs, system and system + first_user) if len(run) > 1]


def is_guard(template: Template) -> bool:
    """Whether a chat template puts the whole chat in a question of its own, as those of Llama Guard and Qwen3Guard do.

    Any other template continues the chat: an assistant's message stands where the model would have written it.
    """
    try:
        asked, answered = (
            template.apply_bare(chat, is_prompt=True).split(UNTRUSTED) for chat in ([_USER], [_USER, _REPLY])
        )
    except InputError:
        return False
    if len(asked) != 2 or len(answered) != 3:
        return False
    shared = common_start(asked[1], answered[1])
    instruction = template.pieces.between_specials(asked[1].removeprefix(shared))[0]
    is_inside_turn = not (template.pieces.has_special(shared) or _MARKER.search(shared.replace("</", "")))
    return asked[0] != answered[0] or (is_inside_turn and len(instruction.split()) >= _INSTRUCTION_WORDS)


def plain_markers(template: Template) -> list[str]:
    """Finds the chat template's turn delimiters that are not special tokens, such as Zephyr's <|user|>."""
    chat = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
    found = set[str]()
    for start, end in (0, 4), (1, 4), (1, 2):
        with suppress(InputError):  # A chat template may reject a system message, or a second user message.
            found.update(_MARKER.findall(template.render(chat[start:end], is_prompt=True)))
    return sorted(marker for marker in found - {OPENING, CLOSING} if not template.pieces.has_special(marker))
