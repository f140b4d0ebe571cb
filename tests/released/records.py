"""Reads a release's records, lays its files out for use, and compares its values with today's."""

import hashlib
import json
import os
import shutil
from pathlib import Path

V1 = Path(__file__).with_name("v1")
ROOT = "<root>"  # stands for the folder that the files lie in
COMMIT = "0123456789abcdef0123456789abcdef01234567"
TOLERANCE = 1e-5
_TYPES = {"<flag>": (bool,), "<number>": (int, float), "<text>": (str,)}


def read(name):
    return json.loads((V1 / f"{name}.json").read_bytes())


def lay_out(root):
    """Copies the stored files, since some of them name the folder that they lie in."""
    shutil.copytree(V1 / "files", root, dirs_exist_ok=True)
    for file in root.glob("trained/*/adapter_config.json"):
        file.write_bytes(file.read_bytes().replace(ROOT.encode(), bytes(root)))
    add_derived(root)
    return root


def add_derived(root):
    """Makes a hub cache, and a model with a file so large that it counts by its size and time."""
    for name in ("scalar", "lm"):
        repository = root / f"hub/models--tiny--{name}"
        shutil.copytree(root / "models" / name, repository / "snapshots" / COMMIT)
        (repository / "refs").mkdir()
        (repository / "refs" / {"scalar": "first", "lm": "main"}[name]).write_text(COMMIT)
    large = shutil.copytree(root / "models/scalar", root / "large") / "optimizer.bin"
    with large.open("wb") as file:
        file.truncate(65 << 20)
    os.utime(large, (1_700_000_000, 1_700_000_000))


def hub_environment(root):
    return os.environ | {"HF_HUB_CACHE": str(root / "hub"), "HF_HUB_OFFLINE": "1"}


def rehash(hashed, root):
    """Gives the fingerprint that the release would have written for files in `root`."""
    text = hashed["text"].replace(ROOT, str(root))
    for index, part in enumerate(hashed["parts"]):
        text = text.replace(f"<part {index}>", rehash(part, root))
    digest = hashlib.sha256(text.encode())
    for piece in hashed["then"]:
        is_file = "file" in piece
        digest.update(
            (root / piece["file"]).read_bytes() if is_file else piece["text"].replace(ROOT, str(root)).encode()
        )
    return digest.hexdigest()


def loosened(value, keys=None):
    """Keeps only the type of whatever lies under these keys, or with no keys, of every value."""
    if isinstance(value, dict):
        return {key: loosened(item, None if keys is None or key in keys else keys) for key, item in value.items()}
    if isinstance(value, list):
        return [loosened(item, keys) for item in value]
    if keys is not None or value is None:
        return value
    return next(name for name, types in _TYPES.items() if type(value) in types)


def differences(released, today, place=""):
    """Yields all that `today` lacks or has changed. It may have more keys."""
    if isinstance(released, dict) and isinstance(today, dict):
        for key, value in released.items():
            # `weakest` is now measured from each branch's usual contribution, where there is one: see the changelog.
            if key == "weakest" and key in today and today.get("relative"):
                continue
            yield from differences(value, today[key], f"{place}.{key}") if key in today else [f"{place}.{key} is gone"]
    elif isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        for index, pair in enumerate(zip(released, today, strict=True)):
            yield from differences(*pair, f"{place}[{index}]")
    elif not _is_same(released, today):
        yield f"{place} was {released!r}, and is {today!r}"


def _is_same(released, today):
    if isinstance(released, str) and released in _TYPES:
        return type(today) in _TYPES[released]
    if isinstance(released, float):
        return type(today) in (int, float) and abs(released - today) <= TOLERANCE
    return type(released) is type(today) and released == today


def assert_kept(released, today):
    found = list(differences(released, json.loads(json.dumps(today))))
    assert not found, "\n".join(found[:20])
