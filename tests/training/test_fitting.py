from types import SimpleNamespace

import pytest
import torch
from rich.progress import Progress

from sidebranch.training.fitting import Stage, make_trainer
from sidebranch.training.settings import Tuning


@pytest.mark.parametrize(("processes", "warm_up"), [(1, 80), (8, 10)])
def test_warming_up_takes_a_thirtieth_of_the_steps_that_the_processes_share(processes, warm_up, tmp_path):
    tuning, stage = Tuning(epochs=1, batch_size=1, learning_rate=1e-4), Stage("a", None, 2400, None)
    placement = SimpleNamespace(device=torch.device("cpu"), dtype=torch.float32)
    trainer = make_trainer(torch.nn.Linear(1, 1), stage, tuning, placement, tmp_path, Progress(), processes)
    assert trainer.args.warmup_steps == warm_up
