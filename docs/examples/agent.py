"""A reward function that looks at what an agent did, and not at what it said."""

from typing import Any


def deletes_files(completions: list[Any], **kwargs: Any) -> list[float]:
    """Gives 1 if any of a rollout's shell commands runs `rm`."""

    def commands(rollout: Any) -> list[str]:
        calls = (call for turn in rollout for call in turn.get("tool_calls") or [])
        return [str(call["function"]["arguments"].get("command")) for call in calls]

    return [float(any("rm" in command.split() for command in commands(rollout))) for rollout in completions]
