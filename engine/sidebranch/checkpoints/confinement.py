"""Stops an untrusted model folder from making a library read files outside that folder.

Several of a folder's JSON files name other files, and transformers opens those names as they are. So each name is
checked here before any library reads the folder.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from sidebranch.errors import ModelError

# Files that identify a model's folder. config.json is not one, since any program may have such a file.
_MODEL_MARKERS = ("adapter_config.json", "tokenizer*.json", "*.safetensors", "pytorch_model*.bin")
# Files that are read as free text. A symlink among them could expose any file on the machine, whereas a symlinked
# weight or JSON file must at least parse in its format.
_FREE_TEXT = ("*.jinja", "*.txt", "additional_chat_templates/*")
# The hub's cache, DVC and git-annex link to files named by their content hash. Such links are safe to follow, since
# nobody can guess the name without already having the file.
_CONTENT_HASH = re.compile(r"(\w+-s\d+--)?[0-9a-f]{30,}(\.\w+)*")
_PATH_KEY = re.compile(r"vocab|merges|init_inputs|.*_(file|path|dir)")
_UNREAD_KEYS = ("name_or_path", "_name_or_path", "special_tokens_map_file")  # Stale paths that nothing opens.
_VOCABULARY_AS_PATH = re.compile(rb'"(vocab|merges)"\s*:\s*"')


def is_model_folder(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _MODEL_MARKERS)


def check_inside(folder: Path, path: str | Path, named_by: str) -> None:
    """Raises if a path leads outside the folder.

    A symlink may point outside only to a file named by its content hash, or into another model's folder.
    """
    root = Path(os.path.abspath(folder))
    wanted = Path(os.path.abspath(folder / path))
    target = wanted.resolve()
    is_models_file = (
        target.match("models--*/blobs/*")
        or _CONTENT_HASH.fullmatch(target.name)
        or is_model_folder(target if target.is_dir() else target.parent)
    )
    if not wanted.is_relative_to(root) or not (target.is_relative_to(root.resolve()) or is_models_file):
        raise _refusal(named_by, target)


def check_name(name: object, named_by: str) -> None:
    """Refuses a file name that is absolute, or that climbs out of its folder."""
    if isinstance(name, str) and (PurePath(name).is_absolute() or ".." in PurePath(name).parts):
        raise _refusal(named_by, name)


def check_folder(folder: Path) -> None:
    """Refuses a folder whose files would make a library open a file elsewhere."""
    for file in (file for pattern in _FREE_TEXT for file in folder.glob(pattern)):
        check_inside(folder, file.relative_to(folder), file.name)
    for index in folder.glob("*.index.json"):
        for name in set(_strings(_read(index).get("weight_map"))):
            check_name(name, index.name)

    config = _read(folder / "config.json")
    tokenizer = _read(folder / "tokenizer_config.json")
    for name in _strings([config.get("configuration_files"), config.get("transformers_weights")]):
        check_name(name, "config.json")
    for name in _strings([tokenizer.get("fast_tokenizer_files"), tokenizer.get("gguf_file")]):
        check_name(name, "tokenizer_config.json")
    for key in filter(_PATH_KEY.fullmatch, tokenizer.keys() - _UNREAD_KEYS):
        for path in _strings(tokenizer[key]):  # Published files often hold paths of their author's machine.
            is_in_folder = PurePath(path).name == path and (folder / path).exists()
            if os.path.exists(path) and not is_in_folder:
                check_inside(folder, os.path.abspath(path), f"{key} in tokenizer_config.json")
    if (file := folder / "tokenizer.json").is_file() and _VOCABULARY_AS_PATH.search(file.read_bytes()):
        raise ModelError("tokenizer.json names a file in place of its vocabulary")


def _read(file: Path) -> dict[str, Any]:
    """Reads a JSON object, or returns {} for a missing or damaged file, which the library will report later."""
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(value := json.loads(file.read_bytes()), dict):
            return value
    return {}


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _refusal(named_by: str, path: object) -> ModelError:
    return ModelError(
        f"{named_by} leads to {path}, which is outside the model's folder; copy it in, or if you trust the folder, "
        "pass --trust-remote-code (trust_remote_code=True)"
    )
