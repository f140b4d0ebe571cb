"""verl's tool agent, which also gives the reward its prompt, its tools and its real messages."""

from typing import Any

from verl.experimental.agent_loop.tool_agent_loop import AgentData, AgentState, ToolAgentLoop


class AgentWithMessages(ToolAgentLoop):
    async def _handle_generating_state(self, agent_data: AgentData, *args: Any, **kwargs: Any) -> AgentState:
        before = list(agent_data.messages)
        state = await super()._handle_generating_state(agent_data, *args, **kwargs)
        if state is AgentState.PROCESSING_TOOLS:
            turn = agent_data.messages[-1]
            turn = turn | {"content": turn["content"].removesuffix(self.tokenizer.eos_token).rstrip()}
        else:  # verl keeps no message for a turn that reaches a limit, and removes a call that it cannot parse.
            text = self.tokenizer.decode(agent_data.response_ids, skip_special_tokens=True)
            turn = {"role": "assistant", "content": text}

        fields = agent_data.extra_fields  # verl adds these to the reward's extra_info.
        prompt, earlier = fields.setdefault("prompt", before), fields.get("rollout_messages", [])
        results = before[len(prompt) + len(earlier) :]
        fields |= {"tools": agent_data._active_tool_schemas, "rollout_messages": [*earlier, *results, turn]}
        return state
