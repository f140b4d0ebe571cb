"""A user's Python function as a reward. It is called with the same keyword arguments as a TRL reward function."""

import hashlib
import importlib.util
import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from sidebranch.config.keys import RecipeKeys
from sidebranch.config.recipe import Recipe
from sidebranch.config.values import Text
from sidebranch.data.record import find_key
from sidebranch.errors import Fault, InputError, RowError, one_line
from sidebranch.rewards.base import Evaluator
from sidebranch.rewards.call import Call, OnError
from sidebranch.rewards.calling import FunctionRaisedError, call_guarded
from sidebranch.rewards.columns import missing_value
from sidebranch.rewards.floor import LARGEST
from sidebranch.rewards.given import TRL_KEYWORDS, CallerArguments
from sidebranch.rewards.results import Result
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.splitting import split_by_count
from sidebranch.rewards.traits import BY_PROMPT, Traits
from sidebranch.rows import Rows
from sidebranch.runtime.job import Job
from sidebranch.text.chats import printable

_TEXTS = ("prompts", "completions")


class FunctionReward(Evaluator):
    class Keys(RecipeKeys):
        function: Any = None
        group_column: Text | None = None

    runs_code = True

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        self._function = _find_function(recipe, setup)
        parameters = _read_parameters(self._function, recipe)
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self._names = [each.name for each in named]
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._needed = [each.name for each in named if each.default is each.empty]
        raw = [name for name in self._needed if name not in (*_TEXTS, *TRL_KEYWORDS)]
        group_column = recipe.settings.get("group_column", BY_PROMPT).strip()
        super().__init__(recipe, setup, [*raw, *filter(None, [group_column])])
        if recipe.name == recipe.kind:
            self.name = getattr(self._function, "__name__", recipe.name)
        self.traits = Traits(
            reads_prompt="prompts" in self._needed,
            group_by=[group_column],
            takes_given=True,
            raw_columns=[name for name in raw if name != group_column],
        )

    def evaluate_chunk(self, chunk: Call, job: Job) -> Rows[Result]:
        absent = [name for name in self.traits.raw_columns if chunk.given and not find_key(name, chunk.given.names)]
        # A missing column fails each row instead of raising. That suits a reward of weight 0 in a sum, which is only
        # logged.
        if absent and chunk.on_error is OnError.REPORT:
            return [missing_value(absent[0])] * len(chunk)
        return self._evaluate_cuts(chunk, job) if chunk.cuts else self._evaluate_together(chunk, job)

    def _evaluate_cuts(self, chunk: Call, job: Job) -> Rows[Result]:
        """Scores the turns of rollouts, calling the user's function separately on each rollout's prefix up to each
        turn.

        Passed together, the prefixes would look to the function like competing responses to one prompt.
        """

        def evaluate(piece: Call) -> dict[int, Result | RowError]:
            job.check_cancelled()
            return dict(zip(piece.ids, piece.screen(self._evaluate_together(piece, job)), strict=True))

        whole = [index for index, row in enumerate(chunk.ids) if chunk.cuts[row].turn is None]
        alone = [[index] for index, row in enumerate(chunk.ids) if chunk.cuts[row].turn is not None]
        pieces = [replace(chunk.select(indices), cuts=()) for indices in (*alone, whole) if indices]
        is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))
        found = job.map(evaluate, pieces) if is_async else map(evaluate, pieces)
        results = {row: result for piece in found for row, result in piece.items()}
        return [results[row] for row in chunk.ids]

    def _evaluate_together(self, chunk: Call, job: Job) -> Rows[Result]:
        try:
            return self._call(chunk, job)
        except FunctionRaisedError as raised:
            error = self._describe(raised)
        if chunk.on_error.is_training:  # In training, raise, so that the function's author sees the bug.
            raise InputError(error.cause) from error.__cause__
        found = self._isolate(chunk, error, job)
        return [found[row] for row in chunk.ids]

    def _call(self, chunk: Call, job: Job) -> list[Result | RowError]:
        assert chunk.given is not None
        values = call_guarded(partial(self._function, **self._arguments(chunk.given)), _as_list, job)
        if isinstance(values, str) or len(values) != len(chunk):
            found = f"a {values}" if isinstance(values, str) else f"{len(values):,} scores"
            wanted = f"for {len(chunk):,} completions; it must return a list with one for each"
            raise InputError(self._message(f"returned {found} {wanted}"))
        return list(map(self._result, values))

    def _result(self, value: Any) -> Result | RowError:
        if not math.isnan(score := _as_score(value)):
            return Result(score)
        cause = f"the function {self.name} returned {printable(repr(value)):.40}, not a finite number"
        return RowError(cause, Fault.DATA if value is None else Fault.RESPONSE)

    def _isolate(self, call: Call, error: RowError, job: Job) -> dict[int, Result | RowError]:
        """Bisects a batch on which the user's function raised, to fail only the responses that cause the exception.

        Responses that form a group, such as those to one prompt, still get their scores from a single function call.
        """

        def attempt(piece: Call) -> dict[int, Result | RowError]:
            try:
                return dict(zip(piece.ids, self._call(piece, job), strict=True))
            except FunctionRaisedError as raised:
                return self._isolate(piece, self._describe(raised), job)

        if len(set(call.records or call.ids)) == 1:
            return dict(zip(call.ids, call.screen([error] * len(call)), strict=True))
        if len(pieces := split_by_count(call, self.traits, (len(call) + 1) // 2)) > 1:
            return {row: value for piece in pieces for row, value in attempt(piece).items()}
        # The remaining responses are one group, which must be scored together. Bisect it only to find the input records
        # that raise, and then score all its other records in one function call.
        culprits = self._find_culprits(call, job)
        if not culprits:
            return dict(zip(call.ids, call.screen([error] * len(call)), strict=True))
        rest = call.failing(culprits).without_failed()
        return {**culprits, **(attempt(rest) if len(rest) else {})}

    def _find_culprits(self, call: Call, job: Job) -> dict[int, RowError]:
        keys = call.records or call.ids
        distinct = list(dict.fromkeys(keys))
        culprits = dict[int, RowError]()
        for half in map(set, (distinct[: len(distinct) // 2], distinct[len(distinct) // 2 :])):
            piece = call.select([index for index, key in enumerate(keys) if key in half])
            try:
                self._call(piece, job)
            except FunctionRaisedError as raised:
                if len(half) > 1:
                    culprits |= self._find_culprits(piece, job)
                else:
                    culprits |= zip(piece.ids, piece.screen([self._describe(raised)] * len(piece)), strict=True)
        return culprits

    def _arguments(self, given: CallerArguments) -> dict[str, Any]:
        offered = given.names
        spellings = {name: key for name in self._names if (key := find_key(name, offered))}
        if missing := [name for name in self._needed if name not in spellings]:
            if missing[0] in TRL_KEYWORDS:
                raise InputError(self._message(f"needs {missing[0]}, which only TRL's trainers pass"))
            found = ", ".join(map(repr, given.columns)) or "none"
            raise InputError(self._message(f"needs the column {missing[0]!r}, but got {found}"))
        keys = ({name: name for name in offered} if self._takes_any else {}) | spellings
        return {name: given.argument(key) for name, key in keys.items()}

    def _describe(self, raised: FunctionRaisedError) -> RowError:
        """Converts an exception from the user's function into the error of one response.

        Control characters are escaped, since the exception's message may quote the response.
        """
        error = raised.__cause__ or raised
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}, line {frame.lineno}"
        row_error = RowError(self._message(f"raised {type(error).__name__}: {printable(one_line(error))} ({place})"))
        row_error.__cause__ = error
        return row_error

    def _message(self, cause: str) -> str:
        return f"{self.source}: its function {cause}"


def _as_list(returned: Any) -> list[Any] | str:
    """Converts what the user's function returned into a list. If it is not list-like, returns its type's name."""
    is_list = isinstance(returned, Iterable) and not isinstance(returned, str | bytes | Mapping | set)
    return list(returned) if is_list else type(returned).__name__


def _as_score(value: Any) -> float:
    """Converts one score from the user's function to a float, or to NaN if it is not a number that is finite in
    float32.
    """
    try:
        score = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan
    return score if abs(score) <= LARGEST else math.nan


def _read_parameters(function: Callable[..., Any], recipe: Recipe) -> list[inspect.Parameter]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # A built-in function may have no signature.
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
        except (Exception, SystemExit) as error:  # Importing runs arbitrary code, which may raise anything.
            raise recipe.error(f"cannot load {named}: {type(error).__name__}: {one_line(error)}") from error
        setup.sources += filter(Path.is_file, [Path(vars(module).get("__file__") or "")])
    if not callable(found):
        forms = '"file.py:name", "package.module:name" or, in a dict, a callable'
        raise recipe.error(f"function must name a function, as {forms}; not {named!r:.80}")
    function: Callable[..., Any] = found
    return function


def _import_file(file: Path) -> Any:
    """Imports a Python file. The file runs only once, however many recipes name it, unless its content has changed."""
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
