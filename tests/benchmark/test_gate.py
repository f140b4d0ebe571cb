import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sidebranch.cli.app import app

STORED = Path(__file__).parents[1] / "released/v1/files/results/bench.json"
STEADY = [1.0, 1.02, 0.99]


@pytest.fixture
def gate(tmp_path):
    """Compares two copies of a stored run, each with some of its first workload's figures replaced."""

    def run(first, second, edit=lambda run: None, limit=10):
        for name, changes in {"a": first, "b": second}.items():
            stored = json.loads(STORED.read_text())
            next(iter(stored["workloads"].values())).update(changes)
            if name == "b":
                edit(stored)
            (tmp_path / name).write_text(json.dumps(stored))
        files = [str(tmp_path / name) for name in "ab"]
        arguments = ["bench", "--compare", *files, "--max-slowdown", str(limit)]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    return run


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [
        (STEADY, [1.3, 1.33, 1.28], 1),
        ([1.0, 1.9, 0.99], [1.3, 1.33, 1.28], 1),  # One disturbed round must not hide the slowdown.
        ([1.0] * 50 + [3.0], [1.3] * 50 + [0.9], 1),
        ([1.0], [1.3], 1),
        (STEADY, STEADY, 0),
        (STEADY, [1.01, 1.6, 1.5], 0),
        (STEADY, [1.08, 1.09, 1.09], 0),
        (STEADY, [0.5, 0.5, 0.5], 0),
    ],
)
def test_only_a_slowdown_beyond_the_noise_fails(first, second, status, gate):
    result = gate({"seconds": first}, {"seconds": second})
    assert result.exit_code == status
    assert ("over the limit" in result.stdout) == bool(status)
    assert ("more --rounds" in result.stdout) == (1.6 in second)


def test_at_a_fixed_rate_the_latency_counts(gate):
    first = {"seconds": STEADY, "rate": 5, "mean_latencies": STEADY}
    assert gate(first, first).exit_code == 0
    assert gate(first, first | {"mean_latencies": [1.3] * 3}).exit_code == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"job": "another"}, "differs in job"),
        ({"input_tokens": 3}, "differs in input_tokens"),
        ({"clients": 3}, "differs in clients"),
        ({"seconds": [float("nan")]}, "lacks a positive time"),
        ({"peer": {"difference": 1.0}}, "the scores differ"),
        ({"requests": 9, "failures": {"status 503": 2}}, "2 of 9 requests failed"),
    ],
)
def test_another_job_or_a_faulty_run_never_passes(changes, cause, gate):
    for result in (gate({}, changes), gate(changes, {})):
        assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr


def test_another_model_a_missing_workload_or_no_limit_never_passes(gate):
    def add_workload(run):
        run["workloads"]["more"] = next(iter(run["workloads"].values()))

    for result, cause in [
        (gate({}, {}, add_workload), "the first lacks more"),
        (gate({}, {}, lambda run: run.update(model="smaller")), "their models differ"),
        (gate({}, {}, limit="inf"), "finite percentage"),
    ]:
        assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr
