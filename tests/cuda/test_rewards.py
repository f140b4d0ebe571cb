"""Every kind of reward and every path of a model on the simulated card. Other tests hold the CPU to transformers."""

import numpy as np
import pytest

import sidebranch
from sidebranch.runtime import memory
from testing import tiny
from tests.cuda.models import JOB, ONE_LAYER, PLAIN, SMALL

pytestmark = pytest.mark.filterwarnings("ignore:.*(the judge|runs on .* itself)")
SAMPLED = {"max_new_tokens": 5, "temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.3}
BRANCHES = {"blue": {"instruction": "blue ?"}, "seven": {"instruction": "seven ?"}}


def assert_same_as_on_a_cpu(card, keys, job=JOB, columns=None, replays=True, tolerance=1e-4, **options):
    """Makes two calls, and then one after the weights have been to the host."""
    with card.outside():
        expected = sidebranch.load(keys, device="cpu").explain(*job, columns=columns)
    reward = sidebranch.load(keys, **{"dtype": "float32"} | options)
    weights, waits = card.used, card.waits

    def check(count):
        cut = {name: values[:count] for name, values in (columns or {}).items()}
        for found, wanted in zip(reward.explain(job[0][:count], job[1][:count], columns=cut), expected, strict=False):
            assert found.token_ids == wanted.token_ids
            assert found.score == pytest.approx(wanted.score, abs=tolerance)

    check(None)
    assert bool(card.replays) == replays, reward.paths
    if replays:  # Only a sampler's table of stop tokens is copied with a wait.
        assert card.waits - waits <= 1
    reward.release(weights=True)
    assert card.used < weights / 20
    check(2 if keys.get("kind") == "compare" else 1)


def test_parts_with_common_weights_leave_the_gpu_and_return_together(checkpoint, card):
    with card.outside():
        model = checkpoint(num_labels=2, **ONE_LAYER)
    parts = {f"label{label}": {"kind": "scalar", "model": model, "label": label} for label in range(2)}
    assert_same_as_on_a_cpu(card, {"kind": "sum", "part": parts})


@pytest.mark.parametrize("name", ["qwen3", "gemma2"])
def test_scalar(name, checkpoint, card):
    assert_same_as_on_a_cpu(card, {"kind": "scalar", "model": checkpoint(name, **SMALL)})


def test_bfloat16_is_the_default_and_as_close_as_on_the_reference_kernels(checkpoint, card):
    folder = checkpoint(**SMALL)
    exact, theirs, ours = (
        sidebranch.load(folder, **options).score(*JOB)
        for options in ({"device": "cpu"}, {"backend": "torch", "dtype": "bfloat16"}, {})
    )
    assert 1e-4 < np.abs(ours - exact).max() <= 2 * np.abs(theirs - exact).max()


@pytest.mark.parametrize("streams", [True, False])
def test_dpo(streams, checkpoint, card):
    policy, reference = (checkpoint(head=False, seed=seed, **ONE_LAYER) for seed in (0, 1))
    assert_same_as_on_a_cpu(card, {"kind": "implicit", "model": policy, "reference": reference}, streams=streams)


def test_process(tmp_path, card):
    from testing import process_models

    with card.outside():
        folder = process_models.save_process_model(tmp_path, "trl")
    assert_same_as_on_a_cpu(card, {"kind": "process", "model": folder}, (JOB[0][:2], ["yes\n\nno", "yes\n\nblue"]))


@pytest.mark.parametrize("kind", ["judge", "compare"])
def test_judges(kind, checkpoint, card):
    keys = {
        "judge": {
            "template": "{{ prompt }} {{ response }} {{ criterion }}",
            "criteria": {"a": "blue", "b": "seven"},
        },
        "compare": {"template": "{{ prompt }} {{ response_a }} {{ response_b }} {{ criterion }}"},
    }[kind]
    model = checkpoint(head=False, **ONE_LAYER)
    assert_same_as_on_a_cpu(card, {"kind": kind, "model": model, "min_mass": 0, **keys}, (JOB[0][:2], JOB[1][:2]))


def test_critiques(checkpoint, tmp_path, card):
    with card.outside():
        folder = tiny.save_cloud(tmp_path, checkpoint(head=False, **ONE_LAYER, **tiny.STOPS))
    keys = {"kind": "critique", "model": folder, "samples": 2, "instruction": "because", **SAMPLED}
    assert_same_as_on_a_cpu(card, keys, (JOB[0][:2], JOB[1][:2]))


def structural(model, generator=None, branch=BRANCHES):
    keys = {"kind": "structural", "model": model, "generator": generator or model, "trained": True, **SAMPLED}
    return keys | {"branches": list(branch), "branch": branch, "chat_template": PLAIN}


def test_side_branches_with_an_adapter_on_one_backbone_in_a_crowded_pool(checkpoint, tmp_path, card, monkeypatch):
    monkeypatch.setattr(memory, "_GPU_CACHE_TOKENS", 8)
    monkeypatch.setattr(memory, "_GPU_DECODE_ROWS", 2)
    model = checkpoint(tie_word_embeddings=True, **SMALL, **tiny.STOPS)
    with card.outside():
        adapter = tiny.save_adapter(tmp_path, model, target_modules=["v_proj"])
    branch = BRANCHES | {"blue": {"instruction": "blue ?", "adapter": adapter}}
    assert_same_as_on_a_cpu(card, structural(model, branch=branch), (JOB[0][1:4], JOB[1][1:4]))


def test_a_sum_of_encoders_and_a_decoder_embedder(tmp_path, card):
    with card.outside():
        parts = {
            name: {"kind": "semantic", "model": tiny.save_embedder(tmp_path / name, name, pooling, **sizes)}
            for name, pooling, sizes in (
                ("mpnet", None, {"num_hidden_layers": 1}),
                ("qwen3", {"pooling_mode": "lasttoken"}, ONE_LAYER),
            )
        }
        classifier = tiny.make_encoder(head=True, num_hidden_layers=1)
        parts["pairs"] = {"kind": "scalar", "model": tiny.save(tmp_path / "c", classifier, tiny.make_pair_tokenizer())}
    assert_same_as_on_a_cpu(card, {"kind": "sum", "part": parts}, columns={"explanation": JOB[0]})


@pytest.mark.parametrize(
    ("name", "sizes", "replays"),
    [
        ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"]}, True),
        ("gpt_oss", {"layer_types": ["sliding_attention", "full_attention"]}, False),  # float32 experts read back.
        (
            "qwen3_5_text",
            {
                "layer_types": ["linear_attention", "full_attention"],
                **{"linear_num_key_heads": 1, "linear_num_value_heads": 1},
            },
            True,
        ),
    ],
)
def test_hosted_and_hybrid_models_generate_and_judge(name, sizes, replays, family, card):
    with card.outside():
        model = family(name, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1, **sizes)
    keys = {
        "kind": "judge",
        "min_mass": 0,
        "model": model,
        "template": "{{ prompt }} {{ response }} {{ criterion }}",
        "chat_template": PLAIN,
    }
    assert_same_as_on_a_cpu(
        card, keys | {"max_new_tokens": 3, "criteria": {"a": "blue"}}, (JOB[0][:2], JOB[1][:2]), replays=replays
    )


@pytest.mark.parametrize("kind", ["scalar", "structural", "semantic"])
def test_the_unshared_paths(kind, checkpoint, embedder, card):
    model = checkpoint(tie_word_embeddings=True, **ONE_LAYER, **tiny.STOPS)
    keys = structural(model) if kind == "structural" else {"kind": kind, "model": model}
    keys |= {"model": embedder} if kind == "semantic" else {}
    job, columns = (JOB[0][:2], JOB[1][:2]), {"explanation": JOB[0][:2]}
    assert_same_as_on_a_cpu(card, keys, job, columns, replays=False, backend="transformers")


def test_the_reference_kernels_run_on_a_gpu_too(checkpoint, card):
    keys = structural(checkpoint(**ONE_LAYER), checkpoint(head=False, seed=1, **ONE_LAYER, **tiny.STOPS))
    assert_same_as_on_a_cpu(card, keys, (JOB[0][:2], JOB[1][:2]), replays=False, backend="torch")
