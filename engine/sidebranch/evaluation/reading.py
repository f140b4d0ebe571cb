"""Reads the labelled records for `eval`, with any scores already in the file, and samples them for `--limit`."""

import os
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sidebranch.data.cells import decode_if_nested
from sidebranch.data.files import Reader
from sidebranch.data.record import Record
from sidebranch.data.shapes import has_responses
from sidebranch.data.tasks import ERROR_FIELD, Task, bad_task
from sidebranch.errors import InputError, check_choice
from sidebranch.evaluation.benchmarks import DOMAIN_NAMES, classify, domain_of
from sidebranch.evaluation.case import EvalCase, find_filled, read_finite, with_texts
from sidebranch.rewards.call import step_name


def read_cases(
    reader: Reader, files: Sequence[str], scored: bool, domain: str | None, skip_bad: bool, needs_labels: bool = True
) -> Iterator[EvalCase]:
    """Yields the files' labelled records. A missing prompt is allowed here, since some rewards do not need one."""
    if domain is not None:
        check_choice("--domain", domain := domain.lower(), DOMAIN_NAMES)
    for file, default_subset in zip(files, _subset_names(files), strict=True):
        named_domain = domain
        is_first = True
        for case in read_unclassified(reader, file, scored, skip_bad):
            if case.task.error:
                yield case
                continue
            if is_first:
                named_domain = domain or domain_of(file, case)
                is_first = False
            try:
                yield classify(case, named_domain, default_subset, needs_labels)
            except InputError as error:
                yield skipped(case.task.record, str(error), skip_bad)


def _subset_names(files: Sequence[str]) -> list[str]:
    """Returns a subset name for each file. If file names collide, folders are included, as in a/test.jsonl."""
    paths = [Path(os.path.abspath(file)) for file in files]
    if len({path.name for path in paths}) == len(set(paths)):
        return [path.name if len(files) > 1 else "" for path in paths]
    common = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(common).as_posix() for path in paths]


def read_unclassified(reader: Reader, file: str, scored: bool, skip_bad: bool) -> Iterator[EvalCase]:
    """Yields a file's records with their texts and any stored scores, but with no benchmark or labels yet."""
    for record in reader.read(file, keep_bad=skip_bad):
        try:
            yield with_scores(record) if scored and not record.fault else with_texts(record)
        except InputError as error:
            yield skipped(record, str(error), skip_bad)


def skipped(record: Record, cause: str, skip_bad: bool) -> EvalCase:
    """Handles a bad record. With `skip_bad`, returns a placeholder that carries the error; otherwise raises."""
    return EvalCase(bad_task(record, f"{record.place}: {cause}", skip_bad), ())


def with_scores(record: Record) -> EvalCase:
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
    sizes = []
    explanations = []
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
    if is_pair:
        _check_explanations(explanations)
    task = case.task if case else Task(record, [], [])
    meetings = _read_meetings(record, *sizes) if is_pair else ()
    return EvalCase(task, tuple(sizes), scores=scores, explanations=explanations, meetings=meetings)


def _check_explanations(explanations: list[Any]) -> None:
    for explanation in explanations:
        if not isinstance(explanation, dict) or not isinstance(explanation.get("parts"), dict):
            raise InputError("an explanation must be an object with parts")
        for name, value in explanation["parts"].items():
            if value is not None:  # In a sum of rewards, a term with weight 0 is only logged, and may have no value.
                read_finite(value, f"the part {name}")


def with_step_scores(case: EvalCase, explanation: Any) -> EvalCase:
    """Sets a ProcessBench record's scores to the per-step scores in a process reward model's `explanation`.

    A step that truncation removed has no score, and counts as correct.
    """
    parts = explanation.get("parts") if isinstance(explanation, dict) else None
    if not isinstance(parts, dict) or step_name(0) not in parts or step_name(case.sizes[0]) in parts:
        raise InputError(
            "has no score_explanation with its steps' values; score it by a process reward, with --explain"
        )
    names = map(step_name, range(case.sizes[0]))
    return replace(case, scores=[read_finite(1 if parts.get(name) is None else parts[name], name) for name in names])


def _read_meetings(record: Record, chosen: int, rejected: int) -> list[float]:
    """Reads a pairwise judge's win probabilities, which an earlier `eval` stored in the record's `meetings` field.

    If that field is not a list, it is the user's own data, and is ignored.
    """
    if not isinstance(rows := decode_if_nested(find_filled(record, "meetings").get("meetings")), list):
        return []
    if [isinstance(row, list) and len(row) for row in rows] != [rejected] * chosen:
        raise InputError(f"meetings must have a list for each of {chosen} chosen responses, with {rejected} numbers")
    return [read_finite(chance, "each of meetings") for row in rows for chance in row]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def sample(cases: Iterable[EvalCase], limit: int, seed: int) -> Iterator[EvalCase]:
    """Yields a random sample of up to `limit` records from each subset, in file order, plus all the bad records.

    `cases` is iterated twice. RewardBench 2's "Ties" subset has two records per question, so it is sampled by question
    to keep them together.
    """
    counts = Counter[str]()
    questions = defaultdict(set)
    for case in cases:
        if case.question:
            questions[case.subset].add(case.question[1])
        elif not case.task.error:
            counts[case.subset] += 1
    drawn = {subset: _draw(range(count), limit, seed) for subset, count in counts.items()}
    asked = {subset: _draw(sorted(numbers), max(limit // 2, 1), seed) for subset, numbers in questions.items()}
    counts.clear()
    for case in cases:
        if case.task.error:
            yield case
        elif case.question:
            if case.question[1] in asked[case.subset]:
                yield case
        else:
            if counts[case.subset] in drawn[case.subset]:
                yield case
            counts[case.subset] += 1


def _draw(numbers: range | list[int], limit: int, seed: int) -> set[int]:
    return set(random.Random(seed).sample(numbers, min(limit, len(numbers))))
