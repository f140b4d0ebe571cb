"""Supplies the critiques and analyses of responses to train on, by generating them or reading the training file."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from sidebranch.api.reward import warn_of_truncation
from sidebranch.config.options import Options
from sidebranch.config.recipe import Recipe, anchored
from sidebranch.data.record import as_written
from sidebranch.errors import InputError, located
from sidebranch.planning.request import Ints
from sidebranch.rewards.results import Notice
from sidebranch.rewards.sampling import SamplingParams
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.structural.branches import SideBranch
from sidebranch.rewards.structural.writer import BranchWriter
from sidebranch.rows import all_good
from sidebranch.runtime.engine import Engine
from sidebranch.runtime.job import Job
from sidebranch.runtime.stats import Progress
from sidebranch.text.chats import Exchange, well_formed
from sidebranch.text.template import Template
from sidebranch.text.truncation import REMEDY
from sidebranch.training.pairs import Side
from sidebranch.training.run import Run

Texts = list[list[list[str]]]  # generated texts, indexed by [response][analysis prompt][sample]


def generate_texts(
    run: Run, writer: BranchWriter, setup: Setup, sides: Sequence[Side], exchanges: Sequence[Exchange], samples: int
) -> Texts:
    """Generates `samples` analyses of each response for each analysis prompt (side branch) in `writer`.

    `setup` must be the `Setup` that opened the writer's model.
    """
    engine = Engine()
    # If reasoning blocks are to be dropped, an earlier step has done so, and it must not be done twice.
    encoder = replace(writer.encoder, drops_reasoning=False)
    model = cache(lambda: setup.load_models([writer.role], writer.decoding, engine)[0].number)

    def generate(part: slice, progress: Progress) -> list[list[str]]:
        encoded = encoder.encode(exchanges[part])
        run.warn_of(encoded, encoder.max_length)
        groups = [
            [
                replace(request, seed=writer.sampling_params.seed_of(request.tokens, sample))
                for request in group
                for sample in range(samples)
            ]
            for group in all_good(writer.requests([sequence.exchange for sequence in encoded], model()))
        ]
        with Job(engine, progress) as job:
            return [list(map(writer.text, group)) for group in all_good(job.run(groups))]

    depends_on = run.fingerprint(setup), writer.sampling_params, writer.branches, samples
    batch = max(1024 // (samples * len(writer.branches)), 2)
    texts = run.for_each("texts", depends_on, sides, exchanges, generate, min(batch, 128))
    return [[list(flat[first : first + samples]) for first in range(0, len(flat), samples)] for flat in texts]


def open_teacher(
    run: Run, name: str, branches: Sequence[SideBranch], sampling_params: SamplingParams
) -> tuple[BranchWriter, Setup]:
    """Opens a teacher model that generates training texts from the prompts in `branches`, without their LoRAs."""
    recipe: Recipe = replace(run.recipe, source=name, model=anchored(name))
    setup = Setup(recipe, Options(**run.shared_options, chat_template_kwargs=run.setup.options.chat_template_kwargs))
    prompted = [replace(branch, adapter=None) for branch in branches]
    return BranchWriter(recipe, prompted, sampling_params, setup.model, setup.chat_encoder(setup.model)), setup


def given_texts(side: Side, suffix: str) -> list[str]:
    """Returns the critiques or analyses that the training file gives for one response, as in `chosen_feedback`.

    The field's name is "chosen_" or "rejected_" followed by `suffix`. If the record has a list of responses, the field
    is a list with an entry for each.
    """
    name = f"{side.role}_{suffix}"
    with located(side.record.place):
        value: Any = side.record.find(name).get(name)
        if side.index is not None and value is not None:
            if not isinstance(value, list) or len(value) != len(side.record.find(side.role)[side.role]):
                raise InputError(f"{name} must be a list, with an entry for each of {side.role}")
            value = value[side.index]
        texts = [as_written(item) for item in (value if isinstance(value, list) else [value]) if item is not None]
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f"{name} must be a text, or a list of texts")
    return [well_formed(text).strip() for text in texts if text.strip()]


def check_lengths(run: Run, template: Template, given: Sequence[tuple[Side, str]], limit: int) -> None:
    """Raises if a text from the training file has over `limit` tokens. With `overflow="truncate"`, only warns."""
    counts = [len(template.pieces.token_starts(text)) for _, text in given]
    long = [index for index, count in enumerate(counts) if count > limit]
    if long and run.setup.options.overflow != "truncate":
        side = given[long[0]][0]
        count = counts[long[0]]
        raise InputError(f"{side.place}: its text has {count} tokens, over {limit}; raise --max-new-tokens, {REMEDY}")
    warn_of_truncation(Notice.truncated(limit, "given texts"), long, len(given))


def append_text(template: Template, prompt_ids: Ints, text: str, limit: int, closing: int | None) -> Ints:
    """Returns the token ids that generation would have produced if the model had written `text` after the prompt.

    The text is cut to `limit` tokens, and followed by the end-of-turn token `closing`, if there is one.
    """
    [tokens] = template.pieces.encode([template.pieces.escape(text)])
    return np.concatenate([prompt_ids, tokens[:limit], [] if closing is None else [closing]]).astype(np.int32)
