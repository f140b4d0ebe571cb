import numpy as np
import pytest

import sidebranch
from sidebranch import InputError
from testing import reference, tiny
from tests.rewards.structural.test_reward import chat

CHOICES = {"A": 1, "B": 0}


@pytest.fixture
def model(checkpoint):
    return checkpoint(head=False, **tiny.STOPS)


@pytest.fixture
def load(model):
    keys = {"kind": "structural", "reader": "judge", "model": model, "branches": ["style", "quality"]}
    return lambda **others: sidebranch.load(keys | {"max_new_tokens": 8, "choices": CHOICES} | others)


def test_a_judge_reads_the_texts_and_gives_transformers_verdicts(load, model):
    criteria, tokenizer = {"a": "Good.", "b": {"text": "Long.", "points": -0.5}}, tiny.make_tokenizer()

    def score(texts):
        notes = "".join(f"{name}: {text}\n\n" for name, text in texts.items())
        ending = "Does the response meet the criterion? Answer only A or B."
        ending = ending.replace("Does", "How far does").replace("B.", "B, where A means fully.")
        turns = [f"Notes on the last response:\n\n{notes}Criterion: {text}\n{ending}" for text in ("Good.", "Long.")]
        sequences = [reference.chat_ids(tokenizer, chat("river", "yes", turn)) for turn in turns]
        return reference.verdicts(model, sequences, CHOICES) @ np.array([1, -0.5])

    [found] = load(criteria=criteria).explain("river", ["yes"])
    assert found.score == pytest.approx(score(found.texts), abs=1e-5)
    without_style = score({"quality": found.texts["quality"]})
    assert found.parts["style"] == pytest.approx(found.score - without_style, abs=1e-5)


def test_the_branches_and_the_verdict_share_one_backbone_and_one_tree(load):
    reward, prompt = load(min_new_tokens=8), "the river runs " * 20
    scores = reward.score(prompt, ["yes", "no"])
    computed, explained = reward.stats.computed_tokens, reward.explain(prompt, ["yes", "no"])
    assert [each.score for each in explained] == pytest.approx(scores, abs=1e-5)
    assert len(reward.engine.runners) == 1
    sequences = [ids if name == "reward" else ids[:-1] for each in explained for name, ids in each.token_ids.items()]
    assert computed == reference.distinct_tokens(sequences)


def test_truncation_leaves_the_criterion_whole(load):
    with pytest.warns(UserWarning, match="truncated"):
        [found] = load(overflow="truncate", max_length=400).explain("river " * 500, ["stone " * 500])
    assert "Criterion: The response is correct and helpful." in tiny.make_tokenizer().decode(found.token_ids["reward"])
    assert len(found.token_ids["reward"]) < 400


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"reader": "head"}, 'choices is for a judge; set reader = "judge"'),
        ({"reader": "x"}, "head, judge"),
        ({"label": 0}, "has none"),
    ],
)
def test_a_wrong_recipe_is_refused(keys, cause, load):
    with pytest.raises(InputError, match=cause):
        load(**keys)
