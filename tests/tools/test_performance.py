"""The benchmarks are too slow for this suite. It shows that they can fail, and that their figures reach the page."""

import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from performance import measure
from performance.figures import TIMES, Figure, Report
from sidebranch.benchmark.comparison import Comparison, Rounds
from sidebranch_kernels import torch_ops
from testing.workloads import tuned_and_reference

MACHINE = {
    "hardware": {"cpu": "Some CPU", "cpu_instructions": "AVX2", "threads": 2},
    "versions": {"torch": "1", "transformers": "2"},
}
TABLE = """<!-- figures: {}; rows: a b; columns: time other -->
| job | time | other |
|---|---|---|
| first | 9 s | 9 s |
| second | 9 s | |

*Measured on an old machine.*
"""
BENCHMARK = """
from performance.figures import Figure

def fill(report, table, **target):
    report.add(table, "a", time=Figure(1.5, "s", **target), other=Figure(2.5, "s", low=2, high=3.5, rounds=3))
    report.add(table, "b", time=Figure(0.25, "s"))

def test_met(report):
    fill(report, "met")

def test_missed(report):
    fill(report, "missed", at_most=1)

def test_wrong(report):
    fill(report, "wrong")
    assert False
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Returns a function that runs the command on a page of three tables, with the figures in tmp_path."""
    (page := tmp_path / "page.md").write_text("\nProse.\n\n".join(map(TABLE.format, ("met", "missed", "wrong"))))
    monkeypatch.setattr(measure, "PAGE", page)

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["measure-performance", "--json", str(tmp_path), *flags])
        return measure.main(), page.read_text().split("\nProse.\n\n")

    return run


def test_a_run_rewrites_the_tables_of_the_benchmarks_whose_checks_pass(run, tmp_path, monkeypatch, capfd):
    (tmp_path / "bench").mkdir()
    shutil.copy(measure.ROOT / "bench/conftest.py", tmp_path / "bench")
    (tmp_path / "bench/test_host.py").write_text(BENCHMARK)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    configuration = measure.ROOT / "pyproject.toml"
    monkeypatch.setattr(measure, "ROOT", tmp_path)
    status, (met, missed, wrong) = run("--only", "host", "--machine", "a new one", "-c", str(configuration))
    assert status == 1
    assert "| first | 1.50 s | 2.50 s (2\N{EN DASH}3.50) |\n| second | 0.25 s | |\n\n*Measured on a new one" in met
    assert met.endswith("Rounds: 3.*\n")
    assert "| first | 1.50 s; target at most 1 s, not met |" in missed
    assert wrong == TABLE.format("wrong")
    printed = capfd.readouterr().out
    assert "2 failed, 1 passed" in printed
    assert "Left the table wrong as it was" in printed


def test_a_table_that_lacks_one_figure_is_left_whole():
    report = Report()
    report.add("met", "a", time=Figure(1), other=Figure(1))
    assert measure.rewrite(TABLE.format("met"), report, "here") == (TABLE.format("met"), {"met": "b, time"})


def test_missing_broken_and_mixed_figures_are_refused(run, tmp_path):
    with pytest.raises(SystemExit, match="holds no figures"):
        run("--no-run")
    Report().write(tmp_path / "host.json", MACHINE)
    Report().write(tmp_path / "vllm.json", MACHINE | {"versions": {}})
    with pytest.raises(SystemExit, match="from another machine"):
        run("--no-run")
    (tmp_path / "vllm.json").write_text("[]")
    with pytest.raises(SystemExit, match="is not what a benchmark writes"):
        run("--no-run")


def test_every_marked_table_of_the_real_page_can_be_rewritten(tmp_path):
    page = measure.PAGE.read_text(encoding="utf-8")
    report = Report()
    for table in measure.TABLE.finditer(page):
        for row in table["rows"].split():
            report.add(table["name"], row, **dict.fromkeys(table["columns"].split(), Figure(np.float32(7))))
    report.write(tmp_path / "host.json", MACHINE)
    stored, machine = measure.read_figures(tmp_path)
    rewritten, lacking = measure.rewrite(page, stored, measure.describe(machine, None))
    assert not lacking
    assert rewritten.count("*Measured on Some CPU (AVX2), with 2 threads") == page.count("<!-- figures")
    assert measure.TABLE.sub("", rewritten) == measure.TABLE.sub("", page)
    assert all((measure.ROOT / "bench" / command.split()[0]).exists() for command in measure.BENCHMARKS.values())


@pytest.mark.parametrize(
    ("figure", "text"),
    [
        (Figure(0.998, "%", at_most=1.1), "99.8%; target at most 110%"),
        (Figure(15.23, TIMES, at_least=16), f"15.2{TIMES}; target 16{TIMES}, not met"),
        (Figure(float("nan"), at_least=1), "nan; target 1, not met"),
        (Figure(1445.2, "MiB"), "1,445 MiB"),
        (Figure(0.0123), "0.012"),
    ],
)
def test_how_a_figure_is_printed(figure, text):
    assert str(figure) == text


def test_a_comparison_fails_if_it_misses_its_target_or_has_none():
    comparison = Comparison(Rounds(seconds=[1.0]), {"slow": Rounds(seconds=[9.0]), "fast": Rounds(seconds=[2.0])})

    def missed(target):
        report = Report()
        report.add_speed_ups("table", "row", comparison, plain=(["slow", "fast"], target))
        return report.missed_targets()

    assert not missed(2)
    assert missed(2.1) == [f"table, row, plain: 2.00{TIMES}; target 2.1{TIMES}, not met"]
    with pytest.raises(AssertionError, match="needs a target"):
        missed(None)


def test_the_kernel_benchmark_fails_with_no_kernel_to_compare():
    with pytest.raises(AssertionError, match="none to compare"):
        tuned_and_reference(SimpleNamespace(ops=torch_ops))
