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
    is_float8 = result.bfloat16_difference is not None
    unit = " a token" if result.is_implicit else ""
    rounding = " with FP8's rounding" if is_float8 else ""
    basis = f", twice transformers' own{rounding}" if allowed > FLOAT32_TOLERANCE else ""
    at_its_best = "" if result.baseline_strategy.startswith("unshared") else " at its best"
    baseline = f"{result.baseline_seconds:.3f} s for transformers{at_its_best} ({result.baseline_strategy})"
    equal_texts, texts = result.texts

    def line(label: str, text: str) -> None:
        print(f"{label:<12}{printable(text)}")

    line("model", f"{model} ({result.reward})")
    for path in dict.fromkeys(result.paths):
        line("path", path)
    line("machine", describe_placement(result.placement))
    line("job", f"{result.responses} responses, {BEST_OF_N.responses} a prompt; {result.tokens:,} tokens")
    line("shared", f"{result.shared:.0%} of the tokens; your own jobs will differ")
    line("difference", f"{difference:.1e}{unit} at most from float32 transformers (allowed: {allowed:.1e}{basis})")
    if is_float8:
        line("bfloat16", f"{result.bfloat16_difference:.1e}{unit} at most for transformers in bfloat16, to compare")
    if texts:
        line("texts", f"{equal_texts} of {texts} equal those that transformers generates")
    line("time", f"{result.seconds:.3f} s, against {baseline}")
    line("speed-up", f"{result.baseline_seconds / result.seconds:.2f}x")
    line("result", "ok" if result.holds else "MISMATCH: do not trust these scores")
    return result.holds
