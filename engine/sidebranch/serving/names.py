"""The names of a server's rewards: how `--model NAME=MODEL` gives them, and how a request picks one."""

import os
import re
from collections.abc import Collection, Sequence

from starlette.exceptions import HTTPException

from sidebranch.api.several import UNNAMED
from sidebranch.config.recipe import is_url
from sidebranch.errors import InputError

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
# The first segments of the routes. A reward of such a name would hide them.
ROUTE_NAMES = (
    *("v1", "v2", "score", "get_reward", "classify", "pooling", "rerank", "generate", "inference"),
    *("health", "metrics", "docs", "openapi.json"),
)


def read_models(values: Sequence[str]) -> dict[str, str]:
    """Returns the models of the `--model` flags, by name."""
    models: dict[str, str] = {}
    for value in values:
        name, model = _split(value)
        if name == UNNAMED and len(values) > 1:
            raise InputError(f"--model is given {len(values)} times, so each must be NAME=MODEL; {value!r} has no name")
        if name in models:
            raise InputError(f"--model gives the name {name!r} twice")
        models[name] = model
    return models


def _split(value: str) -> tuple[str, str]:
    if "=" not in value or is_url(value) or os.path.exists(os.path.expanduser(value)):
        return UNNAMED, value
    name, _, model = value.partition("=")
    if not (_NAME.fullmatch(name) and model):
        rule = "NAME is a letter or digit, followed by any of those, '.', '_' and '-'"
        raise InputError(f"--model {value!r} is neither a path that exists nor NAME=MODEL, where {rule}")
    if name in ROUTE_NAMES:
        raise InputError(f"--model cannot give the name {name!r}, since /{name} belongs to the server's routes")
    return name, model


def pick(body: object, names: Collection[str]) -> str:
    """Returns the reward that a request's `model` names."""
    name = body.get("model") if isinstance(body, dict) else None
    if isinstance(name, str) and name in names:
        return name
    cause = f"no reward is named {name[:100]!r}" if isinstance(name, str) else "the request names no reward"
    raise HTTPException(404, f"{cause}; set model, or start the path with /NAME. The names are {', '.join(names)}")
