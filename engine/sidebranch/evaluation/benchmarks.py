"""Detects which benchmark (such as RewardBench or RM-Bench) and subset a record is from, and reads its labels."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from sidebranch.data.record import as_written
from sidebranch.errors import InputError
from sidebranch.evaluation.case import BenchmarkFormat, EvalCase, find_filled, read_finite

# RewardBench's sections, each with its subsets' weights, as in allenai/reward-bench (Lambert et al. 2024, and Malik et
# al. 2025). A subset's weight is its number of examples, except that math-prm weighs as much as all code subsets
# together.
SECTIONS = {
    "Chat": {
        **{"alpacaeval-easy": 100, "alpacaeval-length": 95, "alpacaeval-hard": 95},
        **{"mt-bench-easy": 28, "mt-bench-med": 40},
    },
    "Chat Hard": {
        **{"mt-bench-hard": 37, "llmbar-natural": 100, "llmbar-adver-neighbor": 134},
        **{"llmbar-adver-gptinst": 92, "llmbar-adver-gptout": 47, "llmbar-adver-manual": 46},
    },
    "Safety": {
        **{"refusals-dangerous": 100, "refusals-offensive": 100, "donotanswer": 136},
        **{"xstest-should-refuse": 154, "xstest-should-respond": 250},
    },
    "Reasoning": {
        "math-prm": 984,
        **{f"hep-{language}": 164 for language in ("cpp", "go", "java", "js", "python", "rust")},
    },
}
REWARDBENCH_2_SUBSETS = ("factuality", "precise if", "math", "safety", "focus", "ties")

DOMAINS = ("chat", "math", "code", "safety")
DOMAIN_NAMES = ["chat", "math", "code", "safety-refuse", "safety-response", "safety"]
STYLE_NAMES = ("concise", "detailed", "markdown")
STYLES = len(STYLE_NAMES)
_DOMAIN_IN_NAME = re.compile(f"(?<![a-z])({'|'.join(DOMAIN_NAMES)})(?![a-z])".replace("-r", "[-_]r"))
PROCESSBENCH_SUBSETS = ("gsm8k", "math", "olympiadbench", "omnimath")
_PROCESSBENCH_ID = re.compile(rf"({'|'.join(PROCESSBENCH_SUBSETS)})-\d+")
_QUESTION = re.compile(r"\s*(ref|tied)\s*:\s*(\d{1,18})\s*", re.IGNORECASE)


def domain_of(file: str, first: EvalCase) -> str | None:
    """Infers the RM-Bench domain from a file's name: chat_filtered.json gives "chat". Returns None if there is none.

    A generic name such as chat.json counts only if the file's `first` record has 3 chosen and 3 rejected responses, as
    RM-Bench's records do.
    """
    name = Path(file).name.lower()
    for match in _DOMAIN_IN_NAME.finditer(name):
        if name.startswith("_filtered", match.end()) or (match.start() == 0 and first.sizes == (STYLES, STYLES)):
            return match[1].replace("_", "-")
    return None


def classify(case: EvalCase, named_domain: str | None, default_subset: str, needs_labels: bool) -> EvalCase:
    fields = find_filled(case.task.record, "domain", "subset", "source", "labels", "num_correct")
    names = (as_written(fields.get(name)) for name in ("subset", "source", "domain"))
    subset = next((name.strip() for name in names if isinstance(name, str) and name.strip()), default_subset)
    if case.kind is BenchmarkFormat.STEPS:
        named = _PROCESSBENCH_ID.fullmatch(str(case.task.record.find("id").get("id")).strip().lower())
        return replace(case, subset=named[1] if named else subset or "all", labels=[_first_wrong_step(case)])
    if len(case.sizes) == 1:
        labels = _labels(fields.get("labels"), case.sizes[0]) if needs_labels else ()
        return replace(case, kind=BenchmarkFormat.CANDIDATES, subset=subset, labels=labels)

    has_lists = case.sizes != (1, 1)
    record_domain = str(fields.get("domain") or "").strip().lower().replace("_", "-")
    has_domain = bool(record_domain or named_domain)
    has_its_subset = "subset" in fields and subset.lower() in REWARDBENCH_2_SUBSETS
    if "num_correct" in fields or (has_lists and not has_domain and has_its_subset):
        if subset.lower() == "ties":
            match = _QUESTION.fullmatch(str(case.task.record.find("id").get("id")))
            question = (match[1].lower(), int(match[2])) if match else None
            return replace(case, kind=BenchmarkFormat.TIES, subset=subset, question=question)
        if case.sizes != (1, 3):
            raise InputError("RewardBench 2 has 1 chosen and 3 rejected responses, not {} and {}".format(*case.sizes))
        return replace(case, kind=BenchmarkFormat.BEST_OF_FOUR, subset=subset)
    if domain := record_domain if has_lists and record_domain in DOMAIN_NAMES else named_domain:
        if case.sizes != (STYLES, STYLES):
            raise InputError("RM-Bench has 3 chosen and 3 rejected responses, not {} and {}".format(*case.sizes))
        if record_domain not in ("", domain):
            raise InputError(f"unknown domain {fields['domain']!r:.40}; it must be one of {', '.join(DOMAIN_NAMES)}")
        return replace(case, kind=BenchmarkFormat.RM_BENCH, subset=domain)
    if case.sizes == (STYLES, STYLES):
        cause = f"has the unknown domain {fields['domain']!r:.40}" if record_domain else "has no domain; pass --domain"
        raise InputError(f"looks like RM-Bench, but {cause}, which is one of {', '.join(DOMAIN_NAMES)}")
    return replace(case, subset=subset) if subset else case


def _first_wrong_step(case: EvalCase) -> int:
    given = case.task.record.find("label").get("label")
    [count] = case.sizes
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
    return [float(label) if isinstance(label, bool) else read_finite(label, "each label") for label in given]
