"""A process reward: the probability that each step is right, and one score from those."""

import hashlib
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from sidebranch.checkpoints.head_layouts import logit_head
from sidebranch.checkpoints.process import detect_layout, read_step_head
from sidebranch.config.keys import MODEL_KEYS, AnyText
from sidebranch.config.recipe import Recipe
from sidebranch.errors import InputError, check_choice, located
from sidebranch.planning.request import Floats, Readout, Request
from sidebranch.rewards.base import MODEL_COUNTS, Evaluator
from sidebranch.rewards.call import Call, step_name
from sidebranch.rewards.floor import Interval
from sidebranch.rewards.lru import LruCache
from sidebranch.rewards.results import Details, Result, text_notices
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.sigmoid import sigmoid
from sidebranch.rewards.traits import Traits
from sidebranch.rows import Rows, each, together
from sidebranch.runtime.job import Job
from sidebranch.runtime.loading import Role
from sidebranch.runtime.stats import Stats
from sidebranch.text.step_layouts import LAYOUTS, Chain
from sidebranch.text.steps import EncodedSteps, StepEncoder
from sidebranch.text.template import Template
from sidebranch.text.variables import check_variables

_AGGREGATES: dict[str, Callable[[Floats], float]] = {
    "min": np.min,
    "last": lambda values: values[-1],
    "product": np.prod,
    "mean": np.mean,
}
_CACHED_STEPS = 1 << 16


class ProcessReward(Evaluator):
    keys = {**MODEL_KEYS, "layout": str, "separator": AnyText, "aggregate": str}
    traits = Traits(writes=True, has_steps=True, scores_are_weights=True, counts=MODEL_COUNTS, threshold=None)
    limits = Interval(0, 1)

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        super().__init__(recipe, setup)
        aggregate, model = recipe.settings.get("aggregate", "min").strip().lower(), setup.model
        with located(recipe.source):
            check_choice("aggregate", aggregate, list(_AGGREGATES))
            layout = _choose_layout(recipe.settings.get("layout"), detect_layout(setup.checkpoint))
            self._encoder = encoder = _make_encoder(layout, recipe.settings.get("separator"), setup)
            tokens = encoder.layout.verdict_tokens(encoder.template)
        head = logit_head(model.checkpoint, tokens, "+ or -") if tokens else read_step_head(model.checkpoint, layout)
        [self._model] = setup.add_decoders([Role(model, {Readout.HEAD}, head=head)])
        # The prefix cache holds only KV. Without these, a step would be computed again just to be read.
        # Off the tree, a step's value may depend on how long its chain has grown.
        capacity = _CACHED_STEPS if self.engine.runners[self._model].shares_prefixes else 0
        self._aggregate, self._logits = _AGGREGATES[aggregate], LruCache[float](capacity)

    def clear_cache(self) -> None:
        self._logits.clear()
        super().clear_cache()

    def evaluate_chunk(self, chunk: Call, job: Job) -> Rows[Result]:
        encoded = chunk.screen(self._encoder.encode_rows(chunk.exchanges, fails_fast=chunk.fails_fast))

        def result(steps: EncodedSteps, logits: Floats) -> Result:
            values = sigmoid(logits)
            notices = text_notices(steps.chain.notices, steps.is_cut, self._encoder.max_length)
            details = _describe(steps, values) if chunk.explain else None
            return Result(float(self._aggregate(values)), details=details, notices=notices)

        return each(result, encoded, together(lambda rows: self._read([row.chain for row in rows], job), encoded))

    def _read(self, chains: Sequence[Chain], job: Job) -> Rows[Floats]:
        """Returns each chain's logits, as [steps]. The model reads only the steps that no earlier call has."""
        keys = list(map(_step_keys, chains))
        logits = [np.array(list(map(self._logits.get, row)), np.float32) for row in keys]  # None becomes NaN.
        groups: list[list[Request]] = []
        for chain, row in zip(chains, logits, strict=True):
            if positions := np.compress(np.isnan(row), chain.positions).tolist():
                # All of it is worth caching, since a search goes on from any chain.
                groups.append([Request(chain.ids, Readout.HEAD, positions, len(chain.ids), model=self._model)])
            else:
                groups.append([])
                job.count(Stats(input_tokens=len(chain.ids)))

        def complete(row_keys: list[bytes], row: Floats, results: list[Floats]) -> Floats:
            for result in results:  # [unknown steps, 1]
                row[np.isnan(row)] = result[:, 0]
            self._logits.update(zip(row_keys, row.tolist(), strict=True))
            return row

        return each(complete, keys, logits, job.run(groups))


def _step_keys(chain: Chain) -> list[bytes]:
    """Each is a digest of all the tokens up to a step's position."""
    digest, keys = hashlib.blake2b(digest_size=16), []
    for before, position in pairwise([-1, *chain.positions]):
        digest.update(chain.ids[before + 1 : position + 1].tobytes())
        keys.append(digest.digest())
    return keys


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
    layout_type, options, tokenizer = LAYOUTS[name], setup.options, setup.checkpoint.tokenizer
    if separator == "":
        raise InputError("separator cannot be empty")
    if options.templated:
        raise InputError("a process reward puts markers among the steps, so it cannot read templated text")
    if options.chat_template and not layout_type.is_chat:
        raise InputError(f"the {name} layout uses no chat template, so chat_template has no effect")
    if layout_type.is_chat and not (options.chat_template or tokenizer.chat_template):
        raise InputError(f"the {name} layout needs a chat template, and the model has none; pass chat_template")
    for marker in set(layout_type.markers) - tokenizer.get_added_vocab().keys():
        raise InputError(f"its tokenizer lacks {marker}, which ends a step in the {name} layout")
    variables, separator = check_variables(options.chat_template_kwargs), separator or layout_type.default_separator
    template = Template(tokenizer, options.chat_template, variables=variables, markers=layout_type.markers)
    return StepEncoder(
        layout_type(tokenizer, template, separator),
        template,
        separator,
        setup.max_length(setup.model.architecture.max_length),
        truncate=options.overflow == "truncate",
        drops_reasoning=options.reasoning == "drop",
    )
