"""Writes the output folder of a training run.

The folder is self-contained and can be moved. Only with `standalone=False` does it refer to a local base model by its
path.
"""

import copy
import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import peft
import tomlkit
from huggingface_hub import save_torch_state_dict
from safetensors.torch import save_file

from sidebranch.checkpoints.adapters import CONFIG, WEIGHTS
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.folder import STORED_RECIPE, VALUE_HEAD
from sidebranch.checkpoints.inputs import find_input_format
from sidebranch.checkpoints.merged import MergedCheckpoint
from sidebranch.checkpoints.origins import is_from_openrlhf
from sidebranch.checkpoints.tensors import LM_HEAD, SCORE
from sidebranch.config.recipe import FORMAT_VERSION, Recipe
from sidebranch.errors import InputError, ModelError
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.structural.reader import BranchReader
from sidebranch.text.variables import check_variables
from sidebranch.training.learner import Learner


def write_recipe(folder: Path, kind: str, setup: Setup, settings: Mapping[str, Any]) -> None:
    """Writes reward.toml, the config file that `load` reads from a trained model's folder.

    The device and the handling of long inputs are left out, since the user chooses those when loading.
    """
    table = {"format_version": FORMAT_VERSION, "kind": kind, "model": ".", **stored_options(setup), **settings}
    (folder / STORED_RECIPE).write_text(tomlkit.dumps(table), encoding="utf-8")


def stored_options(setup: Setup) -> dict[str, Any]:
    """Returns the options that affect how chats are rendered. They are saved, so that inference matches training."""
    options = setup.options
    variables = dict(check_variables(setup.options.chat_template_kwargs))
    try:
        tomlkit.dumps(variables)
    except (TypeError, ValueError):
        raise InputError(
            "chat_template_kwargs holds a value, such as a null, that the result's TOML recipe cannot store; "
            "give it in each record's chat_template_kwargs instead"
        ) from None
    reasoning = options.reasoning != "keep" and options.reasoning
    # Store the tool schemas as a JSON string, since TOML has no null and would reorder their keys.
    tools = options.tools and json.dumps(options.tools)
    given = {"templated": options.templated, "reasoning": reasoning, "chat_template_kwargs": variables, "tools": tools}
    return {name: value for name, value in given.items() if value}


def can_be_base(checkpoint: Checkpoint, has_score: bool) -> bool:
    """Returns whether PEFT could load the checkpoint as the base model of an adapter that is trained here."""
    known = {LM_HEAD}
    if has_score and checkpoint.shapes.get(SCORE, (1,))[0] == 1:
        known.add(SCORE)
    is_plain = all(name.startswith("model.") or name in known for name in checkpoint.shapes)
    is_wrapped = isinstance(checkpoint, MergedCheckpoint) or checkpoint.feedback_method
    is_openrlhf = hasattr(checkpoint.config, "value_head_prefix") or is_from_openrlhf(checkpoint)
    return is_plain and not is_wrapped and not is_openrlhf and not checkpoint.config.sub_configs


def save_learner(learner: Learner, setup: Setup, folder: Path, standalone: bool) -> None:
    """Saves the model, its head and its tokenizer. With `standalone`, any LoRA is merged into the weights."""
    model = learner.model
    if isinstance(model, peft.PeftModel) and not standalone:
        save_adapter(model, folder, setup.checkpoint)
    else:
        if isinstance(model, peft.PeftModel):
            model = model.cpu().float().merge_and_unload()  # In 16 bits, a small update would round away.
        model.save_pretrained(folder)
        _save_eos_tokens(setup.checkpoint, folder)
    if learner.critique_head:
        save_file(learner.critique_head.state_dict(prefix="reward_head."), folder / VALUE_HEAD)
    _save_tokenizer(setup.checkpoint, folder, setup.options.chat_template)


def save_adapter(model: Any, folder: Path, base: Checkpoint | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config = copy.copy(model.active_peft_config)
    location = base.location if base else {}
    config.base_model_name_or_path = location.get("pretrained_model_name_or_path")
    config.revision = location.get("revision")
    config.inference_mode = True
    config.save_pretrained(folder)
    save_file(peft.get_peft_model_state_dict(model, save_embedding_layers=False), folder / WEIGHTS)


def store_model(
    checkpoint: Checkpoint, folder: Path, subfolder: str, standalone: bool | None, chat_template: str | None = None
) -> tuple[str, str | None]:
    """Returns the (name, revision) by which the config in the output `folder` refers to a model that was not trained.

    The model is first copied to `subfolder` if `standalone` is true, or if it is None and the model is a local folder.
    """
    if not (checkpoint.is_local if standalone is None else standalone):
        return checkpoint.location["pretrained_model_name_or_path"], checkpoint.location.get("revision")
    try:
        checkpoint.check_adapted_tensors()
    except ModelError as error:
        raise ModelError(f"{error}, so it cannot be copied; run again with --no-standalone") from None
    (copied := folder / subfolder).mkdir(exist_ok=True)
    save_torch_state_dict({name: checkpoint.tensor(name).contiguous() for name in checkpoint.shapes}, copied)
    config = copy.deepcopy(checkpoint.config)
    vars(config).pop("transformers_weights", None)
    # `value_head_prefix` in a config marks an OpenRLHF model, unless training_args.bin shows that TRL trained it
    # further. That file is not copied, so in that case drop the key, or the copy would be mistaken for an OpenRLHF
    # model.
    if not is_from_openrlhf(checkpoint):
        vars(config).pop("value_head_prefix", None)
    if checkpoint.feedback_method:
        config.feedback_method = checkpoint.feedback_method
    config.save_pretrained(copied)
    _save_eos_tokens(checkpoint, copied)
    _save_tokenizer(checkpoint, copied, chat_template)
    return subfolder, None


def store_branches(reader: BranchReader, recipe: Recipe, folder: Path, adapters: Mapping[str, Path]) -> dict[str, Any]:
    """Copies the files that the side branches (analysis prompts) need to `folder`, and returns their config settings.

    The files are each branch's LoRA, and the `knowledge` file of passages for retrieval. `adapters` maps a branch's
    name to a newly trained LoRA, which replaces its old one.
    """
    settings: dict[str, Any] = {"branches": reader.names, **asdict(reader.writer.sampling_params)}
    if knowledge := recipe.settings.get("knowledge"):
        (folder / "knowledge").mkdir()
        settings["knowledge"] = f"knowledge/{knowledge.name}"
        shutil.copyfile(knowledge, folder / settings["knowledge"])
    tables: dict[str, dict[str, Any]] = {}
    for branch in reader.writer.branches:
        tables[branch.name] = {"instruction": branch.instruction, "retrieve": branch.retrieve and bool(knowledge)}
        if adapter := adapters.get(branch.name, branch.adapter):
            tables[branch.name]["adapter"] = f"adapters/{branch.name}"
            _copy_adapter(adapter, folder / "adapters" / branch.name)
    return settings | {"layout": asdict(reader.layout), "branch": tables}


def _copy_adapter(source: Path, folder: Path) -> None:
    """Copies a LoRA without its base model's path, which could go stale. The saved reward.toml names the base."""
    folder.mkdir(parents=True)
    shutil.copyfile(source / WEIGHTS, folder / WEIGHTS)
    config = json.loads((source / CONFIG).read_bytes()) | {"base_model_name_or_path": None}
    (folder / CONFIG).write_text(json.dumps(config, indent=2))


def _save_eos_tokens(checkpoint: Checkpoint, folder: Path) -> None:
    file = folder / "generation_config.json"
    file.write_text(json.dumps({"eos_token_id": sorted(checkpoint.eos_tokens) or None}))


def _save_tokenizer(checkpoint: Checkpoint, folder: Path, chat_template: str | None) -> None:
    tokenizer = copy.deepcopy(checkpoint.tokenizer)
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    find_input_format(checkpoint, bool(chat_template)).save(folder)
