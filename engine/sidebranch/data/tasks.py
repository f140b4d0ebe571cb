"""What a record asks to have scored, and which fields it gains."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sidebranch.data.cells import decode_if_nested
from sidebranch.data.ranking import ranking
from sidebranch.data.record import Record, as_written
from sidebranch.data.shapes import ResponseField, find_texts
from sidebranch.errors import InputError
from sidebranch.text.chats import Chat, Turns
from sidebranch.text.variables import VARIABLE_COLUMNS

_SCORE_FIELDS = {"response": "score", "responses": "scores", "chosen": "score_chosen", "rejected": "score_rejected"}
ERROR_FIELD = "sidebranch_error"
ADDED_FIELDS = {
    *(name + ending for name in _SCORE_FIELDS.values() for ending in ("", "_explanation")),
    "ranking",
    "best",
    "meetings",
    ERROR_FIELD,
}


@dataclass(frozen=True)
class OutputOptions:
    """Which fields an output record gains beside its scores, and whether they may replace existing ones."""

    rerank: bool = False
    explain: bool = False
    overwrite: bool = False
    group_by: str | None = None  # Rows are ranked among those that have an equal value there.
    vote: bool = False
    as_pairs: bool = False  # A record is replaced by its best and its worst response.
    min_margin: float | None = None


@dataclass(frozen=True)
class Vote:
    weights: Mapping[str, float]  # of each final answer, from the most to the least
    best: int  # This is the index of the winning answer's top response.


@dataclass(frozen=True, slots=True)
class Task:
    """A record, with the prompt and the responses that were found in it."""

    record: Record
    prompt: Chat  # This is empty if the record has none, and none is needed.
    response_fields: list[ResponseField]
    error: str | None = None  # why it is skipped
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # its tools and chat_template_kwargs
    is_draw: bool = False
    group: int | None = None  # Neighbouring records of one group are scored as if they were one.
    is_scored_in_pairs: bool = False  # Each chosen response is scored with each rejected one, and with no other.

    @property
    def responses(self) -> list[Chat]:
        return [response for field in self.response_fields for response in field.responses]

    @property
    def labels(self) -> list[str]:
        return [label for field in self.response_fields for label in field.labels]


def read_task(record: Record, needs_prompt: bool = True) -> Task:
    """Finds a record's texts and template variables. An error leaves it to the caller to name the record."""
    if record.fault:
        raise InputError(record.fault)
    texts, cells = find_texts(record, needs_prompt), record.find(*VARIABLE_COLUMNS)
    if texts.tools is not None:
        cells["tools"] = texts.tools
    variables = {name: decode_if_nested(cell) for name, cell in cells.items() if cell is not None and cell != ""}
    return Task(record, texts.prompt, texts.response_fields, variables=variables, is_draw=texts.is_draw)


def parse_task(record: Record, options: OutputOptions, skip_bad: bool, needs_prompt: bool = True) -> Task:
    try:
        task = read_task(record, needs_prompt)
    except InputError as error:
        return bad_task(record, f"{record.place}: {error}", skip_bad)
    check_overwrite(task, options)
    return task


def with_prompt(task: Task, skip_bad: bool) -> Task:
    """Reads a task that has no prompt again, now that the reward is loaded and turns out to need one."""
    if task.prompt or task.error:
        return task
    return dataclasses.replace(parse_task(task.record, OutputOptions(overwrite=True), skip_bad), group=task.group)


def bad_task(record: Record, message: str, skip_bad: bool) -> Task:
    """Returns a task that only carries the message. Without `skip_bad`, it raises the message instead."""
    if not skip_bad:
        raise InputError(message) from None
    return Task(record, [], [], message)


def column_values(record: Record, names: Sequence[str]) -> dict[str, Any]:
    """Returns the record's value for each column that a reward needs."""
    fields = record.find(*names)
    if missing := [name for name in names if name not in fields]:
        raise InputError(f"this reward needs the column {missing[0]!r}, but the record has no such field")
    return {name: column_value(fields[name], record.is_table) for name in names}


def column_value(value: Any, is_table: bool) -> Any:
    """In a table, a list of strings holds several right answers. `[1, 2]` stays text, as it may well be one answer.

    The cell's text stays among them, since the one right answer may be that list, as a program prints it.
    """
    listed = decode_if_nested(value) if is_table else None
    if isinstance(listed, list) and listed and all(isinstance(item, str) for item in listed):
        return [*listed, value]
    return list(map(as_written, value)) if isinstance(value, list) else as_written(value)


def as_given(task: Task) -> tuple[Turns, list[Turns]]:
    """Returns the prompt and the responses. Each is a text where the record has one, and otherwise a chat."""
    given = (item for field in task.response_fields for item in (field.given if field.is_list else [field.given]))
    responses = [
        text if isinstance(text := as_written(item), str) else chat
        for item, chat in zip(given, task.responses, strict=True)
    ]
    is_text = len(task.prompt) == 1 and not isinstance(task.record.find("prompt").get("prompt"), list)
    is_text = is_text and (all(isinstance(each, str) for each in responses) or bool(task.record.find("prompt")))
    if task.prompt and not is_text:  # As in TRL, a chat's responses are chats.
        return task.prompt, list(task.responses)
    return task.prompt[0]["content"] if task.prompt else "", responses


def other_fields(task: Task) -> dict[str, Any]:
    """Returns the record's fields, without its prompt and its responses."""
    names = ("prompt", *(field.name for field in task.response_fields))
    texts = {key for _, key in task.record.keys(*names)}
    return {key: value for key, value in task.record.fields.items() if key not in texts}


def check_overwrite(task: Task, options: OutputOptions) -> None:
    """Refuses a record that already has a field that it would gain, unless the options allow that."""
    placeholders = [0.0] * len(task.responses)
    taken = task.record.fields.keys() & _added_fields(task, placeholders, placeholders, options, 0, Vote({}, 0)).keys()
    if taken and not (options.overwrite or options.as_pairs):
        raise InputError(
            f"{task.record.place}: already has {', '.join(sorted(taken))}; pass --overwrite-fields to replace"
        )


def output_record(
    task: Task,
    scores: Sequence[float],
    explanations: Sequence[Any],
    options: OutputOptions,
    rank: int | None = None,
    vote: Vote | None = None,
) -> dict[str, Any]:
    """Returns the input record with its new fields, and without any from an earlier run that those contradict."""
    fields = task.record.fields
    if task.error:
        asked = {name for name, is_asked in (("rank", options.group_by), ("votes", options.vote)) if is_asked}
        stale = ADDED_FIELDS | asked if options.overwrite else set()
        return {name: value for name, value in fields.items() if name not in stale} | {ERROR_FIELD: task.error}
    added = _added_fields(task, scores, explanations, options, rank, vote)
    stale = {ERROR_FIELD, *(f"{name}_explanation" for name in fields.keys() & added.keys())}
    if "score_chosen" in fields.keys() & added.keys() and isinstance(fields.get("meetings"), list):
        stale.add("meetings")  # `eval --scored` would read them in place of the new scores.
    if "best" in fields.keys() & added.keys() and isinstance(fields.get("votes"), dict):
        stale.add("votes")
    return {name: value for name, value in fields.items() if name not in stale} | added


def _added_fields(
    task: Task,
    scores: Sequence[float],
    explanations: Sequence[Any],
    options: OutputOptions,
    rank: int | None,
    vote: Vote | None,
) -> dict[str, Any]:
    added: dict[str, Any] = {}
    for field, span in _spans(task):
        name, values = _SCORE_FIELDS[field.role], list(scores[span])
        added[name] = values if field.is_list else values[0]
        was_ranked = options.overwrite and {"scores", "ranking", "best"} <= task.record.fields.keys()
        if field.role == "responses" and (options.rerank or was_ranked):
            added["ranking"] = ranking(values)
            added["best"] = field.given[vote.best if vote else added["ranking"][0]]
            added |= {"votes": vote.weights} if vote and options.vote else {}
        if options.group_by:
            added["rank"] = rank
        if options.explain:
            added[f"{name}_explanation"] = list(explanations[span]) if field.is_list else explanations[span][0]
    return added


def _spans(task: Task) -> Iterator[tuple[ResponseField, slice]]:
    """Yields each response field, with where its responses lie among the task's."""
    start = 0
    for field in task.response_fields:
        yield field, slice(start, start := start + len(field.responses))
