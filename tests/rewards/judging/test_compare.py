import json
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import numpy as np
import pytest
from typer.testing import CliRunner

import sidebranch
from sidebranch import InputError
from sidebranch.cli.app import app
from sidebranch.rewards import splitting
from testing import reference, tiny

TEMPLATE = "{{ prompt }}|{{ response_a }}|{{ response_b }}|{{ criterion }}"
KEYS = {"template": TEMPLATE, "instruction": "Which?"}
WORDS = ["stone", "a light", "seven blue", "42", "no"]


@pytest.fixture(scope="module")
def wins(model):
    """transformers' chance that one word beats another, over both orders."""
    tokenizer, pairs = tiny.make_tokenizer(), list(permutations(WORDS, 2))
    sequences = [reference.chat_ids(tokenizer, f"river|{a}|{b}|Which?") for a, b in pairs]
    first = dict(zip(pairs, reference.verdicts(model, sequences, {"A": 1, "B": 0}), strict=True))
    return {(a, b): (first[a, b] + 1 - first[b, a]) / 2 for a, b in pairs}


@pytest.fixture
def among(wins):
    return lambda words: pytest.approx([np.mean([wins[a, b] for b in words if b != a]) for a in words], abs=1e-5)


@pytest.fixture
def run(recipe, model, tmp_path, monkeypatch):
    monkeypatch.setattr("sidebranch.cli.flags._BATCH_RESPONSES", 1)

    def run(command, records, *flags, source=None):
        (file := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
        source = source or ["--model", recipe(kind="compare", model=model, min_mass=0, **KEYS)]
        result = CliRunner().invoke(app, list(map(str, [command, file, *source, *flags])), catch_exceptions=False)
        return list(map(json.loads, result.stdout.splitlines())) if result.exit_code == 0 else result.stderr

    return run


def test_all_pairs_are_judged_in_both_orders_whatever_the_calls_order(load, among):
    reward = load("compare", **KEYS)
    explained = reward.explain("river", WORDS)
    assert [each.score for each in explained] == among(WORDS)
    assert [sum(each.parts.values()) for each in explained] == among(WORDS)
    assert list(explained[1].parts) == ["rival_0", "rival_2", "rival_3", "rival_4"]
    sequences = [ids for each in explained for ids in each.token_ids.values()]
    assert reward.stats.computed_tokens == reference.distinct_tokens(sequences)
    assert reward.score("river", WORDS[::-1]) == among(WORDS[::-1])
    assert reward.score("river", ["a", "a"]).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("size", [2, 3, 5])
def test_in_a_ring_a_response_meets_its_neighbours(size, load, wins):
    words = WORDS[:size]
    expected = [(wins[word, words[at - 1]] + wins[word, words[(at + 1) % size]]) / 2 for at, word in enumerate(words)]
    assert load("compare", pairs="ring", **KEYS).score("river", words) == pytest.approx(expected, abs=1e-5)


def test_with_a_column_a_response_meets_its_reference_alone(load, wins):
    references = [[{"role": "assistant", "content": "no"}], None, 42]
    scores = load("compare", column="reference", **KEYS)(["river"] * 3, WORDS[:3], reference=references)
    assert scores == [pytest.approx(wins["stone", "no"], abs=1e-5), None, pytest.approx(wins[WORDS[2], "42"], abs=1e-5)]


def test_rivals_have_an_equal_prompt_wherever_they_lie(load, among, monkeypatch):
    monkeypatch.setattr(splitting, "_CHUNK_RESPONSES", 1)
    prompts = ["river", "other", [{"role": "user", "content": "river"}], "other", "river"]
    assert load("compare", **KEYS).score(prompts, WORDS)[::2] == among(WORDS[::2])
    with pytest.raises(InputError, match=r"^response 1: has no rival.*set column"):
        load("compare").score(prompts[:3], WORDS[:3])


def test_a_group_too_large_for_all_pairs_is_refused(load):
    with pytest.raises(InputError, match=r'65 responses.*pairs = "ring"'):
        load("compare").score("river", ["a"] * 65)


def test_both_responses_are_cut_alike_in_every_meeting(load, decode):
    with pytest.warns(UserWarning, match="truncated 2 of 3"):
        first, second, _ = load("compare", max_length=120, overflow="truncate", **KEYS).explain(
            "river", ["stone " * 300, "light " * 300, "a"]
        )
    assert first.token_ids["rival_1"] == second.token_ids["rival_0.swapped"]
    texts = [decode(ids).split("user\n")[1].split("|")[1:4] for ids in first.token_ids.values()]
    assert texts[0][0] == texts[1][1] == texts[2][0]
    assert all(text[2].startswith("Which?") for text in texts)


def test_it_may_reason_before_each_verdict(load, model):
    first, _ = load("compare", max_new_tokens=5).explain("river", WORDS[:2])
    ahead, behind = reference.verdicts(model, list(first.token_ids.values()), {"A": 1, "B": 0})
    assert first.score == pytest.approx((ahead + 1 - behind) / 2, abs=1e-5)
    assert list(first.texts) == ["rival_1", "rival_1.swapped"]


def test_the_server_and_its_client_neither_mix_nor_split_groups(load, serve, among, run):
    reward, groups = load("compare", **KEYS), [WORDS[:2], WORDS[2:], WORDS[1:4]] * 2
    remote = sidebranch.load(serve(reward).url)
    with ThreadPoolExecutor(len(groups)) as threads:
        for words, scores in zip(groups, threads.map(remote.score, ["river"] * 6, groups), strict=True):
            assert scores == among(words)
    url = serve(load("compare", **KEYS), max_queue=4).url
    prompts = ["river", "other"] * 3
    assert sidebranch.load(url).score(prompts, [*WORDS, "a"])[::2] == among(WORDS[::2])
    with pytest.raises(InputError, match=r"its group must go to the server whole.*max-queue"):
        sidebranch.load(url).score("river", WORDS)
    ranked = run("rerank", [{"prompt": "river", "responses": words} for words in groups], source=["--model", url])
    assert [record["scores"] for record in ranked] == list(map(among, groups))


def test_a_server_does_not_cut_a_large_group_into_pieces(load, serve, among, monkeypatch):
    monkeypatch.setattr("sidebranch.serving.engines._MOST_CANDIDATES", 2)
    assert sidebranch.load(serve(load("compare", **KEYS)).url).score("river", WORDS) == among(WORDS)


def test_a_record_is_a_group_and_so_are_rows_with_group_by(run, among):
    groups = [WORDS[:2], WORDS[2:]]
    ranked = run("rerank", [{"prompt": "river", "responses": words} for words in groups])
    assert [record["scores"] for record in ranked] == list(map(among, groups))
    rows = [
        {"id": id, "prompt": "river", "response": word} for word in WORDS for id in (1, 2) if word != "no" or id == 1
    ]
    ranked = run("rerank", rows, "--group-by", "id")
    assert [[row["score"] for row in ranked if row["id"] == id] for id in (1, 2)] == [among(WORDS), among(WORDS[:4])]
    assert "record 1 (line 1), response: has no rival" in run("score", rows)


def test_rows_of_a_file_are_a_group_by_the_recipes_column(run, among, recipe, model):
    source = ["--model", recipe(kind="compare", model=model, min_mass=0, group_column="id", **KEYS)]
    rows = [{"id": at // 3, "prompt": "river", "response": word} for at, word in enumerate(WORDS)]
    scores = [row["score"] for row in run("score", rows, source=source)]
    assert [scores[:3], scores[3:]] == [among(WORDS[:3]), among(WORDS[3:])]


@pytest.mark.parametrize("place", [1, 2])
def test_a_response_that_is_too_long_is_blamed_and_its_rivals_are_not(place, run, among):
    rows = [{"id": 1, "prompt": "river", "response": word} for word in WORDS[:3]]
    rows.insert(place, rows[0] | {"response": "stone " * 2000})
    assert f"(line {place + 1}), response: with all that the judge reads" in run("rerank", rows, "--group-by", "id")
    ranked = run("rerank", rows, "--group-by", "id", "--skip-bad")
    assert [row["score"] for row in ranked if "score" in row] == among(WORDS[:3])


def test_eval_judges_each_chosen_response_against_each_rejected_one(run, wins, tmp_path):
    sides = [(list(words[:2]), list(words[2:])) for words in list(permutations(WORDS))[::17]]
    records = [{"prompt": "river", "chosen": chosen, "rejected": rejected} for chosen, rejected in sides]
    [summary] = run("eval", records, "--output", output := tmp_path / "out.jsonl")
    expected = np.array([[[wins[a, b] for b in rejected] for a in chosen] for chosen, rejected in sides])
    written = list(map(json.loads, output.read_text().splitlines()))
    assert np.array([record["meetings"] for record in written]) == pytest.approx(expected, abs=1e-5)
    assert np.array([record["score_chosen"] for record in written]) == pytest.approx(expected.mean(2), abs=1e-5)
    assert summary["accuracy"] == pytest.approx((expected > 0.5).mean())

    flat = [record | {"score_chosen": [0, 0], "score_rejected": [0, 0, 0]} for record in written]
    [again] = run("eval", flat, "--against", output, source=["--scored"])
    assert again["accuracy"] == again["against"]["other"]["accuracy"] == summary["accuracy"]
    assert "meetings must have" in run("eval", [written[0] | {"meetings": [[0.5]]}], source=["--scored"])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pairs": "some"}, "pairs must be one of all, ring"),
        ({"pairs": "ring", "column": "reference"}, "pairs has no effect"),
        ({"template": "{{ response_a }}"}, "never writes {{ response_b }}"),
        ({"template": "{{ response_a }}{{ response_b }}", "instruction": "a"}, "where the instruction goes"),
    ],
)
def test_a_wrong_recipe_is_refused_at_load(keys, cause, load):
    with pytest.raises(InputError, match=cause):
        load("compare", **keys)
