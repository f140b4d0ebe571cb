"""A LoRA so small that W + δ rounds back to W in 16 bits, against PEFT in float32."""

import numpy as np
import peft
import pytest
import torch
import transformers

import sidebranch
from sidebranch.checkpoints.merged import open_checkpoint
from sidebranch.planning.request import Generation, Readout, Request, next_token_request
from sidebranch.runtime.job import Job
from testing import reference, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*(runs on .* itself|save_embedding_layers|fan_in_fan_out|the judge)")
# With few distinct tokens, one step gains far more than the rounding of activations adds or takes.
SEQUENCES = np.random.default_rng(0).integers(4, 12, (128, 12), np.int32)
NOISE = 0.25  # This share is for rounded activations. Merging in 16 bits loses half of the gain or more.
JOB = tiny.candidates(prompts=2)


def total(model, has_head):
    ids = torch.from_numpy(SEQUENCES).long()
    logits = model(ids).logits
    return logits.sum() if has_head else logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]).sum()


def train_lightly(model, folder, dtype="bfloat16", has_head=False, targets="all-linear"):
    """Saves a base that `dtype` holds exactly, and a LoRA after one step of Adam. Returns what that step gains."""
    dtype, tokenizer = getattr(torch, dtype), tiny.make_pair_tokenizer() if hasattr(model, "bert") else None
    model = type(model).from_pretrained(tiny.save(folder / "base", model.to(dtype), tokenizer), dtype=torch.float32)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, target_modules=targets, task_type="SEQ_CLS" if has_head else "CAUSAL_LM")
    model = peft.get_peft_model(model, config).eval()
    factors = [parameter for name, parameter in model.named_parameters() if "lora_B" in name]
    (before := total(model, has_head)).backward()
    torch.optim.Adam(factors, torch.finfo(dtype).eps / 20, maximize=True).step()
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return (total(model, has_head) - before).item()


def gain(folder, has_head=False, **options):
    totals = []
    for name in ("adapter", "base"):
        with Job(sidebranch.load(folder / name, reference=None if has_head else "none", **options).engine) as job:
            is_encoder = open_checkpoint(folder / name).config.model_type == "bert"
            heads = [Request(ids, Readout.HEAD, [0 if is_encoder else len(ids) - 1]) for ids in SEQUENCES]
            [values] = job.run([heads if has_head else [next_token_request(ids, 1) for ids in SEQUENCES]])
        totals.append(np.sum(values, dtype=np.float64))
    return totals[0] - totals[1]


@pytest.mark.parametrize("has_head", [False, True], ids=["policy", "scalar"])
@pytest.mark.parametrize(
    ("name", "dtype", "backend"),
    [
        ("llama", "bfloat16", "auto"),
        ("llama", "float16", "auto"),
        ("llama", "bfloat16", "transformers"),
        ("gemma3_text", "bfloat16", "auto"),
        ("gpt2", "float16", "auto"),
    ],
)
def test_a_decoder_keeps_its_gain_on_every_path(name, dtype, backend, has_head, family, tmp_path):
    kind = transformers.AutoModelForSequenceClassification if has_head else transformers.AutoModelForCausalLM
    expected = train_lightly(kind.from_pretrained(family(name, has_head)), tmp_path, dtype, has_head)
    assert gain(tmp_path, has_head, dtype=dtype, backend=backend, device="cpu") == pytest.approx(expected, rel=NOISE)


def test_an_encoder_keeps_its_gain(tmp_path):
    expected = train_lightly(tiny.make_encoder(head=True), tmp_path, has_head=True)
    assert gain(tmp_path, has_head=True, dtype="bfloat16", device="cpu") == pytest.approx(expected, rel=NOISE)


def test_a_lora_on_part_of_each_joined_matmul(tmp_path):
    targets = ["v_proj", "o_proj", "up_proj", "down_proj"]
    expected = train_lightly(tiny.make_model(head=False), tmp_path, targets=targets)
    assert gain(tmp_path, dtype="bfloat16", device="cpu") == pytest.approx(expected, rel=NOISE)


@pytest.mark.parametrize("name", ["llama", "olmo2"])
def test_a_lora_on_the_lm_head(name, tmp_path):
    expected = train_lightly(tiny.make_model(name, head=False), tmp_path, targets=["lm_head"])
    assert gain(tmp_path, dtype="bfloat16", device="cpu") == pytest.approx(expected, rel=NOISE)
    judge = sidebranch.load(
        {"kind": "judge", "min_mass": 0, "model": tmp_path / "adapter", "max_new_tokens": 1}, dtype="bfloat16"
    )
    with Job(judge.engine) as job:
        [[written]] = job.run([[Generation(SEQUENCES[0])]])
    model = reference.language_model(tmp_path / "base", tmp_path / "adapter")
    assert written.tokens.tolist() == reference.greedy(model, SEQUENCES[0].tolist(), max_new_tokens=1)


def test_only_a_large_adapter_is_merged(checkpoint, tmp_path):
    for scale, is_merged in ((0.05, False), (2, True)):
        adapter = open_checkpoint(tiny.save_adapter(tmp_path / str(scale), checkpoint(head=False), scale=scale))
        assert {adapter.unmerged(name, torch.bfloat16) is None for name in adapter.factors} == {is_merged}


@pytest.mark.parametrize("is_merged", [False, True], ids=["LoRA", "whole model in float32"])
def test_a_dpo_reward_is_widened_if_its_policy_is_that_near_its_reference(is_merged, tmp_path):
    train_lightly(tiny.make_model(head=False), tmp_path)
    base, whole = tmp_path / "base", tmp_path / "whole"
    tiny.save(whole, reference.language_model(base, tmp_path / "adapter").merge_and_unload())
    after, before = (reference.response_log_probs(folder, tiny.make_tokenizer(), *JOB) for folder in (whole, base))
    with pytest.warns(UserWarning, match="runs in float32"):
        reward = sidebranch.load(
            whole if is_merged else tmp_path / "adapter", reference=base, dtype="bfloat16", device="cpu"
        )
    assert reward.score(*JOB) == pytest.approx([(a - b).sum() for a, b in zip(after, before, strict=True)], abs=1e-4)
