"""An optimiser step against TRL's RewardTrainer: the same pairs, batches and trainable weights, in float32."""

import random
import time
from itertools import islice

import peft
import pytest
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, TrainerCallback
from trl import RewardConfig, RewardTrainer

from sidebranch.api.building import prepare
from sidebranch.benchmark.baselines.scoring import load_model
from sidebranch.benchmark.comparison import Comparison, Rounds
from sidebranch.data.fields import make_reader
from sidebranch.progress import progress_bar
from sidebranch.training.fitting import Stage, make_trainer
from sidebranch.training.learner import present_head, scalar_learner
from sidebranch.training.packing import Example
from sidebranch.training.pairs import read_pairs
from sidebranch.training.settings import Tuning


class Clock(TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.started = time.perf_counter()

    def on_step_end(self, args, state, control, **_):
        self.seconds, control.should_save = time.perf_counter() - self.started, False


def step(trainer):
    """Returns the seconds of the trainer's one step, batching included, and its loss."""
    trainer.add_callback(clock := Clock())
    loss = trainer.train().training_loss
    return clock.seconds, loss


@pytest.mark.parametrize("tune", ["lora", "all"])
def test_a_step(tune, scalar_model, rounds, report, pytestconfig, tmp_path):
    if not (file := pytestconfig.getoption("--hh-rlhf")):
        pytest.skip("needs --hh-rlhf")
    pairs, _ = read_pairs(make_reader(), file, 0, 0)
    order, size = iter(random.Random(0).sample(pairs.indices, len(pairs.indices))), 4
    _, setup = prepare(scalar_model, dtype="float32", device="cpu")
    tuning, encoder = Tuning(tune, batch_size=size).with_defaults(), setup.chat_encoder(setup.model)
    our_seconds, their_seconds = [], []
    for _ in range(rounds):
        exchanges = [pairs.sides[side].exchange for pair in islice(order, size) for side in pair]
        examples = [Example(encoded.ids, len(encoded.ids) - 1) for encoded in encoder.encode(exchanges)]
        learner = scalar_learner(setup.model, present_head(setup.model, None), tuning, setup.placement)
        stage = Stage("the reward", None, size, lambda *_, examples=examples: examples)
        ours, our_loss = step(make_trainer(learner, stage, tuning, setup.placement, tmp_path, progress_bar(False)))

        chats = [[*exchange.prompt, *exchange.response] for exchange in exchanges]
        config = RewardConfig(
            tmp_path,
            per_device_train_batch_size=size,
            num_train_epochs=1,
            **{"bf16": False, "gradient_checkpointing": False, "use_cpu": True, "max_length": None},
            **{"report_to": "none", "save_strategy": "no", "disable_tqdm": True},
        )
        lora = peft.LoraConfig(task_type="SEQ_CLS", r=16, lora_alpha=32, target_modules="all-linear")
        trainer = RewardTrainer(
            load_model(AutoModelForSequenceClassification, setup.checkpoint),
            config,
            train_dataset=Dataset.from_dict({"chosen": chats[::2], "rejected": chats[1::2]}),
            peft_config=lora if tune == "lora" else None,
        )
        sizes = [
            sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
            for model in (learner, trainer.model)
        ]
        theirs, their_loss = step(trainer)
        assert sizes[0] == sizes[1]
        assert our_loss == pytest.approx(their_loss, abs=1e-4)
        our_seconds.append(ours)
        their_seconds.append(theirs)
    comparison = Comparison(Rounds(seconds=our_seconds), {"TRL": Rounds(seconds=their_seconds)})
    report.add_speed_ups("training", tune, comparison, trl=(["TRL"], 1.3))
