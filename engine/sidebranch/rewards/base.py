"""`Evaluator`, the base class of every reward.

A subclass declares the keys of its recipe (its TOML configuration) in `Keys`, and implements `evaluate_chunk`.
"""

import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from sidebranch.config.fingerprint import clients_fingerprint
from sidebranch.config.keys import RecipeKeys
from sidebranch.config.option_files import content_files
from sidebranch.config.recipe import SERVER, Recipe
from sidebranch.errors import Fault, InputError, ModelError, NotFiniteError, RowError
from sidebranch.rewards.call import Call, OnError, make_call
from sidebranch.rewards.columns import Cell, VariablesError, is_blank, missing_value
from sidebranch.rewards.decisions import DecisionCall, Decisions
from sidebranch.rewards.floor import Floor, Interval
from sidebranch.rewards.log_probs import LogProbCall, LogProbs
from sidebranch.rewards.results import TRUNCATED, UNSCORED, WARNED, Result, Results
from sidebranch.rewards.splitting import split_into_chunks, with_other_ranks
from sidebranch.rewards.traits import Traits
from sidebranch.rows import Rows
from sidebranch.runtime.engine import Engine
from sidebranch.runtime.job import Job
from sidebranch.text.chats import Exchanges, TextForm

if TYPE_CHECKING:  # This module must import without torch, which the HTTP client does not need.
    from sidebranch.rewards.setup import Setup

MODEL_COUNTS = (UNSCORED, TRUNCATED, WARNED)

_TRIAL_PROMPT = "What is 2 + 2?"
_TRIAL_RESPONSES = ("4", "It is 5.", "I do not know.", "no no no no")
_TRIAL_CELL = "4"


class Evaluator(ABC):
    """Scores a batch of responses. Every reward is a subclass, including the weighted sum and the HTTP client."""

    Keys: ClassVar[type[RecipeKeys]] = RecipeKeys  # The schema of this reward's recipe (its TOML configuration).
    takes_label: ClassVar[bool] = False
    runs_code: ClassVar[bool] = False
    # Whether `evaluate_chunk` is also given the responses that have already failed validation.
    reads_failed_rows: ClassVar[bool] = False
    searches_in_rounds = False  # Whether a call with `top` runs `best.search`.
    traits = Traits(counts=MODEL_COUNTS)
    models = frozenset[int]()  # The numbers of its models in the engine, which other rewards may share.
    limits = Interval()  # The lowest and highest possible scores.
    fingerprint: Callable[[], str]  # Returns a digest of everything that could change a score.
    files_digest: str  # A digest of the loaded model and recipe files, which is the same on any machine and device.

    def __init__(self, recipe: Recipe, setup: "Setup | None", columns: Iterable[str] = ()) -> None:
        self.name = recipe.name
        self.source = recipe.source
        self.has_model = bool(recipe.model)
        self.engine = setup.engine if setup else Engine()
        options = vars(setup.options) if setup else recipe.options
        self._tools = options.get("tools")
        self._is_client = recipe.kind == SERVER
        # The dataset columns that the caller must supply. If a user's reward function takes `tools` and the reward has
        # a `tools` option, no such column is needed.
        self.columns = tuple(
            name for name in dict.fromkeys(columns) if not (name == "tools" and self._tools and self.runs_code)
        )
        self.given_name: str | None = options.get("name")
        self.floor = Floor(None if options.get("floor") is None else float(options["floor"]))
        self._has_had_trial = False

    @abstractmethod
    def evaluate_chunk(self, chunk: Call, job: Job) -> Rows[Result]:
        """Scores one chunk of a batch: tokenises it, runs the model through `job`, and returns a result per response.

        The chunks of one batch run concurrently.
        """

    @classmethod
    def named_files(cls, recipe: Recipe) -> dict[str, Path]:
        """Returns the paths in the recipe, other than models, keyed by the name that error messages use."""
        files = {f"messages[{index}]": file for index, file in content_files(recipe.settings).items()}
        return files | {key: value for key, value in recipe.settings.items() if isinstance(value, Path)}

    @classmethod
    def merge_settings(cls, recipe: Recipe, stored: Recipe) -> dict[str, Any]:
        """Merges a recipe's settings over `stored`, the recipe that training saved in the model's folder."""
        return stored.settings | recipe.settings

    @classmethod
    def part_options(cls, recipe: Recipe, given: dict[str, Any]) -> list[tuple[Recipe, dict[str, Any]]]:
        """Returns the recipe and the load options of each reward within this one. Only a weighted sum has any."""
        return []

    @property
    def paths(self) -> list[str]:
        """Describes which implementation runs each of the reward's models, such as ours or transformers', and why."""
        return [runner.path for runner in self.engine.runners]

    def count_clients_tools(self) -> None:
        """Adds an HTTP client's own `tools` option to the server's fingerprint, a digest of what affects scores."""
        self.fingerprint = partial(clients_fingerprint, self.fingerprint(), self._tools)

    def clear_cache(self) -> None:
        self.engine.reset(free_memory=False)

    def release(self, *, weights: bool = False) -> None:
        self.clear_cache()
        self.engine.reset(free_memory=True, move_weights=weights)

    def evaluate(self, call: Call, job: Job) -> Results:
        """Scores a batch of any size: validates it, splits it into chunks, scores those, and merges the results.

        A weighted sum calls the four methods itself for each of its rewards, so that all their chunks run concurrently.
        """
        call = self.admit(call)
        # A search for the best keeps its unfinished responses in the prefix cache, and other chunks would evict them.
        run = map if call.top and self.searches_in_rounds else job.map
        return self.merge_results(call, run(partial(self.evaluate_piece, job=job), self.split(call)), job)

    def log_probs(self, call: LogProbCall, job: Job) -> list[LogProbs]:
        remedy = 'load a language model with a reference, or with reference="none"'
        raise InputError(f"{self.source}: only an implicit reward gives log-probabilities; {remedy}")

    def decide(self, call: DecisionCall, job: Job) -> Decisions:
        raise InputError('only a judge answers typed questions; serve a recipe with kind = "judge"')

    def admit(self, call: Call) -> Call:
        """Prepares a batch for scoring, and marks as failed each response that lacks a needed prompt or column value.

        In distributed training, responses that must be scored together are first gathered from the other ranks.
        """
        if call.ranks and self.traits.spans_ranks:
            call = with_other_ranks(call, self.traits, self.columns)
        call = call.with_tools(self._tools, self.traits.reads_prompt, keeps_empty=self._is_client)
        found = self.find_unusable(call)
        # A response that a weighted sum skips, under its `only_if` condition, needs no prompt or columns. Otherwise an
        # error in the prompt or columns replaces an error in the response, so all responses to a prompt fail alike.
        call = call.failing({row: error for row, error in found.items() if not call.is_skipped(row)})
        if call.errors:
            call.screen(list(map(call.errors.get, call.ids)))
        return call

    def find_unusable(self, call: Call) -> dict[int, RowError]:
        """Returns an error, keyed by row id, for each response whose prompt or column values this reward cannot use."""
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

    def sample_cells(self, text: str) -> dict[str, Any]:
        """Returns `text` in the form that each column's values must have, for trial questions."""
        return dict.fromkeys(self.columns, text)

    def split(self, call: Call) -> list[Call]:
        return split_into_chunks(call, self.traits) if self.has_model and self.engine.runners else [call]

    def evaluate_piece(self, piece: Call, job: Job) -> Results:
        chunk = piece if self.reads_failed_rows else piece.without_failed()
        rows = list(self.evaluate_chunk(chunk, job)) if len(chunk) or self.reads_failed_rows else []
        # Round the scores to float32.
        scores = array("f", [row.score if isinstance(row, Result) else 0 for row in rows])
        for index, (row, score) in enumerate(zip(rows, scores, strict=True)):
            if isinstance(row, Result):
                row.score = score
                if not (row.error or math.isfinite(score)):
                    rows[index] = NotFiniteError(f"its score is {score}, and not a finite float32")
        found = dict(zip(chunk.ids, chunk.screen(rows), strict=True))
        return {row: _as_result(found[row] if row in found else piece.errors[row]) for row in piece.ids}

    def merge_results(self, call: Call, pieces: Iterable[Results], job: Job) -> Results:
        """Merges the results of a batch's chunks. In training, each failed response gets the floor, a low fallback
        score.
        """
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
        # Share the range of real scores among the ranks, since other responses to a prompt may be on another rank.
        if call.ranks and self.limits.worst(call.is_penalty) is None:
            self.floor.observe(score for seen in call.ranks.gather(self.floor.seen) for score in seen or ())
        if failed:
            self.floor.assign([result for result, _ in failed.values()], call.is_penalty, given)

    def _run_trial(self, row: Call, job: Job) -> None:
        """Scores a few dummy responses, so that the fallback score for failed responses can be set below real scores.

        Raises if a reward with a model cannot score any of them.
        """
        errors = []
        for trial in (trial_like(row), plain_trial(self.sample_cells(_TRIAL_CELL), self.traits, row.form)):
            with suppress(InputError):
                results = self.evaluate(trial, job)
                errors = [result.error for result in results.values() if result.error]
            if self.floor.seen:
                break
        if self.has_model and errors and not self.floor.seen:
            if self.find_unusable(replace(row, prompt_errors={})):
                # The dummy responses failed because of this row's column values, so the reward itself may be fine.
                return
            kind = ModelError if isinstance(errors[0], ModelError) else InputError
            raise kind(f"{self.source}: cannot score even a short trial response: {errors[0]}")
        self._has_had_trial = True


def _share_data_faults(call: Call, failed: dict[int, tuple[Result, RowError]]) -> None:
    """Copies an error in a row's prompt or columns to the other failed rows that have the same prompt and columns.

    The trainer then gets None for all of those responses, instead of None for some and a low score for others.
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
    columns: Mapping[str, Any] | Iterable[str], traits: Traits, form: TextForm = TextForm.CHAT, count: int = 4
) -> Call:
    """Returns a batch with a trivial prompt and dummy responses, to test whether a reward can score at all.

    `columns` holds the columns' names, or maps each name to its value.
    """
    values = columns if isinstance(columns, Mapping) else dict.fromkeys(columns, _TRIAL_CELL)
    cells = {name: [value] * count for name, value in values.items()}
    return make_call(
        cells, _TRIAL_PROMPT, _TRIAL_RESPONSES[:count], cells, traits=traits, form=form, on_error=OnError.REPORT
    )


def trial_like(row: Call) -> Call:
    """Returns a batch of dummy responses that have the prompt and column values of `row`, a batch of one response."""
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
        top=None,
    )
