import json
import time
from types import SimpleNamespace

import pynvml
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoTokenizer
from typer.testing import CliRunner

import sidebranch
from sidebranch.benchmark import ceilings, gpu_watch, measuring, shapes
from sidebranch.benchmark.workloads import PATTERNS, WORDS
from sidebranch.cli.app import app
from sidebranch_kernels.c_ops import library
from sidebranch_kernels.torch_ops import matmul
from tests import reference, tiny

SMALL = {
    "vocab_size": 600,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = {**SMALL, "model_type": "qwen3", "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 2048}


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(ceilings, "measure_ceilings", lambda _: ceilings.Work(1e11, 1e10))
    monkeypatch.setitem(shapes.SHAPES, "Decoder", DECODER)
    monkeypatch.setitem(shapes.SHAPES, "Encoder", {**SMALL, "model_type": "bert"})

    def run(model, *flags, status=0):
        arguments = [
            "bench",
            "--model",
            model,
            "--json",
            tmp_path / "out.json",
            "--rounds",
            2,
            "--device",
            "cpu",
            *flags,
        ]
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        result.run = json.loads((tmp_path / "out.json").read_text()) if status < 2 else None
        return result

    return run


@pytest.mark.parametrize("name", PATTERNS)
def test_each_workload_runs_on_a_shape_and_agrees_with_transformers(name, bench):
    result = bench("encoder" if name == "semantic" else "decoder", "--workload", name.upper(), "--prompts", 1)
    own = result.run["workloads"][name]
    assert own["responses"] == PATTERNS[name].responses
    assert own["responses_per_second"] == pytest.approx(2 * own["responses"] / sum(own["seconds"]))
    assert own["peer"]["difference"] < 1e-4
    assert own["peer"]["low"] <= own["peer"]["ratio"] <= own["peer"]["high"]
    assert own["generated_tokens"] == {"structural": 4 * 5 * 32, "critique": 2 * 8 * 64}.get(name, 0)
    assert "gpu" not in own
    assert "GPU" not in result.stdout
    assert own["latency"].keys() == {"calls", "p50"}
    if name == "best-of-n":
        assert own["sharing_ceiling"] == pytest.approx(8 * (1024 + 64) / (1024 + 8 * 64), rel=0.01)


def test_a_users_file_on_a_dpo_pair_with_a_plot_and_a_trace(bench, checkpoint, tmp_path):
    prompts, responses = zip(*sorted(zip(*tiny.candidates(), strict=True)), strict=True)
    records = [{"question": prompt, "response": own} for prompt, own in zip(prompts, responses, strict=True)]
    (file := tmp_path / "$my_{file$.json").write_text(json.dumps(records))
    outputs = "--plot", tmp_path / "plot.svg", "--trace", tmp_path / "trace.json"
    flags = "--reference", checkpoint(head=False, seed=1), "--file", file, "--field", "prompt=question", *outputs
    run = bench(checkpoint(head=False), *flags).run
    sequences = [reference.chat_ids(tiny.make_tokenizer(), *own) for own in zip(prompts, responses, strict=True)]
    assert run["workloads"]["file"]["input_tokens"] == 2 * sum(map(len, sequences))
    assert run["workloads"]["file"]["peer"]["ratio"] > 0
    assert run["versions"]["torch"] == torch.__version__
    assert "sharing ceiling" in (tmp_path / "plot.svg").read_text()
    names = {own.get("name") for own in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert {f"sidebranch: {own}" for own in ("render", "tokenise", "build tree", "score step")} <= names


def test_wrong_scores_get_no_ratio(bench, cpu_ops, monkeypatch):
    monkeypatch.setattr(cpu_ops, "gated_activation", lambda x, gelu: 50 * x[:, : x.shape[1] // 2])
    result = bench("decoder", "--workload", "pairs", status=1)
    assert "ratio" not in result.run["workloads"]["pairs"]["peer"]
    assert "the scores differ" in result.stderr


def test_a_recipe_keeps_its_settings_and_has_no_peer(bench, critique):
    result = bench(critique(max_new_tokens=3, min_new_tokens=3, instruction="?"), "--max-length", 100)
    assert result.run["workloads"]["critique"]["generated_tokens"] == 2 * 3
    assert "no plain equal" in result.stderr


def test_flags_that_would_do_nothing_are_refused(bench):
    assert "nothing reads 'promt'" in bench("decoder", "--field", "promt=q", status=2).stderr
    result = CliRunner().invoke(app, ["bench", "--compare", "a", "b", "--prompts", "2"])
    assert (result.exit_code, "--prompts" in result.stderr) == (2, True)


def test_two_runs_are_compared(bench, tmp_path):
    run = bench("decoder", "--workload", "pairs", "--no-peer").run
    own = run["workloads"]["pairs"]
    own["responses_per_second"] *= 3
    run["hardware"]["threads"] = 99
    (tmp_path / "other.json").write_text(json.dumps(run), encoding="utf-8-sig")

    def compare():
        files = [str(tmp_path / own) for own in ("out.json", "other.json", "both.png")]
        return CliRunner().invoke(app, ["bench", "--compare", *files[:2], "--plot", files[2]])

    lines = compare().stdout.splitlines()
    assert next(line for line in lines if "responses/s" in line).split()[-1] == "3.00"
    assert lines[-1].endswith(", then 99")
    assert (tmp_path / "both.png").read_bytes().startswith(b"\x89PNG")
    for text, cause in [("[]", "is not what"), ("{", "is not what"), ('{"format_version": 2}', "has format_version 2")]:
        (tmp_path / "other.json").write_text(text)
        assert (compare().exit_code, f"other.json: {cause}" in compare().stderr) == (2, True)


def test_wrong_requests_are_named(bench, critique, tmp_path):
    (file := tmp_path / "in.csv").write_text(f"prompt,response\na,b\na,{'word ' * 3000}\n")
    for model, flags, cause in [
        ("decoder", ["--workload", "best"], "--workload must be one of no-sharing"),
        ("decoder", ["--plot", tmp_path / "plot.jpg"], "must be one of .png"),
        ("decoder", ["--file", file], "in.csv, record 2"),
        ("decoder", ["--file", file, "--trace", file], "would overwrite the input"),
        (critique(), ["--workload", "structural"], "is a critique reward"),
        (tiny.write_recipe(tmp_path / "rule.toml", kind="reasoning"), [], "nothing to measure"),
    ]:
        assert cause in bench(model, *flags, status=2).stderr


@pytest.mark.parametrize("kind", ["scalar", "implicit", "semantic"])
def test_operations_are_those_that_torch_counts(kind, checkpoint, semantic, monkeypatch):
    """On one sequence, with attention counted by hand, since the twin also computes pairs that it then masks."""
    monkeypatch.setattr(matmul, "uses_onednn", lambda *_: False)
    monkeypatch.setattr(library, "suits", lambda *_: False)
    model = semantic() if kind == "semantic" else checkpoint(head=kind == "scalar")
    reward = sidebranch.load(model, reference="none" if kind == "implicit" else None, device="cpu")
    text = "stone river " * 16
    with FlopCounterMode(display=False) as counter:
        [own] = reward.explain(text, [text], columns={"explanation": [text]})
    counts, network, length = (
        counter.get_flop_counts()["Global"],
        reward._runner.engines[0].model,
        len(own.token_ids["reward"]),
    )
    products = sum(counts.get(own, 0) for own in (torch.ops.aten.mm, torch.ops.aten.addmm))
    shape = network.layout if kind == "semantic" else network.architecture
    pairs = shape.layers * length**2 if kind == "semantic" else (shape.layers - 1) * length * (length + 1) / 2
    attention = 4 * shape.attention.heads * shape.attention.head_dim * pairs
    assert ceilings.work_done(reward).operations == pytest.approx(products + attention, rel=0.02)


def test_nvml_figures_are_summed_up_and_those_that_it_lacks_are_absent(monkeypatch):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    card = SimpleNamespace(used=1, energy=5000, reasons=pynvml.nvmlClocksThrottleReasonGpuIdle, reads=0)

    def memory(_):
        card.reads += 1
        return SimpleNamespace(used=card.used)

    for name, reading in {
        **{"MemoryInfo": memory, "UtilizationRates": unsupported, "ClockInfo": unsupported},
        **{"PowerUsage": lambda _: 350_000, "TotalEnergyConsumption": lambda own: own.energy},
        "CurrentClocksThrottleReasons": lambda own: own.reasons,
    }.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", reading)
    with gpu_watch.watching(card) as figures:
        card.used, card.reasons = 9, pynvml.nvmlClocksThrottleReasonSwPowerCap
        while card.reads < 4:
            time.sleep(0.01)
        card.used, card.energy, card.reasons = 2, 12_000, 0
    assert figures == {"peak_memory_bytes": 9, "watts": 350, "joules": 7, "throttled_by": ["power cap"]}


def test_energy_is_given_for_a_thousand_scores(bench, monkeypatch):
    readings = iter([0, *[16_000] * 10_000])
    monkeypatch.setattr(measuring, "find_card", lambda _: "card")
    monkeypatch.setattr(gpu_watch, "_FIGURES", {"joules": (lambda _: next(readings), gpu_watch._FIGURES["joules"][1])})
    result = bench("decoder", "--workload", "grpo", "--no-peer")
    assert result.run["workloads"]["grpo"]["gpu"] == {"joules_per_1000_scores": 1000}  # 16 J for 2 rounds of 8


@pytest.mark.hub
def test_each_word_is_one_token_of_a_real_tokenizer():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert len(tokenizer.encode("".join(f" {own}" for own in WORDS), add_special_tokens=False)) == len(WORDS)
