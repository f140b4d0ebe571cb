"""Builds a reward in this process, from a model's name or a recipe, and the caller's options.

A recipe that came with a model is untrusted: it may run no function, and name no file outside the model's folder.
"""

import os
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HUB_CACHE

from sidebranch.api.reward import Reward
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.confinement import check_inside, is_model_folder
from sidebranch.checkpoints.folder import STORED_RECIPE
from sidebranch.checkpoints.head_layouts import detect_layout
from sidebranch.checkpoints.merged import open_checkpoint
from sidebranch.config.fingerprint import files_digest, fingerprint
from sidebranch.config.keys import check_options
from sidebranch.config.option_files import is_template_name, named_template, with_files_read
from sidebranch.config.options import CLIENT_OPTIONS, Options, Scope, options_in
from sidebranch.config.recipe import SERVER, Model, Recipe, anchored, read_option_files
from sidebranch.errors import InputError
from sidebranch.rewards.base import Evaluator
from sidebranch.rewards.kinds import read_recipe, reward_class
from sidebranch.rewards.setup import Setup
from sidebranch.runtime.engine import Engine


def read_arguments(model: Model, **arguments: Any) -> tuple[Recipe, dict[str, Any]]:
    """Returns the recipe that `model` names, and those arguments of `load` that were given."""
    given = check_options(arguments)
    recipe = read_recipe(model)
    if misplaced := given.keys() & CLIENT_OPTIONS:
        cause = f"is for a server's URL, and {recipe.source} is to run in this process; a part takes it as a key"
        raise InputError(f"{min(misplaced)} {cause}")
    if given.get("reference", "none") != "none":
        given["reference"] = anchored(given["reference"])
    given = with_files_read(given)
    if _comes_with_a_model(recipe):
        return _admit(recipe, given.get("trust_remote_code") is True), given
    if _lies_with_a_model(recipe):
        _refuse_functions(recipe, given.get("trust_remote_code") is True)
    return read_option_files(recipe), given


def set_up(recipe: Recipe, given: dict[str, Any], engine: Engine | None = None) -> tuple[Recipe, Setup]:
    """Opens the recipe's model without reading weights, and merges in any recipe saved with it by training."""
    setup = Setup(recipe, Options(**recipe.options | given), engine)
    if recipe.model and not recipe.is_stored and (file := setup.checkpoint.stored_recipe()):
        recipe = _inherit(recipe, _admit(read_recipe(file), setup.options.trust_remote_code))
        # The recipe now names a local folder, so a hub revision no longer applies.
        given = {name: value for name, value in given.items() if name != "revision"}
        setup = Setup(recipe, Options(**recipe.options | given), engine)
    if recipe.model and is_template_name(name := setup.options.chat_template or ""):
        template = named_template(name, setup.checkpoint.tokenizer.chat_template)
        setup.options = replace(setup.options, chat_template=template)
    return recipe, setup


def prepare(model: Model, **arguments: Any) -> tuple[Recipe, Setup]:
    """Reads the recipe and opens its model, as `load` does, but stops before reading weights."""
    return set_up(*read_arguments(model, **arguments))


def kind_of(recipe: Recipe, setup: Setup) -> str:
    """Returns the recipe's kind. Without a recipe, the checkpoint and the `reference` option decide the kind."""
    if setup.options.reference is None:
        return recipe.kind or _kind_of_checkpoint(setup.checkpoint)
    if recipe.kind and "reference" not in reward_class(recipe.kind).Keys.model_fields:
        raise recipe.error(f"a {recipe.kind} reward takes no reference")
    return recipe.kind or "implicit"


def _kind_of_checkpoint(checkpoint: Checkpoint) -> str:
    return (
        "critique" if checkpoint.feedback_method == "teacher" else "process" if detect_layout(checkpoint) else "scalar"
    )


def build(named: Recipe, given: dict[str, Any]) -> Reward:
    """Builds a reward. `given` overrides the recipe's options."""
    return Reward.of(partial(build_evaluator, named, given))


def build_evaluator(named: Recipe, given: dict[str, Any], engine: Engine | None = None) -> Evaluator:
    """Builds a recipe's evaluator, and those of its parts, which all share one `engine`."""
    recipe, setup = set_up(named, given, engine)
    kind = _checked_kind(recipe, setup)
    try:
        for part, overrides in parts_of(kind, recipe, given):
            setup.parts[part.name] = build_evaluator(part, overrides, setup.engine)
        evaluator = reward_class(kind)(recipe, setup)
    except BaseException:
        setup.engine.close()  # The error's traceback would keep any tensor-parallel ranks running.
        raise
    evaluator.models = frozenset(setup.models).union(*(part.models for part in setup.parts.values()))
    if kind == SERVER:
        evaluator.count_clients_tools()
    else:
        # In FP8 each rank chooses its own scales, so there the number of ranks changes the scores.
        dtype = f"float8/{setup.options.tensor_parallel}" if setup.placement.is_float8 else setup.placement.dtype
        settings = recipe.settings, {part.name: part.settings for part in recipe.parts}, kind, dtype
        options = setup.options
        sources = setup.sources
        parts = list(setup.parts.values())
        evaluator.fingerprint = lambda: fingerprint(settings, options, sources, [part.fingerprint() for part in parts])
        evaluator.files_digest = files_digest(sources, [part.files_digest for part in parts])
    return evaluator


def check_without_weights(named: Recipe, given: dict[str, Any]) -> int:
    """Checks the recipe, the options, and each model's folder and config, without weights or a GPU.

    Returns the number of devices that the reward needs, which is its largest `tensor_parallel`.
    """
    options = Options(**named.options | given)
    here = {
        "device": "cpu",
        "dtype": "auto",
        "backend": "transformers" if options.backend == "transformers" else "auto",
    }
    if not named.has_models:
        build(named, given | here)
        return 1
    recipe, setup = set_up(named, given | here)
    kind = _checked_kind(recipe, setup)
    devices = [check_without_weights(part, overrides) for part, overrides in parts_of(kind, recipe, given)]
    models = [(recipe.model, setup.options.revision), (setup.options.reference, None)]
    others = reward_class(kind).Keys.naming_models()
    models += [(recipe.settings.get(key), recipe.settings.get(f"{key}_revision")) for key in others]
    for name, revision in models:
        if name and name != "none":
            _ = open_checkpoint(name, revision, setup.options.trust_remote_code).config
    return max(devices, default=setup.options.tensor_parallel)


def _checked_kind(recipe: Recipe, setup: Setup) -> str:
    reward_type = reward_class(kind := kind_of(recipe, setup))
    if recipe.model and setup.options.label is not None and not reward_type.takes_label:
        raise recipe.error(f"label picks an output of a reward head, and this {kind} reward has none")
    return kind


def parts_of(kind: str, recipe: Recipe, given: dict[str, Any]) -> list[tuple[Recipe, dict[str, Any]]]:
    """Returns each part of a sum: its recipe, with the sum's options as defaults, and the caller's overrides."""
    own = options_in(Scope.WHOLE)
    options, given = ({name: each[name] for name in each if name not in own} for each in (recipe.options, given))
    parts = reward_class(kind).part_options(recipe, given)
    return [(replace(part, options=options | part.options), overrides) for part, overrides in parts]


def _comes_with_a_model(recipe: Recipe) -> bool:
    return recipe.file.name.lower() == STORED_RECIPE and (recipe.is_stored or is_model_folder(recipe.file.parent))


def _admit(stored: Recipe, is_trusted: bool) -> Recipe:
    """Checks a recipe that came with a model, and only then reads the files that it names."""
    _refuse_functions(stored, is_trusted)
    return read_option_files(_confine(stored, is_trusted))


def _lies_with_a_model(recipe: Recipe) -> bool:
    """Returns whether a recipe of any file name may have been downloaded with a model."""
    return os.path.isfile(recipe.file) and (
        recipe.file.is_relative_to(HF_HUB_CACHE) or is_model_folder(recipe.file.parent)
    )


def _refuse_functions(recipe: Recipe, is_trusted: bool) -> None:
    is_server = recipe.kind == SERVER
    if recipe.kind and (is_server or reward_class(recipe.kind).runs_code) and not is_trusted:
        action = "send your texts to a server" if is_server else "run a function"
        raise recipe.error(
            f"is in a model's folder, and would {action}; if you trust it, pass --trust-remote-code "
            "(trust_remote_code=True)"
        )
    for part in recipe.parts:
        _refuse_functions(part, is_trusted)


def _confine(stored: Recipe, is_trusted: bool) -> Recipe:
    """Raises if an untrusted recipe that came with a model names a file outside that model's folder."""
    options = dict(stored.options)
    if options.pop("trust_remote_code", False) and not is_trusted:
        cause = "a model's folder cannot grant itself trust_remote_code, so that is ignored"
        warnings.warn(f"{stored.source}: {cause}", stacklevel=1)
    if stored.kind and not is_trusted:
        templates = {key: value for key, value in options.items() if isinstance(value, Path)}
        for key, path in (reward_class(stored.kind).named_files(stored) | templates).items():
            check_inside(stored.file.parent, path, f"{stored.source}: {key}")
    return replace(stored, options=options, parts=tuple(_confine(part, is_trusted) for part in stored.parts))


def _inherit(recipe: Recipe, stored: Recipe) -> Recipe:
    """Merges the user's recipe over the one saved with a trained model.

    The two kinds of reward must match, except that a model trained as a scalar reward may be used for any kind.
    """
    if recipe.kind not in (None, stored.kind) and stored.kind != "scalar":
        raise recipe.error(
            f"its model was trained as a {stored.kind} reward, and cannot be used as a {recipe.kind} one"
        )
    options = stored.options | {name: value for name, value in recipe.options.items() if name != "revision"}
    if recipe.kind is None:
        return replace(stored, source=recipe.source, name=recipe.name, options=options)
    settings = reward_class(recipe.kind).merge_settings(recipe, stored)
    return replace(recipe, model=stored.model, options=options, settings=settings, is_stored=True)
