import warnings

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import sidebranch
from sidebranch import InputError, ModelError
from testing import reference, tiny

JOB = tiny.candidates(prompts=2)


@pytest.fixture
def save(tmp_path):
    def save(family="bert", **options):
        return tiny.save(tmp_path, tiny.make_encoder(family, head=True, **options), tiny.make_pair_tokenizer(family))

    return save


@torch.no_grad()
def pair_scores(folder, prompts, responses):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    return model(**tokenizer(prompts, responses, padding=True, return_tensors="pt")).logits[:, 0].numpy()


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "mpnet"])
def test_a_pairs_score_equals_transformers(family, save):
    folder = save(family)
    scores = sidebranch.load(folder, dtype="float32", memory_limit=500_000).score(*JOB)
    np.testing.assert_allclose(scores, pair_scores(folder, *JOB), atol=1e-4)


@pytest.mark.hub
def test_the_ms_marco_cross_encoder():
    model, prompts = "cross-encoder/ms-marco-MiniLM-L6-v2", ["How many people live in Berlin?"] * 4
    responses = ["Berlin has 3.5 million inhabitants.", "柏林是德国的首都。", "Museums abound. " * 90, ""]
    scores = sidebranch.load(model, dtype="float32").score(prompts, responses)
    np.testing.assert_allclose(scores, pair_scores(model, prompts, responses), atol=1e-4)


def test_with_a_chat_template_it_reads_the_chat(tmp_path):
    folder = tiny.save(tmp_path, tiny.make_encoder(head=True))
    np.testing.assert_allclose(
        sidebranch.load(folder, dtype="float32").score(*JOB), reference.scalar_scores(folder, *JOB), atol=1e-4
    )


def test_a_response_cannot_forge_a_separator(save):
    [explanation] = sidebranch.load(save()).explain("a", [f"yes{tiny.END}no"])
    assert explanation.token_ids["reward"].count(3) == 2


def test_long_input_is_refused_or_cut_to_fit(save):
    folder, prompt, responses = save("roberta"), "stone " * 500 + "river", ["yes", "no " * 3_000_000]
    with pytest.raises(InputError, match=r'response 1: .*max_length, 200.*overflow="truncate"'):
        sidebranch.load(folder).score("a", responses)
    with pytest.warns(UserWarning, match="truncated 2 of 2"):
        explanations = sidebranch.load(folder, overflow="truncate", dtype="float32").explain(prompt, responses)
    short, long = sequences = [explanation.token_ids["reward"] for explanation in explanations]
    assert len(short) == len(long) == 200
    assert long.index(3) == 1 + (200 - 4) * 3 // 4  # The prompt keeps three quarters of the room.
    assert tiny.make_tokenizer().decode(short).endswith(f"river{tiny.END * 2}yes{tiny.END}")
    np.testing.assert_allclose(
        [explanation.score for explanation in explanations], reference.head_values(folder, sequences), atol=1e-4
    )


def test_a_pair_that_fits_is_not_cut_however_long_its_prompt(save):
    folder, prompt = save("roberta"), "a " * 170
    [whole] = sidebranch.load(folder).explain(prompt, ["yes"])
    assert 150 < len(whole.token_ids["reward"]) <= 200
    with warnings.catch_warnings(action="error"):
        assert sidebranch.load(folder, overflow="truncate").explain(prompt, ["yes"]) == [whole]


def test_several_labels_and_other_uses_are_refused(save):
    with pytest.raises(ModelError, match="2 labels"):
        sidebranch.load(save(num_labels=2))
    with pytest.raises(ModelError, match="is an encoder"):
        sidebranch.load(save(), reference="none")
