"""The question that an LLM judge is asked: a list of messages, each rendered from a Jinja template.

The templates' variables are the prompt, the responses, a criterion and dataset columns. A prompt or response that is a
list of messages is written into a variable as a plain transcript. The entries "prompt" and "chat" instead insert those
messages themselves.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from types import SimpleNamespace
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sidebranch.config.option_files import CHAT, Entry
from sidebranch.errors import InputError, RowError, one_line
from sidebranch.rewards.columns import Cell, for_template
from sidebranch.text.chats import Chat
from sidebranch.text.delimiters import TRUSTED, UNTRUSTED
from sidebranch.text.messages import Message
from sidebranch.text.rendering import SENTINEL
from sidebranch.text.rollout import inline_reasoning
from sidebranch.text.tags import escape_tags
from sidebranch.text.tokenizing import SplitPoint
from sidebranch.text.tool_text import as_json, call_texts, escape_markers

_TURN = "turn"
AFTER_TURN = SplitPoint(f"\n</{_TURN}", ">")


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Prefers an object's field to a dict's method, so that a field may be named `items` or `values`."""
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)


class _Value(str):
    """What a template's {{ }} wrote, as opposed to the template's own text."""

    def __str__(self) -> str:
        return self  # Jinja calls `str` on each value, which would otherwise drop this class.


_JINJA = _Sandbox(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_Value)


@dataclass(frozen=True)
class JudgedText:
    """The prompt, responses and dataset columns that are inserted into a judge's question."""

    prompt: str
    responses: Sequence[str]
    columns: Mapping[str, Any]
    turns: Chat = ()  # The messages that take the place of the entry "prompt" or "chat".


class Question:
    """The messages of an LLM judge's question. The text that is inserted into them is never parsed as Jinja.

    `source` is a recipe's `messages`, or the template of a single user message. `slots` names the variables for the
    responses, such as response_a and response_b.
    """

    def __init__(self, source: str | Sequence[Entry], slots: Sequence[str], constants: Mapping[str, str] = {}) -> None:
        self.key = "template" if isinstance(source, str) else "messages"  # The recipe's key, for error messages.
        entries: Sequence[Entry] = [{"role": "user", "content": source}] if isinstance(source, str) else source
        messages = [entry for entry in entries if not isinstance(entry, str)]
        self.roles = [message["role"] for message in messages]
        # The entry "prompt" or "chat", if there is one, and how many messages precede it.
        self.turns_entry = next((entry for entry in entries if isinstance(entry, str)), None)
        self._turns_at = entries.index(self.turns_entry) if self.turns_entry else 0
        try:
            trees = [_JINJA.parse(message["content"]) for message in messages]
            self._templates = [_JINJA.from_string(message["content"], dict(constants)) for message in messages]
        except (TemplateSyntaxError, RecursionError) as error:
            raise InputError(f"{self.key} is not valid Jinja: {one_line(error)}") from None
        names = ("prompt", *slots, "criterion", "columns")
        used = {name for tree in trees for name in meta.find_undeclared_variables(tree)}
        if unknown := used - {*names, *constants}:
            raise InputError(
                f"{self.key} has the unknown variable {min(unknown)!r}; the variables are {', '.join(names)}"
            )
        self.shows_chat = self.turns_entry == CHAT
        if self.shows_chat and len(slots) > 1:
            raise InputError('"chat" holds one response, so a comparison cannot use it; use "prompt"')
        if not self.shows_chat and (unwritten := [name for name in slots if name not in used]):
            raise InputError(f"{self.key} never writes {{{{ {unwritten[0]} }}}}, so different responses would tie")
        self.slots = slots
        self._fields = [path for tree in trees for path in _column_paths(tree, self.key)]
        self.columns = list(dict.fromkeys(path[0] for path in self._fields))
        self._nested = {name for name, *fields in self._fields if fields} | {
            path[0] for tree in trees for node in _containers(tree) for path in _column_paths(node, self.key)
        }
        self.reads_prompt = "prompt" in used or self.turns_entry is not None
        self.reads_criterion = "criterion" in used
        self.outlines = [_outline(tree, {"criterion", *constants}) for tree in trees]

    def write(self, subject: JudgedText, criterion: str, quote: Callable[[str], str] = str) -> Chat:
        """Returns the judge's conversation. `quote` escapes any delimiter that runs across neighbouring variables."""
        return self.arrange(self._contents(subject, criterion, quote), subject.turns)

    def arrange(self, contents: Sequence[str], turns: Chat) -> Chat:
        """Returns the judge's conversation, given the text of each of the recipe's own messages."""
        own = [{"role": role, "content": text} for role, text in zip(self.roles, contents, strict=True)]
        return [*own[: self._turns_at], *(turns if self.turns_entry else ()), *own[self._turns_at :]]

    def count_uses(self, columns: Mapping[str, Any]) -> tuple[int, int]:
        """Returns how many times the templates write the prompt, and how many times they write any response."""
        text = "".join(self._contents(JudgedText(f"{SENTINEL}0", [f"{SENTINEL}1"] * len(self.slots), columns), ""))
        return text.count(f"{SENTINEL}0"), text.count(f"{SENTINEL}1")

    def read_cell(self, column: str, cell: Cell | RowError) -> Any:
        """Returns a cell as the templates see it: as an object or a list, if they read its fields or items."""
        return for_template(cell, column in self._nested)

    def sample_cell(self, column: str, text: str) -> Any:
        """Returns `text` as a value of this column: within an object, if the templates read the column's fields."""

        def fill(paths: list[tuple[str, ...]]) -> Any:
            names = dict.fromkeys(path[0] for path in paths if path)
            return {name: fill([path[1:] for path in paths if path[:1] == (name,)]) for name in names} or text

        return fill([path[1:] for path in self._fields if path[0] == column])

    def _contents(self, subject: JudgedText, criterion: str, quote: Callable[[str], str] = str) -> list[str]:
        variables: dict[str, Any] = dict(zip(self.slots, subject.responses, strict=True))
        variables.update(prompt=subject.prompt, criterion=criterion, columns=SimpleNamespace(**subject.columns))
        try:
            return ["".join(_quote_neighbours(template.generate(variables), quote)) for template in self._templates]
        except Exception as error:  # A template is arbitrary code, and may raise anything.
            raise InputError(f"the judge's template failed: {one_line(error)}") from error


def _quote_neighbours(parts: Iterable[str], quote: Callable[[str], str]) -> Iterator[str]:
    """Yields a message's text, in which values with only white space between them are escaped as one text."""
    for may_join, group in groupby(parts, lambda part: isinstance(part, _Value) or not part.strip()):
        run = list(group)
        text = "".join(run)
        if not may_join or sum(bool(part.strip()) for part in run) < 2 or quote(text) == text:
            yield text
            continue
        # Untrusted values are already escaped, so one that has a whole delimiter is the recipe's own, and must stay.
        for is_own, values in groupby(run, lambda part: quote(part) != part):
            text = "".join(values)
            yield text if is_own else quote(text)


def _column_paths(node: nodes.Node, key: str, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Yields each dataset column that a template reads, with any fields: `columns.a.b` gives ("a", "b").

    The columns must be known at load time, since only those that a reward declares are passed to it.
    """
    match node:
        case nodes.Name(name="columns"):
            if not path:
                raise InputError(f'{key} must name each column that it reads, as in columns.answer or columns["a b"]')
            yield path
        case nodes.Getattr(attr=name) | nodes.Getitem(arg=nodes.Const(value=str(name))):
            yield from _column_paths(node.node, key, (name, *path))
        case nodes.Call(node=nodes.Getattr(node=nodes.Getattr() | nodes.Getitem() as owner)):  # A method is no field.
            for child in (owner, *node.iter_child_nodes(exclude=("node",))):
                yield from _column_paths(child, key)
        case _:
            for child in node.iter_child_nodes():
                yield from _column_paths(child, key)


def _containers(tree: nodes.Template) -> Iterator[nodes.Node]:
    """Yields each `columns.NAME` that a template loops over, indexes by a number, or calls a dict's method on."""
    for node in tree.find_all((nodes.For, nodes.Getitem, nodes.Call)):
        match node:
            case (
                nodes.For(iter=owner)
                | nodes.Getitem(node=owner, arg=nodes.Const(value=int()) | nodes.Neg())
                | nodes.Call(node=nodes.Getattr(node=owner, attr="items" | "keys" | "values" | "get"))
            ) if isinstance(owner, nodes.Getattr | nodes.Getitem) and isinstance(owner.node, nodes.Name):
                yield owner


def _outline(tree: nodes.Template, trusted: set[str]) -> str:
    """Returns a template's own text, from all of its branches, with a placeholder for each value that it writes."""

    def written(node: nodes.Node) -> str:
        match node:
            case nodes.TemplateData(data=text) | nodes.Const(value=text):
                return str(text)
            case nodes.Output() | nodes.Concat() | nodes.Add():
                return "".join(map(written, node.iter_child_nodes()))
            case nodes.Name(name=name) if name in trusted:
                return TRUSTED
        return UNTRUSTED

    return "".join(map(written, tree.find_all(nodes.Output)))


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


def _turn_text(turn: Message) -> str:
    return "\n".join(filter(None, [inline_reasoning(turn), *call_texts(turn)]))
