"""`bench`: measures each workload and reports, compares two reports, or tunes the GPU's kernels."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from sidebranch.benchmark import figures
from sidebranch.benchmark.workloads import PATTERNS
from sidebranch.cli.destinations import check_destinations
from sidebranch.cli.flags import needing
from sidebranch.cli.terminal import print_table
from sidebranch.cli.writing import write_whole
from sidebranch.config.recipe import is_url
from sidebranch.data.files import Reader
from sidebranch.data.tasks import OutputOptions, Task, parse_task
from sidebranch.errors import InputError, check_choice
from sidebranch.text.chats import printable

_PICTURES = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Plan:
    """The flags of `bench`, apart from the options of `load`."""

    workloads: Sequence[str]
    file: str | None
    reader: Reader
    prompts: int | None
    rounds: int
    peer: bool
    json: Path | None
    plot: Path | None
    trace: Path | None
    force: bool


def run_comparison(paths: tuple[Path, Path], plot: Path | None, force: bool) -> None:
    _check_outputs([], plot, list(map(str, paths)), {}, force)
    first, second = map(figures.read_run, paths)
    print(printable(f"first: {figures.describe(first)}"), printable(f"second: {figures.describe(second)}"), sep="\n")
    print_table(figures.comparison(first, second))
    for difference in figures.differences(first, second):
        print(printable(f"They differ in {difference}"))
    _draw({f"first: {paths[0].name}": first, f"second: {paths[1].name}": second}, plot)


def run_bench(options: dict[str, Any], plan: Plan) -> bool:
    """Prints the figures, and returns whether transformers' scores agreed with ours."""
    names = _read_workloads(plan.workloads)
    _refuse_server(options)
    _check_outputs([plan.json, plan.trace], plan.plot, [plan.file] if plan.file else [], options, plan.force)
    tasks = _read_tasks(plan)
    from sidebranch.benchmark.run import BenchRun  # Imported late, so that a wrong flag does not wait for torch.

    save_trace = partial(write_whole, plan.trace) if plan.trace else None
    bench = BenchRun(names, plan.file, plan.reader, tasks, plan.prompts, plan.rounds, plan.peer, save_trace)
    run = bench.measure(options, say=partial(print, file=sys.stderr))
    if plan.json:
        write_whole(plan.json, json.dumps(run, indent=1).encode() + b"\n")
    print(printable(figures.describe(run)))
    print_table(figures.table_of(run))
    _draw({"": run}, plan.plot)
    wrong = figures.wrong_workloads(run)
    for name in wrong:
        print(f"sidebranch: {name}: the scores differ from transformers', so there is no ratio", file=sys.stderr)
    return not wrong


def run_tuning(options: dict[str, Any], workloads: Sequence[str]) -> bool:
    """Prints each candidate's speed, and returns whether every kernel had a candidate that was right."""
    names = _read_workloads(workloads)
    _refuse_server(options)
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


def _refuse_server(options: dict[str, Any]) -> None:
    if is_url(options["model"]):
        raise InputError("bench measures a model in this process, and not a server")


def _read_tasks(plan: Plan) -> list[Task]:
    if not plan.file:
        return []
    tasks = (
        parse_task(record, OutputOptions(overwrite=True), skip_bad=False) for record in plan.reader.read(plan.file)
    )
    return [task for _, group in islice(groupby(tasks, lambda task: task.prompt), plan.prompts) for task in group]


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
