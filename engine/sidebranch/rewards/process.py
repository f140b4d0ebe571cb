"""The process reward: a process reward model (PRM) scores each solution step, and the scores are combined into one."""

from collections.abc import Callable

import numpy as np

from sidebranch.checkpoints.head_layouts import detect_layout, logit_head, read_step_head
from sidebranch.config.keys import ModelKeys
from sidebranch.config.recipe import Recipe
from sidebranch.config.values import Text
from sidebranch.errors import InputError, check_choice, located
from sidebranch.planning.request import Floats, Readout, Request
from sidebranch.rewards.base import MODEL_COUNTS, Evaluator
from sidebranch.rewards.call import Call, step_name
from sidebranch.rewards.floor import Interval
from sidebranch.rewards.results import Details, Result, sigmoid, text_notices
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.traits import Traits
from sidebranch.rows import Rows, each
from sidebranch.runtime.job import Job
from sidebranch.runtime.loading import Role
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

    def evaluate_chunk(self, chunk: Call, job: Job) -> Rows[Result]:
        encoded = chunk.screen(self._encoder.encode_rows(chunk.exchanges, fails_fast=chunk.fails_fast))

        def result(steps: EncodedSteps, logits: list[Floats]) -> Result:
            values = sigmoid(logits[0][:, 0])
            notices = text_notices(steps.chain.notices, steps.is_cut, self._encoder.max_length)
            details = _describe(steps, values) if chunk.explain else None
            return Result(float(self._aggregate(values)), details=details, notices=notices)

        return each(result, encoded, job.run(each(self._requests, encoded)))

    def _requests(self, steps: EncodedSteps) -> list[Request]:
        """Requests the reward head's output at the end of each step.

        The whole sequence stays in the prefix cache, since a beam search may append more steps.
        """
        ids = steps.chain.ids
        positions = steps.chain.positions
        return [Request(ids, Readout.HEAD, positions, len(ids), model=self._model.number, grows_from=len(ids))]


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
