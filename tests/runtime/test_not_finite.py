"""A request that gives NaN or infinity fails alone. The others equal transformers on each sequence by itself."""

import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import sidebranch
from sidebranch.api.building import prepare
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.errors import NotFiniteError, RowError
from sidebranch.planning.request import Generation, Readout, Request, next_token_request
from sidebranch.runtime import memory
from sidebranch.runtime.loading import Role
from sidebranch.runtime.paths import Task
from testing import reference, tiny
from tests.planning.strategies import ints
from tests.runtime.test_submit import drain

pytestmark = pytest.mark.filterwarnings("ignore:.*(the judge|runs on .* itself)")
assert_same = partial(np.testing.assert_allclose, atol=1e-4, rtol=0)
BAD, PROMPT = 98, [*range(5, 25)]
# The first is computed with the prompt, whose KV it spoils. One good sequence is a prefix of a bad one.
SEQUENCES = [[*PROMPT, *end] for end in ([30, BAD, 7], [30], [31, 7], [BAD, 8], [32, 9, 9], [30, BAD, 7], [33])]
SEQUENCES += [[40, 41, 42]]
GOOD = [ids for ids in SEQUENCES if BAD not in ids]


def poison(folder, target, token=BAD):
    """Copies a model, and gives one token an embedding of NaN."""
    file = shutil.copytree(folder, target, dirs_exist_ok=True) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    [name] = [name for name in tensors if name.endswith(("embed_tokens.weight", "word_embeddings.weight"))]
    tensors[name][token] = torch.nan
    save_file(tensors, file, {"format": "pt"})
    return target


def run(engine, *jobs):
    futures = [future for requests in jobs for future in engine.submit(requests)]
    drain(engine)
    return [future.result(0) for future in futures]


def assert_only_the_bad_fail(engine, request, check):
    """Runs them as two jobs in the same steps, and then the good ones again on whatever is cached."""
    results = run(engine, list(map(request, SEQUENCES[:3])), list(map(request, SEQUENCES[3:])))
    assert [isinstance(result, NotFiniteError) for result in results] == [BAD in ids for ids in SEQUENCES]
    check([result for result in results if not isinstance(result, NotFiniteError)])
    check(run(engine, list(map(request, GOOD))))


def head(ids, position=None):
    return Request(ints(ids), Readout.HEAD, [len(ids) - 1 if position is None else position], len(PROMPT))


@pytest.mark.parametrize("step", [8, 1024])
@pytest.mark.parametrize("path", ["native", "soft-capped", "transformers", "encoder"])
def test_a_head(path, step, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CPU_STEP", step)
    if path == "encoder":
        folder = tiny.save(tmp_path / "bert", tiny.make_encoder(head=True), tiny.make_pair_tokenizer())
    else:
        folder = checkpoint("gemma2" if path == "soft-capped" else "llama")
    backend = "transformers" if path == "transformers" else "auto"
    engine = sidebranch.load(poison(folder, tmp_path / "bad"), backend=backend, dtype="float32").engine
    expected, request = reference.head_values(folder, GOOD), partial(head, position=0 if path == "encoder" else None)
    assert_only_the_bad_fail(engine, request, lambda found: assert_same(np.ravel(found), expected))
    assert engine.stats.input_tokens == 2 * sum(map(len, GOOD))


@pytest.fixture(params=["native", "hosted", "experts", "hybrid", "convolution", "unshared"])
def language_model(request, checkpoint, family, tmp_path):
    """The options that load a poisoned language model on one of the paths."""
    name = {"hosted": "gemma3_text", "experts": "qwen3_moe", "hybrid": "qwen3_5_text", "convolution": "lfm2"}
    untied = {"tie_word_embeddings": False}
    folder = family(name[request.param], **untied) if request.param in name else checkpoint(head=False)
    backend = "transformers" if request.param == "unshared" else "auto"
    return folder, {"model": poison(folder, tmp_path / "bad"), "backend": backend, "dtype": "float32"}


def test_log_probabilities(language_model):
    folder, options = language_model
    expected = np.concatenate(reference.log_probs(folder, GOOD))
    assert_only_the_bad_fail(
        sidebranch.load(**options, reference="none").engine,
        lambda ids: next_token_request(ints(ids), 1, len(PROMPT)),
        lambda found: assert_same(np.concatenate(found), expected),
    )


def test_generating(language_model):
    folder, options = language_model
    engine = sidebranch.load({"kind": "judge", "min_mass": 0, "max_new_tokens": 4} | options).engine
    model, stops = reference.language_model(folder), sorted(engine.runners[0].stopping.stop_tokens)
    expected = [reference.greedy(model, ids, max_new_tokens=4, eos_token_id=stops) for ids in GOOD]
    assert not any(BAD in ids for ids in expected)

    def check(found):
        assert [result.tokens.tolist() for result in found] == expected

    assert_only_the_bad_fail(engine, lambda ids: Generation(ints(ids)), check)


@pytest.mark.parametrize("written", [1, 4])
def test_a_text_that_turns_bad_as_it_is_written_or_at_its_last_token(written, checkpoint, critique, tmp_path):
    base = checkpoint(head=False)
    folder = tiny.save_cloud(tmp_path / "cloud", base)
    load = partial(critique, max_new_tokens=4, min_new_tokens=4, temperature=0)
    requests = [Generation(ints(ids)) for ids in GOOD]
    clean = run(sidebranch.load(load(model=folder)).engine, requests)
    token = clean[0].text_tokens[written - 1]
    found = run(sidebranch.load(load(model=poison(folder, tmp_path / "bad", token))).engine, requests)
    assert [isinstance(result, NotFiniteError) for result in found] == [token in each.tokens for each in clean]
    good = [result for result in found if not isinstance(result, NotFiniteError)]
    expected = reference.last_token_values(base, folder, [result.tokens.tolist() for result in good])
    assert good
    assert_same([result.head_value for result in good], expected)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_relu_in_the_head_does_not_turn_nan_into_a_score(backend, tmp_path, triton_device):
    model = tiny.make_model("qwen2", num_hidden_layers=1, layer_types=["full_attention"])
    model.score = torch.nn.Sequential(torch.nn.Linear(48, 48), torch.nn.ReLU(), torch.nn.Linear(48, 1))
    folder = tiny.save(tmp_path / "good", tiny.randomised(model, 0))
    (config := folder / "config.json").write_text(config.read_text().replace("SequenceClassification", "RewardModel"))
    with torch.no_grad():
        expected = [model.score(model.model(torch.tensor([ids]))[0][0, -1]).item() for ids in GOOD]
    options = {"backend": backend, "device": triton_device, "dtype": "float32"}
    engine = sidebranch.load(poison(folder, tmp_path / "bad"), **options).engine
    assert_only_the_bad_fail(engine, head, lambda found: assert_same(np.ravel(found), expected))


def test_float16_that_overflows_on_one_token(tmp_path):
    model = tiny.make_model()
    model.model.embed_tokens.weight.data[BAD] *= 1e6
    engine = sidebranch.load(folder := tiny.save(tmp_path, model), dtype="float16").engine
    expected = reference.head_values(folder, GOOD)
    assert_only_the_bad_fail(engine, head, lambda found: assert_same(np.ravel(found), expected, atol=2e-2))
    assert "use --dtype bfloat16" in str(run(engine, [head([BAD])])[0])


def test_a_reward_names_the_bad_response_and_gives_a_trainer_the_others(checkpoint, tmp_path):
    [token] = tiny.make_tokenizer().encode("Z")
    reward, responses = sidebranch.load(poison(checkpoint(), tmp_path, token), dtype="float32"), ["yes", "Z", "no"]
    with pytest.raises(sidebranch.InputError, match=r"response 1: .*not finite"):
        reward.score("the river", responses)
    with pytest.warns(UserWarning, match="not finite"):
        first, bad, last = reward(prompts=["the river"] * 3, completions=responses)
    assert_same([first, last], reference.scalar_scores(checkpoint(), ["the river"] * 2, responses[::2]))
    assert bad <= min(first, last)


def test_nan_that_an_aborted_job_left_in_the_cache_reaches_no_later_call(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CPU_STEP", 32)
    engine = sidebranch.load(poison(checkpoint(), tmp_path), device="cpu").engine
    engine.submit([head([*PROMPT, BAD, *range(5, 90)])], job := engine.new_job())
    engine.step()
    engine.abort(job, LookupError())
    assert_same(np.ravel(run(engine, list(map(head, GOOD)))), reference.head_values(checkpoint(), GOOD))


@pytest.mark.parametrize("bad_one_in", [1, 2, 7, 200])
def test_the_work_is_linear_however_many_are_bad(bad_one_in, checkpoint, tmp_path):
    engine = sidebranch.load(poison(checkpoint(), tmp_path), device="cpu").engine
    sequences = [[*PROMPT, 100 + index, 7 if index % bad_one_in else BAD] for index in range(200)]
    results = run(engine, [replace(head(ids), prompt_length=0) for ids in sequences])
    assert [isinstance(result, NotFiniteError) for result in results] == [BAD in ids for ids in sequences]
    assert engine.stats.computed_tokens < 2 * sum(map(len, sequences))
    assert bad_one_in < 200 or engine.runners[0].counts.steps < 30


def test_a_request_that_can_never_run_is_refused_alone(checkpoint):
    engine = sidebranch.load(checkpoint(), dtype="float32").engine
    refused, accepted = engine.submit([head([5, 400]), head(GOOD[0])])
    assert isinstance(refused.result(0), RowError)
    assert "only 352 embeddings" in str(refused.result(0))
    drain(engine)
    assert_same(accepted.result(0)[0], reference.head_values(checkpoint(), GOOD[:1]))


def test_an_embedder_that_sentence_transformers_runs(embedder, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    [token] = Checkpoint(embedder).tokenizer.encode("Z", add_special_tokens=False)
    _, setup = prepare(poison(embedder, tmp_path, token), device="cpu", backend="transformers")
    with pytest.warns(UserWarning, match="runs on sentence-transformers"):
        [handle] = setup.load_models([Role(setup.choose_path(Task.EMBED), {Readout.EMBEDDING})])
    sequences = [handle.tokenizer.encode(text) for text in ("a", "a Z", "yes no")]
    futures = setup.engine.submit([Request(ids, Readout.EMBEDDING, [0], model=handle.number) for ids in sequences])
    drain(setup.engine)
    found = [future.result(0) for future in futures]
    assert isinstance(found.pop(1), NotFiniteError)
    model = library.SentenceTransformer(str(embedder), device="cpu")
    assert_same(np.concatenate(found), model.encode(["a", "yes no"], normalize_embeddings=True))
