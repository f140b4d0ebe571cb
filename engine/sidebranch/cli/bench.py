"""`bench`: measures a model or loads a server, compares two reports, or tunes the GPU's kernels."""

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from sidebranch.benchmark import figures, gate
from sidebranch.benchmark.clients import Clients
from sidebranch.benchmark.load import LoadTest
from sidebranch.benchmark.records import UserRecords
from sidebranch.benchmark.workloads import PATTERNS, Pattern, read_shape
from sidebranch.cli.destinations import check_destinations
from sidebranch.cli.flags import needing
from sidebranch.cli.open_files import allow_more_connections
from sidebranch.cli.terminal import print_table
from sidebranch.cli.writing import write_whole
from sidebranch.config.options import ClientOptions
from sidebranch.config.recipe import is_url
from sidebranch.data.files import Reader
from sidebranch.errors import InputError, check_choice
from sidebranch.rewards.connection import read_api_key
from sidebranch.text.chats import printable

_PICTURES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Plan:
    """The flags of `bench`, apart from the options of `load`."""

    workloads: Sequence[str]
    shapes: Sequence[str]
    file: str | None
    reader: Reader
    prompts: int | None
    rounds: int
    peer: bool
    json: Path | None
    plot: Path | None
    trace: Path | None
    force: bool


def run_comparison(paths: tuple[Path, Path], plot: Path | None, force: bool, max_slowdown: float | None) -> bool:
    """Prints two runs side by side. Returns False if the second is over `max_slowdown` percent slower."""
    _check_outputs([], plot, list(map(str, paths)), {}, force)
    first, second = map(figures.read_run, paths)
    print(printable(f"first: {figures.describe(first)}"), printable(f"second: {figures.describe(second)}"), sep="\n")
    print_table(figures.comparison(first, second))
    for difference in figures.differences(first, second):
        print(printable(f"They differ in {difference}"))
    _draw({f"first: {paths[0].name}": first, f"second: {paths[1].name}": second}, plot)
    if max_slowdown is None:
        return True
    found = gate.slowdowns(first, second)
    for each in found:
        verdict = "over" if each.least > max_slowdown else "within"
        line = f"{each.workload}: {each.typical:+.1f}% in time, and {each.least:+.1f}% beyond the rounds' noise"
        line += f", which is {verdict} the limit of {max_slowdown:g}%"
        print(printable(line + ("; more --rounds would tell" if each.least <= max_slowdown < each.typical else "")))
    return all(each.least <= max_slowdown for each in found)


def run_bench(options: dict[str, Any], plan: Plan) -> bool:
    """Prints the figures, and returns whether transformers' scores agreed with ours."""
    patterns, records = _read_jobs(plan, options)
    from sidebranch.benchmark.run import BenchRun  # Imported late, so that a wrong flag does not wait for torch.

    save_trace = partial(write_whole, plan.trace) if plan.trace else None
    bench = BenchRun(patterns, records, plan.prompts, plan.rounds, plan.peer, save_trace)
    return _report(bench.measure(options, say=partial(print, file=sys.stderr)), plan)


def run_load_test(options: dict[str, Any], plan: Plan, clients: int, rate: float | None) -> bool:
    """Prints the figures, and returns whether every request got a score."""
    patterns, records = _read_jobs(plan, {})
    if not (patterns or records):
        patterns = {"grpo": PATTERNS["grpo"]}
    test = LoadTest(patterns, records, plan.prompts, plan.rounds, rate, bool(options["templated"]))
    timeout = options["timeout"] or ClientOptions().timeout
    allow_more_connections()
    with closing(Clients(options["model"], read_api_key(options["api_key"]), timeout, clients)) as connected:
        return _report(test.measure(connected, say=partial(print, file=sys.stderr)), plan)


def _read_jobs(plan: Plan, options: dict[str, Any]) -> tuple[dict[str, Pattern], UserRecords | None]:
    patterns = {name: PATTERNS[name] for name in _read_workloads(plan.workloads)} | dict(map(read_shape, plan.shapes))
    _check_outputs([plan.json, plan.trace], plan.plot, [plan.file] if plan.file else [], options, plan.force)
    return patterns, UserRecords.read(plan.file, plan.reader, plan.prompts) if plan.file else None


def _report(run: figures.Run, plan: Plan) -> bool:
    if plan.json:
        write_whole(plan.json, json.dumps(run, indent=1).encode() + b"\n")
    print(printable(figures.describe(run)))
    print_table(figures.table_of(run))
    _draw({"": run}, plan.plot)
    faults = list(gate.faults(run))
    for fault in faults:
        print(printable(f"sidebranch: {fault}"), file=sys.stderr)
    return not faults


def run_tuning(options: dict[str, Any], workloads: Sequence[str]) -> bool:
    """Prints each candidate's speed, and returns whether every kernel had a candidate that was right."""
    names = _read_workloads(workloads)
    if is_url(options["model"]):
        raise InputError("--tune needs a model in this process, and not a server")
    _require_gpu(options)
    from sidebranch.benchmark.tuning import table_of, tune_model  # Triton is installed only on Linux.
    from sidebranch_kernels.cache import cache_folder

    results = tune_model(options, names, say=partial(print, file=sys.stderr))
    print_table(table_of(results))
    print(printable(f"Later runs on this GPU will use what was kept. It is stored in {cache_folder()}"))
    return all(tuned.kept for tuned in results)


def _require_gpu(options: dict[str, Any]) -> None:
    from sidebranch.runtime.placement import choose_placement  # Imported late, since it imports torch.

    try:
        choose_placement("cuda", "auto", "torch")
    except InputError as error:
        raise InputError(f"--tune needs a CUDA GPU, since the CPU kernels have nothing to tune; {error}") from None
    if not choose_placement(*(options.get(key) or "auto" for key in ("device", "dtype", "backend"))).is_compiled:
        raise InputError("--tune times the Triton kernels on a GPU, so it needs a cuda device and the triton backend")


def _read_workloads(given: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(name.strip().lower().replace("_", "-") for name in given))
    for name in names:
        check_choice("--workload", name, list(PATTERNS))
    return names


def _check_outputs(
    paths: Sequence[Path | None], plot: Path | None, sources: Sequence[str], options: dict[str, Any], force: bool
) -> None:
    if plot:
        check_choice("the ending of --plot", plot.suffix.lower(), list(_PICTURES))
        with needing("plot"):
            import sidebranch.benchmark.plot  # noqa: F401
    check_destinations([*paths, plot], sources, options, force)


def _draw(runs: Mapping[str, figures.Run], path: Path | None) -> None:
    if path:
        from sidebranch.benchmark.plot import draw

        write_whole(path, draw(runs, path.suffix[1:].lower()))
