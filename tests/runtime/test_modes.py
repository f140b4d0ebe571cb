"""A process that lets float32 matmuls round, as trainers often do, gets exact scores and keeps its setting."""

import pytest
import torch

import sidebranch
from testing import reference, tiny

JOB = tiny.candidates(prompts=1)
BACKENDS = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul


def precisions():
    return [backend.fp32_precision for backend in BACKENDS]


@pytest.fixture(autouse=True)
def default_precision():
    yield
    torch.backends.cuda.matmul.allow_fp16_accumulation = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = True
    torch.set_float32_matmul_precision("highest")
    for backend in (torch.backends, *BACKENDS):
        backend.fp32_precision = "none"


@pytest.mark.filterwarnings("ignore:.*runs on transformers itself")
@pytest.mark.parametrize("backend", ["auto", "transformers"])
@pytest.mark.parametrize("setting", ["medium", "allow_tf32", "all backends"])
def test_scores_are_exact_and_the_setting_returns(setting, backend, family):
    folder, seen = family("gemma3_text", head=True), []
    expected = reference.scalar_scores(folder, *JOB)
    if setting == "medium":  # A processor with bfloat16 instructions then uses those.
        torch.set_float32_matmul_precision("medium")
    elif setting == "allow_tf32":
        torch.backends.cuda.matmul.allow_tf32 = True
    else:
        torch.backends.fp32_precision = "tf32"
    before = precisions()
    [runner] = (reward := sidebranch.load(folder, dtype="float32", backend=backend)).engine.runners
    assert runner.path.startswith("hosted" if backend == "auto" else "unshared")

    def watched(*arguments, forward=runner.forward):
        seen.append((*precisions(), torch.backends.cuda.matmul.allow_tf32))
        return forward(*arguments)

    runner.forward = watched
    assert reward.score(*JOB) == pytest.approx(expected, abs=1e-4)
    assert set(seen) == {("ieee", "ieee", False)}
    assert precisions() == before
    if setting == "all backends":
        torch.backends.fp32_precision = "ieee"
        assert precisions() == ["ieee", "ieee"]
    else:
        assert torch.backends.cuda.matmul.allow_tf32


def narrow_sums():
    names = [f"allow_{kind}_reduced_precision_reduction{end}" for kind in ("bf16", "fp16") for end in ("", "_split_k")]
    return [getattr(torch.backends.cuda.matmul, name) for name in (*names, "allow_fp16_accumulation")]


@pytest.mark.parametrize("allows_split_k", [True, False])
def test_matmuls_sum_in_float32_and_the_settings_return(allows_split_k, checkpoint):
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    if not allows_split_k:
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False, False
    before, seen = narrow_sums(), []
    assert before == [True, True, allows_split_k, allows_split_k, True]
    [runner] = (reward := sidebranch.load(checkpoint(), dtype="bfloat16")).engine.runners

    def watched(*arguments, forward=runner.forward):
        seen.append(narrow_sums())
        return forward(*arguments)

    runner.forward = watched
    reward.score(*JOB)
    assert seen
    assert all(each == [False, True, False, allows_split_k, False] for each in seen)
    assert narrow_sums() == before
