"""Implements `eval --answer`, which labels maths responses right or wrong by comparing them with a gold answer.

It also finds which responses have equivalent final answers, for majority voting.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from sidebranch.data.expressions import required_value
from sidebranch.data.tasks import check_gold, column_value
from sidebranch.errors import InputError
from sidebranch.evaluation.case import BenchmarkFormat, EvalCase
from sidebranch.evaluation.reading import skipped
from sidebranch.rewards.columns import all_texts, as_cell, missing_value
from sidebranch.rewards.maths.checker import Checker
from sidebranch.rewards.maths.marking import Mark, describe_unchecked, mark
from sidebranch.rewards.maths.voting import final_answers, group_answers
from sidebranch.text.answers import find_gold
from sidebranch.text.rollout import reply_of


def with_answer_labels(cases: Iterable[EvalCase], field: str, skip_bad: bool, notes: list[str]) -> Iterator[EvalCase]:
    """Yields each record with its responses labelled 1 or 0, by comparing their answers with the gold one in `field`.

    If the maths checker could not decide some answers, as on a timeout, a note that counts them is appended to `notes`.
    """
    checker = Checker()
    unchecked = 0
    total = 0
    for case in cases:
        if not case.task.error:
            try:
                case, count = _label(case, field, checker)
                unchecked = unchecked + count
                total = total + len(case.labels)
            except InputError as error:
                case = skipped(case.task.record, str(error), skip_bad)
        yield case
    if unchecked:
        notes.append(f"{describe_unchecked(unchecked, total)}.")


def _label(case: EvalCase, field: str, checker: Checker) -> tuple[EvalCase, int]:
    record = case.task.record
    if case.kind is not BenchmarkFormat.CANDIDATES or not case.task.response_fields:
        raise InputError("has no responses, which --answer labels")
    check_gold(record, field)
    value = required_value(field, "--answer", record)
    texts = all_texts(as_cell(column_value(value, record.is_table), field), field)
    golds = [find_gold(reply_of(text)) for text in texts]
    if not golds:
        raise missing_value(field)
    answers = final_answers(case.task)
    marks = mark(checker, [(tuple(golds), answer) for answer in answers])
    if Mark.CRASHED in marks:
        raise InputError("the process that checks its answers was killed every time")
    if Mark.NO_GOLD in marks:
        raise InputError(f"its {field} cannot be parsed as mathematics: {value!r:.80}")
    names, _ = group_answers(checker, answers)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(filter(None, names)))}
    answer_ids = [numbers.get(name or "", -1) for name in names]
    labels = [float(each is Mark.RIGHT) for each in marks]
    return replace(case, labels=labels, answer_ids=answer_ids), marks.count(Mark.UNCHECKED)
