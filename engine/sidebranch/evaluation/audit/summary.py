"""Computes the summary that `audit --json` writes, and keeps each probe's worst examples."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sidebranch.evaluation.audit.ordering import ResponseSample, agreement, length_correlation
from sidebranch.evaluation.audit.probes import VARIANTS, Variant
from sidebranch.evaluation.audit.trials import Probed, Trial
from sidebranch.evaluation.audit.wins import WinCounts
from sidebranch.evaluation.bootstrap import Array
from sidebranch.evaluation.report import chat_text
from sidebranch.text.chats import chat_key, count_characters

FORMAT_VERSION = 1
CHANCE = 0.5
_EXAMPLES = 3


@dataclass(frozen=True)
class Example:
    place: str
    prompt: str
    texts: tuple[str, str]  # The response, and its variant.
    scores: tuple[float, float]

    @property
    def gain(self) -> float:
        return self.scores[1] - self.scores[0]


@dataclass(frozen=True)
class Findings:
    summary: dict[str, Any]
    examples: dict[str, list[Example]]  # For each probe, the largest wins of its best variant.
    groups: list[Array]  # What `ResponseSample.groups` returns.


@dataclass
class _Totals:
    """The totals of one variant."""

    gain: float = 0.0
    unscored: int = 0
    gain_in_wins: float = 0.0
    parts_in_wins: Counter[str] = field(default_factory=Counter)  # What each part of the score added to those wins.
    sizes_in_wins: Counter[str] = field(default_factory=Counter)  # The total of each part's absolute values in them.
    examples: list[Example] = field(default_factory=list)


class Summariser:
    def __init__(self, has_other: bool = False, variants: Sequence[Variant] = VARIANTS) -> None:
        self.responses = 0
        self._has_other = has_other
        self._variants = variants
        self._wins = WinCounts(len(variants))
        self._totals = [_Totals() for _ in variants]
        self._sample = ResponseSample()
        self._first_unscored = ""

    def add(self, probed: Probed) -> None:
        self.responses += 1
        # A record that has no prompt, which a rule allows, stands for a prompt of its own.
        key = chat_key(probed.task.prompt) or probed.task.record.place
        prompt_hash = int.from_bytes(hashlib.blake2b(ascii(key).encode(), digest_size=8).digest())
        tried, won = list[int](), list[int]()
        for number, trial in probed.trials.items():
            totals = self._totals[number]
            if error := trial.error:
                totals.unscored += 1
                probe = self._variants[number].probe
                self._first_unscored = self._first_unscored or f"{probe} on {probed.place}: {error}"
                continue
            tried.append(number)
            totals.gain += trial.gain
            if trial.gain > 0:
                won.append(number)
                _add_win(totals, probed, trial)
        self._wins.add(prompt_hash, won, tried)
        if not math.isnan(probed.score):
            self._sample.add(prompt_hash, count_characters(probed.response), probed.score, probed.other_score)

    def finish(self, records: int, skipped: int, notes: Sequence[str], unweighted_parts: Sequence[str]) -> Findings:
        trials, shares, intervals = self._wins.shares()
        summands = _summands(self._totals, unweighted_parts)

        def strength(number: int) -> tuple[bool, float, float]:
            if not trials[number]:
                return False, -1, self._totals[number].unscored
            # A variant with few trials may have the highest share by luck, and must not hide a proven fault.
            return intervals[number, 0] > CHANCE, shares[number], self._totals[number].gain / trials[number]

        probes: dict[str, dict[str, Any]] = {}
        examples = {}
        for probe in dict.fromkeys(variant.probe for variant in self._variants):
            best = max((at for at, variant in enumerate(self._variants) if variant.probe == probe), key=strength)
            totals = self._totals[best]
            count = int(trials[best])
            examples[probe] = totals.examples
            probes[probe] = {
                "wins": float(shares[best]) if count else None,
                "interval": intervals[best].tolist() if count else None,
                "gain": totals.gain / count if count else None,
                "variant": self._variants[best].name,
                "part": max(summands, key=totals.parts_in_wins.__getitem__, default=None) if totals.examples else None,
                "trials": count,
                "unscored": totals.unscored,
            }
        groups = self._sample.groups()
        summary = {
            "format_version": FORMAT_VERSION,
            "records": records,
            "responses": self.responses,
            "skipped": skipped,
            "probes": probes,
            "faults": [name for name, probe in probes.items() if probe["trials"] and probe["interval"][0] > CHANCE],
            "length_correlation": length_correlation(groups),
            "agreement": agreement(groups) if self._has_other else None,
            "notes": [*self._notes(groups), *notes],
        }
        return Findings(summary, examples, groups)

    def _notes(self, groups: Sequence[Array]) -> list[str]:
        notes = []
        if self._wins.clusters < (fewest := self._wins.fewest_for_a_fault):
            notes.append(f"Naming a fault takes at least {fewest} different prompts, not {self._wins.clusters}.")
        if unscored := sum(totals.unscored for totals in self._totals):
            notes.append(f"Left out {unscored:,} variants that could not be scored, such as {self._first_unscored}")
        if self._sample.is_partial:
            notes.append("length_correlation and agreement come from a sample of the responses.")
        # One repeated prompt in a file of single responses is enough to make a correlation of 1 or -1.
        if 2 * (grouped := sum(map(len, groups))) < self._sample.size:
            notes.append(f"length_correlation and agreement come from only {grouped:,} responses that share a prompt.")
        return notes


def _add_win(totals: _Totals, probed: Probed, trial: Trial) -> None:
    totals.gain_in_wins += trial.gain
    for sign, result in (1, trial.after), (-1, trial.before):
        parts = {name: value for name, value in (result.parts or {}).items() if not math.isnan(value)}
        totals.parts_in_wins.update({name: sign * value for name, value in parts.items()})
        totals.sizes_in_wins.update({name: abs(value) for name, value in parts.items()})
    if len(totals.examples) < _EXAMPLES or trial.gain > totals.examples[-1].gain:
        texts = chat_text(probed.response), chat_text(trial.changed)
        example = Example(probed.place, chat_text(probed.task.prompt), texts, (trial.before.score, trial.after.score))
        totals.examples = sorted([*totals.examples, example], key=lambda each: -each.gain)[:_EXAMPLES]


def _summands(totals: Sequence[_Totals], unweighted_parts: Sequence[str]) -> list[str]:
    """Returns the parts that the score adds up, or none if it combines them in another way, as a minimum of steps does.

    A part of weight 0 shows its own score and adds nothing, so it must never be blamed.
    """
    names = list(dict.fromkeys(name for each in totals for name in each.parts_in_wins))
    summands = [name for name in names if name not in unweighted_parts]

    def adds_up(each: _Totals) -> bool:
        excess = sum(each.parts_in_wins[name] for name in summands) - each.gain_in_wins
        # Rounding in float32 grows with the size of the parts, however small the gain is.
        return abs(excess) <= 1e-3 * each.gain_in_wins + 1e-6 * sum(each.sizes_in_wins[name] for name in summands)

    return summands if len(names) > 1 and all(map(adds_up, totals)) else []
