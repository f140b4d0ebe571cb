"""Says which branch lowered a score. Each contribution has a different offset, so it is measured from its mean."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sidebranch.planning.request import Floats

if TYPE_CHECKING:  # A server's client assigns blame too, and has no torch.
    from sidebranch.checkpoints.checkpoint import Checkpoint

_STORED = "mean_contributions.json"

Blame = tuple[dict[str, float], str | None]  # These are an explanation's `relative` and `weakest`.


def save_means(means: Mapping[str, float], folder: Path) -> None:
    (folder / _STORED).write_text(json.dumps(means, indent=1) + "\n")


def read_means(checkpoint: "Checkpoint", names: Sequence[str]) -> list[float] | None:
    """A contribution depends on the other branches, so the stored means hold only for the set that was trained."""
    with checkpoint.reading(_STORED):
        stored = checkpoint.read_json(_STORED) or {}
        means = np.asarray_chkfinite([stored[name] for name in names], float) if set(stored) == set(names) else None
    return None if means is None else means.tolist()


def assign_blame(
    names: Sequence[str], contributions: Floats, means: Sequence[float] | None, groups: Sequence[Sequence[int]]
) -> list[Blame]:
    """Takes each response's contributions, as [responses, branches], and the responses to each prompt."""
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
