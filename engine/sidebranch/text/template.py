"""Renders a chat with a model's chat template, as the model saw it in training, and tokenises the text."""

import json
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from jinja2 import TemplateSyntaxError
from tokenizers import Tokenizer

from sidebranch.errors import InputError, RowError
from sidebranch.planning.request import Ints
from sidebranch.rows import each
from sidebranch.text.chats import Chat, common_start, joined_text, well_formed
from sidebranch.text.fallbacks import Fallbacks, writes_tools
from sidebranch.text.markers import CLOSING, END_TOKENS, OPENING, SPLITTING_MARKERS
from sidebranch.text.messages import Message
from sidebranch.text.rendering import SAMPLE, SAMPLE_TOOL, SENTINEL, Renderer
from sidebranch.text.rollout import inline_reasoning, read_turn
from sidebranch.text.tokenizing import PieceTokenizer, SharedStart, TokenCache
from sidebranch.text.tool_text import AsText, Escaped, plain_turns, uses_tools, with_tools, write_rounds
from sidebranch.text.variables import NO_VARIABLES, Variables
from sidebranch.tracing import named

_MARKED_PROMPT = [{"role": "user", "content": SENTINEL}]


@dataclass(frozen=True)
class Conventions:
    """The tokens that a checkpoint's training code added after the chat template, which scoring must add too."""

    ends_in_eos: bool = False  # As in OpenRLHF: strip final newlines, and append a space and EOS if it is missing.
    adds_bos: bool = False  # The tokenizer prepended a BOS token, even if the chat template had already written one.


class Template:
    """One model's chat template and tokenizer.

    If the model has no chat template, or the input is already `templated`, the messages' texts are concatenated. Tool
    calls, tool results, tool schemas and system messages that the template cannot express are written as plain text.
    """

    def __init__(
        self,
        tokenizer: Any,
        chat_template: str | None = None,
        templated: bool = False,
        variables: Variables = NO_VARIABLES,
        conventions: Conventions = Conventions(),
        markers: Sequence[str] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._renderer = Renderer(tokenizer, chat_template)
        self._conventions = conventions
        backend = _with_special_markers(tokenizer.backend_tokenizer, self._renderer, markers)
        self.pieces = PieceTokenizer(backend, SPLITTING_MARKERS)
        self.is_templated = templated
        self.has_chat_template = bool(chat_template or tokenizer.chat_template)
        self._joins = templated or not self.has_chat_template
        self._variables: dict[str, Any] = {}
        self._unwritten_tools: object = None
        self._set_variables(variables)
        # What a chat template can render is tested both with and without `tools`, since some templates print tool calls
        # only when they are given tool schemas.
        self._fallbacks = {
            has_tools: Fallbacks(partial(self._try, tools=[SAMPLE_TOOL] if has_tools else None))
            for has_tools in (False, True)
        }

        if not self._joins:
            self._check_template()

        # Find the BOS and EOS that the tokenizer adds, for use when messages are concatenated without a chat template.
        # If the model does have a template, no EOS is added, and a BOS only if the template or training code adds one.
        sample = tokenizer.backend_tokenizer.encode("a")
        inner = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None] or [0]
        self._opening = np.array(sample.ids[: inner[0]], np.int32)
        self._openings = 1
        self._ending = np.array([] if self.has_chat_template else sample.ids[inner[-1] + 1 :], np.int32)
        if templated and self.has_chat_template:
            self._openings = _starts_with(self._sample_ids(), self._opening) + conventions.adds_bos

    def for_templated_text(self) -> "Template":
        """Returns a copy that takes already templated text, and restores the BOS if an HTTP client stripped it."""
        template = copy(self)
        template.is_templated = template._joins = True
        vars(template).pop("marker_tokens", None)
        if self.has_chat_template:
            sample = self._sample_ids()
            # The first token is a true BOS only if it appears once, since some chat templates open every turn with it.
            if np.flatnonzero(sample == self._tokenizer.bos_token_id).tolist() == [0] and not len(self._opening):
                template._opening = sample[:1]
            template._openings = _starts_with(sample, template._opening) + self._conventions.adds_bos
        return template

    def with_variables(self, variables: Variables) -> "Template":
        """Returns a copy whose chat template variables, such as `tools`, are overridden by `variables`."""
        if not variables:
            return self
        template = copy(self)
        template._set_variables(variables)
        return template

    @cached_property
    def reply_marker(self) -> str:
        """The text that the chat template writes between a user message and the reply, up to any <think>.

        In ChatML, that is <|im_end|> and then <|im_start|>assistant. It is "" if it cannot be determined.
        """
        with suppress(InputError):
            return common_start(self.reply_opening, self.after_prompt()).partition(OPENING)[0]
        return ""

    @cached_property
    def reply_opening(self) -> str:
        """All the text that the chat template writes between a user message and a completed reply, with any <think>."""
        with suppress(InputError):
            opening, found, _ = self.after_prompt([{"role": "assistant", "content": SENTINEL}]).partition(SENTINEL)
            return opening if found else ""
        return ""

    @cached_property
    def reply_ending(self) -> str:
        """The text that the chat template writes after a completed reply, such as <|im_end|>."""
        with suppress(InputError):
            return self.after_prompt([{"role": "assistant", "content": SENTINEL}]).partition(SENTINEL)[2]
        return ""

    def after_prompt(self, response: Chat = ()) -> str:
        """Returns the rendered text that follows a user message: that of `response`, or else the generation prompt."""
        return self.apply_bare([*_MARKED_PROMPT, *response], is_prompt=not response).partition(SENTINEL)[2]

    def apply_bare(self, chat: Chat, is_prompt: bool = False) -> str:
        """Applies the model's chat template to the messages exactly as given, with no escaping or rewriting.

        Unlike `render`, it does so even if this object is set up for already templated input. Returns "" if the model
        has no chat template.
        """
        return self._apply([chat], is_prompt)[0] if self.has_chat_template else ""

    def as_plain_turns(self, chat: Chat) -> Chat:
        """Returns the chat with its tool calls, results and schemas written into the messages as plain text."""
        return plain_turns(chat, self._unwritten_tools or self._variables.get("tools"))

    def guess_prompt_length(self, ids: Ints) -> int:
        """Estimates the index at which the last assistant message's text starts in `ids`, as a hint for the prefix
        cache.
        """
        special, length = self.marker_tokens or (b"", 0)
        return min(max(ids.tobytes().rfind(special), 0) // ids.itemsize + length, len(ids))

    @cached_property
    def marker_tokens(self) -> tuple[bytes, int] | None:
        """The assistant header's token ids as bytes, for a fast search among ids, and the header's length in tokens.

        The header is text such as <|im_start|>assistant. The bytes run from its first special token to its last, since
        later tokens may merge with the reply's text. The length runs from the first special token to the header's end.
        The value is None if the header has no special token.
        """
        [ids] = self.pieces.encode(["" if self._joins else self.reply_marker])
        specials = [index for index, token in enumerate(ids.tolist()) if self.pieces.is_special(token)]
        return (ids[specials[0] : specials[-1] + 1].tobytes(), len(ids) - specials[0]) if specials else None

    def escape(self, chat: Chat) -> Chat:
        """Escapes special tokens and misplaced <think> tags in the messages, so that they are tokenised as plain text.

        Already templated text is returned unchanged.
        """
        return chat if self.is_templated else [self.pieces.escape(self.hide_stray_tags(turn)) for turn in chat]

    def hide_stray_tags(self, turn: Message) -> Message:
        """Replaces tags such as </think> in a message by placeholders, except the pair around its opening reasoning
        block.

        Some chat templates split a message at these tags and drop part of its text.
        """
        if turn["role"] != "assistant" or (len(turn) == 2 and "<" not in turn["content"]):
            return turn
        hide = self.pieces.hide_markers
        texts = []
        for part in read_turn(turn):
            is_think_block = part.closing == CLOSING or part.opening.endswith(OPENING)
            texts.append(part._replace(text=hide(part.text)).written if is_think_block else hide(part.written))
        return {key: "".join(texts) if key == "content" else hide(value) for key, value in turn.items()}

    @cached_property
    def end_tokens(self) -> tuple[str, ...]:
        """The EOS, padding and end-of-turn tokens that may end a response that was decoded with its special tokens."""
        own = [self._tokenizer.eos_token, self._tokenizer.pad_token, self.pieces.first_special(self.reply_ending)]
        return (*END_TOKENS, *(token for token in own if token and self.pieces.has_special(token)))

    def render(self, chat: Chat, is_prompt: bool = False) -> str:
        """Escapes special tokens in the messages, and applies the chat template. `is_prompt` is
        `add_generation_prompt`.
        """
        return self._render([self.escape(chat)], is_prompt)[0]

    def render_escaped(self, chats: Sequence[Chat], is_prompt: bool = False) -> list[str]:
        """Applies the chat template to chats whose special tokens are already escaped, in one call to transformers."""
        return self._render(chats, is_prompt)

    def render_rows(self, chats: Sequence[Chat], is_prompt: bool = False) -> list[str | RowError]:
        """Applies the chat template to escaped chats. A chat that it rejects gives a `RowError`, not a text."""
        try:
            return [*self._render(chats, is_prompt)]
        except InputError:
            return each(lambda chat: self._render([chat], is_prompt)[0], chats)

    def render_one_escaped(self, chat: Chat) -> str:
        return self._render([chat], False)[0]

    def encode(
        self,
        texts: Sequence[str],
        is_prompt: bool = False,
        known: TokenCache | None = None,
        start: SharedStart | None = None,
    ) -> list[Ints]:
        with named("tokenise"):
            sequences = self.pieces.encode(texts, known, start)
        if self._joins:
            return [self._wrap(ids, is_prompt) for ids in sequences]
        return [np.concatenate([self._opening, ids]) for ids in sequences] if self._conventions.adds_bos else sequences

    def token_starts(self, text: str, ids: Ints, known: TokenCache) -> Ints:
        """Returns the character offset in `text` of each token of `ids`. An added BOS has offset 0."""
        starts = self.pieces.starts_in_rendering(text, known)
        after = len(self._ending) if self._joins else 0
        # The tokens added before the text; negative if a duplicate BOS was removed.
        before = len(ids) - after - len(starts)
        return np.concatenate([np.zeros(max(before, 0), np.int32), starts[max(-before, 0) :], [len(text)] * after])

    def count(self, chat: Chat, is_prompt: bool = False, known: TokenCache | None = None) -> int:
        return len(self.encode([self.render(chat, is_prompt)], is_prompt, known)[0])

    def with_user_turn(self, chat: Chat, text: str) -> Chat:
        """Appends a user message. If the model has no chat template, a blank line separates it from the previous
        message.
        """
        return [*chat, {"role": "user", "content": f"\n\n{text}" if self._joins else text}]

    def turn_ending(self, role: str) -> str:
        """Returns the text, such as <|im_end|>, that the chat template writes after a last message of this role."""
        return self.render([*SAMPLE[: 2 if role == "user" else 1], {"role": role, "content": SENTINEL}]).rpartition(
            SENTINEL
        )[2]

    def end_of_turn_token(self, role: str) -> int | None:
        """Returns the special token that ends a turn of this role, or else the tokenizer's EOS."""
        [ending] = self.pieces.encode([self.turn_ending(role).lstrip()])
        token: int | None = self._tokenizer.eos_token_id
        return int(ending[0]) if len(ending) and self.pieces.is_special(int(ending[0])) else token

    def _set_variables(self, variables: Variables) -> None:
        self._variables = {**self._variables, **self.pieces.escape(variables)}
        if tools := self._variables.get("tools"):
            is_written = not self._joins and writes_tools(self._try, tools)
            self._unwritten_tools = None if is_written else self._variables.pop("tools")

    def _try(self, chat: Chat, tools: object) -> str:
        """Applies the chat template with `tools` in place of the configured tools, to test what it can render."""
        template = copy(self)
        template._variables = {
            name: value for name, value in {**self._variables, "tools": tools}.items() if value is not None
        }
        return template.apply_bare(chat)

    def _check_template(self) -> None:
        try:
            texts = self._apply([[SAMPLE[0], {"role": "assistant", "content": text}] for text in ("yes", "no")])
        except InputError as error:
            if isinstance(error.__cause__, TemplateSyntaxError):
                raise
            # The template may reject this sample and still accept other chats, such as those with a system message.
            return
        if texts[0] == texts[1]:
            raise InputError("the chat template leaves the response out; it must be Jinja text that writes `messages`")

    def _render(self, chats: Sequence[Chat], is_prompt: bool) -> list[str]:
        with named("render"):
            texts = list(map(self._join, chats)) if self._joins or not chats else self._write(chats, is_prompt)
            if self._conventions.ends_in_eos and not is_prompt:
                texts = list(map(self._end_in_eos, texts))
            return list(map(well_formed, texts))

    def _join(self, chat: Chat) -> str:
        if not self.is_templated:
            return joined_text(self.as_plain_turns(chat))
        # Already templated text contains its own tool schemas and turn headers, so none are added.
        has_calls = any("tool_calls" in turn for turn in chat)
        return joined_text(write_rounds([(chat, AsText.CALLS)]) if has_calls else chat)

    def _write(self, chats: Sequence[Chat], is_prompt: bool) -> list[str]:
        fallbacks = self._fallbacks["tools" in self._variables]
        tools = self._unwritten_tools
        try:
            return self._apply(fallbacks.rewrite((with_tools(chat, tools) for chat in chats), is_prompt), is_prompt)
        except InputError:
            if not any(map(uses_tools, chats)):
                raise
        # The chat template rejected a specific value, such as a tool's name, although it had accepted our sample chats.
        # Retry each chat alone, and write the failing chat's tool calls and results as plain text.
        if len(chats) > 1:
            return [text for chat in chats for text in self._write([chat], is_prompt)]
        return self._apply([plain_turns(fallbacks.with_system_kept(with_tools(chats[0], tools)))], is_prompt)

    def _apply(self, chats: Sequence[Chat], is_prompt: bool = False) -> list[str]:
        return self._renderer.apply(chats, self._variables, is_prompt)

    def _end_in_eos(self, text: str) -> str:
        text = text.rstrip("\n")
        eos = self._tokenizer.eos_token or ""
        return text if text.endswith(eos) else f"{text} {eos}"

    def _sample_ids(self) -> Ints:
        return self.pieces.encode(self._apply([SAMPLE]))[0]

    def _wrap(self, ids: Ints, is_prompt: bool) -> Ints:
        # Strip every leading BOS before adding the right number, since the text may already have one or two.
        while self._openings and len(self._opening) and _starts_with(ids, self._opening):
            ids = ids[len(self._opening) :]
        ending = ids[:0] if is_prompt or _starts_with(ids[::-1], self._ending[::-1]) else self._ending
        return np.concatenate([*[self._opening] * self._openings, ids, ending])


def _with_special_markers(backend: Tokenizer, renderer: Renderer, named: Sequence[str]) -> Tokenizer:
    """Returns the tokenizer with the chat template's turn delimiters, and any `named` tokens, flagged as special
    tokens.

    Only special tokens are escaped in a message. DeepSeek's turn delimiters are ordinary added tokens, so without the
    flag a message could forge a turn.
    """
    plain = [token for token in backend.get_added_tokens_decoder().values() if not token.special]
    plain = [token for token in plain if token.content[:1] in "<[" and token.content not in (OPENING, CLOSING)]
    text = ""
    with suppress(InputError):
        text = renderer.apply([[*SAMPLE, SAMPLE[0]]], is_prompt=True)[0] if plain else ""
    if not (markers := [token for token in plain if token.content in text or token.content in named]):
        return backend
    contents = {token.content for token in markers}
    config = json.loads(backend.to_str())
    for token in config["added_tokens"]:
        token["special"] |= token["content"] in contents
    return Tokenizer.from_str(json.dumps(config))


def _starts_with(ids: Ints, prefix: Ints) -> bool:
    return np.array_equal(ids[: len(prefix)], prefix)


class RerankingTemplate(Template):
    """The chat template of a yes/no reranker, which takes the prompt as its query and the response as its document.

    The messages have the roles that sentence-transformers and vLLM use: system, query and document.
    """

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
        """Converts a chat into the reranker's system, query and document messages.

        The system text is the chat's own system message if it has one, else the template variable `instruction`, else
        the model's default instruction.
        """
        *turns, last = [*chat, {"role": "assistant", "content": ""}] if is_prompt else chat
        system = [turn["content"] for turn in turns if turn["role"] == "system"]
        instruction = "\n\n".join(system) or self._variables.get("instruction") or self._instruction
        query = "\n\n".join(turn["content"] for turn in turns if turn["role"] != "system")
        pair = [{"role": "query", "content": query}, {"role": "document", "content": inline_reasoning(last)}]
        return [{"role": "system", "content": instruction}, *pair] if instruction else pair


def _with_one_reply(chat: Chat) -> Chat:
    """Merges all messages after the last user message into one, so an agent's tool calls go in the document."""
    start = max((index + 1 for index, turn in enumerate(chat) if turn["role"] == "user"), default=len(chat))
    if not uses_tools(chat[start:]):
        return chat
    text = "\n".join(map(inline_reasoning, plain_turns(chat[start:])))
    return [*chat[:start], {"role": "assistant", "content": Escaped(text)}]
