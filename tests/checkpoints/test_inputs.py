"""The tokens that each library's reward models read, against that library's trainer or its published recipe."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import save_file
from tokenizers import processors
from torch import nn
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import sidebranch
from sidebranch import ModelError
from sidebranch.api.building import prepare
from sidebranch.benchmark.baselines.choosing import baseline_tokenizer, has_scorer
from sidebranch.benchmark.baselines.scoring import TransformersScorer
from sidebranch.benchmark.check import check_model
from testing import reference, tiny
from tests.checkpoints.test_checkpoint import edit_config, edit_tensors
from tests.checkpoints.test_heads import mlp, named

pytestmark = pytest.mark.filterwarnings("ignore:.*slower path", "ignore:`gradient_checkpointing`")

PROMPTS, RESPONSES = ["the river?", "the river?", "seven blue"], [" yes maybe", " no\n", " café 42"]
CHATS = [
    [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    for prompt, response in zip(PROMPTS, RESPONSES, strict=True)
]
NO_BOS = tiny.CHAT_TEMPLATE.removeprefix("{{ bos_token }}")
NEWLINE = tiny.CHAT_TEMPLATE.replace("<|im_end|>", "<|im_end|>\\n").replace("\\n", "{{ '\\n' }}")
NO_EOS = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\\n\\n' }}{% endfor %}"


def make_tokenizer(template=tiny.CHAT_TEMPLATE, adds_bos=True, **special_tokens):
    tokenizer = tiny.make_tokenizer(template)
    if adds_bos:
        processor = processors.TemplateProcessing(f"{tiny.BOS} $A", special_tokens=[(tiny.BOS, 1)])
        tokenizer.backend_tokenizer.post_processor = processor
    for name, token in special_tokens.items():
        setattr(tokenizer, name, token)
    return tokenizer


@pytest.fixture
def model(checkpoint, tmp_path):
    """Copies a tiny model to a folder of the given name, with another tokenizer."""

    def copy(tokenizer, name="model", **options):
        folder = shutil.copytree(checkpoint(num_hidden_layers=2, **options), tmp_path / name)
        (folder / "chat_template.jinja").unlink()
        tokenizer.save_pretrained(folder)
        return folder

    return copy


def scores(folder, **options):
    return sidebranch.load(folder, dtype="float32", **options).score(PROMPTS, RESPONSES)


@torch.no_grad()
def at_last_token(folder, head, sequences):
    backbone = AutoModel.from_pretrained(folder)
    return [head(backbone(torch.tensor([ids])).last_hidden_state[0, -1]).item() for ids in sequences]


def card_ids(folder):
    """GRM's and Skywork v0.1's cards render the chat, and then call the tokenizer with its defaults."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer(tokenizer.apply_chat_template(CHATS, tokenize=False))["input_ids"]


def openrlhf_ids(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = [text.rstrip("\n") for text in tokenizer.apply_chat_template(CHATS, tokenize=False)]
    texts = [text if text.endswith(tiny.END) else f"{text} {tiny.END}" for text in texts]
    return tokenizer(texts, add_special_tokens=False)["input_ids"]


def make_openrlhf(folder, prefix="score", is_final=True):
    """Returns the scores of OpenRLHF's training. The pad id is the EOS, as it sets it where there is none."""
    torch.manual_seed(0)
    head = nn.Linear(48, 1, bias=False)
    expected = at_last_token(folder, head, openrlhf_ids(folder))
    edit_tensors(folder, {"lm_head.weight": None, "score.weight": None} | named(prefix, head))
    config = json.loads((folder / "config.json").read_text())
    config = {name: value for name, value in config.items() if name not in ("id2label", "label2id")}
    config |= {"architectures": ["RewardModel"], "normalize_reward": False, "mean": 2, "std": 3, "pad_token_id": 3}
    (folder / "config.json").write_text(json.dumps(config | ({"value_head_prefix": prefix} if is_final else {})))
    return expected


@pytest.mark.parametrize("backend", ["torch", "transformers"])
@pytest.mark.parametrize(
    ("template", "prefix", "is_final"),
    [(NEWLINE, "score", True), (NO_EOS, "value_head", True), (NEWLINE, "value_head", False), (NO_EOS, "score", False)],
    ids=["final", "final with no EOS", "intermediate", "intermediate with no EOS"],
)
def test_openrlhf_is_read_at_eos(template, prefix, is_final, backend, model):
    folder = model(make_tokenizer(template))
    expected = make_openrlhf(folder, prefix, is_final)
    assert scores(folder, backend=backend) == pytest.approx(expected, abs=1e-4)
    assert scores(folder, backend=backend, chat_template=template) == pytest.approx(expected, abs=1e-4)


def test_openrlhf_without_a_template_ends_the_joined_text_in_eos(model):
    folder, head = model(make_tokenizer(None, adds_bos=False), head=False), nn.Linear(48, 1, bias=False)
    texts = [(prompt + text).rstrip("\n") + f" {tiny.END}" for prompt, text in zip(PROMPTS, RESPONSES, strict=True)]
    expected = at_last_token(folder, head, AutoTokenizer.from_pretrained(folder)(texts)["input_ids"])
    edit_tensors(folder, named("score", head) | {"lm_head.weight": None})
    edit_config(folder, {"value_head_prefix": "score", "architectures": ["RewardModel"]})
    assert scores(folder) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("layout", ["OpenRLHF", "GRM-tiny-rewardmodel"])
def test_the_reference_of_check_and_bench_reads_as_the_publisher_does(layout, model):
    folder = model(make_tokenizer(NEWLINE), layout)
    if layout == "OpenRLHF":
        expected = make_openrlhf(folder, "value_head", is_final=False)
    else:
        expected = reference.head_values(folder, card_ids(folder))
    _, setup = prepare(folder, device="cpu")
    assert has_scorer("scalar", setup)
    sequences = baseline_tokenizer(setup).encode(PROMPTS, RESPONSES)
    for batch_size in (1, 3):
        assert TransformersScorer.load([setup.checkpoint]).score(sequences, batch_size) == pytest.approx(
            expected, abs=1e-4
        )


def test_check_renders_with_the_variables_and_the_date_that_scoring_does(model):
    folder = model(make_tokenizer("{{ strftime_now('%Y') }}{{ mood }}" + tiny.CHAT_TEMPLATE, adds_bos=False))
    options = {"device": "cpu", "max_length": 60, "chat_template_kwargs": {"mood": "blue"}}
    assert next(check_model({"model": folder, **options})).holds


@pytest.mark.parametrize("layout", ["OpenRLHF", "GRM-tiny-rewardmodel"])
def test_the_routes_for_templated_text_read_the_same_token(layout, model, serve):
    tokenizer = make_tokenizer(NEWLINE)
    folder = model(tokenizer, layout)
    expected = make_openrlhf(folder) if layout == "OpenRLHF" else reference.head_values(folder, card_ids(folder))
    texts = tokenizer.apply_chat_template(CHATS, tokenize=False)
    prompts = tokenizer.apply_chat_template([chat[:1] for chat in CHATS], tokenize=False, add_generation_prompt=True)
    server = serve(sidebranch.load(folder, dtype="float32"))
    rollouts = {"query": [text.rstrip("\n") for text in texts], "prompts": prompts}
    assert server.json("/get_reward", rollouts)["rewards"] == pytest.approx(expected, abs=1e-4)
    classified = server.json("/classify", {"input": texts, "use_activation": False})["data"]
    assert [row["probs"][0] for row in classified] == pytest.approx(expected, abs=1e-4)


def test_what_openrlhf_saves_without_a_head_or_a_config_is_refused(model, tmp_path):
    base = model(make_tokenizer(NEWLINE), head=False)
    adapter = tiny.save_adapter(tmp_path / "adapter", base, task_type=None, target_modules=["q_proj"])
    make_openrlhf(base)
    config = json.loads((adapter / "adapter_config.json").read_text())
    config["auto_mapping"] = {"base_model_class": "RewardModel", "parent_library": "openrlhf.models.model"}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="LoRA from OpenRLHF"):
        sidebranch.load(adapter)
    (tmp_path / "global_step1").mkdir()
    (tmp_path / "global_step1/mp_rank_00_model_states.pt").touch()
    with pytest.raises(ModelError, match=r"DeepSpeed's state.*save_hf"):
        sidebranch.load(tmp_path / "global_step1")


def train_with_trl(base, output, as_chats, lora):
    """Trains with TRL's trainer, saves the result, and returns the scores of the trainer's padded batch."""
    from datasets import Dataset
    from trl import RewardConfig, RewardTrainer

    def turns(role, text):
        return [{"role": role, "content": text}] if as_chats else text

    rows = [
        {"prompt": turns("user", prompt), "chosen": turns("assistant", text), "rejected": turns("assistant", " stone")}
        for prompt, text in zip(PROMPTS, RESPONSES, strict=True)
    ]
    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "gradient_checkpointing": False}
    arguments = RewardConfig(str(output), use_cpu=True, bf16=False, max_steps=2, learning_rate=0.02, **quiet)
    trainer = RewardTrainer(str(base), arguments, train_dataset=Dataset.from_list(rows), peft_config=lora)
    trainer.train()
    trainer.save_model()
    with torch.no_grad():
        return (
            trainer.model.eval()(**trainer.data_collator(list(trainer.train_dataset))).logits[: len(rows), 0].tolist()
        )


@pytest.mark.parametrize(
    ("template", "as_chats", "pad", "base_pad_id", "task_type"),
    [
        (tiny.CHAT_TEMPLATE, True, None, None, "SEQ_CLS"),
        (NO_BOS, True, tiny.END, 0, None),
        (tiny.CHAT_TEMPLATE, True, tiny.PAD, 3, "SEQ_CLS"),
        (None, False, None, None, "SEQ_CLS"),
        (None, False, tiny.PAD, None, "SEQ_CLS"),
        (NO_BOS, False, tiny.PAD, None, "SEQ_CLS"),
    ],
    ids=["chats", "no task type", "another pad", "strings", "strings read at EOS", "strings despite a template"],
)
def test_a_lora_scores_as_in_trls_trainer(template, as_chats, pad, base_pad_id, task_type, model, tmp_path):
    base = model(make_tokenizer(template, pad_token=pad), head=False, pad_token_id=base_pad_id)
    lora = peft.LoraConfig(r=2, target_modules=["v_proj", "up_proj"], task_type=task_type, modules_to_save=["score"])
    expected = train_with_trl(base, tmp_path / "adapter", as_chats, lora)
    assert not (tmp_path / "adapter/config.json").exists()
    assert np.ptp(expected) > 0.01
    # Nothing in the folder shows that a model which has a template was trained on strings.
    joined = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}{{ eos_token }}"
    options = {"chat_template": joined} if template and not as_chats else {}
    assert scores(tmp_path / "adapter", **options) == pytest.approx(expected, abs=1e-4)


def test_a_whole_model_scores_strings_as_in_trls_trainer_on_both_backends_and_in_check(model, tmp_path):
    expected = train_with_trl(model(make_tokenizer(None), head=False), tmp_path / "full", as_chats=False, lora=None)
    for backend in ("torch", "transformers"):
        assert scores(tmp_path / "full", backend=backend) == pytest.approx(expected, abs=1e-4)
    assert next(check_model({"model": tmp_path / "full", "device": "cpu", "max_length": 60})).holds


def test_a_rendered_chat_gets_no_further_eos_for_a_model_from_trl(model, tmp_path):
    expected = train_with_trl(model(make_tokenizer(NEWLINE), head=False), tmp_path / "full", as_chats=True, lora=None)
    texts = make_tokenizer(NEWLINE).apply_chat_template(CHATS, tokenize=False)
    reward = sidebranch.load(tmp_path / "full", templated=True)
    assert reward.score([text[:3] for text in texts], [text[3:] for text in texts]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("backend", ["torch", "transformers"])
@pytest.mark.parametrize(
    ("name", "template", "count"),
    [
        ("Skywork-Reward-Llama-3.1-8B", NO_BOS, 1),
        ("models--Skywork--Skywork-Reward-Gemma-2-27B/snapshots/abc", NO_BOS, 1),
        ("GRM-Llama3.2-3B-rewardmodel-ft", tiny.CHAT_TEMPLATE, 2),
    ],
    ids=["Skywork", "Skywork's snapshot", "GRM"],
)
def test_a_classifier_that_its_name_tells_is_tokenised_as_on_its_card(name, template, count, backend, model):
    folder = model(make_tokenizer(template), name)
    assert [ids.count(1) for ids in card_ids(folder)] == [count] * 3
    assert scores(folder, backend=backend) == pytest.approx(reference.head_values(folder, card_ids(folder)), abs=1e-4)
    exact = reference.scalar_scores(folder, PROMPTS, RESPONSES)
    assert scores(folder, backend=backend, chat_template=template) == pytest.approx(exact, abs=1e-4)


@pytest.mark.parametrize(
    ("head", "config", "is_grm"),
    [
        (mlp(48, 20, 1), {}, True),
        (mlp(48, 1)[0], {"vhead_layer_type": "linear"}, True),
        (mlp(48, 1)[0], {}, False),
    ],
    ids=["GRM's MLP", "GRM's linear head", "TRL's or LLaMA-Factory's"],
)
def test_only_grms_value_head_gets_a_second_bos(head, config, is_grm, model):
    folder = model(make_tokenizer(NEWLINE), head=False)
    expected = at_last_token(folder, head, [ids[not is_grm :] for ids in card_ids(folder)])
    edit_tensors(folder, named("v_head.summary", head))
    edit_config(folder, config)
    assert scores(folder) == pytest.approx(expected, abs=1e-4)
    with pytest.warns(UserWarning, match="runs on transformers itself"):
        assert scores(folder, backend="transformers") == pytest.approx(expected, abs=1e-4)


def test_an_unknown_model_whose_template_lacks_the_bos_is_refused_until_a_template_chooses(model):
    folder = model(make_tokenizer(NO_BOS), "Skywork-Reward-Llama-3.1-8B-tuned")
    without, with_bos = (
        reference.scalar_scores(folder, PROMPTS, RESPONSES),
        reference.head_values(folder, card_ids(folder)),
    )
    assert abs(without - with_bos).max() > 0.01
    with pytest.raises(ModelError, match=r"BOS.*chat_template"):
        sidebranch.load(folder)
    stored = tiny.write_recipe(folder.parent / "stored.toml", format_version=1, kind="scalar", model=folder)
    assert scores(stored) == pytest.approx(without, abs=1e-4)
    assert scores(folder, chat_template=NO_BOS) == pytest.approx(without, abs=1e-4)
    assert scores(folder, chat_template="{{ bos_token }}" + NO_BOS) == pytest.approx(with_bos, abs=1e-4)


def test_a_fine_tune_of_grm_is_refused_and_models_that_leave_no_doubt_are_not(model):
    scores(model(make_tokenizer(NO_BOS, adds_bos=False), "no BOS at all"))
    scores(model(make_tokenizer(NO_BOS), "policy", head=False), reference="none")
    scores(folder := model(make_tokenizer()))
    edit_config(folder, {"vhead_layer_type": "mlp"})
    with pytest.raises(ModelError, match=r"BOS.*chat_template"):
        sidebranch.load(folder)


def test_llama_factorys_value_head_is_refused_where_its_template_may_have_added_an_eos(model):
    for name, eos in (("ends in EOS", tiny.END), ("as Gemma-2", tiny.PAD)):
        folder = model(make_tokenizer(NEWLINE, eos_token=eos), name, head=False)
        save_file(named("v_head.summary", mlp(48, 1)[0]), folder / "value_head.safetensors")
    scores(folder.with_name("ends in EOS"))
    scores(folder, chat_template=NEWLINE + "{{ eos_token }}")
    with pytest.raises(ModelError, match=r"LLaMA-Factory.*EOS.*chat_template"):
        sidebranch.load(folder)


def test_an_adapter_that_was_trained_here_keeps_its_bases_pad_id(model, tmp_path):
    base = model(make_tokenizer(pad_token=tiny.END), pad_token_id=None)
    adapted = peft.get_peft_model(
        AutoModelForSequenceClassification.from_pretrained(base), peft.LoraConfig(task_type="SEQ_CLS")
    )
    tiny.save(folder := tmp_path / "adapter", adapted, make_tokenizer(pad_token=tiny.END))
    (folder / "reward.toml").write_text('format_version = 1\nkind = "scalar"\nmodel = "."\n')
    assert scores(folder) == pytest.approx(reference.scalar_scores(base, PROMPTS, RESPONSES), abs=1e-4)
