import gzip
import json
import os
import pty
import subprocess
import sys
from html.parser import HTMLParser

import huggingface_hub
import numpy as np
import pytest

from sidebranch.evaluation.tables import make_tables
from testing import reference, tiny

WORDS = tiny.WORDS
STYLED = [
    {"id": i, "prompt": WORDS[i], "chosen": WORDS[i + 1 : i + 4], "rejected": WORDS[i + 4 : i + 7]} for i in range(4)
]


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


@pytest.fixture
def model(checkpoint):
    return "--model", checkpoint(), "--dtype", "float32"


def test_rm_bench_files_give_the_benchmarks_result_file_which_evaluates_alike(
    write, evaluate, model, checkpoint, tmp_path
):
    files, output = [write(STYLED, f"{name}_filtered.json") for name in ("chat", "code")], tmp_path / "out.json"
    summary = evaluate(*files, *model, "--output", output, "--json", tmp_path / "summary.json")
    assert json.loads((tmp_path / "summary.json").read_text()) == summary
    results = json.loads(output.read_text())
    prompts = [record["prompt"] for record in STYLED for _ in range(6)]
    responses = [response for record in STYLED for response in record["chosen"] + record["rejected"]]
    expected = reference.scalar_scores(checkpoint(), prompts, responses).reshape(4, 2, 3)
    scored = [
        record | {"score_chosen": pytest.approx(chosen, abs=1e-4), "score_rejected": pytest.approx(rejected, abs=1e-4)}
        for record, (chosen, rejected) in zip(STYLED, expected, strict=True)
    ]
    assert results == [record | {"domain": domain} for domain in ("chat", "code") for record in scored]
    assert summary.pop("cost")["computed_tokens"] > 0
    assert evaluate(output, "--scored") == summary
    assert "already has score_chosen" in evaluate(output, *model, "--output", tmp_path / "2.json", refused=True)


def test_each_published_format_is_scored_as_the_chat_that_it_stands_for(write, evaluate, model, checkpoint, tmp_path):
    short, long = chat("river?"), chat("river?", "stone", "light?")
    transcript = "\n\nHuman: river?\n\nAssistant: stone\n\nHuman: light?\n\nAssistant: "
    system = [{"role": "system", "content": "blue"}, *short]
    yes, no = ([{"role": "assistant", "content": text}] for text in ("yes", "no"))
    cases = [
        (
            short,
            {"question": "river?", "response_A": "no", "response_B": "yes", "label": "B>A", "source": "mmlu-pro-law"},
        ),
        (short, {"input": "river?", "output_1": "yes", "output_2": "no", "label": 1}),
        (short, {"Input": "river?", "Output_1": "no", "Output_2": "yes", "Label": "2"}),
        (long, {"chosen": transcript + "yes", "rejected": transcript + "no"}),
        (long, {"chosen": long + yes, "rejected": long + no}),
        (long, {"prompt": long, "chosen": yes, "rejected": no}),
        (system, {"prompt": "river?", "chosen": system + yes, "rejected": system + no}),
    ]
    path = tmp_path / "in.jsonl.gz"
    path.write_bytes(gzip.compress(write([record for _, record in cases]).read_bytes()))
    summary = evaluate(path, *model, "--output", tmp_path / "out")
    results = list(map(json.loads, (tmp_path / "out").read_text().splitlines()))
    prompts = [prompt for prompt, _ in cases for _ in range(2)]
    expected = reference.scalar_scores(checkpoint(), prompts, [yes, no] * len(cases)).reshape(-1, 2)
    scores = [[result["score_chosen"], result["score_rejected"]] for result in results]
    np.testing.assert_allclose(scores, expected, atol=1e-4)
    assert summary["accuracy"] == pytest.approx(np.mean([one > two for one, two in expected]))
    assert summary["mmlu_pro"] == (expected[0][0] > expected[0][1])
    assert evaluate(tmp_path / "out", "--scored")["accuracy"] == summary["accuracy"]


def test_a_structural_reward_without_a_branch_matches_a_run_without_it(structural, write, evaluate, tmp_path):
    path, tables = write(STYLED, "chat.json"), {name: {"instruction": f"{name} ?"} for name in ("blue", "stone")}
    recipe = structural(branches=list(tables), branch=tables)
    summary = evaluate(path, "--model", recipe, "--output", tmp_path / "out", "--report", tmp_path / "out.html")
    assert sum(summary["misled_by"].values()) == round(36 * (1 - summary["accuracy"]))
    assert evaluate(tmp_path / "out", "--scored")["without"] == summary["without"]
    assert "blue wrote" in (tmp_path / "out.html").read_text()
    alone = evaluate(path, "--model", structural(branches=["blue"], branch={"blue": tables["blue"]}))
    assert summary["without"]["stone"]["accuracy"] == pytest.approx(alone["total_avg_acc"])


def test_a_critique_rewards_curve_matches_a_run_with_fewer_samples(critique, write, evaluate, tmp_path):
    path = write(STYLED, "chat.json")
    many, few = (
        evaluate(path, "--model", critique(samples=count), "--force", "--report", tmp_path / "out.html")
        for count in (4, 2)
    )
    assert many["by_critiques"]["2"] == pytest.approx(few["total_avg_acc"])
    assert "<polyline" in (tmp_path / "out.html").read_text()


def test_the_name_rm_bench_fetches_the_combined_file(write, evaluate, model, monkeypatch):
    path, calls = write([record | {"domain": "math"} for record in STYLED]), []
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *args, **kwargs: calls.append((args, kwargs)) or str(path)
    )
    assert evaluate("rm-bench", *model, "--limit", 2)["subset_counts"]["math"]["records"] == 2
    assert calls == [(("THU-KEG/RM-Bench", "total_dataset.json"), {"repo_type": "dataset"})]
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: 1 / 0)
    assert "download its total_dataset.json" in evaluate("rm-bench", *model, refused=True)


def test_wrong_usage_is_refused_before_a_model_loads(write, evaluate, tmp_path):
    path, absent = write(STYLED, "chat.json"), ("--model", tmp_path / "absent")
    for flags, cause in (
        ((), "either --model"),
        ((*absent, "--scored"), "either --model"),
        (("--scored", "--max-length", 9), "--max-length has no effect"),
        ((*absent, "--report", path), "overwrite the input"),
        ((*absent, "--report", tmp_path / "a", "--json", tmp_path / "a"), "two outputs"),
        ((*absent, "--json", tmp_path / "a" / "b"), "cannot write there"),
        ((*absent, "--against", path), "has no score_chosen"),
        ((*absent, "--domain", "law"), "--domain must be one of"),
    ):
        assert cause in evaluate(path, *flags, refused=True)


HOSTILE = '</pre><script>alert(1)</script><img src=x onerror="1">{{ 7 * 7 }}[red]\x1b[2J'


@pytest.fixture
def hostile(write):
    explanation = {"parts": {HOSTILE: 1}, "texts": {HOSTILE: HOSTILE}}
    pair = {"prompt": HOSTILE, "chosen": HOSTILE + "\ud800", "rejected": HOSTILE, "subset": HOSTILE}
    pair |= {"score_chosen": 0, "score_rejected": 1, "score_rejected_explanation": explanation}
    pair["score_chosen_explanation"] = explanation | {"parts": {HOSTILE: 0}}
    return write([pair, {"prompt": "?", "responses": [HOSTILE] * 2, "scores": [0, 1], "labels": [1, 0]}], "<b>.jsonl")


@pytest.mark.parametrize(("margins", "shown"), [((1, 1), "100.0"), ((1, -1), "50.0 [0.0, 100.0]")])
def test_records_that_all_agree_are_shown_with_no_interval(margins, shown, scored):
    summary = scored([{"score_chosen": margin, "score_rejected": 0} for margin in margins])
    assert shown in [cell for table in make_tables(summary) for row in table.rows for cell in row]


def test_the_report_is_self_contained_and_texts_stay_text(hostile, evaluate, tmp_path):
    tags, attributes, texts = set(), set(), []

    class Page(HTMLParser):
        def handle_starttag(self, tag, attrs):
            tags.add(tag)
            attributes.update(dict(attrs))

        def handle_data(self, data):
            texts.append(data)

    evaluate(hostile, "--scored", "--against", hostile, "--report", tmp_path / "out.html")
    Page().feed((tmp_path / "out.html").read_text(encoding="utf-8"))
    assert "svg" in tags
    assert not tags & {"script", "img", "link"}
    assert not attributes & {"src", "href", "onerror"}
    assert texts.count(HOSTILE) >= 7


def test_scored_shows_tables_on_a_terminal_and_never_imports_torch(hostile, tmp_path):
    screen_fd, terminal = pty.openpty()
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "sidebranch",
        "eval",
        hostile,
        "--scored",
        "--report",
        tmp_path / "r",
    ]
    log = subprocess.run(
        command, stdout=terminal, stderr=subprocess.PIPE, env=os.environ | {"COLUMNS": "160"}, check=True
    ).stderr
    os.close(terminal)
    screen = b""
    while b"misled" not in screen or screen.count(rb"[red]\x1b[2J") < 2:
        screen += os.read(screen_fd, 4096)
    os.close(screen_fd)
    assert b"best of N" in screen
    assert b"sidebranch.evaluation" in log
    assert b"torch" not in log
