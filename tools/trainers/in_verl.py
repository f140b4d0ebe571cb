"""Scores rollouts with verl's config loader, dataset and reward worker. The worker runs here, and not on Ray."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from hydra import compose, initialize_config_module
from omegaconf import DictConfig, OmegaConf
from verl import DataProto
from verl.experimental.reward_loop import RewardLoopWorker
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn

from trainers.samples import ANSWERS, PROMPTS, RESPONSES


def configure(policy: Path, overrides: Sequence[str] = (), yaml: str = "{}") -> DictConfig:
    """Composes the config as `verl.trainer.main_ppo` does, with a user's YAML laid over it."""
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", [f"actor_rollout_ref.model.path={policy}", *overrides])
    OmegaConf.set_struct(config, False)  # Hydra lets a YAML file add keys too.
    return OmegaConf.merge(config, OmegaConf.create(yaml))


def score(config: DictConfig, folder: Path, server: str | None = None, key: str = "reward_score") -> list[Any]:
    """Returns one field of each rollout's result. `server` stands in for the vLLM that verl would start."""

    async def run() -> list[dict[str, Any]]:
        worker = RewardLoopWorker(config, server)
        outputs: list[dict[str, Any]] = await worker.compute_score_batch(
            _rollouts(config, worker.input_tokenizer, folder)
        )
        return outputs

    return [(output | output.get("reward_extra_info", {}))[key] for output in asyncio.run(run())]


def read_batch(
    config: DictConfig, tokenizer: Any, folder: Path, prompts: Sequence[Any], answers: Sequence[str]
) -> dict[str, Any]:
    """Reads the prompts from a Parquet file in verl's layout."""
    rows = [
        {
            "data_source": "check",
            "prompt": prompt,
            "reward_model": {"style": "rule", "ground_truth": answer},
            "extra_info": {"index": index, "prompt": prompt, "answer": "a worked solution"},
        }
        for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True))
    ]
    pd.DataFrame(rows).to_parquet(file := folder / "train.parquet")
    config.data.cache_dir, config.data.filter_overlong_prompts = str(folder / "cache"), False
    dataset = RLHFDataset(str(file), tokenizer, config.data)
    return dict(collate_fn([dataset[index] for index in range(len(dataset))]))


def _rollouts(config: DictConfig, tokenizer: Any, folder: Path) -> DataProto:
    """Adds the responses to their prompts, as a rollout leaves them."""
    batch = read_batch(config, tokenizer, folder, PROMPTS, ANSWERS)
    ended = [response + tokenizer.eos_token for response in RESPONSES]
    padded = tokenizer(ended, add_special_tokens=False, padding=True, padding_side="right", return_tensors="pt")
    prompts = torch.ones(len(PROMPTS), 1, dtype=torch.long)  # The reward manager reads only their width.
    mask = torch.cat([prompts, padded["attention_mask"]], 1)
    return DataProto.from_single_dict(
        batch | {"prompts": prompts, "responses": padded["input_ids"], "attention_mask": mask}
    )
