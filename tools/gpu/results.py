"""The GPU check's results, and how they are printed for a terminal and for the docs."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from gpu.jobs import JOBS

if TYPE_CHECKING:  # The runner must start before --wheels has installed what sidebranch imports.
    from sidebranch.benchmark.tolerances import Agreement

NOT_RUN = "not run"
REHEARSAL = "rehearsal on a CPU"


@dataclass(frozen=True)
class Row:
    name: str
    value: float | None
    unit: str = ""
    target: str = ""
    verdict: str = ""  # ok; short, for a missed speed target; FAIL, for a wrong result or a crash; or not run
    is_check: bool = False

    @classmethod
    def check(cls, name: str, agreement: "Agreement") -> Self:
        verdict = "ok" if agreement.holds else "FAIL"
        return cls(name, agreement.difference, "", f"at most {agreement.allowed:.3g}", verdict, is_check=True)

    @classmethod
    def figure(cls, name: str, value: float, unit: str, at_least: float | None = None) -> Self:
        if at_least is None:
            return cls(name, float(value), unit)
        return cls(name, float(value), unit, f"at least {at_least:,}", "ok" if value >= at_least else "short")

    @classmethod
    def not_run(cls, cause: str) -> Self:
        return cls(cause, None, verdict=NOT_RUN)

    @classmethod
    def failure(cls, cause: str) -> Self:
        return cls(cause, None, verdict="FAIL")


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
    rows = [row for job in JOBS for row in results.get(job.name, [Row.not_run("")])]
    counts = Counter(row.verdict for row in rows if row.is_check or row.value is None)
    print(f"Measured on: {_describe(report['setting'])}.")
    print(f"Checks passed: {counts['ok']}. Failed: {counts['FAIL']}. Jobs not run to their end: {counts[NOT_RUN]}.\n")
    print("| work | measured | target |\n|---|---|---|")
    for name, found in results.items():
        is_sound = all(row.verdict != "FAIL" for row in found)  # Quote no speed from a job that failed a check.
        for row in (row for row in found if is_sound and row.target and not row.is_check):
            target = f"{row.target}, not met" if row.verdict == "short" else row.target
            print(f"| {row.name} | {_value(row)} | {target} |")
        if not is_sound:
            print(f"| {name} | failed | |")


def _describe(setting: dict[str, str]) -> str:
    return "; ".join(value if name == "device" else f"{name} {value}" for name, value in setting.items())


def _value(row: Row) -> str:
    assert row.value is not None
    return f"{row.value:{',.0f' if abs(row.value) >= 100 else '.3g'}} {row.unit}".rstrip()
