"""Runs the GPU check's jobs, each in a process of its own, so that a crash or a hang costs that job alone."""

import argparse
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

from gpu.jobs import JOBS, STAGES, TIMED_STAGES, Job
from gpu.results import NOT_RUN, REHEARSAL, Row, print_markdown, print_summary, rows_of

_SECONDS = 465  # for the whole run
_CHECKS_SHARE = 0.45  # the most of that time that the checks may take, if timed jobs follow
_MOST_AT_ONCE = 16
_SANITIZER = ["compute-sanitizer", "--tool=memcheck", "--report-api-errors=no", "--error-exitcode=1"]
_INTERRUPTED = threading.Event()  # set on Ctrl-C, which itself reaches neither our threads nor the jobs' processes


def run_job(job: Job, deadline: float, environment: dict[str, str], rehearse: bool) -> list[Row]:
    prefix = _SANITIZER if job.stage == "sanitizer" and not rehearse else []
    if prefix and not shutil.which(prefix[0]):
        return [Row.not_run("compute-sanitizer is not on the PATH")]
    if (seconds := deadline - time.monotonic()) <= 0 or _INTERRUPTED.is_set():
        return [Row.not_run("interrupted" if _INTERRUPTED.is_set() else "no time was left")]
    if prefix:  # torch's caching allocator would hide an out-of-bounds access inside one of its blocks.
        environment = environment | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    with tempfile.NamedTemporaryFile("r") as results, tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [*prefix, sys.executable, "-m", "gpu.stage", job.name, results.name, "cpu" if rehearse else "cuda:0"]
        with subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True) as process:
            try:
                while (status := process.poll()) is None and time.monotonic() < deadline:
                    if _INTERRUPTED.wait(0.1):
                        break
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        output = log.read()
        rows = [Row(**json.loads(line)) for line in results if line.endswith("\n")]
    if status is None:
        return [*rows, Row.not_run("interrupted" if _INTERRUPTED.is_set() else f"stopped after {seconds:.0f} s")]
    if prefix and "device not supported" in output.lower():
        return [Row.not_run("compute-sanitizer refuses this GPU")]
    if status:
        print(f"--- {job.name}\n{output[-3000:]}", file=sys.stderr)
        return [*rows, Row.failure(f"ended with status {status}: {''.join(output.strip().splitlines()[-1:])[:200]}")]
    return rows or [Row.failure("gave no results")]


def run_jobs(jobs: Sequence[Job], rehearse: bool) -> Iterator[tuple[Job, list[Row]]]:
    """Runs the checks in parallel, since they mostly compile, and then each timed job alone."""
    start = time.monotonic()
    timed = [job for job in jobs if job.stage in TIMED_STAGES]
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"TRITON_INTERPRET": str(int(rehearse)), "GPU_CHECK_SCRATCH": scratch}
        deadline = start + _SECONDS * (_CHECKS_SHARE if timed else 1)
        checks = [job for job in jobs if job not in timed]
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE)) as threads:
            one_thread = environment | {"OMP_NUM_THREADS": "1"}
            started = {threads.submit(run_job, job, deadline, one_thread, rehearse): job for job in checks}
            yield from ((started[future], future.result()) for future in as_completed(started))
        for job in timed:
            yield job, run_job(job, start + _SECONDS, environment, rehearse)


@contextmanager
def installed(wheels: Sequence[Path]) -> Iterator[None]:
    """Installs the wheels in a temporary folder, which this process and its jobs search before their own packages."""
    if not wheels:
        yield
        return
    with tempfile.TemporaryDirectory() as site:
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", site]
        if subprocess.run([*install, *map(str, wheels)]).returncode:
            sys.exit("tools/gpu-check: pip could not install the wheels")
        path = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
        with patch.dict(os.environ, PYTHONPATH=path), patch.object(sys, "path", [site, *sys.path]):
            yield


def describe_setting(rehearse: bool, wheels: Sequence[Path]) -> dict[str, str]:
    """Returns everything that the results depend on. Stored results are reused only if all of it is unchanged."""
    root = Path(__file__).parents[2]
    digest = hashlib.sha256(" ".join(wheel.name for wheel in wheels).encode())
    for pattern in ("engine/**/*.py", "kernels/**/*.py", "tools/gpu/*.py", "testing/*.py"):
        digest.update(b"".join(file.read_bytes() for file in sorted(root.glob(pattern))))
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return {
        "device": REHEARSAL if rehearse else subprocess.check_output(query, text=True).splitlines()[0],
        **{name: version(name) for name in ("torch", "triton", "transformers")},
        "source": digest.hexdigest()[:12],
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/gpu-check", description="Checks and measures sidebranch on a GPU.")
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(STAGES)}; by default, all")
    parser.add_argument("--json", type=Path, default=Path("gpu-check.json"), help="the results, which a run resumes")
    parser.add_argument("--table", action="store_true", help="run nothing, and print those results for docs/gpu.md")
    parser.add_argument("--rehearse", action="store_true", help="test this script on a CPU, at tiny sizes")
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="wheels of the libraries that this machine lacks")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"unknown stage {', '.join(sorted(unknown))}")
    try:
        report: dict[str, Any] = json.loads(options.json.read_bytes()) if options.json.exists() else {}
        setting = report["setting"] if report else None
    except (ValueError, KeyError, TypeError, OSError):
        parser.error(f"{options.json} holds no results of this check; move it, or name another file with --json")
    if options.table:
        if not setting or setting["device"] == REHEARSAL:
            parser.error(f"{options.json} holds no results from a GPU")
        print_markdown(report)
        return 0
    if not options.rehearse and not shutil.which("nvidia-smi"):
        parser.error("this machine has no NVIDIA driver; --rehearse tests the script without a GPU")
    if setting and options.rehearse and setting["device"] != REHEARSAL:
        parser.error(f"{options.json} holds results from a GPU, which a rehearsal would replace; use --json")
    wheels = sorted(options.wheels.absolute().glob("*.whl")) if options.wheels else []
    if options.wheels and not wheels:
        parser.error(f"{options.wheels} holds no wheels")
    with installed(wheels):
        return run_stages(options, report, describe_setting(options.rehearse, wheels))


def run_stages(options: argparse.Namespace, report: dict[str, Any], current: dict[str, str]) -> int:
    """Runs the chosen jobs that have no good result in `report` yet, prints a summary, and returns the exit status."""
    if report.get("setting") != current:
        report = {"setting": current, "jobs": {}}
    done = {name for name, rows in rows_of(report).items() if not {"FAIL", NOT_RUN} & {row.verdict for row in rows}}
    chosen = [job for job in JOBS if job.stage in (options.stages or STAGES)]
    for job, rows in run_jobs([job for job in chosen if job.name not in done], options.rehearse):
        report["jobs"][job.name] = list(map(asdict, rows))
        options.json.write_text(json.dumps(report, indent=1))
    results = {job.name: rows_of(report)[job.name] for job in chosen}
    print_summary(report["setting"], results)
    verdicts = {row.verdict for rows in results.values() for row in rows}
    return 1 if "FAIL" in verdicts else 3 if NOT_RUN in verdicts else 0


if __name__ == "__main__":
    signal.signal(signal.SIGINT, lambda *_: _INTERRUPTED.set())
    sys.exit(main())
