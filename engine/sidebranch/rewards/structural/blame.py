"""Finds the side branch that lowered a score most.

A branch's contribution is the score minus the score without that branch's text. Branches differ in their typical
contribution, so each is compared with its own mean.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sidebranch.planning.request import Floats

if TYPE_CHECKING:  # A server's client assigns blame too, and has no torch.
    from sidebranch.checkpoints.checkpoint import Checkpoint

_STORED = "mean_contributions.json"

# Each branch's contribution minus its mean, and the name of the branch that is furthest below its mean, if any.
Blame = tuple[dict[str, float], str | None]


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
    """Returns, for each response, every branch's contribution minus its mean, and the weakest branch's name.

    `contributions` is [responses, branches], and `groups` lists the indices of each prompt's responses. Without stored
    `means`, each group's own mean is used.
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
