"""`check`: prints how far one job's scores are from transformers', and the speed-up."""

import json
from pathlib import Path
from typing import Any

from sidebranch.benchmark.check import BEST_OF_N, CheckResult, check_model
from sidebranch.benchmark.machine import describe_machine, describe_placement
from sidebranch.benchmark.records import UserRecords
from sidebranch.benchmark.tolerances import FLOAT32_TOLERANCE
from sidebranch.cli.writing import write_whole
from sidebranch.config.recipe import is_url
from sidebranch.data.json_values import finite_or_null
from sidebranch.errors import InputError
from sidebranch.text.chats import printable

_FORMAT_VERSION = 1


def run_check(arguments: dict[str, Any], records: UserRecords | None = None, json_path: Path | None = None) -> bool:
    """Prints the comparison, and returns whether the scores agree."""
    model = arguments["model"]
    if is_url(model):
        raise InputError("check compares a model in this process, and not a server")
    results = []
    for result in check_model(arguments, records):
        _print(model, result, is_built_in=records is None)
        results.append(result)
    if not results:
        print(f"{model} loads, and has no model to compare with transformers")
    holds = all(result.holds for result in results)
    if json_path:
        machine = describe_machine(results[0].placement) if results else {}
        report = {"format_version": _FORMAT_VERSION, "model": model, "ok": holds, **machine}
        report["checks"] = list(map(_figures, results))
        write_whole(json_path, json.dumps(finite_or_null(report), indent=1).encode() + b"\n")
    return holds


def _figures(result: CheckResult) -> dict[str, Any]:
    placement = result.placement
    return {
        **{"reward": result.reward, "ok": result.holds, "paths": list(dict.fromkeys(result.paths))},
        **{"device": str(placement.device), "dtype": placement.dtype_name, "backend": placement.backend},
        **{"job": result.job, "responses": result.responses, "tokens": result.tokens, "shared": result.shared},
        "difference": result.agreement.difference,
        "allowed_difference": result.agreement.allowed,
        "bfloat16_difference": result.bfloat16_difference,
        **dict(zip(("equal_texts", "texts"), result.texts, strict=True)),
        "seconds": result.seconds,
        "peer": {
            "way": result.baseline_strategy,
            "seconds": result.baseline_seconds,
            **({"ratio": result.baseline_seconds / result.seconds} if result.holds else {}),
        },
    }


def _print(model: str, result: CheckResult, is_built_in: bool) -> None:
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
    source = f"{BEST_OF_N.responses} a prompt" if is_built_in else f"in {result.job}"
    line("job", f"{result.responses:,} responses, {source}; {result.tokens:,} tokens")
    line("shared", f"{result.shared:.0%} of the tokens" + ("; your own jobs will differ" if is_built_in else ""))
    line("difference", f"{difference:.1e}{unit} at most from float32 transformers (allowed: {allowed:.1e}{basis})")
    if is_float8:
        line("bfloat16", f"{result.bfloat16_difference:.1e}{unit} at most for transformers in bfloat16, to compare")
    if texts:
        line("texts", f"{equal_texts} of {texts} equal those that transformers generates")
    line("time", f"{result.seconds:.3f} s, against {baseline}")
    line("speed-up", f"{result.baseline_seconds / result.seconds:.2f}x")
    line("result", "ok" if result.holds else "MISMATCH: do not trust these scores")
