"""Splits responses into solution steps, and tokenises them for a process reward model within its maximum length."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from sidebranch.errors import Fault, InputError, RowError
from sidebranch.rows import Rows, all_good, each, good, one_by_one
from sidebranch.text.chats import Chat, Exchange, count_characters
from sidebranch.text.encoding import TRIAL_RESPONSES, as_scored
from sidebranch.text.messages import Message
from sidebranch.text.rollout import has_reasoning, inline_reasoning
from sidebranch.text.rollout_cuts import fit_rollout, is_one_text
from sidebranch.text.step_layouts import StepLayout, StepSequence
from sidebranch.text.tags import escape_tags
from sidebranch.text.template import Template
from sidebranch.text.tokenizing import CHARACTERS_PER_TOKEN, LIKELY_CHARACTERS_PER_TOKEN, TokenCache
from sidebranch.text.tool_text import MARKERS, call_texts, result_text
from sidebranch.text.truncation import REMEDY, TOO_MANY_CHARACTERS, fit_prompt, keep_tokens

_STEPS, _BETWEEN_STEPS = "steps", "\n\n"


def turn_of_steps(steps: Sequence[str]) -> Message:
    """Builds an assistant message from solution steps that a dataset has already split.

    The list of steps is stored in the message too, since a step may contain the separator.
    """
    return {"role": "assistant", "content": _BETWEEN_STEPS.join(steps), _STEPS: list(steps)}


def given_steps(turn: Message) -> list[str]:
    """Returns the list of steps that `turn_of_steps` stored in a message, or [] for any other message."""
    steps = turn.get(_STEPS)
    are_texts = isinstance(steps, list) and all(isinstance(step, str) for step in steps)
    return list(turn[_STEPS]) if are_texts and turn == turn_of_steps(turn[_STEPS]) else []


@dataclass(frozen=True, slots=True, eq=False)
class EncodedSteps:
    chain: StepSequence  # The token ids, which end at the position where the last step is scored.
    steps: Sequence[str]  # The text of each step that is scored, after any truncation.
    is_cut: bool


@dataclass(frozen=True)
class StepEncoder:
    """Splits responses into solution steps, and tokenises them in the input format of one process reward model."""

    layout: StepLayout
    template: Template
    separator: str
    max_length: int
    truncate: bool
    drops_reasoning: bool

    def encode_rows(self, exchanges: Rows[Exchange], *, fails_fast: bool = False) -> list[EncodedSteps | RowError]:
        known: TokenCache = {}
        templates: dict[int, Template] = {}
        prompts: dict[tuple[int, int], Chat | RowError] = {}
        # The prompts that have been tested with dummy responses, to see whether an error was the prompt's fault.
        cleared: set[tuple[int, int]] = set()

        def encode(exchange: Exchange) -> EncodedSteps | RowError:
            if id(exchange.variables) not in templates:
                templates[id(exchange.variables)] = self.template.with_variables(exchange.variables)
            template = templates[id(exchange.variables)]
            key = id(exchange.prompt), id(exchange.variables)
            if key not in prompts:
                try:
                    prompts[key] = self._fit_prompt(template, self.layout.complete(exchange.prompt), known)
                except InputError as error:
                    prompts[key] = RowError(str(error), Fault.DATA)
            if isinstance(prompt := prompts[key], RowError):
                return prompt
            encode_response = partial(self._encode, template, prompt, known)
            [row] = each(encode_response, [exchange])
            if isinstance(row, RowError) and key not in cleared:
                trials = each(encode_response, [replace(exchange, response=response) for response in TRIAL_RESPONSES])
                if not good(trials):
                    prompts[key] = row = RowError(str(trials[0]), Fault.DATA)
                cleared.add(key)
            return row

        return one_by_one(encode, exchanges, fails_fast=fails_fast)

    def _fit_prompt(self, template: Template, prompt: Chat, known: TokenCache) -> Chat:
        """Truncates a long prompt without regard to the response, so that all responses to it get the same prompt."""
        if self.truncate:
            return fit_prompt(template, prompt, self.max_length, known)
        if count_characters(prompt) > self.max_length * CHARACTERS_PER_TOKEN:
            raise self._too_long(TOO_MANY_CHARACTERS)
        return prompt

    def _encode(self, template: Template, prompt: Chat, known: TokenCache, exchange: Exchange) -> EncodedSteps:
        if self.drops_reasoning and given_steps(turn := exchange.response[0]) and has_reasoning(turn):
            raise InputError("its steps hold reasoning, and dropping that would renumber them; remove it first")
        response = all_good(as_scored([exchange], self.drops_reasoning, template.end_tokens))[0].response
        steps = given = self._split(response)
        if self.truncate and not (is_one_text(response) or given_steps(response[0])):

            def count(chat: Chat) -> int:
                return self.layout.encode(template, prompt, self._split(chat), known).positions[-1] + 1

            is_long = count_characters(response) > self.max_length * LIKELY_CHARACTERS_PER_TOKEN
            if is_long or count(response) > self.max_length:
                steps = self._split(fit_rollout(response, count, self.max_length))
        steps = _start_of(steps, self.max_length, self.max_length * CHARACTERS_PER_TOKEN)
        if steps != given and not self.truncate:
            raise self._too_long(f"{len(given):,} steps and {sum(map(len, given)):,} characters")
        chain = self.layout.encode(template, prompt, steps, known)
        if self.truncate and (excess := chain.positions[0] + 1 - self.max_length) > 0:
            # Not even the first step fits, so truncate it. Drop four extra tokens, since BPE may merge differently
            # there.
            room = len(template.pieces.token_starts(steps[0])) - excess - 4
            steps = [keep_tokens(template.pieces, steps[0], room)[0] if room > 0 else ""]
            chain = self.layout.encode(template, prompt, steps, known)
        kept = bisect_left(chain.positions, self.max_length)
        if not kept or (kept < len(steps) and not self.truncate):
            raise self._too_long(f"{chain.positions[-1] + 1} tokens")
        chain = StepSequence(chain.ids[: chain.positions[kept - 1] + 1], chain.positions[:kept], chain.notices)
        is_cut = steps[:kept] != given or prompt != self.layout.complete(exchange.prompt)
        return EncodedSteps(chain, steps[:kept], is_cut)

    def _split(self, response: Chat) -> list[str]:
        """Splits a response into steps. A tool call is a step, and a tool or user message joins the previous step."""
        steps: list[list[str]] = []
        for turn in response:
            if turn["role"] != "assistant" and steps:
                steps[-1].append(result_text(turn))
                continue
            text, calls = inline_reasoning(turn), call_texts(turn)
            if text or not calls:
                texts = given_steps(turn) or text.removesuffix(self.separator).split(self.separator)
                steps += ([escape_tags(step, MARKERS)] for step in texts)
            steps += ([call] for call in calls)
        return list(map("\n".join, steps))

    def _too_long(self, size: str) -> InputError:
        remedy = "raise it" if self.truncate else REMEDY
        return InputError(f"with its prompt it has {size}, but max_length is {self.max_length}; {remedy}")


def _start_of(steps: list[str], most_steps: int, most_characters: int) -> list[str]:
    """Returns the first steps, up to `most_steps` and `most_characters`, so that a huge response is never tokenised."""
    kept: list[str] = []
    for step in steps[:most_steps]:
        if (most_characters := most_characters - len(step)) < 0:
            return kept or [step[:most_characters]]
        kept.append(step)
    return kept
