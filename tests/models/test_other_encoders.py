"""ModernBERT on the packed path, and the embedders that only sentence-transformers runs."""

import gc
import json
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import sidebranch
from sidebranch import InputError, ModelError
from testing import tiny

PROMPTS, RESPONSES = tiny.candidates(prompts=2, responses=2, response_words=40)
TEXTS = [text for text in RESPONSES if text]
MODERN = {"num_hidden_layers": 4, "local_attention": 16, **dict.fromkeys(["bos_token_id", "cls_token_id"], 2)}
MODERN |= dict.fromkeys(["eos_token_id", "sep_token_id"], 3)


def assert_cosines(model, texts=TEXTS, tolerance=1e-5, **options):
    from sentence_transformers import SentenceTransformer

    reward = sidebranch.load({"kind": "semantic", "model": model, "dtype": "float32"}, **options)
    units = SentenceTransformer(str(model), model_kwargs={"dtype": torch.float32}).encode(
        texts, normalize_embeddings=True
    )
    found = reward.score("?", texts, columns={"explanation": texts[::-1]})
    np.testing.assert_allclose(found, (units * units[::-1]).sum(1), atol=tolerance, rtol=0)
    return reward


@pytest.mark.parametrize(
    "options",
    [
        {"classifier_pooling": "cls", "hidden_activation": "silu", "classifier_activation": "silu"},
        {"classifier_pooling": "mean", "norm_bias": True, "classifier_bias": True},
    ],
)
def test_a_modernbert_classifier(options, tmp_path):
    model = tiny.make_encoder("modernbert", head=True, **MODERN, **options)
    reward = sidebranch.load(tiny.save(tmp_path, model, tiny.make_pair_tokenizer("modernbert")), dtype="float32")
    assert reward.paths[0].startswith("native")
    for each in reward.explain(PROMPTS, RESPONSES):
        assert each.score == pytest.approx(model(torch.tensor([each.token_ids["reward"]])).logits.item(), abs=1e-4)


def test_a_modernbert_embedder_on_both_kernel_sets(tmp_path, triton_device):
    folder = tiny.save_embedder(tmp_path, "modernbert", **MODERN)
    assert assert_cosines(folder).paths[0].startswith("native")
    assert_cosines(folder, TEXTS[:3], backend="triton", device=triton_device)


@pytest.mark.hub
def test_real_modernbert_weights():
    texts = ["Canberra is the capital.", "I like trains. " * 50, "Paris is in France, and Rome is in Italy."]
    assert (
        assert_cosines("ibm-granite/granite-embedding-small-english-r2", [*texts, "Yes."]).paths[0].startswith("native")
    )


@pytest.fixture
def distilbert(tmp_path):
    return tiny.save_embedder(tmp_path / "distilbert", "distilbert", hidden_dim=80)


def test_any_other_embedder_runs_on_sentence_transformers(distilbert, embedder, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, StaticEmbedding

    dense = SentenceTransformer(str(embedder))
    dense.append(Dense(48, 16))
    dense.save(str(tmp_path / "dense"))
    SentenceTransformer(modules=[StaticEmbedding(tiny.make_tokenizer(), embedding_dim=8)]).save(
        str(tmp_path / "static")
    )
    for folder in (distilbert, tmp_path / "dense", tmp_path / "static"):
        with pytest.warns(UserWarning, match="runs on sentence-transformers itself"):
            assert_cosines(folder)


@pytest.mark.filterwarnings("ignore:.*runs on sentence-transformers")
def test_that_path_is_as_loud_as_ours(distilbert):
    keys = {"kind": "semantic", "model": distilbert, "max_length": 10}
    strict = sidebranch.load(keys, overflow="error")
    assert len(strict.explain("?", ["a" + " a" * 7], columns={"explanation": ["a"]})[0].token_ids["reward"]) == 10
    with pytest.raises(InputError, match="longer than max_length, 10"):
        strict.score("?", ["a" + " a" * 8], columns={"explanation": ["a"]})

    tensors = load_file(file := distilbert / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "lin1.weight" not in name}, file)
    with pytest.raises(ModelError, match="would be random"):
        sidebranch.load(keys)
    (distilbert / "sentence_bert_config.json").write_text(json.dumps({"model_args": {"use_kernels": True}}))
    with pytest.raises(ModelError, match="needs model_args; if you trust it"):
        sidebranch.load(keys)


@pytest.mark.filterwarnings("ignore:.*runs on sentence-transformers")
def test_that_path_runs_on_the_engine_and_keeps_no_text(distilbert):
    reward = sidebranch.load({"kind": "semantic", "model": distilbert})
    tokenizer, tokenised = reward.engine.runners[0].tokenizer, []
    encode = tokenizer.encode

    def watched_encode(text):
        ids = encode(text)
        tokenised.append(weakref.ref(ids))
        return ids

    tokenizer.encode = watched_encode
    reward.score("?", ["a river", "a river", "a"], columns={"explanation": ["stone"] * 3})
    [runner] = reward.engine.runners
    assert reward.paths == [runner.path]
    assert 0 < runner.counts.computed_tokens == reward.stats.computed_tokens < reward.stats.input_tokens
    gc.collect()
    assert [ids() is None for ids in tokenised] == [True] * 3
