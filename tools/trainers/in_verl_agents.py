"""Runs verl's agent-loop worker, which calls the tool and then its reward worker. A script stands in for vLLM."""

import asyncio
import pickle
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from omegaconf import DictConfig
from verl import DataProto
from verl.experimental.agent_loop.agent_loop import AgentLoopWorker
from verl.experimental.reward_loop import RewardLoopWorker
from verl.workers.rollout.replica import TokenOutput

from trainers import agents
from trainers.in_verl import read_batch

_ROLLOUT = "actor_rollout_ref.rollout"
SETTINGS = (
    f"{_ROLLOUT}.name=vllm",
    f"{_ROLLOUT}.prompt_length=1024",
    f"{_ROLLOUT}.response_length=1024",
    f"{_ROLLOUT}.agent.default_agent_loop=tool_agent",
    f"{_ROLLOUT}.multi_turn.enable=true",
    f"{_ROLLOUT}.multi_turn.function_tool_path={Path(__file__).with_name('verl_tools.py')}",
)


def roll_out(config: DictConfig, folder: Path) -> dict[str, Any]:
    """Returns the batch's fields for the trainer, with the rewards under "rm_scores"."""

    async def run() -> DataProto:
        rewards = RewardLoopWorker(config)

        async def generate(prompt_ids: list[int], **_: Any) -> TokenOutput:
            return TokenOutput(token_ids=agents.next_tokens(rewards.input_tokenizer, prompt_ids))

        def send(data: DataProto) -> Any:  # Ray would give the reward worker a copy.
            return rewards.compute_score(pickle.loads(pickle.dumps(data)))

        handle = SimpleNamespace(compute_score=SimpleNamespace(remote=send))
        worker = AgentLoopWorker(config, SimpleNamespace(generate=generate), reward_loop_worker_handles=[handle])
        answers = [agents.ANSWER] * len(agents.PROMPTS)
        batch = read_batch(config, worker.tokenizer, folder, agents.PROMPTS, answers)
        return await worker.generate_sequences(DataProto.from_single_dict(batch))

    output = asyncio.run(run())
    return {**output.non_tensor_batch, "rm_scores": output.batch["rm_scores"].sum(1)}
