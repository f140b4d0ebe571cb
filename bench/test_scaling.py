"""Memory and time at scale. Ten times the records may take 11 times the time, and under 20% more memory."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import mean

import pandas
import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from performance.figures import TIMES, Figure
from sidebranch.benchmark.workloads import RandomText
from testing import tiny

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
# A child's ru_maxrss starts from its parent's, so the command reports its own high-water mark.
_COMMAND = """
import atexit, sys
from sidebranch.cli.app import main
atexit.register(lambda: print(*(line for line in open("/proc/self/status") if "VmHWM" in line), file=sys.stderr))
main()
"""


def run_command(model, file):
    """Returns the seconds spent scoring, without start-up, and the peak resident memory in MiB."""
    arguments = ["score", file, "--model", model, "--device", "cpu", "--output", file.with_suffix(".out"), "--force"]
    log = subprocess.run(
        [sys.executable, "-c", _COMMAND, *arguments],
        check=True,
        capture_output=True,
        text=True,
        env=os.environ | _ONE_THREAD,
    ).stderr
    return float(re.search(r"in ([\d.]+) s", log)[1]), int(re.search(r"VmHWM:\s*(\d+)", log)[1]) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("name", "records"), [("SmolLM2", 30), ("tiny", 10_000)])
def test_ten_times_the_records(name, records, scalar_model, tmp_path, rounds, report):
    """On the tiny model, the host's own time and memory are not hidden behind the model's."""
    model = scalar_model if name == "SmolLM2" else tiny.save(tmp_path / "tiny", tiny.make_model())
    source = RandomText()
    shrink = 1 if name == "SmolLM2" else 4
    files = [tmp_path / "small.jsonl", tmp_path / "large.jsonl"]
    for file, count in zip(files, (records, 10 * records), strict=True):
        lines = (
            {"prompt": source.text(40 // shrink), "responses": [source.text(20 // shrink) for _ in range(4)]}
            for _ in range(count)
        )
        file.write_text("".join(json.dumps(line) + "\n" for line in lines))

    small, large = [], []

    def run_side_by_side():
        """A shared machine's speed drifts, so the small job repeats on one core while the large one runs on another."""
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(run_command, model, files[1])
            while not running.done():
                small.append(run_command(model, files[0]))
        large.append(running.result())

    for _ in range(rounds):
        run_side_by_side()
    (seconds, memory), (more_seconds, more_memory) = (map(mean, zip(*runs, strict=True)) for runs in (small, large))
    cost = Figure(more_seconds / seconds, TIMES, at_most=11, rounds=rounds)
    growth = Figure(more_memory / memory - 1, "%", at_most=0.2)
    report.add("scaling", name, seconds=Figure(more_seconds, "s"), cost=cost)
    report.add("scaling", name, memory=Figure(more_memory, "MiB"), growth=growth)


def run_watched(folder, model, output, kill_at=None):
    """Scores a folder, or kills the job at `kill_at` bytes of output. Returns its peak MiB and most open files."""
    arguments = ["score", folder, "--model", model, "--device", "cpu", "--output", output, "--resume"]
    memory = files = 0
    with subprocess.Popen([sys.executable, "-m", "sidebranch", *arguments], env=os.environ | _ONE_THREAD) as job:
        while job.poll() is None:
            with suppress(OSError, TypeError):  # The job may end between these reads.
                memory = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{job.pid}/status").read_text())[1]) / 1024
                if size := output.stat().st_size:  # Start-up opens files of its own.
                    files = max(files, len(os.listdir(f"/proc/{job.pid}/fd")))
                if kill_at and size >= kill_at:
                    job.kill()
            time.sleep(0.02)
    assert job.returncode == (-signal.SIGKILL if kill_at else 0)
    return memory, files


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_hundred_shards_killed_and_resumed(tmp_path, report):
    """The shards take turns as JSON Lines, gzip and Parquet. Both runs are compared with one on a tenth of them."""
    model = tiny.save(tmp_path / "tiny", tiny.make_model())
    source = RandomText()
    (folder := tmp_path / "all").mkdir()
    (tenth := tmp_path / "tenth").mkdir()
    for index in range(100):
        rows = [{"prompt": source.text(10), "responses": [source.text(5) for _ in range(4)]} for _ in range(100)]
        shard = folder / f"shard-{index}{('.jsonl', '.jsonl.gz', '.parquet')[index % 3]}"
        if shard.suffix == ".parquet":
            pandas.DataFrame(rows).to_parquet(shard)
        else:
            pandas.DataFrame(rows).to_json(shard, orient="records", lines=True)
        if index < 10:
            shutil.copy(shard, tenth)
    clean, resumed = tmp_path / "clean.jsonl", tmp_path / "resumed.jsonl"
    base_memory, base_files = run_watched(tenth, model, tmp_path / "tenth.jsonl")
    runs = {"clean": run_watched(folder, model, clean)}
    run_watched(folder, model, resumed, kill_at=clean.stat().st_size // 2)
    runs["resumed"] = run_watched(folder, model, resumed)
    assert resumed.read_bytes() == clean.read_bytes()
    report.add("shards", "tenth", memory=Figure(base_memory, "MiB"), files=Figure(base_files))
    for name, (memory, files) in runs.items():
        report.add(
            "shards", name, memory=Figure(memory, "MiB"), growth=Figure(memory / base_memory - 1, "%", at_most=0.2)
        )
        # A resumed job also holds its output open for reading.
        report.add("shards", name, files=Figure(files, at_most=base_files + (name == "resumed")))


_LOAD = """
import re, sys, sidebranch
def resident(key):
    return int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
sidebranch.load(sys.argv[1], device="cpu", dtype="bfloat16")  # for its imports
before = resident("VmRSS")
reward = sidebranch.load(sys.argv[2], device="cpu", dtype="bfloat16")
print(resident("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_needs_little_more_memory_than_the_weights(tmp_path, report):
    """The model has a quarter of Llama-3.1-8B's layers. What loading needs besides does not grow with those."""
    sizes = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 8}
    config = AutoConfig.for_model("llama", **sizes, num_key_value_heads=8, num_labels=1)
    with torch.device("meta"):
        model = AutoModelForSequenceClassification.from_config(config, dtype=torch.bfloat16)
    weights = 2 * model.num_parameters()
    tiny.save(tmp_path / "large", model.to_empty(device="cpu"), max_shard_size="2GB")
    command = [sys.executable, "-c", _LOAD, tiny.save(tmp_path / "tiny", tiny.make_model()), tmp_path / "large"]
    peak = int(subprocess.check_output(command))
    shutil.rmtree(tmp_path / "large")
    report.add("loading", "llama", weights=Figure(weights / 2**30, "GiB"), peak=Figure(peak / 2**30, "GiB"))
    report.add("loading", "llama", ratio=Figure(peak / weights, TIMES, at_most=1.15))
