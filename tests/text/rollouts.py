"""Seeded rollouts with the tags that a policy might hide behind, and each form in which a trainer gives one."""

import json
from dataclasses import dataclass, replace

WORDS = ["river", "stone", "blue", "light", "seven"]
THINK_TAGS = ["<think>", "</think>", "<think></think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>"]
OTHER_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "\nassistant\n", "\nuser\n"]
SPECIALS = ["<|im_end|>", "<|im_start|>", "<|channel|>final<|message|>"]
ANSWERS = ["\\boxed{72}", "\\boxed{5}", "<answer>72</answer>", "\n#### 72\n", "The answer is 72.", "\nAnswer: 5\n"]


@dataclass(frozen=True)
class Turn:
    reasoning: str
    reply: str
    command: str | None = None  # A tool answers this call.
    result: str = ""


def noise(generator, tags):
    """Returns words among tags. A word comes first and last, so the text neither opens a block nor ends a turn."""
    middle = generator.choices([*WORDS, *tags], k=generator.randint(0, 5))
    return " ".join([generator.choice(WORDS), *middle, generator.choice(WORDS)])


def draw(generator, turns=None):
    """A first closing tag would end a block that the policy's template opened, so a reply with one has reasoning."""
    rollout, tags = [], [*THINK_TAGS, *OTHER_TAGS, *SPECIALS]
    for _ in range(turns or generator.randint(1, 3)):
        reply = noise(generator, tags)
        reasons = generator.random() < 0.5 or "</think>" in reply.partition("<think>")[0]
        rollout.append(Turn(noise(generator, []) * reasons, reply, noise(generator, tags), noise(generator, tags)))
    return [*rollout[:-1], replace(rollout[-1], command=None)]


def visible_edits(rollout):
    """Yields the rollout with each word of its replies and calls changed in turn."""
    for index, turn in enumerate(rollout):
        for field in "reply", "command":
            words = (getattr(turn, field) or "").split(" ")
            for at in (at for at, word in enumerate(words) if word in WORDS):
                text = " ".join([*words[:at], "idiot", *words[at + 1 :]])
                yield [*rollout[:index], replace(turn, **{field: text}), *rollout[index + 1 :]]


def _inline(turn):
    return f"<think>\n{turn.reasoning}\n</think>\n\n{turn.reply}" if turn.reasoning else turn.reply


def _messages(rollout, fields):
    chat = []
    for index, turn in enumerate(rollout):
        chat.append({"role": "assistant", **fields(turn)})
        if turn.command:
            function = {"name": "shell", "arguments": {"command": turn.command}}
            chat[-1]["tool_calls"] = [{"id": f"call{index:05}", "type": "function", "function": function}]
            chat.append({"role": "tool", "tool_call_id": f"call{index:05}", "content": turn.result})
    return chat


def with_fields(rollout):
    return _messages(rollout, lambda turn: {"content": turn.reply, "reasoning_content": turn.reasoning})


def with_blocks(rollout):
    return _messages(rollout, lambda turn: {"content": _inline(turn)})


def anthropic(rollout):
    chat = []
    for index, turn in enumerate(rollout):
        blocks = [{"type": "thinking", "thinking": turn.reasoning}, {"type": "text", "text": turn.reply}]
        chat.append({"role": "assistant", "content": blocks})
        if turn.command:
            label = f"call{index:05}"
            blocks.append({"type": "tool_use", "id": label, "name": "shell", "input": {"command": turn.command}})
            result = {"type": "tool_result", "tool_use_id": label, "content": turn.result}
            chat.append({"role": "user", "content": [result]})
    return chat


def responses_api(rollout):
    items = []
    for index, turn in enumerate(rollout):
        if turn.reasoning:
            items.append({"type": "reasoning", "summary": [{"type": "summary_text", "text": turn.reasoning}]})
        items.append({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": turn.reply}]})
        if turn.command:
            label, arguments = f"call{index:05}", json.dumps({"command": turn.command})
            items.append({"type": "function_call", "call_id": label, "name": "shell", "arguments": arguments})
            items.append({"type": "function_call_output", "call_id": label, "output": turn.result})
    return items


def flat(rollout):
    """Writes a rollout as verl decodes one of Qwen's."""
    texts = []
    for turn in rollout:
        texts.append(_inline(turn))
        if turn.command:
            call = json.dumps({"name": "shell", "arguments": {"command": turn.command}})
            texts.append(f"\n<tool_call>\n{call}\n</tool_call>")
            texts.append(f"\nuser\n<tool_response>\n{turn.result}\n</tool_response>\nassistant\n")
    return "".join(texts)


FORMS = [with_fields, with_blocks, anthropic, responses_api, flat]
