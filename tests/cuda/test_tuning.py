"""`bench --tune` on the simulated card. The interpreter's times mean nothing, so each test says what is fastest."""

from functools import partial
from importlib import import_module
from unittest.mock import Mock

import pytest
import torch
from typer.testing import CliRunner

import sidebranch
from sidebranch.benchmark import tuning
from sidebranch.cli.app import app
from sidebranch.runtime import placement, self_check
from sidebranch_kernels import HeadShape, cases, long_runs, triton_ops
from sidebranch_kernels.triton_ops import attention, log_prob, target
from sidebranch_kernels.tuning import _TRIALS, LONG_RUNS, Key, chosen, keep, read_choices_again
from testing import flash_attention
from tests.cuda.models import JOB, ONE_LAYER, SMALL

# In `triton_ops`, each of these names is a function that hides its module.
decode_attention = import_module(f"{triton_ops.__name__}.decode_attention")
packed_attention = import_module(f"{triton_ops.__name__}.packed_attention")

SHAPE = HeadShape(2, 1, 16)
TREE, LONG = (Key(kernel, SHAPE, torch.bfloat16) for kernel in ("tree_attention", LONG_RUNS))
WIDE, OTHER = (128, 64, 8, 3), (128, 128, 8, 3)


@pytest.fixture(autouse=True)
def small_search(card, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(attention, "_TILINGS", [WIDE, OTHER])
    for module in (decode_attention, log_prob, packed_attention):
        monkeypatch.setattr(module, "_TILINGS", module._TILINGS[:1])
    monkeypatch.setattr(long_runs, "LENGTHS", (8,))
    jobs = {"tree_attention": (20, 3, 5), LONG_RUNS: (4, 2, 8), "decode_attention": (1, 2, 16)}
    for kernel, sizes in (jobs | {"packed_attention": (2, 5), "token_log_prob": (3, 200)}).items():
        monkeypatch.setitem(tuning.JOBS, kernel, [sizes])
    flash_attention.install()
    read_choices_again()
    yield
    read_choices_again()


@pytest.fixture
def model(checkpoint, card):
    with card.outside():
        return checkpoint(**SMALL)


@pytest.fixture
def tune(monkeypatch):
    """Runs the command with a clock that gives each choice in `speeds` that speed, and the others 1."""

    def run(model, speeds, *flags, status=0):
        def seconds(work, device):
            return 1 / torch.tensor([speeds.get(choice, 1.0) for choice in _TRIALS.get().values()]).prod().item()

        monkeypatch.setattr(tuning, "kernel_seconds", seconds)
        result = CliRunner().invoke(app, ["bench", "--tune", "--model", str(model), *flags], catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        read_choices_again()
        return " ".join((result.stdout + result.stderr).split())

    return run


def watch_launches(monkeypatch, fault=lambda tiling, out: None):
    """Returns the list of tilings that tree attention is launched with. `fault` may spoil a launch's output."""
    kernel, launched = attention._tree_attention, []

    def launch(grid, *arguments, **options):
        launched.append(tiling := tuple(options[name] for name in ("QUERIES", "KEYS", "num_warps", "num_stages")))
        kernel[grid](*arguments, **options)
        fault(tiling, arguments[4])

    monkeypatch.setattr(attention, "_tree_attention", Mock(__getitem__=lambda _, grid: partial(launch, grid)))
    return launched


def test_later_runs_use_the_fastest_choices_eagerly_and_in_graphs(model, tune, card, monkeypatch):
    printed = tune(model, {WIDE: 1.5, OTHER: 1.2, (8,): 1.1})
    assert "tree_attention, 2/1 heads of 16, bfloat16" in printed
    assert "128 x 64, 8 warps, 3 stages 1.50x kept" in printed
    assert "torch's attention from 8 tokens 1.10x kept" in printed

    with card.outside():
        exact = sidebranch.load(model, device="cpu").score(*JOB)
    allowed = 2 * float(abs(sidebranch.load(model, backend="torch").score(*JOB) - exact).max())
    reward = sidebranch.load(model)
    launched = watch_launches(monkeypatch)
    monkeypatch.setattr(attention, "attend_to_long_runs", theirs := Mock(wraps=long_runs.attend_to_long_runs))
    assert reward.score(*JOB) == pytest.approx(exact, abs=allowed)
    assert {call.args[3] is None for call in theirs.call_args_list} == {True, False}  # alone, and beside short runs
    assert reward.score(*JOB) == pytest.approx(exact, abs=allowed)  # With the prompts cached, more runs are short.
    assert set(launched) == {WIDE}
    assert card.replays


def test_a_gain_within_the_noise_restores_the_default(model, tune):
    keep(TREE, WIDE)
    keep(LONG, (8,))
    assert "(default) 1.00x kept" in tune(model, {WIDE: 1.02, (8,): 0.9})
    assert (chosen(TREE), chosen(LONG)) == ((), ())


@pytest.mark.parametrize("rows", ["the small case", "the timed job"])
def test_a_candidate_that_is_wrong_or_does_not_compile_is_never_kept(rows, model, tune, monkeypatch):
    def fault(tiling, out):
        if tiling == OTHER:
            raise RuntimeError("out of resource: shared memory")
        if tiling == WIDE and (len(out) == 15) == (rows == "the timed job"):
            out[-1] *= 1.1

    watch_launches(monkeypatch, fault)
    monkeypatch.setattr(long_runs, "_causal_attention", lambda: lambda queries, *_: queries)
    printed = tune(model, {WIDE: 9, OTHER: 9, (8,): 9})
    assert "128 x 64, 8 warps, 3 stages wrong by 1.0e-01" in printed
    assert "does not run: out of resource: shared memory" in printed
    assert "from 8 tokens wrong by" in printed
    assert (chosen(TREE), chosen(LONG)) == ((), ())


def test_with_no_right_candidate_the_command_fails(model, tune, monkeypatch):
    watch_launches(monkeypatch, lambda _, out: out.fill_(torch.nan))
    assert "no candidate is right" in tune(model, {}, "--dtype", "float16", status=1)


@pytest.mark.parametrize("key", [TREE, LONG], ids=lambda key: key.kernel)
def test_the_self_check_runs_again_for_a_new_choice_and_names_its_file(key, model, tmp_path, monkeypatch):
    def only_attention(name, *arguments):
        return cases.error_against_reference(name, *arguments) if name == "tree_attention" else 0.0

    sidebranch.load(model)
    monkeypatch.setattr(self_check, "error_against_reference", only_attention)
    watch_launches(monkeypatch, lambda tiling, out: tiling == WIDE and out.mul_(1.1))
    monkeypatch.setattr(long_runs, "_causal_attention", lambda: lambda queries, *_: queries)
    keep(key, WIDE if key is TREE else (8,))
    read_choices_again()
    [file] = (tmp_path / "sidebranch").iterdir()
    with pytest.raises(sidebranch.ModelError, match=f"{key.kernel} differs .* deleting {file}"):
        sidebranch.load(model)
    file.unlink()
    read_choices_again()
    sidebranch.load(model)


def test_each_kind_of_model_has_the_kernels_that_it_launches_tuned(checkpoint, family, embedder, card, monkeypatch):
    monkeypatch.setattr(tuning, "tune", lambda targets, say: targets)

    def kernels(model, *workloads, **options):
        found = {}
        for each in tuning.tune_model({"model": str(model), **options}, workloads, print):
            found.setdefault(each.key.kernel, set()).update((bool(s.window), bool(s.soft_cap)) for s in each.layers)
        return found

    with card.outside():
        capped, language_model = checkpoint("gemma2", **SMALL), checkpoint(tie_word_embeddings=True, **ONE_LAYER)
        hosted = family("gemma3_text", num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"])
    assert kernels(capped) == {"tree_attention": {(True, True), (False, True)}}
    assert kernels(embedder).keys() == {"packed_attention"}
    assert kernels(language_model, dtype="float32").keys() == {"tree_attention"}
    assert kernels(language_model, "critique").keys() == {"tree_attention", LONG_RUNS, "decode_attention"}
    found = kernels(hosted, "judge")
    assert found.keys() == {"tree_attention", LONG_RUNS, "token_log_prob"}
    assert (len(found["tree_attention"]), len(found[LONG_RUNS])) == (2, 1)


@pytest.mark.parametrize(
    ("kernel", "module"),
    [("decode_attention", decode_attention), ("packed_attention", packed_attention), ("token_log_prob", log_prob)],
)
def test_the_other_kernels_read_their_choices(kernel, module, monkeypatch):
    shape = HeadShape(1, 1, 16)
    key = Key(kernel, 16 if module is log_prob else shape, torch.bfloat16)
    default, other = tuning.TILINGS[kernel](key.shape, key.dtype)
    monkeypatch.setattr(tuning, "kernel_seconds", lambda work, _: 1 + (module._tiling(*key[1:]) == default))
    layers = frozenset([cases.Sizes(shape, 16, 0, 300)])
    [tuned] = tuning.tune([tuning.Target(key, torch.device("cuda", 0), layers, frozenset([shape]))], print)
    read_choices_again()
    assert [trial.fault for trial in tuned.trials] == [None, None]
    assert module._tiling(*key[1:]) == other


def test_what_cannot_be_tuned_is_refused(model, tune, tmp_path):
    assert "needs a cuda device and the triton backend" in tune(model, {}, "--backend", "torch", status=2)
    assert "--prompts has no effect with --tune" in tune(model, {}, "--prompts", "3", status=2)
    tmp_path.chmod(0o777)
    assert "nowhere to keep its choices: another user can write" in tune(model, {}, status=2)


def test_a_missing_compiler_stops_the_load(model, monkeypatch):
    monkeypatch.setattr(target, "missing_build_tool", lambda: "a C compiler")
    placement._check_triton_can_launch.cache_clear()
    with pytest.raises(sidebranch.InputError, match="Triton needs a C compiler, or use --backend torch"):
        sidebranch.load(model)
    assert sidebranch.load(model, backend="torch").engine.runners[0].model.ops is not triton_ops
