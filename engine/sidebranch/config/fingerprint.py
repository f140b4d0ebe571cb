"""A digest of all that a reward's scores depend on, so that a job is never resumed with another reward.

Resume files store the fingerprint. Any change to what is hashed must increase the version in `_FORM`, so that
`--resume` compares scores instead of fingerprints.
"""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from sidebranch.config.options import LOCAL_OPTIONS, Options

_FORM = "v3-"  # The fingerprint format's version prefix. Version 1 had none.
_MODEL_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py", ".safetensors", ".bin")
# The third pattern matches sentence-transformers' modules, such as 2_Dense.
_MODEL_PATTERNS = ("*", "*_Pooling/*", "*[0-9]_[A-Z]*/**/*", "additional_chat_templates/*")
_SAMPLED_BLOCKS = 1024
_BLOCK_BYTES = 1 << 14
# A larger file is identified by its size and modification time, since reading all the weights would take longer than
# many jobs do.
_LARGEST_READ = 64 << 20


def fingerprint(settings: object, options: Options, sources: Sequence[Path], parts: Sequence[str] = ()) -> str:
    """Hashes the settings, the options that affect scores, the files, and the fingerprints of any summed rewards."""
    digest = hashlib.sha256(repr((settings, _scoring_options(options), list(parts))).encode(errors="replace"))
    for source in sources:
        if _is_from_hub(source):  # The path names a commit, and more files may be downloaded later.
            digest.update(bytes(source))
            continue
        for file in sorted(_files_in(source)):
            digest.update(_identify(file))
    return _FORM + digest.hexdigest()


def clients_fingerprint(served: str, tools: object) -> str:
    """Returns a client's fingerprint: the server's, `served`, combined with any tools that the client adds to rows."""
    return fingerprint(tools, Options(), [], [served]) if tools else served


def has_older_form(stored: str) -> bool:
    """Returns whether an earlier release made the fingerprint, which therefore cannot be compared with a new one."""
    return not stored.startswith(_FORM)


def files_digest(sources: Sequence[Path], parts: Sequence[str] = ()) -> str:
    """Hashes the files' content, so that an unpickled reward can tell whether they have changed.

    The hash is the same on any machine.
    """
    digest = hashlib.sha256("".join(parts).encode())
    for source in sources:
        if _is_from_hub(source):
            digest.update(bytes(source.relative_to(HF_HUB_CACHE)))
            continue
        for file in sorted({*_files_in(source), *source.glob("reward.toml")}):
            digest.update(_sample(file))
    return digest.hexdigest()


def weights_stamp(sources: Sequence[Path]) -> list[tuple[Path, int, int, int]]:
    """Returns a value that changes if a model's weights or config are written or replaced. No weight is read."""
    stamp = []
    for source in sources:
        if _is_from_hub(source):  # A commit's files never change, though more may be downloaded.
            continue
        for file in sorted(_files_in(source)):
            if file.name.endswith((".safetensors", ".bin", ".index.json", "config.json")):
                with suppress(FileNotFoundError):  # A file that is being replaced is left out, which is a change too.
                    status = file.stat()
                    stamp.append((file, status.st_ino, status.st_size, status.st_mtime_ns))
    return stamp


def _scoring_options(options: Options) -> dict[str, object]:
    """Returns the options that affect scores and differ from their defaults.

    Defaults are left out so that adding a new option changes no stored fingerprint.
    """
    return {
        name: getattr(options, name)
        for name in sorted(LOCAL_OPTIONS)
        if LOCAL_OPTIONS[name].affects_scores and repr(getattr(options, name)) != repr(getattr(type(options), name))
    }


def _is_from_hub(source: Path) -> bool:
    """Returns whether the path lies in a repository of the hub's cache. Users keep their own models beside those."""
    parts = source.relative_to(HF_HUB_CACHE).parts if source.is_relative_to(HF_HUB_CACHE) else ()
    return len(parts) > 2 and "--" in parts[0] and parts[1] in ("snapshots", "blobs")


def _files_in(source: Path) -> set[Path]:
    """Returns the files in a model's folder that can affect its scores. If `source` is a file, returns just that."""
    if not source.is_dir():
        return {source}
    files = {file for pattern in _MODEL_PATTERNS for file in source.glob(pattern)}
    with suppress(OSError, ValueError, KeyError, TypeError):  # Few folders have a config that names their weights.
        weights = source / json.loads((source / "config.json").read_bytes())["transformers_weights"]
        files.update(weights.parent.glob("*"))
    return {file for file in files if file.suffix in _MODEL_SUFFIXES}


def _identify(file: Path) -> bytes:
    status = file.stat()
    return file.read_bytes() if status.st_size <= _LARGEST_READ else f"{status.st_size} {status.st_mtime_ns}".encode()


def _sample(file: Path) -> bytes:
    """Returns a small file's bytes, or a large file's size and evenly spaced blocks."""
    if (size := file.stat().st_size) <= _SAMPLED_BLOCKS * _BLOCK_BYTES:
        return file.read_bytes()
    with file.open("rb", buffering=0) as stream:
        starts = range(0, size, size // _SAMPLED_BLOCKS)
        return b"%d" % size + b"".join(stream.read(_BLOCK_BYTES) for _ in map(stream.seek, starts))
