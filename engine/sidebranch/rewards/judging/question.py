"""The question that an LLM judge is asked: one user message, rendered from a Jinja template.

The template's variables are the prompt, the responses and a criterion. A prompt or response that is a list of messages
is written as a plain transcript.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sidebranch.errors import InputError, one_line
from sidebranch.text.chats import Chat
from sidebranch.text.markers import CLOSING, OPENING
from sidebranch.text.messages import Message
from sidebranch.text.rendering import SENTINEL
from sidebranch.text.rollout import inline_reasoning
from sidebranch.text.tags import escape_tags, escape_turn_markers
from sidebranch.text.template import Template
from sidebranch.text.tokenizing import SplitPoint
from sidebranch.text.tool_text import as_json, call_texts, escape_markers

_JINJA = ImmutableSandboxedEnvironment(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
_ENCLOSING_TAG = re.compile(r"<([\w-]+)>\s*\{\{")

_TURN = "turn"
AFTER_TURN = SplitPoint(f"\n</{_TURN}", ">")
_MARKER = re.compile(r"<<[^<>\s]+>>|<[^<>\s]+>|\[/?[A-Z_]+\]")


@dataclass(frozen=True)
class JudgedText:
    """The prompt, responses and dataset columns that are inserted into the Jinja template of a judge's question."""

    prompt: str
    responses: Sequence[str]
    columns: Mapping[str, Any]


class Question:
    """The Jinja template of an LLM judge's question. The text that is inserted into it is never parsed as Jinja.

    `slots` names the template's variables for the responses, such as response_a and response_b.
    """

    def __init__(self, source: str, slots: Sequence[str], constants: Mapping[str, str] = {}) -> None:
        try:
            tree = _JINJA.parse(source)
            self._template = _JINJA.from_string(source, dict(constants))
        except (TemplateSyntaxError, RecursionError) as error:
            raise InputError(f"template is not valid Jinja: {one_line(error)}") from None
        names = ("prompt", *slots, "criterion", "columns")
        used = meta.find_undeclared_variables(tree)
        if unknown := used - {*names, *constants}:
            raise InputError(
                f"template has the unknown variable {min(unknown)!r}; the variables are {', '.join(names)}"
            )
        if unwritten := [name for name in slots if name not in used]:
            raise InputError(f"template never writes {{{{ {unwritten[0]} }}}}, so different responses would tie")
        self.slots = slots
        self.columns = _named_columns(tree)
        self.reads_prompt = "prompt" in used
        self.reads_criterion = "criterion" in used
        self._tags = set(_ENCLOSING_TAG.findall(source))

    def quote(self, value: Any, markers: Sequence[str]) -> Any:
        """Escapes text before it is inserted into the question, so that a response cannot forge the question's
        structure.

        That covers the question's own tags, such as <response>, and the chat template's turn delimiters, `markers`.
        """
        if isinstance(value, tuple):
            return [self.quote(item, markers) for item in value]
        return escape_turn_markers(escape_tags(value, self._tags), markers) if isinstance(value, str) else value

    def write(self, subject: JudgedText, criterion: str) -> str:
        variables = dict(zip(self.slots, subject.responses, strict=True))
        try:
            return self._template.render(
                variables, prompt=subject.prompt, criterion=criterion, columns=SimpleNamespace(**subject.columns)
            )
        except Exception as error:  # A template is arbitrary code, and may raise anything.
            raise InputError(f"the judge's template failed: {one_line(error)}") from error

    def count_uses(self, columns: Mapping[str, Any]) -> tuple[int, int]:
        """Returns how many times the template writes the prompt, and how many times it writes any response."""
        text = self.write(JudgedText(f"{SENTINEL}0", [f"{SENTINEL}1"] * len(self.slots), columns), "")
        return text.count(f"{SENTINEL}0"), text.count(f"{SENTINEL}1")


def _named_columns(tree: nodes.Template) -> list[str]:
    """Lists the dataset columns that the template reads, as in `columns.answer`.

    They must be known at load time, since only the columns that a reward declares are passed to it.
    """

    def is_columns(node: nodes.Node) -> bool:
        return isinstance(node, nodes.Name) and node.name == "columns"

    names = [node.attr for node in tree.find_all(nodes.Getattr) if is_columns(node.node)]
    keys = [node.arg for node in tree.find_all(nodes.Getitem) if is_columns(node.node)]
    names += [key.value for key in keys if isinstance(key, nodes.Const) and isinstance(key.value, str)]
    if len(names) < sum(map(is_columns, tree.find_all(nodes.Name))):
        raise InputError('template must name each column that it reads, as in columns.answer or columns["the answer"]')
    return list(dict.fromkeys(names))


def transcript(chat: Chat, usual_role: str, tools: object = None) -> str:
    return joined_turns(
        written_turns([{"role": "tools", "content": as_json(tools)}, *chat] if tools else chat), usual_role
    )


def written_turns(chat: Chat, quote: Callable[[str], str] = str) -> list[tuple[str, str]]:
    """Returns each message's role and text for a transcript. The text includes reasoning and tool calls, and is
    escaped.
    """
    texts = (quote(escape_tags(_turn_text(turn), [_TURN])) for turn in escape_markers(chat))
    return [(re.sub(r"\W", "", turn["role"]), text) for turn, text in zip(chat, texts, strict=True)]


def joined_turns(turns: Sequence[tuple[str, str]], usual_role: str) -> str:
    """Joins (role, text) pairs into a transcript of <turn> tags. A lone message of `usual_role` gets no tag."""
    if len(turns) == 1 and turns[0][0] == usual_role:
        return turns[0][1]
    return "\n".join([f'<{_TURN} role="{role}">\n{text}\n</{_TURN}>' for role, text in turns])


def plain_markers(template: Template) -> list[str]:
    """Finds the chat template's turn delimiters that are not special tokens, such as Zephyr's <|user|> and DeepSeek's.

    A response could forge a turn with them, so they need escaping too.
    """
    chat = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
    found = set[str]()
    for start, end in (0, 4), (1, 4), (1, 2):
        with suppress(InputError):  # A chat template may reject a system message, or a second user message.
            found.update(_MARKER.findall(template.render(chat[start:end], is_prompt=True)))
    return sorted(marker for marker in found - {OPENING, CLOSING} if not template.pieces.has_special(marker))


def _turn_text(turn: Message) -> str:
    return "\n".join(filter(None, [inline_reasoning(turn), *call_texts(turn)]))
