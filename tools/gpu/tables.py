"""Prints the GPU check's results, for a terminal and for the docs."""

from collections import Counter
from typing import Any

from gpu.jobs import JOBS
from gpu.row import NOT_RUN, Row

REHEARSAL = "rehearsal on a CPU"


def rows_of(report: dict[str, Any]) -> dict[str, list[Row]]:
    return {name: [Row(**row) for row in rows] for name, rows in report["jobs"].items()}


def print_summary(setting: dict[str, str], results: dict[str, list[Row]]) -> None:
    """Prints each row, but only counts the checks that passed. The JSON has them all."""
    print("\n" + _describe(setting))
    if setting["device"] == REHEARSAL:
        print("These figures only show that the script runs. None is a measurement.")
    for name, rows in results.items():
        if passed := [row for row in rows if row.is_check and row.verdict == "ok"]:
            print(f"{'ok':<9}{name}: {len(passed)} checks")
        for row in (row for row in rows if row not in passed):
            value = "" if row.value is None else f": {_value(row)}" + (f" ({row.target})" if row.target else "")
            print(f"{row.verdict:<9}{name}: {row.name}{value}")


def print_markdown(report: dict[str, Any]) -> None:
    results = rows_of(report)
    rows = [row for job in JOBS if job.stage != "tune" for row in results.get(job.name, [Row.not_run("")])]
    counts = Counter(row.verdict for row in rows if row.is_check or row.value is None)
    print(f"Measured on: {_describe(report['setting'])}.")
    print(f"Checks passed: {counts['ok']}. Failed: {counts['FAIL']}. Jobs not run to their end: {counts[NOT_RUN]}.\n")
    print("| work | measured | target |\n|---|---|---|")
    for name, found in results.items():
        is_sound = all(row.verdict != "FAIL" for row in found)  # A wrong score's speed is worth nothing.
        for row in (row for row in found if is_sound and row.target and not row.is_check):
            print(f"| {row.name} | {_value(row)} | {row.target}{', not met' * (row.verdict == 'short')} |")
        if not is_sound:
            print(f"| {name} | failed | |")


def _describe(setting: dict[str, str]) -> str:
    return "; ".join(value if name == "device" else f"{name} {value}" for name, value in setting.items())


def _value(row: Row) -> str:
    assert row.value is not None
    return f"{row.value:{',.0f' if abs(row.value) >= 100 else '.3g'}} {row.unit}".rstrip()
