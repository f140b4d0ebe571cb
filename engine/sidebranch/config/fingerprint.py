"""A digest of all that a reward's scores depend on, so that a job is never resumed with another reward.

Resume files store it, so the digest of an unchanged reward must stay the same in every release.
"""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from sidebranch.config.options import LOCAL_OPTIONS, Options

_MODEL_FILES = (".json", ".jinja", ".txt", ".model", ".py", ".safetensors", ".bin")
_VERSION_1_PATTERNS = ("*", "*_Pooling/*")
_LATER_PATTERNS = ("*[0-9]_[A-Z]*/**/*", "additional_chat_templates/*")  # The first has modules such as 2_Dense.
_SAMPLED_BLOCKS, _BLOCK_BYTES = 1024, 1 << 14
_LARGEST_READ = 64 << 20  # Reading every weight again would take longer than many a job.
# This text is part of format version 1. An option that it lacks counts only where it differs from its default.
_VERSION_1_OPTIONS = (
    "Options(reference={reference!r}, device='', dtype='', backend='', max_length={max_length!r}, "
    "overflow={overflow!r}, memory_limit=None, streams=True, graphs=True, revision={revision!r}, "
    "chat_template={chat_template!r}, templated={templated!r}, label={label!r}, "
    "trust_remote_code={trust_remote_code!r})"
)


def fingerprint(settings: object, options: Options, sources: Sequence[Path], parts: Sequence[str] = ()) -> str:
    """Digests the settings, the options that affect scores, the files, and the fingerprints of a sum's parts.

    If there are files that format version 1 did not count, their digest follows a hyphen.
    """
    description = f"({settings!r}, {_describe(options)}, {list(map(as_in_version_1, parts))!r})"
    digest = hashlib.sha256(description.encode(errors="replace"))
    later = hashlib.sha256("".join(part.partition("-")[2] for part in parts).encode())
    for source in sources:
        if source.is_relative_to(HF_HUB_CACHE):  # Its path names a commit, and more of its files may come later.
            digest.update(bytes(source))
            continue
        counted = _model_files(source, _VERSION_1_PATTERNS) if source.is_dir() else [source]
        for file in counted:
            digest.update(_identify(file))
        for file in sorted(_later_files(source).difference(counted)):
            later.update(_identify(file))
    has_later = later.digest() != hashlib.sha256().digest()
    return digest.hexdigest() + f"-{later.hexdigest()}" * has_later


def clients_fingerprint(served: str, tools: object) -> str:
    """A client's scores depend on its server's reward, and on the tools that the client adds to each row."""
    return hashlib.sha256(f"{served} {tools!r}".encode(errors="replace")).hexdigest() if tools else served


def files_digest(sources: Sequence[Path], parts: Sequence[str] = ()) -> str:
    """Digests what the files hold, alike on any machine, so that a pickle can tell whether they have changed."""
    digest = hashlib.sha256("".join(parts).encode())
    for source in sources:
        if source.is_relative_to(HF_HUB_CACHE):
            digest.update(bytes(source.relative_to(HF_HUB_CACHE)))
            continue
        files = {*_model_files(source, _VERSION_1_PATTERNS), *_later_files(source), *source.glob("reward.toml")}
        for file in sorted(files) if source.is_dir() else [source]:
            digest.update(_sample(file))
    return digest.hexdigest()


def _sample(file: Path) -> bytes:
    """Returns a small file's bytes, and of a large one its size and evenly spaced blocks."""
    if (size := file.stat().st_size) <= _SAMPLED_BLOCKS * _BLOCK_BYTES:
        return file.read_bytes()
    with file.open("rb", buffering=0) as stream:
        starts = range(0, size, size // _SAMPLED_BLOCKS)
        return b"%d" % size + b"".join(stream.read(_BLOCK_BYTES) for _ in map(stream.seek, starts))


def as_in_version_1(fingerprint: str) -> str:
    """Returns the fingerprint that the first release stored for the same reward."""
    return fingerprint.partition("-")[0]


def _model_files(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return sorted(file for pattern in patterns for file in folder.glob(pattern) if file.suffix in _MODEL_FILES)


def _later_files(folder: Path) -> set[Path]:
    files = {*_model_files(folder, _LATER_PATTERNS), *folder.glob("*.tiktoken")}
    with suppress(OSError, ValueError, KeyError, TypeError):  # Few folders have a config that names their weights.
        named = folder / json.loads((folder / "config.json").read_bytes())["transformers_weights"]
        files.update(_model_files(named.parent, ["*"]))
    return files


def _identify(file: Path) -> bytes:
    status = file.stat()
    return file.read_bytes() if status.st_size <= _LARGEST_READ else f"{status.st_size} {status.st_mtime_ns}".encode()


def _describe(options: Options) -> str:
    values = {name: getattr(options, name) for name, declared in LOCAL_OPTIONS.items() if declared.affects_scores}
    later = [
        f" {name}={value!r}"
        for name, value in sorted(values.items())
        if f"{{{name}!r}}" not in _VERSION_1_OPTIONS and value != getattr(type(options), name)
    ]
    return _VERSION_1_OPTIONS.format(**values) + "".join(later)
