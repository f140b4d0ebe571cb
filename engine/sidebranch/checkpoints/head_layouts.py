"""Finds a checkpoint's reward head, in any of the published layouts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sidebranch.checkpoints import gating
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.float8 import scale_name, why_not_float8
from sidebranch.checkpoints.heads import GatedHead, Head, Label, NormedHead, label_names, mix_labels
from sidebranch.checkpoints.origins import openrlhf_head, published_name
from sidebranch.checkpoints.tensors import EMBEDDING, LM_HEAD, SCORE, Shapes, check_shapes, list_names

_IS_EMBEDDER = 'has no reward head. An embedder needs a recipe with kind = "semantic"'
_NO_HEAD = (
    "has no reward head. Score it as a DPO policy with --reference MODEL or --reference none (in Python, "
    'reference=...), use a chat model in a recipe with kind = "judge", or choose a '
    " ...ForSequenceClassification model. If its reward is the logit of token 0, as "
    "Nemotron's is, pass --label 0"
)
# Nemotron's "Principle" reward model is excluded, since it generates its verdict as text.
_NEMOTRON = re.compile(r"nemotron.*reward(?!.*principle)", re.IGNORECASE)
_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_MLP_CLASSES = ("ForRewardModel", "INFORMForSequenceClassification")
# Classes whose repositories ship custom code, which we implement ourselves.
_PORTED_CLASSES = ("INFORMForSequenceClassification", "GRewardModel", gating.CLASS)

_PROCESS_CLASSES = {"Qwen2ForProcessRewardModel": "qwen", "Qwen2ForPrmModel": "skywork"}
# For each process-reward layout: the head's modules, and the weights that turn its outputs into one logit.
# A softmax over two classes equals the sigmoid of their difference.
_STEP_HEADS = {
    "qwen": (["score.0", "score.2"], [-1, 1]),
    "skywork": (["v_head.summary"], [1]),
    "trl": (["score"], [-1, 1]),
}


def has_reward_head(checkpoint: Checkpoint) -> bool:
    """Returns whether a decoder has tensors beyond those of a plain language model, which suggests a reward head."""
    return bool(_head_tensors(checkpoint))


def is_language_model(checkpoint: Checkpoint) -> bool:
    return any(name.endswith(_LANGUAGE_MODELS) for name in checkpoint.config.architectures or ())


def _head_tensors(checkpoint: Checkpoint) -> list[str]:
    """Returns the names of the tensors that may belong to a reward head.

    With Llama-style names, any tensor outside the backbone counts. With other names, only known head prefixes do.
    """
    if is_language_model(checkpoint) and (EMBEDDING not in checkpoint.shapes or "lm_head.bias" in checkpoint.shapes):
        return [name for name in checkpoint.shapes if name.startswith(("score.", "v_head.", "reward_head."))]
    return [name for name in checkpoint.shapes if not name.startswith("model.") and name != LM_HEAD]


def output_table(checkpoint: Checkpoint) -> str | None:
    """Returns the name of the LM head's weight, or None if it is missing or the logits are soft-capped."""
    config = checkpoint.config
    found = checkpoint.shapes
    table = EMBEDDING if LM_HEAD not in found and getattr(config, "tie_word_embeddings", False) else LM_HEAD
    return table if table in found and not getattr(config, "final_logit_softcapping", None) else None


def is_ported(checkpoint: Checkpoint) -> bool:
    """Returns whether we implement the checkpoint's custom class, so that its remote code is never run."""
    return any(name in _PORTED_CLASSES for name in checkpoint.config.architectures or ())


def find_scalar_head(checkpoint: Checkpoint, label: Label | None) -> Head:
    """Returns a scalar reward's head. Unlike `find_head`, it can return ArmoRM's, which is read at two positions."""
    if label is not None or not gating.is_gated(checkpoint):
        return find_head(checkpoint, label)
    objectives = find_head(checkpoint, 0)  # Also checks the shapes of the gate's tensors.

    def read(name: str) -> Tensor:
        return checkpoint.tensor(name).to(torch.float32, copy=True)

    weight = read(f"{gating.REGRESSION}.weight")
    return GatedHead(
        ((weight, None),),
        pad_id=objectives.pad_id,
        parts=tuple(label_names(checkpoint, len(weight))),
        tensors=objectives.tensors,
        gate=Head(tuple((read(f"{name}.weight"), read(f"{name}.bias")) for name in gating.gate_modules(checkpoint))),
        temperature=float(getattr(checkpoint.config, "gating_temperature", 10)),
        transform=read(gating.TRANSFORM) * read(gating.SCALE),
    )


def find_head(checkpoint: Checkpoint, label: Label | None, also_generates: bool = False) -> Head:
    """Returns a decoder's reward head. `also_generates` is for a model that writes a critique before it scores."""
    config = checkpoint.config
    found = checkpoint.shapes
    classes = config.architectures or ()
    if any("ProcessReward" in name for name in classes):
        raise checkpoint.error('is a process reward model, which scores each step; use kind = "process"')
    if gating.is_gated(checkpoint):
        return _objectives(checkpoint, label)
    openrlhf = openrlhf_head(checkpoint)
    value_head_tensors = sum(name.startswith("v_head.") for name in found)
    layouts = {
        "linear": [openrlhf or "score"],
        "value": ["v_head.summary"],
        "value MLP": [f"v_head.summary.{index}" for index in range(0, value_head_tensors, 2)],
        "MLP": ["score.0", "score.2"],  # Qwen2.5-Math and INF-ORM
        # Only a Critique-out-Loud (CLoud) model is known to use tanh between these two layers. Another model with the
        # same tensor names might use a different activation.
        "CLoud": ["reward_head.dense", "reward_head.out_proj"] if checkpoint.feedback_method or also_generates else [],
    }
    present = {name: modules for name, modules in layouts.items() if modules and f"{modules[0]}.weight" in found}
    if len(present) > 1:
        raise checkpoint.error(f"has several reward heads: {list_names([modules[0] for modules in present.values()])}")
    if not present:
        return _token_logit(checkpoint, label, also_generates)

    [(layout, modules)] = present.items()
    is_classifier = layout == "MLP" or (layout == "linear" and not openrlhf)
    linear_classes = ("ForSequenceClassification", "ForCausalLM") if also_generates else ("ForSequenceClassification",)
    known = _MLP_CLASSES if layout == "MLP" else linear_classes
    # A custom class may store tensors with the same names but compute something else with them.
    if is_classifier and (custom := [name for name in classes if not name.endswith(known)]):
        raise checkpoint.error(f"has {modules[0]}, but its class {custom[0]} is not a ...{known[0]}")
    head = read_layers(checkpoint, {name: name for name in found}, modules, label, has_bias=layout != "linear")
    activation = "tanh" if layout == "CLoud" else "relu"
    return replace(
        head,
        activation=activation,
        pad_id=getattr(checkpoint.text_config, "pad_token_id", None) if is_classifier else None,
    )


def find_encoder_head(
    checkpoint: Checkpoint, names: Mapping[str, str], modules: Sequence[str], label: Label | None
) -> Head:
    """Returns an encoder's classifier. `names` maps each canonical tensor name to the stored one."""
    if f"{modules[-1]}.weight" not in names:
        raise checkpoint.error(_IS_EMBEDDER)
    if others := [name for name in checkpoint.config.architectures or () if "SequenceClassification" not in name]:
        raise checkpoint.error(f"its class {others[0]} is not a ...ForSequenceClassification")
    if len(modules) == 2:
        return replace(read_layers(checkpoint, names, modules, label), activation="tanh")
    config = checkpoint.config
    dense, norm, classifier = modules
    width = checkpoint.config.hidden_size
    expected: Shapes = {f"{dense}.weight": (width, width), f"{norm}.weight": (width,)}
    expected |= {
        f"{name}.bias": (width,) for name, has in ((dense, config.classifier_bias), (norm, config.norm_bias)) if has
    }
    check_shapes(checkpoint, checkpoint.shapes, expected)
    tensors = {name: checkpoint.tensor(name).to(torch.float32, copy=True) for name in expected}
    first, second = (Head(((tensors[f"{name}.weight"], tensors.get(f"{name}.bias")),)) for name in (dense, norm))
    last = read_layers(checkpoint, names, [classifier], label)
    return NormedHead(
        last.layers,
        config.classifier_activation,
        parts=last.parts,
        tensors=last.tensors.union(expected),
        dense=first,
        norm=second,
        eps=config.norm_eps,
    )


def logit_head(checkpoint: Checkpoint, tokens: Sequence[Any], meaning: str) -> Head:
    """Returns a linear head that computes the logit of `tokens[0]`, minus that of `tokens[1]` if there is one.

    The head uses only those tokens' rows of the LM head, so the full logits are never computed.
    """
    if not all(type(token) is int and 0 <= token < checkpoint.text_config.vocab_size for token in tokens):
        raise checkpoint.error(f"its vocabulary lacks a token for {meaning}: {tokens}")
    if (name := output_table(checkpoint)) is None or _may_be_quantised(checkpoint, name):
        # The weights are filled in later, once transformers has loaded the model.
        return Head((), tokens=tuple(tokens))
    rows = checkpoint.tensor(name)[list(tokens)].to(torch.float32)
    return Head(((rows[:1] - rows[1:].sum(0), None),), tokens=tuple(tokens))


def _may_be_quantised(checkpoint: Checkpoint, name: str) -> bool:
    """Returns False only if the checkpoint's layout shows that this weight is stored as it is."""
    if not checkpoint.is_quantised:
        return False
    return bool(why_not_float8(checkpoint.config.quantization_config)) or scale_name(name) in checkpoint.shapes


def _objectives(checkpoint: Checkpoint, label: Label | None) -> Head:
    """Returns a linear head whose labels are ArmoRM's objectives. The gating MLP is not used."""
    head = read_layers(checkpoint, {name: name for name in checkpoint.shapes}, [gating.REGRESSION], label, False)
    gate = gating.gate_shapes(checkpoint, checkpoint.shapes[f"{gating.REGRESSION}.weight"][0])
    check_shapes(checkpoint, checkpoint.shapes, gate)
    return replace(head, pad_id=checkpoint.config.pad_token_id, tensors=head.tensors.union(gate))


def read_layers(
    checkpoint: Checkpoint, names: Mapping[str, str], modules: Sequence[str], label: Label | None, has_bias: bool = True
) -> Head:
    """Reads `modules` as a head's layers. `names` maps each canonical tensor name to the stored one."""
    found = {canonical: checkpoint.shapes[name] for canonical, name in names.items()}
    inputs = checkpoint.text_config.hidden_size
    expected: Shapes = {}
    for module in modules:
        outputs = (found.get(f"{module}.weight") or (1,))[0]
        expected |= {f"{module}.weight": (outputs, inputs), **({f"{module}.bias": (outputs,)} if has_bias else {})}
        inputs = outputs
    check_shapes(checkpoint, found, expected)
    tensors = {name: checkpoint.tensor(names[name]).to(torch.float32, copy=True) for name in expected}
    *hidden, (weight, bias) = ((tensors[f"{module}.weight"], tensors.get(f"{module}.bias")) for module in modules)
    mixing, parts = mix_labels(checkpoint, len(weight), label)
    last = (mixing @ weight.double()).float(), None if bias is None else (mixing @ bias.double()).float()
    return Head((*hidden, last), parts=parts, tensors=frozenset(expected))


def _token_logit(checkpoint: Checkpoint, label: Label | None, also_generates: bool) -> Head:
    """Returns a head that gives the logit of token 0, or refuses a checkpoint that has no reward head.

    Nemotron's reward models work that way. They are plain language models, which only their name tells apart.
    """
    if others := _head_tensors(checkpoint):
        raise checkpoint.error(f"has tensors that sidebranch does not know: {list_names(others)}")
    if (checkpoint.folder / "modules.json").is_file():
        raise checkpoint.error(_IS_EMBEDDER)
    if also_generates:
        raise checkpoint.error(f"has no reward head: neither {SCORE} nor reward_head; `sidebranch train` makes one")
    names = (published_name(checkpoint), str((checkpoint.read_json("config.json") or {}).get("_name_or_path")))
    is_nemotron = label is None and any(_NEMOTRON.search(Path(name).name) for name in names)
    if not (is_nemotron or label in (0, "0")):
        raise checkpoint.error(_NO_HEAD)
    return logit_head(checkpoint, [0], "its reward")


def detect_layout(checkpoint: Checkpoint) -> str | None:
    """Returns the name of a process reward model's layout, or None if it is not recognised.

    A process reward model that is stored as a plain language model, as RLHFlow's is, cannot be detected.
    """
    for name in checkpoint.config.architectures or ():
        if (
            name.endswith("ForTokenClassification")
            and checkpoint.shapes.get(f"{_token_head(checkpoint)}.weight", (0,))[0] == 2
        ):
            return "trl"
        if name in _PROCESS_CLASSES:
            return _PROCESS_CLASSES[name]
    return None


def _token_head(checkpoint: Checkpoint) -> str:
    return "classifier" if "classifier.weight" in checkpoint.shapes else "score"


def read_step_head(checkpoint: Checkpoint, layout: str) -> Head:
    modules, weights = _STEP_HEADS[layout]
    found = checkpoint.shapes
    modules = [_token_head(checkpoint)] if layout == "trl" else modules
    if found.get(f"{modules[-1]}.weight", (0,))[0] != len(weights):
        raise checkpoint.error(f"has no {modules[-1]} with {len(weights)} output(s), which the {layout} layout needs")
    has_bias = layout != "trl" or f"{modules[0]}.bias" in found
    return read_layers(checkpoint, {name: name for name in found}, modules, weights, has_bias).score_only()
