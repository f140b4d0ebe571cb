"""The recipe that comes with a model: how far it is trusted, and what a recipe that names that model takes from it."""

import os
import warnings
from dataclasses import replace
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from sidebranch.checkpoints.confinement import check_inside, is_model_folder
from sidebranch.checkpoints.folder import STORED_RECIPE
from sidebranch.config.recipe import SERVER, Recipe, read_option_files
from sidebranch.rewards.kinds import reward_class


def comes_with_a_model(recipe: Recipe) -> bool:
    return recipe.file.name.lower() == STORED_RECIPE and (recipe.is_stored or is_model_folder(recipe.file.parent))


def admit(stored: Recipe, is_trusted: bool) -> Recipe:
    """Returns a recipe that came with a model, ready for use. None of its files is read before all are checked."""
    refuse_functions(stored, is_trusted)
    return read_option_files(_confine(stored, is_trusted))


def lies_with_a_model(recipe: Recipe) -> bool:
    """Says whether a recipe of any name may have been downloaded with a model."""
    return os.path.isfile(recipe.file) and (
        recipe.file.is_relative_to(HF_HUB_CACHE) or is_model_folder(recipe.file.parent)
    )


def refuse_functions(recipe: Recipe, is_trusted: bool) -> None:
    is_server = recipe.kind == SERVER
    if recipe.kind and (is_server or reward_class(recipe.kind).runs_code) and not is_trusted:
        action = "send your texts to a server" if is_server else "run a function"
        raise recipe.error(
            f"is in a model's folder, and would {action}; if you trust it, pass --trust-remote-code "
            "(trust_remote_code=True)"
        )
    for part in recipe.parts:
        refuse_functions(part, is_trusted)


def _confine(stored: Recipe, is_trusted: bool) -> Recipe:
    """Holds a recipe that came with a model to that model's folder, unless the caller trusts it."""
    options = dict(stored.options)
    if options.pop("trust_remote_code", False) and not is_trusted:
        cause = "a model's folder cannot grant itself trust_remote_code, so that is ignored"
        warnings.warn(f"{stored.source}: {cause}", stacklevel=1)
    if stored.kind and not is_trusted:
        templates = {key: value for key, value in options.items() if isinstance(value, Path)}
        for key, path in (reward_class(stored.kind).named_files(stored) | templates).items():
            check_inside(stored.file.parent, path, f"{stored.source}: {key}")
    return replace(stored, options=options, parts=tuple(_confine(part, is_trusted) for part in stored.parts))


def inherit(recipe: Recipe, stored: Recipe) -> Recipe:
    """Lays the user's recipe over the folder's. A scalar result may serve as the model of any other kind."""
    if recipe.kind not in (None, stored.kind) and stored.kind != "scalar":
        raise recipe.error(
            f"its model was trained as a {stored.kind} reward, and cannot be used as a {recipe.kind} one"
        )
    options = stored.options | {name: value for name, value in recipe.options.items() if name != "revision"}
    if recipe.kind is None:
        return replace(stored, source=recipe.source, name=recipe.name, options=options)
    settings = reward_class(recipe.kind).merge_settings(recipe, stored)
    return replace(recipe, model=stored.model, options=options, settings=settings, is_stored=True)
