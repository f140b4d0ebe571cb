"""Trains a critique model in the three stages of Critique-out-Loud (CLoud).

The model is first fine-tuned on a teacher's critiques. It then generates its own critique of each response. Last, its
reward head is trained to score each response followed by that critique.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sidebranch.errors import InputError
from sidebranch.planning.request import Ints
from sidebranch.rewards.critique import CritiqueTurn
from sidebranch.rewards.structural.branches import SideBranch
from sidebranch.rows import all_good
from sidebranch.runtime.stats import Progress
from sidebranch.training.fitting import Stage, fit
from sidebranch.training.learner import Learner, critique_learner, present_head
from sidebranch.training.packing import Example
from sidebranch.training.pairs import naming_records
from sidebranch.training.run import Result, Run, as_arguments
from sidebranch.training.saving import can_be_base, save_learner, write_recipe
from sidebranch.training.scalar import check_tokens
from sidebranch.training.texts import append_text, check_lengths, generate_texts, given_texts, open_teacher

_TEACHER = SideBranch(
    "critique",
    "Critique the last response. Check each of its claims and steps, name any that is wrong and correct it, and say "
    "how well the response serves the user. Be brief, and write nothing but the critique.",
)


def train_critique(run: Run, teacher: str | None, lm_weight: float, on_policy: bool) -> Result:
    if run.tuning.tune == "head":
        raise InputError("a critique model must learn to write, so --tune must be lora or all")
    setup = run.setup
    pairs = run.pairs
    turn = CritiqueTurn(run.recipe, run.setup)
    head = present_head(setup.model, setup.options.label, generates=True)
    sides = [*pairs.sides, *run.held_out.sides]
    with naming_records(sides):
        opened, fitted = turn.open([side.exchange for side in sides], fails_fast=True)
        prompt_ids = all_good(opened)
        encoded = all_good(fitted)
    run.warn_of(encoded, turn.encoder.max_length)
    check_tokens(run, prompt_ids)
    prompt_ids = prompt_ids[: len(pairs.sides)]
    limit = turn.sampling_params.max_new_tokens
    teacher_sequences = [
        append_text(turn.encoder.template, ids, text, limit, turn.decoding.stopping.closing_token)
        for ids, text in zip(prompt_ids, _teacher_critiques(run, turn, teacher), strict=True)
    ]

    def fit_stage(learner: Learner, name: str, inputs: Any, sequences: Sequence[Ints], has_reward: bool) -> str:
        examples = [
            Example(ids, len(ids) - 1 if has_reward else None, len(prompt))
            for ids, prompt in zip(sequences, prompt_ids, strict=True)
        ]
        assert learner.critique_head is not None
        learner.critique_head.requires_grad_(has_reward)
        learner.text_weight = lm_weight if has_reward else 1.0
        inputs = inputs, examples, pairs.indices, learner.text_weight

        def batch(indices: Sequence[int], epoch: int) -> list[Example]:
            return [examples[side] for pair in indices for side in pairs.indices[pair]]

        stage = Stage(name, inputs, len(pairs.indices), batch)
        return fit(learner, stage, run.tuning, setup.placement, run.work)

    def first_stage() -> tuple[str, Learner]:
        """Fine-tunes on the teacher's critiques. A second call only reloads the weights that the first one saved."""
        learner = critique_learner(setup.model, head, run.tuning, setup.placement)
        return fit_stage(learner, "critiques", run.fingerprint(), teacher_sequences, has_reward=False), learner

    def write(learner: Learner, standalone: bool, samples: int, folder: Path) -> None:
        save_learner(learner, setup, folder, standalone)
        write_recipe(
            folder, "critique", setup, {"samples": samples, "instruction": turn.opening, **asdict(turn.sampling_params)}
        )

    key, learner = first_stage()
    sequences = teacher_sequences
    if on_policy:
        is_standalone = not can_be_base(setup.checkpoint, has_score=False)
        folder = run.work.write_once(f"writer-{key}", partial(write, learner, is_standalone, 1))
        del learner  # Free the training model's memory before the inference engine loads its own copy.
        sequences = _on_policy_sequences(run, folder)
        key, learner = first_stage()
    key = fit_stage(learner, "the reward", key, sequences, has_reward=True)
    standalone = run.is_standalone(has_score=False)
    findings = {"on_policy": on_policy, "lm_weight": lm_weight}
    return run.save(key, partial(write, learner, standalone, turn.samples), findings)


def _teacher_critiques(run: Run, turn: CritiqueTurn, teacher: str | None) -> list[str]:
    """Returns a critique of each training response. The teacher generates any that the training file lacks."""
    sides = run.pairs.sides
    given = {side: critiques for side in sides if (critiques := given_texts(side, "feedback"))}
    if several := [side for side, critiques in given.items() if len(critiques) > 1]:
        raise InputError(f"{several[0].place}: has several critiques in {several[0].role}_feedback; give one")
    texts = {side: critiques[0] for side, critiques in given.items()}
    missing = [side for side in sides if side not in given]
    check_lengths(run, turn.encoder.template, list(texts.items()), turn.sampling_params.max_new_tokens)
    if missing and not teacher:
        raise InputError(f"{missing[0].record.place}: has no {missing[0].role}_feedback; add it, or name a --teacher")
    if teacher and not missing:
        raise InputError("the file has every critique already, so --teacher would have nothing to write")
    if teacher:
        writer, setup = open_teacher(
            run, teacher, [_TEACHER], replace(turn.sampling_params, temperature=0.0, top_p=1.0)
        )
        exchanges = [encoded.exchange for encoded in turn.encoder.encode([side.exchange for side in missing])]
        generated = generate_texts(run, writer, setup, missing, exchanges, 1)
        texts |= {side: text for side, [[text]] in zip(missing, generated, strict=True)}
    return [texts[side] for side in sides]


def _on_policy_sequences(run: Run, folder: Path) -> list[Ints]:
    """Uses the fine-tuned model in `folder` to generate a critique of each training response.

    Returns the token ids of each chat with its critique appended, exactly as the reward head sees them at inference.
    """
    reward = run.loader(folder)
    exchanges = run.pairs.exchanges

    def generate(part: slice, progress: Progress) -> list[list[int]]:
        with run.without_repeated_warnings():
            explanations = reward().explain(**as_arguments(exchanges[part]), progress=progress)
        return [explanation.token_ids["critique_0"] for explanation in explanations]

    sequences = run.for_each("own critiques", folder.name, run.pairs.sides, exchanges, generate)
    return [np.array(ids, np.int32) for ids in sequences]
