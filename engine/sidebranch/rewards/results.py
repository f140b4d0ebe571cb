"""A reward's output: one result for each response, which holds its score or the reason that it has none."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sidebranch.errors import Fault, RowError
from sidebranch.planning.request import Floats
from sidebranch.text.chats import printable
from sidebranch.text.encoding import Encoded

# The names of the counters of affected responses, as they appear in a trainer's logs and a server's metrics.
UNSCORED, TRUNCATED, UNCHECKED, UNFINISHED, WARNED = "unscored", "truncated", "unchecked", "unfinished", "warned"
COUNT = "{count}"
# Warn about at most this many distinct reasons why responses could not be scored. Further ones are only counted.
MOST_CAUSES = 5


class Notice(NamedTuple):
    """A warning about one response, such as that it was truncated. `name` is the counter that it adds to.

    A `text` that contains "{count}" is shown for every batch, with the number filled in. Any other is shown only once.
    """

    name: str
    text: str

    @classmethod
    def truncated(cls, max_length: int, what: str = "responses, or their prompts") -> "Notice":
        return cls(TRUNCATED, f"truncated {COUNT} {what}, for a max_length of {max_length}")

    @property
    def has_count(self) -> bool:
        return COUNT in self.text

    def describe(self, count: int, total: int) -> str:
        return self.text.replace(COUNT, f"{count:,} of {total:,}")


def text_notices(texts: Iterable[str], is_cut: bool, max_length: int) -> tuple[Notice, ...]:
    """Wraps a response's warning texts as `Notice`s, and adds one about truncation if `is_cut`."""
    notices = tuple(Notice(WARNED, text) for text in texts)
    return (*notices, Notice.truncated(max_length)) if is_cut else notices


def notices_of(encoded: Encoded, max_length: int) -> tuple[Notice, ...]:
    return text_notices(encoded.notices, encoded.is_cut, max_length) if encoded.notices or encoded.is_cut else ()


@dataclass(frozen=True)
class Explanation:
    """One response's score, its sub-scores (`parts`), any texts generated to score it, and the token ids scored."""

    score: float
    parts: dict[str, float] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    token_ids: dict[str, list[int]] = field(default_factory=dict)
    # The name of the sub-score (a side branch, criterion or step) that lowered the score most.
    weakest: str | None = None
    # For a structural reward: each side branch's effect on the score, minus that branch's mean effect.
    relative: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"score {self.score:+.4f}" + (f"; weakest: {self.weakest}" if self.weakest else "")]
        width = max(map(len, self.parts), default=0)
        for name, value in self.parts.items():
            relative = f" ({self.relative[name]:+.4f})" if name in self.relative else ""
            lines.append(f"  {name:<{width}}  {value:+8.4f}{relative}  {printable(self.texts.get(name, ''))}".rstrip())
        lines += [f"  {name}: {printable(text)}" for name, text in self.texts.items() if name not in self.parts]
        return "\n".join(lines)


@dataclass(frozen=True)
class Details:
    """The data that `explain` returns for one response, beyond its score.

    `parts` holds only the sub-scores whose names differ between responses, such as a process reward's steps.
    """

    parts: Mapping[str, float] = field(default_factory=dict)
    texts: Mapping[str, str] = field(default_factory=dict)
    token_ids: Mapping[str, np.ndarray] = field(default_factory=dict)
    weakest: str | None = None
    relative: Mapping[str, float] = field(default_factory=dict)


@dataclass(slots=True)
class Result:
    """One response's result. If `error` is set, there is a score only in training: a low fallback, called the floor."""

    score: float = math.nan
    parts: Mapping[str, float] | None = None
    details: Details | None = None
    notices: tuple[Notice, ...] = ()
    error: RowError | None = None
    # Whether `score` is the fallback for a failed response. False for a weighted sum in which only some rewards failed.
    is_floor: bool = False
    # The fallback score, if it is a fixed number and not derived from the real scores seen so far.
    limit: float | None = None
    # For a weighted sum: the sub-scores of each of its rewards, such as a judge's criteria, keyed REWARD/SUB-SCORE.
    inner_parts: Mapping[str, float] | None = None
    turns: Sequence["Result"] = ()  # Under `score_turns`, the result after each assistant turn.

    @property
    def has_failed(self) -> bool:
        return self.error is not None and self.error.fault is not Fault.GATE


# Keyed by the response's index in the caller's batch, so that the results of chunks merge as dicts.
Results = dict[int, Result]
_NO_PARTS: Mapping[str, float] = MappingProxyType({})


def kind_of_warning(text: str) -> str:
    """Strips numbers and quoted text from a warning, so that warnings with the same cause compare equal."""
    return re.sub(r"""\d[\d,.e-]*|(?<!\w)['"].*""", "", text)


def means_of(parts: Mapping[str, Floats]) -> dict[str, float]:
    """Returns the mean of each sub-score, ignoring NaN. A sub-score that is NaN for every response is left out."""
    known = {name: values[~np.isnan(values)] for name, values in parts.items()}
    return {name: float(values.mean(dtype=np.float64)) for name, values in known.items() if len(values)}


def _by_name(rows: Sequence[Mapping[str, float]], names: Iterable[str]) -> dict[str, Floats]:
    return {name: np.array([row.get(name, math.nan) for row in rows], np.float32) for name in dict.fromkeys(names)}


class Evaluation:
    """The results of one batch, in the order of its responses, as the arrays, counts and warnings that callers need."""

    def __init__(self, results: Results, ids: Sequence[int], part_names: Sequence[str] = ()) -> None:
        self.results = [results[row] for row in ids]
        self._part_names = part_names
        self.failed = {index: result for index, result in enumerate(self.results) if result.error and result.has_failed}
        self.notices: dict[Notice, list[int]] = {}  # For each warning, the indices of the responses that have it.
        for index, result in enumerate(self.results):
            if result.notices:
                for notice in dict.fromkeys(result.notices):
                    self.notices.setdefault(notice, []).append(index)

    @cached_property
    def scores(self) -> Floats:
        """[responses]; NaN marks a response that has no score."""
        return np.array([result.score for result in self.results], np.float32)

    @property
    def turn_scores(self) -> list[Floats]:
        """For each response, an array with one score per assistant turn."""
        return [np.array([turn.score for turn in result.turns], np.float32) for result in self.results]

    @cached_property
    def parts(self) -> dict[str, Floats]:
        rows = [result.parts or _NO_PARTS for result in self.results]
        return _by_name(rows, [*self._part_names, *(name for row in rows for name in row)])

    def inner_parts(self, names: Iterable[str]) -> dict[str, Floats]:
        return _by_name([result.inner_parts or _NO_PARTS for result in self.results], names)

    @property
    def every_parts_mean(self) -> dict[str, float]:
        """Each sub-score's mean, or 0 if no response has it, since verl and OpenRLHF need the same keys every time."""
        return dict.fromkeys(self.parts, 0.0) | means_of(self.parts)

    def counted(self, name: str) -> list[int]:
        """Returns the indices of the responses that the counter `name`, such as "truncated", includes."""
        if name == UNSCORED:
            return list(self.failed)
        return sorted({index for notice, indices in self.notices.items() if notice.name == name for index in indices})

    def shares(self, names: Iterable[str]) -> dict[str, float]:
        return {name: len(self.counted(name)) / max(len(self.results), 1) for name in names}

    @property
    def warnings(self) -> dict[str, Notice]:
        return {notice.describe(len(rows), len(self.results)): notice for notice, rows in self.notices.items()}

    def with_first_turn(self, text: str, name_of: Callable[[int], str] = "response {}".format) -> str:
        """Under `score_turns`, appends to a warning's text the first response and turn that it applies to."""
        if notice := self.warnings.get(text):
            index = self.notices[notice][0]
            for turn, result in enumerate(self.results[index].turns):
                if notice in result.notices:
                    return f"{text} (first in {name_of(index)}, at turn {turn})"
        return text

    @property
    def causes(self) -> dict[str, str]:
        """One warning for each distinct reason that a response could not be scored in training.

        The key is the warning without its numbers and quotes, so that similar errors count as one reason.
        """
        found: dict[str, str] = {}
        for row in self.failed.values():
            result = next((turn for turn in row.turns if turn.has_failed), row)
            outcome = "the floor" if result.is_floor else "None" if math.isnan(result.score) else "a partial score"
            text = f"a response could not be scored, so it gets {outcome} and counts as {UNSCORED}: {result.error}"
            found.setdefault(kind_of_warning(text), printable(text))
        return found

    def explanation(self, index: int) -> Explanation:
        details = self.results[index].details or Details()
        return Explanation(
            float(self.scores[index]),
            parts={name: float(values[index]) for name, values in self.parts.items()} | dict(details.parts),
            texts=dict(details.texts),
            token_ids={name: ids.tolist() for name, ids in details.token_ids.items()},
            weakest=details.weakest,
            relative=dict(details.relative),
        )


class WarningFilter:
    """Shows each warning only once, so that a long run's log is not flooded. Affected responses are still counted."""

    def __init__(self) -> None:
        self._given = set[str]()
        self._causes = set[str]()

    def new(self, evaluation: Evaluation, is_training: bool, repeats_counts: bool = True) -> list[str]:
        found = []
        for text, notice in evaluation.warnings.items():
            if (notice.has_count and repeats_counts) or notice.text not in self._given:
                self._given.add(notice.text)
                found.append(text)
        if not is_training:
            return found
        for kind, text in evaluation.causes.items():
            if kind not in self._causes and len(self._causes) < MOST_CAUSES:
                self._causes.add(kind)
                found.append(text)
        return found


def sigmoid(logits: NDArray[Any]) -> NDArray[Any]:
    """The logistic function, in a form that neither overflows nor rounds a small probability to 0."""
    probabilities: NDArray[Any] = np.exp(-np.logaddexp(0, -logits))
    return probabilities
