"""Seeded jobs. Their texts are common words, which are one token each in most tokenizers, so lengths are as stated."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from sidebranch.errors import InputError
from sidebranch.text.chats import Turns

_WORDS = """
    time year people way day man thing woman life child world school state family student group country problem hand
    part place case week company system program question work government number night point home water room mother
    area money story fact month lot right study book eye job word business issue side kind head house service friend
    father power hour game line end member law car city community name president team minute idea body information
    back parent face level office door health person art war history party result change morning reason research girl
    moment air teacher force education good new first last long great little own other old big high different small
    large next early young important few public bad same able have say get make go know take see come think look want
    give use find tell ask seem feel try leave call keep let begin help show hear play run move live believe bring
    happen write provide sit stand lose pay meet include continue set learn lead understand watch follow stop create
    speak read allow add spend grow open walk win offer remember love consider appear buy wait serve send expect build
"""
WORDS = _WORDS.split()
_MOST_SHAPE_WORDS = 1 << 26  # in one prompt's requests, each of which repeats the prompt


@dataclass(frozen=True)
class Workload:
    """The arguments of one call of a reward."""

    description: str
    prompts: Sequence[Turns]  # one for each response
    responses: Sequence[Turns]
    columns: dict[str, list[Any]] = field(default_factory=dict)

    def by_prompt(self) -> list["Workload"]:
        """Splits the job into runs of consecutive responses to one prompt."""
        parts = []
        start = 0
        for _, members in groupby(self.prompts):
            part = slice(start, start + len(list(members)))
            start = part.stop
            columns = {name: values[part] for name, values in self.columns.items()}
            parts.append(replace(self, prompts=self.prompts[part], responses=self.responses[part], columns=columns))
        return parts


@dataclass(frozen=True)
class TeacherWorkload(Workload):
    """The arguments of one call of `log_probs`. The prompts and the responses are lists of token ids."""

    prompts: Sequence[Any]
    responses: Sequence[Any]
    top_k: int = 0

    @classmethod
    def of(cls, job: Workload, tokenizer: Any, top_k: int) -> "TeacherWorkload":
        """Tokenises a job of plain texts, with no chat template."""
        prompts = tokenizer(list(job.prompts))["input_ids"]
        responses = tokenizer(list(job.responses), add_special_tokens=False)["input_ids"]
        return cls(f"{job.description}, top {top_k}", prompts, responses, top_k=top_k)


@dataclass(frozen=True)
class RolloutWorkload(Workload):
    """The arguments of one call of `score_turns`. In each response, the assistant has every second turn."""

    responses: Sequence[Any]

    def cuts(self) -> Workload:
        """Returns the job that gives the same scores through `score`: each rollout, cut after each assistant turn."""
        ends = [(row, end) for row, chat in enumerate(self.responses) for end in range(1, len(chat) + 1, 2)]
        return Workload(
            self.description,
            [self.prompts[row] for row, _ in ends],
            [self.responses[row][:end] for row, end in ends],
            {name: [cells[row] for row, _ in ends] for name, cells in self.columns.items()},
        )


class RandomText:
    """Draws texts of common words, the same in every process. A `seed` changes the words, and no other draw."""

    def __init__(self, seed: int | None = None) -> None:
        self._words = [f" {word}" for word in WORDS]
        if seed is not None:
            random.Random(seed).shuffle(self._words)
        self.random = random.Random(0)

    def words(self, count: int) -> list[str]:
        return self.random.choices(self._words, k=count)

    def text(self, tokens: int) -> str:
        return "".join(self.words(tokens))


@dataclass(frozen=True)
class Pattern:
    """The shape of a workload."""

    kind: str  # the kind of reward that a plain model is loaded as
    prompt_tokens: tuple[int, int]  # the minimum and the maximum
    responses: int  # for each prompt
    response_tokens: tuple[int, int]
    prompts: tuple[int, int]  # the default number on a CPU, and on a GPU
    settings: dict[str, Any] = field(default_factory=dict)  # the keys of that reward's recipe
    top_k: int | None = None  # If set, the workload calls `log_probs` in place of `score`.
    # With either of the next two, `response_tokens` is the length of one turn or step.
    turns: int = 1  # the assistant's turns in a response. With several, the workload calls `score_turns`.
    steps: int = 1
    separator: str = "\n\n"  # between steps
    shrinks: bool = True  # whether the texts are shortened to fit a model

    def default_prompts(self, device_type: str) -> int:
        return self.prompts[device_type == "cuda"]

    def make(
        self, prompts: int, columns: Sequence[str] = (), max_words: int | None = None, seed: int | None = None
    ) -> Workload:
        """Draws the texts, scaled down if needed so that a prompt and its response fit in `max_words`."""
        source = RandomText(seed)
        roles = ["assistant", *["user", "assistant"] * (self.turns - 1)]  # Not every template has a role for tools.
        longest = self.prompt_tokens[1] + self.response_tokens[1] * len(roles) * self.steps
        scale = min(1, (max_words or longest) / longest) if self.shrinks else 1
        prompt_span, response_span = (
            [max(int(length * scale), 1) for length in span] for span in (self.prompt_tokens, self.response_tokens)
        )

        def draw(span: list[int]) -> str:
            return source.text(source.random.randint(*span))

        def for_each_prompt(span: list[int]) -> list[str]:
            return [text for _ in range(prompts) for text in [draw(span)] * self.responses]

        def draw_response() -> Turns:
            if self.turns > 1:
                return [{"role": role, "content": draw(response_span)} for role in roles]
            return self.separator.join(draw(response_span) for _ in range(self.steps))

        sizes = ["-".join(map(str, dict.fromkeys(span))) for span in (prompt_span, response_span)]
        pieces = f"{len(roles)} turns x " if self.turns > 1 else f"{self.steps} steps x " if self.steps > 1 else ""
        return (RolloutWorkload if self.turns > 1 else Workload)(
            f"{prompts} x ({sizes[0]} + {self.responses} x {pieces}{sizes[1]}) words",
            for_each_prompt(prompt_span),
            [draw_response() for _ in range(prompts * self.responses)],
            {name: for_each_prompt(response_span) for name in columns},
        )


def read_shape(text: str) -> tuple[str, Pattern]:
    """Returns the name and the pattern of a `--shape`, such as 1024:8x64."""
    found = re.fullmatch(r"(\d{1,9}):(\d{1,9})x(\d{1,9})", text.strip().lower())
    prompt, count, response = map(int, found.groups()) if found else (0, 0, 0)
    if not (prompt and count and response):
        raise InputError(f"--shape must be PROMPT:COUNTxRESPONSE, each at least 1, as in 1024:8x64, not {text!r}")
    if (words := count * (prompt + response)) > _MOST_SHAPE_WORDS:
        raise InputError(f"--shape {text} has {words:,} words for each prompt, but the limit is {_MOST_SHAPE_WORDS:,}")
    pattern = Pattern("scalar", (prompt, prompt), count, (response, response), (1, 32), shrinks=False)
    return f"{prompt}:{count}x{response}", pattern


def exactly(new_tokens: int) -> dict[str, int | bool]:
    """Returns the settings, for a recipe or for `generate`, that fix a generated text's length."""
    return {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}


def rubric(count: int, words: int) -> dict[str, Any]:
    """Returns a judge's settings. The criteria are words from the list, so that each starts with another token."""
    return {"criteria": {f"c{number}": " ".join(WORDS[number::count][:words]) for number in range(count)}}


_ANY_VERDICT = {"min_mass": 0}  # With random words or weights, a judge may put little probability on its choices.
PATTERNS = {
    "no-sharing": Pattern("scalar", (50, 200), 1, (100, 400), (4, 256)),
    "pairs": Pattern("scalar", (100, 400), 2, (100, 400), (2, 128)),
    "best-of-n": Pattern("scalar", (1024, 1024), 8, (64, 64), (1, 32)),
    "grpo": Pattern("scalar", (512, 512), 8, (128, 128), (1, 32)),
    "rollouts": Pattern("scalar", (512, 512), 4, (24, 24), (1, 16), turns=12),
    "process": Pattern("process", (64, 64), 8, (40, 40), (1, 32), {"layout": "rlhflow"}, steps=10),
    "structural": Pattern("structural", (256, 256), 4, (128, 128), (1, 4), {**exactly(32), "trained": True}),
    "critique": Pattern("critique", (256, 256), 2, (128, 128), (1, 4), {**exactly(64), "samples": 8}),
    "judge": Pattern("judge", (500, 500), 8, (500, 500), (1, 8), rubric(12, 16) | _ANY_VERDICT),
    "compare": Pattern("compare", (200, 200), 8, (200, 200), (1, 8), _ANY_VERDICT),
    "semantic": Pattern("semantic", (1, 1), 8, (50, 250), (16, 256)),
    "teacher": Pattern("implicit", (1024, 1024), 8, (128, 128), (1, 32), top_k=32),
}
