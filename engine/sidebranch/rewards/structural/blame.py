"""Finds the branch that lowered a score. Contributions have different offsets, so each is measured from its mean."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sidebranch.planning.request import Floats

if TYPE_CHECKING:  # A server's client assigns blame too, and has no torch.
    from sidebranch.checkpoints.checkpoint import Checkpoint

_STORED = "mean_contributions.json"

Blame = tuple[dict[str, float], str | None]  # An explanation's `relative` and `weakest`.


def save_means(means: Mapping[str, float], folder: Path) -> None:
    (folder / _STORED).write_text(json.dumps(means, indent=1) + "\n")


def read_means(checkpoint: "Checkpoint", names: Sequence[str]) -> list[float] | None:
    """Returns the stored mean contributions, or None if they were measured with a different set of branches."""
    with checkpoint.reading(_STORED):
        stored = checkpoint.read_json(_STORED) or {}
        means = np.asarray_chkfinite([stored[name] for name in names], float) if set(stored) == set(names) else None
    return None if means is None else means.tolist()


def assign_blame(
    names: Sequence[str], contributions: Floats, means: Sequence[float] | None, groups: Sequence[Sequence[int]]
) -> list[Blame]:
    """Returns each response's blame.

    `contributions` is [responses, branches], and `groups` lists each prompt's rows.
    """
    blame: dict[int, Blame] = {}
    for group in groups:
        rows = contributions[list(group)].astype(np.float64)
        if means is None and len(group) == 1:
            blame[group[0]] = {}, names[int(rows.argmin())]
            continue
        for index, row in zip(group, rows - (rows.mean(0) if means is None else means), strict=True):
            weakest = names[int(row.argmin())] if row.min() < 0 else None
            blame[index] = dict(zip(names, row.tolist(), strict=True)), weakest
    return [blame[index] for index in range(len(contributions))]
