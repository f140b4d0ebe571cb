"""`dtype="float8"` on the simulated GPU, against the same rounding on the CPU."""

from collections import Counter

import numpy as np
import pytest
import torch

import sidebranch
from sidebranch.runtime import self_check
from sidebranch_kernels.cases import FLOAT8_CASES
from testing import tiny
from testing.float8 import save_quantised
from tests.cuda import float8, strict
from tests.cuda.models import JOB, ONE_LAYER, PLAIN, SMALL


@pytest.fixture
def launches(card, monkeypatch):
    """Gives the card FP8, and counts the launches of each Triton kernel."""
    float8.install(monkeypatch)
    counts, launch = Counter(), strict.launch

    def counted(run, arguments):
        counts[run.args[0].fn.__name__] += 1
        launch(run, arguments)

    monkeypatch.setattr(strict, "launch", counted)
    return counts


@pytest.mark.parametrize("is_stored_in_fp8", [False, True], ids=["16-bit checkpoint", "FP8 checkpoint"])
def test_scores_have_the_cpus_rounding_eagerly_in_graphs_and_after_release(
    is_stored_in_fp8, checkpoint, tmp_path, card, launches
):
    with card.outside():
        source = checkpoint("qwen2", **SMALL)
        folder = save_quantised(tmp_path / "fp8", source, "tensor") if is_stored_in_fp8 else source
        exact = sidebranch.load(source, device="cpu", chat_template=PLAIN).score(*JOB)
        on_cpu = sidebranch.load(folder, device="cpu", dtype="float8", chat_template=PLAIN).score(*JOB)
    reward = sidebranch.load(folder, dtype="float8", chat_template=PLAIN)
    scores = reward.score(*JOB)
    assert np.abs(scores - on_cpu).mean() < np.abs(on_cpu - exact).mean()
    # Only attention's output needs a quantising kernel of its own.
    assert launches["_quantise"] == launches["_tree_attention"] == launches["_gated_activation_float8"] > 0
    assert not launches["_gated_activation"]
    reward.clear_cache()
    assert reward.score(*JOB).tolist() == scores.tolist()
    assert card.replays
    reward.release(weights=True)
    assert reward.score(*JOB).tolist() == scores.tolist()


def test_the_layers_weights_take_half_the_memory(checkpoint, card, launches):
    with card.outside():
        folder = checkpoint(**ONE_LAYER, intermediate_size=8192)
    used = []
    for dtype in ("bfloat16", "float8"):
        before = card.used
        used.append((sidebranch.load(folder, dtype=dtype), card.used - before))
    assert used[1][1] < 0.56 * used[0][1]


def test_a_generator_with_an_adapter_writes_the_cpus_texts(checkpoint, tmp_path, structural, card, launches):
    with card.outside():
        model = checkpoint(tie_word_embeddings=True, **ONE_LAYER)
        adapter = tiny.save_adapter(tmp_path / "adapter", model)
        branch = {"a": {"instruction": "yes", "adapter": adapter}, "b": {"instruction": "no"}}
        recipe = structural(
            branch, branches=list(branch), model=model, generator=model, max_new_tokens=2, chat_template=PLAIN
        )
        [expected] = sidebranch.load(recipe, dtype="float8", device="cpu").explain("seven", ["blue"])
    [found] = sidebranch.load(recipe, dtype="float8").explain("seven", ["blue"])
    assert found.texts == expected.texts
    assert found.score == pytest.approx(expected.score, abs=0.2)
    assert launches["_lora_up"]


def test_the_self_check_covers_the_fp8_kernels_even_after_a_pass_in_bfloat16(checkpoint, card, launches, monkeypatch):
    with card.outside():
        folder = checkpoint(**ONE_LAYER)
    sidebranch.load(folder, dtype="bfloat16")
    for wrong in FLOAT8_CASES:
        monkeypatch.setattr(self_check, "error_against_reference", lambda name, *_, wrong=wrong: float(name == wrong))
        with pytest.raises(sidebranch.ModelError, match=f"{wrong} differs.*use --dtype bfloat16"):
            sidebranch.load(folder, dtype="float8")


@pytest.mark.parametrize("name", FLOAT8_CASES)
def test_the_self_checks_cases_run_on_the_card(name, card, launches):
    from sidebranch_kernels import triton_ops
    from sidebranch_kernels.cases import TOLERANCE, error_against_reference
    from tests.kernels.test_triton_ops import EVEN

    assert (
        error_against_reference(name, triton_ops, EVEN, torch.device("cuda", 0), torch.bfloat16)
        < TOLERANCE[torch.bfloat16]
    )
