"""Asks a judge typed questions about one text, the "state".

A question's message runs from what is most widely shared to what is its own, so the token tree forks as late as it can:

    instructions ─ state ─┬─ how to answer yes or no ─┬─ question
                          │                           └─ question
                          └─ how to pick a level ─ the levels ─┬─ question
                                                               └─ question

No message depends on the other questions, so neither does its answer, unless the state is cut to fit the longest one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice, product
from string import ascii_uppercase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sidebranch.errors import InputError, ModelError, RowError
from sidebranch.planning.request import Floats, Ints, Request, TopLogProbs, common_prefix
from sidebranch.rewards.decisions import Decision, DecisionCall, Decisions, QuestionType, TypedQuestion
from sidebranch.rewards.judging.choices import Choices
from sidebranch.rewards.judging.layout import Layout
from sidebranch.rewards.judging.model import JudgeAnswer, JudgeModel
from sidebranch.rewards.judging.queries import EncodedQuery
from sidebranch.rewards.judging.question import JudgedText, Question
from sidebranch.rewards.judging.verdict_place import VerdictPlace
from sidebranch.runtime.job import Job
from sidebranch.text.tokenizing import BOUNDARY_TOKENS, CHARACTERS_PER_TOKEN, SharedStart, SplitPoint
from sidebranch.text.truncation import TOO_MANY_CHARACTERS, keep_tokens

# The end of the turn closes the question. A closing tag would be computed again for every question.
_MESSAGE = """\
<state>
{{ state }}
</state>

{{ criterion }}

<question>
{{ prompt }}"""
_AFTER_STATE = SplitPoint("\n</state", ">")
_ANSWER_FORMS = {
    QuestionType.NOUL: "Yes or No",
    QuestionType.CHOICE: "the label of one option",
    QuestionType.SCORE: "the number of one level",
}
_REMEDY = "reword the question, or lower the recipe's min_mass"
_LEAST_STATE_TOKENS = 8


class _Labels(Choices):
    """The labels by which a judge picks a question's options, such as A and B. A label's value is its option's index.

    The requests also read the likeliest token. Each row of a result has the target's log-probability, that token's,
    and that token's id.
    """

    def requests(self, ids: Ints, prompt_length: int, model: int, grows_from: int = 0) -> list[Request]:
        requests = super().requests(ids, prompt_length, model, grows_from)
        return [replace(request, readout=TopLogProbs(k=1, temperature=1.0)) for request in requests]

    def log_probs(self, results: Sequence[Floats]) -> NDArray[np.float64]:
        return super().log_probs([result[:, 0] for result in results])

    def decision(self, answer: JudgeAnswer, count: int, input_tokens: int) -> Decision:
        """Reads the answer to a question of `count` options. As for a verdict, a sample under `min_mass` is ignored."""
        options = {text: int(value) for text, value in self.values.items()}
        log_probs = self.log_probs(answer.outputs)  # [samples, labels]
        log_masses = np.logaddexp.reduce(log_probs, axis=1)
        is_counted = np.exp(log_masses) >= self.min_mass
        by_label = np.exp(log_probs - log_masses[:, None])[is_counted].mean(0)
        shares = np.bincount(list(options.values()), by_label)[:count]  # [count]
        first_tokens = {self.spellings[text][0] for text, option in options.items() if option < count}
        # Rounding may take a sum just past 1, and a client may refuse that.
        probabilities = shares.clip(max=1).tolist() if count > 1 else [1.0]
        mass = min(float(np.exp(log_masses[is_counted]).mean() * shares.sum()), 1.0)
        return Decision(probabilities, mass, int(answer.outputs[0][0, 2]) in first_tokens, input_tokens)


class Decider:
    """Answers typed questions with a judge's model. Its set-up waits for the first call, which may never come."""

    def __init__(self, judge: JudgeModel) -> None:
        self._judge = judge
        self._labels = cache(partial(_make_labels, judge))
        self._layout = cache(partial(_make_layout, judge))

    def decide(self, call: DecisionCall, job: Job) -> Decisions:
        questions = list(call.questions.values())
        # `Choices` needs two answers, so a choice of one option gets a second label, which is left out of the result.
        labels = [self._labels(question.type, max(len(question.options), 2)) for question in questions]
        writer = _Writer(self._judge, *self._layout(bool(call.instructions)), call, self._limit(set(labels)))
        whole = writer.quote(call.state)
        state = writer.fit(whole, questions, job) if self._judge.encoder.truncate else whole
        # The state's KV is cached, since a client may ask more about it later.
        opening = writer.encode(state)
        queries = []
        for question, own in zip(questions, labels, strict=True):
            job.check_cancelled()
            ids = writer.encode(state, question)
            queries.append(EncodedQuery(ids, common_prefix(opening, ids), writer.opens_reasoning, choices=own))
        decisions = {}
        unfinished = 0
        answers = self._judge.ask(queries, job)
        for (name, question), own, query, answer in zip(call.questions.items(), labels, queries, answers, strict=True):
            if isinstance(answer, RowError):
                kind = ModelError if isinstance(answer, ModelError) else InputError
                raise kind(f"question {name!r:.80}: {answer}")
            decisions[name] = own.decision(answer, len(question.options), len(query.ids))
            unfinished += answer.is_unfinished
        return Decisions(decisions, state != whole, unfinished)

    def _limit(self, labels: set[_Labels]) -> int:
        """Returns how many tokens a question's chat may have, so that the judge's reply still fits after it."""
        encoder = self._judge.encoder
        if not self._judge.reasons:
            return encoder.max_length - max(own.longest for own in labels)
        room = max(own.longest + VerdictPlace(encoder.template.pieces, own).length for own in labels)
        return encoder.max_length - encoder.reserved - room


class _Writer:
    """Renders and tokenises the chats of one call, none of which may have more than `limit` tokens."""

    def __init__(self, judge: JudgeModel, form: Question, layout: Layout, call: DecisionCall, limit: int) -> None:
        self._reasons = judge.reasons
        self._form = form
        self._layout = layout
        self._limit = limit
        self._template = judge.encoder.template.with_variables(_variables(call.variables, judge.reasons))
        self._start = SharedStart(_AFTER_STATE)
        closer = layout.closer(self._template)
        self._closing = "" if judge.reasons else closer
        self.opens_reasoning = judge.reasons and bool(closer)
        self.quote = layout.delimiters.escape
        self._columns = {"instructions": self.quote(call.instructions)}

    def encode(self, state: str, question: TypedQuestion | None = None) -> Ints:
        """Returns the ids of a question's chat, up to where the reply starts. `state` is already escaped."""
        text, request = (self.quote(question.text), self._request(question)) if question else ("", "")
        chat = self._form.write(JudgedText(text, [state], self._columns), request)
        if sum(len(turn["content"]) for turn in chat) > self._limit * CHARACTERS_PER_TOKEN:
            raise self._too_long(TOO_MANY_CHARACTERS)
        [rendered] = self._layout.render(self._template, [chat])
        [ids] = self._template.encode([rendered + self._closing], is_prompt=True, start=self._start)
        if len(ids) > self._limit:
            raise self._too_long(f"{len(ids):,} tokens")
        return ids

    def fit(self, state: str, questions: Sequence[TypedQuestion], job: Job) -> str:
        """Cuts off the state's end, so that the longest question fits after the rest."""
        longest = 0
        for question in questions:
            job.check_cancelled()
            longest = max(longest, len(self.encode("", question)))
        room = max(self._limit - longest - BOUNDARY_TOKENS, _LEAST_STATE_TOKENS)
        return keep_tokens(self._template.pieces, state, room)[0]

    def _request(self, question: TypedQuestion) -> str:
        """Tells the judge how to answer, and lists the options that have a text."""
        verb = "Think it through briefly, and then answer" if self._reasons else "Answer"
        options = zip(_label_texts(question.type, len(question.options)), question.options, strict=True)
        # Each option stays on one line, since a further line could pass for another option.
        lines = [f"{label}: " + r"\n".join(self.quote(option).splitlines()) for label, option in options if option]
        return "\n".join([f"{verb} the question about the state with only {_ANSWER_FORMS[question.type]}.", *lines])

    def _too_long(self, size: str) -> InputError:
        return InputError(
            f"the instructions, the state and one question have {size}, but max_length leaves room for {self._limit:,} "
            "tokens; shorten them. With --overflow truncate, the server cuts the state, but never the rest"
        )


def _variables(given: Mapping[str, Any], reasons: bool) -> Mapping[str, Any]:
    """Returns a call's chat template variables. Thinking is off, unless the judge has tokens to think in."""
    if reasons:
        return given
    if given.get("enable_thinking"):
        raise InputError("enable_thinking needs a judge that reasons first; set max_new_tokens in its recipe")
    return {**given, "enable_thinking": False}


def _make_layout(judge: JudgeModel, has_instructions: bool) -> tuple[Question, Layout]:
    system = [{"role": "system", "content": "{{ columns.instructions }}"}] if has_instructions else []
    form = Question([*system, {"role": "user", "content": _MESSAGE}], ["state"])
    return form, Layout(form, judge.encoder.template, _make_labels(judge, QuestionType.NOUL, 2))


def _make_labels(judge: JudgeModel, question_type: QuestionType, count: int) -> _Labels:
    values = {label: index for index, label in enumerate(_label_texts(question_type, count))}
    if question_type is QuestionType.NOUL:
        values |= {label.lower(): index for label, index in values.items()}
    return _Labels(values, judge.encoder.template.pieces, judge.choices.min_mass, _REMEDY)


def _label_texts(question_type: QuestionType, count: int) -> list[str]:
    """Returns the label of each option. A choice's labels have equal lengths, so that none begins another."""
    if question_type is QuestionType.NOUL:
        return ["Yes", "No"]
    if question_type is QuestionType.SCORE:
        return list(map(str, range(count)))
    letters = 1 if count <= len(ascii_uppercase) else 2
    return list(map("".join, islice(product(ascii_uppercase, repeat=letters), count)))
