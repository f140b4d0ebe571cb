"""The process reward: a process reward model (PRM) scores each solution step, and the scores are combined into one."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from sidebranch.checkpoints.head_layouts import detect_layout, logit_head, read_step_head
from sidebranch.config.keys import ModelKeys
from sidebranch.config.recipe import Recipe
from sidebranch.config.values import Text
from sidebranch.errors import InputError, RowError, check_choice, located
from sidebranch.planning.request import Floats, Readout, Request
from sidebranch.rewards.base import MODEL_COUNTS, Evaluator
from sidebranch.rewards.best import Candidate, dropped, search, tokens_worth_a_round
from sidebranch.rewards.call import Call, step_name
from sidebranch.rewards.floor import Interval
from sidebranch.rewards.results import Details, Result, sigmoid, text_notices
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.traits import Traits
from sidebranch.rows import Rows, each
from sidebranch.runtime.job import Job
from sidebranch.runtime.loading import Role
from sidebranch.runtime.stats import Stats
from sidebranch.text.step_layouts import LAYOUTS
from sidebranch.text.steps import EncodedSteps, StepEncoder
from sidebranch.text.template import Template
from sidebranch.text.variables import check_variables

_AGGREGATES: dict[str, Callable[[Floats], float]] = {
    "min": np.min,
    "last": lambda values: values[-1],
    "product": np.prod,
    "mean": np.mean,
}


class ProcessReward(Evaluator):
    class Keys(ModelKeys):
        layout: Text | None = None
        separator: str | None = None
        aggregate: Text | None = None

    traits = Traits(writes=True, has_steps=True, scores_are_weights=True, counts=MODEL_COUNTS, threshold=None)
    limits = Interval(0, 1)

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        super().__init__(recipe, setup)
        aggregate = recipe.settings.get("aggregate", "min").strip().lower()
        model = setup.model
        with located(recipe.source):
            check_choice("aggregate", aggregate, list(_AGGREGATES))
            layout = _choose_layout(recipe.settings.get("layout"), detect_layout(setup.checkpoint))
            self._encoder = encoder = _make_encoder(layout, recipe.settings.get("separator"), setup)
            tokens = encoder.layout.verdict_tokens(encoder.template)
        head = logit_head(model.checkpoint, tokens, "+ or -") if tokens else read_step_head(model.checkpoint, layout)
        [self._model] = setup.load_models([Role(model, {Readout.HEAD}, head=head)])
        self._aggregate = _AGGREGATES[aggregate]
        self._runner = self.engine.runners[self._model.number]
        self.searches_in_rounds = aggregate != "last" and self._runner.resumes_anywhere
        self._least_round = tokens_worth_a_round(model)

    def evaluate_chunk(self, chunk: Call, job: Job) -> Rows[Result]:
        encoded = chunk.screen(self._encoder.encode_rows(chunk.exchanges, fails_fast=chunk.fails_fast))

        def result(steps: EncodedSteps, logits: Floats) -> Result:
            notices = text_notices(steps.chain.notices, steps.is_cut, self._encoder.max_length)
            if len(logits) < len(steps.chain.positions):
                return dropped(notices)
            values = sigmoid(logits)
            details = _describe(steps, values) if chunk.explain else None
            return Result(float(self._aggregate(values)), details=details, notices=notices)

        if chunk.top and self.searches_in_rounds:
            return each(result, encoded, self._logits_of_the_best(chunk, chunk.top, encoded, job))
        requests = each(lambda steps: [self._request(steps, range(len(steps.chain.positions)))], encoded)
        return each(result, encoded, each(lambda found: found[0][:, 0], job.run(requests)))

    def _logits_of_the_best(self, chunk: Call, k: int, encoded: Rows[EncodedSteps], job: Job) -> Rows[Floats]:
        """Reads the chains a few steps at a time, and leaves each one unfinished once it cannot be among the k best."""
        chains = {index: steps for index, steps in enumerate(encoded) if not isinstance(steps, RowError)}
        logits = {index: np.empty(0, np.float32) for index in chains}

        def bounds(index: int, found: list[Floats]) -> Interval:
            logits[index] = known = np.concatenate([logits[index], found[0][:, 0]])
            # Every aggregate rises with each step's value, also as it is rounded, so these are exact bounds.
            values = np.zeros(len(chains[index].chain.positions), known.dtype)
            values[: len(known)] = sigmoid(known)
            low = float(self._aggregate(values))
            values[len(known) :] = 1
            return Interval(low, float(self._aggregate(values)))

        def compute(pieces: dict[int, range]) -> Rows[Interval]:
            return each(bounds, pieces, job.run([[self._request(chains[at], own)] for at, own in pieces.items()]))

        candidates = each(self._candidate, encoded)
        errors = search(candidates, chunk.contests(), k, compute, self._runner.current_budget, self._least_round)
        unread = (len(steps.chain.ids) - _end_of(steps, len(logits[index])) for index, steps in chains.items())
        job.count(Stats(input_tokens=sum(unread)))
        return [error or logits[index] for index, error in enumerate(errors)]

    def _candidate(self, steps: EncodedSteps) -> Candidate:
        ends = [*(int(position) + 1 for position in steps.chain.positions[:-1]), len(steps.chain.ids)]
        # The prompt's end is not recorded, so the first step is taken to be no longer than the mean of the others.
        start = max(ends[0] - max((ends[-1] - ends[0]) // max(len(ends) - 1, 1), 1), 0)
        return Candidate(self.limits, start, [end - before for before, end in pairwise([start, *ends])])

    def _request(self, steps: EncodedSteps, wanted: range) -> Request:
        """Requests the reward head's output at the end of each of the `wanted` steps.

        The whole sequence stays in the prefix cache, since a beam search may append more steps.
        """
        end = _end_of(steps, wanted.stop)
        return Request(
            steps.chain.ids[:end],
            Readout.HEAD,
            steps.chain.positions[wanted.start : wanted.stop],
            prompt_length=end,
            model=self._model.number,
            grows_from=end,
            counted=_end_of(steps, wanted.start),
        )


def _end_of(steps: EncodedSteps, count: int) -> int:
    """Returns the number of tokens that are read to score a chain's first `count` steps."""
    positions = steps.chain.positions
    if count == len(positions):
        return len(steps.chain.ids)
    return int(positions[count - 1]) + 1 if count else 0


def _describe(encoded: EncodedSteps, values: Floats) -> Details:
    names = list(map(step_name, range(len(values))))
    return Details(
        parts=dict(zip(names, values.tolist(), strict=True)),
        texts=dict(zip(names, encoded.steps, strict=True)),
        token_ids={"reward": encoded.chain.ids},
        weakest=names[int(values.argmin())],
    )


def _choose_layout(named: str | None, told: str | None) -> str:
    if (layout := named.strip().lower() if named else told) is None:
        raise InputError(f"needs a layout, since its checkpoint does not show one: {', '.join(LAYOUTS)}")
    check_choice("layout", layout, list(LAYOUTS))
    if told not in (None, layout):
        raise InputError(f"layout is {layout}, but its checkpoint is in the {told} layout")
    return layout


def _make_encoder(name: str, separator: str | None, setup: Setup) -> StepEncoder:
    layout_type = LAYOUTS[name]
    options = setup.options
    tokenizer = setup.checkpoint.tokenizer
    if separator == "":
        raise InputError("separator cannot be empty")
    if options.templated:
        raise InputError("a process reward puts markers among the steps, so it cannot read templated text")
    if options.chat_template and not layout_type.is_chat:
        raise InputError(f"the {name} layout uses no chat template, so chat_template has no effect")
    if layout_type.is_chat and not (options.chat_template or tokenizer.chat_template):
        raise InputError(f"the {name} layout needs a chat template, and the model has none; pass chat_template")
    if missing := set(layout_type.markers) - tokenizer.get_added_vocab().keys():
        raise InputError(f"its tokenizer lacks {min(missing)}, which ends a step in the {name} layout")
    variables = check_variables(options.chat_template_kwargs)
    separator = separator or layout_type.default_separator
    template = Template(tokenizer, options.chat_template, variables=variables, markers=layout_type.markers)
    return StepEncoder(
        layout_type(tokenizer, template, separator),
        template,
        separator,
        setup.max_length(setup.model.architecture.max_length),
        truncate=options.overflow == "truncate",
        drops_reasoning=options.reasoning == "drop",
    )
