"""Maps each `kind` that a recipe can name to its reward class. A class is imported only when a recipe needs it."""

from pkgutil import resolve_name

from sidebranch.config.keys import RecipeKeys
from sidebranch.config.recipe import SERVER, Model, Recipe, parse_recipe
from sidebranch.errors import InputError
from sidebranch.rewards.base import Evaluator

KINDS = {
    "scalar": "sidebranch.rewards.scalar:ScalarReward",
    "implicit": "sidebranch.rewards.implicit:ImplicitReward",
    "structural": "sidebranch.rewards.structural.reward:StructuralReward",
    "critique": "sidebranch.rewards.critique:CritiqueReward",
    "judge": "sidebranch.rewards.judging.judge:JudgeReward",
    "compare": "sidebranch.rewards.judging.compare:CompareReward",
    "process": "sidebranch.rewards.process:ProcessReward",
    "semantic": "sidebranch.rewards.semantic:SemanticReward",
    "answer": "sidebranch.rewards.rules:AnswerReward",
    "math": "sidebranch.rewards.maths.reward:MathReward",
    "structure": "sidebranch.rewards.rules:StructureReward",
    "reasoning": "sidebranch.rewards.rules:ReasoningReward",
    "function": "sidebranch.rewards.function:FunctionReward",
    "sum": "sidebranch.rewards.sum:SumReward",
    SERVER: "sidebranch.rewards.remote:RemoteReward",
}


def reward_class(kind: str) -> type[Evaluator]:
    found: type[Evaluator] = resolve_name(KINDS[kind])
    return found


def read_recipe(model: Model) -> Recipe:
    """Reads and validates a reward's configuration from a .toml file or a dict. Any other string is a model's name."""
    return parse_recipe(model, _keys_of)


def _keys_of(written: object) -> tuple[str, type[RecipeKeys]]:
    if not isinstance(written, str) or (kind := written.strip().lower()) not in KINDS:
        found = "and in a file must stand before any [table]" if written is None else f"not {written!r}"
        raise InputError(f"kind must be one of {', '.join(name for name in KINDS if name != SERVER)}, {found}")
    return kind, reward_class(kind).Keys
