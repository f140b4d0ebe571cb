"""One result of the GPU check."""

from dataclasses import dataclass
from typing import Self

from sidebranch.benchmark.tolerances import Agreement

NOT_RUN = "not run"


@dataclass(frozen=True)
class Row:
    name: str
    value: float | None
    unit: str = ""
    target: str = ""
    verdict: str = ""  # ok; short, for a missed speed target; FAIL, for a wrong result or a crash; or not run
    is_check: bool = False

    @classmethod
    def check(cls, name: str, agreement: Agreement) -> Self:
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
