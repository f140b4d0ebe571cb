"""Builds the model to train: a transformers model, optionally with a PEFT LoRA, and its loss.

A batch is normally packed into one sequence, with shared prefixes stored once. A hybrid model (one with recurrent
layers) runs each sequence separately instead, because those layers would carry state from one packed sequence into the
next, and our inference kernels for them have no backward pass.
"""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.modeling_layers import GenericForSequenceClassification

from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.head_layouts import find_head, has_reward_head
from sidebranch.checkpoints.heads import Head, Label
from sidebranch.checkpoints.pretrained import load_language_model
from sidebranch.checkpoints.tensors import LM_HEAD, SCORE
from sidebranch.models.hosted.recurrent import RECURRENT_LAYER_TYPES
from sidebranch.planning.request import Readout
from sidebranch.runtime.paths import DecoderCheckpoint
from sidebranch.runtime.placement import Placement
from sidebranch.runtime.weight_checks import check_decoder_tensors
from sidebranch.training.packing import ATTENTION, Example, pack
from sidebranch.training.settings import Tuning

_LORA_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# The LoRA targets in a model with recurrent layers: all large linear layers except the routed MoE experts.
_HYBRID_LORA_TARGETS = r".*\.([qkvo]_proj|(gate|up|down|in|out)_proj|in_proj_(qkv|z|qkvz)|w[123])"
# These config keys describe how the source checkpoint was stored, so the trained model's config drops them.
_LAYOUT_KEYS = ("auto_map", "feedback_method", "value_head_prefix", "base_model_name_or_path", "transformers_weights")
# The model's name as a submodule. It prefixes the keys in training checkpoints, so changing it would break resuming.
_STORED_NAME = "network"


def bradley_terry(rewards: Tensor) -> Tensor:
    """Returns the mean Bradley-Terry loss. `rewards` is [2 * pairs], with chosen before rejected in each pair."""
    return -F.logsigmoid(rewards[0::2] - rewards[1::2]).mean()


def present_head(source: DecoderCheckpoint, label: Label | None, generates: bool = False) -> Head | None:
    """Returns the reward head that the checkpoint already has, if any, and checks the checkpoint's other tensors."""
    checkpoint = source.checkpoint
    if not (has_head := has_reward_head(checkpoint)) and (generates or label not in (0, "0")) and label is not None:
        raise checkpoint.error("has no reward head for --label to pick from; leave that out, and a new head is trained")
    head = find_head(checkpoint, label, generates).score_only() if has_head or label is not None else None
    readouts = {Readout.NEXT_TOKEN} if generates else set()
    if not is_hybrid(checkpoint):  # transformers checks a hybrid model's tensors as it loads them.
        check_decoder_tensors(checkpoint, source.native, readouts, head)
    return head


def skipped_pad_id(source: DecoderCheckpoint, head: Head | None) -> int | None:
    """Returns the `pad_token_id` to give the trained classifier. transformers pools at the last token that is not it.

    Returns None if the checkpoint's existing head was trained on the very last token and the pad id is also an EOS id,
    because transformers would then skip that final EOS.
    """
    checkpoint = source.checkpoint
    reads_last = head and head.tensors and head.pad_id is None
    pad_id: int | None = checkpoint.text_config.pad_token_id
    return None if reads_last and pad_id in {checkpoint.tokenizer.eos_token_id, *checkpoint.eos_tokens} else pad_id


class Learner(nn.Module):
    """Wraps the model being trained, and computes its loss.

    The loss is the Bradley-Terry loss of the examples' rewards, plus `text_weight` times the language-model loss (the
    mean cross-entropy of the tokens from each example's `text_start` on).
    """

    def __init__(self, model: Any, critique_head: nn.Module | None = None) -> None:
        super().__init__()
        self.add_module(_STORED_NAME, model)
        self.critique_head = critique_head
        self.text_weight = 1.0

    @property
    def model(self) -> Any:
        return self.get_submodule(_STORED_NAME)

    @property
    def unwrapped(self) -> Any:
        """The model without PEFT's wrapper. Any LoRA layers are still inside it."""
        return self.model.get_base_model() if isinstance(self.model, peft.PeftModel) else self.model

    def forward(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        rewards, text_loss = self.rewards_and_text_loss(examples)
        losses = [bradley_terry(rewards)] if len(rewards) else []
        return {"loss": torch.stack(losses if text_loss is None else [*losses, self.text_weight * text_loss]).sum()}

    def rewards_and_text_loss(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor | None]:
        """Returns a reward for each example with a `head_position`, and the mean next-token loss or None."""
        is_packed = self.unwrapped.config._attn_implementation == ATTENTION
        batches = [examples] if is_packed else [[example] for example in examples]
        rewards, token_losses = map(torch.cat, zip(*(self._run(batch, is_packed) for batch in batches), strict=True))
        return rewards, token_losses.mean() if len(token_losses) else None

    def _run(self, examples: Sequence[Example], is_packed: bool) -> tuple[Tensor, Tensor]:
        """Runs one forward pass, and returns the rewards and each target token's cross-entropy.

        `is_packed` says that the model uses our prefix-tree attention. If it does not, `examples` must hold only one
        sequence.
        """
        tree = pack(examples, self.unwrapped.device)
        inputs: dict[str, Any] = {"input_ids": tree.tokens, "position_ids": tree.positions, "use_cache": False}
        inputs |= {"tree": tree} if is_packed else {}
        if hasattr(self.unwrapped, "score"):
            hidden = self.unwrapped.model(**inputs).last_hidden_state[0, tree.head_rows]
            return _apply_head(self.unwrapped.score, hidden), hidden.new_empty(0)
        alora = {"alora_offsets": [tree.adapted_rows]} if tree.adapted_rows else {}
        output = self.model(**inputs, **alora, logits_to_keep=tree.target_rows, output_hidden_states=True)
        hidden = output.hidden_states[-1][0, tree.head_rows]
        rewards = _apply_head(self.critique_head, hidden) if self.critique_head and len(hidden) else hidden[:, 0]
        return rewards, F.cross_entropy(output.logits[0].float(), tree.targets, reduction="none")


def scalar_learner(source: DecoderCheckpoint, head: Head | None, tuning: Tuning, placement: Placement) -> Learner:
    """Builds a model with a linear reward head, for training.

    If the checkpoint has no such head, the new one starts at zero. It has no bias, which would cancel out in a pairwise
    loss.
    """
    if head and len(head.layers) > 1:
        warnings.warn(f"{source.checkpoint.name}: its head is an MLP; a new, linear one replaces it", stacklevel=1)
    weight = head.layers[0][0] if head and len(head.layers) == 1 else torch.zeros(1, source.architecture.hidden)
    model = _build_model(
        transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, source, tuning, placement, {SCORE: weight}
    )
    model.score.weight.data = weight.to(placement.device, copy=True)  # The head always stays in float32.
    model.config.pad_token_id = skipped_pad_id(source, head)
    return Learner(_with_lora(model, tuning, task_type="SEQ_CLS"))


def branch_learner(
    source: DecoderCheckpoint, tuning: Tuning, placement: Placement, invocation: list[int] | None
) -> Learner:
    """Builds a causal LM to train. With `invocation`, its LoRA is an aLoRA, active only from those tokens on."""
    model = _build_model(transformers.MODEL_FOR_CAUSAL_LM_MAPPING, source, tuning, placement, {})
    return Learner(_with_lora(model, tuning, task_type="CAUSAL_LM", alora_invocation_tokens=invocation))


def critique_learner(source: DecoderCheckpoint, head: Head | None, tuning: Tuning, placement: Placement) -> Learner:
    """Builds a language model with Critique-out-Loud's two-layer reward head, reusing the checkpoint's if it fits."""
    model = branch_learner(source, tuning, placement, None).model
    hidden_size = source.architecture.hidden
    layers = head.layers if head and head.activation == "tanh" else ()
    dense = nn.Linear(hidden_size, len(layers[0][0]) if layers else hidden_size)
    last = nn.Linear(dense.out_features, 1)
    nn.init.zeros_(last.weight), nn.init.zeros_(last.bias)
    for layer, (weight, bias) in zip((dense, last), layers, strict=False):
        layer.load_state_dict({"weight": weight, "bias": bias})
    return Learner(model, nn.Sequential(OrderedDict(dense=dense, tanh=nn.Tanh(), out_proj=last)).to(placement.device))


def _apply_head(head: nn.Module, hidden: Tensor) -> Tensor:
    """Maps hidden states, [rows, hidden], to rewards, [rows], in float32."""
    with torch.autocast(hidden.device.type, enabled=False):
        rewards: Tensor = head(hidden.float())
    return rewards[:, 0]


def _build_model(
    classes: Any, source: DecoderCheckpoint, tuning: Tuning, placement: Placement, head: dict[str, Tensor]
) -> Any:
    """Builds a transformers model from a checkpoint's tensors, with the reward head's weights given in `head`.

    The tensors come from our own checkpoint reader, so any checkpoint layout that can be scored can also be trained.
    """
    checkpoint = source.checkpoint
    config = copy.deepcopy(source.checkpoint.text_config)
    for name in _LAYOUT_KEYS:
        vars(config).pop(name, None)
    if head:
        config.id2label = {0: "LABEL_0"}
        config.label2id = {"LABEL_0": 0}
        config.problem_type = None
    # Full fine-tuning keeps the weights in float32, since 16 bits would round small updates away.
    dtype = torch.float32 if tuning.tune == "all" else placement.dtype
    if is_hybrid(checkpoint):
        cause = "it has recurrent layers, so training runs one sequence at a time and shares no prefixes"
        warnings.warn(f"{checkpoint.name}: {cause}", stacklevel=1)
        tensors = _read_hybrid_tensors(checkpoint, not head, dtype)
        attention = "sdpa"
    else:
        names = source.native.shapes().keys() & checkpoint.shapes.keys() - ({LM_HEAD} if head else set())
        tensors = {name: checkpoint.tensor(name).to(dtype, copy=True) for name in names}
        attention = ATTENTION
    transformers.set_seed(tuning.seed)
    model_class = classes[type(config)] if type(config) in classes else _classifier_class(config)
    kernels = {"attn_implementation": attention, "experts_implementation": None}
    model = model_class.from_pretrained(None, config=config, state_dict=tensors | head, dtype=dtype, **kernels)
    if tuning.gradient_checkpointing:
        # Silence a deprecation warning: transformers is renaming this method, but most supported versions lack the new
        # name.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.to(placement.device)


def _with_lora(model: Any, tuning: Tuning, **options: Any) -> Any:
    if tuning.tune != "lora":
        return model
    targets = _LORA_TARGETS if model.config._attn_implementation == ATTENTION else _HYBRID_LORA_TARGETS
    config = peft.LoraConfig(r=tuning.lora_rank, lora_alpha=2 * tuning.lora_rank, target_modules=targets, **options)
    return peft.get_peft_model(model, config)


def is_hybrid(checkpoint: Checkpoint) -> bool:
    """Returns whether the model has recurrent layers. A quantised model does not count, since it cannot be trained."""
    return checkpoint.text_config.model_type in RECURRENT_LAYER_TYPES and not checkpoint.is_quantised


def _read_hybrid_tensors(checkpoint: Checkpoint, predicts: bool, dtype: torch.dtype) -> dict[str, Tensor]:
    """Loads the weights of a model with recurrent layers, keyed by the names that its transformers class expects.

    Only the text decoder is included, plus the LM head if `predicts` is true.
    """
    heads = [name for name in checkpoint.shapes if not name.startswith("model.")]
    model = load_language_model(checkpoint, predicts, heads, torch.device("cpu"), dtype, must_merge=True)
    tensors = model.get_decoder().state_dict(prefix="model.")
    if predicts and not checkpoint.text_config.tie_word_embeddings:
        tensors |= model.get_output_embeddings().state_dict(prefix="lm_head.")
    # Copy the tensors, since the originals may be memory-mapped from the checkpoint file.
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _classifier_class(config: Any) -> Any:
    """Creates a `...ForSequenceClassification` class for a model family that has none in transformers, such as LFM2."""
    base = transformers.MODEL_MAPPING[type(config)].__base__
    name = base.__name__.removesuffix("PreTrainedModel") + "ForSequenceClassification"
    return type(name, (GenericForSequenceClassification, base), {"config_class": type(config)})
