"""The chat model that judges. It reads a question, may reason about it, and gives a probability to each choice."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from sidebranch.config.keys import MODEL_KEYS, Keys
from sidebranch.config.recipe import Recipe
from sidebranch.errors import located
from sidebranch.planning.request import Generated, Generation, Ints, Readout, Request
from sidebranch.rewards.call import Details
from sidebranch.rewards.judging.asking import EncodedQuery
from sidebranch.rewards.judging.choices import Choices, Verdict
from sidebranch.rewards.sampling import SAMPLING_KEYS, read_samples
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.token_budget import reserving
from sidebranch.runtime.job import Job
from sidebranch.runtime.loading import Role
from sidebranch.text.reasoning import CLOSING, OPENING
from sidebranch.text.template import Template

JUDGE_KEYS: Keys = {**MODEL_KEYS, **SAMPLING_KEYS, "samples": int, "template": str, "column": str}
NO_THINKING = "chat_template_kwargs = {enable_thinking = false}"
_REMEDY = (
    f"if the model reasons first, set {NO_THINKING}, or give it max_new_tokens to reason in; or else spell the "
    "choices as the model would write them"
)
_REMEDY_AFTER_REASONING = "spell the choices as the model would write them at the start of a line"
_INSIDE_BLOCK = (
    f"the judge's chat template opens {OPENING}, so each verdict is read where its reasoning should start; set "
    f"{NO_THINKING}, or give a judge max_new_tokens to reason in"
)
_UNFINISHED = "some of the judge's reasoning was cut off at max_new_tokens, and its verdict was read there"


@dataclass(frozen=True)
class Ruling:
    """A judge's answer to one question. It has a sequence for each sample, and a text if the judge reasoned."""

    value: float
    sequences: Sequence[Ints]
    texts: Sequence[str]


class JudgeModel:
    def __init__(self, recipe: Recipe, setup: Setup, choices: Mapping[str, float]) -> None:
        if setup.options.templated:
            raise recipe.error("a judge puts the chat in a question, so load it without templated")
        model, encoder = setup.model, setup.chat_encoder(setup.model)
        self._pieces, self.reasons = encoder.template.pieces, bool(recipe.settings.get("max_new_tokens"))
        with located(recipe.source):
            self.choices = Choices(choices, self._pieces)
        self._role, self._decoding, room = Role(model, {Readout.LOG_PROB}), None, self.choices.longest
        if self.reasons:
            self._samples, self._sampling_params = read_samples(recipe, setup, max_new_tokens=0)
            decoding = self._sampling_params.decoding(model, encoder.template.end_of_turn_token("assistant"))
            self._decoding = replace(decoding, stopping=replace(decoding.stopping, caches_text=True))
            self._role = Role(model, {Readout.NEXT_TOKEN, Readout.LOG_PROB})
            cue = self._pieces.escape(f"\n\nMy final answer, which is just {self.choices}:\n")
            self._cue, self._closing_cue = self._pieces.encode([cue, f"\n{CLOSING}{cue}"])
            room += self._sampling_params.max_new_tokens + len(self._closing_cue)
        else:
            for key in sorted(recipe.settings.keys() & {"samples", *SAMPLING_KEYS} - {"max_new_tokens"}):
                raise recipe.error(f"{key} is for a judge that reasons first; set max_new_tokens too")
        self.encoder = reserving(encoder, room, recipe, model)

    def load(self, setup: Setup) -> None:
        """Reads the weights. That is slow, so a reward calls it once all else is checked."""
        [self._model] = setup.add_decoders([self._role], self._decoding)

    def rule(self, groups: Sequence[Sequence[EncodedQuery]], job: Job) -> tuple[list[list[Ruling]], list[str]]:
        """Answers each response's questions, and returns any warnings."""
        if self.reasons:
            return self._rule_after_reasoning(groups, job)
        results = job.run([self._requests(group, [asked.ids for asked in group]) for group in groups])
        verdicts = list(map(self.choices.verdicts, results))
        rulings = [
            [Ruling(verdict.value, [asked.ids], ()) for asked, verdict in zip(*pair, strict=True)]
            for pair in zip(groups, verdicts, strict=True)
        ]
        notices = open_block_notices({asked.template for group in groups for asked in group})
        return rulings, notices + self.choices.notices([verdict for group in verdicts for verdict in group], _REMEDY)

    def _rule_after_reasoning(
        self, groups: Sequence[Sequence[EncodedQuery]], job: Job
    ) -> tuple[list[list[Ruling]], list[str]]:
        samples, seed_of = self._samples, self._sampling_params.seed_of
        repeated = [[asked for asked in group for _ in range(samples)] for group in groups]
        generations = [
            [
                Generation(
                    each.ids, seed_of(each.ids, at % samples), model=self._model, later_forks=[each.prompt_length]
                )
                for at, each in enumerate(group)
            ]
            for group in repeated
        ]
        sequences: dict[int, list[Ints]] = {}

        def ask_for_verdicts(index: int, reasons: list[Generated]) -> Sequence[Request]:
            sequences[index] = list(map(self._with_cue, repeated[index], reasons))
            return self._requests(repeated[index], sequences[index])

        rulings, every_verdict, is_unfinished = [], list[Verdict](), False
        for index, (reasons, results) in enumerate(zip(*job.run_then(generations, ask_for_verdicts), strict=True)):
            verdicts = self.choices.verdicts(results)
            texts = [self._pieces.decode(each.text_tokens).strip() for each in reasons]
            spans = [slice(start, start + samples) for start in range(0, len(verdicts), samples)]
            rulings.append(
                [Ruling(fmean(each.value for each in verdicts[at]), sequences[index][at], texts[at]) for at in spans]
            )
            every_verdict += verdicts
            is_unfinished |= any(each.text_end == len(each.tokens) for each in reasons)
        return rulings, self.choices.notices(every_verdict, _REMEDY_AFTER_REASONING) + [_UNFINISHED] * is_unfinished

    def _requests(self, questions: Sequence[EncodedQuery], sequences: Sequence[Ints]) -> list[Any]:
        return [
            request
            for asked, ids in zip(questions, sequences, strict=True)
            for request in self.choices.requests(ids, asked.prompt_length, self._model)
        ]

    def _with_cue(self, asked: EncodedQuery, reasoning: Generated) -> Ints:
        """The cue follows the very tokens that were generated, in the same turn. It first closes an open block."""
        text = asked.template.after_prompt() + self._pieces.decode(reasoning.text_tokens, keep_special=True)
        cue = self._closing_cue if _is_open(text) else self._cue
        return np.concatenate([reasoning.tokens[: reasoning.text_end], cue])


def open_block_notices(templates: Iterable[Template]) -> list[str]:
    """Reasoning may well start with Yes or A, so the choices' probability does not show this fault."""
    return [_INSIDE_BLOCK] * any(_is_open(template.after_prompt()) for template in templates)


def _is_open(text: str) -> bool:
    return text.rfind(OPENING) > text.rfind(CLOSING)


def describe(rulings: Mapping[str, Ruling], **details: Any) -> Details:
    """Names each ruling's tokens and reasoning. A sample after the first has its number after the name."""

    def named(name: str, values: Sequence[Any]) -> dict[str, Any]:
        return {f"{name}.{sample}" if sample else name: value for sample, value in enumerate(values)}

    texts = {key: text for name, ruling in rulings.items() for key, text in named(name, ruling.texts).items()}
    sequences = {key: ids for name, ruling in rulings.items() for key, ids in named(name, ruling.sequences).items()}
    return Details(texts=texts, token_ids=sequences, **details)
