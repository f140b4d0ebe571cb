"""The tool and the scripted policy that every agent framework runs. Uses only the standard library."""

import json
import re
from typing import Any, NamedTuple


def look_up(word: str) -> str:
    """Looks a word up.

    Args:
        word: The word.
    """
    return f"{word} is <answer>42</answer>"


class Turn(NamedTuple):
    text: str
    word: str = ""  # the argument of this turn's tool call, if it makes one
    reasoning: str = ""

    @property
    def sampled(self) -> str:
        """The turn as a policy with Qwen3's template writes it."""
        call = f"<tool_call>\n{json.dumps(self.function)}\n</tool_call>" if self.word else ""
        reasoning = f"<think>\n{self.reasoning}\n</think>\n\n" if self.reasoning else ""
        return reasoning + "\n".join(filter(None, [self.text, call]))

    @property
    def function(self) -> dict[str, Any]:
        return {"name": look_up.__name__, "arguments": {"word": self.word}}

    @property
    def message(self) -> dict[str, Any]:
        calls = {"tool_calls": [{"type": "function", "function": self.function}]} if self.word else {}
        return {"role": "assistant", "content": self.text, "reasoning_content": self.reasoning} | calls


SCRIPTS = [
    [Turn("Let me check.", "river", "the tool knows"), Turn("<answer>42</answer>", reasoning="it is 42")],
    [Turn("", "stone"), Turn("I do not know.")],  # Only the tool gives the answer.
    [Turn("<answer>42</answer>", "blue"), Turn("<answer>7</answer>")],  # The right answer is withdrawn.
    [Turn("", "light", "first"), Turn("", "café", "again"), Turn("<answer>42</answer>")],
    [Turn("<answer>42</answer>")],
]
PROMPTS = [[{"role": "user", "content": f"task {number}: what is the river?"}] for number in range(len(SCRIPTS))]
ANSWER = "42"
IS_RIGHT = [1, 0, 0, 1, 1]


def next_turn(history: str, turns_taken: int) -> Turn:
    """Returns what the policy writes after any text that holds its prompt."""
    return SCRIPTS[int(re.findall(r"task (\d):", history)[0])][turns_taken]


def next_tokens(tokenizer: Any, ids: list[int]) -> list[int]:
    history = tokenizer.decode(ids)
    turn = next_turn(history, history.count("<|im_start|>assistant") - 1)
    return list(tokenizer.encode(turn.sampled + tokenizer.eos_token, add_special_tokens=False))


def rollouts() -> list[list[dict[str, Any]]]:
    """Returns each script with its tool's results, as plain messages."""

    def messages(turn: Turn) -> list[dict[str, Any]]:
        return [turn.message, {"role": "tool", "content": look_up(turn.word)}] if turn.word else [turn.message]

    return [[message for turn in script for message in messages(turn)] for script in SCRIPTS]
