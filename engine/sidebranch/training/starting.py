"""Checks a training run's model and options, and starts it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import PartialState

from sidebranch.api.building import read_arguments, set_up
from sidebranch.errors import InputError, UnsupportedError, one_line
from sidebranch.rewards.setup import Setup
from sidebranch.runtime.paths import read_decoder_architecture
from sidebranch.training.learner import is_hybrid
from sidebranch.training.pairs import TrainingPairs
from sidebranch.training.run import Run
from sidebranch.training.saving import stored_options
from sidebranch.training.settings import Tuning
from sidebranch.training.work import WorkFolder

_OTHER_MODEL = (
    "Training needs a native decoder or a hybrid one; choose such a model, or train this one with TRL's RewardTrainer "
    "and score the result here"
)
# safetensors, tokenizers and torch each report a failed write as an error of their own, and not as an `OSError`.
_FAILED_WRITE = re.compile(
    r"No space left|quota exceeded|File too large|\(os error \d+\)|file write failed|unexpected pos|iostream error"
)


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
    """Validates the model and options, locks the run's temporary folder, and yields the state of the training run.

    `arguments` are the keyword arguments of `sidebranch.load`. `settings` override those in the reward's TOML config.
    """
    transformers.logging.disable_progress_bar()
    recipe, given = read_arguments(**arguments)
    if recipe.kind not in (None, kind):
        raise recipe.error(f"is a {recipe.kind} recipe, but this command trains a {kind} reward")
    local_rank = os.environ.get("LOCAL_RANK")  # set by torchrun and accelerate, which run one process for each GPU
    if local_rank and (recipe.options | given).get("device") == "cuda":
        given["device"] = f"cuda:{local_rank}"
    recipe, setup = set_up(replace(recipe, kind=kind, settings=recipe.settings | settings), given)
    _check_model(setup)
    _check_options(setup, is_launched=bool(local_rank))
    pairs, held_out = (each.with_default_tools(setup.options.tools) for each in split)
    processes = PartialState(cpu=setup.placement.device.type == "cpu", timeout=timedelta(hours=12))
    work = WorkFolder(output, processes)
    with _reporting_a_full_disk(work), work.locked():
        yield Run(recipe, setup, tuning, pairs, held_out, work, standalone)


@contextmanager
def _reporting_a_full_disk(work: WorkFolder) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if not _FAILED_WRITE.search(str(error)):
            raise
        advice = "if the disk is full, make room and repeat the command, which resumes"
        raise OSError(f"cannot write in {work.folder} ({one_line(error)[:200]}); {advice}") from None


def _check_model(setup: Setup) -> None:
    """Raises unless the model can be trained: a decoder that our engine implements, or one with recurrent layers.

    Other models can still be scored, through slower fallbacks.
    """
    if is_hybrid(setup.checkpoint):
        return
    try:
        read_decoder_architecture(setup.checkpoint)
    except UnsupportedError as error:
        raise setup.checkpoint.error(f"{error}. {_OTHER_MODEL}") from None


def _check_options(setup: Setup, is_launched: bool) -> None:
    if setup.options.reference is not None:
        raise InputError("--reference makes a DPO reward, which has nothing to train here")
    if setup.options.backend == "transformers":
        raise InputError("training needs the triton or the torch backend; leave --backend out")
    if setup.options.tensor_parallel > 1:
        raise InputError("tensor_parallel is only for scoring; to train on several GPUs, use torchrun")
    if setup.placement.is_float8:
        raise InputError("float8 is only for scoring; train in bfloat16 or float32")
    if setup.placement.dtype == torch.float16:
        raise InputError("gradients overflow in float16; train in bfloat16 or float32")
    if setup.placement.device.index and not is_launched:
        raise InputError("choose the GPU to train on with CUDA_VISIBLE_DEVICES, and not with --device cuda:N")
    stored_options(setup)  # Raise now if an option cannot be saved in TOML, rather than after training.
