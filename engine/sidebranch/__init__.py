"""Scores LLM responses with reward models, computing every shared token once.

The names here, and the two functions of `sidebranch.verl`, are the public interface. Other submodules are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sidebranch.errors import InputError, ModelError

if TYPE_CHECKING:
    from sidebranch.api.advantages import advantages
    from sidebranch.api.loading import load
    from sidebranch.api.reward import Reward
    from sidebranch.rewards.results import Explanation

__all__ = ["Explanation", "InputError", "ModelError", "Reward", "advantages", "load"]

# Imported on first use, because these modules load torch or NumPy.
_LAZY = {
    "advantages": "api.advantages",
    "load": "api.loading",
    "Explanation": "rewards.results",
    "Reward": "api.reward",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'sidebranch' has no attribute {name!r}")
    return getattr(import_module(f"sidebranch.{_LAZY[name]}"), name)
