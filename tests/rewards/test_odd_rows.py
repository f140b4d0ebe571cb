"""A trainer's call never ends for one row, and a policy never gains by being unscorable."""

import math
import random

import pytest

import sidebranch
from sidebranch import verl
from sidebranch.text.tokenizing import PieceTokenizer
from testing import process_models, tiny
from tests.rewards.odd_rows import COLUMNS, GOOD, KINDS, LONG, ODD_DATA, ODD_RESPONSES, recipe_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FLOOR = -1000
NO_TEMPLATED_TEXT = ("structural", "structural judge", "critique", "process")


@pytest.fixture(scope="module")
def process_model(tmp_path_factory):
    return process_models.save_process_model(tmp_path_factory.mktemp("process"), "trl")


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def keys(kind, checkpoint, embedder, process_model):
    return recipe_of(kind, checkpoint, embedder, process_model)


def draw_rows(seed, responses=ODD_RESPONSES, data=ODD_DATA):
    """Returns shuffled rows: groups of good ones with an odd response of each sort, and a group for each odd datum."""
    generator, rows = random.Random(seed), []
    for number, (sort, response) in enumerate(responses.items()):
        row = {"prompt": f"{tiny.text(generator, 4)} {number}", "tools": None, **COLUMNS}
        rows += [row | {"response": text, "sort": None} for text in generator.sample(GOOD, 2)]
        rows.append(row | {"response": response, "sort": sort})
    for number, (sort, changes) in enumerate(data.items()):
        row = {"prompt": f"river {number}", "tools": None, **COLUMNS, **changes, "sort": sort}
        rows += [row | {"response": text} for text in GOOD[:2]]
    generator.shuffle(rows)
    return rows


def as_columns(rows, names=(*COLUMNS, "tools")):
    return {name: [row[name] for row in rows] for name in names}


def as_trl_calls(reward, rows):
    logs, texts = {}, as_columns(rows, ("prompt", "response")).values()
    scores = reward(*texts, log_metric=logs.__setitem__, **as_columns(rows))
    return scores, logs[f"rewards/{reward.__name__}/unscored"]


def is_scorable(reward, row):
    """An independent verdict: `score` raises for just the rows that cannot be scored."""
    try:
        reward.score(row["prompt"], [row["response"], "a"], columns=as_columns([row, row]))
    except ValueError:
        return False
    return True


def assert_safe(kind, reward, rows, scores, takes_none, unsendable=()):
    good = [row for row in rows if row["sort"] is None]
    expected = reward.score(*as_columns(good, ("prompt", "response")).values(), columns=as_columns(good))
    found = {id(row): score for row, score in zip(rows, scores, strict=True)}
    if kind == "compare":  # Each has also beaten the odd response, in one of its two meetings.
        expected = (expected + 1) / 2
    assert [found[id(row)] for row in good] == pytest.approx(expected, abs=1e-4)
    failed = [row for row in rows if row["sort"] and (row["sort"] in unsendable or not is_scorable(reward, row))]
    for row in failed:
        score, rivals = found[id(row)], [found[id(other)] for other in good if other["prompt"] == row["prompt"]]
        if row["sort"] in ODD_DATA and takes_none and kind != "sum":
            assert score is None, row["sort"]
        elif row["sort"] in ODD_RESPONSES:
            is_bounded = math.isfinite(reward.evaluator.limits.low)
            assert score <= min(rivals) if is_bounded else score < min(rivals), row["sort"]
    assert all(math.isfinite(score) for score in scores if score is not None or not takes_none)
    return len(failed) / len(rows)


def test_trls_call(kind, keys):
    reward, rows = sidebranch.load(keys), draw_rows(KINDS.index(kind))
    scores, unscored = as_trl_calls(reward, rows)
    assert unscored == pytest.approx(assert_safe(kind, reward, rows, scores, takes_none=True))
    assert unscored > 0


def test_the_client(kind, keys, serve):
    reward, rows = sidebranch.load(keys), draw_rows(100 + KINDS.index(kind))
    server = serve(sidebranch.load(keys), max_queue=7)
    scores, unscored = as_trl_calls(sidebranch.load(server.url), rows)
    assert unscored == pytest.approx(assert_safe(kind, reward, rows, scores, True, unsendable=["too large to send"]))
    assert server.metric("sidebranch_unscored_responses_total") == pytest.approx(unscored * len(rows))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "compare"])  # One sample has no rival.
def test_verls_function(kind, keys, monkeypatch):
    monkeypatch.setattr(verl, "_REWARDS", {})
    reward, rows = sidebranch.load(keys), draw_rows(200 + KINDS.index(kind))
    floor = {} if math.isfinite(reward.evaluator.limits.low) else {"floor": FLOOR}
    results = [verl.compute_score("", row["response"], row["answer"], row, model=keys, **floor) for row in rows]
    share = assert_safe(kind, reward, rows, [result["score"] for result in results], takes_none=False)
    assert sum(result["unscored"] for result in results) == pytest.approx(share * len(rows))
    assert len({tuple(result) for result in results}) == 1  # verl takes the first sample's keys for all.
    assert all(math.isfinite(value) for result in results for value in result.values())


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in NO_TEMPLATED_TEXT])
def test_openrlhfs_route(kind, keys, serve):
    data = {sort: changes for sort, changes in ODD_DATA.items() if sort != "damaged tools"}
    reward, rows = sidebranch.load(keys), draw_rows(300 + KINDS.index(kind), {"too long": LONG}, data)
    prompts = [f"<s><|im_start|>user\n{row['prompt']}<|im_end|><|im_start|>assistant\n" for row in rows]
    queries = [prompt + row["response"] for prompt, row in zip(prompts, rows, strict=True)]
    labels = [{name: row[name] for name in COLUMNS} for row in rows]
    reply = serve(sidebranch.load(keys)).json("/get_reward", {"query": queries, "prompts": prompts, "labels": labels})
    assert reply["extra_logs"]["unscored"] == pytest.approx(assert_safe(kind, reward, rows, reply["rewards"], False))


@pytest.mark.parametrize("kind", KINDS[: KINDS.index("semantic")])
def test_score_is_refused_before_most_long_responses_are_tokenised(kind, keys, monkeypatch):
    reward, seen, encode = sidebranch.load(keys), [], PieceTokenizer.encode
    monkeypatch.setattr(
        PieceTokenizer, "encode", lambda self, texts, *rest: seen.extend(texts) or encode(self, texts, *rest)
    )
    responses = [f"{index} {LONG * 10}" for index in range(60)]
    with pytest.raises(sidebranch.InputError, match="max_length"):
        reward.score("?", responses, columns={name: [cell] * 60 for name, cell in COLUMNS.items()})
    assert 0 < sum(len(text) > 40_000 for text in seen) <= 15


@pytest.mark.parametrize("kind", ["scalar", "judge", "compare with a column", "process"])
def test_a_row_that_a_gate_spares_stops_no_later_row(kind, keys):
    columns = {name: [cell] * 3 for name, cell in COLUMNS.items()}
    parts = {"gate": {"kind": "function", "function": lambda passes: passes, "weight": 0}}
    gated = sidebranch.load({"kind": "sum", "part": parts | {"a": keys | {"only_if": "gate"}}})
    expected = sidebranch.load(keys).score("?", GOOD[:3], columns=columns) * [0, 1, 1]
    assert gated.score("?", GOOD[:3], columns=columns | {"passes": [0, 1, 1]}) == pytest.approx(expected, abs=1e-4)
