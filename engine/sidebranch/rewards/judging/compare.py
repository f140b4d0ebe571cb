"""A judge that compares. A score is a response's mean probability of winning against its rivals, or a reference."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from sidebranch.config.recipe import Recipe
from sidebranch.errors import ResponseError, blaming, check_choice, located, renumbering
from sidebranch.rewards.base import Reward
from sidebranch.rewards.call import Call, Details, Evaluation, with_gaps
from sidebranch.rewards.judging.asking import JudgedResponse, Query, QueryEncoder
from sidebranch.rewards.judging.choices import A_OR_B
from sidebranch.rewards.judging.model import JUDGE_KEYS, JudgeModel, Ruling, describe
from sidebranch.rewards.judging.question import Question
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.traits import Traits
from sidebranch.runtime.job import Job
from sidebranch.text.chats import Chat, as_response

# A response in first place is computed once for all its meetings.
TEMPLATE = """\
<prompt>
{{ prompt }}
</prompt>

<response_a>
{{ response_a }}
</response_a>

<response_b>
{{ response_b }}
</response_b>

{{ criterion }}
{{ request }}"""
INSTRUCTION = "The better response does exactly what the prompt asks, and is correct."
_REQUEST = "Which response is better? Answer only A or B."
_REQUEST_TO_REASON = "Which response is better? Think it through briefly, and then answer A or B."
_MOST_IN_ALL_PAIRS = 64  # That many make 4,032 sequences.
_UNOPPOSED = 0.5  # This is the score of a response whose rivals have all failed a sum's `only_if`.
_NO_RIVAL = (
    "has no rival, since no other response in its call, record or request has an equal prompt; send a group together, "
    "or set column in the recipe, to compare each response with a reference"
)

_Meetings = dict[str, tuple[Ruling, Ruling]]  # For each rival, this has the response in first and in second place.


class CompareReward(Reward):
    keys = {**JUDGE_KEYS, "pairs": str, "instruction": str}

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        settings, self._column = recipe.settings, recipe.settings.get("column", "").strip()
        self._judge = judge = JudgeModel(recipe, setup, A_OR_B)
        self._instruction, self._pairs = settings.get("instruction", INSTRUCTION), settings.get("pairs", "all").lower()
        with located(recipe.source):
            check_choice("pairs", self._pairs, ["all", "ring"])
            constants = {} if "template" in settings else {"request": _REQUEST_TO_REASON if judge.reasons else _REQUEST}
            question = Question(settings.get("template", TEMPLATE), ["response_a", "response_b"], constants)
            self._query_encoder = QueryEncoder(question, judge.encoder)
        if self._column and self._pairs == "ring":
            raise recipe.error("with column, a response meets only its reference, so pairs has no effect")
        if "instruction" in settings and not question.reads_criterion:
            raise recipe.error("template never writes {{ criterion }}, which is where the instruction goes")
        super().__init__(recipe, setup, [*filter(None, [self._column]), *question.columns])
        self.traits = Traits(
            compares=not self._column, reply_marker=judge.encoder.template.reply_marker, scores_are_weights=True
        )
        judge.load(setup)

    def evaluate_chunk(self, chunk: Call, job: Job) -> Evaluation:
        if not chunk.is_gated or self._column:
            return self._compare(chunk, job)
        opposed = sorted(index for group in chunk.groups() if len(group) > 1 for index in group)
        with renumbering(opposed):
            result = with_gaps(self._compare(chunk.select(opposed), job), opposed, len(chunk.exchanges))
        return replace(result, scores=np.nan_to_num(result.scores, nan=_UNOPPOSED))

    def _compare(self, chunk: Call, job: Job) -> Evaluation:
        references = self._read_references(chunk) if self._column else ()
        rivals = {} if self._column else self._find_rivals(chunk)
        rows = self._query_encoder.read(chunk, [[self._instruction]] * len(chunk.exchanges), references)
        asks = [
            self._queries(row, [rows[rival] for rival in rivals.get(at, {}).values()]) for at, row in enumerate(rows)
        ]
        rulings, notices = self._judge.rule(self._query_encoder.encode(asks), job)
        meetings: list[_Meetings] = [{"reference": (first, second)} for first, second in rulings] if references else []
        if rivals:
            ruled = {(at, b): each for at in rivals for b, each in zip(rivals[at].values(), rulings[at], strict=True)}
            meetings = [{name: (ruled[a, b], ruled[b, a]) for name, b in rivals[a].items()} for a in range(len(rows))]
        return Evaluation(
            np.array([fmean(map(_chance, row.values())) for row in meetings], np.float32),
            details=list(map(_describe, meetings)) if chunk.explain else (),
            truncations=[self._query_encoder.truncation(rows)],
            notices=notices,
        )

    def _read_references(self, chunk: Call) -> list[Chat]:
        """A reference is a text or, as in TRL's conversational data, a chat."""
        references = []
        for index, cell in enumerate(chunk.columns[self._column]):
            with blaming(index):
                references.append(as_response(cell, chunk.exchanges.prompts[index], f"its column {self._column!r}"))
        return references

    def _find_rivals(self, chunk: Call) -> dict[int, dict[str, int]]:
        """Returns the indices of each response's rivals, which are named by their places in the group."""
        rivals = {}
        for group in chunk.groups():
            if (size := len(group)) == 1:
                raise ResponseError(group[0], _NO_RIVAL)
            if size > _MOST_IN_ALL_PAIRS and self._pairs == "all":
                limit = f'all pairs are judged for at most {_MOST_IN_ALL_PAIRS}; set pairs = "ring", or a column'
                raise ResponseError(group[0], f"its group has {size:,} responses, but {limit}")
            for place, index in enumerate(group):
                places = range(size) if self._pairs == "all" else sorted({(place - 1) % size, (place + 1) % size})
                rivals[index] = {f"rival_{other}": group[other] for other in places if other != place}
        return rivals

    def _queries(self, row: JudgedResponse, rivals: Sequence[JudgedResponse]) -> list[Query]:
        """Against a rival, this response comes first, as the rival's row has the other order. A reference has both."""
        if row.reference is None:
            return [Query(row, [row.response, rival.response], self._instruction) for rival in rivals]
        orders = [row.response, row.reference], [row.reference, row.response]
        return [Query(row, order, self._instruction) for order in orders]


def _chance(meeting: tuple[Ruling, Ruling]) -> float:
    """A judge favours one position, and that cancels between the two orders."""
    first, second = meeting
    return (first.value + 1 - second.value) / 2


def _describe(meetings: _Meetings) -> Details:
    rulings = {
        key: ruling
        for name, meeting in meetings.items()
        for key, ruling in zip((name, f"{name}.swapped"), meeting, strict=True)
    }
    return describe(rulings, parts={name: _chance(meeting) / len(meetings) for name, meeting in meetings.items()})
