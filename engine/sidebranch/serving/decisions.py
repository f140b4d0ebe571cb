"""The request and the reply of `/v1/systemone`, on which vLLM and SGLang take typed questions about one text.

The questions skip pydantic's validation, which would list every error in a large body and stall the server meanwhile.
"""

import json
import math
import time
from typing import Any, Literal
from uuid import uuid4

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from sidebranch.errors import InputError, check_choice, located
from sidebranch.rewards.decisions import Decision, DecisionCall, QuestionType, TypedQuestion
from sidebranch.rewards.traits import RewardInfo
from sidebranch.rows import all_good
from sidebranch.serving.bodies import Reply, with_too_many_variables
from sidebranch.serving.engines import DecisionAnswer
from sidebranch.text.variables import check_variables

_MOST_QUESTIONS = 256
_MOST_OPTIONS = 255
_MOST_LEVELS = 10  # A level's label is one digit.
_MOST_OPTIONS_IN_ALL = 16_384
_SIDES = ("true", "false")
# These fields of vLLM and SGLang would change the answers, so they are taken only if they are empty.
_UNSUPPORTED = ("images", "audio", "videos", "joint", "read_kwargs")
_IGNORED = ("priority", "cache_salt")


class Question(BaseModel):
    type: QuestionType
    instructions: Any = Field(None, description="The question, as text or JSON.")
    criteria: dict[str, Any] | list[Any] | None = Field(
        None,
        description="For noul, optional descriptions of true and false. For choice, each option's name and its "
        "description or null. For score, the levels, worst first.",
    )


class DecisionRequest(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    state: Any = Field(description="What the questions are about, as text or JSON.")
    questions: SkipValidation[dict[str, Question]] = Field(description="Each question, under an id for its answer.")
    instructions: str | None = Field(None, description="The system message.")
    chat_template_kwargs: SkipValidation[dict[str, Any] | None] = None
    model: str | None = None
    request_id: str | None = None

    def count(self) -> int:
        if not isinstance(self.questions, dict) or not 1 <= len(self.questions) <= _MOST_QUESTIONS:
            raise InputError(f"questions must be an object of 1 to {_MOST_QUESTIONS} questions, each under its id")
        return len(self.questions)

    def make_call(self) -> DecisionCall:
        for name, value in (self.model_extra or {}).items():
            if name not in (*_UNSUPPORTED, *_IGNORED):
                raise InputError(f"unknown field {name!r:.80}; the fields are {', '.join(type(self).model_fields)}")
            if value and name in _UNSUPPORTED:
                raise InputError(f"{name} is not supported; the judge reads text, and answers each question alone")
        if self.state is None:
            raise InputError("state must be text or JSON, not null")
        variables = check_variables(self.chat_template_kwargs)
        all_good(list(with_too_many_variables([variables]).values()))
        questions = {}
        for name, given in self.questions.items():
            with located(f"question {name!r:.80}"):
                questions[name] = _read_question(given)
        if (count := sum(len(question.options) for question in questions.values())) > _MOST_OPTIONS_IN_ALL:
            raise InputError(f"the questions have {count:,} options in all, but the limit is {_MOST_OPTIONS_IN_ALL:,}")
        return DecisionCall(_as_text(self.state), questions, self.instructions or "", variables)


class TypedAnswer(BaseModel):
    type: QuestionType
    noul: float | None = Field(None, description="For noul: the probability of yes.")
    choice: str | None = Field(None, description="For choice: the likeliest option's name.")
    score: float | None = Field(None, description="For score: the expected level, counted from 0.")
    legend: dict[str, str] | None = Field(None, description="For score: each level's text, by its number.")
    probabilities: dict[str, float] = Field(description="They sum to 1.")
    confidence: float = Field(description="The highest of the probabilities, times label_mass.")


class Diagnostics(BaseModel):
    label_mass: float = Field(description="The probability of all the answers' labels, out of the whole vocabulary.")
    argmax_is_label: bool = Field(description="Whether the likeliest token at the answer's place begins a label.")


class DecisionUsage(BaseModel):
    input_tokens: int = Field(description="The sum over the questions. Each counts the state, which is computed once.")
    output_tokens: int = Field(description="The tokens of the judge's reasoning, if it reasons first.")


class DecisionReply(BaseModel):
    id: str
    object: Literal["structured_decision"]
    created: int
    model: str
    answers: dict[str, TypedAnswer]
    usage: DecisionUsage
    diagnostics: dict[str, Diagnostics]


def decision_reply(body: DecisionRequest, info: RewardInfo, answer: DecisionAnswer) -> Reply:
    by_id = answer.decisions.by_id
    input_tokens = sum(decision.input_tokens for decision in by_id.values())
    return Reply(
        {
            "id": f"decision-{body.request_id or uuid4().hex}",
            "object": "structured_decision",
            "created": int(time.time()),
            "model": info.name,
            "answers": {name: _answer(body.questions[name], decision) for name, decision in by_id.items()},
            "usage": {"input_tokens": input_tokens, "output_tokens": answer.stats.generated_tokens},
            "diagnostics": {
                name: {"label_mass": decision.label_mass, "argmax_is_label": decision.argmax_is_label}
                for name, decision in by_id.items()
            },
        }
    )


def _read_question(given: object) -> TypedQuestion:
    if not isinstance(given, dict):
        raise InputError("must be an object with a type, instructions and criteria")
    if unknown := given.keys() - Question.model_fields.keys():
        raise InputError(f"unknown field {min(unknown)!r:.80}; the fields are {', '.join(Question.model_fields)}")
    check_choice("type", given.get("type"), list(QuestionType))
    question_type = QuestionType(given["type"])
    question = TypedQuestion(
        question_type, _as_text(given.get("instructions")), _read_options(question_type, given.get("criteria"))
    )
    if not any(map(str.strip, [question.text, *question.options])):
        raise InputError("asks nothing; give it instructions")
    return question


def _read_options(question_type: QuestionType, criteria: object) -> list[str]:
    if question_type is QuestionType.NOUL:
        sides = {} if criteria is None else criteria
        if not isinstance(sides, dict) or sides.keys() - _SIDES:
            raise InputError("the criteria of a noul must be an object that describes true, false or both")
        return [_as_text(sides.get(side)) for side in _SIDES]
    if question_type is QuestionType.CHOICE:
        if not isinstance(criteria, dict) or not 1 <= len(criteria) <= _MOST_OPTIONS:
            raise InputError(f"the criteria of a choice must map 1 to {_MOST_OPTIONS} names to descriptions or null")
        options = [" - ".join(filter(None, [name, _as_text(description)])) for name, description in criteria.items()]
    elif isinstance(criteria, list) and 2 <= len(criteria) <= _MOST_LEVELS:
        options = list(map(_as_text, criteria))
    else:
        raise InputError(f"the criteria of a score must be a list of 2 to {_MOST_LEVELS} levels, worst first")
    if not all(map(str.strip, options)):
        raise InputError("one of its criteria is blank")
    return options


def _as_text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _answer(question: Any, decision: Decision) -> dict[str, Any]:
    """Writes the answer to a question, which is still in the form that the client sent."""
    probabilities = decision.probabilities
    criteria = question.get("criteria")
    fields: dict[str, Any]
    if question["type"] == QuestionType.NOUL:
        names = ["yes", "no"]
        fields = {"noul": probabilities[0]}
    elif question["type"] == QuestionType.CHOICE:
        names = list(criteria)
        fields = {"choice": names[probabilities.index(max(probabilities))]}
    else:
        names = list(map(str, range(len(criteria))))
        expected = math.fsum(level * probability for level, probability in enumerate(probabilities))
        legend = dict(zip(names, map(_as_text, criteria), strict=True))
        # Rounding may take the sum just past the highest level, which verifiers refuses.
        fields = {"score": min(expected, len(names) - 1.0), "legend": legend}
    return {
        "type": question["type"],
        **fields,
        "probabilities": dict(zip(names, probabilities, strict=True)),
        "confidence": max(probabilities) * decision.label_mass,
    }
