"""Loads the reward to benchmark. A model with no recipe is loaded as the type of reward that the workload needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from sidebranch.api.building import build, kind_of, prepare, read_arguments, set_up
from sidebranch.api.reward import Reward
from sidebranch.benchmark.workloads import PATTERNS, WORDS, Pattern, Workload
from sidebranch.checkpoints.head_layouts import detect_layout
from sidebranch.config.recipe import Recipe
from sidebranch.errors import InputError
from sidebranch.rewards.setup import Setup
from sidebranch.runtime.paths import is_native_encoder
from sidebranch.text.step_layouts import LAYOUTS


@dataclass(frozen=True)
class Subject:
    """The reward that is being measured, with what a baseline needs to compute the same scores."""

    reward: Reward
    kind: str
    recipe: Recipe
    setup: Setup
    has_workload_settings: bool  # whether the workload's settings apply, rather than a recipe's
    rebuild: Callable[[dict[str, Any]], Reward]  # loads the reward again, with some options changed

    @property
    def max_words(self) -> int | None:
        """Returns how many words a prompt and its response may have, leaving room for the template and new tokens."""
        if not self.recipe.model:
            return None
        checkpoint = self.setup.checkpoint
        limit = self.setup.options.max_length or getattr(checkpoint.text_config, "max_position_embeddings", None) or 0
        words_per_token = len(WORDS) / len(checkpoint.tokenizer.backend_tokenizer.encode(" ".join(WORDS)))
        share = 0.4 if self.reward.traits.writes or self.kind in ("judge", "compare") else 0.75
        return int(limit * words_per_token * share) if limit > 0 else None

    @property
    def step_separator(self) -> str:
        """The text at which a process reward splits a response into steps."""
        settings = self.recipe.settings
        layout = settings.get("layout", "").strip().lower() or detect_layout(self.setup.checkpoint)
        return str(settings.get("separator") or LAYOUTS[str(layout)].default_separator)

    def make_job(self, pattern: Pattern, prompts: int) -> Workload:
        """Draws a workload that fits the model, with each column in the form that the reward reads."""
        job = pattern.make(prompts, self.reward.columns, self.max_words)
        sample = self.reward.evaluator.sample_cells
        return replace(
            job, columns={name: [sample(text)[name] for text in texts] for name, texts in job.columns.items()}
        )


def detect_kind(options: dict[str, Any]) -> str:
    """Returns the kind of reward that the model is, when no workload asks for another."""
    recipe, setup = prepare(**options)
    if recipe.kind is None and is_native_encoder(setup.checkpoint):
        names = setup.checkpoint.shapes
        return "scalar" if any(name.startswith("classifier.") for name in names) else "semantic"
    return kind_of(recipe, setup)


def default_workloads(kind: str) -> list[str]:
    """Returns the kind's workload if it has one, or else those where sharing gains least and most."""
    return [kind] if kind in PATTERNS else ["no-sharing", "best-of-n"]


def open_subject(options: dict[str, Any], pattern: Pattern | None) -> Subject:
    """Loads the reward for a pattern. The scalar patterns are only shapes of text, so they suit any reward."""
    named, given = read_arguments(**options)
    recipe, setup = set_up(named, given)
    kind = pattern.kind if pattern and pattern.kind != "scalar" else detect_kind(options)
    if recipe.kind not in (None, "scalar", kind):
        raise recipe.error(f"is a {recipe.kind} reward, but this workload needs a plain model or the kind {kind}")
    if kind == "implicit" and setup.options.reference is None and recipe.kind != kind:  # A teacher needs no reference.
        named = replace(named, kind=kind, options={**named.options, "reference": "none"})
        recipe, setup = set_up(named, given)
    is_that_kind = recipe.kind == kind or (kind == "process" and detect_layout(setup.checkpoint))
    if has_workload_settings := kind in PATTERNS and not is_that_kind:
        generator = {"generator": recipe.model, "generator_revision": setup.options.revision}
        named = replace(
            named, kind=kind, settings=PATTERNS[kind].settings | (generator if kind == "structural" else {})
        )
        if kind == "semantic":  # The baselines read only the start of a long text.
            named = replace(named, options={"overflow": "truncate", **named.options})
        recipe, setup = set_up(named, given)
    reward = build(named, given)
    if not reward.engine.runners:
        raise InputError(f"{recipe.source}: has no model, so there is nothing to measure")
    return Subject(reward, kind, recipe, setup, has_workload_settings, lambda changes: build(named, given | changes))
