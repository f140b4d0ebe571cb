"""The input format of each family of process reward model (PRM), and the token at which each step is scored.

Those tokens are never found by searching the response's text, so a response cannot add a step by writing the model's
step separator.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np

from sidebranch.errors import InputError
from sidebranch.planning.request import Ints
from sidebranch.text.chats import Chat, well_formed
from sidebranch.text.guard import DroppedTextCheck
from sidebranch.text.messages import RESULT_ROLES
from sidebranch.text.template import Template
from sidebranch.text.tokenizing import TokenCache
from sidebranch.text.tool_text import Escaped, result_text


@dataclass(frozen=True, slots=True, eq=False)
class StepSequence:
    """The token ids of a problem and its solution steps, as a process reward model takes them."""

    ids: Ints
    positions: list[int]  # The token position at which each step's score is read.
    notices: tuple[str, ...] = ()


class StepLayout(ABC):
    default_separator: ClassVar[str] = "\n"
    markers: ClassVar[tuple[str, ...]] = ()  # The model's step separator tokens, which must be escaped in a response.
    is_chat: ClassVar[bool] = False

    def __init__(self, tokenizer: Any, template: Template, separator: str) -> None:
        self._tokenizer = tokenizer
        self._pieces = template.pieces
        self._separator = separator
        self._bos = np.array([] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id], np.int32)

    @abstractmethod
    def encode(self, template: Template, prompt: Chat, steps: Sequence[str], known: TokenCache) -> StepSequence: ...

    def verdict_tokens(self, template: Template) -> list[int]:
        """Returns the ids of the "correct" and "incorrect" tokens, or [] if a head gives the score instead."""
        return []

    def complete(self, prompt: Chat) -> Chat:
        """Returns the prompt with anything added that the model was trained to expect, such as a system message."""
        return prompt

    def _tokenise(self, texts: Sequence[str], known: TokenCache | None = None) -> list[Ints]:
        return self._pieces.encode([self._pieces.escape(well_formed(text)) for text in texts], known)


class Qwen(StepLayout):
    default_separator = "\n\n"
    markers = ("<extra_0>",)
    is_chat = True
    _SYSTEM = {"role": "system", "content": "Please reason step by step, and put your final answer within \\boxed{}."}

    def complete(self, prompt: Chat) -> Chat:
        return prompt if prompt[0]["role"] == "system" else [self._SYSTEM, *prompt]

    def encode(self, template: Template, prompt: Chat, steps: Sequence[str], known: TokenCache) -> StepSequence:
        [marker] = self.markers
        prompt = template.escape(prompt)
        content = Escaped("".join(self._pieces.escape(step) + marker for step in steps))
        response = [{"role": "assistant", "content": content}]
        text = template.render_one_escaped([*prompt, *response])
        guard = DroppedTextCheck(template.render_one_escaped)
        notices = guard.check_prompt(prompt, response, text)
        if content.strip() not in text:
            notices += guard.check_response(prompt, response, text)
        [ids] = template.encode([text], known=known)
        return StepSequence(ids, _one_for_each(ids == self._tokenizer.convert_tokens_to_ids(marker), steps), notices)


class Skywork(StepLayout):
    def encode(self, template: Template, prompt: Chat, steps: Sequence[str], known: TokenCache) -> StepSequence:
        problem, newline, *lines = self._tokenise([f"{_as_text(template, prompt)}\n", "\n", *steps], known)
        return _spliced([self._bos, problem], lines, newline[-1:])


class Trl(StepLayout):
    def encode(self, template: Template, prompt: Chat, steps: Sequence[str], known: TokenCache) -> StepSequence:
        problem, *texts = self._tokenise([_as_text(template, prompt), *steps], known)
        # The step separator is not escaped, since the user's recipe may set it to a special token.
        [separator] = self._pieces.encode([self._separator], known)
        if not len(separator):
            raise InputError(f"the separator {self._separator!r} has no tokens")
        return _spliced([self._bos, problem], texts, separator)


class Shepherd(StepLayout):
    _TAG = " ки"

    def verdict_tokens(self, template: Template) -> list[int]:
        return [int(ids[-1]) for ids in self._tokenise(["a +", "a -"])]

    def encode(self, template: Template, prompt: Chat, steps: Sequence[str], known: TokenCache) -> StepSequence:
        # SentencePiece adds a space at the start of a text. To avoid that, each step after the first is tokenised
        # behind a dummy prefix, whose ids are then dropped.
        lines = [f"{_as_text(template, prompt)} {steps[0]}", *(f"a{self._TAG}\n{step}" for step in steps[1:])]
        word, tagged, first, *later = self._tokenise(["a", f"a{self._TAG}", *lines], known)
        return _spliced([self._bos], [first, *(ids[len(tagged) :] for ids in later)], tagged[len(word) :])


class Rlhflow(StepLayout):
    default_separator = "\n\n"
    is_chat = True

    def verdict_tokens(self, template: Template) -> list[int]:
        texts = [template.render([{"role": "user", "content": "a"}, _verdict(sign)]) for sign in "+-"]
        right, wrong = template.encode(texts)
        [position] = _one_for_each(_differences(right, wrong), ["a"])
        return [int(right[position]), int(wrong[position])]

    def encode(self, template: Template, prompt: Chat, steps: Sequence[str], known: TokenCache) -> StepSequence:
        *earlier, problem = prompt
        if problem["role"] in RESULT_ROLES:
            problem = {"role": "user", "content": result_text(problem)}
        if problem["role"] != "user":
            raise InputError(
                f"its prompt must end in the user's problem, but ends in a turn of {problem['role']!r:.40}"
            )
        texts = [f"{problem['content']} {steps[0]}", *steps[1:]]
        earlier = list(template.escape(earlier))
        turns = template.escape([{"role": "user", "content": t} for t in texts])
        # The assistant answers each step with + or -. Render the chat once with each sign: the tokens that differ are
        # those answers.
        chats = [[*earlier, *(each for turn in turns for each in (turn, _verdict(sign)))] for sign in "+-"]
        rendered = list(map(template.render_one_escaped, chats))
        right, wrong = template.encode(rendered, known=known)
        notices = DroppedTextCheck(template.render_one_escaped).check_prompt(chats[0][:-1], chats[0][-1:], rendered[0])
        return StepSequence(right, [at - 1 for at in _one_for_each(_differences(right, wrong), steps)], notices)


LAYOUTS: dict[str, type[StepLayout]] = {
    "qwen": Qwen,
    "skywork": Skywork,
    "trl": Trl,
    "shepherd": Shepherd,
    "rlhflow": Rlhflow,
}


def _as_text(template: Template, prompt: Chat) -> str:
    return "\n".join(turn["content"] for turn in template.as_plain_turns(prompt))


def _spliced(opening: Sequence[Ints], steps: Sequence[Ints], marker: Ints) -> StepSequence:
    """Concatenates the problem's and the steps' token ids, with `marker` after each step.

    A step's score is read at the last token of its `marker`.
    """
    _, *ends = accumulate((len(step) + len(marker) for step in steps), initial=sum(map(len, opening)))
    ids = np.concatenate([*opening, *(part for step in steps for part in (step, marker))])
    return StepSequence(ids, [end - 1 for end in ends])


def _verdict(sign: str) -> dict[str, str]:
    return {"role": "assistant", "content": sign}


def _differences(right: Ints, wrong: Ints) -> np.ndarray:
    if len(right) != len(wrong):
        raise InputError("the chat template and the tokenizer do not make + and - one token each")
    differs: np.ndarray = right != wrong
    return differs


def _one_for_each(is_marker: np.ndarray, steps: Sequence[str]) -> list[int]:
    positions: list[int] = np.flatnonzero(is_marker).tolist()
    if len(positions) != len(steps):
        raise InputError(f"the chat template writes {len(positions)} markers for {len(steps)} steps")
    return positions
