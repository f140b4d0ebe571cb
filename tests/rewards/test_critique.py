import json

import numpy as np
import pytest
from transformers import AutoTokenizer

import sidebranch
from sidebranch import InputError, ModelError
from testing import reference, tiny

JOB = tiny.candidates(prompts=2, responses=2)
OPENING = "The following is a break down on the correctness and usefulness of the assistant's response to my question: "
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def base(checkpoint):
    return checkpoint(head=False, **tiny.STOPS)


@pytest.fixture
def cloud(base, tmp_path):
    return tiny.save_cloud(tmp_path / "cloud", base)


def opened(tokenizer, prompt, response, opening=OPENING):
    chat = [{"role": role, "content": text} for role, text in (("user", prompt), ("assistant", response))]
    text = tokenizer.apply_chat_template([*chat, {"role": "user", "content": opening}], tokenize=False)
    return tokenizer(text[: text.rindex(tiny.END)], add_special_tokens=False)["input_ids"]


def assert_equals_transformers(explanations, job, base, folder, opening=OPENING, **generating):
    model, tokenizer = reference.language_model(base), AutoTokenizer.from_pretrained(base)
    stops, sequences = np.atleast_1d(model.generation_config.eos_token_id), []
    for prompt, response, explanation in zip(*job, explanations, strict=True):
        given = opened(tokenizer, prompt, response, opening)
        whole = reference.greedy(model, given, **generating)
        text = whole[len(given) : len(whole) - (whole[-1] in stops)]
        sequences.append([*given, *text, tokenizer.convert_tokens_to_ids(tiny.END)])
        assert explanation.token_ids == {"critique_0": sequences[-1]}
        assert explanation.texts == {"critique_0": tokenizer.decode(text, skip_special_tokens=True).strip()}
    expected = reference.last_token_values(base, folder, sequences)
    np.testing.assert_allclose([explanation.score for explanation in explanations], expected, atol=1e-4)


def test_the_published_layout_loads_by_its_folder_alone(base, tmp_path, checkpoint):
    base = checkpoint(head=False, max_position_embeddings=2048, **tiny.STOPS)
    cloud = tiny.save_cloud(tmp_path / "cloud", base)
    explanations = sidebranch.load(cloud, dtype="float32").explain(*JOB)
    assert_equals_transformers(explanations, JOB, base, cloud, max_new_tokens=1024, repetition_penalty=1.01)


def test_a_linear_head_reads_a_critique_that_stops_or_is_closed_at_the_limit(critique, checkpoint):
    model = checkpoint(tie_word_embeddings=True, **tiny.STOPS)
    explanations = sidebranch.load(critique(instruction="because", repetition_penalty=3, max_new_tokens=6)).explain(
        *JOB
    )
    assert_equals_transformers(explanations, JOB, model, model, "because", max_new_tokens=6, repetition_penalty=3.0)
    given = [opened(tiny.make_tokenizer(), *pair, "because") for pair in zip(*JOB, strict=True)]
    lengths = {
        len(explanation.token_ids["critique_0"]) - len(ids)
        for explanation, ids in zip(explanations, given, strict=True)
    }
    assert min(lengths) < max(lengths) == 7


def test_the_triton_kernels_give_the_same_results(critique, base, cloud, triton_device):
    path, job = critique(model=cloud, instruction="because", max_new_tokens=3), (["a"] * 2, ["yes", "no"])
    explanations = sidebranch.load(path, backend="triton", device=triton_device).explain(*job)
    assert_equals_transformers(explanations, job, base, cloud, "because", max_new_tokens=3, repetition_penalty=1.01)


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_generates_what_generate_does(critique, tmp_path):
    cloud, job = tiny.save_cloud(tmp_path / "cloud", SMOL), (["What is 2 + 2?"] * 2, ["4", "It is five."])
    explanations = sidebranch.load(critique(model=cloud, max_new_tokens=16)).explain(*job)
    assert_equals_transformers(explanations, job, SMOL, cloud, max_new_tokens=16, repetition_penalty=1.01)


def test_samples_share_one_prefill_and_the_head_reads_what_decoding_left(critique, base, cloud):
    reward = sidebranch.load(critique(model=cloud, samples=8, min_new_tokens=12))
    [explanation] = reward.explain(JOB[0][0], ["yes"])
    assert (
        list(explanation.parts)
        == list(explanation.texts)
        == list(explanation.token_ids)
        == [f"critique_{sample}" for sample in range(8)]
    )
    values = reference.last_token_values(base, cloud, list(explanation.token_ids.values()))
    np.testing.assert_allclose([explanation.score, *explanation.parts.values()], [values.mean(), *values], atol=1e-4)
    assert len(set(explanation.texts.values())) == 8
    given = len(opened(tiny.make_tokenizer(), JOB[0][0], "yes"))
    assert reward.stats.generated_tokens == 8 * 12
    assert reward.stats.computed_tokens == given - 1 + 8 * (1 + 12 + 1)


def test_more_samples_keep_the_first_ones(critique):
    few, many = (sidebranch.load(critique(samples=count)).explain("a", ["b"])[0].texts for count in (2, 5))
    assert few.items() < many.items()


def test_a_vanilla_checkpoint_is_a_scalar_reward(base, tmp_path, critique):
    folder, tokenizer = tiny.save_cloud(tmp_path / "vanilla", base, "vanilla"), tiny.make_tokenizer()
    sequences = [reference.chat_ids(tokenizer, *pair) for pair in zip(*JOB, strict=True)]
    expected = reference.last_token_values(base, folder, sequences)
    np.testing.assert_allclose(sidebranch.load(folder, dtype="float32").score(*JOB), expected, atol=1e-4)
    with pytest.raises(ModelError, match="trained without critiques"):
        sidebranch.load(critique(model=folder))


def test_a_critique_model_is_not_read_without_its_critique(recipe, cloud):
    with pytest.raises(ModelError, match="trained to read a critique"):
        sidebranch.load(recipe(kind="scalar", model=cloud))


def test_a_base_that_is_missing_or_of_another_size_is_named(cloud, checkpoint):
    for base, cause in ((cloud / "absent", "base_model_name_or_path.*absent"), (checkpoint("qwen3"), "lacks tensors")):
        (cloud / "config.json").write_text(
            json.dumps({"feedback_method": "teacher", "base_model_name_or_path": str(base)})
        )
        with pytest.raises(ModelError, match=cause):
            sidebranch.load(tiny.write_recipe(cloud / "r.toml", kind="critique", model=".", max_new_tokens=4))


def test_a_critique_that_cannot_fit_is_refused_before_any_work(critique):
    with pytest.raises(InputError, match="lower max_new_tokens"):
        sidebranch.load(critique(max_new_tokens=1000))
    reward = sidebranch.load(critique())
    with pytest.raises(InputError, match=r"response 0: .*max_length is 1024"):
        reward.score("a", ["a " * 950])
    assert reward.stats.computed_tokens == 0
    with pytest.warns(UserWarning, match="truncated 1 of 1"):
        [explanation] = sidebranch.load(critique(min_new_tokens=12), overflow="truncate").explain("a", ["a " * 950])
    assert 1020 < len(explanation.token_ids["critique_0"]) <= 1024


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"samples": 0}, "samples must be from 1"), ({"samples": 2, "temperature": 0}, "all samples would be the same")],
)
def test_wrong_sampling_is_refused(settings, cause, critique):
    with pytest.raises(InputError, match=cause):
        sidebranch.load(critique(**settings))
