"""Lays out the bench JSON as a table, or two runs side by side. Nothing here imports torch."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sidebranch.data.files import read_text
from sidebranch.errors import InputError

FORMAT_VERSION = 1

Run = Mapping[str, Any]

_MOST_BYTES = 16 << 20
_CALLS_FOR_PERCENTILE = {50: 1, 90: 10, 99: 100}
# Each row has a title, a dotted key into a workload's figures, and the unit and format of its number.
_ROWS: list[tuple[str, str, float, str]] = [
    ("clients", "clients", 1, ",.0f"),
    ("offered requests/s", "rate", 1, ",.2f"),
    ("requests", "requests", 1, ",.0f"),
    ("failed requests", "failed", 1, ",.0f"),
    ("sharing ceiling", "sharing_ceiling", 1, ".2f"),
    ("responses/s", "responses_per_second", 1, ",.2f"),
    ("input tokens/s", "input_tokens_per_second", 1, ",.0f"),
    ("computed tokens/s", "computed_tokens_per_second", 1, ",.0f"),
    ("generated tokens/s", "generated_tokens_per_second", 1, ",.0f"),
    *((f"latency of a prompt, p{rank}, ms", f"latency.p{rank}", 1e-3, ",.1f") for rank in (50, 90, 99)),
    *((f"latency of a request, p{rank}, ms", f"request_latency.p{rank}", 1e-3, ",.1f") for rank in (50, 90, 99)),
    ("share of product ceiling", "share_of_product_ceiling", 1, ".0%"),
    ("share of copy ceiling", "share_of_copy_ceiling", 1, ".0%"),
    ("times transformers", "peer.ratio", 1, ".2f"),
    ("  lowest round", "peer.low", 1, ".2f"),
    ("  highest round", "peer.high", 1, ".2f"),
    ("  its best way", "peer.way", 1, ""),
    ("  largest difference", "peer.difference", 1, ".1e"),
    ("GPU peak memory, GiB", "gpu.peak_memory_bytes", 2**30, ".1f"),
    ("GPU utilisation, %", "gpu.utilisation_percent", 1, ".0f"),
    ("GPU power, W", "gpu.watts", 1, ".0f"),
    ("GPU clock, MHz", "gpu.clock_mhz", 1, ",.0f"),
    ("GPU memory clock, MHz", "gpu.memory_clock_mhz", 1, ",.0f"),
    ("GPU throttled by", "gpu.throttled_by", 1, ""),
    ("joules for 1,000 scores", "gpu.joules_per_1000_scores", 1, ",.1f"),
]


def latency_figures(seconds: Sequence[float]) -> dict[str, float]:
    """Returns the number of calls, and each percentile for which there are enough of them."""
    known = [rank for rank, calls in _CALLS_FOR_PERCENTILE.items() if len(seconds) >= calls]
    return {"calls": len(seconds), **{f"p{rank}": float(np.percentile(seconds, rank)) for rank in known}}


def table_of(run: Run) -> list[list[str]]:
    """Returns the rows, header first. A figure that no workload has gets no row."""
    workloads = run["workloads"].values()
    rows = [["", *run["workloads"]], ["job", *(workload["job"] for workload in workloads)]]
    for title, place, unit, form in _ROWS:
        if any(cells := [_shown(find(workload, place), unit, form) for workload in workloads]):
            rows.append([title, *cells])
    return rows


def wrong_workloads(run: Run) -> list[str]:
    """Returns the names of the workloads whose scores differed from the baseline's, and so got no ratio."""
    return [name for name, figures in run["workloads"].items() if "peer" in figures and "ratio" not in figures["peer"]]


def describe(run: Run) -> str:
    if "server" in run:
        return f"{run['model']}, served at {run['server']}"
    hardware = run["hardware"]
    ceilings = run["ceilings"]
    where = hardware.get("gpu") or f"{hardware['cpu']}, {hardware['threads']} threads"
    return (
        f"{run['model']} on {where}, {run['settings']['dtype']}. Ceilings: "
        f"{ceilings['operations_per_second'] / 1e9:,.0f} GFLOP/s, {ceilings['bytes_per_second'] / 1e9:,.0f} GB/s"
    )


def read_run(path: Path) -> Run:
    try:
        run: Run = json.loads(read_text(path, _MOST_BYTES))
        if run["format_version"] != FORMAT_VERSION:
            raise InputError(f"has format_version {run['format_version']!r}, which needs a newer sidebranch")
        # Validate the file by laying it out in every form, which reads every key that is needed.
        describe(run)
        table_of(run)
        list(differences(run, run))
        comparison(run, run)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise InputError(f"{path}: is not what `sidebranch bench --json` writes: {error!r}") from None
    return run


def comparison(first: Run, second: Run) -> list[list[str]]:
    rows = [["", "first", "second", "second / first"]]
    for name in (name for name in first["workloads"] if name in second["workloads"]):
        pair = first["workloads"][name], second["workloads"][name]
        is_noise = max(min(side["seconds"]) for side in pair) <= min(max(side["seconds"]) for side in pair)
        rows.append([name, *(side["job"] for side in pair), "the rounds' times overlap" if is_noise else ""])
        for title, place, unit, form in _ROWS:
            one, two = (find(side, place) for side in pair)
            if form and not title.startswith(" ") and (one is not None or two is not None):
                ratio = f"{two / one:.2f}" if one and two is not None else ""
                rows.append([f"  {title}", _shown(one, unit, form), _shown(two, unit, form), ratio])
    if len(rows) == 1:
        raise InputError("the two runs have no workload in common")
    return rows


def differences(first: Run, second: Run) -> Iterator[str]:
    for group in ("hardware", "versions", "settings"):
        for key in first[group] | second[group]:
            absent = 1 if key == "tensor_parallel" else "none"  # A run that lacks this setting used one device.
            if (one := first[group].get(key, absent)) != (two := second[group].get(key, absent)):
                yield f"{key}: {one}, then {two}"


def find(figures: Run, place: str) -> Any:
    """Returns the figure at a dotted key such as "peer.ratio", or None."""
    group, _, key = place.rpartition(".")
    return (figures.get(group, {}) if group else figures).get(key)


def _shown(value: Any, unit: float, form: str) -> str:
    if isinstance(value, list):
        return ", ".join(value) or "nothing"
    return "" if value is None else format(value / unit, form) if form else str(value)
