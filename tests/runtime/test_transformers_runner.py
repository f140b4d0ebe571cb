import numpy as np
import pytest
import torch
import transformers
from transformers import dynamic_module_utils

import sidebranch
from sidebranch import InputError, ModelError
from testing import reference, tiny
from tests.checkpoints.test_checkpoint import edit_config, edit_tensors
from tests.rewards.test_classifier import pair_scores

pytestmark = pytest.mark.filterwarnings("ignore:.*slower path")

JOB = tiny.candidates()


def gpt2(folder, kind=transformers.GPT2ForSequenceClassification, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 352, "n_embd": 48, "n_layer": 2, "n_head": 2, "n_positions": 200, "initializer_range": 0.2}
    return tiny.save(folder, kind(transformers.GPT2Config(**sizes, num_labels=1, **options)))


@pytest.mark.parametrize("pad_id", [None, 3])
def test_another_decoder_runs_in_batches_with_one_notice(pad_id, tmp_path):
    folder = gpt2(tmp_path, pad_token_id=pad_id)
    with pytest.warns(UserWarning, match="slower path") as notices:  # noqa: PT031
        reward = sidebranch.load(folder, dtype="float32", backend="transformers")
        scores = [reward.score(*JOB) for _ in range(2)]
    assert sum("slower path" in str(notice.message) for notice in notices) == 1
    np.testing.assert_allclose(scores, [reference.scalar_scores(folder, *JOB)] * 2, atol=1e-4)
    assert 0 < reward.stats.computed_tokens < 1.2 * reward.stats.input_tokens
    with pytest.raises(InputError, match="max_length is 200"):
        reward.score("a", ["a " * 300])


@pytest.mark.parametrize("family", ["deberta-v2", "electra"])
def test_another_encoder_reads_the_text_pair(family, tmp_path):
    model = tiny.make_encoder(family, head=True, pooler_hidden_size=48)
    folder = tiny.save(tmp_path, model, tiny.make_pair_tokenizer("bert"))
    np.testing.assert_allclose(
        sidebranch.load(folder, dtype="float32").score(*JOB), pair_scores(folder, *JOB), atol=1e-4
    )


@pytest.mark.hub
def test_a_published_two_label_classifier():
    model, job = (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        (["The film?"] * 2, ["Awful.", "A real joy."]),
    )
    explanations = sidebranch.load(model, label="positive", dtype="float32").explain(*job)
    np.testing.assert_allclose(
        [explanation.parts["NEGATIVE"] for explanation in explanations], pair_scores(model, *job), atol=1e-4
    )
    assert explanations[0].score < 0 < explanations[1].score


def test_an_unsupported_option_runs_on_request_and_a_soft_cap_is_kept(checkpoint):
    assert "hosted" in sidebranch.load(checkpoint(hidden_act="relu")).paths[0]
    for folder in (checkpoint(hidden_act="relu"), checkpoint("gemma2")):
        scores = sidebranch.load(folder, backend="transformers", dtype="float32").score(*JOB)
        np.testing.assert_allclose(scores, reference.scalar_scores(folder, *JOB), atol=1e-4)


def test_a_dpo_pair_runs_unshared_on_request(checkpoint):
    pair = {"model": checkpoint(head=False), "reference": checkpoint(head=False, seed=1), "dtype": "float32"}
    unshared = sidebranch.load(**pair, backend="transformers")
    assert unshared.paths == ["unshared, on transformers, since the backend is transformers"] * 2
    np.testing.assert_allclose(unshared.score(*JOB), sidebranch.load(**pair).score(*JOB), atol=1e-3)


def test_no_head_is_made_up_and_no_tensor_ignored(tmp_path):
    with pytest.raises(ModelError, match=r"has no reward head"):
        sidebranch.load(gpt2(tmp_path / "plain", transformers.GPT2LMHeadModel))
    edit_tensors(gpt2(tmp_path / "more"), {"gate.weight": torch.ones(1)})
    with pytest.raises(ModelError, match=r"does not use: gate\.weight"):
        sidebranch.load(tmp_path / "more")


CODE = """
import pathlib
from transformers import GPT2Config, GPT2ForSequenceClassification

pathlib.Path({ran!r}).touch()

class Config(GPT2Config):
    model_type = "home-made"

class Doubled(GPT2ForSequenceClassification):
    config_class = Config

    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits = 2 * output.logits
        return output
"""


def test_a_models_custom_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, ran = gpt2(tmp_path / "model"), tmp_path / "ran"
    expected = 2 * reference.scalar_scores(folder, *JOB)
    (folder / "custom.py").write_text(CODE.format(ran=str(ran)))
    classes = {"AutoConfig": "custom.Config", "AutoModelForSequenceClassification": "custom.Doubled"}
    edit_config(folder, {"model_type": "home-made", "auto_map": classes})
    with pytest.raises(ModelError, match="--trust-remote-code"):
        sidebranch.load(folder)
    assert not ran.exists()
    np.testing.assert_allclose(
        sidebranch.load(folder, trust_remote_code=True, dtype="float32").score(*JOB), expected, atol=1e-4
    )


def test_a_family_that_padding_would_change_gets_none(tmp_path):
    folder = tiny.save(tmp_path, tiny.make_encoder("fnet", head=True), tiny.make_pair_tokenizer())
    alone = [pair_scores(folder, [prompt], [response])[0] for prompt, response in zip(*JOB, strict=True)]
    np.testing.assert_allclose(sidebranch.load(folder, dtype="float32").score(*JOB), alone, atol=1e-4)


def test_positions_that_start_after_the_pad_id_lower_the_limit(tmp_path):
    tokenizer = tiny.make_pair_tokenizer("camembert")
    tokenizer.model_max_length = 10**30
    reward = sidebranch.load(
        tiny.save(tmp_path, tiny.make_encoder("camembert", head=True), tokenizer), overflow="truncate"
    )
    with pytest.warns(UserWarning, match="max_length of 200"):
        assert len(reward.explain("a", ["a " * 500])[0].token_ids["reward"]) == 200
