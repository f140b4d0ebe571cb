"""Starts and finishes a training run, and holds the model, pairs and work folder that every `train` command needs."""

import json
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import PartialState

from sidebranch.api.building import read_arguments, set_up
from sidebranch.api.loading import load
from sidebranch.config.fingerprint import fingerprint
from sidebranch.config.options import Scope, options_in
from sidebranch.config.recipe import Recipe
from sidebranch.errors import InputError, ModelError, UnsupportedError
from sidebranch.rewards.base import Reward, warn_of_truncation
from sidebranch.rewards.setup import Setup
from sidebranch.runtime.architectures import read_decoder_architecture
from sidebranch.runtime.stats import Progress
from sidebranch.text.chats import Exchange
from sidebranch.text.encoding import Encoded, find_notices, find_truncation
from sidebranch.training.held_out import measure
from sidebranch.training.hybrids import is_hybrid
from sidebranch.training.pairs import Side, TrainingPairs, naming_records
from sidebranch.training.saving import can_be_base, stored_options
from sidebranch.training.settings import Tuning
from sidebranch.training.work import WorkFolder, digest

_BATCH = 128  # Results are saved after this many responses.
_OTHER_MODEL = (
    "Training needs a native decoder or a hybrid one; choose such a model, or train this one with TRL's RewardTrainer "
    "and score the result here"
)


@dataclass(frozen=True)
class Result:
    folder: Path  # It stays inside the work folder until it is published.
    findings: dict[str, Any]
    calibrate: Callable[[Callable[[], Reward]], None] | None = None  # It adds what only the saved reward can measure.


@dataclass(frozen=True)
class Run:
    recipe: Recipe
    setup: Setup
    tuning: Tuning
    pairs: TrainingPairs
    held_out: TrainingPairs
    work: WorkFolder
    standalone: bool | None
    _warned: set[str] = field(default_factory=set)

    @property
    def shared_options(self) -> dict[str, Any]:
        """These options, such as the device and dtype, apply to every model that the run loads."""
        values = {name: getattr(self.setup.options, name) for name in options_in(Scope.PROCESS)}
        return {name: value for name, value in values.items() if value is not None}

    def fingerprint(self, setup: Setup | None = None) -> str:
        """Returns a digest of the models that `setup` has opened, and of their settings. It defaults to the run's."""
        setup = setup or self.setup
        return fingerprint((self.recipe.settings, setup.placement.dtype), setup.options, setup.sources)

    def is_standalone(self, has_score: bool) -> bool:
        """Says whether the trained model is saved with all its weights, rather than as an adapter."""
        checkpoint = self.setup.checkpoint
        can_be_adapter = self.tuning.tune == "lora" and can_be_base(checkpoint, has_score)
        if self.standalone is False and self.tuning.tune == "lora" and not can_be_adapter:
            cause = "PEFT could not load it as this adapter's base, so the result has all the weights"
            warnings.warn(f"{checkpoint.name}: {cause}, in spite of --no-standalone", stacklevel=1)
        return not can_be_adapter or (checkpoint.is_local if self.standalone is None else self.standalone)

    def warn_of(self, encoded: Sequence[Encoded], max_length: int) -> None:
        """Warns of what was cut from the chats, and once in a run of each thing that their template left out."""
        warn_of_truncation(find_truncation(encoded, max_length), len(encoded))
        for notice in find_notices(encoded):
            if notice not in self._warned:
                warnings.warn(notice, stacklevel=1)
                self._warned.add(notice)

    @contextmanager
    def without_repeated_warnings(self) -> Iterator[None]:
        """A trained folder that scores the run's pairs would give the warnings that training has given."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "|".join(["truncated", ".*never trained", *map(re.escape, self._warned)]))
            yield

    def for_each(
        self,
        task: str,
        depends_on: Any,
        sides: Sequence[Side],
        items: Sequence[Any],
        compute: Callable[[slice, Progress], Sequence[Any]],
        batch: int = _BATCH,
    ) -> list[Any]:
        """Calls `WorkFolder.cached` on one item for each side. An error names the side's record."""

        def compute_part(part: slice, progress: Progress) -> Sequence[Any]:
            with naming_records(sides[part]):
                return compute(part, progress)

        return self.work.cached(task, depends_on, items, compute_part, batch)

    def loader(self, folder: Path) -> Callable[[], Reward]:
        """Returns a function that loads the reward in `folder` at its first call, and then reuses it."""
        return cache(lambda: load(folder, **self.shared_options, max_length=self.setup.options.max_length))

    def save(self, inputs: Any, write: Callable[[Path], None], findings: dict[str, Any]) -> Result:
        """Has `write` fill the result's folder, unless an earlier run did so from the same inputs."""
        folder = self.work.write_once(f"result-{digest(inputs, self.fingerprint(), self.standalone)}", write)
        return Result(folder, {"tuning": asdict(self.tuning), **findings})

    def finish(self, result: Result) -> dict[str, Any]:
        """Scores the held-out pairs with the saved files, moves those to the output folder, and returns the report."""
        reward, held_out = self.loader(result.folder), self.held_out

        def score(part: slice, progress: Progress) -> Sequence[float]:
            with self.without_repeated_warnings():
                return list(reward().score(**as_arguments(held_out.exchanges[part]), progress=progress))

        figures = None
        if held_out.sides:
            scores = self.for_each("held-out scores", result.folder.name, held_out.sides, held_out.exchanges, score)
            figures = measure(held_out, scores)
        if result.calibrate:
            result.calibrate(reward)
        report = {"kind": self.recipe.kind, "pairs": len(self.pairs.indices), **result.findings, "held_out": figures}
        if self.work.is_main:
            (result.folder / "training.json").write_text(json.dumps(report, indent=1) + "\n")
        self.work.publish(result.folder)
        return report


def as_arguments(exchanges: Sequence[Exchange]) -> dict[str, Any]:
    """Returns the arguments of `score` and `explain` that stand for the exchanges, with their template variables."""
    rows = [dict(exchange.variables) for exchange in exchanges]
    return {
        "prompts": [exchange.prompt for exchange in exchanges],
        "responses": [exchange.response for exchange in exchanges],
        "columns": {"tools": [row.pop("tools", None) for row in rows], "chat_template_kwargs": rows}
        if any(rows)
        else {},
    }


@contextmanager
def start_run(
    kind: str,
    arguments: dict[str, Any],
    settings: dict[str, Any],
    tuning: Tuning,
    split: tuple[TrainingPairs, TrainingPairs],
    output: Path,
    standalone: bool | None,
) -> Iterator[Run]:
    """Opens the model and locks the work folder. `arguments` are those of `load`; `settings` override the recipe's."""
    transformers.logging.disable_progress_bar()
    recipe, given = read_arguments(**arguments)
    if recipe.kind not in (None, kind):
        raise recipe.error(f"is a {recipe.kind} recipe, but this command trains a {kind} reward")
    local_rank = os.environ.get("LOCAL_RANK")  # torchrun and accelerate set it, with one process for each GPU.
    if local_rank and (recipe.options | given).get("device") == "cuda":
        given["device"] = f"cuda:{local_rank}"
    recipe, setup = set_up(replace(recipe, kind=kind, settings=recipe.settings | settings), given)
    _check_model(setup)
    _check_options(setup, is_launched=bool(local_rank))
    processes = PartialState(cpu=setup.placement.device.type == "cpu", timeout=timedelta(hours=12))
    work = WorkFolder(output, processes)
    with work.locked():
        yield Run(recipe, setup, tuning, *split, work, standalone)


def _check_model(setup: Setup) -> None:
    """Refuses a model that the engine cannot run. The slower path, which scoring would advise, cannot train it."""
    if is_hybrid(setup.checkpoint):
        return
    try:
        read_decoder_architecture(setup.checkpoint)
    except UnsupportedError as error:
        raise ModelError(f"{error}. {_OTHER_MODEL}") from None


def _check_options(setup: Setup, is_launched: bool) -> None:
    if setup.options.reference is not None:
        raise InputError("--reference makes a DPO reward, which has nothing to train here")
    if setup.options.backend == "transformers":
        raise InputError("training needs the triton or the torch backend; leave --backend out")
    if setup.placement.dtype == torch.float16:
        raise InputError("gradients overflow in float16; train in bfloat16 or float32")
    if setup.placement.device.index and not is_launched:
        raise InputError("choose the GPU to train on with CUDA_VISIBLE_DEVICES, and not with --device cuda:N")
    stored_options(setup)  # One that a recipe cannot hold would otherwise fail only after the training.
