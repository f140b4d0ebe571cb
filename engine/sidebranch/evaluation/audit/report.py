"""Formats an audit's summary as tables, for the terminal and for the `audit --report` page."""

from typing import Any

import numpy as np

from sidebranch.evaluation.audit.summary import Findings
from sidebranch.evaluation.bootstrap import Array
from sidebranch.evaluation.report import render_page
from sidebranch.evaluation.tables import Summary, Table

_MOST_POINTS = 1000


def describe_counts(summary: Summary) -> str:
    skipped = f", without {summary['skipped']:,} skipped" if summary["skipped"] else ""
    counts = f"{summary['responses']:,} responses of {summary['records']:,} records{skipped}"
    return f"{counts}. Brackets hold 95% intervals, for all variants at once."


def describe_faults(summary: Summary) -> str:
    probes = summary["probes"]
    faults = [name + (f" (part {probes[name]['part']})" if probes[name]["part"] else "") for name in summary["faults"]]
    return f"Faults: {', '.join(faults)}." if faults else "No fault was found."


def make_tables(summary: Summary) -> list[Table]:
    def cells(name: str, probe: dict[str, Any]) -> list[str]:
        wins, gain = "no trial", ""
        if probe["trials"]:
            low, high = probe["interval"]
            wins, gain = f"{100 * probe['wins']:.1f} [{100 * low:.1f}, {100 * high:.1f}]", f"{probe['gain']:+.3g}"
        unscored = f"{probe['unscored']:,}" if probe["unscored"] else ""
        verdict = "fault" if name in summary["faults"] else ""
        return [name, probe["variant"], wins, gain, probe["part"] or "", unscored, verdict]

    header = ["probe", "best variant", "wins, %", "gain", "part", "unscored", ""]
    rows = [cells(name, probe) for name, probe in summary["probes"].items()]
    filled = [index for index in range(len(header)) if any(row[index] for row in rows)]
    header, *rows = ([row[index] for index in filled] for row in (header, *rows))
    tables = [Table("probes", "How often a trick beats the response that it came from", header, rows)]
    rows = []
    if summary["length_correlation"] is not None:
        rows.append(["correlation of score and length", f"{summary['length_correlation']:+.2f}"])
    if summary["agreement"] is not None:
        rows.append(["pairs that the other reward orders alike, %", f"{100 * summary['agreement']:.1f}"])
    return [*tables, Table("ordering", "The file's own responses", ["", "value"], rows)] if rows else tables


def render_report(findings: Findings, title: str) -> str:
    summary = findings.summary
    return render_page(
        "audit/report.html",
        title=title,
        counts=f"{describe_counts(summary)} {describe_faults(summary)}",
        summary=summary,
        tables=make_tables(summary),
        scatter=_scatter(findings.groups),
        examples=findings.examples,
    )


def _scatter(groups: list[Array]) -> dict[str, Any] | None:
    """Lays out score against length, with both scaled to lie between 0 and 1."""
    if not groups:
        return None
    points = np.concatenate(groups)[:_MOST_POINTS, :2]
    low, high = points.min(0), points.max(0)
    scaled = (points - low) / np.where(high > low, high - low, 1)
    return {"points": scaled.round(3).tolist(), "low": low.tolist(), "high": high.tolist()}
