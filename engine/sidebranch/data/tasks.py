"""Turns an input record into a scoring task, and builds its output record with the scores added."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sidebranch.data.cells import decode_cell, decode_if_nested
from sidebranch.data.record import Record, as_written
from sidebranch.data.shapes import ResponseField, find_texts
from sidebranch.data.turns import MEDIA_FIELDS, is_filled
from sidebranch.errors import InputError
from sidebranch.text.chats import Chat, Turns
from sidebranch.text.variables import VARIABLE_COLUMNS

_SCORE_FIELDS = {"response": "score", "responses": "scores", "chosen": "score_chosen", "rejected": "score_rejected"}
_DERIVED_FIELDS = {"score": ("rank",), "scores": ("ranking", "best", "votes"), "score_chosen": ("meetings",)}
_TURN_FIELDS = {
    name: "turn_scores" + name.removeprefix("scores").removeprefix("score") for name in _SCORE_FIELDS.values()
}
_DERIVED_TYPES: dict[str, type] = {"votes": dict, "meetings": list, **dict.fromkeys(_TURN_FIELDS.values(), list)}
ERROR_FIELD = "sidebranch_error"
ADDED_FIELDS = {
    *(name + ending for name in _SCORE_FIELDS.values() for ending in ("", "_explanation")),
    *_TURN_FIELDS.values(),
    "ranking",
    "best",
    "meetings",
    ERROR_FIELD,
}
REPLACED_FIELDS = ADDED_FIELDS | {"votes", "rank"}  # the fields whose values the output may change


@dataclass(frozen=True)
class OutputOptions:
    """Which fields an output record gains beside its scores, and whether they may replace existing ones."""

    rerank: bool = False
    explain: bool = False
    overwrite: bool = False
    group_by: str | None = None  # Rows are ranked among those that have an equal value in this field.
    vote: bool = False
    as_pairs: bool = False  # A record is replaced by its best and its worst response.
    min_margin: float | None = None
    turns: bool = False


@dataclass(frozen=True)
class Vote:
    weights: Mapping[str, float]  # each final answer's total weight in the vote, largest first
    best: int  # the index of the winning answer's top response


@dataclass(frozen=True, slots=True)
class Task:
    """A record, with the prompt and the responses that were found in it."""

    record: Record
    prompt: Chat  # empty if the record has none, and none is needed
    response_fields: list[ResponseField]
    error: str | None = None  # why the record is skipped
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # its tools and chat_template_kwargs
    is_draw: bool = False
    group: int | None = None  # Consecutive records with the same group number are scored together, like one record.
    is_scored_in_pairs: bool = False  # Each chosen response is scored with each rejected one, and with no other.

    @property
    def responses(self) -> list[Chat]:
        return [response for field in self.response_fields for response in field.responses]

    @property
    def labels(self) -> list[str]:
        return [label for field in self.response_fields for label in field.labels]


def read_task(record: Record, needs_prompt: bool = True) -> Task:
    """Finds a record's texts and template variables. Errors omit the record's location, which the caller adds."""
    if record.fault:
        raise InputError(record.fault)
    texts = find_texts(record, needs_prompt)
    cells = record.find(*VARIABLE_COLUMNS)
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


def for_reward(
    task: Task, reads_prompt: bool, columns: Collection[str], golds: Collection[str], skip_bad: bool
) -> Task:
    """Applies the checks that depend on the reward, once the reward is loaded.

    If the reward reads prompts and the task has none, the record is parsed again with a prompt required.
    """
    if task.error:
        return task
    try:
        check_variables_decoded(task)
        for name in golds:
            check_gold(task.record, name)
        if reads_prompt:
            check_no_media(task.record, columns)
            return task if task.prompt else dataclasses.replace(read_task(task.record), group=task.group)
    except InputError as error:
        return dataclasses.replace(bad_task(task.record, f"{task.record.place}: {error}", skip_bad), group=task.group)
    return task


def check_variables_decoded(task: Task) -> None:
    """Raises the decoding error of a variable that starts like JSON, but is still text because it did not parse."""
    for name, cell in task.variables.items():
        if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
            decode_cell(name, cell)


def check_no_media(record: Record, columns: Collection[str] = ()) -> None:
    """Refuses a record with images, video or audio, unless the reward is a function that reads that column."""
    for name, value in record.find(*MEDIA_FIELDS).items():
        if name not in map(str.lower, columns) and is_filled(decode_if_nested(value)):
            raise InputError(
                f"has {name}, but only text can be scored; to score it without, pass --field \"{name}=''\""
            )


def check_gold(record: Record, name: str) -> None:
    """Rejects a reference answer such as `[4, 5]` in a CSV cell, since it may be two answers or one interval."""
    if not record.is_table:
        return
    for _, key in record.keys(name):
        items = decode_if_nested(cell := record.fields[key])
        if isinstance(cell, str) and isinstance(items, list) and any(isinstance(item, int | float) for item in items):
            raise InputError(
                f"its {key} {cell!r:.40} may be one answer or several; pass --field '{name}=[{key}]' if each cell is "
                f"one, or --field '{name}={key}[]' if each lists several"
            )


def bad_task(record: Record, message: str, skip_bad: bool) -> Task:
    """Returns a skipped task with `message` as its error. Without `skip_bad`, raises the error instead."""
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
    """Converts a field's value into the column value that a reward receives, such as a reference answer.

    A CSV cell that lists strings gives several right answers. The cell's own text is added to them, since the right
    answer may be that list as a program prints it. `[1, 2]` stays text, since it may well be one answer.
    """
    listed = decode_if_nested(value) if is_table and isinstance(value, str) else None
    if isinstance(listed, list) and listed and all(isinstance(item, str) for item in listed):
        return [*listed, value]
    return list(map(as_written, value)) if isinstance(value, list) else as_written(value)


def as_given(task: Task) -> tuple[Turns, list[Turns]]:
    """Returns the prompt and the responses in the record's own form: strings where it has strings, otherwise chats."""
    given = (item for field in task.response_fields for item in (field.given if field.is_list else [field.given]))
    responses = [
        text if isinstance(text := as_written(item), str) else chat
        for item, chat in zip(given, task.responses, strict=True)
    ]
    written = task.record.find("prompt").get("prompt")
    if isinstance(written, str) and task.prompt[1:] == [{"role": "user", "content": written}]:
        # The prompt is a chat only because `system` was added, so the responses stay strings.
        return task.prompt, responses
    is_text = len(task.prompt) == 1 and not isinstance(written, list)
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
    """Rejects a record that already has a field that scoring would add, unless the options allow overwriting."""
    placeholders = [0.0] * len(task.responses)
    added = _added_fields(task, placeholders, placeholders, options, 0, Vote({}, 0), placeholders)
    taken = task.record.fields.keys() & added.keys()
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
    turn_scores: Sequence[Any] = (),
) -> dict[str, Any]:
    """Returns the input record with the new score fields added, and with an earlier run's stale fields removed."""
    fields = task.record.fields
    if task.error:
        added: dict[str, Any] = {ERROR_FIELD: task.error}
        stale = _made_from(ADDED_FIELDS, fields) | ADDED_FIELDS if options.overwrite else set()
    else:
        added = _added_fields(task, scores, explanations, options, rank, vote, turn_scores)
        stale = _made_from(added.keys(), fields) | {ERROR_FIELD}
    return {name: value for name, value in fields.items() if name not in stale} | added


def _made_from(replaced: Collection[str], fields: Mapping[str, Any]) -> set[str]:
    """Returns the fields that an earlier run derived from the scores that are replaced.

    A field such as `rank` or `votes` is taken to be the user's own, and kept, if the record has no old scores or if the
    field's type is not the one that sidebranch writes.
    """
    old = [name for name in _SCORE_FIELDS.values() if name in replaced and name in fields]
    derived = [name for scores in old for name in (f"{scores}_explanation", *_DERIVED_FIELDS.get(scores, ()))]
    derived += [_TURN_FIELDS[scores] for scores in old]
    return {
        name for name in derived if isinstance(decode_if_nested(fields.get(name)), _DERIVED_TYPES.get(name, object))
    }


def _added_fields(
    task: Task,
    scores: Sequence[float],
    explanations: Sequence[Any],
    options: OutputOptions,
    rank: int | None,
    vote: Vote | None,
    turn_scores: Sequence[Any],
) -> dict[str, Any]:
    added: dict[str, Any] = {}
    for field, span in _spans(task):
        name = _SCORE_FIELDS[field.role]
        values = list(scores[span])
        added[name] = values if field.is_list else values[0]
        if options.turns:
            added[_TURN_FIELDS[name]] = list(turn_scores[span]) if field.is_list else turn_scores[span][0]
        if field.role == "responses" and options.rerank:
            added["ranking"] = ranking(values)
            added["best"] = field.given[vote.best if vote else added["ranking"][0]]
            added |= {"votes": vote.weights} if vote and options.vote else {}
        if options.group_by:
            added["rank"] = rank
        if options.explain:
            added[f"{name}_explanation"] = list(explanations[span]) if field.is_list else explanations[span][0]
    return added


def scores_in(output: Mapping[str, Any], task: Task) -> list[float] | None:
    """Returns the scores that an output record has for the task's responses, or None if it lacks any."""
    found = [output.get(_SCORE_FIELDS[field.role]) for field in task.response_fields]
    scores: list[Any] = [score for value in found for score in (value if isinstance(value, list) else [value])]
    is_whole = len(scores) == len(task.responses) and all(isinstance(score, int | float) for score in scores)
    return scores if is_whole else None


def _spans(task: Task) -> Iterator[tuple[ResponseField, slice]]:
    """Yields each response field, with the slice of `task.responses` that holds its responses."""
    start = 0
    for field in task.response_fields:
        yield field, slice(start, start := start + len(field.responses))


def ranking(scores: Sequence[float]) -> list[int]:
    """Returns the scores' indices, best first, with ties in their given order."""
    return sorted(range(len(scores)), key=lambda index: -scores[index])
