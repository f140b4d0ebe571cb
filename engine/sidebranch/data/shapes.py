"""Detects a record's dataset format, such as Alpaca or ShareGPT, and extracts its prompt and responses.

A dataset format is called a shape here. To add one, write a function that turns a `Match` into `Texts`, and list it in
`SHAPES` at the end of this file. `--field`, CSV header detection and `eval` all take their field names from that list.
"""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

from sidebranch.data import turns
from sidebranch.data.cells import decode_cell, decode_if_chat, decode_if_nested
from sidebranch.data.record import Record, as_written, list_fields
from sidebranch.errors import InputError
from sidebranch.text.chats import Chat, as_chat, as_response, is_one, is_one_response, split_last_turn
from sidebranch.text.steps import turn_of_steps
from sidebranch.text.variables import is_missing_value

MAX_CANDIDATES = 1 << 16
_ROLES = ("chosen", "rejected")
_PROMPT_NAME = re.compile("prompt|question|query|instruction|input|problem|context|message|conversation|system|history")
_OTHER_NAME = re.compile(r"chosen|rejected|score|^sidebranch_|^(id|subset|source|domain|tools|chat_template_kwargs)$")
# Matches text that looks like prose: it has two words, or any non-ASCII letter, since some languages use no spaces.
_PROSE = re.compile(r"\S\s+\S|[^\x00-\x7f]")


@dataclass(frozen=True, slots=True)
class ResponseField:
    """One field of a dataset record that holds a response or a list of responses, such as `chosen`."""

    # One of "response", "responses", "chosen" or "rejected". It decides the output field, such as `score_chosen`.
    role: str
    name: str  # the field's name in its dataset format, such as "completion" or "response_a"
    given: Any  # the field's value before it was converted to chats
    responses: list[Chat]
    is_list: bool = False

    @property
    def labels(self) -> list[str]:
        """The name of each response in error messages and printed tables, such as "chosen" or "responses[2]"."""
        return [f"{self.name}[{index}]" for index in range(len(self.responses))] if self.is_list else [self.name]


@dataclass(frozen=True, slots=True)
class Texts:
    """The prompt and the responses that were extracted from one dataset record."""

    prompt: Chat  # empty if the record has no prompt and the reward does not need one
    response_fields: list[ResponseField]
    # Whether the dataset labels the two responses as equally good. The first is then treated as `chosen`.
    is_draw: bool = False
    # Tool schemas that this dataset format stores in its own way. If not None, they override the `tools` field.
    tools: Any = None


@dataclass(frozen=True, slots=True)
class Match:
    """A record whose fields match a dataset format. It is the argument of that format's parsing function."""

    record: Record
    names: tuple[str, ...]  # the fields that hold responses in this format, such as ("chosen", "rejected")
    # the values of the record's prompt and response fields, keyed by name after `--field` renaming
    values: dict[str, Any]
    needs_prompt: bool


@dataclass(frozen=True)
class Shape:
    # Lower-case field names. A record that has all of these fields is taken to be in this dataset format.
    response_fields: tuple[str, ...]
    read: Callable[[Match], Texts]
    other_fields: tuple[str, ...] = ()  # any other fields that `read` uses, such as "label", not counting "prompt"


def find_texts(record: Record, needs_prompt: bool = True) -> Texts:
    """Extracts a record's prompt and responses, using the first dataset format in `SHAPES` that matches its fields.

    The common fields (`response`, `completion`, `responses`, `chosen` and `rejected`) take priority, and must not be
    mixed: a record with both `response` and `chosen` is rejected.
    """
    _check_not_by_column(record)
    values = _without_missing(record.find("prompt", *RESPONSE_FIELDS), record.is_table)
    standard = tuple(name for name in STANDARD_FIELDS if name in values)
    for shape in SHAPES:
        names = shape.response_fields
        if standard == names if standard else values.keys() >= set(names):
            return _with_system(shape.read(Match(record, names, values, needs_prompt)), record)
    raise _unknown_shape(record)


def has_responses(record: Record) -> bool:
    """Returns whether a record holds any response text. A record given to `eval --scored` may hold only scores."""
    names = {name for name, value in record.find(*RESPONSE_FIELDS).items() if not is_missing_value(value)}
    return bool(names & set(STANDARD_FIELDS)) or any(names >= pair for pair in PAIRED_FIELDS)


def _with_system(texts: Texts, record: Record) -> Texts:
    """Prepends the record's `system` field to the prompt, unless the prompt is templated text that already has it."""
    system = record.find("system").get("system")
    if not texts.prompt or (isinstance(system, str) and _holds_system(texts.prompt[0].get("content") or "", system)):
        return texts
    return replace(texts, prompt=turns.with_system(texts.prompt, system)) if turns.is_filled(system) else texts


def _holds_system(text: str, system: str) -> bool:
    """Returns whether a templated prompt already contains the system message.

    The message must start a line or follow a role header, so a prompt that merely quotes it does not count.
    """
    pieces = pairwise(text.split(system.strip()) if system.strip() else ())
    return any(before.rstrip(" ")[-1:] in "\n>]:" and not after[:1].isalnum() for before, after in pieces)


def _without_missing(values: dict[str, Any], is_table: bool) -> dict[str, Any]:
    """Drops the fields that have no value, so that they do not affect which dataset format is detected.

    A table that mixes formats has all formats' columns, and each record leaves the unused ones null.

    In CSV, an empty cell may be a missing value or an empty text. It counts as missing if it is `conversations`, if
    both responses of a pair are empty, or if it is `response` or `completion` and another of `STANDARD_FIELDS` is
    filled. An empty prompt counts as missing if the response is empty too, or if `chosen` and `rejected` are hh-rlhf
    transcripts.
    """
    if all(is_missing_value(values.get(name)) for name in RESPONSE_FIELDS):
        return values
    values = {name: value for name, value in values.items() if not is_missing_value(value)}
    if is_table and any(values.get(name) for name in RESPONSE_FIELDS):
        groups = [*PAIRED_FIELDS, {"conversations"}, {"prompt", "response"}, {"prompt", "completion"}]
        groups += [{"prompt"}] if _are_transcripts(values) else []
        groups += [{"response"}, {"completion"}] if any(map(values.get, STANDARD_FIELDS)) else []
        empty = {name for group in groups if all(values.get(name) == "" for name in group) for name in group}
        return {name: value for name, value in values.items() if name not in empty}
    return values


def _are_transcripts(values: dict[str, Any]) -> bool:
    return all(isinstance(text := values.get(name), str) and turns.SPEAKER.match(text) for name in _ROLES)


def _check_not_by_column(record: Record) -> None:
    """Refuses pandas' default JSON, in which one object holds the whole table, by column and row number."""
    columns = list(record.fields.values())
    is_numbered = all(isinstance(column, dict) and column and all(map(str.isdigit, column)) for column in columns)
    if len(columns) > 1 and is_numbered and not record.nested:
        raise InputError("holds a whole table by columns; with pandas, save it by to_json(orient='records')")


def _unknown_shape(record: Record) -> InputError:
    return InputError(
        "needs prompt with exactly one of response, responses, or chosen and rejected; or else messages. Map "
        "other names with --field, as in prompt=question. "
        f"It has: {list_fields(record.fields)}"
    )


def _as_prompt(value: Any, name: str) -> Chat:
    return as_chat(turns.from_sharegpt(as_written(value), name), "user", name)


def _find_prompt(match: Match) -> Chat:
    if match.values.get("prompt") is not None or (match.needs_prompt and match.record.find("prompt")):
        return _as_prompt(match.values.get("prompt"), "prompt")
    if match.needs_prompt:
        raise _unknown_shape(match.record)
    return []


def _read_prompted(match: Match) -> Texts:
    """Parses the simplest format: a `prompt` field, and fields that each hold one response or a list of responses."""
    return _read_after(_find_prompt(match), match)


def _read_after(prompt: Chat, match: Match) -> Texts:
    return Texts(prompt, [_read_responses(name, match.values[name], prompt) for name in match.names])


def _read_responses(name: str, given: Any, prompt: Chat) -> ResponseField:
    role = "response" if name in ("completion", "output") else name
    is_list = isinstance(given, list) and not (is_one_response if role == "responses" else is_one)(given)
    if role == "responses" and not is_list:
        raise InputError(
            "responses must be a list of strings or of chats; for one string, or one chat of messages, use response. "
            "For a list of objects, name their text, as in --field 'responses=samples[].text'"
        )
    if is_list and len(given) > MAX_CANDIDATES:
        raise InputError(f"{name} has {len(given):,} responses; the limit is {MAX_CANDIDATES:,}")
    if is_list and not given:
        raise InputError(f"{name} is an empty list")
    if role == "response" and is_list:
        raise InputError(f"{name} must be one string or chat; for several, use responses")
    values = {f"{name}[{index}]": value for index, value in enumerate(given)} if is_list else {name: given}
    responses = [_as_response(value, prompt, label) for label, value in values.items()]
    return ResponseField(role, name, given, responses, is_list)


def _as_response(value: Any, prompt: Chat, name: str) -> Chat:
    return as_response(turns.from_sharegpt(as_written(value), name), prompt, name)


def _read_pair(match: Match) -> Texts:
    """Parses a preference pair. The prompt is a separate field, or is repeated at the start of both responses."""
    chosen, rejected = (match.values[name] for name in _ROLES)
    if chats := _whole_chats(match.values):
        fork = _find_fork(*chats)
        return _split_pair(chats[0][:fork], [chat[fork:] for chat in chats])
    if turns.is_filled(match.values.get("prompt")):
        return _read_prompted(match)
    if turns.is_filled(match.values.get("conversations")):
        return _read_sharegpt(match)
    instruction = match.record.find("instruction").get("instruction")
    if turns.is_filled(instruction) or (instruction == "" and "prompt" not in match.values):
        return _read_alpaca(match)
    is_implicit = isinstance(chosen, str) and isinstance(rejected, str) and not match.record.find("prompt")
    if not is_implicit or not match.needs_prompt:
        return _read_prompted(match)
    _check_no_other_prompt(match.record)
    end = _find_common_start(chosen, rejected)
    responses = [as_chat(text[end:], "assistant", "") for text in (chosen, rejected)]
    return _split_pair(as_chat(chosen[:end], "user", ""), responses)


def _read_message_pair(match: Match) -> Texts:
    """Reads LLaMA-Factory's `chosen_messages` and `rejected_messages`, which each hold a prompt and a response."""
    chosen, rejected = (_as_prompt(decode_cell(name, match.values[name]), name) for name in match.names)
    fork = _find_fork(chosen, rejected)
    fields = [
        ResponseField(role, name, chat[fork:], [chat[fork:]])
        for role, name, chat in zip(_ROLES, match.names, (chosen, rejected), strict=True)
    ]
    return Texts(chosen[:fork], fields)


def _split_pair(prompt: Chat, responses: list[Chat]) -> Texts:
    return Texts(
        prompt, [ResponseField(name, name, chat, [chat]) for name, chat in zip(_ROLES, responses, strict=True)]
    )


def _whole_chats(values: dict[str, Any]) -> list[Chat] | None:
    """Returns `chosen` and `rejected` as chats if each holds a whole conversation with its prompt, or else None.

    A conversation is a list of messages, or an hh-rlhf transcript ("Human: ... Assistant: ...").
    """
    pair = {name: values[name] for name in _ROLES}
    if all(isinstance(value, str) for value in pair.values()):
        is_transcript = "prompt" not in values and _are_transcripts(values)
        return list(map(turns.from_transcript, pair.values())) if is_transcript else None
    if not all(isinstance(value, list) and is_one(value) for value in pair.values()):
        return None
    chats = [as_chat(turns.from_sharegpt(value, name), "assistant", name) for name, value in pair.items()]
    return chats if all(chat[0]["role"] != "assistant" for chat in chats) else None


def _ordered_pair(prompt: Chat, values: dict[str, Any], best_first: tuple[str, ...]) -> Texts:
    fields = [
        ResponseField(role, name, values[name], [_as_response(values[name], prompt, name)])
        for role, name in zip(_ROLES, best_first, strict=True)
    ]
    return Texts(prompt, fields)


def _find_labelled(match: Match, prompt_name: str, label_name: str | None = None) -> tuple[Any, Any]:
    """Returns the values of the fields `prompt_name` and `label_name`. A field named `prompt` is accepted too."""
    values = match.record.find(prompt_name, "prompt", *filter(None, [label_name]))
    has_prompt = bool(values.keys() & {prompt_name, "prompt"})
    if (match.needs_prompt and not has_prompt) or (label_name and label_name not in values):
        needed = " and ".join(filter(None, [prompt_name, label_name]))
        raise InputError(f"with {' and '.join(match.names)}, it needs {needed}")
    prompt = None if match.record.maps("prompt") else values.get(prompt_name)
    return values.get("prompt") if prompt is None else prompt, values.get(label_name or "")


def _optional_prompt(value: Any, name: str, match: Match) -> Chat:
    return [] if value is None and not match.needs_prompt else _as_prompt(value, name)


def _read_labelled_pair(prompt_name: str, labels: tuple[str, str], match: Match) -> Texts:
    """Parses a record with two responses and a `label` field that says which is better.

    `labels` gives the two allowed values, such as ("A>B", "B>A"). The first value means that the first response wins.
    """
    prompt, given = _find_labelled(match, prompt_name, "label")
    label = "".join(str(as_written(given)).upper().split()).replace(",", ".").removesuffix(".0")
    if label not in labels:
        raise InputError(f"unknown label {given!r:.40}; it must be {' or '.join(labels)}")
    best_first = match.names if label == labels[0] else match.names[::-1]
    return _ordered_pair(_optional_prompt(prompt, prompt_name, match), match.values, best_first)


def _read_helpsteer(prompt_name: str, label_name: str, match: Match) -> Texts:
    """Parses a HelpSteer record: two responses and a number, which is negative if the first is better, 0 for a tie."""
    prompt, given = _find_labelled(match, prompt_name, label_name)
    try:
        preference = float(str(given).replace("\N{MINUS SIGN}", "-").replace(",", "."))  # Only its sign matters.
    except ValueError:
        preference = math.nan
    if not math.isfinite(preference):
        raise InputError(f"{label_name} must be a number, below 0 if {match.names[0]} is better, not {given!r:.40}")
    prompt = _optional_prompt(turns.from_helpsteer(decode_if_chat(prompt_name, prompt)), prompt_name, match)
    texts = _ordered_pair(prompt, match.values, match.names[::-1] if preference > 0 else match.names)
    return replace(texts, is_draw=preference == 0)


def _read_openai(match: Match) -> Texts:
    """Reads OpenAI's preference files, whose `input` is a request with messages and tools."""
    given, _ = _find_labelled(match, "input")
    request = decode_if_nested(given)
    if isinstance(given, str) and given.lstrip().startswith("{") and "messages" in given:
        request = decode_cell("input", given)
    if not isinstance(request, dict) or "messages" not in request:
        request = {"messages": decode_if_chat("input", given)}
    prompt = _optional_prompt(request["messages"], "input.messages", match)
    values = {name: decode_if_chat(name, match.values[name]) for name in match.names}
    return replace(_ordered_pair(prompt, values, match.names), tools=request.get("tools") or None)


def _read_steps(match: Match) -> Texts:
    """Parses a ProcessBench record, whose response is a maths solution given as a list of reasoning steps."""
    steps = decode_cell("steps", given := match.values["steps"])
    if not (isinstance(steps, list) and steps and all(isinstance(as_written(step), str) for step in steps)):
        raise InputError(f"steps must be a list of texts, with at least one, not {steps!r:.40}")
    prompt = _optional_prompt(_find_labelled(match, "problem")[0], "problem", match)
    return Texts(prompt, [ResponseField("response", "steps", given, [[turn_of_steps(list(map(as_written, steps)))]])])


def _read_messages(match: Match) -> Texts:
    """Parses a record whose `messages` field holds a whole chat. The last turn is the response to score."""
    return _split_messages(turns.from_sharegpt(match.values["messages"], "messages"))


def _split_messages(chat: Any) -> Texts:
    prompt, response = split_last_turn(chat)
    return Texts(prompt, [ResponseField("response", "response", response, [response])])


def _read_sharegpt(match: Match) -> Texts:
    """Parses a ShareGPT record.

    If the record has `chosen` and `rejected`, its `conversations` field is the prompt. Otherwise the last turn of
    `conversations` is the response.
    """
    chat = _as_prompt(decode_cell("conversations", match.values["conversations"]), "conversations")
    if match.names != _ROLES:
        if len(chat) < 2 or chat[-1]["role"] != "assistant":
            raise InputError("conversations must hold a prompt, and end in a turn from gpt")
        return _with_llama_factory_fields(_split_messages(chat), match.record)
    if chat[-1]["role"] == "assistant":
        raise InputError("conversations ends in a turn from gpt, but with chosen and rejected it is only the prompt")
    return _with_llama_factory_fields(_read_after(chat, match), match.record)


def _read_alpaca(match: Match) -> Texts:
    fields = match.record.find("instruction", "input", "history")
    if "instruction" not in fields or match.record.maps("prompt"):
        return _read_prompted(match)
    return _with_llama_factory_fields(_read_after(turns.from_alpaca(fields), match), match.record)


def _with_llama_factory_fields(texts: Texts, record: Record) -> Texts:
    fields = record.find("system", "tools")
    prompt = turns.with_system(texts.prompt, fields.get("system"))
    return replace(texts, prompt=prompt, tools=turns.wrapped_tools(fields.get("tools")))


_read_judgebench = partial(_read_labelled_pair, "question", ("A>B", "B>A"))
_read_llmbar = partial(_read_labelled_pair, "input", ("1", "2"))
_read_helpsteer2 = partial(_read_helpsteer, "prompt", "preference_strength")
_read_helpsteer3 = partial(_read_helpsteer, "context", "overall_preference")

STANDARD_FIELDS = ("response", "completion", "responses", "chosen", "rejected")
# The supported dataset formats. The first one that matches a record is used, so add new formats at the end, where they
# cannot change how existing files are read.
SHAPES = (
    Shape(("response",), _read_prompted),
    Shape(("completion",), _read_prompted),
    Shape(("responses",), _read_prompted),
    Shape(("chosen", "rejected"), _read_pair),
    Shape(("response_a", "response_b"), _read_judgebench, ("question", "label")),
    Shape(("output_1", "output_2"), _read_llmbar, ("input", "label")),
    Shape(("messages",), _read_messages),
    Shape(("preferred_output", "non_preferred_output"), _read_openai, ("input",)),
    Shape(("response1", "response2"), _read_helpsteer3, ("context", "overall_preference")),
    Shape(("response_1", "response_2"), _read_helpsteer2, ("preference_strength",)),
    Shape(("conversations",), _read_sharegpt, ("system",)),
    Shape(("output",), _read_alpaca, ("instruction", "input", "history", "system")),
    Shape(("steps",), _read_steps, ("problem", "label")),
    Shape(("chosen_messages", "rejected_messages"), _read_message_pair),
)
RESPONSE_FIELDS = tuple(dict.fromkeys(name for shape in SHAPES for name in shape.response_fields))
PAIRED_FIELDS = [set(shape.response_fields) for shape in SHAPES if len(shape.response_fields) > 1]


def _find_fork(chosen: Chat, rejected: Chat) -> int:
    """Returns how many leading messages of two whole chats form their shared prompt.

    The responses start at the last assistant message before which the two chats are identical.
    """
    fork = 0
    for index, (first, second) in enumerate(zip(chosen, rejected, strict=False)):
        fork = index if first["role"] == second["role"] == "assistant" else fork
        if first != second:
            break
    if not fork:
        raise InputError("chosen and rejected must share their prompt, and then each have an assistant turn")
    return fork


def _find_common_start(chosen: str, rejected: str) -> int:
    """Returns the length of the prompt, for a pair whose two strings each hold the prompt followed by a response.

    The prompt is the strings' common prefix, cut back to its last white space. As in TRL, a final space belongs to the
    response.
    """
    common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    end = len(common) - next((count for count, letter in enumerate(reversed(common)) if letter.isspace()), len(common))
    if not common[:end].strip():
        raise InputError(
            "needs prompt, since chosen and rejected do not start with the same words. Map another name with --field, "
            "as in prompt=question"
        )
    return end - (common[end - 1] == " ")


def _check_no_other_prompt(record: Record) -> None:
    """Raises if some other field of a preference pair looks like its prompt.

    Without a `prompt` field, the common prefix of `chosen` and `rejected` is taken as the prompt. That would be wrong
    if the real prompt were in another field, and the two responses merely started with the same words.
    """
    mapped = {key for _, key in record.keys("chosen", "rejected")}
    for key, value in record.fields.items():
        name = key.strip().lower()
        if key in mapped or _OTHER_NAME.search(name):
            continue
        if _contains_match(
            value, re.compile(r"\S") if _PROMPT_NAME.search(name) and not name.endswith("id") else _PROSE
        ):
            raise InputError(
                f"needs prompt, and its field {key!r} could be that. If so, pass --field prompt={key}; "
                "if chosen and rejected each start with the prompt, remove that field"
            )


def _contains_match(value: Any, pattern: re.Pattern[str]) -> bool:
    if isinstance(value, dict | list):
        return any(_contains_match(item, pattern) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(pattern.search(value))
