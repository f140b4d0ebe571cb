"""Finds which side branch (a generated analysis, such as a fact check) lowered a structural reward's score most.

A branch's "contribution" is the score minus the score without that branch's text. Branches differ in their typical
contribution, so each is compared with its own mean.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sidebranch.planning.request import Floats

if TYPE_CHECKING:  # The HTTP client uses this module too, and must import without torch.
    from sidebranch.checkpoints.checkpoint import Checkpoint

_STORED = "mean_contributions.json"

# For one response: each side branch's effect on the score minus that branch's mean effect, and the name of the branch
# that is furthest below its mean, if any.
BranchDiagnosis = tuple[dict[str, float], str | None]


def save_means(means: Mapping[str, float], folder: Path) -> None:
    (folder / _STORED).write_text(json.dumps(means, indent=1) + "\n")


def read_means(checkpoint: "Checkpoint", names: Sequence[str]) -> list[float] | None:
    """Returns each side branch's mean effect on the score, as training saved it in the checkpoint.

    Returns None if none were saved, or if they were measured with other branches than `names`.
    """
    with checkpoint.reading(_STORED):
        stored = checkpoint.read_json(_STORED) or {}
        means = np.asarray_chkfinite([stored[name] for name in names], float) if set(stored) == set(names) else None
    return None if means is None else means.tolist()


def diagnose_branches(
    names: Sequence[str], contributions: Floats, means: Sequence[float] | None, groups: Sequence[Sequence[int]]
) -> list[BranchDiagnosis]:
    """Returns, for each response, every side branch's effect on the score relative to its mean, and the worst branch.

    `contributions` is [responses, branches]: the score minus the score without that branch's text. `groups` lists the
    indices of each prompt's responses. If `means` is None, each prompt's own mean is used.
    """
    diagnoses: dict[int, BranchDiagnosis] = {}
    for group in groups:
        rows = contributions[list(group)].astype(np.float64)
        if means is None and len(group) == 1:
            diagnoses[group[0]] = {}, names[int(rows.argmin())]
            continue
        for index, row in zip(group, rows - (rows.mean(0) if means is None else means), strict=True):
            weakest = names[int(row.argmin())] if row.min() < 0 else None
            diagnoses[index] = dict(zip(names, row.tolist(), strict=True)), weakest
    return [diagnoses[index] for index in range(len(contributions))]
