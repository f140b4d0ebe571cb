"""Time on a GPU is short, so the script that uses it is itself tested without one."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import sidebranch
from gpu import check, memory, stage
from gpu.jobs import JOBS
from gpu.speed import check_sample
from sidebranch.benchmark.baselines.scoring import Tokens, TransformersScorer
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch_kernels import HeadShape, torch_ops
from sidebranch_kernels.cases import CASES
from testing.workloads import KernelWorkloads

TOOLS = Path(__file__).parents[2] / "tools"
CPU = torch.device("cpu")


@pytest.fixture
def rehearse(triton_device, tmp_path, monkeypatch):
    """Returns a function that runs one job in this process, which spares it the imports of a new one."""
    if triton_device != "cpu":
        pytest.skip("a rehearsal needs Triton's interpreter")
    monkeypatch.setenv("GPU_CHECK_SCRATCH", str(tmp_path))
    return lambda name: list(stage.run(next(job for job in JOBS if job.name == name), CPU))


@pytest.mark.parametrize("name", [job.name for job in JOBS])
def test_every_job_checks_something_and_passes_in_a_rehearsal(name, rehearse):
    rows = rehearse(name)
    assert any(row.is_check for row in rows)
    assert [row for row in rows if row.verdict == "FAIL"] == []


def test_the_kernel_jobs_check_every_kernel_and_fail_only_a_wrong_one(rehearse, monkeypatch):
    """The references stand in for Triton's kernels, which tests/kernels runs on these same cases."""
    kernels = SimpleNamespace(**vars(torch_ops))
    kernels.gated_activation = lambda *inputs: 1.1 * torch_ops.gated_activation(*inputs)
    monkeypatch.setattr("gpu.correctness.triton_ops", kernels)
    verdicts = [(row.name.partition(",")[0], row.verdict) for row in rehearse("kernels ragged float16")]
    assert set(verdicts) == {(name, "FAIL" if name == "gated_activation" else "ok") for name in CASES}


@pytest.mark.parametrize(("name", "checks"), [("rewards gemma2 scalar", 1), ("encoders", 4)])
def test_bfloat16_scores_that_are_a_tenth_off_fail(name, checks, rehearse, scale_scores, monkeypatch):
    def load(model, load=sidebranch.load, **options):
        scale_scores(1.1 if options.get("dtype") == "bfloat16" else 1)
        return load(model, **options)

    monkeypatch.setattr(sidebranch, "load", load)
    failed = [row.name.rpartition(": ")[2] for row in rehearse(name) if row.verdict == "FAIL"]
    assert failed == ["bfloat16"] * checks


def test_ties_that_go_to_the_higher_id_fail_the_selection_job(rehearse, monkeypatch):
    def top_log_probs(hidden, lm_head, *others):
        values, top_values, top_ids = torch_ops.top_log_probs(hidden, lm_head.flip(0), *others)
        return values, top_values, len(lm_head) - 1 - top_ids

    monkeypatch.setattr("gpu.teacher.triton_ops", SimpleNamespace(top_log_probs=top_log_probs))
    assert [row.verdict for row in rehearse("teacher")] == ["ok", "FAIL"] * 3


def test_a_wrong_candidate_fails_the_tuning_job(rehearse, monkeypatch):
    monkeypatch.setattr("sidebranch.benchmark.tuning._small_case_error", lambda *_: 0.5)
    assert {row.verdict for row in rehearse("tuning decode_attention")} == {"FAIL"}


def test_a_server_that_forgets_its_prompts_fails_the_pool_job(rehearse, monkeypatch):
    def make_call(*arguments, make=memory.make_call, **options):
        rewards[-1].clear_cache()
        return make(*arguments, **options)

    def load(*arguments, load=sidebranch.load, **options):
        rewards.append(load(*arguments, **options))
        return rewards[-1]

    rewards = []
    monkeypatch.setattr(sidebranch, "load", load)
    monkeypatch.setattr(memory, "make_call", make_call)
    assert [row.verdict for row in rehearse("pool server")] == ["ok", "FAIL"]


def test_the_timed_jobs_reject_bfloat16_scores_that_are_a_tenth_off(checkpoint):
    baseline = TransformersScorer.load([Checkpoint(checkpoint())], dtype=torch.bfloat16)
    sequences = list(map(Tokens, np.random.default_rng(0).integers(4, 300, (16, 20)).tolist()))
    scores = baseline.score(sequences, batch_size=16)
    assert check_sample(scores, sequences, baseline.score).holds
    assert not check_sample(1.1 * scores, sequences, baseline.score).holds


def test_attention_that_is_a_little_off_fails_the_roofline(monkeypatch):
    kernels, attend = KernelWorkloads(CPU, torch_ops, rehearse=True), torch_ops.tree_attention
    assert kernels.attention_against_sdpa(HeadShape(2, 1, 16), 4)[1].holds
    monkeypatch.setattr(torch_ops, "tree_attention", lambda *inputs: 1.02 * attend(*inputs))
    assert not kernels.attention_against_sdpa(HeadShape(2, 1, 16), 4)[1].holds


def test_the_script_runs_a_stage_from_a_checkout(tmp_path, triton_device):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [TOOLS / "gpu-check", "memory", "--rehearse"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "None is a measurement" in result.stdout
    assert any(
        row["verdict"] == "ok" for row in json.loads((tmp_path / "gpu-check.json").read_text())["jobs"]["memory"]
    )


def test_jobs_import_from_a_folder_of_wheels(tmp_path, monkeypatch, capsys):
    with zipfile.ZipFile(tmp_path / "lacking-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("lacking.py", "")
        wheel.writestr("lacking-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: lacking\nVersion: 1.0\n")
        wheel.writestr("lacking-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("lacking-1.0.dist-info/RECORD", "")

    def run_job(job, deadline, environment, rehearse):
        status = subprocess.run([sys.executable, "-c", "import lacking"], env=environment).returncode
        return [check.Row("imported", None, verdict="FAIL" if status else "ok")]

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["gpu-check", "memory", "--rehearse", *flags])
        return check.main()

    monkeypatch.setattr(check, "run_job", run_job)
    monkeypatch.chdir(tmp_path)
    assert (run("--wheels", "."), run()) == (0, 1)
    with pytest.raises(SystemExit):
        run("--wheels", "missing")
    assert "missing holds no wheels" in capsys.readouterr().err


def test_the_runner_starts_with_no_library_installed():
    """The runner installs the wheels, so it cannot need any of them."""
    subprocess.run([sys.executable, "-S", "-E", "-c", "import gpu.check"], cwd=TOOLS, check=True)


def test_the_jobs_start_without_the_libraries_of_the_server_and_the_trainers(triton_device):
    """The manual has the user bring only the core's libraries as wheels."""
    lacking = dict.fromkeys(["fastapi", "starlette", "uvicorn", "prometheus_client", "ray", "trl"])
    modules = ", ".join({f"gpu.{job.function.partition('.')[0]}" for job in JOBS})
    program = f"import sys; sys.modules.update({lacking}); sys.path.append('tools'); import {modules}"
    subprocess.run([sys.executable, "-c", program], cwd=TOOLS.parent, check=True)


def test_scoring_is_timed_from_text(rehearse):
    check, *figures, float8_check = rehearse("speed Qwen3-0.6B")
    assert check.verdict == float8_check.verdict == "ok"
    assert [row.unit for row in figures] == ["tokens/s", "items/s", "x transformers' best batching", "x bfloat16"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, triton_device):
    """Runs the script on a pretended GPU, where a shell's program stands for the job `memory`."""
    row = json.dumps({"name": "ran", "value": 2, "unit": "x", "target": "at least 3", "verdict": "short"})
    for name, program in {
        "nvidia-smi": "echo Some GPU",
        "compute-sanitizer": "echo Device not supported; exit 1",
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{program}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.chdir(tmp_path)

    def run(program, *arguments):
        script = f'#!/bin/sh\necho "$3" >>started\n[ "$3" = memory ] && {{ {program}; }}\necho \'{row}\' >"$4"\n'
        (tmp_path / "python").write_text(script)
        (tmp_path / "python").chmod(0o755)
        monkeypatch.setattr(sys, "argv", ["gpu-check", *arguments])
        return check.main(), capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("program", "status", "line"),
    [
        ("echo why; exit 3", 1, "FAIL     memory: ended with status 3: why"),
        ("exit 0", 1, "FAIL     memory: gave no results"),
        ("sleep 600", 3, "not run  memory: stopped after"),
    ],
)
def test_a_job_that_fails_or_hangs_spares_the_next_and_is_alone_run_again(program, status, line, run, monkeypatch):
    if status == 3:
        monkeypatch.setattr(check, "_CHECKS_SHARE", 1 / check._SECONDS)
    found, printed = run(program, "memory", "roofline")
    assert (found, line in printed, "short    roofline: ran: 2 x (at least 3)" in printed) == (status, True, True)
    monkeypatch.setattr(check, "_CHECKS_SHARE", 0.5)
    assert run("true", "memory", "roofline")[0] == 0
    assert Path("started").read_text().split() == ["memory", "roofline", "memory"]


def test_a_sanitizer_that_refuses_the_gpu_is_no_failure(run):
    status, printed = run("true", "sanitizer")
    assert (status, printed.splitlines()[-1].startswith("not run ")) == (3, True)


def test_the_results_become_a_table_and_a_rehearsal_neither_does_nor_replaces_them(run):
    run("exit 3", "memory", "roofline")
    table = run("", "--table")[1]
    assert table.startswith("Measured on: Some GPU; torch")
    assert table.splitlines()[-2:] == ["| memory | failed | |", "| ran | 2 x | at least 3, not met |"]
    run("true", "memory", "--rehearse", "--json", "rehearsed.json")
    for arguments in (["--table", "--json", "rehearsed.json"], ["memory", "--rehearse"]):
        with pytest.raises(SystemExit):
            run("true", *arguments)
