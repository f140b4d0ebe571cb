"""Parses an input record into a `Task` (its prompt and responses), and builds the output record with the scores."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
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
_MARKED_ERROR = re.compile(r"\[.+?\] ")  # A job with `--score-field NAME` starts its line of that field with [NAME].
ADDED_FIELDS = {
    *(name + ending for name in _SCORE_FIELDS.values() for ending in ("", "_explanation")),
    *_TURN_FIELDS.values(),
    "ranking",
    "best",
    "meetings",
    ERROR_FIELD,
}
# Scoring writes these fields too, but they hold no plain scores, so `--score-field` may not name them.
RESERVED_FIELDS = (ADDED_FIELDS | {"votes", "rank", "sidebranch_text"}) - set(_SCORE_FIELDS.values())


@dataclass(frozen=True)
class OutputOptions:
    """The flags of the `score` and `rerank` commands that decide which fields each output record has."""

    rerank: bool = False
    explain: bool = False
    overwrite: bool = False
    # `--group-by`: records that have the same value in this field are ranked against each other.
    group_by: str | None = None
    vote: bool = False
    as_pairs: bool = False  # `--as-pairs`: output each record's best and worst response as a preference pair.
    min_margin: float | None = None
    turns: bool = False
    top: int | None = None  # `--top`: only this many of a record's responses, or of a group's rows, get a score.
    score_field: str | None = None  # `--score-field`: the name that takes the place of `score` and `scores`

    def field_for(self, role: str) -> str:
        """Returns the field that gets the scores of a response field with this role."""
        if self.score_field is None:
            return _SCORE_FIELDS[role]
        return f"{self.score_field}_{role}" if role in ("chosen", "rejected") else self.score_field

    @cached_property
    def score_fields(self) -> set[str]:
        return set(map(self.field_for, _SCORE_FIELDS))

    @property
    def added_fields(self) -> set[str]:
        """The fields that this job may add to a record. Those of a job with another `--score-field` are left alone."""
        if self.score_field is None:
            return ADDED_FIELDS
        return {each for name in self.score_fields for each in (name, f"{name}_explanation", _turn_field(name))}

    @property
    def replaced_fields(self) -> set[str]:
        """The input fields that this job may overwrite or remove."""
        return self.added_fields | ADDED_FIELDS | {"votes", "rank"}


@dataclass(frozen=True)
class Vote:
    weights: Mapping[str, float]  # the total vote for each distinct final answer, largest first
    best: int  # the index of the highest-scoring response that gave the winning answer


@dataclass(frozen=True, slots=True)
class Task:
    """One input record that is ready to score: the raw record, and the prompt and responses parsed from it."""

    record: Record
    prompt: Chat  # empty if the record has no prompt and the reward does not need one
    response_fields: list[ResponseField]
    error: str | None = None  # the error message, if the record is bad and `--skip-bad` skips it
    # The record's variables for the chat template: `tools` and `chat_template_kwargs`.
    variables: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_draw: bool = False
    # Consecutive records with the same number here are scored together, as if they were one record's responses.
    group: int | None = None
    # For a pairwise judge: compare each chosen response with each rejected one, but never two chosen or two rejected.
    is_scored_in_pairs: bool = False
    top: int | None = None  # Only this many responses of the record, or of its group, need a score.

    @property
    def responses(self) -> list[Chat]:
        return [response for field in self.response_fields for response in field.responses]

    @property
    def labels(self) -> list[str]:
        return [label for field in self.response_fields for label in field.labels]


def read_task(record: Record, needs_prompt: bool = True) -> Task:
    """Parses a record's prompt, responses and chat-template variables. The caller adds the file and line to errors."""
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
    """Validates a parsed record against what the reward needs, which is known only once the reward has loaded.

    `columns` are the extra fields that the reward reads, and `golds` those among them that hold reference answers. If
    the reward reads prompts and none was found, the record is parsed again with a prompt required.
    """
    if task.error:
        return task
    try:
        check_variables_decoded(task)
        for name in golds:
            check_gold(task.record, name)
        if reads_prompt:
            check_no_media(task.record, columns)
            return task if task.prompt else dataclasses.replace(read_task(task.record), group=task.group, top=task.top)
    except InputError as error:
        return dataclasses.replace(bad_task(task.record, f"{task.record.place}: {error}", skip_bad), group=task.group)
    return task


def check_variables_decoded(task: Task) -> None:
    """Raises if the record's `tools` or `chat_template_kwargs` is a string that looks like JSON but does not parse."""
    for name, cell in task.variables.items():
        if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
            decode_cell(name, cell)


def check_no_media(record: Record, columns: Collection[str] = ()) -> None:
    """Raises if a record has images, video or audio, unless the reward reads that field (it is in `columns`)."""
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
    """Handles a bad record. With `skip_bad`, returns an empty `Task` that carries `message`; otherwise raises."""
    if not skip_bad:
        raise InputError(message) from None
    return Task(record, [], [], message)


def column_values(record: Record, names: Sequence[str]) -> dict[str, Any]:
    """Returns the values of the extra fields that a reward reads, such as `answer`. Raises if one is missing."""
    fields = record.find(*names)
    if missing := [name for name in names if name not in fields]:
        raise InputError(f"this reward needs the column {missing[0]!r}, but the record has no such field")
    return {name: column_value(fields[name], record.is_table) for name in names}


def column_value(value: Any, is_table: bool) -> Any:
    """Converts a record's field, such as a reference answer, into the value that is passed to the reward.

    A CSV cell such as `["a", "b"]` means that either answer is right. The cell's raw text is accepted as an answer too,
    in case the right answer is that printed list. A list of numbers such as `[1, 2]` stays one string, since it may be
    an interval.
    """
    listed = decode_if_nested(value) if is_table and isinstance(value, str) else None
    if isinstance(listed, list) and listed and all(isinstance(item, str) for item in listed):
        return [*listed, value]
    if isinstance(value, list) and value and all(isinstance(item, tuple) for item in value):
        return dict(value)  # Arrow gives a map as a list of pairs.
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
        # The prompt was a string, and became a chat only when the `system` field was prepended. So keep the responses
        # as strings.
        return task.prompt, responses
    is_text = len(task.prompt) == 1 and not isinstance(written, list)
    is_text = is_text and (all(isinstance(each, str) for each in responses) or bool(task.record.find("prompt")))
    if task.prompt and not is_text:  # As in TRL, if the prompt is a list of messages, so are the responses.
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
        added: dict[str, Any] = {}
        stale = set[str]()
        if options.overwrite:
            stale = _stale_derived_fields(options.score_fields, fields) | options.added_fields
    else:
        added = _added_fields(task, scores, explanations, options, rank, vote, turn_scores)
        stale = _stale_derived_fields(options.score_fields & added.keys(), fields) | {ERROR_FIELD}
    if errors := _errors(task, options):
        added[ERROR_FIELD] = errors
    return {name: value for name, value in fields.items() if name not in stale} | added


def _errors(task: Task, options: OutputOptions) -> str:
    """Returns the text of `sidebranch_error`: the lines of other rewards, and then this job's."""
    lines = _others_errors(task.record, options)
    if task.error and options.score_field is not None:
        lines.append(_error_mark(options) + " ".join(task.error.splitlines()))
    elif task.error:
        lines.append(task.error)
    return "\n".join(lines)


def was_skipped(output: Mapping[str, Any], record: Record, options: OutputOptions) -> bool:
    """Returns whether the job that wrote `output` for a record skipped it as bad."""
    return len(_error_lines(output)) > len(_others_errors(record, options))


def _others_errors(record: Record, options: OutputOptions) -> list[str]:
    """Returns the lines of a record's `sidebranch_error` that say why it lacks the scores of other rewards."""
    lines = _error_lines(record.fields)
    if options.score_field is None:
        return list(filter(_MARKED_ERROR.match, lines))
    return [line for line in lines if not line.startswith(_error_mark(options))]


def _error_mark(options: OutputOptions) -> str:
    return f"[{options.score_field}] "


def _error_lines(fields: Mapping[str, Any]) -> list[str]:
    return str(fields.get(ERROR_FIELD) or "").splitlines()


def _turn_field(score_field: str) -> str:
    return _TURN_FIELDS.get(score_field, f"{score_field}_turn_scores")


def _stale_derived_fields(replaced: Collection[str], fields: Mapping[str, Any]) -> set[str]:
    """Returns the fields, such as `ranking`, that an earlier run derived from scores that are now being overwritten.

    A field named `rank` or `votes` may instead be the user's own data. It is kept if the record has no old scores, or
    if its value does not have the type that sidebranch writes.
    """
    old = [name for name in replaced if name in fields]
    derived = [name for scores in old for name in (f"{scores}_explanation", *_DERIVED_FIELDS.get(scores, ()))]
    derived += map(_turn_field, old)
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
        name = options.field_for(field.role)
        values = [None if math.isnan(score) else score for score in scores[span]]
        added[name] = values if field.is_list else values[0]
        if options.turns:
            added[_turn_field(name)] = list(turn_scores[span]) if field.is_list else turn_scores[span][0]
        if field.role == "responses" and options.rerank:
            added["ranking"] = ranking(scores[span])
            added["best"] = field.given[vote.best if vote else added["ranking"][0]]
            added |= {"votes": vote.weights} if vote and options.vote else {}
        if options.group_by:
            added["rank"] = rank
        if options.explain:
            shown = [None if value is None else each for value, each in zip(values, explanations[span], strict=True)]
            added[f"{name}_explanation"] = shown if field.is_list else shown[0]
    return added


def scores_in(output: Mapping[str, Any], task: Task, options: OutputOptions) -> list[float] | None:
    """Reads the scores of the task's responses back from an output record. Returns None if any score is missing."""
    found = [output.get(options.field_for(field.role)) for field in task.response_fields]
    scores: list[Any] = [score for value in found for score in (value if isinstance(value, list) else [value])]
    scores = [math.nan if score is None and task.top else score for score in scores]
    is_whole = len(scores) == len(task.responses) and all(isinstance(score, int | float) for score in scores)
    return scores if is_whole else None


def _spans(task: Task) -> Iterator[tuple[ResponseField, slice]]:
    """Yields each response field, with the slice of `task.responses` that holds its responses."""
    start = 0
    for field in task.response_fields:
        yield field, slice(start, start := start + len(field.responses))


def ranking(scores: Sequence[float]) -> list[int]:
    """Returns the scores' indices, best first, with ties in their given order. NaN, which is no score, is left out."""
    return sorted((index for index, score in enumerate(scores) if not math.isnan(score)), key=lambda at: -scores[at])
