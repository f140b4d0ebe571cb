"""GRPO's group-relative advantages."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sidebranch.errors import InputError

_EPSILON = 1e-4  # the same as TRL's


def advantages(scores: Sequence[float] | NDArray[Any], groups: Iterable[Any]) -> NDArray[np.float32]:
    """Returns (score - its group's mean) ÷ (the group's sample standard deviation + 1e-4), or 0 in a group of one.

    `groups` has one label for each score, such as its prompt. A group's members need not be neighbours.
    """
    try:
        values = np.array(_as_list(scores, "scores"), np.float64)
    except (TypeError, ValueError):
        raise InputError("scores must be a list of numbers") from None
    numbers: dict[Any, int] = {}
    labels = map(_as_key, _as_list(groups, "groups"))
    group = np.array([numbers.setdefault(label, len(numbers)) for label in labels], np.int64)
    if values.shape != group.shape:
        raise InputError(
            f"groups must have one label for each score, but has {len(group)} for the shape {values.shape}"
        )
    if not np.isfinite(values).all():
        raise InputError(f"score {np.isfinite(values).argmin()} is not a finite number")
    sizes = np.bincount(group)
    centred = values - (np.bincount(group, values) / sizes)[group]
    deviations = np.sqrt(np.bincount(group, centred**2) / np.maximum(sizes - 1, 1))
    result: NDArray[np.float32] = (centred / (deviations[group] + _EPSILON)).astype(np.float32)
    return result


def _as_key(label: Any) -> Any:
    """Returns a hashable key for a group's label. Equal dicts in any order, equal tensors, and NaNs share a key."""
    label = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(label, float) and math.isnan(label):
        return math.nan
    if isinstance(label, Mapping):
        return frozenset((name, _as_key(value)) for name, value in label.items())
    if isinstance(label, list | tuple):
        return tuple(map(_as_key, label))
    return label if isinstance(label, Hashable) else repr(label)


def _as_list(values: Any, name: str) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list, not {type(values).__name__}")
    return [value.tolist() if hasattr(value, "tolist") else value for value in values]
