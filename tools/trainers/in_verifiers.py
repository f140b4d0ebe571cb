"""Runs in verifiers' environment. An agent's rollouts go through its interception server, to the docs' own task.

A script stands in for the policy's server. The harness runs in this process, since verifiers' own install programs.

Usage: python -m trainers.in_verifiers RESULT_FILE URL
"""

import asyncio
import json
import sys
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from aiohttp import web
from aiohttp.test_utils import TestServer
from openai import AsyncOpenAI
from transformers.utils import get_json_schema
from verifiers.v1.runtimes import ProgramResult

from trainers import agents
from trainers.documented import documented

__all__ = ["ToolLoop"]  # verifiers finds a harness through `__all__`.


class ToolLoop(vf.Harness[vf.HarnessConfig]):
    NEEDS_CONTAINER = EXECUTES_CODE = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: Any, data: Any
    ) -> ProgramResult:
        messages: list[Any] = [{"role": "user", "content": data.prompt}]
        tools = [get_json_schema(agents.look_up)]
        async with AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            while True:
                reply = await client.chat.completions.create(model=ctx.model, messages=messages, tools=tools)
                messages.append(message := reply.choices[0].message)
                if not message.tool_calls:
                    return ProgramResult(0, "", "")
                for call in message.tool_calls:
                    result = agents.look_up(**json.loads(call.function.arguments))
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def _complete(request: web.Request) -> web.Response:
    messages = (await request.json())["messages"]
    turn = agents.next_turn(json.dumps(messages), sum(message["role"] == "assistant" for message in messages))
    message = turn.message
    for call in message.get("tool_calls", ()):
        call["id"], call["function"]["arguments"] = turn.word, json.dumps(call["function"]["arguments"])
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if turn.word else "stop"}
    return web.json_response({"id": "a", "object": "chat.completion", "created": 0, "model": "a", "choices": [choice]})


async def roll_out(url: str) -> list[float | None]:
    exec(documented("python", "vf.reward", url), names := {"__name__": __name__})
    (policy := web.Application()).router.add_post("/v1/chat/completions", _complete)
    async with TestServer(policy, host="127.0.0.1") as server:
        client = {"type": "eval", "base_url": str(server.make_url("/v1")), "api_key_var": "NO_KEY_IS_NEEDED"}
        harness, runtime = {"id": __name__}, {"type": "subprocess"}
        config = vf.AgentConfig(model="script", client=client, harness=harness, runtime=runtime)
        data = [names["Question"](prompt=chat[0]["content"], answer=agents.ANSWER) for chat in agents.PROMPTS]
        async with vf.make_agent(config) as agent:
            traces = await asyncio.gather(*(agent.run(names["Scored"](each)) for each in data))
    for error in (error for trace in traces for error in trace.errors):
        print(error, file=sys.stderr)
    return [trace.reward if trace.ok else None for trace in traces]


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(asyncio.run(roll_out(sys.argv[2]))))
