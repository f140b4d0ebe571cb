"""A benchmark's figures: their targets, how they are printed, and their JSON."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:  # Rewriting the page needs no torch.
    from sidebranch.benchmark.comparison import Comparison

TIMES = "\N{MULTIPLICATION SIGN}"
_TO = "\N{EN DASH}"


@dataclass(frozen=True)
class Figure:
    """One measured number. With the unit "%", the numbers here are fractions."""

    value: float
    unit: str = ""
    at_least: float | None = None  # the target, if it is a lower bound
    at_most: float | None = None  # the target, if it is an upper bound
    low: float | None = None  # the lowest round
    high: float | None = None  # the highest round
    rounds: int | None = None

    @classmethod
    def speed_up(
        cls,
        comparison: "Comparison",
        names: Iterable[str] | None = None,
        at_least: float | None = None,
        at_most: float | None = None,
        unit: str = TIMES,
    ) -> Self:
        """Returns our speed-up over the fastest of the named baselines."""
        gain = comparison.speed_up(names)
        return cls(gain.ratio, unit, at_least, at_most, gain.low, gain.high, len(comparison.ours.seconds))

    @property
    def is_met(self) -> bool:
        high_enough = self.at_least is None or self.value >= self.at_least
        return high_enough and (self.at_most is None or self.value <= self.at_most)

    def __str__(self) -> str:
        scale = 100 if self.unit == "%" else 1
        unit = self.unit if self.unit in ("", "%", TIMES) else f" {self.unit}"
        text = self._digits(self.value) + unit
        if self.low is not None and self.high is not None and self.rounds != 1:
            text += f" ({self._digits(self.low)}{_TO}{self._digits(self.high)})"
        if self.at_least is not None:
            text += f"; target {scale * self.at_least:.3g}{unit}"
        if self.at_most is not None:
            text += f"; target at most {scale * self.at_most:.3g}{unit}"
        return text if self.is_met else f"{text}, not met"

    def _digits(self, value: float) -> str:
        if self.unit == "%":
            return f"{100 * value:.1f}".removesuffix(".0")
        if abs(value) >= 100 or isinstance(value, int):
            return f"{value:,.0f}"
        if abs(value) >= 10:
            return f"{value:.1f}"
        return f"{value:.2f}" if abs(value) >= 0.1 else f"{value:.2g}"


Tables = dict[str, dict[str, dict[str, Figure]]]  # figures by table, row and column


@dataclass
class Report:
    """The figures of one benchmark or several. A table on the page names the rows and columns that it shows."""

    tables: Tables = field(default_factory=dict)

    def add(self, table: str, row: str, /, **columns: Figure) -> None:
        self.tables.setdefault(table, {}).setdefault(row, {}).update(columns)

    def add_speed_ups(
        self, table: str, row: str, comparison: "Comparison", **columns: tuple[Iterable[str], float | None]
    ) -> None:
        """Adds our median time as the column "seconds", and a speed-up for each of `columns`.

        Each column is the names of some baselines, and the least speed-up wanted over the fastest of them, or None.
        A column with no baselines is left out.
        """
        figures = {
            column: Figure.speed_up(comparison, names, target) for column, (names, target) in columns.items() if names
        }
        assert any(figure.at_least for figure in figures.values()), "a benchmark needs a target"
        self.add(table, row, seconds=Figure(median(comparison.ours.seconds), "s"), **figures)

    def rows(self) -> Iterator[tuple[str, str, dict[str, Figure]]]:
        for table, rows in self.tables.items():
            for row, columns in rows.items():
                yield table, row, columns

    def update(self, other: "Report") -> None:
        for table, row, columns in other.rows():
            self.add(table, row, **columns)

    def missed_targets(self) -> list[str]:
        return [
            f"{table}, {row}, {column}: {figure}"
            for table, row, columns in self.rows()
            for column, figure in columns.items()
            if not figure.is_met
        ]

    def write(self, path: Path, machine: dict[str, Any]) -> None:
        # `default` converts NumPy's scalars.
        text = json.dumps({"machine": machine, **asdict(self)}, indent=1, default=lambda scalar: scalar.item())
        path.write_text(text + "\n")

    @classmethod
    def read(cls, path: Path) -> tuple[Self, dict[str, Any]]:
        """Returns the report that `write` stored, and the machine that it was measured on."""
        stored = json.loads(path.read_bytes())
        report = cls()
        for table, rows in stored["tables"].items():
            for row, columns in rows.items():
                report.add(table, row, **{column: Figure(**fields) for column, fields in columns.items()})
        return report, stored["machine"]
