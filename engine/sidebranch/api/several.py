"""Loads several rewards onto one engine, so that those on equal weights hold them once.

As in `loading.py`, torch is imported only when a reward is built.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from sidebranch.api.loading import load
from sidebranch.api.reward import Reward
from sidebranch.config.options import Scope, options_in
from sidebranch.config.recipe import Model, Recipe, is_url
from sidebranch.errors import InputError
from sidebranch.runtime.engine import Engine

UNNAMED = ""  # The key of a reward that was given no name, and is then the only one.


class _CommonEngine(Engine):
    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        """Pickles as an empty engine. Rewards that are pickled together then load onto one engine again."""
        return type(self), ()


@dataclass(frozen=True)
class RewardSet:
    """The recipes of some rewards, by name, each with the arguments of `load` that override it."""

    recipes: dict[str, tuple[Recipe, dict[str, Any]]]

    @classmethod
    def read(cls, models: Mapping[str, Model], options: Mapping[str, Any]) -> Self:
        """Reads every recipe. `options` apply to all the rewards, which divide `memory_limit` as a sum's parts do."""
        from sidebranch.api.building import read_arguments
        from sidebranch.rewards.sum import share_memory

        given = {name: value for name, value in options.items() if value is not None}
        if "name" in given and UNNAMED not in models:
            raise InputError("--name has no effect on a reward that is given as NAME=MODEL")
        if len(models) > 1 and (own := given.keys() & options_in(Scope.MODEL)):
            raise InputError(f"--{min(own)} is for one model, but there are several; set it in that reward's recipe")
        read = [
            read_arguments({"model": model} if is_url(model) else model, **given, **({"name": name} if name else {}))
            for name, model in models.items()
        ]
        limits = share_memory([recipe for recipe, _ in read], read[0][1].get("memory_limit"))
        limits = limits if len(models) > 1 else [{}]
        return cls(
            {name: (recipe, own | limit) for name, (recipe, own), limit in zip(models, read, limits, strict=True)}
        )

    def check(self) -> int:
        """Checks all that needs no weights, and returns the most devices that any of the rewards needs."""
        from sidebranch.api.building import check_without_weights

        return max(check_without_weights(*arguments) for arguments in self.recipes.values())

    def load(self) -> dict[str, Reward]:
        from sidebranch.api.building import build_evaluator

        engine = _CommonEngine() if len(self.recipes) > 1 else None
        return {name: Reward.of(partial(build_evaluator, *each, engine)) for name, each in self.recipes.items()}


def load_rewards(models: Mapping[str, Model], options: Mapping[str, Any]) -> dict[str, Reward]:
    if UNNAMED in models:
        return {UNNAMED: load(models[UNNAMED], **options)}
    return RewardSet.read(models, options).load()
