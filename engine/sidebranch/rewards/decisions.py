"""The arguments and results of `decide`, which asks a judge several typed questions about one text, the "state"."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any


class QuestionType(StrEnum):
    NOUL = auto()  # Yes or no. The name is the protocol's.
    CHOICE = auto()  # One of several named options.
    SCORE = auto()  # One level of an ordered scale.


@dataclass(frozen=True)
class TypedQuestion:
    type: QuestionType
    text: str
    # What the judge is told about each possible answer: yes and then no, the options, or the levels from the worst.
    options: Sequence[str]


@dataclass(frozen=True)
class DecisionCall:
    state: str
    questions: Mapping[str, TypedQuestion]  # by id
    instructions: str = ""  # the system message, if it is not empty
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template

    def __len__(self) -> int:
        return len(self.questions)


@dataclass(frozen=True)
class Decision:
    """The judge's answer to one question. A label is the text, such as Yes, B or 3, by which it picks an option."""

    probabilities: Sequence[float]  # [options]; they sum to 1
    label_mass: float  # the probability of all the labels together, out of the whole vocabulary
    argmax_is_label: bool  # whether the likeliest token at the answer's place begins a label
    input_tokens: int


@dataclass(frozen=True)
class Decisions:
    by_id: Mapping[str, Decision]
    is_cut: bool  # whether the state was truncated
    unfinished: int  # the number of questions whose reasoning was cut off
