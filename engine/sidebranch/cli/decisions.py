"""`rerank --vote` and `rerank --as-pairs` turn a record's scores into a decision, on its way to the output."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from sidebranch.api.records import Scored
from sidebranch.cli.output import Output
from sidebranch.data.ranking import ranking
from sidebranch.data.record import Record
from sidebranch.data.shapes import STANDARD_FIELDS, ResponseField
from sidebranch.data.tasks import ADDED_FIELDS, Task, as_given, other_fields
from sidebranch.progress import print_warning
from sidebranch.rewards.maths.checker import Checker
from sidebranch.rewards.maths.marking import describe_unchecked
from sidebranch.rewards.maths.voting import count_votes, final_answers, group_answers

# These describe the candidates, or would make a trainer take the pair for another kind of record.
_NOT_IN_A_PAIR = {*ADDED_FIELDS, *STANDARD_FIELDS, "messages", "conversations", "prompt"}
_NOT_IN_A_PAIR |= {"labels", "label", "votes", "rank"}


class VotingOutput:
    def __init__(self, output: Output, checker: Checker, scores_are_weights: bool) -> None:
        self._output, self._checker, self._scores_are_weights = output, checker, scores_are_weights

    def write(self, results: Sequence[Scored]) -> None:
        self._output.write([result if result.task.error else self._with_vote(result) for result in results])

    def _with_vote(self, result: Scored) -> Scored:
        answers, unchecked = group_answers(self._checker, final_answers(result.task))
        if unchecked:
            print_warning(f"{result.task.record.place}: {describe_unchecked(unchecked, len(answers))}")
        return replace(result, vote=count_votes(answers, result.scores, self._scores_are_weights))


class PairsOutput:
    """Writes a pair for each record, or for each group of neighbouring rows. A trainer must be able to read each."""

    def __init__(self, output: Output, min_margin: float) -> None:
        self._output, self._min_margin = output, min_margin
        self._written = self._left_out = 0

    def write(self, results: Sequence[Scored]) -> None:
        for error in filter(None, (result.task.error for result in results)):
            print_warning(f"skipped {error}")
        pairs = [self._pair(rivals) for rivals in _rivals(result for result in results if not result.task.error)]
        self._output.write(found := list(filter(None, pairs)))
        self._written, self._left_out = self._written + len(found), self._left_out + len(pairs) - len(found)

    def summary(self) -> str:
        cause = f"differ by less than {self._min_margin:g}" if self._min_margin else "tie, or are one response"
        left_out = f"; left out {self._left_out:,} whose best and worst {cause}" if self._left_out else ""
        return f"; wrote {self._written:,} pairs{left_out}"

    def _pair(self, rivals: Sequence[Scored]) -> Scored | None:
        candidates = [(result, index) for result in rivals for index in range(len(result.scores))]
        order = ranking([result.scores[index] for result, index in candidates])
        ends = [candidates[order[0]], candidates[order[-1]]]
        high, low = scores = [result.scores[index] for result, index in ends]
        if high == low or high - low < self._min_margin:
            return None
        task, chats = ends[0][0].task, [result.task.responses[index] for result, index in ends]
        texts = [as_given(task)[0], *(as_given(result.task)[1][index] for result, index in ends)]
        if not all(isinstance(text, str) for text in texts):  # TRL wants three texts, or three chats.
            texts = [task.prompt, *chats]
        fields = dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))
        fields |= {key: value for key, value in other_fields(task).items() if key.strip().lower() not in _NOT_IN_A_PAIR}
        roles = [
            ResponseField(role, role, fields[role], [chat])
            for role, chat in zip(("chosen", "rejected"), chats, strict=True)
        ]
        record = Record(fields | dict(task.variables), task.record.place, task.record.size, stored=task.record.stored)
        pair = Task(record, task.prompt, roles)
        return Scored(pair, scores, [result.explanations[index] for result, index in ends if result.explanations])


def _rivals(results: Iterable[Scored]) -> Iterator[list[Scored]]:
    for _, rivals in groupby(results, lambda result: result.task.group or -id(result)):
        yield list(rivals)
