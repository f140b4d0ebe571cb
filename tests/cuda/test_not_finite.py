"""With steps in flight, graphs and the Triton kernels, a request that gives NaN still fails alone."""

import pytest

import sidebranch
from sidebranch.planning.request import Generation
from testing import reference
from tests.cuda.models import SMALL
from tests.planning.strategies import ints
from tests.runtime.test_not_finite import GOOD, assert_only_the_bad_fail, poison


@pytest.mark.filterwarnings("ignore:.*the judge")
@pytest.mark.parametrize("is_hybrid", [False, True])
def test_generating(is_hybrid, checkpoint, family, tmp_path, card):
    layers = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
    with card.outside():
        if is_hybrid:
            folder = family("qwen3_5_text", **SMALL, **layers, linear_num_value_heads=1, tie_word_embeddings=False)
        else:
            folder = checkpoint(head=False, **SMALL)
        model = reference.language_model(folder)
        expected = [reference.greedy(model, ids, max_new_tokens=2, min_new_tokens=2) for ids in GOOD]
        poison(folder, tmp_path)
    keys = {"kind": "judge", "min_mass": 0, "model": tmp_path, "max_new_tokens": 2, "min_new_tokens": 2}

    def check(found):
        assert [result.tokens.tolist() for result in found] == expected

    assert_only_the_bad_fail(sidebranch.load(keys, dtype="float32").engine, lambda ids: Generation(ints(ids)), check)
    assert card.replays
