"""Runs the chat model that acts as a judge: it reads a question, may reason, and gives each answer a probability."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from statistics import fmean
from typing import Any

import numpy as np

from sidebranch.config.keys import ModelKeys
from sidebranch.config.recipe import Recipe
from sidebranch.config.values import Messages, Number, Text
from sidebranch.errors import InputError, RowError, located
from sidebranch.planning.request import Floats, Generated, Generation, Ints, Readout, Request
from sidebranch.rewards.base import MODEL_COUNTS
from sidebranch.rewards.judging.choices import Choices
from sidebranch.rewards.judging.layout import is_guard
from sidebranch.rewards.judging.queries import EncodedQuery, JudgedResponse, QueryEncoder
from sidebranch.rewards.judging.question import Question
from sidebranch.rewards.judging.verdict_place import VerdictPlace, is_cut_off
from sidebranch.rewards.results import UNFINISHED, Details, Notice, text_notices
from sidebranch.rewards.sampling import SamplingKeys, read_samples, with_reserved_tokens
from sidebranch.rewards.setup import Setup
from sidebranch.rows import Rows, each, first_error, good, together
from sidebranch.runtime.job import Job
from sidebranch.runtime.loading import Role

NO_THINKING = "chat_template_kwargs = {enable_thinking = false}"
_IF_IT_REASONS = f"if the model reasons first, set {NO_THINKING}, or give it max_new_tokens to reason in"
_REMEDY = f"{_IF_IT_REASONS}; or else spell the choices as the model would write them"
_REMEDY_AFTER_REASONING = "spell the choices as the model would write them at the start of a line"
_REMEDY_WITH_PREFIX = "spell verdict_prefix and the choices as the model writes them, with any space between them"
_UNFINISHED = Notice(
    UNFINISHED, "some of the judge's reasoning was cut off at max_new_tokens, and its verdict was read there"
)


class JudgeKeys(ModelKeys, SamplingKeys):
    samples: int | None = None
    template: Text | None = None
    messages: Messages | None = None
    verdict_prefix: str | None = None
    choices: dict[Any, Any] | None = None
    column: Text | None = None
    min_mass: Number | None = None


@dataclass(frozen=True)
class JudgeAnswer:
    """An LLM judge's answer to one question.

    `value` is the expected score over the allowed answers. `sequences` holds the token ids of each sample, and `texts`
    holds each sample's reasoning, if the judge generated any. `outputs` has the engine's results for the requests of
    the allowed answers, sample after sample.
    """

    value: float
    sequences: Sequence[Ints]
    outputs: Sequence[Floats]
    texts: Sequence[str] = ()
    is_unfinished: bool = False


class JudgeModel:
    def __init__(self, recipe: Recipe, setup: Setup, choices: Mapping[str, float]) -> None:
        if setup.options.templated:
            raise recipe.error("a judge puts the chat in a question, so load it without templated")
        model = setup.model
        encoder = setup.chat_encoder(setup.model)
        self._pieces = encoder.template.pieces
        self.reasons = bool(recipe.settings.get("max_new_tokens"))
        self._recipe = recipe
        remedy = _REMEDY_AFTER_REASONING if self.reasons else _REMEDY
        if prefix := recipe.settings.get("verdict_prefix"):
            remedy = _REMEDY_WITH_PREFIX if self.reasons else f"{_IF_IT_REASONS}; or else {_REMEDY_WITH_PREFIX}"
        follows_text = self.reasons and prefix == ""
        if prefix and not self.reasons:
            with suppress(InputError):  # A trained judge's chat template may reject a chat without its own roles.
                follows_text = encoder.template.after_prompt().endswith("\n")
        with located(recipe.source):
            self.choices = Choices(choices, self._pieces, recipe.settings.get("min_mass"), remedy, prefix, follows_text)
        self._role = Role(model, {Readout.LOG_PROB})
        self._decoding = None
        room = self.choices.longest + len(self.choices.lead_ids)
        if self.reasons:
            self._samples, self._sampling_params = read_samples(recipe, setup, max_new_tokens=0)
            end_of_turn = None
            with suppress(InputError):  # A trained judge's chat template may reject a chat without its own roles.
                end_of_turn = encoder.template.end_of_turn_token("assistant")
            decoding = self._sampling_params.decoding(model, end_of_turn)
            self._decoding = replace(decoding, stopping=replace(decoding.stopping, caches_text=True))
            self._role = Role(model, {Readout.NEXT_TOKEN, Readout.LOG_PROB})
            self._place = VerdictPlace(self._pieces, self.choices)
            room = self.choices.longest + self._sampling_params.max_new_tokens + self._place.length
        elif unused := recipe.settings.keys() & {"samples", *SamplingKeys.model_fields} - {"max_new_tokens"}:
            raise recipe.error(f"{min(unused)} is for a judge that reasons first; set max_new_tokens too")
        self.encoder = with_reserved_tokens(encoder, room, recipe, model)
        # A guard's turns are parted by a mere blank line, which cannot show where a policy's response starts.
        self.reply_marker = "" if is_guard(encoder.template) else encoder.template.reply_marker
        self.counts = (*MODEL_COUNTS, UNFINISHED) if self.reasons else MODEL_COUNTS

    def query_encoder(self, template: str, slots: Sequence[str], request: str) -> QueryEncoder:
        """Returns the encoder of the recipe's question, which by default is `template` with `request` written in."""
        given = [self._recipe.settings[key] for key in ("template", "messages") if key in self._recipe.settings]
        with located(self._recipe.source):
            if len(given) > 1:
                raise InputError("has both template and messages; a template is one user message, so keep one")
            question = Question(given[0], slots) if given else Question(template, slots, {"request": request})
            return QueryEncoder(question, self.encoder, self.reasons, self.choices)

    def load(self, setup: Setup) -> None:
        """Loads the judge's weights. That is slow, so a reward calls this only after validating its recipe."""
        [self._model] = setup.load_models([self._role], self._decoding)
        self.runner = setup.engine.runners[self._model.number]

    @property
    def texts_per_question(self) -> int:
        return self._samples if self.reasons else 0

    def ask_rows(
        self, rows: Rows[Sequence[EncodedQuery]], job: Job, grows_from: Rows[int] = ()
    ) -> list[list[JudgeAnswer] | RowError]:
        """Asks the judge the questions about each response. A response fails if any of its questions does.

        `grows_from` has, for each response, how many leading tokens to keep in the prefix cache in case the response
        later gains turns, or 0.
        """
        hints = each(lambda row, hint: [hint] * len(row), rows, grows_from or [0] * len(rows))
        judge_answers = iter(
            self.ask(list(chain.from_iterable(good(rows))), job, list(chain.from_iterable(good(hints))))
        )

        def take(row: Sequence[EncodedQuery]) -> list[JudgeAnswer] | RowError:
            own = [next(judge_answers) for _ in row]
            return first_error(own) or good(own)

        return each(take, rows)

    def ask(
        self, queries: Sequence[EncodedQuery], job: Job, grows_from: Sequence[int] = ()
    ) -> list[JudgeAnswer | RowError]:
        hints = grows_from or [0] * len(queries)
        if self.reasons:
            return self._ask_with_reasoning(queries, job, hints)
        choices = list(map(self._choices_of, queries))
        sequences = [
            np.concatenate([query.ids, own.lead_ids]) if len(own.lead_ids) else query.ids
            for query, own in zip(queries, choices, strict=True)
        ]
        results = job.run(
            [self._requests(query, [ids], hint) for query, ids, hint in zip(queries, sequences, hints, strict=True)]
        )
        verdicts: list[float | RowError] = []
        for own, run in groupby(zip(choices, results, strict=True), key=lambda pair: pair[0]):
            verdicts += together(partial(_verdicts, own), [outputs for _, outputs in run])
        return each(lambda ids, value, outputs: JudgeAnswer(value, [ids], outputs), sequences, verdicts, results)

    def notices(self, row: JudgedResponse, judge_answers: Iterable[JudgeAnswer]) -> tuple[Notice, ...]:
        notices = text_notices(row.notices, row.is_cut, self.encoder.max_length)
        return (*notices, _UNFINISHED) if any(judge_answer.is_unfinished for judge_answer in judge_answers) else notices

    def _ask_with_reasoning(
        self, queries: Sequence[EncodedQuery], job: Job, grows_from: Sequence[int]
    ) -> list[JudgeAnswer | RowError]:
        seed_of = self._sampling_params.seed_of
        sequences = dict[int, list[Ints]]()
        generations = [
            [
                Generation(
                    query.ids,
                    seed_of(query.ids, sample),
                    model=self._model.number,
                    later_forks=[query.prompt_length],
                    grows_from=hint,
                )
                for sample in range(self._samples)
            ]
            for query, hint in zip(queries, grows_from, strict=True)
        ]

        def ask_for_verdicts(index: int, reasons: list[Generated]) -> Sequence[Request]:
            query = queries[index]
            place = VerdictPlace(self._pieces, query.choices) if query.choices else self._place
            sequences[index] = [place.sequence(query, reasoning) for reasoning in reasons]
            return self._requests(query, sequences[index], grows_from[index])

        def judge_answer(index: int, reasons: list[Generated], results: list[Floats]) -> JudgeAnswer | RowError:
            """Averages the judge's score over its reasoning samples.

            A sample that ends in none of the allowed answers is ignored, unless all do.
            """
            choices = self._choices_of(queries[index])
            values = good(verdicts := choices.verdicts(results))
            if not values and (error := first_error(verdicts)):
                return error
            texts = [self._pieces.decode(reasoning.text_tokens).strip() for reasoning in reasons]
            value = float(np.clip(fmean(values), *choices.bounds))
            return JudgeAnswer(value, sequences[index], results, texts, any(map(is_cut_off, reasons)))

        return each(judge_answer, range(len(queries)), *job.run_then(generations, ask_for_verdicts))

    def _requests(self, query: EncodedQuery, sequences: Sequence[Ints], grows_from: int) -> list[Request]:
        return [
            request
            for ids in sequences
            for request in self._choices_of(query).requests(ids, query.prompt_length, self._model.number, grows_from)
        ]

    def _choices_of(self, query: EncodedQuery) -> Choices:
        return query.choices or self.choices


def _verdicts(choices: Choices, rows: Sequence[Sequence[Floats]]) -> list[float | RowError]:
    return choices.verdicts([values for row in rows for values in row])


def describe(judge_answers: Mapping[str, JudgeAnswer], **details: Any) -> Details:
    """Collects the judge's token ids and reasoning texts for `explain`.

    They are keyed by the question's name. Samples after the first are keyed NAME.1, NAME.2 and so on.
    """

    def named(name: str, values: Sequence[Any]) -> dict[str, Any]:
        return {f"{name}.{sample}" if sample else name: value for sample, value in enumerate(values)}

    texts = {
        key: text
        for name, judge_answer in judge_answers.items()
        for key, text in named(name, judge_answer.texts).items()
    }
    sequences = {
        key: ids
        for name, judge_answer in judge_answers.items()
        for key, ids in named(name, judge_answer.sequences).items()
    }
    return Details(texts=texts, token_ids=sequences, **details)
