"""Reads the files in which sentence-transformers describes a model's modules, for embedders and rerankers."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sidebranch.checkpoints.checkpoint import Checkpoint

_TRANSFORMER_FILES = (
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
    "sentence_xlm-roberta_config.json",
    "sentence_distilbert_config.json",
    "sentence_camembert_config.json",
    "sentence_albert_config.json",
    "sentence_xlnet_config.json",
)
_PASSED_ON = (
    *("model_args", "model_kwargs", "config_args", "config_kwargs", "tokenizer_args", "processor_kwargs"),
    "tokenizer_name_or_path",
)


def read_transformer_options(checkpoint: Checkpoint) -> dict[str, Any]:
    return next(filter(None, map(checkpoint.read_json, _TRANSFORMER_FILES)), {})


def read_module_config(checkpoint: Checkpoint, module: dict[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] | None = checkpoint.read_json(name := f"{module['path']}/config.json")
    if config is None:
        raise checkpoint.error(f"has no {name}, which modules.json names")
    return config


def default_prompt(general: dict[str, Any]) -> str:
    """Returns the prompt that config_sentence_transformers.json names as its default, or an empty one."""
    name = general.get("default_prompt_name")
    return (general["prompts"][name] or "") if name else ""


def module_kinds(modules: Iterable[dict[str, Any]]) -> list[str]:
    classes = [module["type"] for module in modules]
    return [name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name for name in classes]


def check_is_confined(checkpoint: Checkpoint) -> None:
    """Refuses a folder that would have sentence-transformers import code, or pass its own arguments to transformers."""
    if checkpoint.trust_remote_code:
        return
    with checkpoint.reading("its sentence-transformers files"):
        modules = checkpoint.read_json("modules.json") or [{"type": "sentence_transformers.Transformer", "path": ""}]
        for module, kind in zip(modules, module_kinds(modules), strict=True):
            if (path := Path(module["path"])).is_absolute() or ".." in path.parts:
                raise checkpoint.error(f"its modules.json names {path}, which is outside its folder")
            # A router holds further modules, which are not looked into.
            is_unknown = not module["type"].startswith("sentence_transformers.") or kind in ("Router", "Asym")
            files = [(path / name).as_posix() for name in _TRANSFORMER_FILES if kind.endswith("Transformer")]
            options: dict[str, Any] = next(filter(None, map(checkpoint.read_json, files)), {})
            for named in [module["type"]] * is_unknown + [key for key in _PASSED_ON if options.get(key)]:
                raise checkpoint.error(
                    f"needs {named}; if you trust it, pass --trust-remote-code (trust_remote_code=True)"
                )
