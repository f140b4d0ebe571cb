"""Renders the `eval --report` page: one self-contained HTML file, with no scripts and with all text escaped."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from sidebranch.data.turns import turn_text
from sidebranch.evaluation.benchmarks import STYLE_NAMES
from sidebranch.evaluation.case import BenchmarkFormat, Mistake
from sidebranch.evaluation.summary import Findings
from sidebranch.evaluation.tables import describe_counts, make_tables
from sidebranch.text.chats import Chat

_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 400, 12, 190  # the edges of a chart's plotting area, in SVG coordinates
_LONGEST_TEXT = 20_000


@dataclass(frozen=True)
class _Chart:
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: dict[str, list[tuple[float, float]]]
    band: list[tuple[float, float]]  # the polygon that shades the confidence interval of the first curve in `lines`


def render_report(findings: Findings, title: str) -> str:
    summary = findings.summary
    charts = {}
    if curves := summary.get("best_of_n"):
        lines = {name: [point[name] for point in curves.values()] for name in curves["1"]}
        bounds = [point["reward"] for point in summary["intervals"]["best_of_n"].values()]
        charts["best_of_n"] = _chart(list(curves), lines, np.array(bounds))
    if len(curve := summary.get("by_critiques", ())) > 1:
        bounds = list(summary["intervals"]["by_critiques"].values())
        charts["by_critiques"] = _chart(
            list(curve), {"reward": [100 * value for value in curve.values()]}, 100 * np.array(bounds)
        )
    mistakes = {
        branch: [_describe_mistake(mistake) for mistake in findings.mistakes if mistake.branch == branch]
        for branch in (*summary.get("misled_by", ()), None)
    }
    return render_page(
        "report.html",
        title=title,
        counts=describe_counts(summary),
        summary=summary,
        tables=make_tables(summary),
        charts=charts,
        mistakes=mistakes,
    )


def render_page(template: str, **variables: Any) -> str:
    """Renders a template that extends page.html, which `eval` and `audit` share."""
    environment = Environment(
        loader=PackageLoader("sidebranch", "evaluation"), autoescape=True, undefined=StrictUndefined
    )
    return environment.get_template(template).render(variables)


def _chart(sizes: list[str], lines: dict[str, list[float]], bounds: Any) -> _Chart:
    """Lays out a line chart. `sizes` are the x values, on a logarithmic axis; `bounds` is the confidence band."""
    logs = np.log2(list(map(int, sizes)))
    everything = np.concatenate([bounds.ravel(), *lines.values()])
    xs = _LEFT + logs / max(logs[-1], 1) * (_RIGHT - _LEFT)
    low, high = everything.min(), max(everything.max(), everything.min() + 1e-3)

    def points(values: Any) -> list[tuple[float, float]]:
        return list(zip(xs.round(1).tolist(), height(values), strict=True))

    def height(values: Any) -> list[float]:
        return list(np.interp(values, [low, high], [_BOTTOM, _TOP]).round(1).tolist())

    ticks = np.linspace(low, high, 5)
    return _Chart(
        x_ticks=[(x, n) for x, n in zip(xs.tolist(), sizes, strict=True) if len(sizes) <= 8 or int(n).bit_count() == 1],
        y_ticks=list(zip(height(ticks), (f"{tick:.3g}" for tick in ticks), strict=True)),
        lines={name: points(values) for name, values in lines.items()},
        band=points(bounds[:, 0]) + points(bounds[:, 1])[::-1],
    )


def _describe_mistake(mistake: Mistake) -> dict[str, Any]:
    case = mistake.case
    responses = mistake.case.task.responses
    sides = []
    for index, name in ((mistake.better, "chosen"), (mistake.preferred, "rejected")):
        if case.kind is BenchmarkFormat.CANDIDATES:
            name = f"{'best' if name == 'chosen' else 'picked'}, with label {case.labels[index]:g}"
        if case.kind is BenchmarkFormat.RM_BENCH:
            name += f", {STYLE_NAMES[index % len(STYLE_NAMES)]}"
        explanation = case.explanations[index] if mistake.branch else {}
        texts = explanation.get("texts")
        text = chat_text(responses[index]) if responses else ""
        note = texts.get(mistake.branch) if isinstance(texts, dict) else None
        sides.append(
            {"name": name, "score": case.scores[index], "text": text, "note": note, "blame": _blame(explanation)}
        )
    return {
        "place": case.task.record.place,
        "subset": case.subset,
        "prompt": chat_text(case.task.prompt),
        "sides": sides,
    }


def _blame(explanation: dict[str, Any]) -> str:
    if not isinstance(weakest := explanation.get("weakest"), str):
        return ""
    offset = relative.get(weakest) if isinstance(relative := explanation.get("relative"), dict) else None
    return f"; weakest: {weakest}" + (
        f", {-offset:.3g} below its usual contribution" if isinstance(offset, float) else ""
    )


def chat_text(chat: Chat) -> str:
    text = "\n\n".join(f"{turn['role']}: {turn_text(turn)}" if len(chat) > 1 else turn_text(turn) for turn in chat)
    return (
        text
        if len(text) <= _LONGEST_TEXT
        else f"{text[:_LONGEST_TEXT]} … and {len(text) - _LONGEST_TEXT:,} more characters"
    )
