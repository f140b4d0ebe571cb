"""Formats an evaluation's summary as tables of text, for both the terminal and the HTML report."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

from sidebranch.evaluation.benchmarks import DOMAINS, STYLE_NAMES
from sidebranch.evaluation.metrics import DIFFICULTIES

Summary = dict[str, Any]

HEADLINES = {
    "total_avg_acc": "RM-Bench average",
    "rewardbench": "RewardBench",
    "rewardbench_2": "RewardBench 2",
    "processbench": "ProcessBench F1",
    "accuracy": "accuracy, pooled",
    "mmlu_pro": "MMLU-Pro sources",
    "chosen_longer": "where the chosen one is longer",
    "chosen_shorter": "where the chosen one is shorter",
    "length_bias": "length bias (longer - shorter)",
    "style_bias": "style bias (easy - hard)",
}
_SIGNED = ("length_bias", "style_bias", "change")


@dataclass(frozen=True)
class Table:
    key: str
    title: str
    header: list[str]
    rows: list[list[str]]


def describe_counts(summary: Summary) -> str:
    pairs = f", {summary['pairs']:,} pairs, {summary['ties']:,} tied" if summary["pairs"] else ""
    left_out = " and ".join(f"{summary[key]:,} {key}" for key in ("draws", "skipped") if summary[key])
    pairs += f", without {left_out}" if left_out else ""
    return f"{summary['records']:,} records{pairs}. Brackets hold 95% intervals, from resampling records."


def make_tables(summary: Summary) -> list[Table]:
    return [table for table in _tables(summary) if table.rows]


def _tables(summary: Summary) -> Iterator[Table]:
    def cell(*path: str) -> str:
        return _figure(summary, summary["intervals"], path, path[-1] in _SIGNED)

    def each(key: str) -> dict[str, Any]:
        return summary.get(key) or {}

    shown = {key: name for key, name in HEADLINES.items() if summary.get(key) is not None}
    yield Table("overall", "Overall", ["", "%"], [[name, cell(key)] for key, name in shown.items()])
    if "matrix" in summary:
        rows = [
            [domain, cell(domain), *(cell("domains", domain, key) for key in DIFFICULTIES)]
            if domain in summary["domains"]
            else [domain, "missing", "", "", ""]
            for domain in DOMAINS
        ]
        rows.append(["average", cell("total_avg_acc"), *map(cell, DIFFICULTIES)])
        yield Table("domains", "RM-Bench by domain, %", ["", "all", "hard", "normal", "easy"], rows)
        rows = [[style, *(f"{100 * value:.1f}" for value in row.values())] for style, row in summary["matrix"].items()]
        yield Table("matrix", "Accuracy by style, %", ["chosen \\ rejected", *STYLE_NAMES], rows)
    yield Table(
        "sections", "RewardBench sections", ["", "%"], [[name, cell("sections", name)] for name in each("sections")]
    )
    rows = [
        [name, *(f"{counts[key]:,}" for key in ("records", "ties")), cell("subsets", name)]
        for name, counts in each("subset_counts").items()
    ]
    yield Table("subsets", "By subset", ["", "records", "ties", "%"], rows)

    rows = [
        [name, *(cell("first_error", name, key) for key in figures)] for name, figures in each("first_error").items()
    ]
    yield Table("first_error", "First wrong step found, %", ["", "with an error", "without", "F1"], rows)

    lines = [
        line
        for line in ("reward", "weighted", "majority", "random", "oracle")
        if line in each("best_of_n").get("1", ())
    ]
    rows = [[n, *(cell("best_of_n", n, line) for line in lines)] for n in each("best_of_n")]
    yield Table("best_of_n", "Expected label of the best of N", ["N", *lines], rows)
    rows = [
        [
            name,
            *(cell("without", name, key) if name in summary["without"] else "" for key in ("accuracy", "change")),
            f"{count:,}",
        ]
        for name, count in each("misled_by").items()
    ]
    yield Table("without", "Without each branch or part", ["", "%", "change", "wrong pairs that it misled most"], rows)
    rows = [[name, f"{count['chosen']:,}", f"{count['rejected']:,}"] for name, count in each("weakest").items()]
    yield Table("weakest", "Responses in which each is the weakest", ["", "chosen", "rejected"], rows)
    rows = [[k, cell("by_critiques", k)] for k in each("by_critiques")]
    yield Table("by_critiques", "Accuracy with K critiques", ["K", "%"], rows)

    if against := summary.get("against"):
        paths: dict[str, tuple[str, ...]] = {name: (key,) for key, name in shown.items()}
        paths |= {key.removesuffix("_acc"): (key,) for key in DIFFICULTIES if key in summary}
        paths |= {f"subset {name}": ("subsets", name) for name in each("subsets")}
        paths |= {f"best of {n}": ("best_of_n", n, "reward") for n in each("best_of_n")}
        rows = [
            [
                name,
                _figure(summary, None, path),
                _figure(against["other"], None, path),
                _figure(against["difference"], against["intervals"], path, signed=True),
            ]
            for name, path in paths.items()
        ]
        yield Table("against", "Paired comparison", ["", "this", "other", "difference"], rows)


def _figure(values: Summary, intervals: Summary | None, path: tuple[str, ...], signed: bool = False) -> str:
    value: Any = reduce(getitem, path, values)
    if value is None:
        return "missing"
    sign = "+" if signed else ""
    scale, form = (1, ".3f") if path[0] == "best_of_n" else (100, ".1f")
    text, *bounds = (
        f"{scale * number:{sign}{form}}" for number in (value, *(reduce(getitem, path, intervals) if intervals else ()))
    )
    # Omit an interval of zero width, which would suggest certainty.
    return f"{text} [{', '.join(bounds)}]" if len(set(bounds)) == 2 else text
