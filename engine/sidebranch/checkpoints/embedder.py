"""Reads the files that sentence-transformers saves: a model's modules, pooling, prompts and length limit."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.errors import UnsupportedError

_OLD_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_lasttoken": "lasttoken",
}
# A model is refused if it sets an option that is not listed below, since we would not compute its effect.
_SUPPORTED_OPTIONS = ("max_seq_length", "do_lower_case", "unpad_inputs", "modality_config")
_ALLOWED_VALUES = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
}
_FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}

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


@dataclass(frozen=True)
class Embedder:
    pooling: str  # mean, cls or lasttoken
    pools_prompt: bool
    max_length: int
    lower_case: bool
    prompts: dict[str, str]
    default_prompt: str
    message_format: str | None  # "flat" or "structured" if texts go through the chat template, or else None.


def read_embedder(checkpoint: Checkpoint, shares_prefixes: bool) -> Embedder:
    """Reads how the model embeds a text. A decoder (`shares_prefixes`) supports only last-token pooling."""
    modules = checkpoint.read_json("modules.json")
    general = checkpoint.read_json("config_sentence_transformers.json")
    transformer = read_transformer_options(checkpoint)
    tokenizer_limit = checkpoint.tokenizer.model_max_length
    with checkpoint.reading("its sentence-transformers files"):
        general = general or {}
        pooling = _read_pooling(checkpoint, modules)
        unsupported = [
            key
            for key in transformer
            if transformer[key] and key not in _SUPPORTED_OPTIONS and transformer[key] != _ALLOWED_VALUES.get(key)
        ]
        if unsupported := unsupported or [key for key in ["truncate_dim"] if general.get(key)]:
            raise UnsupportedError(f"its sentence-transformers option {unsupported[0]} is not supported")
        modes = _pooling_modes(pooling)
        message_format = _read_message_format(transformer)
        if modes not in ([["lasttoken"]] if shares_prefixes else [["mean"], ["cls"], ["lasttoken"]]):
            supported = "lasttoken, for a decoder" if shares_prefixes else "mean, cls and lasttoken"
            raise UnsupportedError(f"pooling by {' and '.join(modes)} is not supported; only by {supported}")
        return Embedder(
            pooling=modes[0],
            pools_prompt=bool(message_format) or pooling.get("include_prompt", True),
            max_length=int(transformer.get("max_seq_length") or tokenizer_limit),
            lower_case=bool(transformer.get("do_lower_case")),
            prompts=general.get("prompts") or {},
            default_prompt=default_prompt(general),
            message_format=message_format,
        )


def _read_message_format(transformer: dict[str, Any]) -> str | None:
    """Returns the format of sentence-transformers' `message` modality, or None if the model lacks that modality.

    A model that has it passes even plain text through its chat template.
    """
    modalities = transformer.get("modality_config") or {"text": _FORWARD}
    if "message" not in modalities and modalities.get("text") == _FORWARD:
        return None
    for message_format in ("flat", "structured"):
        if modalities.get("message") == {**_FORWARD, "format": message_format}:
            return message_format
    raise UnsupportedError("its sentence-transformers option modality_config is not supported")


def _read_pooling(checkpoint: Checkpoint, modules: list[dict[str, Any]] | None) -> dict[str, Any]:
    if modules is None:  # Use sentence-transformers' default pooling for a plain model.
        is_causal = (checkpoint.config.architectures or [""])[0].endswith("ForCausalLM")
        return {"pooling_mode": "lasttoken" if is_causal else "mean"}
    kinds = module_kinds(modules)
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise UnsupportedError(f"its modules are {', '.join(kinds)}; only Transformer, Pooling, Normalize is supported")
    return read_module_config(checkpoint, modules[1])


def _pooling_modes(pooling: dict[str, Any]) -> list[str]:
    if (modes := pooling.get("pooling_mode")) is None:
        modes = [_OLD_POOLING_KEYS.get(key, key) for key in pooling if key.startswith("pooling_mode_") and pooling[key]]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    # Embeddings are normalised, so dividing the sum by the length or by its square root gives the same vector.
    return ["mean" if mode.endswith("mean_sqrt_len_tokens") else mode for mode in modes]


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
            # Router and Asym modules contain further modules, which are not checked here, so they count as untrusted.
            is_unknown = not module["type"].startswith("sentence_transformers.") or kind in ("Router", "Asym")
            files = [(path / name).as_posix() for name in _TRANSFORMER_FILES if kind.endswith("Transformer")]
            options: dict[str, Any] = next(filter(None, map(checkpoint.read_json, files)), {})
            untrusted = [module["type"]] if is_unknown else [key for key in _PASSED_ON if options.get(key)]
            if untrusted:
                raise checkpoint.error(
                    f"needs {untrusted[0]}; if you trust it, pass --trust-remote-code (trust_remote_code=True)"
                )
