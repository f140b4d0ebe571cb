"""Reads the scores and explanations that an earlier run stored in a record."""

from dataclasses import replace
from typing import Any

from sidebranch.data.cells import decode_if_nested
from sidebranch.data.record import Record
from sidebranch.data.shapes import has_responses
from sidebranch.data.tasks import ERROR_FIELD, Task
from sidebranch.errors import InputError
from sidebranch.evaluation.case import Case, find_filled, read_finite, with_texts
from sidebranch.rewards.call import step_name


def with_scores(record: Record) -> Case:
    if (earlier := record.fields.get(ERROR_FIELD)) and not find_filled(record, "scores", "score_chosen"):
        raise InputError(f"has no scores, and only --skip-bad leaves it out. It was skipped before: {earlier!s:.200}")
    if find_filled(record, "steps") and not has_responses(record) and not find_filled(record, "scores", "score_chosen"):
        return with_step_scores(
            with_texts(record), decode_if_nested(find_filled(record, "score_explanation").get("score_explanation"))
        )
    case = with_texts(record) if has_responses(record) else None
    is_pair = len(case.sizes) == 2 if case else not find_filled(record, "scores")
    names = ("score_chosen", "score_rejected") if is_pair else ("scores",)
    fields = record.find(*names, *(f"{name}_explanation" for name in names))
    scores: list[float] = []
    sizes, explanations = [], []
    for index, name in enumerate(names):
        if name not in fields:
            raise InputError(f"has no {name}; score the file first, or give --model in place of --scored")
        values = _listed(fields[name])
        if not values or (case and len(values) != case.sizes[index]):
            raise InputError(f"{name} has {len(values)} scores for {case.sizes[index] if case else 'its'} responses")
        scores += [read_finite(value, name) for value in values]
        sizes.append(len(values))
        explanations += _listed(fields.get(f"{name}_explanation") or [])
    if explanations and len(explanations) != len(scores):
        raise InputError(f"has {len(explanations)} explanations for {len(scores)} scores")
    for explanation in explanations if is_pair else ():
        if not isinstance(explanation, dict) or not isinstance(explanation.get("parts"), dict):
            raise InputError("an explanation must be an object with parts")
        for name, value in explanation["parts"].items():
            if value is not None:  # A part of weight 0 may have no value.
                read_finite(value, f"the part {name}")
    task, meetings = case.task if case else Task(record, [], []), _read_meetings(record, *sizes) if is_pair else ()
    return Case(task, tuple(sizes), scores=scores, explanations=explanations, meetings=meetings)


def with_step_scores(case: Case, explanation: Any) -> Case:
    """A step that was cut off is not read, and so is never the first that seems wrong."""
    parts = explanation.get("parts") if isinstance(explanation, dict) else None
    if not isinstance(parts, dict) or step_name(0) not in parts or step_name(case.sizes[0]) in parts:
        raise InputError(
            "has no score_explanation with its steps' values; score it by a process reward, with --explain"
        )
    names = map(step_name, range(case.sizes[0]))
    return replace(case, scores=[read_finite(1 if parts.get(name) is None else parts[name], name) for name in names])


def _read_meetings(record: Record, chosen: int, rejected: int) -> list[float]:
    """A field of that name that is no list is the user's, from before sidebranch wrote one."""
    if not isinstance(rows := decode_if_nested(find_filled(record, "meetings").get("meetings")), list):
        return []
    if [isinstance(row, list) and len(row) for row in rows] != [rejected] * chosen:
        raise InputError(f"meetings must have a list for each of {chosen} chosen responses, with {rejected} numbers")
    return [read_finite(chance, "each of meetings") for row in rows for chance in row]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
