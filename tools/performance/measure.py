"""Runs the benchmarks, and rewrites the tables of docs/performance.md from the JSON that they write.

The page holds each table's wording, and a comment above the table says which figures go in it:

    <!-- figures: scoring; rows: no_sharing best_of_n; columns: seconds plain -->

The header and the first column are kept. The other cells, and the "Measured on" line below, are rewritten.
"""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from performance.figures import Report

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/performance.md"
PLOT = "sharing.png"  # the picture of the table "scoring"
# Each benchmark is a file in bench/ and its flags. Each runs in its own process, so none inherits another's memory.
BENCHMARKS = {
    "vllm": "test_vllm.py --rm-bench-records 10 --vllm-block-size 32 --vllm-block-size 128",
    "rollouts": "test_rollouts.py",
    "teacher": "test_teacher.py --vllm-block-size 32 --vllm-block-size 128",
    "decisions": "test_decisions.py --vllm-block-size 32 --vllm-block-size 128",
    "best": "test_best.py",
    "scoring": "test_scoring.py --rm-bench-records 2",
    "precision": "test_precision.py --rm-bench-records 2 --rounds 5",
    "hosted": "test_hosted.py",
    "hybrids": "test_hybrids.py",
    "kernels": "test_kernels.py",
    "ablation": "test_ablation.py",
    "host": "test_host.py",
    "long-input": "test_long_input.py",
    "generating": "test_generating.py --rounds 1",
    "judging": "test_judging.py --rounds 1",
    "reasoning": "test_reasoning.py --rounds 1",
    "vote": "test_marking.py -k surds",
    "grpo": "test_grpo.py -k 'not thousand'",
    "long-run": "test_grpo.py -k thousand",
    "eval": "test_eval_memory.py",
    "training": "test_training.py",
    "serving": "test_serving.py --rounds 1",
    "load": "test_load.py",
    "several": "test_several.py",
    "worst-requests": "test_worst_requests.py",
    "scaling": "test_scaling.py --rounds 1",
}
TABLE = re.compile(
    r"<!-- figures: (?P<name>\S+); rows: (?P<rows>.+); columns: (?P<columns>.+) -->\n"
    r"(?P<header>\|.*\n\|.*\n)(?P<body>(?:\|.*\n)+)\n\*Measured on [^*]*\*\n"
)


def run_benchmark(name: str, folder: Path, flags: list[str]) -> bool:
    """Runs one benchmark, which writes FOLDER/NAME.json. Returns whether it passed."""
    (figures := folder / f"{name}.json").unlink(missing_ok=True)
    file, *defaults = shlex.split(BENCHMARKS[name])
    command = [sys.executable, "-m", "pytest", "-q", str(ROOT / "bench" / file), f"--figures={figures}"]
    return not subprocess.run([*command, f"--plot={folder / PLOT}", *defaults, *flags]).returncode


def read_figures(folder: Path) -> tuple[Report, dict[str, Any]]:
    """Returns the figures of every benchmark that has written to the folder, and the machine that they share."""
    report = Report()
    machines: list[dict[str, Any]] = []
    for path in (folder / f"{name}.json" for name in BENCHMARKS):
        if not path.exists():
            continue
        try:
            figures, machine = Report.read(path)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            sys.exit(f"{path} is not what a benchmark writes: {error!r}")
        if machines and machine != machines[0]:
            sys.exit(f"{path} is from another machine, or other versions, than the files beside it")
        report.update(figures)
        machines.append(machine)
    if not machines:
        sys.exit(f"{folder} holds no figures")
    return report, machines[0]


def describe(machine: dict[str, Any], name: str | None) -> str:
    hardware = machine["hardware"]
    versions = machine["versions"]
    threads = "one thread" if hardware["threads"] == 1 else f"{hardware['threads']} threads"
    processor = name or f"{hardware['cpu']} ({hardware['cpu_instructions']})"
    where = f"{processor} and {hardware['gpu']}" if "gpu" in hardware else processor
    return f"{where}, with {threads}, torch {versions['torch']} and transformers {versions['transformers']}"


def rewrite(page: str, report: Report, machine: str) -> tuple[str, dict[str, str]]:
    """Returns the new page, and for each table that it left alone, the first figure that the report lacks.

    A table is rewritten whole or not at all, so it never mixes two runs, and always keeps a true label.
    """
    lacking = {}

    def rewrite_table(match: re.Match[str]) -> str:
        measured = report.tables.get(match["name"], {})
        columns = match["columns"].split()
        lines = []
        rounds = set()
        for row, line in zip(match["rows"].split(), match["body"].splitlines(), strict=True):
            label, *old_cells = (cell.strip() for cell in line.split("|")[1:-1])
            figures = measured.get(row, {})
            for column, old_cell in zip(columns, old_cells, strict=True):
                if old_cell and column not in figures:
                    lacking[match["name"]] = f"{row}, {column}"
                    return match[0]
            lines.append(f"| {label} |" + "".join(f" {figures[key]} |" if key in figures else " |" for key in columns))
            rounds |= {figures[column].rounds or 0 for column in columns if column in figures}
        counts = " or ".join(map(str, sorted(rounds - {0})))
        caption = f"Measured on {machine}. Rounds: {counts}." if counts else f"Measured on {machine}."
        return page[match.start() : match.start("body")] + "\n".join(lines) + f"\n\n*{caption}*\n"

    return TABLE.sub(rewrite_table, page), lacking


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="tools/measure-performance",
        description="Runs the benchmarks, and rewrites the tables of docs/performance.md.",
        epilog="Any other flag, such as --rm-bench or --hh-rlhf, goes to pytest.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", type=Path, default=ROOT / ".benchmarks", metavar="FOLDER", help="holds the figures")
    parser.add_argument("--machine", help="what the page calls the processor; by default, what it calls itself")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--only", action="append", choices=BENCHMARKS, help="run just this benchmark; repeatable")
    which.add_argument("--no-run", action="store_true", help="only rewrite the page, from the stored figures")
    options, flags = parser.parse_known_args()
    if options.no_run and flags:
        parser.error(f"--no-run has no use for {' '.join(flags)}")

    failed = []
    if not options.no_run:
        options.json.mkdir(parents=True, exist_ok=True)
        failed = [name for name in options.only or BENCHMARKS if not run_benchmark(name, options.json, flags)]
    report, machine = read_figures(options.json)
    page, lacking = rewrite(PAGE.read_text(encoding="utf-8"), report, describe(machine, options.machine))
    PAGE.write_text(page, encoding="utf-8")
    if "scoring" not in lacking and (options.json / PLOT).exists():
        shutil.copy(options.json / PLOT, PAGE.with_name(PLOT))

    print(f"Rewrote {len(TABLE.findall(page)) - len(lacking)} tables of {PAGE}.")
    for table, figure in lacking.items():
        print(f"Left the table {table} as it was: there is no figure for {figure}.")
    if failed:
        print(f"These benchmarks failed, or missed a target: {', '.join(failed)}.")
    return 1 if failed or lacking else 0


if __name__ == "__main__":
    sys.exit(main())
