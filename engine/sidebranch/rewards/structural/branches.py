"""Reads a structural reward's side branches from its recipe. Five are built in, and a recipe may add or change some.

A side branch is an instruction, such as to check the facts, for which a model writes a short analysis of the response.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sidebranch.config.keys import fold_keys
from sidebranch.config.recipe import Recipe
from sidebranch.config.values import RelativePath, Table, Text, check_table
from sidebranch.errors import InputError, located
from sidebranch.rewards.call import PART_NAME

_MOST_BRANCHES = 64


class _BranchKeys(Table):
    instruction: Text | None = None
    adapter: RelativePath | None = None
    retrieve: bool | None = None


class _LayoutKeys(Table):
    after_name: str | None = None
    between_texts: str | None = None
    before_passages: str | None = None


@dataclass(frozen=True)
class SideBranch:
    name: str
    instruction: str
    retrieve: bool = False  # Whether passages retrieved from the user's knowledge file are put before the instruction.
    adapter: Path | None = None


@dataclass(frozen=True)
class BranchLayout:
    """The separators and headings around generated analyses and retrieved passages. Saved with a trained model."""

    after_name: str = ": "
    between_texts: str = "\n\n"
    before_passages: str = "Reference passages:"

    def join(self, texts: Mapping[str, str]) -> str:
        return self.between_texts.join(f"{name}{self.after_name}{text}" for name, text in texts.items())


BUILT_IN = (
    SideBranch(
        "semantic",
        "In two or three sentences, say what the exchange above is really about: what the user needs, which themes "
        "lie beneath the words, and whether the last response addresses them.",
    ),
    SideBranch(
        "entity",
        "Name the main people, places, things and ideas in the exchange above. In two or three sentences, give the "
        "background that a reader needs on them, and say how they are related.",
        retrieve=True,
    ),
    SideBranch(
        "factcheck",
        "Check the statements in the last response against known facts. In two or three sentences, say which are "
        "correct, which are wrong and why, and which cannot be verified.",
        retrieve=True,
    ),
    SideBranch(
        "style",
        "In two or three sentences, judge whether the tone, wording and format of the last response suit what the "
        "user asked for. Leave aside whether it is correct.",
    ),
    SideBranch(
        "quality",
        "In two or three sentences, judge how varied and original the last response is. Point out any repetition, "
        "padding or stock phrases that add nothing for the reader.",
    ),
)


def read_branches(recipe: Recipe) -> list[SideBranch]:
    """Returns the side branches that the recipe's `branches` lists. The default is the built-in ones, then its own."""
    with located(recipe.source):
        known = {branch.name: branch for branch in BUILT_IN}
        tables = _by_name(list(recipe.settings.get("branch", {}).items()))
        for key, (name, table) in tables.items():
            known[key] = _define(name, table, known.get(key), recipe)
        listed = _by_name([(name, None) for name in recipe.settings.get("branches", known)])
        for key, (name, _) in listed.items():
            if key not in known:
                raise InputError(
                    f"unknown branch {name!r}; choose from {', '.join(known)}, or define it in a table "
                    f"[branch.{name}] with an instruction"
                )
        if unused := [name for key, (name, _) in tables.items() if key not in listed]:
            raise InputError(f"[branch.{unused[0]}] is defined, but branches does not list it; add it, or remove it")
        if not 1 <= len(listed) <= _MOST_BRANCHES:
            raise InputError(f"needs from 1 to {_MOST_BRANCHES} branches, not {len(listed)}")
        if "knowledge" in recipe.settings and not any(known[key].retrieve for key in listed):
            raise InputError("no branch reads the knowledge file; set retrieve = true in a branch's table")
    return [known[key] for key in listed]


def read_layout(recipe: Recipe) -> BranchLayout:
    with located(f"{recipe.source}: [layout]"):
        values = check_table(fold_keys(recipe.settings.get("layout", {})), _LayoutKeys, recipe.file.parent)
    return BranchLayout(**values)


def adapter_folders(recipe: Recipe) -> dict[str, Path]:
    """Returns the LoRA adapter folder of each side branch, keyed by the name that an error message would give it."""
    tables = {
        name: fold_keys(table) for name, table in recipe.settings.get("branch", {}).items() if isinstance(table, dict)
    }
    return {
        f"the adapter of {name}": recipe.file.parent / os.path.expanduser(table["adapter"])
        for name, table in tables.items()
        if isinstance(table.get("adapter"), str)
    }


def merge_branches(recipe: Recipe, stored: Recipe, listed: list[Any] | None) -> dict[str, Any]:
    """Merges a recipe's [branch.NAME] tables over those in `stored`, the recipe that training saved with the model.

    If `listed` names the branches to use, stored tables for other branches are dropped.
    """
    wanted = {str(name).strip().lower() for name in listed or stored.settings["branch"]}
    merged = {
        name: _anchored(table, stored.file)
        for name, table in stored.settings["branch"].items()
        if name.lower() in wanted
    }
    spellings = {name.lower(): name for name in merged}
    for name, table in recipe.settings.get("branch", {}).items():
        name = spellings.get(name.strip().lower(), name)
        are_tables = isinstance(table, dict) and isinstance(merged.get(name), dict)
        merged[name] = merged[name] | fold_keys(table) if are_tables else table
    return merged


def _anchored(table: Any, file: Path) -> Any:
    """Resolves the `adapter` path of a [branch.NAME] table against `file`, so the table can move to another recipe."""
    if not isinstance(table, dict):
        return table
    table = fold_keys(table)
    has_adapter = isinstance(table.get("adapter"), str)
    return table | {"adapter": str(file.parent / table["adapter"])} if has_adapter else table


def _by_name(items: list[tuple[Any, Any]]) -> dict[str, tuple[str, Any]]:
    """Indexes (branch name, value) pairs by lower-case name, and rejects invalid or repeated names."""
    named: dict[str, tuple[str, Any]] = {}
    for name, value in items:
        if not isinstance(name, str) or not PART_NAME.fullmatch(name := name.strip()) or name.lower() == "reward":
            raise InputError(f"{name!r} cannot name a branch; use up to 40 letters, digits, _ or -, but not 'reward'")
        if name.lower() in named:
            raise InputError(f"has the branch {name} twice")
        named[name.lower()] = name, value
    return named


def _define(name: str, table: Any, built_in: SideBranch | None, recipe: Recipe) -> SideBranch:
    with located(f"[branch.{name}]"):
        if not isinstance(table, dict):
            raise InputError(f"must be a table, with any of {', '.join(_BranchKeys.model_fields)}")
        values = check_table(fold_keys(table), _BranchKeys, recipe.file.parent)
        if built_in is None and "instruction" not in values:
            raise InputError(
                f"unknown branch; it needs an instruction, unlike {', '.join(branch.name for branch in BUILT_IN)}"
            )
        if values.get("retrieve") and "knowledge" not in recipe.settings:
            raise InputError("retrieve needs a knowledge file")
    return replace(built_in, **values) if built_in else SideBranch(name, **values)
