"""A Python function as a reward, called as TRL calls one."""

import asyncio
import hashlib
import importlib.util
import inspect
import math
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from sidebranch.config.recipe import Recipe
from sidebranch.data.record import find_key
from sidebranch.errors import InputError, ResponseError, one_line
from sidebranch.rewards.base import Reward
from sidebranch.rewards.call import Call, Evaluation
from sidebranch.rewards.given import TRL_KEYWORDS, Given
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.traits import Traits
from sidebranch.runtime.job import Job

_TEXTS = ("prompts", "completions")
_LARGEST = float(np.finfo(np.float32).max)


class FunctionReward(Reward):
    keys = {"function": object}
    runs_code = True

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        self._function, self._source = _find_function(recipe, setup), recipe.source
        parameters = _read_parameters(self._function, recipe)
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self._names, self._takes_any = [each.name for each in named], any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._needed = [each.name for each in named if each.default is each.empty]
        super().__init__(recipe, setup, [name for name in self._needed if name not in (*_TEXTS, *TRL_KEYWORDS)])
        if recipe.name == recipe.kind:  # Two such dicts would otherwise share one name in a trainer's logs.
            self.__name__ = getattr(self._function, "__name__", recipe.name)
        self.traits = Traits(
            reads_prompt="prompts" in self._needed,
            abstains=True,
            takes_given=True,
            raw_columns=self.columns,
        )

    def can_score(self, call: Call, index: int) -> bool:
        """Only the function knows what it makes of a gap."""
        return True

    def evaluate_chunk(self, chunk: Call, job: Job) -> Evaluation:
        if not (count := len(chunk.exchanges)):
            return Evaluation(np.empty(0, np.float32))
        assert chunk.given is not None
        arguments = self._arguments(chunk.given)
        try:
            returned = self._function(**arguments)
            if inspect.iscoroutine(returned):
                returned = asyncio.run_coroutine_threadsafe(returned, _event_loop(os.getpid())).result()
            is_list = isinstance(returned, Iterable) and not isinstance(returned, str | bytes | Mapping | set)
            values = list(returned) if is_list else None
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{Path(frame.filename).name}, line {frame.lineno}"
            raise self._error(f"raised {type(error).__name__}: {one_line(error)} ({place})") from error
        if values is None or len(values) != count:
            found = f"a {type(returned).__name__}" if values is None else f"{len(values):,} scores"
            raise self._error(f"returned {found} for {count:,} completions; it must return a list with one for each")
        scores = np.array(list(map(_as_score, values)), np.float32)
        faults = [
            ResponseError(index, f"the function {self.__name__} returned {values[index]!r:.40}, not a finite number")
            for index in np.flatnonzero(np.isnan(scores)).tolist()
            if not (values[index] is None and chunk.allows_gaps)
        ]
        if faults:
            raise ResponseError.of(faults)
        return Evaluation(scores)

    def _arguments(self, given: Given) -> dict[str, Any]:
        offered = given.as_keywords()
        spellings = {name: key for name in self._names if (key := find_key(name, offered))}
        for name in (name for name in self._needed if name not in spellings):
            if name in TRL_KEYWORDS:
                raise self._error(f"needs {name}, which only TRL's trainers pass")
            raise self._error(f"needs the column {name!r}, but got {', '.join(map(repr, given.columns)) or 'none'}")
        return (offered if self._takes_any else {}) | {name: offered[key] for name, key in spellings.items()}

    def _error(self, cause: str) -> InputError:
        return InputError(f"{self._source}: its function {cause}")


def _as_score(value: Any) -> float:
    """Returns NaN for whatever is no finite number."""
    try:
        score = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan
    return score if abs(score) <= _LARGEST else math.nan


def _read_parameters(function: Callable[..., Any], recipe: Recipe) -> list[inspect.Parameter]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # A built-in function may not say.
        parameters = []
    if not parameters or any(each.kind is each.POSITIONAL_ONLY for each in parameters):
        raise recipe.error("its function must take keywords, as in def reward(completions, **kwargs)")
    return parameters


def _find_function(recipe: Recipe, setup: Setup) -> Callable[..., Any]:
    found = named = recipe.settings.get("function")
    place, _, name = map(str.strip, named.rpartition(":") if isinstance(named, str) else ("", "", ""))
    if place and name:
        file = recipe.file.parent / os.path.expanduser(place)
        try:
            module = _import_file(file) if file.suffix.lower() == ".py" else importlib.import_module(place)
            found = resolve_name(f"{module.__name__}:{name}")
        except (Exception, SystemExit) as error:  # A module is a program, and may raise anything.
            raise recipe.error(f"cannot load {named}: {type(error).__name__}: {one_line(error)}") from error
        setup.sources += filter(Path.is_file, [Path(vars(module).get("__file__") or "")])
    if not callable(found):
        forms = '"file.py:name", "package.module:name" or, in a dict, a callable'
        raise recipe.error(f"function must name a function, as {forms}; not {named!r:.80}")
    function: Callable[..., Any] = found
    return function


def _import_file(file: Path) -> Any:
    """A file runs once, however many parts name it, unless it has changed."""
    source = file.read_bytes()
    if (name := f"sidebranch_function_{hashlib.sha256(bytes(file) + source).hexdigest()[:16]}") not in sys.modules:
        sys.modules[name] = module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
        module.__file__ = str(file)
        try:
            exec(compile(source, file, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One loop serves every call in a process, as in TRL, since a function's clients are bound to their loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="sidebranch-function", daemon=True).start()
    return loop
