"""An LLM judge with a rubric. Each criterion is a short question appended to the shared prompt and response."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sidebranch.config.recipe import Recipe
from sidebranch.errors import InputError, RowError, located
from sidebranch.planning.request import common_prefix
from sidebranch.rewards.base import Evaluator
from sidebranch.rewards.best import Candidate, dropped, search, tokens_worth_a_round
from sidebranch.rewards.call import Call, may_gain_turns
from sidebranch.rewards.columns import Cell, is_blank
from sidebranch.rewards.decisions import DecisionCall, Decisions
from sidebranch.rewards.floor import Interval
from sidebranch.rewards.judging import criteria
from sidebranch.rewards.judging.choices import YES_OR_NO, Choices, check_answers
from sidebranch.rewards.judging.criteria import Criterion, Rubric
from sidebranch.rewards.judging.deciding import Decider
from sidebranch.rewards.judging.model import JudgeAnswer, JudgeKeys, JudgeModel, describe
from sidebranch.rewards.judging.queries import EncodedQuery, JudgedResponse, Query
from sidebranch.rewards.results import Details, Result
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.traits import Traits
from sidebranch.rows import Rows, each, one_by_one, reading_data
from sidebranch.runtime.job import Job
from sidebranch.runtime.stats import Stats

# The criterion comes last, so that the KV of the prompt and response is computed once for all criteria.
TEMPLATE = """\
<prompt>
{{ prompt }}
</prompt>

<response>
{{ response }}
</response>

Criterion: {{ criterion }}
{{ request }}"""
# The rubric of a judge whose `messages` ask their own question.
_ONE_VERDICT = (Criterion("verdict", ""),)


class JudgeReward(Evaluator):
    class Keys(JudgeKeys):
        criteria: dict[Any, Any] | None = None

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        settings = recipe.settings
        self._column = recipe.settings.get("column", "").strip()
        self._judge = judge = JudgeModel(recipe, setup, settings.get("choices", YES_OR_NO))
        self._query_encoder = judge.query_encoder(TEMPLATE, ["response"], request(judge.choices, judge.reasons))
        question = self._query_encoder.question
        has_one_verdict = "messages" in settings and not question.reads_criterion
        if has_one_verdict and (self._column or "criteria" in settings):
            key = "column" if self._column else "[criteria]"
            raise recipe.error(f"messages never writes {{{{ criterion }}}}, so {key} has no effect; add that")
        with located(recipe.source):
            self._criteria: Rubric = criteria.read_criteria(settings.get("criteria", {}))
            if not self._column:
                default = _ONE_VERDICT if has_one_verdict else criteria.BUILT_IN
                self._criteria = self._criteria if "criteria" in settings else default
                criteria.check_rubric(self._criteria)
        if not question.reads_criterion and (self._column or len(self._criteria) > 1):
            raise recipe.error("template never writes {{ criterion }}; add that, or list just one under [criteria]")
        super().__init__(recipe, setup, [*filter(None, [self._column]), *question.columns])
        self.traits = Traits(
            has_diagnosis=bool(self._criteria),
            reply_marker=judge.reply_marker,
            parts=[criterion.name for criterion in self._criteria],
            counts=judge.counts,
            threshold=judge.choices.midway,
        )
        self.limits = Interval(*judge.choices.bounds) if self._column else limits(self._criteria, judge.choices)
        self._decider = None if settings.keys() & {"messages", "verdict_prefix"} else Decider(judge)
        judge.load(setup)
        self.searches_in_rounds = judge.runner.resumes_anywhere and bool(self._column or len(self._criteria) > 1)
        self._least_round = tokens_worth_a_round(setup.model)
        check_answers(self, judge.choices)

    def has_value(self, column: str, cell: Cell) -> bool:
        """Whether a column's value is usable.

        An empty rubric is, if the recipe has criteria of its own. So is a blank text in a column that only the
        question's template reads.
        """
        if column == self._column:
            return super().has_value(column, cell) or (cell is not None and bool(self._criteria))
        return isinstance(cell, str) or super().has_value(column, cell)

    def sample_cells(self, text: str) -> dict[str, Any]:
        return {name: self._query_encoder.question.sample_cell(name, text) for name in self.columns}

    def limits_of(self, call: Call, index: int) -> Interval:
        [rubric] = self._rubrics(call.select([index]))
        return self.limits if isinstance(rubric, RowError) else limits(rubric, self._judge.choices)

    def evaluate_chunk(self, chunk: Call, job: Job) -> Rows[Result]:
        rubrics = self._rubrics(chunk)
        encoder = self._query_encoder.for_one_chunk()
        texts = each(self._texts, rubrics)
        rows = encoder.read(chunk, texts)

        def encode(row: JudgedResponse, own: list[str]) -> list[EncodedQuery]:
            return encoder.encode([Query(row, [row.response], text) for text in own])

        def result(row: JudgedResponse, rubric: Rubric, judge_answers: list[JudgeAnswer]) -> Result:
            if len(judge_answers) < len(rubric):
                return dropped(self._judge.notices(row, judge_answers))
            terms = criteria.terms(rubric, [judge_answer.value for judge_answer in judge_answers])
            parts = dict(zip(self.traits.parts, terms.tolist(), strict=False))
            details = self._describe(rubric, judge_answers, terms) if chunk.explain else None
            return Result(float(terms.sum()), parts, details, self._judge.notices(row, judge_answers))

        queries = chunk.screen(one_by_one(encode, rows, texts, fails_fast=chunk.fails_fast))
        if chunk.top and self.searches_in_rounds:
            return each(result, rows, rubrics, self._answers_for_the_best(chunk, chunk.top, rubrics, queries, job))
        grows_from = each(lambda own, grows: _shared_length(own) if grows else 0, queries, may_gain_turns(chunk))
        return each(result, rows, rubrics, self._judge.ask_rows(queries, job, grows_from))

    def decide(self, call: DecisionCall, job: Job) -> Decisions:
        if self._decider is None:
            raise InputError(
                "this judge's recipe has messages or verdict_prefix, so it answers only its own form of question; "
                "for typed questions, serve a chat model with neither"
            )
        return self._decider.decide(call, job)

    def _answers_for_the_best(
        self, chunk: Call, k: int, rubrics: Rows[Rubric], queries: Rows[list[EncodedQuery]], job: Job
    ) -> Rows[list[JudgeAnswer]]:
        """Asks a few criteria at a time, and stops for a response whose remaining points cannot make it a winner."""
        started = each(_Questioning, rubrics, queries)
        rows = {index: row for index, row in enumerate(started) if not isinstance(row, RowError)}

        def candidate(row: _Questioning) -> Candidate:
            prompt = min(row.queries[0].prompt_length, row.shared)
            pieces = [len(row.queries[criterion].ids) - row.shared for criterion in row.order]
            pieces[0] += row.shared - prompt
            return Candidate(row.bounds(self._judge.choices), prompt, pieces, self._judge.texts_per_question)

        def record(row: _Questioning, asked: Sequence[int], found: list[JudgeAnswer]) -> Interval:
            row.answers |= zip(asked, found, strict=True)
            return row.bounds(self._judge.choices)

        def compute(pieces: dict[int, range]) -> Rows[Interval]:
            chosen = [rows[index] for index in pieces]
            asked = [rows[index].order[own.start : own.stop] for index, own in pieces.items()]
            questions = [[row.queries[at] for at in own] for row, own in zip(chosen, asked, strict=True)]
            return each(record, chosen, asked, self._judge.ask_rows(questions, job, [row.shared for row in chosen]))

        budget = self._judge.runner.current_budget
        errors = search(each(candidate, started), chunk.contests(), k, compute, budget, self._least_round)
        unasked = (row.queries[at] for row in rows.values() for at in row.order[len(row.answers) :])
        job.count(Stats(input_tokens=sum(len(query.ids) for query in unasked)))
        return [
            error or [rows[index].answers[at] for at in sorted(rows[index].answers)]
            for index, error in enumerate(errors)
        ]

    def _texts(self, rubric: Rubric) -> list[str]:
        """Returns the criteria's texts. Those from a dataset column are escaped, as any column's text is."""
        own = len(self._criteria)
        texts = [criterion.text for criterion in rubric]
        return [*texts[:own], *self._query_encoder.quote(texts[own:])]

    def _rubrics(self, call: Call) -> Rows[Rubric]:
        def read(cell: Cell) -> Rubric:
            with reading_data(), located(f"its column {self._column!r}"):
                criteria.check_rubric(
                    rubric := [*self._criteria, *([] if is_blank(cell) else criteria.read_cell(cell))]
                )
            return rubric

        return each(read, call.columns[self._column]) if self._column else [self._criteria] * len(call)

    def _describe(self, rubric: Rubric, judge_answers: list[JudgeAnswer], terms: np.ndarray) -> Details:
        names, verdicts = (
            [criterion.name for criterion in rubric],
            [judge_answer.value for judge_answer in judge_answers],
        )
        return describe(
            dict(zip(names, judge_answers, strict=True)),
            parts=dict(list(zip(names, terms.astype(np.float32).tolist(), strict=True))[len(self._criteria) :]),
            weakest=criteria.weakest(rubric, verdicts, self._judge.choices.bounds),
        )


class _Questioning:
    """One response's criteria, and the judge's answers to those that have been asked so far."""

    def __init__(self, rubric: Rubric, queries: Sequence[EncodedQuery]) -> None:
        self._rubric = rubric
        self.queries = queries
        self.shared = _shared_length(queries)
        # The criteria with the most points go first, since they narrow the bounds most.
        self.order = sorted(range(len(rubric)), key=lambda index: -abs(rubric[index].points))
        self.answers: dict[int, JudgeAnswer] = {}  # by the criterion's index in the rubric

    def bounds(self, choices: Choices) -> Interval:
        return limits(self._rubric, choices, {index: answer.value for index, answer in self.answers.items()})


def _shared_length(queries: Sequence[EncodedQuery]) -> int:
    """Counts the leading tokens shared by all questions about a response, which a longer rollout can reuse."""
    return min(common_prefix(queries[0].ids, query.ids) for query in queries)


def limits(rubric: Rubric, choices: Choices, known: Mapping[int, float] = {}) -> Interval:
    """Returns the lowest and highest scores that the rubric can give, with the `known` verdicts, keyed by index."""
    verdicts = np.repeat(np.array(choices.bounds)[:, None], len(rubric), 1)  # [2, criteria]
    verdicts[:, list(known)] = list(known.values())
    ends = criteria.terms(rubric, verdicts)
    return Interval(float(ends.min(0).sum()), float(ends.max(0).sum()))


def request(choices: Choices, reasons: bool = False) -> str:
    """Returns the text that asks the judge whether the response meets a criterion, and lists the allowed answers."""
    answer = f"Think it through briefly, and then answer {choices}" if reasons else f"Answer only {choices}"
    if choices.is_yes_or_no:
        return f"Does the response meet the criterion? {answer}."
    fullest = max(choices.values, key=choices.values.__getitem__).strip()
    return f"How far does the response meet the criterion? {answer}, where {fullest} means fully."
