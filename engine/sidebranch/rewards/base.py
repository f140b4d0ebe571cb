"""`Evaluator`, the base class of every kind of reward.

A subclass declares its recipe's keys in `Keys`, and implements `evaluate_chunk`.
"""

import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from sidebranch.config.fingerprint import clients_fingerprint
from sidebranch.config.keys import RecipeKeys
from sidebranch.config.recipe import SERVER, Recipe
from sidebranch.errors import Fault, InputError, ModelError, NotFiniteError, RowError
from sidebranch.rewards.call import Call, OnError, make_call
from sidebranch.rewards.columns import Cell, VariablesError, is_blank, missing_value
from sidebranch.rewards.floor import Floor, Interval
from sidebranch.rewards.results import TRUNCATED, UNSCORED, WARNED, Result, Results
from sidebranch.rewards.splitting import split_into_chunks, with_other_ranks
from sidebranch.rewards.traits import Traits
from sidebranch.rows import Rows
from sidebranch.runtime.engine import Engine
from sidebranch.runtime.job import Job
from sidebranch.text.chats import Exchanges, TextForm

if TYPE_CHECKING:  # A server's client has no torch.
    from sidebranch.rewards.setup import Setup

MODEL_COUNTS = (UNSCORED, TRUNCATED, WARNED)

_TRIAL_PROMPT = "What is 2 + 2?"
_TRIAL_RESPONSES = ("4", "It is 5.", "I do not know.", "no no no no")
_TRIAL_CELL = "4"


class Evaluator(ABC):
    """Computes a result for each row of a call. Each kind of reward, the sum and a server's client are evaluators."""

    Keys: ClassVar[type[RecipeKeys]] = RecipeKeys  # The keys that a recipe of this kind may have.
    takes_label: ClassVar[bool] = False
    runs_code: ClassVar[bool] = False
    reads_failed_rows: ClassVar[bool] = False  # Whether `evaluate_chunk` is also given the rows in `chunk.errors`.
    traits = Traits(counts=MODEL_COUNTS)
    limits = Interval()  # The lowest and highest possible scores.
    fingerprint: Callable[[], str]  # Returns a digest of everything that could change a score.
    files_digest: str  # A digest of the files as loaded, which is the same on any machine and device.

    def __init__(self, recipe: Recipe, setup: "Setup | None", columns: Iterable[str] = ()) -> None:
        self.name = recipe.name
        self.source = recipe.source
        self.has_model = bool(recipe.model)
        self.engine = setup.engine if setup else Engine()
        options = vars(setup.options) if setup else recipe.options
        self._tools = options.get("tools")
        self._is_client = recipe.kind == SERVER
        # The columns that a call must have. A function's `tools` parameter may be filled from the option instead.
        self.columns = tuple(
            name for name in dict.fromkeys(columns) if not (name == "tools" and self._tools and self.runs_code)
        )
        self.given_name: str | None = options.get("name")
        self.floor = Floor(None if options.get("floor") is None else float(options["floor"]))
        self._has_had_trial = False

    @abstractmethod
    def evaluate_chunk(self, chunk: Call, job: Job) -> Rows[Result]:
        """Renders a chunk's responses, submits them to `job`, and reduces the results. Chunks run concurrently."""

    @classmethod
    def named_files(cls, recipe: Recipe) -> dict[str, Path]:
        """Returns the files that the recipe names, other than models, keyed by what error messages call them."""
        return {key: value for key, value in recipe.settings.items() if isinstance(value, Path)}

    @classmethod
    def merge_settings(cls, recipe: Recipe, stored: Recipe) -> dict[str, Any]:
        """Merges a recipe's settings over those stored in the trained folder that it names as its model."""
        return stored.settings | recipe.settings

    @classmethod
    def part_options(cls, recipe: Recipe, given: dict[str, Any]) -> list[tuple[Recipe, dict[str, Any]]]:
        """Returns the rewards that this one is made of, each with the options that override its recipe's."""
        return []

    @property
    def paths(self) -> list[str]:
        """Describes how each of the reward's models runs, and why."""
        return [runner.path for runner in self.engine.runners]

    def count_clients_tools(self) -> None:
        """Adds a client's own `tools` option to the fingerprint that it got from its server."""
        self.fingerprint = partial(clients_fingerprint, self.fingerprint(), self._tools)

    def clear_cache(self) -> None:
        self.engine.reset(free_memory=False)

    def release(self, *, weights: bool = False) -> None:
        self.clear_cache()
        self.engine.reset(free_memory=True, move_weights=weights)

    def evaluate(self, call: Call, job: Job) -> Results:
        """Scores a call of any size, by `admit`, `split`, `evaluate_piece` and `settle`.

        A sum calls those methods of its parts directly, so that the parts' chunks run concurrently.
        """
        call = self.admit(call)
        return self.settle(call, job.map(partial(self.evaluate_piece, job=job), self.split(call)), job)

    def admit(self, call: Call) -> Call:
        """Gathers each group's rows from other ranks, and fails the rows that lack a needed prompt or column."""
        if call.ranks and self.traits.spans_ranks:
            call = with_other_ranks(call, self.traits, self.columns)
        call = call.with_tools(self._tools, self.traits.reads_prompt, keeps_empty=self._is_client)
        found = self.find_unusable(call)
        # A row that a sum's `only_if` gate skipped needs no prompt or columns. In any other row, an error in the prompt
        # or columns replaces an error in the response, so that all responses to one prompt fail alike.
        call = call.failing({row: error for row, error in found.items() if not call.is_spared(row)})
        if call.errors:
            call.screen(list(map(call.errors.get, call.ids)))
        return call

    def find_unusable(self, call: Call) -> dict[int, RowError]:
        """Returns the errors, by row id, of the rows whose prompt or columns this reward cannot use."""
        found = {}
        for name in reversed(self.traits.text_columns(self.columns)):
            for row, cell in zip(call.ids, call.columns[name], strict=True):
                if isinstance(cell, RowError):
                    found[row] = cell
                elif not self.has_value(name, cell):
                    found[row] = missing_value(name)
        needs_prompt = self.traits.reads_prompt and not self.traits.takes_given
        for row, error in call.prompt_errors.items():
            if needs_prompt or (call.on_error is OnError.RAISE and not isinstance(error, VariablesError)):
                found[row] = error
        return found

    def has_value(self, column: str, cell: Cell) -> bool:
        return not is_blank(cell)

    def split(self, call: Call) -> list[Call]:
        return split_into_chunks(call, self.traits) if self.has_model and self.engine.runners else [call]

    def evaluate_piece(self, piece: Call, job: Job) -> Results:
        chunk = piece if self.reads_failed_rows else piece.without_failed()
        rows = list(self.evaluate_chunk(chunk, job)) if len(chunk) or self.reads_failed_rows else []
        scores = array("f", [row.score if isinstance(row, Result) else 0 for row in rows])  # Rounds to float32.
        for index, (row, score) in enumerate(zip(rows, scores, strict=True)):
            if isinstance(row, Result):
                row.score = score
                if not (row.error or math.isfinite(score)):
                    rows[index] = NotFiniteError(f"its score is {score}, and not a finite float32")
        found = dict(zip(chunk.ids, chunk.screen(rows), strict=True))
        return {row: _as_result(found[row] if row in found else piece.errors[row]) for row in piece.ids}

    def settle(self, call: Call, pieces: Iterable[Results], job: Job) -> Results:
        """Merges the chunks' results. In a trainer's call, failed rows also get the floor, a low fallback score."""
        results = {row: result for piece in pieces for row, result in piece.items()}
        self.floor.observe_results(results.values())
        if call.on_error.is_training:
            self._give_floor(call, results, job)
        return {row: result for row, result in results.items() if row >= 0} if call.ranks else results

    def limits_of(self, call: Call, index: int) -> Interval:
        return self.limits

    def _give_floor(self, call: Call, results: Results, job: Job) -> None:
        failed = {
            index: (result, result.error)
            for index, result in enumerate(map(results.__getitem__, call.ids))
            if result.error and result.has_failed
        }
        needs_history = False
        given = self.floor.chosen(call.floor)
        if failed and call.on_error is OnError.FLOOR_OR_NONE and not self.traits.takes_given:
            _share_data_faults(call, failed)
        for index, (result, error) in failed.items():
            if math.isnan(result.score) and (error.fault is Fault.RESPONSE or call.on_error is OnError.FLOOR):
                result.is_floor = True
                result.limit = self.limits_of(call, index).worst(call.is_penalty)
                needs_history |= result.limit is None and (given is None or call.is_penalty)
        if failed and not (self.floor.seen or self._has_had_trial) and (needs_history or self.has_model):
            self._run_trial(call.select([min(failed)]), job)
        if call.ranks and self.limits.worst(call.is_penalty) is None:  # A group's real scores may be on another rank.
            self.floor.observe(score for seen in call.ranks.gather(self.floor.seen) for score in seen or ())
        if failed:
            self.floor.assign([result for result, _ in failed.values()], call.is_penalty, given)

    def _run_trial(self, row: Call, job: Job) -> None:
        """Scores a few trivial responses, so that the floor can be set below real scores.

        Raises if a reward with a model can score none of them.
        """
        errors = []
        for trial in (trial_like(row), plain_trial(self.columns, self.traits, row.form)):
            with suppress(InputError):
                results = self.evaluate(trial, job)
                errors = [result.error for result in results.values() if result.error]
            if self.floor.seen:
                break
        if self.has_model and errors and not self.floor.seen:
            if self.find_unusable(replace(row, prompt_errors={})):
                # The row's columns are unusable, so the failure says nothing about the reward.
                return
            kind = ModelError if isinstance(errors[0], ModelError) else InputError
            raise kind(f"{self.source}: cannot score even a short trial response: {errors[0]}")
        self._has_had_trial = True


def _share_data_faults(call: Call, failed: dict[int, tuple[Result, RowError]]) -> None:
    """Copies a row's data error to the other failed rows that have the same prompt and columns.

    Those rows then all get None, instead of some getting None and some the floor.
    """

    def data_of(index: int) -> tuple[int, int, str]:
        variables = call.exchanges.variables[index] if call.exchanges.variables else None
        return id(call.exchanges.prompts[index]), id(variables), repr([cells[index] for cells in call.columns.values()])

    unscored = {index: pair for index, pair in failed.items() if math.isnan(pair[0].score)}
    faults = {data_of(index): error for index, (_, error) in unscored.items() if error.fault is Fault.DATA}
    if not faults:
        return
    for index, (result, _) in unscored.items():
        if error := faults.get(data_of(index)):
            result.error = error
            failed[index] = (result, error)


def _as_result(row: Result | RowError) -> Result:
    return row if isinstance(row, Result) else Result(error=row)


def plain_trial(
    columns: Iterable[str], traits: Traits, form: TextForm = TextForm.CHAT, cell: str = _TRIAL_CELL, count: int = 4
) -> Call:
    """Returns a call with a trivial prompt and responses, to test whether a reward can score at all."""
    cells = {name: [cell] * count for name in columns}
    return make_call(
        cells, _TRIAL_PROMPT, _TRIAL_RESPONSES[:count], cells, traits=traits, form=form, on_error=OnError.REPORT
    )


def trial_like(row: Call) -> Call:
    """Returns a call that scores the trial responses with the prompt and columns of `row`, a call of one row."""
    count = len(_TRIAL_RESPONSES)
    call = row.select([0] * count)
    return replace(
        call,
        exchanges=Exchanges(call.exchanges.prompts, list(_TRIAL_RESPONSES), call.exchanges.variables),
        ids=range(count),
        explain=False,
        on_error=OnError.REPORT,
        errors={},
        prompt_errors=dict.fromkeys(range(count), error) if (error := row.prompt_errors.get(row.ids[0])) else {},
        given=row.given and row.given.for_trial(row.given.selected(row.given.prompts)[0], _TRIAL_RESPONSES),
        ranks=None,
        cuts=(),
    )
