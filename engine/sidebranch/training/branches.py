"""Trains a LoRA for each side branch by rejection sampling: sample several texts, and fine-tune on the best.

A side branch is an extra prompt that makes a language model write an analysis of a response, such as a fact check. The
reward model then reads the analyses together with the response.
"""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from sidebranch.api.building import build, set_up
from sidebranch.api.loading import load
from sidebranch.checkpoints.folder import STORED_RECIPE
from sidebranch.config.options import Options
from sidebranch.config.recipe import is_url
from sidebranch.data.tasks import column_values
from sidebranch.errors import InputError, ResponseError, located
from sidebranch.planning.request import Ints, common_prefix
from sidebranch.rewards.kinds import read_recipe
from sidebranch.rewards.sampling import turn_length
from sidebranch.rewards.structural.reader import BranchReader
from sidebranch.rewards.structural.writer import BranchWriter
from sidebranch.runtime.stats import Progress
from sidebranch.text.chats import Exchange
from sidebranch.text.rendering import SAMPLE
from sidebranch.training.fitting import Stage, fit
from sidebranch.training.learner import branch_learner, present_head
from sidebranch.training.packing import Example
from sidebranch.training.run import Result, Run, as_arguments
from sidebranch.training.saving import save_adapter, store_branches, store_model, write_recipe
from sidebranch.training.settings import Tuning
from sidebranch.training.structural import prepare_exchanges, store_generator, train_structural
from sidebranch.training.texts import Texts, append_text, check_lengths, generate_texts, given_texts, open_teacher
from sidebranch.training.work import digest

_INVOCATION_TOKENS = 4


@dataclass(frozen=True)
class Sampling:
    """The rejection-sampling flags of `train branches`: who writes the candidate texts, and which ones are kept."""

    judge: str | None
    teacher: str | None
    samples: int
    temperature: float
    threshold: float | None
    activated: bool


def train_branches(run: Run, sampling: Sampling) -> Result:
    if run.tuning.tune != "lora":
        raise InputError(f"a branch is always a LoRA, so --tune cannot be {run.tuning.tune}")
    reader = BranchReader(run.recipe, run.setup)
    setup = run.setup
    writer = reader.writer
    exchanges = prepare_exchanges(run, reader)
    has_head = present_head(setup.model, setup.options.label, writer.model is setup.model) is not None
    given = [[given_texts(side, name) for name in reader.names] for side in run.pairs.sides]
    most_given = max((len(texts) for by_branch in given for texts in by_branch), default=0)
    has_choice = (most_given or sampling.samples) > 1
    judge = TextSelector(run, sampling.judge, has_head) if has_choice or sampling.threshold is not None else None
    candidates = _check_given(run, writer, sampling, given) if most_given else _sample(run, writer, sampling, exchanges)
    kept = (
        judge.best(writer, exchanges, candidates, sampling.threshold)
        if judge
        else [[texts[0] if texts else None for texts in by_branch] for by_branch in candidates]
    )
    counts = {name: sum(texts[index] is not None for texts in kept) for index, name in enumerate(reader.names)}
    if not any(counts.values()):
        raise InputError("every text that was sampled is empty; raise min_new_tokens in a recipe, or use a --teacher")

    adapters = {}
    for index, (name, count) in enumerate(counts.items()):
        run.work.say(f"Kept {count:,} of {len(kept):,} examples for {name}")
        if count:
            examples = [
                (exchange, text) for exchange, texts in zip(exchanges, kept, strict=True) if (text := texts[index])
            ]
            adapters[name] = _fit_adapter(run, writer, index, examples, sampling.activated)
        else:
            warnings.warn(f"the branch {name} has no text to learn from, and stays as it was", stacklevel=1)
    findings = {"examples": len(kept), "kept": counts}
    return (_save_branches if has_head else _add_head)(run, reader, adapters, findings)


def _check_given(run: Run, writer: BranchWriter, sampling: Sampling, given: Texts) -> Texts:
    """Validates and returns `given`, the candidate texts that the training file supplies in place of sampled ones."""
    if sampling.teacher:
        raise InputError("the file has the branches' texts already, so --teacher would have nothing to write")
    by_side = zip(run.pairs.sides, given, strict=True)
    flat = [(side, text) for side, by_branch in by_side for texts in by_branch for text in texts]
    check_lengths(run, writer.encoder.template, flat, writer.sampling_params.max_new_tokens)
    return given


def _sample(run: Run, writer: BranchWriter, sampling: Sampling, exchanges: Sequence[Exchange]) -> Texts:
    """Samples candidate analyses of each response from each side-branch prompt, dropping empty and repeated ones.

    The `--teacher` model generates them if one is given. Otherwise the model whose LoRAs are being trained does.
    """
    sampling_params = replace(writer.sampling_params, temperature=sampling.temperature, seed=run.tuning.seed)
    if sampling.teacher:
        sampler, setup = open_teacher(run, sampling.teacher, writer.branches, sampling_params)
    else:
        encoder = replace(writer.encoder, reserved=0)
        sampler = BranchWriter(run.recipe, writer.branches, sampling_params, writer.model, encoder)
        setup = run.setup
    texts = generate_texts(run, sampler, setup, run.pairs.sides, exchanges, sampling.samples)
    return [[list(dict.fromkeys(filter(None, samples))) for samples in by_branch] for by_branch in texts]


def _fit_adapter(
    run: Run, writer: BranchWriter, index: int, kept: Sequence[tuple[Exchange, str]], activated: bool
) -> Path:
    """Fine-tunes the LoRA of one side branch (an analysis prompt), and returns the saved adapter's folder.

    `kept` pairs each prompt and response with the analysis that rejection sampling chose for it.
    """
    template = writer.encoder.template
    branch = writer.branches[index]
    rendered = [template.render(template.with_user_turn(SAMPLE, branch.instruction), is_prompt=True)]
    for exchange, _ in kept:
        rendered.append(
            template.with_variables(exchange.variables).render(writer.chats(exchange)[index], is_prompt=True)
        )
    sample, *prompts = template.encode(rendered, is_prompt=True)
    count = _invocation_length([sample, *prompts], turn_length(template, branch.instruction, True)) if activated else 0
    closing = template.end_of_turn_token("assistant")
    limit = writer.sampling_params.max_new_tokens
    examples = [
        Example(append_text(template, ids, text, limit, closing), None, len(ids), len(ids) - count if count else None)
        for ids, (_, text) in zip(prompts, kept, strict=True)
    ]
    learner = branch_learner(writer.model, run.tuning, run.setup.placement, sample[-count:].tolist() if count else None)
    inputs = run.fingerprint(), examples
    stage = Stage(f"the branch {branch.name}", inputs, len(examples), lambda indices, _: [examples[i] for i in indices])
    key = fit(learner, stage, run.tuning, run.setup.placement, run.work)
    return run.work.write_once(f"adapter-{key}", partial(save_adapter, learner.model, base=None))


def _invocation_length(prompts: Sequence[Ints], limit: int) -> int:
    """Returns how many tokens, common to the end of all `prompts`, serve as an activated LoRA's invocation sequence.

    An activated LoRA (PEFT's aLoRA) applies only from its invocation on. Putting that at the end of the prompt lets the
    adapter reuse the base model's KV cache for all earlier tokens.
    """
    count = min(_INVOCATION_TOKENS, limit, *(common_prefix(np.flip(prompts[0]), np.flip(ids)) for ids in prompts))
    if count < 1:
        raise InputError("the branch's prompts end in no fixed tokens to activate its LoRA; pass --no-activated")
    return count


def _save_branches(run: Run, reader: BranchReader, adapters: dict[str, Path], findings: dict[str, Any]) -> Result:
    """Saves the newly trained LoRAs in the output folder, together with the unchanged reward model."""
    setup = run.setup
    options = run.setup.options

    def write(folder: Path) -> None:
        model, revision = store_model(setup.checkpoint, folder, ".", run.standalone)
        label: Any = options.label
        if isinstance(label, dict):  # The label weights may have int keys, but TOML allows only strings.
            label = {str(key): weight for key, weight in label.items()}
        given = {"model": model, "revision": revision, "chat_template": options.chat_template, "label": label}
        settings = {name: value for name, value in given.items() if value is not None}
        if reader.writer.model is not setup.model:
            settings |= store_generator(run, reader, folder)
        # Here one model both generates the analyses and scores them. If the original config named it as the generator,
        # the saved config must do so too, since a reward model is not used for generation by default.
        elif "generator" in run.recipe.settings:
            settings["generator"] = model
        write_recipe(folder, "structural", setup, settings | store_branches(reader, run.recipe, folder, adapters))

    warnings.warn(
        "the reward model has not read these branches yet; run `train structural` on the result", stacklevel=1
    )
    return run.save([path.name for path in adapters.values()], write, findings)


def _add_head(run: Run, reader: BranchReader, adapters: dict[str, Path], findings: dict[str, Any]) -> Result:
    """Trains a reward head on analyses from the new LoRAs, for a base model that has no head and so cannot score."""

    def write(folder: Path) -> None:
        write_recipe(folder, "structural", run.setup, store_branches(reader, run.recipe, folder, adapters))

    run.work.say(f"{run.setup.checkpoint.name} has no reward head, so one is trained on the new branches")
    key = digest(run.fingerprint(), [path.name for path in adapters.values()])
    folder = run.work.write_once(f"branches-{key}", write)
    stored = read_recipe(folder / STORED_RECIPE)
    models = {name: value for name, value in run.recipe.settings.items() if name.startswith("generator")}
    recipe = replace(run.recipe, file=stored.file, settings=stored.settings | models, is_stored=True)
    recipe, setup = set_up(recipe, vars(run.setup.options))
    tuning = Tuning("head", seed=run.tuning.seed, save_steps=run.tuning.save_steps).with_defaults()
    findings["branch_tuning"] = asdict(run.tuning)
    return train_structural(replace(run, recipe=recipe, setup=setup, tuning=tuning), findings=findings)


class TextSelector:
    """The selection step of rejection sampling: a judge (any reward) scores candidate texts, and the best is kept."""

    def __init__(self, run: Run, name: str | None, has_head: bool) -> None:
        """Loads the judge `name` now, so that a bad name fails before sampling. The default is the reward model."""
        if name:
            given = {key: value for key, value in run.shared_options.items() if value != getattr(Options(), key)}
            self._reward = load(name, **({} if is_url(name) else given))
        elif has_head:
            self._reward = build(
                replace(run.recipe, kind="scalar", settings={}, is_stored=True), vars(run.setup.options)
            )
        else:
            raise InputError(f"{run.setup.checkpoint.name} has no reward head to judge the texts with; name a --judge")
        self._run = run
        self._columns = []
        for side in run.pairs.sides:
            with located(side.record.place):
                self._columns.append(column_values(side.record, self._reward.columns))

    def best(
        self,
        writer: BranchWriter,
        exchanges: Sequence[Exchange],
        candidates: Sequence[list[list[str]]],
        threshold: float | None,
    ) -> list[list[str | None]]:
        """Returns the top-scoring text for each response and analysis prompt, or None if none reaches `threshold`."""
        run = self._run
        items = list(zip(exchanges, candidates, self._columns, strict=True))

        def judge(part: slice, progress: Progress) -> list[list[float]]:
            rows = [
                (index, Exchange(chat, [{"role": "assistant", "content": text}], exchange.variables), columns)
                for index, (exchange, by_branch, columns) in enumerate(items[part])
                for chat, texts in zip(writer.chats(exchange), by_branch, strict=True)
                for text in texts
            ]
            count = len(rows)
            sizes = Counter(id(row[1].prompt) for row in rows)
            # A pairwise judge needs two texts, so a lone text is compared with itself.
            if self._reward.traits.compares:
                rows += [row for row in rows if sizes[id(row[1].prompt)] == 1]
            arguments = as_arguments([row[1] for row in rows])
            arguments["columns"] |= {name: [row[2][name] for row in rows] for name in self._reward.columns}
            try:
                scores = self._reward.score(**arguments, progress=progress)
            except ResponseError as error:
                raise ResponseError(rows[error.index][0], f"the judge cannot score its text: {error.cause}") from None
            starts = np.searchsorted([row[0] for row in rows[:count]], range(len(items[part]) + 1))
            return [scores[first:last].tolist() for first, last in pairwise(starts)]

        depends_on = self._reward.evaluator.fingerprint(), run.fingerprint()
        judged = run.for_each("judgements", depends_on, run.pairs.sides, items, judge)
        del self._reward  # Free the judge's memory for training.
        highest = max((max(scores) for scores in judged if len(scores)), default=None)
        if threshold is not None and highest is not None and highest < threshold:
            raise InputError(
                f"the judge rejected every text: its highest score is {highest:.4g}, below --threshold {threshold:g}"
            )
        kept: list[list[str | None]] = []
        for by_branch, side_scores in zip(candidates, judged, strict=True):
            split = np.split(side_scores, np.cumsum([len(texts) for texts in by_branch])[:-1])
            kept.append([_best(texts, scores, threshold) for texts, scores in zip(by_branch, split, strict=True)])
        return kept


def _best(texts: list[str], scores: np.ndarray, threshold: float | None) -> str | None:
    return texts[int(scores.argmax())] if texts and (threshold is None or scores.max() >= threshold) else None
