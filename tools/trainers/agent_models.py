"""The tiny models for the agents' checks, and the scores that transformers gives their rollouts."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import get_json_schema

from testing import reference, tiny
from trainers.agents import PROMPTS, look_up

TOOLS = [get_json_schema(look_up)]


def save_model(folder: Path, head: bool) -> Path:
    """Saves a reward model or a policy. Both have Qwen3's template, whose calls TRL and verl can parse."""
    template = (files("trl") / "chat_templates/qwen3.jinja").read_text()
    model = tiny.make_model("qwen3", head, num_hidden_layers=2, max_position_embeddings=2048)
    return tiny.save(folder, model, tiny.make_tokenizer(template))


def right_scores(model: Path, rollouts: Sequence[list[Any]], tools: list[Any] = TOOLS) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(model)
    chats = [prompt + rollout for prompt, rollout in zip(PROMPTS, rollouts, strict=True)]
    texts = tokenizer.apply_chat_template(chats, tools=tools, tokenize=False)
    return reference.head_values(model, tokenizer(texts, add_special_tokens=False)["input_ids"])
