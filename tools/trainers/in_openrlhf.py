"""Runs in OpenRLHF's environment, which has no sidebranch. It does one job, and writes the result as JSON.

Usage: python -m trainers.in_openrlhf RESULT_FILE JOB ARGUMENT...
"""

import asyncio
import json
import logging
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import torch
from datasets import Dataset
from openrlhf.datasets import RewardDataset
from openrlhf.datasets.prompts_dataset import preprocess_data
from openrlhf.utils import get_tokenizer
from openrlhf.utils.agent import SingleTurnAgentExecutor

from trainers.samples import ANSWERS, PROMPTS, RESPONSES

# OpenRLHF's model file imports these, which need CUDA to build. A reward model on one CPU uses none of them.
_GPU_ONLY = ("deepspeed", "openrlhf.models.actor", "openrlhf.models.ring_attn_utils")
_NEW_TOKENS = 100


def train(base: str, output: str) -> list[float]:
    """Trains OpenRLHF's reward model for two steps, saves it in both of its ways, and returns its scores."""
    sys.modules.update({name: MagicMock(__spec__=ModuleSpec(name, None)) for name in _GPU_ONLY})
    from openrlhf.models import PairWiseLoss, get_llm_for_sequence_regression

    torch.manual_seed(0)
    options = {"attn_implementation": "eager", "init_value_head": True, "value_head_prefix": "value_head"}
    with patch("openrlhf.models.model.set_z3_leaf_modules"):
        model = get_llm_for_sequence_regression(base, "reward", **options).float()
    tokenizer = get_tokenizer(base, model)
    rows = [
        {"prompt": prompt, "chosen": _reply(response), "rejected": _reply("stone")}
        for prompt, response in zip(PROMPTS, RESPONSES, strict=True)
    ]
    keys = SimpleNamespace(prompt_key="prompt", chosen_key="chosen", rejected_key="rejected", apply_chat_template=True)
    strategy = SimpleNamespace(args=SimpleNamespace(data=keys))
    pairs = RewardDataset(Dataset.from_list(rows), tokenizer, 512, strategy, num_processors=None)
    *tensors, _ = pairs.collate_fn([pairs[index] for index in range(len(pairs))])
    chosen, chosen_mask, rejected, rejected_mask = (tensor.squeeze(1) for tensor in tensors)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(2):
        optimizer.zero_grad()
        PairWiseLoss()(model(chosen, chosen_mask), model(rejected, rejected_mask)).backward()
        optimizer.step()
    for name in ("intermediate", "final"):
        if name == "final":  # OpenRLHF's train_rm does this only before the last save.
            model.config.value_head_prefix = "value_head"
        model.save_pretrained(Path(output, name))
        tokenizer.save_pretrained(Path(output, name))
    with torch.no_grad():
        return list(model.eval()(chosen, chosen_mask).tolist())


def roll_out(policy: str, *urls: str) -> list[dict[str, list[Any]]]:
    """Returns what OpenRLHF's executor gets from each URL: for whole prompts, and for ones that it cuts on the left."""
    tokenizer = get_tokenizer(policy, None)
    logging.getLogger("openrlhf.utils.agent").addFilter(lambda record: "Truncating" not in record.getMessage())

    async def run(url: str, cut: int) -> list[dict[str, Any]]:
        executor, sampling, rollouts = SingleTurnAgentExecutor(url), SimpleNamespace(logprobs=None), []
        sampling.max_tokens = _NEW_TOKENS
        for chat, response, answer in zip(PROMPTS, RESPONSES, ANSWERS, strict=True):
            row = {"input": chat, "label": answer}
            prompt, label = preprocess_data(row, None, "input", "label", tokenizer.apply_chat_template)
            limit = len(tokenizer.encode(prompt, add_special_tokens=False)) - cut + _NEW_TOKENS
            engine = _FixedPolicy(tokenizer.encode(response + tokenizer.eos_token, add_special_tokens=False))
            rollouts.append(executor.execute(prompt, label, sampling, limit, tokenizer, engine))
        return list(await asyncio.gather(*rollouts))

    runs = [asyncio.run(run(url, cut)) for url in urls for cut in (0, 3)]
    fields = ("reward", "scores", "extra_logs", "observation_tokens")
    return [{field: [output[field] for output in outputs] for field in fields} for outputs in runs]


class _FixedPolicy:
    """Stands in for vLLM, and writes the given tokens."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens

    async def generate(self, *_: Any, **__: Any) -> SimpleNamespace:
        return SimpleNamespace(outputs=[SimpleNamespace(token_ids=self._tokens, finish_reason="stop", logprobs=None)])


def _reply(text: str) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": text}]


if __name__ == "__main__":
    result_file, job, *arguments = sys.argv[1:]
    Path(result_file).write_text(json.dumps({"train": train, "roll_out": roll_out}[job](*arguments)))
