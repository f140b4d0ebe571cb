"""Takes a step of TRL's GRPOTrainer with tools. Only the sampling is scripted: TRL parses the calls and runs them."""

from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer

import sidebranch
from trainers import agents
from trainers.agent_models import right_scores
from trainers.report import Report

_GENERATIONS = 2


class Dictionary:
    """An environment, whose public methods TRL offers as tools."""

    def reset(self, **row: Any) -> None:
        pass

    def look_up(self, word: str) -> str:
        return agents.look_up(word)

    look_up.__doc__ = agents.look_up.__doc__


class _ScriptedTrainer(GRPOTrainer):
    def _generate_single_turn(self, prompt_ids: list[list[int]], *_: Any, **__: Any) -> tuple[Any, None, None]:
        return [agents.next_tokens(self.processing_class, ids) for ids in prompt_ids], None, None

    def _calculate_rewards(self, *arguments: Any) -> Any:
        self.received = super()._calculate_rewards(*arguments)
        return self.received


def check_trl(model: Path, policy: Path, folder: Path, report: Report) -> None:
    scores = right_scores(model, agents.rollouts())
    parts = {"model": {"kind": "scalar", "model": model}, "correct": {"kind": "answer", "tag": "answer"}}
    for name, tool, options in [
        ("tools", agents.look_up, {"tools": [agents.look_up]}),
        ("an environment", Dictionary().look_up, {"environment_factory": Dictionary}),
    ]:
        reward = sidebranch.load({"kind": "sum", "part": parts}, tools=[tool], device="cpu", name="agent")
        trainer = _train(policy, reward, folder, options)
        report.compare(f"TRL, with {name}", trainer.received[::_GENERATIONS].tolist(), scores + agents.IS_RIGHT)
        logged = [trainer.state.log_history[0].get(f"rewards/agent/{key}") for key in (*parts, "unscored")]
        report.compare("TRL's log of that sum's parts", logged, [scores.mean(), sum(agents.IS_RIGHT) / len(scores), 0])


def _train(policy: Path, reward: Any, folder: Path, options: dict[str, Any]) -> _ScriptedTrainer:
    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        max_steps=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        num_generations=_GENERATIONS,
        per_device_train_batch_size=_GENERATIONS * len(agents.PROMPTS),
        shuffle_dataset=False,
        max_completion_length=1024,
        use_cpu=True,
        bf16=False,
    )
    rows = Dataset.from_list([{"prompt": prompt, "answer": agents.ANSWER} for prompt in agents.PROMPTS])
    trainer = _ScriptedTrainer(str(policy), [reward], config, rows, **options)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return trainer
