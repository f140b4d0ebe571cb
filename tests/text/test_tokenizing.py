"""Tokenising in pieces must give the ids of the whole text, for every kind of tokenizer."""

import random
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

from sidebranch.rewards.judging.question import AFTER_TURN
from sidebranch.text.tokenizing import PieceTokenizer, SharedStart
from testing import tiny

SPECIALS = ["<s>", "<|end|>", "<|end|>!"]
OLD_LLAMA = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
# Each kind has a normaliser, a pre-tokeniser, the flags of its special tokens, and other added tokens.
KINDS = {
    "byte level": (normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=False), {}, ["<think>"]),
    "prefix space": (None, pre_tokenizers.ByteLevel(add_prefix_space=True), {}, []),
    "space before the first piece": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False), {}, []),
    "space before every piece": (None, pre_tokenizers.Metaspace(prepend_scheme="always"), {}, []),
    "prepending normaliser": (OLD_LLAMA, None, {}, []),
    "normalised specials": (OLD_LLAMA, None, {"normalized": True}, []),
    "strips left": (None, pre_tokenizers.Metaspace(prepend_scheme="first"), {"lstrip": True}, []),
    "strips right": (None, pre_tokenizers.ByteLevel(add_prefix_space=False), {"rstrip": True}, []),
    "strips both": (None, pre_tokenizers.Metaspace(prepend_scheme="first"), {"lstrip": True, "rstrip": True}, []),
    "single word": (None, pre_tokenizers.ByteLevel(), {"single_word": True}, []),
    "special inside an added token": (None, pre_tokenizers.ByteLevel(), {}, ["a<s>"]),
}
FRAGMENTS = [*SPECIALS, "<think>", "<|", " ", "  ", "\n", "\x1c", "\u2003", "a", "the", " river", "e\u0301", "!", "7"]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join)


@cache
def build(kind, more=()):
    normalizer, pre_tokenizer, flags, added = KINDS[kind]
    backend = Tokenizer(models.BPE())
    if normalizer:
        backend.normalizer = normalizer
    if pre_tokenizer:
        backend.pre_tokenizer = pre_tokenizer
    corpus = [tiny.text(random.Random(seed), 5) for seed in range(50)] + sorted("".join(FRAGMENTS)) + list(more)
    backend.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=120, show_progress=False))
    backend.add_special_tokens(
        [AddedToken(name, **{"normalized": False, "special": True, **flags}) for name in SPECIALS]
    )
    backend.add_tokens([AddedToken(name, normalized=False) for name in added])
    return backend, PieceTokenizer(Tokenizer.from_str(backend.to_str()))


@pytest.mark.parametrize("kind", KINDS)
@given(st.lists(texts, min_size=1, max_size=3))
def test_pieces_give_the_ids_of_the_whole_text(kind, batch):
    backend, pieces = build(kind)
    expected = [backend.encode(text, add_special_tokens=False).ids for text in batch]
    assert [ids.tolist() for ids in pieces.encode(batch)] == expected


@pytest.mark.parametrize("kind", KINDS)
@given(texts)
def test_no_message_can_write_a_special_token(kind, message):
    backend, pieces = build(kind)
    [ids] = pieces.encode([f"<s> {pieces.escape(message)} <|end|>"])
    names = {backend.token_to_id(name): name for name in SPECIALS}
    assert [names[token] for token in ids if token in names] == ["<s>", "<|end|>"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("more", [tuple("/tur>"), ("a\n</turn>\n",) * 50], ids=["apart", "merged"])
@given(st.lists(texts, min_size=2, max_size=3))
def test_a_seam_changes_no_ids(kind, more, turns):
    backend, pieces = build(kind, more)
    cuts = ["".join(AFTER_TURN).join(turns[:count]) + "!" for count in (1, 2, 3, 3, 2)]
    expected = [backend.encode(text, add_special_tokens=False).ids for text in cuts]
    assert [ids.tolist() for ids in pieces.encode(cuts, start=SharedStart(AFTER_TURN))] == expected


def test_a_transcript_that_grows_has_each_turn_tokenised_once():
    known = {}
    build("byte level")[1].encode(["a\n</turn>?", "a\n</turn>b\n</turn>?"], known, SharedStart(AFTER_TURN))
    assert list(known) == ["a\n</turn", ">?", ">b\n</turn"]


def test_a_shared_prompt_is_tokenised_once():
    pieces, seen = PieceTokenizer(tiny.make_tokenizer().backend_tokenizer), []
    literal = pieces._literal

    class Spy:
        def encode_batch_fast(self, batch, **options):
            seen.extend(batch)
            return literal.encode_batch_fast(batch, **options)

    pieces._literal = Spy()
    pieces.encode([f"<s>the river<|im_end|>{response}" for response in ("yes", "no", "maybe")])
    assert sum("the river" in piece for piece in seen) == 1


@pytest.mark.hub
def test_a_real_tokenizer_gives_the_ids_of_the_whole_text():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    generator, fragments = random.Random(0), [*FRAGMENTS, *tiny.WORDS, "<|im_start|>", "<|im_end|>", "<|endoftext|>"]
    batch = ["".join(generator.choices(fragments, k=20)) for _ in range(300)]
    expected = tokenizer(batch, add_special_tokens=False)["input_ids"]
    assert [ids.tolist() for ids in PieceTokenizer(tokenizer.backend_tokenizer).encode(batch)] == expected
