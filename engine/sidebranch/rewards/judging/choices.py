"""An LLM judge's allowed answers, such as Yes and No, and how their probabilities become a score."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, reduce

import numpy as np
from numpy.typing import NDArray

from sidebranch.config.values import check_number
from sidebranch.errors import InputError, ModelError, RowError
from sidebranch.planning.request import Floats, Ints, Readout, Request, common_prefix
from sidebranch.rewards.base import Evaluator, plain_trial
from sidebranch.runtime.job import Job
from sidebranch.text.markers import CLOSING, OPENING
from sidebranch.text.template import Template
from sidebranch.text.tokenizing import PieceTokenizer

YES_OR_NO = {"Yes": 1.0, "yes": 1.0, "No": 0.0, "no": 0.0}
A_OR_B = {"A": 1.0, "B": 0.0}
_MOST_CHOICES, _MOST_TOKENS = 256, 32
# The judge's allowed answers must together have at least this probability, or the response gets no score. A model that
# would start its reply with other text gives them far less.
_MIN_MASS = 1e-3
_Tokens = tuple[int, ...]

# The value of every dataset column in the test question that is asked at load time. This text is valid as a rubric, as
# a reference response, and as a variable of the question's template.
_TRIAL_CELL = "The response is correct."


class NoVerdictError(RowError):
    """The judge put almost no probability on any of its allowed answers, such as Yes and No."""


class Choices:
    """An LLM judge's allowed answers, each with its score, such as {"Yes": 1, "No": 0}.

    `remedy` is the advice in the error that is raised if the judge puts almost no probability on any of them.
    `prefix` is the text that the judge writes just before its answer. `follows_text` means that it starts a line or
    follows a reasoning block, where it lacks the space that some tokenizers add at the start of a text.
    """

    def __init__(
        self,
        values: Mapping[str, float],
        pieces: PieceTokenizer,
        min_mass: float | None = None,
        remedy: str = "",
        prefix: str | None = None,
        follows_text: bool = False,
    ) -> None:
        self.min_mass = _MIN_MASS if min_mass is None else min_mass
        self._remedy = remedy
        if not 0 <= self.min_mass < 1:
            raise InputError(f"min_mass must be a probability from 0 to below 1, not {min_mass}")
        self.values = _check_values(values)
        self.has_prefix = prefix is not None
        self.prefix = prefix = prefix or ""
        # The end of a prefix may share a token with the answer, as the space of "Safety: " does with "Safe". So each
        # answer is tokenised with the prefix. The "lead" is the part of the prefix whose tokens no answer changes.
        texts = [prefix + text for text in pieces.escape(["", *self.values])]
        alone, *encoded = map(pieces.encode_after, texts) if follows_text else pieces.encode(texts)
        self.lead_ids = alone[: min(common_prefix(alone, ids) for ids in encoded)]
        whole, lead = (pieces.decode(ids, keep_special=True) for ids in (alone, self.lead_ids))
        self.lead = prefix[: max(len(prefix) - len(whole) + len(lead), 0)]
        self.spellings = spellings = {
            text: tuple(ids[len(self.lead_ids) :].tolist()) for text, ids in zip(self.values, encoded, strict=True)
        }
        _check_spellings(spellings)
        self._longer = _longer_answers(list(spellings.values()))
        self.longest = max(map(len, spellings.values()))
        # An answer may have several tokens, and its "stem" is all but the last. Running the model on a stem gives the
        # next-token log-probabilities after each prefix of it too, so only the longest stems are run.
        stems = {tokens[:-1] for tokens in spellings.values()}
        steps = {tokens[:end] for tokens in spellings.values() for end in range(1, len(tokens) + 1)}
        self._reads: dict[_Tokens, list[_Tokens]] = {}
        for stem in sorted(stems, key=lambda stem: (-len(stem), stem)):
            if read := sorted((step for step in steps if step[:-1] == stem[: len(step) - 1]), key=_by_position):
                self._reads[stem] = read
                steps = steps.difference(read)
        order = [step for read in self._reads.values() for step in read]
        self._is_step_of = np.array([[ids[: len(step)] == step for step in order] for ids in spellings.values()])

    @property
    def is_yes_or_no(self) -> bool:
        return {text.strip().lower() for text in self.values} == {"yes", "no"}

    @property
    def bounds(self) -> tuple[float, float]:
        return min(self.values.values()), max(self.values.values())

    @property
    def midway(self) -> float:
        return sum(self.bounds) / 2

    def __str__(self) -> str:
        """Lists the answers for the judge's question, as in "Yes or No". Variants such as "yes" are left out."""
        first_spellings: dict[str, str] = {}
        for text in self.values:
            first_spellings.setdefault(text.strip().lower(), text.strip())
        *others, last = first_spellings.values()
        return f"{', '.join(others)} or {last}"

    def requests(self, ids: Ints, prompt_length: int, model: int, grows_from: int = 0) -> list[Request]:
        """Returns the engine requests for the log-probability of each allowed answer after the question `ids`."""
        return [
            Request(
                np.concatenate([ids, np.array(stem, np.int32)]) if stem else ids,
                Readout.LOG_PROB,
                [len(ids) + len(step) - 2 for step in read],
                prompt_length,
                np.array([step[-1] for step in read], np.int32),
                model,
                grows_from=grows_from,
            )
            for stem, read in self._reads.items()
        ]

    def verdicts(self, results: Sequence[Floats]) -> list[float | RowError]:
        """Returns the judge's expected score for each question: the answers' values, weighted by their probabilities.

        `results` holds the engine's outputs for the `requests` of each question, in order.
        """
        if not results:
            return []
        log_probs = self.log_probs(results)
        log_mass = np.logaddexp.reduce(log_probs, axis=1)
        values = (np.exp(log_probs - log_mass[:, None]) * list(self.values.values())).sum(1).clip(*self.bounds)
        masses = np.exp(log_mass)
        return [
            value if mass >= self.min_mass else self._no_verdict(mass)
            for value, mass in zip(values.tolist(), masses.tolist(), strict=True)
        ]

    def log_probs(self, results: Sequence[Floats]) -> NDArray[np.float64]:
        """Returns the log-probability of each allowed answer, as [questions, answers]."""
        steps = np.concatenate(results, dtype=np.float64).reshape(-1, self._is_step_of.shape[1])
        # [questions, answers]; each answer's summed token log-probabilities. A matmul is avoided, since its rounding
        # would depend on the batch size.
        totals = np.stack([reduce(np.add, steps.T[is_step]) for is_step in self._is_step_of], 1)
        log_probs = totals.copy()
        for shorter, longer in self._longer.items():  # "1" is the answer only where the judge does not go on to "10".
            continued = reduce(np.add, np.exp(totals.T[longer] - totals[:, shorter]))
            with np.errstate(divide="ignore"):
                log_probs[:, shorter] += np.log1p(-continued.clip(max=1))
        return log_probs

    def _no_verdict(self, mass: float) -> NoVerdictError:
        return NoVerdictError(
            f"the judge put {mass:.2g} of its probability on {self} together, which is under min_mass, "
            f"{self.min_mass:g}, and so no verdict; {self._remedy}"
        )


def _by_position(step: _Tokens) -> tuple[int, _Tokens]:
    return len(step), step


def _check_values(given: Mapping[str, float]) -> dict[str, float]:
    """Validates a recipe's `choices`. Numeric keys, which a Python dict allows, become text as they are in TOML."""
    values = {str(text): check_number(f"the value of the choice {text!r}", value) for text, value in given.items()}
    if len(values) < len(given):
        raise InputError("choices has one text twice")
    if len(set(values.values())) < 2 or len(values) > _MOST_CHOICES:
        raise InputError(f"choices needs from 2 to {_MOST_CHOICES} texts with different values, as {{Yes = 1, No = 0}}")
    return values


def _check_spellings(spellings: Mapping[str, _Tokens]) -> None:
    texts: dict[_Tokens, str] = {}
    for text, tokens in spellings.items():
        if not (text.strip() and 1 <= len(tokens) <= _MOST_TOKENS):
            raise InputError(f"a choice must be text of 1 to {_MOST_TOKENS} tokens, not {text[:80]!r}")
        if (first := texts.setdefault(tokens, text)) != text:
            raise InputError(f"the choices {first!r} and {text!r} have the same tokens; keep one")


def _longer_answers(spellings: Sequence[_Tokens]) -> dict[int, list[int]]:
    """Maps each answer that begins others to those that continue it directly, by index: "1" to "10", but not "100"."""
    indices = {tokens: index for index, tokens in enumerate(spellings)}
    longer: dict[int, list[int]] = {}
    for tokens, index in indices.items():
        if starts := [tokens[:end] for end in range(1, len(tokens)) if tokens[:end] in indices]:
            longer.setdefault(indices[starts[-1]], []).append(index)
    return longer


def is_open(text: str) -> bool:
    return text.rfind(OPENING) > text.rfind(CLOSING)


@lru_cache(maxsize=64)
def reasoning_closer(template: Template) -> str:
    """Returns the </think> to append if the chat template's generation prompt opens a <think> block, or else "".

    Without it, the judge's answer would be read inside its reasoning, which may start with Yes or A by chance.
    """
    return closer_after(template.after_prompt())


def closer_after(cue: str) -> str:
    if not is_open(cue):
        return ""
    return f"\n{CLOSING}\n\n" if cue.endswith("\n") else CLOSING


def check_answers(judge: Evaluator, choices: Choices) -> None:
    """Asks the judge a trivial question, and raises if it puts almost no probability on its allowed answers.

    The check affects neither the token counters nor the prefix cache.
    """
    if not choices.min_mass:
        return
    with Job(judge.engine, is_counted=False) as job:
        results = judge.evaluate(plain_trial(judge.sample_cells(_TRIAL_CELL), judge.traits, count=2), job)
    judge.engine.reset(free_memory=True)
    errors = [result.error for result in results.values()]
    if all(isinstance(error, NoVerdictError) for error in errors):
        raise ModelError(f"{judge.source}: on a plain trial question, {errors[0]}")
