"""The single replies that verl and OpenRLHF score. Both environments import this, so it needs nothing installed."""

_SUM = [{"role": "user", "content": "the river, seven stone and 35 blue?"}]
_TURNS = [
    {"role": "system", "content": "answer quickly"},
    {"role": "user", "content": "你好 🙂"},
    {"role": "assistant", "content": "yes?"},
    {"role": "user", "content": "the café runs under the light?"},
]
PROMPTS = [_SUM] * 3 + [_TURNS] * 2
RESPONSES = [
    "<think>seven, maybe</think><answer>42</answer>",
    "<think><answer>42</answer> no</think><answer>3.14</answer>",
    "",
    "<answer>yes</answer> because 🙂",
    "no\n",
]
ANSWERS = ["42"] * 3 + ["yes"] * 2
IS_RIGHT = [1, 0, 0, 1, 0]
