"""One rank of a real GRPO run. It writes what each of its steps scored, for `test_ranks.py` to check."""

import json
import os
import sys
from decimal import Decimal
from pathlib import Path

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import sidebranch
from testing import tiny

folder = Path(sys.argv[1])
rewards = [sidebranch.load(recipe) for recipe in json.loads((folder / "recipes.json").read_text())]
steps = []


class Watched(GRPOTrainer):
    def _calculate_rewards(self, inputs, prompts, completions, ids):
        scores = super()._calculate_rewards(inputs, prompts, completions, ids)
        steps.append({"prompts": prompts, "completions": completions, "scores": scores.tolist()})
        return scores


# Each rank has 6 of a step's 12 completions, so the second of its three groups is split.
config = GRPOConfig(
    **{"output_dir": str(folder), "max_steps": 3, "logging_steps": 1, "save_strategy": "no", "report_to": "none"},
    **{"num_generations": 4, "per_device_train_batch_size": 6, "max_completion_length": 12},
    **{"use_cpu": True, "bf16": False, "ddp_backend": "gloo", "disable_tqdm": True},
)
data = Dataset.from_list([{"prompt": word} for word in tiny.WORDS[:9]])
trainer = Watched(tiny.make_model(head=False), rewards, config, data, processing_class=tiny.make_tokenizer())
trainer.train()

rank, keywords, errors = int(os.environ["RANK"]), {"trainer_state": trainer.state}, []
for completions in (["a", "b"], ["a"] * (2 + rank)):  # The second call is wrong on one rank alone.
    try:
        rewards[0](["?"] * 2, completions, **keywords)
        errors.append(None)
    except sidebranch.InputError as error:
        errors.append(str(error))
alone = rewards[0](["?"] * 2, ["a", "b"]) if rank else None  # A call that is not the trainer's waits for no other rank.


def centred(completions, gold):
    return [float(value - sum(gold) / len(gold)) for value in gold]


parts = {"a": {"kind": "function", "function": centred, "group_column": "task"}, "b": {"kind": "answer"}}
parts["c"] = {"kind": "sum", "weight": 0, "part": {"inner": parts["b"]}}
columns, logged, table = {"task": [1], "gold": [Decimal(rank)], "answer": ["a" if rank else None]}, {}, {}
summed = sidebranch.load({"kind": "sum", "part": parts})(
    ["?"], ["a"], log_metric=logged.__setitem__, log_extra=table.__setitem__, **keywords, **columns
)
result = {
    "summed": summed,
    "keys": [*sorted(logged), *sorted(table)],
    "steps": steps,
    "logs": trainer.state.log_history,
    "errors": errors,
    "alone": alone,
}
(folder / f"{rank}.json").write_text(json.dumps(result))
