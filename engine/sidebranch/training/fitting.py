"""Runs one stage of training with transformers' Trainer, and resumes a stage that was interrupted."""

import json
import shutil
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from rich.progress import Progress
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from sidebranch.errors import ModelError
from sidebranch.progress import progress_bar
from sidebranch.runtime.placement import Placement
from sidebranch.training.settings import Tuning
from sidebranch.training.work import WorkFolder, digest

_MEASURED_ITEMS = 64  # the number of training items on which the loss is measured before and after training


@dataclass(frozen=True)
class Stage:
    """The name and the data of one training stage, which is one call of `Trainer.train`."""

    name: str
    # Everything but the hyperparameters that the trained weights depend on. It is hashed to decide whether saved
    # weights can be reused.
    inputs: Any
    size: int  # the number of training items in an epoch
    # A function that builds a training batch, given the indices of its items and the epoch number.
    batch: Callable[[Sequence[int], int], Any]


def fit(model: nn.Module, stage: Stage, tuning: Tuning, placement: Placement, work: WorkFolder) -> str:
    """Trains the model, or loads its weights if an interrupted run already trained them on the same inputs.

    Returns the hash of the inputs and hyperparameters, which names the saved weights in the run's temporary folder.
    """
    settings = (
        replace(tuning, save_steps=0, gradient_checkpointing=False),
        placement.dtype,
        work.processes.num_processes,
    )
    key = digest(stage.name, stage.inputs, settings)
    wrapper = _TrainerModel(model, stage.name)
    if not (work.folder / f"weights-{key}").exists():
        work.say(f"Training {stage.name} on {stage.size:,} examples")
        before = _measure_loss(wrapper, stage, tuning.batch_size or 1)
        with progress_bar(work.is_main) as bar:
            checkpoints = work.folder / f"checkpoints-{key}"
            trainer = make_trainer(model, stage, tuning, placement, checkpoints, bar, work.processes.num_processes)
            if last := _last_checkpoint(checkpoints):
                work.say(f"Resuming after step {last.name.rpartition('-')[2]}")
            trainer.train(resume_from_checkpoint=last and str(last))
        if not all(weight.isfinite().all() for weight in wrapper.state_dict().values()):
            raise wrapper.divergence_error("a weight")
        after = _measure_loss(wrapper, stage, tuning.batch_size or 1)
        work.say(f"Took {trainer.state.global_step:,} steps; the loss went from {before:.3f} to {after:.3f}")
        if after > before * 1.01 + 1e-3 and work.is_main:
            warnings.warn(
                f"in training {stage.name}, the loss rose from {before:.3f} to {after:.3f}, so the result is probably "
                "worse than the model that it started from; lower --learning-rate",
                stacklevel=1,
            )
    folder = work.write_once(f"weights-{key}", lambda new: save_file(wrapper.state_dict(), new / "weights.safetensors"))
    wrapper.load_state_dict(load_file(folder / "weights.safetensors"), strict=False)
    if work.is_main:
        shutil.rmtree(work.folder / f"checkpoints-{key}", ignore_errors=True)
    return key


@torch.no_grad()
def _measure_loss(wrapper: "_TrainerModel", stage: Stage, size: int) -> float:
    """Returns the loss on a fixed sample of the training set, to compare before and after training.

    The Trainer's own logged losses cannot show whether the loss rose, since each is on a different batch.
    """
    items = sorted({index * stage.size // _MEASURED_ITEMS for index in range(_MEASURED_ITEMS)})
    batches = [items[first : first + size] for first in range(0, len(items), size)]
    # The Trainer wraps `forward` in autocast. Call `loss` directly, so that the measurements before and after training
    # use the same precision.
    losses = [wrapper.loss(stage.batch(batch, 0)).item() * len(batch) for batch in batches]
    return sum(losses) / len(items)


def make_trainer(
    model: nn.Module,
    stage: Stage,
    tuning: Tuning,
    placement: Placement,
    folder: Path,
    bar: Progress,
    processes: int = 1,
) -> Trainer:
    items_per_step = (tuning.batch_size or 1) * tuning.accumulate * processes
    steps = (tuning.epochs or 1) * stage.size // items_per_step
    arguments = TrainingArguments(
        output_dir=str(folder),
        num_train_epochs=tuning.epochs,
        per_device_train_batch_size=tuning.batch_size,
        gradient_accumulation_steps=tuning.accumulate,
        learning_rate=tuning.learning_rate,
        warmup_steps=steps // 30,
        seed=tuning.seed,
        use_cpu=placement.device.type == "cpu",
        bf16=placement.dtype == torch.bfloat16,
        save_steps=tuning.save_steps,
        save_total_limit=2,
        logging_steps=max(steps // 20, 1),
        logging_first_step=True,
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        ddp_find_unused_parameters=False,
    )
    # Stop the Trainer from using DataParallel, which cannot split a batch that is packed into one sequence. Training on
    # several GPUs needs one process for each.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    callback = _ProgressCallback(bar, stage.name)
    trainer = Trainer(
        _TrainerModel(model, stage.name),
        arguments,
        data_collator=lambda indices: {"batch": _OpaqueBatch(stage.batch(indices, callback.epoch))},
        train_dataset=range(stage.size),
        callbacks=[callback],
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


@dataclass(frozen=True)
class _OpaqueBatch:
    """Hides a batch from the Trainer, which would otherwise search it for tensors to move to the device."""

    value: Any


class _TrainerModel(nn.Module):
    """Wraps a model for the Trainer, to keep frozen weights out of checkpoints and to fail on a non-finite loss."""

    _keys_to_ignore_on_save = None

    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        self.model = model
        self._name = name

    def forward(self, batch: _OpaqueBatch) -> dict[str, Tensor]:
        return {"loss": self.loss(batch.value)}

    def loss(self, batch: Any) -> Tensor:
        loss: Tensor = self.model(batch)["loss"]
        if not loss.isfinite():
            raise self.divergence_error("the loss")
        return loss

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Tensor]:  # type: ignore[override]
        return {name: weight.detach() for name, weight in self.named_parameters() if weight.requires_grad}

    def divergence_error(self, what: str) -> ModelError:
        return ModelError(
            f"in training {self._name}, {what} is not finite; lower --learning-rate, or check the model's weights"
        )


class _ProgressCallback(TrainerCallback):  # type: ignore[misc]
    """Updates the progress bar, and tracks the epoch for the data collator."""

    def __init__(self, bar: Progress, name: str) -> None:
        self.epoch = 0
        self._bar = bar
        self._name = name
        self._task = bar.add_task(name)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.epoch = int(state.epoch or 0)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.update(self._task, completed=state.global_step, total=state.max_steps)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" in logs:
            self._bar.update(self._task, description=f"{self._name}, loss {logs['loss']:.3f}")


def _last_checkpoint(folder: Path) -> Path | None:
    """Finds the latest complete checkpoint.

    The Trainer writes trainer_state.json last, so a checkpoint is complete if that file can be parsed.
    """
    steps = {}
    for file in folder.glob("checkpoint-*/trainer_state.json"):
        with suppress(ValueError):
            steps[json.loads(file.read_bytes())["global_step"]] = file.parent
    return steps[max(steps)] if steps else None
