"""The template of a yes/no reranker, which reads a prompt as its query, and a response as its document."""

from collections.abc import Sequence
from typing import Any

from sidebranch.text.chats import Chat
from sidebranch.text.rollout import inline_reasoning
from sidebranch.text.template import Template
from sidebranch.text.tool_text import Escaped, plain_turns, uses_tools
from sidebranch.text.variables import Variables


class RerankingTemplate(Template):
    """Its messages have the roles that sentence-transformers and vLLM use: system, query and document."""

    def __init__(
        self,
        tokenizer: Any,
        chat_template: str | None,
        templated: bool,
        variables: Variables,
        instruction: str,
        adds_generation_prompt: bool,
    ) -> None:
        self._instruction, self._adds_generation_prompt = instruction, adds_generation_prompt
        super().__init__(tokenizer, chat_template, templated, variables)

    def _write(self, chats: Sequence[Chat], is_prompt: bool) -> list[str]:
        return super()._write(chats if is_prompt else list(map(_with_one_reply, chats)), is_prompt)

    def _apply(self, chats: Sequence[Chat], is_prompt: bool = False) -> list[str]:
        return super()._apply([self._as_pair(chat, is_prompt) for chat in chats], self._adds_generation_prompt)

    def _as_pair(self, chat: Chat, is_prompt: bool) -> Chat:
        """The variable `instruction` replaces the model's, and a chat's system message replaces both."""
        *turns, last = [*chat, {"role": "assistant", "content": ""}] if is_prompt else chat
        system = [turn["content"] for turn in turns if turn["role"] == "system"]
        instruction = "\n\n".join(system) or self._variables.get("instruction") or self._instruction
        query = "\n\n".join(turn["content"] for turn in turns if turn["role"] != "system")
        pair = [{"role": "query", "content": query}, {"role": "document", "content": inline_reasoning(last)}]
        return [{"role": "system", "content": instruction}, *pair] if instruction else pair


def _with_one_reply(chat: Chat) -> Chat:
    """An agent's turns since the user's last are one document. Otherwise its calls would be read as the query."""
    start = max((index + 1 for index, turn in enumerate(chat) if turn["role"] == "user"), default=len(chat))
    if not uses_tools(chat[start:]):
        return chat
    text = "\n".join(map(inline_reasoning, plain_turns(chat[start:])))
    return [*chat[:start], {"role": "assistant", "content": Escaped(text)}]
