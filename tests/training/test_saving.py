"""A model that a result copies, and did not train, gives what it gave before."""

import json
import zipfile

import peft
import pytest
import torch
import transformers

import sidebranch
from sidebranch import ModelError
from sidebranch.checkpoints.merged import open_checkpoint
from sidebranch.training.saving import store_model
from testing import tiny


def save_gpt2_adapter(folder, target, is_bare=False):
    tokenizer = tiny.make_tokenizer()
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), n_embd=32, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=2
    )
    base = transformers.GPT2LMHeadModel(config)
    (base.transformer if is_bare else base).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    lora = peft.LoraConfig(target_modules=[target], init_lora_weights=False, task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.GPT2LMHeadModel.from_pretrained(folder / "base"), lora).eval()
    model.save_pretrained(folder / "adapter")
    return model


@pytest.mark.parametrize("target", ["attn.c_proj", "c_attn"])
def test_an_adapter_on_transposed_weights_is_merged_as_peft_applies_it(target, tmp_path):
    model, tokens = save_gpt2_adapter(tmp_path, target), torch.tensor([[5, 6, 7, 8]])
    store_model(open_checkpoint(tmp_path / "adapter"), tmp_path, "copy", standalone=True)
    copied = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "copy")
    torch.testing.assert_close(copied(tokens).logits, model(tokens).logits)


def test_an_adapter_whose_base_stores_other_names_is_not_left_out(tmp_path):
    save_gpt2_adapter(tmp_path, "c_attn", is_bare=True)
    with pytest.raises(ModelError, match="--no-standalone"):
        store_model(open_checkpoint(tmp_path / "adapter"), tmp_path, "copy", standalone=True)


def test_an_adapter_with_no_base_says_so(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "base_model_name_or_path": None}))
    with pytest.raises(ModelError, match="names no base model"):
        sidebranch.load(tmp_path)


def test_a_model_from_openrlhf_that_trl_trained_further_is_still_read_as_trls(tmp_path):
    folder = tiny.save(tmp_path / "model", tiny.make_model(pad_token_id=3, value_head_prefix="score"))
    with zipfile.ZipFile(folder / "training_args.bin", "w") as archive:
        archive.writestr("a/data.pkl", b"trl.trainer.reward_config eos_token")
    store_model(open_checkpoint(folder), tmp_path, "copy", standalone=True)
    before, after = (sidebranch.load(each).score("river?", ["the answer"]) for each in (folder, tmp_path / "copy"))
    assert after == pytest.approx(before, abs=1e-5)
