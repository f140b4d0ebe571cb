"""Reads labelled records, and tells which benchmark and which subset each belongs to."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

from sidebranch.data.cells import decode_if_nested
from sidebranch.data.files import Reader
from sidebranch.data.record import Record, as_written
from sidebranch.data.shapes import has_responses
from sidebranch.data.tasks import ERROR_FIELD, Task, bad_task, read_task
from sidebranch.errors import InputError, check_choice
from sidebranch.evaluation.rewardbench import REWARDBENCH_2_SUBSETS
from sidebranch.rewards.call import step_name
from sidebranch.text.steps import given_steps

DOMAINS = ("chat", "math", "code", "safety")
DOMAIN_NAMES = ["chat", "math", "code", "safety-refuse", "safety-response", "safety"]
STYLE_NAMES = ("concise", "detailed", "markdown")
STYLES = len(STYLE_NAMES)
_DOMAIN_IN_NAME = re.compile(f"(?<![a-z])({'|'.join(DOMAIN_NAMES)})(?![a-z])".replace("-r", "[-_]r"))
PROCESSBENCH_SUBSETS = ("gsm8k", "math", "olympiadbench", "omnimath")
_PROCESSBENCH_ID = re.compile(rf"({'|'.join(PROCESSBENCH_SUBSETS)})-\d+")
_QUESTION = re.compile(r"\s*(ref|tied)\s*:\s*(\d{1,18})\s*", re.IGNORECASE)


class CaseKind(Enum):
    """The rule by which a record is counted."""

    PAIRS = auto()
    RM_BENCH = auto()
    BEST_OF_FOUR = auto()  # RewardBench 2
    TIES = auto()  # RewardBench 2's subset of that name
    CANDIDATES = auto()
    STEPS = auto()  # ProcessBench


@dataclass(frozen=True, slots=True)
class Case:
    """One labelled record. Its responses and scores are the chosen and then the rejected, or else the candidates.

    A record of steps has a score for each step, and one label: its first wrong step, or -1.
    """

    task: Task  # with no responses, if a scored file has no texts; with an error, if it is skipped
    sizes: tuple[int, ...]  # (chosen, rejected), (candidates,) or (steps,)
    kind: CaseKind = CaseKind.PAIRS
    subset: str = ""  # for RM-Bench, the domain
    labels: Sequence[float] = ()  # of candidates
    scores: Sequence[float] = ()
    explanations: Sequence[Any] = ()
    other_scores: Sequence[float] = ()  # of the run that it is compared against
    meetings: Sequence[float] = ()  # If a judge compared them, this has each pair's chance that the chosen one wins.
    other_meetings: Sequence[float] = ()
    question: tuple[str, int] | None = None  # in Ties: ref or tied, and the number that the two records share
    ballots: Sequence[int] = ()  # With --answer, this numbers each candidate's final answer. -1 is for none.

    @property
    def runs(self) -> tuple[Sequence[float], ...]:
        return (self.scores, self.other_scores) if self.other_scores else (self.scores,)

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.task.record.place}: {cause}")


def read_cases(
    reader: Reader, files: Sequence[str], scored: bool, domain: str | None, skip_bad: bool, needs_labels: bool = True
) -> Iterator[Case]:
    """Yields the files' cases. A prompt is not yet required, since only a reward that reads it needs one."""
    if domain is not None:
        check_choice("--domain", domain := domain.lower(), DOMAIN_NAMES)
    for file, default_subset in zip(files, _subset_names(files), strict=True):
        named_domain, is_first = domain, True
        for case in read_unclassified(reader, file, scored, skip_bad):
            if case.task.error:
                yield case
                continue
            if is_first:
                named_domain, is_first = domain or _domain_of(file, case), False
            try:
                yield _classify(case, named_domain, default_subset, needs_labels)
            except InputError as error:
                yield skipped(case.task.record, str(error), skip_bad)


def _subset_names(files: Sequence[str]) -> list[str]:
    """Names each of several files. Where two have one name, as a/test.jsonl and b/test.jsonl do, folders are added."""
    paths = [Path(os.path.abspath(file)) for file in files]
    if len({path.name for path in paths}) == len(set(paths)):
        return [path.name if len(files) > 1 else "" for path in paths]
    common = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(common).as_posix() for path in paths]


def read_unclassified(reader: Reader, file: str, scored: bool, skip_bad: bool) -> Iterator[Case]:
    """Yields a file's cases with their texts and any scores, but with no kind, subset or labels yet."""
    for record in reader.read(file, keep_bad=skip_bad):
        try:
            yield _with_scores(record) if scored and not record.fault else _with_texts(record)
        except InputError as error:
            yield skipped(record, str(error), skip_bad)


def skipped(record: Record, cause: str, skip_bad: bool) -> Case:
    """Returns the case that stands for a bad record. Without `skip_bad`, it raises the error instead."""
    return Case(bad_task(record, f"{record.place}: {cause}", skip_bad), ())


def _finite(value: Any, name: str) -> float:
    try:
        if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
            return float(value)
    except OverflowError:
        pass
    raise InputError(f"{name} must be a finite number, not {'null' if value is None else repr(value)[:40]}")


def _with_texts(record: Record) -> Case:
    task = read_task(record, needs_prompt=False)
    if task.response_fields[0].name == "steps":
        return Case(task, (len(given_steps(task.responses[0][0])),), CaseKind.STEPS)
    if task.response_fields[0].role == "response":
        raise InputError(
            "has one response, so nothing to compare; it needs chosen and rejected, or responses and labels"
        )
    return Case(task, tuple(len(field.responses) for field in task.response_fields))


def _with_scores(record: Record) -> Case:
    if (earlier := record.fields.get(ERROR_FIELD)) and not _find(record, "scores", "score_chosen"):
        raise InputError(f"has no scores, and only --skip-bad leaves it out. It was skipped before: {earlier!s:.200}")
    if _find(record, "steps") and not has_responses(record) and not _find(record, "scores", "score_chosen"):
        return with_step_scores(
            _with_texts(record), decode_if_nested(_find(record, "score_explanation").get("score_explanation"))
        )
    case = _with_texts(record) if has_responses(record) else None
    is_pair = len(case.sizes) == 2 if case else not _find(record, "scores")
    names = ("score_chosen", "score_rejected") if is_pair else ("scores",)
    fields = record.find(*names, *(f"{name}_explanation" for name in names))
    scores: list[float] = []
    sizes, explanations = [], []
    for index, name in enumerate(names):
        if name not in fields:
            raise InputError(f"has no {name}; score the file first, or give --model in place of --scored")
        values = _listed(fields[name])
        if not values or (case and len(values) != case.sizes[index]):
            raise InputError(f"{name} has {len(values)} scores for {case.sizes[index] if case else 'its'} responses")
        scores += [_finite(value, name) for value in values]
        sizes.append(len(values))
        explanations += _listed(fields.get(f"{name}_explanation") or [])
    if explanations and len(explanations) != len(scores):
        raise InputError(f"has {len(explanations)} explanations for {len(scores)} scores")
    for explanation in explanations if is_pair else ():
        if not isinstance(explanation, dict) or not isinstance(explanation.get("parts"), dict):
            raise InputError("an explanation must be an object with parts")
        for name, value in explanation["parts"].items():
            _finite(value, f"the part {name}")
    task, meetings = case.task if case else Task(record, [], []), _read_meetings(record, *sizes) if is_pair else ()
    return Case(task, tuple(sizes), scores=scores, explanations=explanations, meetings=meetings)


def with_step_scores(case: Case, explanation: Any) -> Case:
    """A step that was cut off is not read, and so is never the first that seems wrong."""
    parts = explanation.get("parts") if isinstance(explanation, dict) else None
    if not isinstance(parts, dict) or step_name(0) not in parts or step_name(case.sizes[0]) in parts:
        raise InputError(
            "has no score_explanation with its steps' values; score it by a process reward, with --explain"
        )
    names = map(step_name, range(case.sizes[0]))
    return replace(case, scores=[_finite(1 if parts.get(name) is None else parts[name], name) for name in names])


def _read_meetings(record: Record, chosen: int, rejected: int) -> list[float]:
    """A field of that name that is no list is the user's, from before sidebranch wrote one."""
    if not isinstance(rows := decode_if_nested(_find(record, "meetings").get("meetings")), list):
        return []
    if [isinstance(row, list) and len(row) for row in rows] != [rejected] * chosen:
        raise InputError(f"meetings must have a list for each of {chosen} chosen responses, with {rejected} numbers")
    return [_finite(chance, "each of meetings") for row in rows for chance in row]


def _find(record: Record, *names: str) -> dict[str, Any]:
    """A table that has records of several kinds has an empty cell where a record lacks a field."""
    return {name: value for name, value in record.find(*names).items() if value is not None and value != ""}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _domain_of(file: str, first: Case) -> str | None:
    """Returns the domain in a name such as chat_filtered.json, or chat.json if the records look like RM-Bench's."""
    name = Path(file).name.lower()
    for match in _DOMAIN_IN_NAME.finditer(name):
        if name.startswith("_filtered", match.end()) or (match.start() == 0 and first.sizes == (STYLES, STYLES)):
            return match[1].replace("_", "-")
    return None


def _classify(case: Case, named_domain: str | None, default_subset: str, needs_labels: bool) -> Case:
    fields = _find(case.task.record, "domain", "subset", "source", "labels", "num_correct")
    names = (as_written(fields.get(name)) for name in ("subset", "source", "domain"))
    subset = next((name.strip() for name in names if isinstance(name, str) and name.strip()), default_subset)
    if case.kind is CaseKind.STEPS:
        named = _PROCESSBENCH_ID.fullmatch(str(case.task.record.find("id").get("id")).strip().lower())
        return replace(case, subset=named[1] if named else subset or "all", labels=[_first_wrong_step(case)])
    if len(case.sizes) == 1:
        labels = _labels(fields.get("labels"), case.sizes[0]) if needs_labels else ()
        return replace(case, kind=CaseKind.CANDIDATES, subset=subset, labels=labels)

    has_lists = case.sizes != (1, 1)
    record_domain = str(fields.get("domain") or "").strip().lower().replace("_", "-")
    has_domain = bool(record_domain or named_domain)
    has_its_subset = "subset" in fields and subset.lower() in REWARDBENCH_2_SUBSETS
    if "num_correct" in fields or (has_lists and not has_domain and has_its_subset):
        if subset.lower() == "ties":
            match = _QUESTION.fullmatch(str(case.task.record.find("id").get("id")))
            question = (match[1].lower(), int(match[2])) if match else None
            return replace(case, kind=CaseKind.TIES, subset=subset, question=question)
        if case.sizes != (1, 3):
            raise InputError("RewardBench 2 has 1 chosen and 3 rejected responses, not {} and {}".format(*case.sizes))
        return replace(case, kind=CaseKind.BEST_OF_FOUR, subset=subset)
    if domain := record_domain if has_lists and record_domain in DOMAIN_NAMES else named_domain:
        if case.sizes != (STYLES, STYLES):
            raise InputError("RM-Bench has 3 chosen and 3 rejected responses, not {} and {}".format(*case.sizes))
        if record_domain not in ("", domain):
            raise InputError(f"unknown domain {fields['domain']!r:.40}; it must be one of {', '.join(DOMAIN_NAMES)}")
        return replace(case, kind=CaseKind.RM_BENCH, subset=domain)
    if case.sizes == (STYLES, STYLES):
        cause = f"has the unknown domain {fields['domain']!r:.40}" if record_domain else "has no domain; pass --domain"
        raise InputError(f"looks like RM-Bench, but {cause}, which is one of {', '.join(DOMAIN_NAMES)}")
    return replace(case, subset=subset) if subset else case


def _first_wrong_step(case: Case) -> int:
    given, [count] = case.task.record.find("label").get("label"), case.sizes
    text = re.sub(r"[.,]0+$", "", str(as_written(given)).strip().replace("\N{MINUS SIGN}", "-"))
    if text not in map(str, range(-1, count)):
        raise InputError(
            f"label must be the first wrong step, from 0 to {count - 1}, or -1 for none; not {given!r:.40}"
        )
    return int(text)


def _labels(given: Any, count: int) -> list[float]:
    if not isinstance(given, list) or len(given) != count:
        raise InputError(
            f"needs labels: a list with a number, or true or false, for each of its {count} responses; "
            "or pass --answer FIELD"
        )
    return [float(label) if isinstance(label, bool) else _finite(label, "each label") for label in given]
