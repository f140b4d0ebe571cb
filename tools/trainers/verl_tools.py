"""verl loads its tools from this file."""

from verl.tools.function_tool import function_tool

from trainers.agents import look_up

function_tool(look_up)
