"""Applies a model's Jinja chat template through transformers, adapting each message to the format that it expects."""

import inspect
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache, partial
from typing import Any

from sidebranch.errors import InputError, one_line
from sidebranch.text.chats import Chat
from sidebranch.text.messages import REASONING, REASONING_FIELDS, Message, function_of, with_function
from sidebranch.text.variables import NO_VARIABLES, Variables

SAMPLE = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
# A string to put in a sample message and search for in the rendered text. It is all digits, which Jinja filters such as
# `tojson` leave unchanged.
SENTINEL = "271828182845"

_DATE = "26 Jul 2024"  # The date that a chat template is given as today's. It is the default in Llama's templates.
_DATE_FORMATS = ("%d %b %Y", "%d %B %Y", "%Y-%m-%d", "%B %d, %Y")
_DIRECTIVES = [*(f"%-{letter}" for letter in "dmHIj"), *(f"%{letter}" for letter in "aAbBcdDeFHIjmMpSTuwxXyYzZ")]
# A Jinja macro that replaces transformers' `strftime_now`, so that a score does not depend on today's date.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for directive, value in sidebranch_date %}{% set date.text = date.text.replace(directive, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)
SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "c",
        "description": "c",
        "parameters": {"type": "object", "properties": {"d": {"type": "string", "description": "e"}}, "required": []},
    },
}


class Renderer:
    """Applies one chat template. Sample chats are rendered once, to learn how it expects content and tool calls."""

    def __init__(self, tokenizer: Any, chat_template: str | None) -> None:
        self._tokenizer, self._chat_template = tokenizer, chat_template
        self._arguments = set(inspect.signature(tokenizer.apply_chat_template).parameters) - {"tools", "kwargs"}

    def apply(self, chats: Sequence[Chat], variables: Variables = NO_VARIABLES, is_prompt: bool = False) -> list[str]:
        if names := variables.keys() & self._arguments:
            # `check_variables` has rejected the known arguments of `apply_chat_template`, but a newer transformers may
            # have more.
            raise InputError(f"chat_template_kwargs: cannot set {min(names)}, which is not a variable of the template")
        adapted = [[turn if len(turn) == 2 else self._adapt(turn) for turn in chat] for chat in chats]
        return self._apply(list(map(_in_parts, adapted)) if self._wants_parts else adapted, variables, is_prompt)

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether the template needs content as [{"type": "text", "text": ...}], as some multimodal templates do."""

        def is_written(chat: Chat) -> bool:
            with suppress(InputError):
                return SENTINEL in self._apply([chat])[0]
            return False

        chat = [SAMPLE[0], {"role": "assistant", "content": SENTINEL}]
        return not is_written(chat) and is_written(_in_parts(chat))

    def _apply(self, chats: Sequence[Chat], variables: Variables = NO_VARIABLES, is_prompt: bool = False) -> list[str]:
        try:
            source = self._tokenizer.get_chat_template(self._chat_template, variables.get("tools"))
            if "strftime_now" in source:
                date = _spell_date(str(variables.get("date_string", _DATE)))
                source = _FIXED_CLOCK + source
                variables = {**variables, "sidebranch_date": date}
            texts: list[str] = self._tokenizer.apply_chat_template(
                chats, chat_template=source, add_generation_prompt=is_prompt, tokenize=False, **variables
            )
        except Exception as error:  # A template is arbitrary code, and may raise anything.
            raise InputError(f"the chat template failed: {one_line(error)}") from error
        return texts

    def _adapt(self, turn: Message) -> Message:
        if REASONING in turn:  # Chat templates read reasoning from different field names, so set them all.
            turn = {**turn, **dict.fromkeys(REASONING_FIELDS, turn[REASONING])}
        if "tool_calls" in turn and self._arguments_form:
            turn = {**turn, "tool_calls": list(map(self._adapt_call, turn["tool_calls"]))}
            if self._wants_null_beside_calls and not turn["content"]:
                turn = {**turn, "content": None}
        return turn

    def _adapt_call(self, call: Mapping[str, Any]) -> Mapping[str, Any]:
        if function_of(call) is call and "name" in call:
            labels = {key: value for key, value in call.items() if key in ("id", "type")}
            call = {"type": "function", **labels, "function": {k: v for k, v in call.items() if k not in labels}}
        function = function_of(call)
        if self._arguments_form is str and not isinstance(arguments := function.get("arguments", ""), str):
            text = json.dumps(arguments, ensure_ascii=False, default=str)
            return with_function(call, {**function, "arguments": text})
        return call

    @cached_property
    def _arguments_form(self) -> type | None:
        """The type, dict or str, that the template expects for a tool call's arguments. None if it prints neither."""
        render = partial(self._render_call, None if self._wants_null_beside_calls else "")
        sample = {"d": SENTINEL}
        from_dict = render(sample)
        # If the template omits a dict or prints its Python repr, but prints JSON text intact, it expects JSON text.
        if (SENTINEL not in from_dict or repr(sample) in from_dict) and json.dumps(sample) in render(
            json.dumps(sample)
        ):
            return str
        return dict if SENTINEL in from_dict else None

    @cached_property
    def _wants_null_beside_calls(self) -> bool:
        """Whether the template prints a message's tool calls only if its `content` is None, as DeepSeek's do."""

        def is_written(content: str | None) -> bool:
            return any(
                SENTINEL in self._render_call(content, form) for form in ({"d": SENTINEL}, json.dumps({"d": SENTINEL}))
            )

        return not is_written("") and is_written(None)

    def _render_call(self, content: str | None, arguments: object) -> str:
        call = {"id": "123456789", "type": "function", "function": {"name": "c", "arguments": arguments}}
        with suppress(InputError):
            return self._apply([[SAMPLE[0], {"role": "assistant", "content": content, "tool_calls": [call]}]])[0]
        return ""


def _in_parts(chat: Chat) -> Chat:
    return [
        {**turn, "content": [{"type": "text", "text": text}]} if isinstance(text := turn["content"], str) else turn
        for turn in chat
    ]


@lru_cache(maxsize=16)
def _spell_date(text: str) -> list[tuple[str, str]]:
    """Parses a date, and returns each `strftime` directive with its value, such as ("%Y", "2024").

    A date in an unknown format is replaced by `_DATE`.
    """
    for spelling in _DATE_FORMATS:
        with suppress(ValueError):
            date = datetime.strptime(text.strip(), spelling)
            return [(directive, date.strftime(directive)) for directive in _DIRECTIVES]
    return _spell_date(_DATE)
