"""Declares the flags that every `train` command takes. No torch is imported, so the CLI starts quickly."""

from dataclasses import dataclass, replace
from typing import Annotated

from typer import Option

from sidebranch.errors import InputError, check_choice

# A structural reward model reads several generated analyses of a response (side branches). As a form of dropout,
# training omits each analysis with this probability. With five analyses, 44% of pairs keep all five, and 39% keep four.
DROP = 0.15

# The default (epochs, batch size in pairs, learning rate) for each value of --tune.
_DEFAULTS = {"head": (10, 32, 1e-3), "lora": (1, 8, 2e-4), "all": (1, 8, 1e-5)}


@dataclass(frozen=True)
class Tuning:
    tune: Annotated[str, Option(help="What is trained: head, lora or all.")] = "lora"
    epochs: Annotated[int | None, Option(min=1, help="By default 1, or 10 for a head.")] = None
    batch_size: Annotated[int | None, Option(min=1, help="On each device; by default 8, or 32 for a head.")] = None
    accumulate: Annotated[int, Option(min=1, help="Batches in an optimiser step.")] = 1
    learning_rate: Annotated[float | None, Option(help="By default 2e-4; 1e-3 for a head, 1e-5 for all.")] = None
    lora_rank: Annotated[int, Option(min=1, max=512)] = 16
    gradient_checkpointing: Annotated[bool, Option(help="Recompute activations, to save memory.")] = False
    save_steps: Annotated[int, Option(min=1, help="Steps between the checkpoints that a run resumes from.")] = 100
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Of the split, the order and all sampling.")] = 0

    def with_defaults(self) -> "Tuning":
        check_choice("--tune", self.tune, list(_DEFAULTS))
        epochs, batch_size, rate = _DEFAULTS[self.tune]
        rate = rate if self.learning_rate is None else self.learning_rate
        check_flag("--learning-rate", rate, 0 < rate <= 1, "above 0, and at most 1")
        return replace(self, epochs=self.epochs or epochs, batch_size=self.batch_size or batch_size, learning_rate=rate)


def check_flag(flag: str, value: float, is_allowed: bool, wanted: str) -> None:
    if not is_allowed:
        raise InputError(f"{flag} must be a number {wanted}, not {value}")
