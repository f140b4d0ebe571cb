"""`check`: prints how far one job's scores are from transformers', and the speed-up."""

from typing import Any

from sidebranch.benchmark.check import BEST_OF_N, CheckResult, check_model
from sidebranch.benchmark.machine import describe_placement
from sidebranch.benchmark.tolerances import FLOAT32_TOLERANCE
from sidebranch.config.recipe import is_url
from sidebranch.errors import InputError
from sidebranch.text.chats import printable


def run_check(arguments: dict[str, Any]) -> bool:
    """Prints the comparison, and returns whether the scores agree."""
    if is_url(arguments["model"]):
        raise InputError("check compares a model in this process, and not a server")
    verdicts = [_print(arguments["model"], result) for result in check_model(arguments)]
    if not verdicts:
        print(f"{arguments['model']} loads, and has no model to compare with transformers")
    return all(verdicts)


def _print(model: str, result: CheckResult) -> bool:
    difference, allowed = result.agreement.difference, result.agreement.allowed
    unit = " a token" if result.is_implicit else ""
    basis = ", twice transformers' own" if allowed > FLOAT32_TOLERANCE else ""
    at_its_best = "" if result.peer_strategy.startswith("unshared") else " at its best"
    peer = f"{result.peer_seconds:.3f} s for transformers{at_its_best} ({result.peer_strategy})"
    for label, text in (
        ("model", f"{model} ({result.reward})"),
        *(("path", path) for path in dict.fromkeys(result.paths)),
        ("machine", describe_placement(result.placement)),
        ("job", f"{result.responses} responses, {BEST_OF_N.responses} a prompt; {result.tokens:,} tokens"),
        ("shared", f"{result.shared:.0%} of the tokens; your own jobs will differ"),
        ("difference", f"{difference:.1e}{unit} at most from float32 transformers (allowed: {allowed:.1e}{basis})"),
        *[("texts", "{} of {} equal those that transformers generates".format(*result.texts))] * bool(result.texts[1]),
        ("time", f"{result.seconds:.3f} s, against {peer}"),
        ("speed-up", f"{result.peer_seconds / result.seconds:.2f}x"),
        ("result", "ok" if result.holds else "MISMATCH: do not trust these scores"),
    ):
        print(f"{label:<12}{printable(text)}")
    return result.holds
