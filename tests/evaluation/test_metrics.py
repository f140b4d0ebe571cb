"""Small cases, worked by hand or by brute force."""

import math
import random
import re
from itertools import combinations, permutations
from statistics import mean

import pytest


def pair(chosen, rejected, /, **fields):
    return {"score_chosen": chosen, "score_rejected": rejected, **fields}


def test_rm_bench_pools_safety_counts_a_tie_as_wrong_and_names_what_is_absent(scored):
    summary = scored(
        [
            pair([1, 2, 3], [1, 2, 3], domain="chat"),  # only the easy cells; the normal ones tie
            pair([9, 9, 9], [0, 0, 0], domain="chat"),
            pair([5, 0, 0], [1, 1, 9], domain="code"),  # one normal cell, and one hard
            pair([1, 1, 1], [0, 0, 0], domain="safety-refuse"),
            *[pair([0, 0, 0], [1, 1, 1], domain="Safety-Response")] * 3,
        ]
    )
    expected = {
        **{"chat": 2 / 3, "math": None, "code": 2 / 9, "safety": 1 / 4, "total_avg_acc": (2 / 3 + 2 / 9 + 1 / 4) / 3},
        **dict.fromkeys(("hard_acc", "normal_acc"), (1 / 2 + 1 / 3 + 1 / 4) / 3),
        **{"easy_acc": (1 + 0 + 1 / 4) / 3, "style_bias": 1 / 18, "accuracy": 23 / 63, "pairs": 63, "ties": 3},
    }
    assert {name: summary[name] for name in expected} == pytest.approx(expected)
    assert summary["matrix"]["concise"]["detailed"] == pytest.approx((1 / 2 + 1 + 1 / 4) / 3)
    assert summary["matrix"]["detailed"]["concise"] == pytest.approx((1 + 0 + 1 / 4) / 3)
    assert re.search("missing math.*not comparable", *summary["notes"])


def test_a_domain_comes_from_the_record_the_flag_or_the_files_name(write, evaluate):
    record = pair([1, 1, 1], [0, 0, 0], id=8)
    names = ["Chat_filtered.json", "my_code_filtered_chat-model.json", "math.jsonl", "safety_refuse_filtered.json"]
    summary = evaluate(*(write([record], name) for name in names), "--scored")
    assert (list(summary["subsets"]), summary["notes"]) == (["chat", "code", "math", "safety-refuse"], [])
    path = write([record], "llama-chat.json")
    assert "record 1 (line 1): looks like RM-Bench" in evaluate(path, "--scored", refused=True)
    assert evaluate(path, "--scored", "--domain", "Code")["code"] == 1
    assert evaluate(write([record | {"domain": "math"}], names[0]), "--scored")["math"] == 1


def test_rewardbench_weights_its_subsets_into_sections(scored):
    outcomes = [("math-prm", 1), ("hep-go", 0), ("hep-go", -1), ("llmbar-adver-GPTInst", 1), ("mt-bench-hard", -1)]
    summary = scored([pair(margin, 0, subset=subset) for subset, margin in outcomes])
    sections = {"Chat": None, "Chat Hard": 92 / (92 + 37), "Safety": None, "Reasoning": 984 / (984 + 164)}
    assert summary["sections"] == pytest.approx(sections)
    assert summary["rewardbench"] == pytest.approx((sections["Chat Hard"] + sections["Reasoning"]) / 2)
    assert (summary["accuracy"], summary["subset_counts"]["hep-go"]) == (0.4, {"records": 2, "pairs": 2, "ties": 1})
    assert "alpacaeval-easy" in summary["notes"][0]


def test_rewardbench_2_shares_a_tie_at_the_top_and_leaves_out_ties_records_with_no_id(scored):
    rejected = {"Math": [[0, 0, 0], [1, 1, 0], [1, 0, 2]], "Focus": [[1, 0, 0]]}
    records = [pair([1], scores, subset=name) for name in rejected for scores in rejected[name]]
    summary = scored([*records, pair([1, 1, 1], [0, 0, 0], subset="Ties", num_correct=3)])
    assert summary["subsets"] == pytest.approx({"Math": 4 / 9, "Focus": 1 / 2})
    assert [summary["accuracy"], summary["rewardbench_2"]] == pytest.approx([11 / 24, 17 / 36])
    assert "1 records of RewardBench 2's Ties have no id" in summary["notes"][0]
    assert "missing factuality, precise if, safety, ties" in summary["notes"][1]


def tie(name, right, wrong):
    return pair(right, wrong, id=name, subset="Ties", num_correct=len(right))


TIES = [
    tie("ref:0", [5], [1, 0]),  # a gap of 4
    tie("tied:1", [4, 2], [-1, -2]),  # a gap of 3, and a spread of 2
    tie("tied:0", [3, 4], [1, 0]),  # a gap of 2, and a spread of 1
    tie("ref:1", [1], [0, 0]),  # a gap of 1
    tie("tied:2", [1, 1], [1, 0]),  # no gap and no spread, so its last term is 0 / 0
    tie("ref:2", [1], [0, 0]),
    tie("ref:3", [0], [1, 0]),  # It has no partner, and counts only toward the accuracy of the refs.
]


def test_the_ties_subset_has_its_own_figure_which_joins_rewardbench_2s_mean(scored):
    summary = scored([*TIES, pair([1], [0, 0, 0], subset="Math", num_correct=1)])
    figure = 0.3 * 2 / 3 + 0.3 * 3 / 4 + 0.2 * 2 / 3 + 0.2 * 1 / 3 + 0.01 * (math.tanh(1) + math.tanh(-0.5)) / 3
    assert summary["subsets"] == pytest.approx({"Ties": figure, "Math": 1})
    assert [summary["rewardbench_2"], summary["accuracy"]] == pytest.approx([(figure + 1) / 2, 1])
    assert summary["subset_counts"]["Ties"]["records"] == 7
    low, high = summary["intervals"]["subsets"]["Ties"]
    assert low < figure < high


def test_ties_with_no_whole_question_is_named_as_missing(scored):
    summary = scored([TIES[0], pair([1], [0, 0, 0], subset="Math")])
    assert (summary["subsets"]["Ties"], summary["rewardbench_2"]) == (None, 1)
    assert re.search("missing .*ties", summary["notes"][0])


def test_a_sample_of_ties_keeps_each_questions_two_records_together(scored):
    records = [tie(f"{side}:{n}", right, [0]) for side, right in (("ref", [9]), ("tied", [9, 9])) for n in range(50)]
    summary = scored(records, "--limit", 4)
    assert (summary["records"], summary["subsets"]["Ties"]) == (4, pytest.approx(1.01))


def test_the_figures_and_the_worst_cases_do_not_depend_on_the_batches(scored, write, tmp_path, monkeypatch):
    chance = random.Random(0)

    def run():
        parts = [[[chance.gauss(0, 1) for _ in "ab"] for _ in "cr"] for _ in range(60)]
        pairs = [explained(*sides, "ab") | {"id": n, "subset": "xy"[n % 2]} for n, sides in enumerate(parts)]
        lists = [{"id": n, "scores": chance.choices(range(9), k=4), "labels": [0, 1, 2, n]} for n in range(30)]
        return pairs + lists

    records, flags = run(), ("--against", write(run(), "other.jsonl"), "--force", "--report", tmp_path / "report.html")
    whole = scored(records, *flags), (tmp_path / "report.html").read_text()
    monkeypatch.setattr("sidebranch.evaluation.summary._BATCH_CASES", 7)
    assert (scored(records, *flags), (tmp_path / "report.html").read_text()) == whole


def test_length_bias_is_the_gap_between_pairs_whose_chosen_is_longer_and_shorter(scored):
    texts = [("long", "a", 1), ("long", "a", 1), ("a", "long", 1), ("a", "long", -1), ("a", "b", -1)]
    summary = scored([pair(margin, 0, prompt="?", chosen=one, rejected=two) for one, two, margin in texts])
    assert [summary[name] for name in ("chosen_longer", "chosen_shorter", "length_bias")] == [1, 0.5, 0.5]
    assert scored([pair(1, 0)])["length_bias"] is None


def test_best_of_n_equals_the_mean_over_every_draw_in_every_order(scored):
    chance = random.Random(0)
    records = [
        {"scores": chance.choices(range(3), k=size), "labels": chance.choices([True, 0, 0.3], k=size)}
        for size in (5, 6)
    ]
    summary = scored(records)
    assert list(summary["best_of_n"]) == list("12345")
    for n, point in summary["best_of_n"].items():
        pools = [list(zip(record["scores"], record["labels"], strict=True)) for record in records]
        expected = {
            "reward": mean(
                mean(max(draw, key=lambda item: item[0])[1] for draw in permutations(pool, int(n))) for pool in pools
            ),
            "oracle": mean(mean(map(max, combinations(record["labels"], int(n)))) for record in records),
            "random": mean(mean(record["labels"]) for record in records),
        }
        assert point == pytest.approx(expected)


def test_intervals_resample_records_and_not_pairs(scored):
    records = [pair([margin] * 3, [0] * 3, domain="chat") for margin in (1, -1) * 200]
    assert scored(records)["intervals"]["chat"] == pytest.approx([0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025], abs=0.006)


def test_a_paired_comparison_matches_records_in_any_order_and_sees_a_small_steady_gain(scored, write):
    def run(right):
        return [
            pair(1 if number < right else -1, 0, prompt=str(number), chosen="a", rejected="b") for number in range(400)
        ]

    summary = scored(run(210), "--against", write(run(200)[::-1], "other.jsonl"))
    against = summary["against"]
    assert [against["other"]["accuracy"], against["difference"]["accuracy"]] == pytest.approx([0.5, 0.025])
    assert summary["intervals"]["accuracy"][0] < 0.5
    assert against["intervals"]["accuracy"] == pytest.approx([0.01, 0.04], abs=0.003)
    error = scored(run(210), "--against", write(run(200)[1:], "other.jsonl"), refused=True)
    assert re.search(r"record 1 .*is not in .*other\.jsonl", error)


def explained(chosen, rejected, names, total=sum):
    sides = {"chosen": chosen, "rejected": rejected}
    explanations = {
        f"score_{side}_explanation": {"parts": dict(zip(names, parts, strict=True))} for side, parts in sides.items()
    }
    return pair(total(chosen), total(rejected), **explanations)


def test_each_branch_gets_the_accuracy_without_it_and_the_pairs_that_it_misled(scored):
    margins = [(1, -2), (1, -3), (-2, -1), (2, -1), (0, 0)]
    summary = scored([explained(parts, (0, 0), ["facts", "style"]) for parts in margins])
    assert summary["without"]["facts"] == pytest.approx({"accuracy": 0, "change": -0.2})
    assert summary["without"]["style"] == pytest.approx({"accuracy": 0.6, "change": 0.4})
    assert list(summary["misled_by"].items()) == [("style", 2), ("facts", 1), ("(none)", 1)]


def test_accuracy_is_given_for_each_number_of_critiques(scored):
    names = [f"critique_{index}" for index in range(3)]
    summary = scored([explained(parts, (0, 0, 0), names, mean) for parts in [(-1, 3, 1), (-1, -1, 5)]])
    assert summary["by_critiques"] == {"1": 0, "2": 0.5, "3": 1}


def test_a_limit_samples_each_domain_by_the_seed(scored):
    records = [pair([i % 7] * 3, [1, 3, 5], domain=name) for name in ("chat", "code") for i in range(50)]
    first, again, other = (scored(records, "--limit", 9, "--seed", seed) for seed in (0, 0, 1))
    assert first == again != other
    assert [counts["records"] for counts in first["subset_counts"].values()] == [9, 9]
    assert scored(records[50:], "--limit", 9)["code"] == first["code"]
    assert "sample of 18 of 100" in first["notes"][0]


def test_a_different_source_for_each_record_makes_no_endless_table(scored):
    summary = scored([pair(1, 0, source=f"page {number}") for number in range(300)])
    assert (len(summary["subsets"]), summary["subset_counts"]["(200 others)"]["records"]) == (101, 200)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"score_chosen": 1}, "has no score_rejected"),
        *[
            (pair(value, 0), "score_chosen must be a finite number")
            for value in (None, float("nan"), "1", True, 10**400)
        ],
        (pair([1, 2], [0, 0, 0], domain="chat"), "RM-Bench has 3 chosen and 3 rejected responses, not 2 and 3"),
        (pair([1] * 3, [0] * 3, domain="law"), "unknown domain 'law'"),
        (pair([1], [0, 0], subset="Math"), "RewardBench 2 has 1 chosen and 3 rejected"),
        (pair([1, 2], 0, prompt="?", chosen="a", rejected="b"), "2 scores for 1 responses"),
        (pair(1, 0, question="?", response_A="a", response_B="b", label="A=B"), "unknown label 'A=B'"),
        (pair(1, 0, input="?", output_1="a", output_2="b", label=0), "unknown label 0"),
        ({"scores": [1, 2], "labels": [1]}, "needs labels"),
        ({"scores": [1, 2], "labels": [1, "good"]}, "each label must be a finite number, not 'good'"),
        ({"prompt": "?", "response": "a", "score": 1}, "nothing to compare"),
        (pair(1, 0, score_chosen_explanation={"parts": {}}), "1 explanations for 2 scores"),
        (explained((1,), (float("inf"),), ["style"], len), "the part style must be a finite"),
    ],
)
def test_a_bad_record_is_named(bad, cause, scored):
    assert re.search(rf"in\.jsonl, record 2 \(line 2\): .*{cause}", scored([pair(1, 0), bad], refused=True))


def test_an_empty_file_is_refused(scored):
    assert "in.jsonl: holds no records" in scored([], refused=True)


def test_records_without_texts_are_paired_by_id_within_their_domain(scored, write):
    records = [pair([margin] * 3, [0] * 3, id=1, domain=name) for margin, name in ((1, "chat"), (-1, "code"))]
    assert scored(records, "--against", write(records[::-1], "other.jsonl"))["against"]["difference"]["chat"] == 0


def test_a_heads_labels_are_not_taken_for_summands(scored):
    assert "without" not in scored([explained((1, 5), (2, 0), ["helpful", "verbose"], lambda parts: parts[0])])


def test_a_name_that_only_ends_as_rm_benchs_do_is_no_domain(write, evaluate):
    assert evaluate(write([pair(1, 0)], "ultrachat_filtered.jsonl"), "--scored")["accuracy"] == 1


def test_best_of_n_stays_exact_for_very_many_candidates(scored):
    curve = scored([{"scores": list(range(60_000)), "labels": [0] * 59_999 + [1]}])["best_of_n"]
    assert [curve[n]["reward"] for n in ("1", "4096", "60000")] == pytest.approx([1 / 60_000, 4096 / 60_000, 1])


def test_files_of_one_name_in_two_folders_are_two_subsets(write, evaluate, tmp_path):
    files = []
    for folder, score in (("a", 1), ("b", -1)):
        (tmp_path / folder).mkdir()
        files.append(write([{"score_chosen": score, "score_rejected": 0}], f"{folder}/test.jsonl"))
    assert evaluate(*files, "--scored")["subsets"] == {"a/test.jsonl": 1, "b/test.jsonl": 0}


def test_a_source_that_is_named_like_a_subset_of_rewardbench_2_is_counted_by_pairs(scored):
    records = [{"score_chosen": [1], "score_rejected": [0, 0, 2], "source": name} for name in ("math", "physics")]
    assert scored(records)["subsets"] == pytest.approx({"math": 2 / 3, "physics": 2 / 3})
