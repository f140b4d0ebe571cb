"""Draws one run or two: throughput, and the speed-up against the sharing ceiling."""

from collections.abc import Mapping, Sequence
from io import BytesIO

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from sidebranch.benchmark.figures import Run, describe, find


@rc_context({"text.parse_math": False})  # A name may hold dollar signs.
def draw(runs: Mapping[str, Run], picture_format: str) -> bytes:
    names = list(dict.fromkeys(name for run in runs.values() for name in run["workloads"]))
    has_baseline = any(find(workload, "peer.ratio") for run in runs.values() for workload in run["workloads"].values())
    figure = Figure((10.5 if has_baseline else 5.5, 4), layout="constrained")
    bars, *rest = figure.subplots(1, 2 if has_baseline else 1, squeeze=False)[0]
    figure.suptitle("\n".join(map(describe, runs.values())), fontsize=9)
    height = 0.8 / len(runs)
    for number, (label, run) in enumerate(runs.items()):
        workloads = run["workloads"]
        places = [names.index(name) + (number + 0.5) * height - 0.4 for name in workloads]
        rates = [workload.get("input_tokens_per_second", 0) for workload in workloads.values()]
        bars.bar_label(bars.barh(places, rates, height, label=label), [f"{rate:,.0f}" for rate in rates], padding=3)
    bars.set(yticks=range(len(names)), yticklabels=names, xlabel="input tokens a second", xmargin=0.18)
    bars.invert_yaxis()
    if len(runs) > 1:
        bars.legend()
    if has_baseline:
        draw_speed_ups(rest[0], [run["workloads"] for run in runs.values()])
    figure.savefig(picture := BytesIO(), format=picture_format, dpi=110)
    return picture.getvalue()


def draw_speed_ups(axes: Axes, runs: Sequence[Mapping[str, Run]]) -> None:
    """Draws a point for each workload of each run, with the range of its rounds."""
    largest = 1.0
    for number, workloads in enumerate(runs):
        for name, workload in workloads.items():
            if ratio := find(workload, "peer.ratio"):
                ceiling = workload["sharing_ceiling"]
                low = workload["peer"]["low"]
                high = workload["peer"]["high"]
                axes.errorbar(ceiling, ratio, [[ratio - low], [high - ratio]], fmt="o", color=f"C{number}", capsize=3)
                axes.annotate(name, (ceiling, ratio), (7, 0), textcoords="offset points", va="center")
                largest = max(largest, ceiling)
    axes.axline((1, 1), (2, 2), color="grey", linestyle=":", label="sharing alone")
    axes.set(xlabel="sharing ceiling", ylabel="times transformers", xscale="log", yscale="log", xlim=(0.7, 2 * largest))
    axes.margins(y=0.12)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")
    axes.legend(loc="upper left")
