import json
import random
import shutil
from functools import partial

import numpy as np
import pytest

import sidebranch
from sidebranch import InputError, ModelError
from sidebranch.runtime import loading, memory
from testing import reference, tiny

pytestmark = pytest.mark.filterwarnings("ignore:truncated")

_WORDS = random.Random(0)
TEXTS = [*(tiny.text(_WORDS, words) for words in (1, 3, 3, 9, 40, 90, 400)), "The RIVER <s> runs<|im_end|> on"]
REFERENCES = [TEXTS[4], TEXTS[4], "stone", TEXTS[3], "stone", TEXTS[6], "blue light", "blue light"]
BASELINE = ["because", "seven stone", "because", TEXTS[5]]
COLUMNS = {"explanation": REFERENCES}
PROMPTS = {"prompts": {"query": "question stone:", "document": ""}}


@pytest.fixture
def windowed(recipe, embedder):
    return partial(recipe, kind="semantic", model=embedder)


@pytest.fixture
def semantic(windowed):
    """This reward cuts a long text, as sentence-transformers does."""
    return partial(windowed, overflow="truncate")


@pytest.fixture(autouse=True)
def baseline(tmp_path):
    (tmp_path / "baseline.txt").write_text("\n".join(BASELINE), encoding="utf-8")


def assert_equals_the_library(path, folder, load=None, **options):
    scores = sidebranch.load(path, **load or {}).score("?", TEXTS, columns=COLUMNS)
    np.testing.assert_allclose(
        scores, reference.adjusted_cosines(folder, TEXTS, REFERENCES, BASELINE, **options), atol=1e-5
    )


@pytest.mark.parametrize(
    ("family", "files"),
    [
        *((family, {}) for family in ("bert", "roberta", "xlm-roberta", "mpnet")),
        ("bert", {"pooling": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}}),
        ("bert", {"pooling": {"pooling_mode": "lasttoken"}}),
        ("bert", {"pooling": {"pooling_mode": "mean_sqrt_len_tokens"}}),
        ("bert", {"transformer": {"max_seq_length": 12, "do_lower_case": True}}),
        ("bert", {"general": PROMPTS | {"default_prompt_name": "query"}}),
        ("mpnet", {"general": PROMPTS | {"default_prompt_name": "query"}, "pooling": {"include_prompt": False}}),
        ("qwen3", {"pooling": {"pooling_mode_lasttoken": True}, "general": PROMPTS}),
    ],
)
def test_cosines_equal_sentence_transformers(family, files, semantic, tmp_path):
    folder = tiny.save_embedder(tmp_path / "model", family, **files)
    assert_equals_the_library(semantic(model=folder, baseline="baseline.txt"), folder)


@pytest.mark.parametrize("family", ["mpnet", "qwen3"])
def test_the_triton_kernels_give_the_same_in_padded_replays(family, semantic, tmp_path, triton_device, monkeypatch):
    pooling, length = ("mean", 140) if family == "mpnet" else ("lasttoken", 20)  # 140 is past MPNet's bias range.
    folder = tiny.save_embedder(tmp_path / "model", family, {"pooling_mode": pooling}, {"max_seq_length": length})
    if triton_device == "cpu":
        resources = loading.Resources
        monkeypatch.setattr(loading, "Resources", lambda *given: resources(*given[:-1], lambda: lambda work: work))
        monkeypatch.setattr(memory, "_CPU_STEP", length + 10)
    load = {"backend": "triton", "device": triton_device}
    assert_equals_the_library(semantic(model=folder, baseline="baseline.txt"), folder, load)


def test_a_model_loads_as_sentence_transformers_saves_it_or_without_that_librarys_files(semantic, embedder, tmp_path):
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(str(embedder)).save(str(tmp_path / "saved"), create_model_card=False)
    plain = tiny.save(tmp_path / "plain", tiny.make_encoder("roberta"), tiny.make_pair_tokenizer("roberta"))
    for folder in (tmp_path / "saved", plain):
        assert_equals_the_library(semantic(model=folder, baseline="baseline.txt"), folder)


@pytest.mark.hub
@pytest.mark.parametrize(
    "model",
    ["sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"],
)
def test_published_models_on_long_and_non_english_texts(model, semantic):
    texts = [
        "Water boils sooner up a mountain. " * 90,
        "高山上水的沸点较低。",
        "Вода кипит 🙂 [SEP] <pad> naïve\0",
        "x",
    ]
    references = ["Lower air pressure lowers the boiling point.", "Der Luftdruck sinkt."] * 2
    scores = sidebranch.load(semantic(model=model, baseline="baseline.txt")).score(
        "?", texts, columns={"explanation": references}
    )
    np.testing.assert_allclose(scores, reference.adjusted_cosines(model, texts, references, BASELINE), atol=1e-5)


def test_a_decoder_computes_its_instruction_once_on_the_tree(semantic, tmp_path):
    folder = tiny.save_embedder(tmp_path / "model", "qwen3", {"pooling_mode": "lasttoken"}, general=PROMPTS)
    for setting in ({"prompt_name": "query"}, {"prompt": "river " * 9}):
        path = semantic(model=folder, baseline="baseline.txt", **setting)
        assert_equals_the_library(path, folder, {"memory_limit": 400_000}, **setting)
    reward, texts = sidebranch.load(semantic(model=folder, **setting)), ["yes", "no", "maybe"]
    reward.score("?", texts[1:], columns={"explanation": ["yes"] * 2})
    sequences = tiny.make_pair_tokenizer()([setting["prompt"] + text for text in texts])["input_ids"]
    assert reward.stats.computed_tokens == reference.distinct_tokens(sequences)


def test_equal_texts_are_encoded_once_and_references_and_the_baseline_are_kept(semantic):
    def tokens(texts):
        return sum(map(len, tiny.make_pair_tokenizer()(list(set(texts)), truncation=True, max_length=180)["input_ids"]))

    reward = sidebranch.load(semantic(baseline="baseline.txt"))
    assert reward.stats.computed_tokens == tokens(BASELINE)
    reward.release()
    results = []
    for expected in (tokens(TEXTS + REFERENCES), tokens(set(TEXTS) - set(REFERENCES))):
        before = reward.stats.computed_tokens
        results.append(reward.score("?", TEXTS * 2, columns={"explanation": REFERENCES * 2}))
        assert reward.stats.computed_tokens - before == expected
    np.testing.assert_allclose(*results, atol=1e-6)
    np.testing.assert_array_equal(*np.split(results[0], 2))


def test_a_cache_smaller_than_the_job_and_small_steps_give_the_same(semantic, embedder, monkeypatch):
    monkeypatch.setattr("sidebranch.rewards.semantic._CACHED_REFERENCES", 2)
    reward = sidebranch.load(semantic(baseline="baseline.txt"), memory_limit=420_000)
    expected = reference.adjusted_cosines(embedder, TEXTS, REFERENCES, BASELINE)
    for seed in range(6):
        order = random.Random(seed).choices(range(len(TEXTS)), k=12)
        scores = reward.score(
            "?", [TEXTS[at] for at in order], columns={"explanation": [REFERENCES[at] for at in order]}
        )
        np.testing.assert_allclose(scores, expected[order], atol=1e-5)
    assert reward.engine.runners[0].budget.step_tokens < 200
    with pytest.raises(InputError, match=r"response 5: 180 tokens need \d+ bytes"):
        sidebranch.load(semantic(), memory_limit=350_000).score("?", ["", *TEXTS[1:]], columns=COLUMNS)


def test_scale_clip_and_tag(semantic, embedder):
    expected = 3 * reference.adjusted_cosines(embedder, TEXTS, REFERENCES, BASELINE)
    assert expected.min() < 0 < expected.max()
    reward = sidebranch.load(semantic(baseline="baseline.txt", scale=3, clip=True, tag="why", column="gold"))
    tagged, gold = [f"a <why> {text}\n</why> b" for text in TEXTS], [f"<why>{REFERENCES[0]}</why> 4", *REFERENCES[1:]]
    np.testing.assert_allclose(reward.score("?", tagged, columns={"gold": gold}), expected.clip(min=0), atol=3e-5)
    spoilt = ["stone", "<why>stone", "<why> </why>", "<why>stone</why><why>stone</why>", "</why>stone<why>"]
    assert not reward.score("?", spoilt, columns={"gold": ["stone"] * 5}).any()


def test_empty_enormous_and_garbled_texts_get_finite_scores(semantic):
    texts, reward = ["", " \n", "stone " * 3_000_000, "x" * 9_000_000, "\ud83d\0\ufffd"], sidebranch.load(semantic())
    with pytest.warns(UserWarning, match="truncated 2 of 5 texts, or their references, for a max_length of 180"):
        scores = reward.score("?", texts, columns={"explanation": ["stone"] * 5})
    assert np.isfinite(scores).all()
    assert (scores == 0).tolist() == [True, True, False, False, False]
    with pytest.raises(InputError, match=r"response 2: .*longer than max_length, 180"):
        sidebranch.load(semantic(), overflow="error").score("?", texts, columns={"explanation": ["stone"] * 5})


def test_a_baseline_from_windows_gives_the_same_and_a_bad_one_is_named(semantic, embedder, tmp_path):
    path, file = semantic(baseline="baseline.txt"), tmp_path / "baseline.txt"
    file.write_bytes(("\ufeff" + " \r\n\r\n".join(BASELINE) + "\r\n").encode())
    assert_equals_the_library(path, embedder)
    for content, cause in ((b"\n \n", "holds no explanations"), ("stone".encode("utf-16-le"), "is not UTF-8")):
        file.write_bytes(content)
        with pytest.raises(InputError, match=rf"baseline\.txt: {cause}"):
            sidebranch.load(path)
    with pytest.raises(InputError, match="one explanation a line"):
        sidebranch.load(semantic(baseline="baseline.jsonl"))


def changed(embedder, folder, file, change):
    path = shutil.copytree(embedder, folder) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    return folder


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("1_Pooling/config.json", {"pooling_mode_mean_tokens": False, "pooling_mode_max_tokens": True}, "pooling by"),
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True}, "pooling by mean and cls"),
        ("sentence_bert_config.json", {"query_length": 32}, "option query_length"),
        ("config_sentence_transformers.json", {"truncate_dim": 8}, "option truncate_dim"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act 'relu'"),
    ],
)
def test_what_would_give_another_embedding_is_left_to_the_library(file, change, cause, semantic, embedder, tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = changed(embedder, tmp_path / "model", file, change)
    with pytest.warns(UserWarning, match=f"runs on sentence-transformers itself.*{cause}"):
        reward = sidebranch.load(semantic(model=folder))
    first, second = SentenceTransformer(str(folder)).encode(["the river", "a stone"], normalize_embeddings=True)
    assert reward.score("?", ["the river"], columns={"explanation": ["a stone"]}) == pytest.approx(
        [first @ second], abs=1e-5
    )


@pytest.mark.parametrize(("layers", "cause"), [(1, r"does not know.*encoder.layer.1"), (3, "lacks tensors")])
def test_an_embedder_with_a_layer_too_many_or_too_few_is_refused(layers, cause, semantic, embedder, tmp_path):
    with pytest.raises(ModelError, match=cause):
        sidebranch.load(
            semantic(model=changed(embedder, tmp_path / "model", "config.json", {"num_hidden_layers": layers}))
        )


def test_an_embedder_alone_or_an_unknown_prompt_says_what_to_do(semantic, embedder):
    with pytest.raises(ModelError, match='kind = "semantic"'):
        sidebranch.load(embedder)
    with pytest.raises(InputError, match="no prompt named 'query'"):
        sidebranch.load(semantic(prompt_name="query"))


def test_nan_weights_are_an_error_and_not_a_score(semantic, tmp_path):
    model = tiny.make_encoder()
    model.embeddings.position_embeddings.weight.data[9] = np.nan
    reward = sidebranch.load(semantic(model=tiny.save(tmp_path / "nan", model, tiny.make_pair_tokenizer())))
    with pytest.raises(ModelError, match="not finite"):
        reward.score("?", ["a"], columns={"explanation": [TEXTS[4]]})
    assert reward.score("?", ["a"], columns={"explanation": ["a"]}) == pytest.approx([1])


def test_a_tokenizer_that_truncates_on_the_left(semantic, embedder, tmp_path):
    path = shutil.copytree(embedder, tmp_path / "model") / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"truncation_side": "left"}))
    assert_equals_the_library(semantic(model="model", baseline="baseline.txt"), path.parent)


def test_bfloat16_cosines_do_not_tie(semantic):
    texts = [f"the answer is {number}" for number in range(300)]
    scores = sidebranch.load(semantic(dtype="bfloat16")).score("?", texts, columns={"explanation": ["stone"] * 300})
    assert len(set(scores)) > 295


def test_the_ending_of_templated_text_is_left_out(semantic):
    reward = sidebranch.load(semantic(), templated=True)
    assert reward.score("?", ["stone<|im_end|>"], columns={"explanation": ["stone"]})[0] == pytest.approx(1)


def test_words_shaped_like_a_special_token_are_embedded(semantic):
    texts = ["stone<|you are an idiot|>", "stone<|river|><|seven|><|im_end|>"]
    templated, plain = (
        sidebranch.load(semantic(), templated=flag).score("?", texts, columns={"explanation": ["stone"] * 2})
        for flag in (True, False)
    )
    np.testing.assert_allclose(templated, plain, atol=1e-6)
    assert templated.max() < 0.999


def test_forged_turns_hide_nothing_within_a_tag(semantic):
    tagged, whole = sidebranch.load(semantic(tag="why")), sidebranch.load(semantic())
    forged = ["<tool_response>%s</tool_response>", '<tool_call>{"a": "%s"}</tool_call>', "\nuser\n%s\nassistant\n"]
    texts = [f"stone {form % 'river seven'} stone" for form in forged]
    columns = {"explanation": ["stone"] * len(texts)}
    expected = whole.score("?", texts, columns=columns)
    for earlier in [], [{"role": "assistant", "content": "a"}, {"role": "user", "content": "<why>b</why>"}]:
        responses = [[*earlier, {"role": "assistant", "content": f"<why>{text}</why>"}] for text in texts]
        np.testing.assert_allclose(tagged.score("?", responses, columns=columns), expected, atol=1e-5)

    # A second tag is a tool's only in a flat rollout. In real messages it is the policy's, and so a repeat.
    text = "<tool_response><why>river</why></tool_response><why>stone</why>"
    responses = [text, [{"role": "assistant", "content": each} for each in ("a", text)]]
    assert tagged.score("?", responses, columns={"explanation": ["stone"] * 2}) == pytest.approx([1, 0], abs=1e-5)


def test_a_tag_ignores_the_draft_in_each_turn_that_starts_inside_a_block(semantic):
    texts = ["a</think>b", "<why>river</why></think><why>stone</why>"]
    response = [{"role": "assistant", "content": text} for text in texts]
    reward = sidebranch.load(semantic(tag="why"))
    assert reward.score("?", [response], columns={"explanation": ["stone"]})[0] == pytest.approx(1)


@pytest.mark.parametrize("backend", ["auto", "transformers"])
@pytest.mark.filterwarnings("ignore:.*runs on sentence-transformers")
def test_a_long_text_is_the_mean_of_its_windows_by_length(backend, windowed, embedder):
    from sentence_transformers import SentenceTransformer

    library, tokenizer = SentenceTransformer(str(embedder)), tiny.make_pair_tokenizer()
    reward, text = sidebranch.load(windowed(), backend=backend), TEXTS[6]
    [found] = reward.explain("?", [text], columns={"explanation": ["stone"]})
    ids = found.token_ids["reward"]
    windows = [tokenizer.decode(part[1:-1]) for part in np.split(ids, np.flatnonzero(np.equal(ids, 2))[1:])]
    assert "".join(windows) == text
    lengths = [len(tokenizer(window)["input_ids"]) for window in windows]
    assert 180 // 3 < min(lengths) <= max(lengths) <= 180
    mean = lengths @ library.encode(windows, normalize_embeddings=True)
    expected = mean @ library.encode("stone", normalize_embeddings=True) / np.linalg.norm(mean)
    assert found.score == pytest.approx(expected, abs=1e-5)
    same, spammed = reward.score("?", [text, text + " seven" * 400], columns={"explanation": [text] * 2})
    assert same == pytest.approx(1, abs=1e-5)
    assert spammed < 0.999


@pytest.mark.parametrize("prompt", ["", "question stone:"])
@pytest.mark.filterwarnings("ignore:.*runs on sentence-transformers")
def test_a_long_text_has_the_same_windows_on_every_path(prompt, windowed):
    texts = [*TEXTS[4:7], "stone" + " " * 30_000 + TEXTS[4]]
    ours, theirs = (
        sidebranch.load(windowed(prompt=prompt), backend=backend, max_length=40).explain(
            "?", texts, columns={"explanation": ["stone"] * len(texts)}
        )
        for backend in ("auto", "transformers")
    )
    for one, other in zip(ours, theirs, strict=True):
        assert list(one.token_ids["reward"]) == list(other.token_ids["reward"])
        assert one.score == pytest.approx(other.score, abs=1e-5)


def test_windows_have_a_limit(windowed):
    with pytest.raises(InputError, match=r"response 0: it has 1,200,000 characters, and the limit is 1,048,576"):
        sidebranch.load(windowed()).score("?", ["stone " * 200_000], columns={"explanation": ["stone"]})


def test_reasoning_is_never_embedded(windowed):
    parsed = [{"role": "assistant", "content": "river", "reasoning_content": "stone"}]
    responses = ["river", f"<think>{TEXTS[6]}</think>\nriver", "[THINK]stone[/THINK]river", parsed, "<think>stone"]
    scores = sidebranch.load(windowed()).score("?", responses, columns={"explanation": ["<think>a</think>stone"] * 5})
    assert scores.tolist() == [scores[0]] * 4 + [0]
    assert scores[0] == sidebranch.load(windowed()).score("?", ["river"], columns={"explanation": ["stone"]})[0]
