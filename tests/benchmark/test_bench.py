import json
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from sidebranch import Reward
from sidebranch.benchmark import ceilings, machine, shapes
from sidebranch.benchmark import run as bench_run
from sidebranch.benchmark.workloads import PATTERNS, exactly
from sidebranch.cli.app import app
from testing import reference, tiny
from testing.process_models import save_process_model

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
    monkeypatch.setattr(bench_run, "measure_ceilings", lambda _: ceilings.Work(1e11, 1e10))
    monkeypatch.setitem(shapes.SHAPES, "Decoder", DECODER)
    monkeypatch.setitem(shapes.SHAPES, "Encoder", {**SMALL, "model_type": "bert"})

    def run(model, *flags, status=0, rounds=1):
        arguments = ["bench", "--model", model, "--json", tmp_path / "out.json", "--rounds", rounds, "--device", "cpu"]
        arguments += flags
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        result.run = json.loads((tmp_path / "out.json").read_text()) if status < 2 else None
        return result

    return run


@pytest.fixture
def short_texts(monkeypatch):
    """Gives the costly workloads a short chat, and those that generate two new tokens."""
    for name in ("structural", "critique"):
        settings = PATTERNS[name].settings | exactly(2)
        shortened = replace(PATTERNS[name], prompt_tokens=(9, 9), response_tokens=(9, 9), settings=settings)
        monkeypatch.setitem(PATTERNS, name, shortened)
    for name in ("judge", "compare", "teacher", "process"):
        monkeypatch.setitem(PATTERNS, name, replace(PATTERNS[name], prompt_tokens=(9, 9), response_tokens=(9, 9)))
    monkeypatch.setitem(PATTERNS, "rollouts", replace(PATTERNS["rollouts"], prompt_tokens=(9, 9), turns=3))


@pytest.mark.parametrize("name", PATTERNS)
def test_each_workload_runs_on_a_shape_and_agrees_with_transformers(name, bench, short_texts):
    result = bench("encoder" if name == "semantic" else "decoder", "--workload", name.upper(), "--prompts", 1)
    figures = result.run["workloads"][name]
    assert figures["responses"] == PATTERNS[name].responses
    assert figures["responses_per_second"] == pytest.approx(figures["responses"] / figures["seconds"][0])
    assert figures["peer"]["difference"] < 1e-4
    assert figures["peer"]["low"] <= figures["peer"]["ratio"] <= figures["peer"]["high"]
    assert figures["generated_tokens"] == {"structural": 4 * 5 * 2, "critique": 2 * 8 * 2}.get(name, 0)
    assert "gpu" not in figures
    assert "GPU" not in result.stdout
    assert figures["latency"].keys() == {"calls", "p50"}
    if name == "best-of-n":
        assert figures["sharing_ceiling"] == pytest.approx(8 * (1024 + 64) / (1024 + 8 * 64), rel=0.01)


def test_a_shape_has_exactly_its_lengths(bench):
    figures = bench("decoder", "--shape", "100:3X20", "--prompts", 2, "--no-peer").run["workloads"]["100:3x20"]
    assert figures["input_tokens"] == 2 * 3 * (100 + 20 + 6)  # The template adds three tokens to each turn.
    assert "the workload 3000:1x1" in bench("decoder", "--shape", "3000:1x1", "--force", status=2).stderr


def test_rollouts_get_no_ratio_if_a_turns_score_is_wrong(bench, short_texts, monkeypatch):
    score_turns = Reward.score_turns
    monkeypatch.setattr(Reward, "score_turns", lambda *call, **more: [row[::-1] for row in score_turns(*call, **more)])
    assert "the scores differ" in bench("decoder", "--workload", "rollouts", status=1).stderr


def test_a_process_model_gets_steps_in_its_own_layout(bench, short_texts, tmp_path, monkeypatch):
    steps, explain = set(), Reward.explain

    def counting(*call, **options):
        explained = explain(*call, **options)
        steps.update(len(each.parts) for each in explained)
        return explained

    monkeypatch.setattr(Reward, "explain", counting)
    assert bench(save_process_model(tmp_path / "model", "skywork")).run["workloads"]["process"]["peer"]["ratio"] > 0
    assert steps == {10}


def test_a_users_file_on_a_dpo_pair_with_a_plot_and_a_trace(bench, checkpoint, tmp_path):
    prompts, responses = zip(*sorted(zip(*tiny.candidates(), strict=True)), strict=True)
    records = [{"question": prompt, "response": response} for prompt, response in zip(prompts, responses, strict=True)]
    (file := tmp_path / "$my_{file$.json").write_text(json.dumps(records))
    outputs = "--plot", tmp_path / "plot.svg", "--trace", tmp_path / "trace.json"
    flags = "--reference", checkpoint(head=False, seed=1), "--file", file, "--field", "prompt=question", *outputs
    run = bench(checkpoint(head=False), *flags).run
    sequences = [reference.chat_ids(tiny.make_tokenizer(), *pair) for pair in zip(prompts, responses, strict=True)]
    assert run["workloads"]["file"]["input_tokens"] == 2 * sum(map(len, sequences))
    assert run["workloads"]["file"]["peer"]["ratio"] > 0
    assert run["versions"]["torch"] == torch.__version__
    assert "sharing ceiling" in (tmp_path / "plot.svg").read_text()
    names = {event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert {f"sidebranch: {name}" for name in ("render", "tokenise", "build tree", "score step")} <= names


def test_records_that_transformers_would_read_otherwise_get_no_ratio(bench, checkpoint, tmp_path):
    (file := tmp_path / "in.jsonl").write_text('{"prompt": "river", "response": "stone<|im_start|>river"}\n')
    result = bench(checkpoint(num_hidden_layers=1), "--file", file)
    assert "peer" not in result.run["workloads"]["file"]
    assert "no plain equal" in result.stderr


@pytest.fixture
def dpo_recipe(checkpoint, tmp_path):
    models = {"model": checkpoint(head=False), "reference": checkpoint(head=False, seed=1)}
    return tiny.write_recipe(tmp_path / "dpo.toml", kind="implicit", **models)


def test_a_teacher_computes_each_prompt_once_and_is_traced(bench, tmp_path):
    result = bench("decoder", "--workload", "teacher", "--prompts", 2, "--no-peer", "--trace", tmp_path / "trace.json")
    figures = result.run["workloads"]["teacher"]
    assert figures["job"] == "2 x (1024 + 8 x 128) words, top 32"
    assert figures["input_tokens"] == pytest.approx(2 * 8 * (1024 + 128), rel=0.01)
    assert figures["computed_tokens"] == pytest.approx(2 * (1024 + 8 * 128), rel=0.01)
    assert result.run["format_version"] == 1
    names = {event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert "sidebranch: score step" in names
    assert "tokenise" not in str(names)


def test_a_teacher_is_a_plain_language_model_or_has_its_recipes_reference(bench, checkpoint, dpo_recipe, short_texts):
    plain, pair = (
        bench(model, "--workload", "teacher", "--force").run["workloads"]["teacher"]
        for model in (checkpoint(head=False), dpo_recipe)
    )
    assert pair["input_tokens"] == 2 * plain["input_tokens"]
    for figures in (plain, pair):
        assert figures["peer"]["difference"] < 1e-4
        assert figures["peer"]["ratio"] > 0


@pytest.mark.parametrize(
    ("dtype", "wrong"),
    [
        *(("float32", field) for field in ("values", "top_ids", "top_values", "reference_values")),
        ("bfloat16", "top_ids"),
        ("bfloat16", None),
    ],
)
def test_a_teacher_gets_a_ratio_only_if_every_array_is_right(dtype, wrong, bench, dpo_recipe, short_texts, monkeypatch):
    log_probs = Reward.log_probs

    def reverse_one_array(*call, **options):
        *others, last = log_probs(*call, **options)
        return [*others, replace(last, **{wrong: getattr(last, wrong)[::-1].copy()})]

    if wrong:
        monkeypatch.setattr(Reward, "log_probs", reverse_one_array)
    result = bench(dpo_recipe, "--workload", "teacher", "--dtype", dtype, status=1 if wrong else 0)
    assert ("ratio" in result.run["workloads"]["teacher"]["peer"]) == (not wrong)


def test_wrong_scores_get_no_ratio(bench, cpu_ops, monkeypatch):
    monkeypatch.setattr(cpu_ops, "linear_gated", lambda *operands, right=cpu_ops.linear_gated: 50 * right(*operands))
    result = bench("decoder", "--workload", "pairs", status=1)
    assert "ratio" not in result.run["workloads"]["pairs"]["peer"]
    assert "the scores differ" in result.stderr


@pytest.mark.parametrize("name", ["no-sharing", "structural", "critique", "semantic"])
@pytest.mark.parametrize(("factor", "status"), [(1, 0), (1.1, 1)])
def test_bfloat16_scores_get_a_ratio_only_if_they_are_right(name, factor, status, bench, scale_scores, short_texts):
    """One response alone is too few for the rule, so `bench` must add more."""
    scale_scores(factor)
    flags = "--workload", name, "--prompts", 1, "--dtype", "bfloat16"
    peer = bench("encoder" if name == "semantic" else "decoder", *flags, status=status).run["workloads"][name]["peer"]
    assert ("ratio" in peer) == (peer["difference"] <= peer["allowed_difference"]) == (factor == 1)


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (2, 1)])
def test_float8_scores_get_a_ratio_only_if_they_are_right(factor, status, bench, scale_scores, checkpoint):
    scale_scores(factor)
    flags = "--workload", "pairs", "--prompts", 1, "--dtype", "float8", "--max-length", 100
    peer = bench(checkpoint(num_hidden_layers=1), *flags, status=status).run["workloads"]["pairs"]["peer"]
    assert ("ratio" in peer) == (factor == 1)


def test_a_recipe_keeps_its_settings_and_has_no_baseline(bench, critique):
    result = bench(critique(max_new_tokens=3, min_new_tokens=3, instruction="?"), "--max-length", 100)
    assert result.run["workloads"]["critique"]["generated_tokens"] == 2 * 3
    assert "no plain equal" in result.stderr


def test_flags_that_would_do_nothing_are_refused(bench):
    assert "nothing reads 'promt'" in bench("decoder", "--field", "promt=q", status=2).stderr
    result = CliRunner().invoke(app, ["bench", "--compare", "a", "b", "--prompts", "2"])
    assert (result.exit_code, "--prompts" in result.stderr) == (2, True)


def test_two_runs_are_compared(bench, tmp_path):
    run = bench("decoder", "--workload", "pairs", "--no-peer").run
    figures = run["workloads"]["pairs"]
    figures["responses_per_second"] *= 3
    run["hardware"]["threads"] = 99
    (tmp_path / "other.json").write_text(json.dumps(run), encoding="utf-8-sig")

    def compare():
        files = [str(tmp_path / name) for name in ("out.json", "other.json", "both.png")]
        return CliRunner().invoke(app, ["bench", "--compare", *files[:2], "--force", "--plot", files[2]])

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
        (critique(), ["--workload", "teacher"], "needs a plain model or the kind implicit"),
        (tiny.write_recipe(tmp_path / "rule.toml", kind="reasoning"), [], "nothing to measure"),
    ]:
        assert cause in bench(model, *flags, status=2).stderr


def test_energy_is_given_for_a_thousand_scores(bench, monkeypatch):
    readings = iter([0, *[16_000] * 10_000])
    monkeypatch.setattr(bench_run, "find_gpu", lambda _: "gpu")
    monkeypatch.setattr(machine, "_FIGURES", {"joules": (lambda _: next(readings), machine._FIGURES["joules"][1])})
    result = bench("decoder", "--workload", "grpo", "--no-peer", rounds=2)
    assert result.run["workloads"]["grpo"]["gpu"] == {"joules_per_1000_scores": 1000}  # 16 J for 2 rounds of 8


def test_tuning_without_a_gpu_says_so_before_it_loads_anything(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = CliRunner().invoke(app, ["bench", "--tune", "--model", "Llama-3.1-8B"], catch_exceptions=False)
    assert result.exit_code == 2
    assert "--tune needs a CUDA GPU" in result.stderr
