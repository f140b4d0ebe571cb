"""A rubric's reward. Each criterion is a short branch on the same prompt and response, and its verdict one read-out."""

import numpy as np

from sidebranch.config.recipe import Recipe
from sidebranch.errors import blaming, located
from sidebranch.rewards.base import Reward
from sidebranch.rewards.call import Call, Details, Evaluation
from sidebranch.rewards.judging import criteria
from sidebranch.rewards.judging.asking import Query, QueryEncoder
from sidebranch.rewards.judging.choices import YES_OR_NO, Choices
from sidebranch.rewards.judging.criteria import Rubric
from sidebranch.rewards.judging.model import JUDGE_KEYS, JudgeModel, Ruling, describe
from sidebranch.rewards.judging.question import Question
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.traits import Traits
from sidebranch.runtime.job import Job

# The criterion comes last, so that all that precedes it is computed once.
TEMPLATE = """\
<prompt>
{{ prompt }}
</prompt>

<response>
{{ response }}
</response>

Criterion: {{ criterion }}
{{ request }}"""


class JudgeReward(Reward):
    keys = {**JUDGE_KEYS, "choices": dict, "criteria": dict}

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        settings, self._column = recipe.settings, recipe.settings.get("column", "").strip()
        self._judge = judge = JudgeModel(recipe, setup, settings.get("choices", YES_OR_NO))
        with located(recipe.source):
            self._criteria: Rubric = criteria.read_criteria(settings.get("criteria", {}))
            if not self._column:
                self._criteria = self._criteria if "criteria" in settings else criteria.BUILT_IN
                criteria.check_rubric(self._criteria)
            constants = {} if "template" in settings else {"request": request(judge.choices, judge.reasons)}
            question = Question(settings.get("template", TEMPLATE), ["response"], constants)
            self._query_encoder = QueryEncoder(question, judge.encoder)
        if not question.reads_criterion and (self._column or len(self._criteria) > 1):
            raise recipe.error("template never writes {{ criterion }}; add that, or list just one under [criteria]")
        super().__init__(recipe, setup, [*filter(None, [self._column]), *question.columns])
        self.traits = Traits(has_diagnosis=bool(self._criteria), reply_marker=judge.encoder.template.reply_marker)
        judge.load(setup)

    def has_value(self, column: str, cell: object) -> bool:
        """An empty list adds no criterion, and leaves the recipe's."""
        return super().has_value(column, cell) or (cell == () and column == self._column and bool(self._criteria))

    def evaluate_chunk(self, chunk: Call, job: Job) -> Evaluation:
        rubrics = [self._rubric(chunk, index) for index in range(len(chunk.exchanges))]
        texts = [[criterion.text for criterion in rubric] for rubric in rubrics]
        rows = self._query_encoder.read(chunk, texts)
        asks = [[Query(row, [row.response], text) for text in each] for row, each in zip(rows, texts, strict=True)]
        rulings, notices = self._judge.rule(self._query_encoder.encode(asks), job)
        terms = [
            criteria.terms(rubric, [each.value for each in row]) for rubric, row in zip(rubrics, rulings, strict=True)
        ]
        return Evaluation(
            np.array([row.sum() for row in terms], np.float32),
            {each.name: np.array([row[at] for row in terms], np.float32) for at, each in enumerate(self._criteria)},
            list(map(self._describe, rubrics, rulings, terms)) if chunk.explain else (),
            [self._query_encoder.truncation(rows)],
            notices,
        )

    def _rubric(self, chunk: Call, index: int) -> Rubric:
        if not self._column:
            return self._criteria
        with blaming(index), located(f"its column {self._column!r}"):
            criteria.check_rubric(rubric := [*self._criteria, *criteria.read_cell(chunk.columns[self._column][index])])
        return rubric

    def _describe(self, rubric: Rubric, rulings: list[Ruling], terms: np.ndarray) -> Details:
        names, verdicts = [criterion.name for criterion in rubric], [ruling.value for ruling in rulings]
        return describe(
            dict(zip(names, rulings, strict=True)),
            parts=dict(list(zip(names, terms.astype(np.float32).tolist(), strict=True))[len(self._criteria) :]),
            weakest=criteria.weakest(rubric, verdicts, self._judge.choices.bounds),
        )


def request(choices: Choices, reasons: bool = False) -> str:
    """Returns the words that follow a criterion, and ask for one of the choices."""
    answer = f"Think it through briefly, and then answer {choices}" if reasons else f"Answer only {choices}"
    if choices.is_yes_or_no:
        return f"Does the response meet the criterion? {answer}."
    fullest = max(choices.values, key=choices.values.__getitem__).strip()
    return f"How far does the response meet the criterion? {answer}, where {fullest} means fully."
