"""`best` gives the winners and the scores of `rank`, bit for bit, and computes less."""

import json
import random
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import sidebranch
from sidebranch import InputError
from sidebranch.cli.app import app
from sidebranch.errors import RowError
from sidebranch.planning.budget import Budget
from sidebranch.rewards import best as best_module
from sidebranch.rewards.best import Candidate, search
from sidebranch.rewards.call import OnError, make_call, with_top
from sidebranch.rewards.floor import Interval
from sidebranch.rewards.judging.model import JudgeAnswer, JudgeModel
from sidebranch.rewards.results import TRUNCATED
from sidebranch.runtime import memory
from testing import tiny
from testing.process_models import save_process_model

PROMPT = "the river ?"
LEAST_ROUND_FLOPS = best_module._LEAST_ROUND_FLOPS


def chains(seed, count, steps=6, words=8):
    """Returns solutions of various lengths, of which some are equal and some extend another."""
    generator = random.Random(seed)
    found = []
    for _ in range(count):
        own = [tiny.text(generator, words) for _ in range(generator.randint(1, steps))]
        opening = generator.choice(found) if found else ""
        found.append(generator.choice([opening or "a", *["\n".join(own)] * 4, f"{opening}\n{own[0]}".strip()]))
    return found


def assert_best_is_rank(reward, responses, k, columns=None):
    """Returns the tokens that `best` computes, as a share of `rank`'s."""

    def on_a_cold_cache(method, **options):
        reward.clear_cache()
        before = reward.stats
        found = method(PROMPT, responses, columns=columns, **options)
        return found, reward.stats.computed_tokens - before.computed_tokens

    ranked, all_tokens = on_a_cold_cache(reward.rank)
    best, tokens = on_a_cold_cache(reward.best, k=k)
    assert best == ranked[:k]
    return tokens / max(all_tokens, 1)


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    """Makes a search of these short texts take many rounds."""
    monkeypatch.setattr(memory, "_CPU_STEP", 64)
    monkeypatch.setattr(best_module, "_LEAST_ROUND_FLOPS", 0)


@pytest.fixture
def exact(cpu_ops):
    if not cpu_ops.__name__.endswith("numba_ops"):
        pytest.skip("only the Numba kernels give the same bits in any batch")
    return {"device": "cpu", "dtype": "float32"}


@pytest.fixture(scope="module")
def steps_model(tmp_path_factory):
    return save_process_model(tmp_path_factory.mktemp("steps"), "trl")


@pytest.fixture
def process(steps_model):
    return {"kind": "process", "model": str(steps_model), "layout": "trl"}


@pytest.fixture
def judge(checkpoint):
    return {"kind": "judge", "model": str(checkpoint(head=False)), "min_mass": 0, "choices": {"a": 1, "?": 0}}


_PIECES = st.lists(st.tuples(st.integers(0, 3), st.integers(1, 40)), min_size=1, max_size=6)


@settings(max_examples=400)
@given(
    st.lists(st.tuples(_PIECES, st.integers(0, 2), st.integers(0, 24)), min_size=1, max_size=14),
    st.integers(1, 5),
    st.sampled_from([Budget(8, 30), Budget(64, 400), Budget(4096, 9999)]),
    st.sampled_from([0, 50, 1e6]),
)
def test_a_search_finishes_every_winner_whatever_ties_or_fails(rows, k, budget, least_tokens):
    """A score is the sum of its pieces' values, which run from 0 to 3. Some responses fail at one of their pieces."""
    values = [[value for value, _ in pieces] for pieces, *_ in rows]
    fails_at = [at if at < len(pieces) else None for pieces, _, at in rows]
    contests = [[index for index, row in enumerate(rows) if row[1] == contest] for contest in range(3)]
    done = [0] * len(rows)

    def advance(index, pieces):
        assert pieces.start == done[index] < pieces.stop <= len(values[index])
        done[index] = pieces.stop
        if fails_at[index] in pieces:
            return RowError("fails")
        low = sum(values[index][: pieces.stop])
        return Interval(low, low + 3 * (len(values[index]) - pieces.stop))

    candidates = [Candidate(Interval(0, 3 * len(own)), 5, [tokens for _, tokens in own]) for own, *_ in rows]
    errors = search(
        candidates, contests, k, lambda asked: [advance(*each) for each in asked.items()], lambda: budget, least_tokens
    )
    for contest in contests:
        usable = [index for index in contest if fails_at[index] is None]
        for index in sorted(usable, key=lambda index: -sum(values[index]))[:k]:
            assert done[index] == len(values[index])
    for index, error in enumerate(errors):
        assert (error is not None) == (fails_at[index] is not None and fails_at[index] < done[index])


@pytest.mark.parametrize("aggregate", ["min", "product", "mean", "last"])
def test_a_process_reward(aggregate, process, exact):
    reward = sidebranch.load(process | {"aggregate": aggregate}, **exact)
    shares = [assert_best_is_rank(reward, chains(seed, 4 + 4 * seed), k) for seed, k in enumerate([9, 2, 3, 1, 1])]
    assert max(shares) <= 1
    assert shares[-1] == 1 if aggregate == "last" else shares[-1] < 0.7


def test_best_counts_the_input_that_rank_does(process):
    rewards = [sidebranch.load(process) for _ in range(2)]
    rewards[0].rank(PROMPT, chains(0, 20))
    rewards[1].best(PROMPT, chains(0, 20))
    assert rewards[0].stats.input_tokens == rewards[1].stats.input_tokens


def test_a_search_that_can_drop_nothing_does_not_thrash_a_small_cache(process, exact, monkeypatch):
    monkeypatch.setattr(memory, "_CPU_CACHE_TOKENS", 600)
    generator = random.Random(0)
    responses = ["\n".join(tiny.text(generator, 6) for _ in range(12)) for _ in range(30)]
    assert assert_best_is_rank(sidebranch.load(process, **exact), responses, k=29) < 1.15


@pytest.mark.filterwarnings("ignore:.*runs on transformers itself")
@pytest.mark.parametrize("backend", ["auto", "transformers"])
@pytest.mark.parametrize("kind", ["process", "judge"])
def test_a_job_that_is_not_worth_two_rounds_takes_the_steps_of_rank(kind, backend, process, judge, exact, monkeypatch):
    monkeypatch.setattr(best_module, "_LEAST_ROUND_FLOPS", LEAST_ROUND_FLOPS)
    monkeypatch.setattr(memory, "_CPU_STEP", 256)
    reward = sidebranch.load({"process": process, "judge": judge}[kind], backend=backend, **exact)
    [runner] = reward.engine.runners
    found = []
    for method in (reward.rank, reward.best):
        reward.clear_cache()
        before = runner.counts.steps
        found.append((method(PROMPT, chains(0, 12))[0], runner.counts.steps - before))
    assert found[0] == found[1]


def test_a_chain_that_cannot_be_read_fails_as_in_rank(process):
    with pytest.raises(InputError, match=r"response 9: .*max_length"):
        sidebranch.load(process).best(PROMPT, [*chains(0, 9), "a " * 2000])


@pytest.mark.parametrize("keys", [{}, {"max_new_tokens": 3, "samples": 2}, {"choices": {"a": -1, "?": 0.5, ".": 2}}])
def test_a_judge_with_rubrics_that_have_negative_points(keys, judge, exact, monkeypatch):
    monkeypatch.setattr(memory, "_CPU_DECODE_ROWS", 8)
    reward = sidebranch.load(judge | {"column": "rubric"} | keys, **exact)
    shares = []
    for seed, k in enumerate([1, 1, 2, 9]):
        generator = random.Random(seed)
        points = [1, *generator.choices([-90, -1, 0, 0.1, 1, 200], k=2 * seed + 2)]
        rubric = [{"criterion": tiny.text(generator, 5), "points": each} for each in points]
        responses = chains(seed, 8, steps=2)
        # In the last call, each response has another rubric.
        rubrics = [rubric[: 1 + index] if k == 9 else rubric for index in range(len(responses))]
        shares.append(assert_best_is_rank(reward, responses, k, {"rubric": rubrics}))
    assert min(shares) < 0.8


@pytest.fixture
def comparison(judge, monkeypatch):
    """A comparison whose stand-in judge prefers the response with the higher number, and favours the first a little."""
    reward = sidebranch.load(judge | {"kind": "compare"})
    tokenizer = tiny.make_tokenizer()
    reward.asked = []

    def ask(_, queries, *rest):
        reward.asked += (texts := [tokenizer.decode(query.ids) for query in queries])
        return list(map(answer, texts))

    def answer(text):
        if "poison" in text and "#7#" in text:
            return RowError("no verdict")
        first, second = [*map(int, re.findall(r"#(\d+)#", text)), 0][:2]
        return JudgeAnswer(0.55 + 0.4 * np.tanh((first - second) / 9), [], [])

    monkeypatch.setattr(JudgeModel, "ask", ask)
    return reward


@pytest.mark.parametrize("count", [2, 3, 7, 16, 100])
def test_a_knockout_finds_a_consistent_judges_winner(count, comparison):
    numbers = random.Random(count).choices(range(max(count // 2, 2)), k=count)
    responses = [f"#{number}#" for number in numbers]
    [winner] = comparison.best(PROMPT, responses)
    assert winner.index == numbers.index(max(numbers))
    assert len(comparison.asked) == 2 * (count - 1)
    if count <= 64:
        assert comparison.best(PROMPT, responses, k=2) == comparison.rank(PROMPT, responses)[:2]


def test_a_knockouts_score_is_the_mean_chance_in_its_pairs(comparison):
    [winner] = comparison.best(PROMPT, ["#1#", "#9#", "#3#", "#2#", "#5#"])
    assert winner.score == pytest.approx(np.mean(0.5 + 0.4 * np.tanh((9 - np.array([1, 3, 5])) / 9)))
    with pytest.raises(InputError, match="response 0: has no rival"):
        comparison.best(PROMPT, ["#1#"])


def test_a_response_that_fails_late_in_a_knockout_takes_no_other_with_it(comparison):
    responses = ["#9# poison", "#8#", "#7#", "#1#"]
    call = make_call((), PROMPT, responses, None, traits=comparison.traits, on_error=OnError.REPORT)
    evaluation = comparison.evaluate_and_warn(with_top(call, 1))
    assert 0 in evaluation.failed
    assert np.flatnonzero(~np.isnan(evaluation.scores)).tolist() == [1]


def test_a_knockout_computes_each_response_in_first_place_once(judge):
    reward = sidebranch.load(
        judge | {"kind": "compare", "template": "{{ prompt }} {{ response_a }} | {{ response_b }}"}
    )
    generator = random.Random(0)
    responses = [tiny.text(generator, 100) for _ in range(8)]
    longest = max(len(tiny.make_tokenizer().encode(text)) for text in responses)
    reward.best(PROMPT, responses)
    assert reward.stats.computed_tokens < (8 + 14) * (longest + 10)


@pytest.mark.parametrize("seed", range(8))
def test_a_sum_with_any_weights_bounds_and_gates(seed, process, judge, checkpoint, embedder, exact):
    generator = random.Random(seed)
    parts = {
        "right": {"kind": "answer"},
        "steps": dict(process),
        "judged": judge | {"criteria": {"a": "It is blue."}},
        "head": {"kind": "scalar", "model": str(checkpoint()), **generator.choice([{}, {"bounds": [-0.3, 0.3]}])},
        "meaning": {"kind": "semantic", "model": str(embedder), "column": "answer"},
    }
    names = generator.sample(list(parts), 4)
    for place, name in enumerate(names):
        parts[name]["weight"] = generator.choice([0, -0.2, -2, 0.1, 0.1, 1, 4])
        if place and generator.random() < 0.4:
            parts[name] |= {"only_if": generator.choice(names[:place]), "above": generator.choice([0.1, 0.4])}
    reward = sidebranch.load({"kind": "sum", "part": {name: parts[name] for name in names}}, **exact)
    responses = [text + generator.choice(["", "\n<answer>42</answer>"]) for text in chains(seed, 12)]
    for k in (1, 2, 5):
        assert_best_is_rank(reward, responses * 2, k, {"answer": ["42"] * 24})


def test_a_sums_model_reads_only_what_may_win_and_its_function_sees_every_row(process, exact, tmp_path):
    (tmp_path / "rows.py").write_text(
        "def ends_well(completions, **_):\n    return [len(completions) * ('yes!' in each) for each in completions]\n"
    )
    parts = {"rule": {"kind": "function", "function": f"{tmp_path}/rows.py:ends_well"}, "steps": process}
    reward = sidebranch.load({"kind": "sum", "part": parts}, **exact)
    responses = [text + "\nyes!" * (index % 8 == 3) for index, text in enumerate(chains(0, 16))]
    assert assert_best_is_rank(reward, responses, k=1) < 0.4
    assert reward.best(PROMPT, responses)[0].score > 16


def test_a_kind_that_can_skip_nothing_costs_what_rank_does(scalar):
    assert assert_best_is_rank(scalar, chains(0, 9), k=2) == 1
    assert scalar.best(PROMPT, []) == []


@pytest.mark.parametrize("k", [0, -1, 1.5, True, None])
def test_a_bad_k_is_refused(k, scalar):
    with pytest.raises(InputError, match="k must be a whole number from 1"):
        scalar.best(PROMPT, ["a"], k=k)


def test_a_server_and_its_client(process, serve, exact):
    local = sidebranch.load(process, **exact)
    server = serve(sidebranch.load(process, **exact))
    responses = chains(1, 300, steps=3, words=2)  # The client sends these in two requests.
    assert sidebranch.load(server.url).best(PROMPT, responses, k=3) == local.rank(PROMPT, responses)[:3]

    prompts = ["a", "the"] * 5
    scores = server.json("/v1/score", {"prompts": prompts, "responses": responses[:10], "top": 1})["scores"]
    winners = {2 * local.best(prompts[at], responses[at:10:2])[0].index + at for at in (0, 1)}
    assert {index for index, score in enumerate(scores) if score is not None} == winners
    reranked = server.json("/v1/rerank", {"query": PROMPT, "documents": responses[:20], "top_n": 2})["results"]
    assert [(each["index"], each["relevance_score"]) for each in reranked] == [
        (each.index, each.score) for each in local.rank(PROMPT, responses[:20])[:2]
    ]
    for other in ({"top": 0}, {"top": 1, "turns": True}, {"top": 1, "allow_gaps": True}):
        assert server.ask("/v1/score", {"prompts": "a", "responses": ["b"], **other}).status_code == 400


@pytest.fixture
def rerank(process, tmp_path):
    """Runs `rerank` on some records, and returns its result and its output's records."""
    recipe = tiny.write_recipe(tmp_path / "steps.toml", **process, dtype="float32")

    def run(records, *flags):
        (tmp_path / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        result = CliRunner().invoke(app, ["rerank", str(tmp_path / "in.jsonl"), "--model", str(recipe), *flags])
        return result, [json.loads(line) for line in result.stdout.splitlines()]

    return run


RECORDS = [{"prompt": PROMPT, "responses": chains(seed, 3 * seed + 1)} for seed in range(4)]


def test_rerank_top_keeps_each_records_winners(rerank):
    for whole, top in zip(rerank(RECORDS, "--explain")[1], rerank(RECORDS, "--explain", "--top", "2")[1], strict=True):
        assert top["ranking"] == whole["ranking"][:2]
        assert top["best"] == whole["best"]
        for index, (score, explanation) in enumerate(zip(top["scores"], top["scores_explanation"], strict=True)):
            if index in top["ranking"]:
                assert score == pytest.approx(whole["scores"][index], abs=1e-5)
                assert explanation["parts"] == pytest.approx(whole["scores_explanation"][index]["parts"], abs=1e-5)
            else:
                assert score is explanation is None


def test_rerank_top_by_group_leaves_a_bad_row_out(rerank):
    rows = [{"id": at % 2, "prompt": f"a {at % 3}", "response": text} for at, text in enumerate(chains(0, 14))]
    rows[4]["response"] = "a " * 2000
    flags = "--group-by", "id", "--skip-bad"
    expected = [row.get("rank") if row.get("rank", 9) < 2 else None for row in rerank(rows, *flags)[1]]
    found = rerank(rows, *flags, "--top", "2")[1]
    assert [row.get("rank") for row in found] == expected
    assert [row.get("score") is None for row in found] == [rank is None for rank in expected]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_rerank_top_resumes(name, rerank, tmp_path):
    output = "--output", str(tmp_path / name), "--top", "1"
    records = [*RECORDS, {"prompt": PROMPT, "responses": ["a " * 2000]}, RECORDS[2]]
    assert rerank(records, *output)[0].exit_code
    assert "flags differ" in rerank(records, *output[:3], "2", "--resume")[0].stderr
    result, _ = rerank(records, *output, "--resume", "--skip-bad")
    assert "Resuming after 4 records" in result.stderr
    assert result.exit_code == 0, result.stderr


@pytest.mark.parametrize(
    ("records", "flags", "message"),
    [
        (RECORDS, ["--vote"], "--vote needs every score"),
        (RECORDS, ["--as-pairs"], "--as-pairs needs every score"),
        (
            [{"prompt": "a", "chosen": "b", "rejected": "c"}],
            [],
            "(line 1): has no list of responses, which --top needs",
        ),
    ],
)
def test_rerank_top_is_refused_where_it_has_no_meaning(records, flags, message, rerank):
    assert message in rerank(records, "--top", "1", *flags)[0].stderr


def scores_of(reward, prompts, responses, k=None, columns=None):
    """Scores as a file's rows are scored, where a response that fails does not stop the others."""
    call = make_call(reward.columns, prompts, responses, columns, traits=reward.traits, on_error=OnError.REPORT)
    return reward.evaluate_and_warn(with_top(call, k) if k else call)


@pytest.fixture
def counted_rule(tmp_path):
    """A function that scores a response by the number that it starts with, and logs each of its calls in a file."""
    (tmp_path / "rule.py").write_text(
        "def first(completions, **_):\n"
        "    open(__file__ + '.log', 'a').write('.')\n"
        "    return [None if each.startswith('none') else float(each.split()[0]) for each in completions]\n"
    )
    return {"kind": "function", "function": f"{tmp_path}/rule.py:first"}


def test_a_sum_with_no_responses(process):
    assert sidebranch.load({"kind": "sum", "part": {"steps": process}}).best(PROMPT, []) == []


def test_a_sums_leader_that_fails_brings_back_the_next_and_repeats_no_work(counted_rule, process, exact, tmp_path):
    reward = sidebranch.load({"kind": "sum", "part": {"rule": counted_rule, "steps": process}}, **exact)
    responses = ["0 a", "90 " + "a " * 2000, "5 the", "-9 a", "20 the river"]
    found = scores_of(reward, PROMPT, responses, k=1)
    assert (tmp_path / "rule.py.log").read_text() == "."
    assert list(found.failed) == [1]
    assert np.flatnonzero(~np.isnan(found.scores)).tolist() == [4]
    assert found.scores[4] == scores_of(reward, PROMPT, responses).scores[4]


@pytest.mark.parametrize("gate", [{}, {"only_if": "rule", "above": -7}])
def test_a_sum_whose_function_returns_none(gate, counted_rule, process, exact):
    reward = sidebranch.load({"kind": "sum", "part": {"rule": counted_rule, "steps": process | gate}}, **exact)
    responses = ["-9 a", "none a", "-5 the", "-20 a"]
    whole, top = (scores_of(reward, PROMPT, responses, k) for k in (None, 1))
    assert np.flatnonzero(~np.isnan(top.scores)).tolist() == [np.nanargmax(whole.scores)]
    assert list(top.failed) == list(whole.failed)


@pytest.mark.parametrize(("prompts", "teams"), [("aaabbb", "xxxxxx"), ("aaaaaa", "xxxxyy")])
def test_no_knockout_where_the_rivals_are_not_the_responses_that_compete(prompts, teams, comparison, judge):
    reward = sidebranch.load(judge | {"kind": "compare", "group_column": "team"})
    responses = [f"#{number}#" for number in (1, 9, 0, 8, 4, 7, 3, 5)]
    rows = [*prompts, "c", "c"], responses
    whole, top = (scores_of(reward, *rows, k, {"team": [*teams, "z", "z"]}).scores for k in (None, 1))
    winners = [np.where(np.array(rows[0]) == prompt, whole, -1).argmax() for prompt in sorted(set(rows[0]))]
    assert np.flatnonzero(~np.isnan(top)).tolist() == winners
    assert top[winners].tolist() == whole[winners].tolist()


@pytest.mark.parametrize("kind", ["process", "judge", "sum"])
def test_a_dropped_response_is_still_reported_as_cut(kind, process, judge, counted_rule):
    recipe = {
        "process": process,
        "judge": judge | {"criteria": {"a": {"text": "It is blue.", "points": 900}, "b": "It is red."}},
        "sum": {"kind": "sum", "part": {"first": process | {"weight": 900}, "second": process}},
    }[kind]
    reward = sidebranch.load(recipe, overflow="truncate")
    responses = [f"{text}\n" * 400 for text in chains(0, 6, steps=2)]
    with pytest.warns(UserWarning, match="max_length"):
        whole, top = (scores_of(reward, PROMPT, responses, k).counted(TRUNCATED) for k in (None, 1))
    assert len(top) == len(whole) == 6
