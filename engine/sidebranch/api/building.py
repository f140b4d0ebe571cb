"""Builds a reward in this process, from a model's name or a recipe, and the caller's options."""

from dataclasses import replace
from functools import partial
from typing import Any

from sidebranch.api.reward import Reward
from sidebranch.api.stored import admit, comes_with_a_model, inherit, lies_with_a_model, refuse_functions
from sidebranch.checkpoints.checkpoint import Checkpoint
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
    for name in given.keys() & CLIENT_OPTIONS:
        raise InputError(
            f"{name} is for a server's URL, and {recipe.source} is to run in this process; a part takes it as a key"
        )
    if given.get("reference", "none") != "none":
        given["reference"] = anchored(given["reference"])
    given = with_files_read(given)
    if comes_with_a_model(recipe):
        return admit(recipe, given.get("trust_remote_code") is True), given
    if lies_with_a_model(recipe):
        refuse_functions(recipe, given.get("trust_remote_code") is True)
    return read_option_files(recipe), given


def set_up(recipe: Recipe, given: dict[str, Any], engine: Engine | None = None) -> tuple[Recipe, Setup]:
    """Opens the recipe's model, but reads no weights. A trained folder brings its settings."""
    setup = Setup(recipe, Options(**recipe.options | given), engine)
    if recipe.model and not recipe.is_stored and (file := setup.checkpoint.stored_recipe()):
        recipe = inherit(recipe, admit(read_recipe(file), setup.options.trust_remote_code))
        given = {name: value for name, value in given.items() if name != "revision"}  # It has found the folder already.
        setup = Setup(recipe, Options(**recipe.options | given), engine)
    if recipe.model and is_template_name(name := setup.options.chat_template or ""):
        template = named_template(name, setup.checkpoint.tokenizer.chat_template)
        setup.options = replace(setup.options, chat_template=template)
    return recipe, setup


def prepare(model: Model, **arguments: Any) -> tuple[Recipe, Setup]:
    """Does all that `load` does before it reads weights."""
    return set_up(*read_arguments(model, **arguments))


def kind_of(recipe: Recipe, setup: Setup) -> str:
    """A model that is named alone has its kind from its checkpoint, and from whether it is given a reference."""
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
    """The parts of a sum all use one `engine`."""
    recipe, setup = set_up(named, given, engine)
    kind = _checked_kind(recipe, setup)
    for part, overrides in parts_of(kind, recipe, given):
        setup.parts[part.name] = build_evaluator(part, overrides, setup.engine)
    evaluator = reward_class(kind)(recipe, setup)
    if kind == SERVER:
        evaluator.count_clients_tools()
    else:
        settings = recipe.settings, [part.settings for part in recipe.parts], kind, setup.placement.dtype
        options, sources, parts = setup.options, setup.sources, list(setup.parts.values())
        evaluator.fingerprint = lambda: fingerprint(settings, options, sources, [part.fingerprint() for part in parts])
        evaluator.files_digest = files_digest(sources, [part.files_digest for part in parts])
    return evaluator


def check_without_weights(named: Recipe, given: dict[str, Any]) -> None:
    """Raises what `build` would for the recipe, the options, and each model's folder and config. It needs no GPU."""
    options = Options(**named.options | given)
    here = {
        "device": "cpu",
        "dtype": "auto",
        "backend": "transformers" if options.backend == "transformers" else "auto",
    }
    if not named.has_models:
        build(named, given | here)
        return
    recipe, setup = set_up(named, given | here)
    kind = _checked_kind(recipe, setup)
    for part, overrides in parts_of(kind, recipe, given):
        check_without_weights(part, overrides)
    models = [(recipe.model, setup.options.revision), (setup.options.reference, None)]
    others = reward_class(kind).Keys.naming_models()
    models += [(recipe.settings.get(key), recipe.settings.get(f"{key}_revision")) for key in others]
    for name, revision in models:
        if name and name != "none":
            _ = open_checkpoint(name, revision, setup.options.trust_remote_code).config


def _checked_kind(recipe: Recipe, setup: Setup) -> str:
    reward_type = reward_class(kind := kind_of(recipe, setup))
    if recipe.model and setup.options.label is not None and not reward_type.takes_label:
        raise recipe.error(f"label picks an output of a reward head, and this {kind} reward has none")
    return kind


def parts_of(kind: str, recipe: Recipe, given: dict[str, Any]) -> list[tuple[Recipe, dict[str, Any]]]:
    """Returns each part, with the options that it takes from its sum, and those that override them."""
    own = options_in(Scope.WHOLE)
    options, given = ({name: each[name] for name in each if name not in own} for each in (recipe.options, given))
    parts = reward_class(kind).part_options(recipe, given)
    return [(replace(part, options=options | part.options), overrides) for part, overrides in parts]
