"""The semantic reward, from an embedding model: scale · (cos(response, reference) - cos(response, baseline)).

The baseline is the mean embedding of a file of generic texts. Without that file, its term is 0.
"""

import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np

from sidebranch.checkpoints.checkpoint import LONGEST
from sidebranch.checkpoints.embedder import Embedder, read_embedder
from sidebranch.config.keys import ModelKeys
from sidebranch.config.recipe import Recipe
from sidebranch.config.values import Number, RelativePath, Text
from sidebranch.data.files import read_text
from sidebranch.errors import InputError, RowError, located
from sidebranch.planning.request import Floats, Ints, Readout, Request
from sidebranch.rewards.base import MODEL_COUNTS, Evaluator
from sidebranch.rewards.call import Call
from sidebranch.rewards.columns import missing_value, one_text
from sidebranch.rewards.floor import Interval
from sidebranch.rewards.results import WARNED, Notice, Result
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.traits import Traits
from sidebranch.rows import Rows, each, first_error, good, reading_data
from sidebranch.runtime.embedder_runner import LibraryTokenizer
from sidebranch.runtime.job import Job
from sidebranch.runtime.loading import Role
from sidebranch.runtime.paths import DecoderCheckpoint, LibraryCheckpoint, ModelPath, Task
from sidebranch.runtime.readouts import SharedCache
from sidebranch.runtime.stats import Stats
from sidebranch.text.chats import Exchange, well_formed
from sidebranch.text.embedding import (
    ChatEmbeddingTokenizer,
    EmbeddingTokenizer,
    Tokenised,
    count_windows,
    in_windows,
    least_windows,
)
from sidebranch.text.markers import THINK
from sidebranch.text.messages import REASONING, Message
from sidebranch.text.rollout import (
    PartKind,
    TurnPart,
    drop_end_tokens,
    drop_reasoning,
    may_be_flat_rollout,
    opens_reasoning,
    read_flat,
    read_turn,
)
from sidebranch.text.tags import find_tag, read_tag
from sidebranch.text.tokenizing import CHARACTERS_PER_TOKEN
from sidebranch.text.truncation import REMEDY

_MAX_BASELINE_BYTES = 64 << 20
_BASELINE_BATCH = 8192
_NOT_LINES = (".json", ".jsonl", ".csv", ".tsv")
_CACHED_REFERENCES = 8192
# A text of more characters than this fails. A shorter one is embedded in windows of `max_length` tokens.
_MOST_CHARACTERS = 1 << 20
_CALLS_UNREAD = Notice(WARNED, "a semantic reward compares only the text of a response, and not its tool calls")


class SemanticReward(Evaluator):
    class Keys(ModelKeys):
        column: Text | None = None
        tag: Text | None = None
        baseline: RelativePath | None = None
        scale: Number | None = None
        clip: bool | None = None
        prompt: str | None = None
        prompt_name: Text | None = None

    traits = Traits(reads_prompt=False, counts=MODEL_COUNTS)

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        settings = recipe.settings
        super().__init__(recipe, setup, columns=[settings.get("column", "explanation").strip()])
        with located(recipe.source):
            self._tag = read_tag(settings["tag"]) if "tag" in settings else None
        self._scale = np.float32(settings.get("scale", 1))
        self._clip = settings.get("clip", False)
        self._overflow = setup.options.overflow
        self._drops_reasoning = setup.options.reasoning == "drop"
        lines = _read_baseline(settings["baseline"]) if "baseline" in settings else {}

        self._load(recipe, setup)
        width = self._model.width

        within_limit = (setup.options.memory_limit or 1 << 62) // 4 // (4 * width)
        self._references = SharedCache[Floats](min(_CACHED_REFERENCES, within_limit))
        self._baseline = np.zeros(width, np.float32)
        # The largest possible absolute score: a response's embedding has norm 1, and (reference - baseline) at most 2.
        reach = abs(float(self._scale)) * (2 if lines else 1)
        self.limits = Interval(0 if self._clip else -reach, reach)
        if lines:
            self._set_baseline(settings["baseline"], lines)

    def _load(self, recipe: Recipe, setup: Setup) -> None:
        """Loads the embedding model, and sets up tokenising and pooling for either our own code or
        sentence-transformers.
        """
        model = setup.choose_path(Task.EMBED)
        self._tokenizer: EmbeddingTokenizer | _LibraryTexts
        self._embedder: Embedder | None = None  # None if sentence-transformers does the pooling.
        self._readout = Readout.EMBEDDING
        if not isinstance(model, LibraryCheckpoint):
            embedder = read_embedder(model.checkpoint, shares_prefixes=isinstance(model, DecoderCheckpoint))
            limit = setup.max_length(model.architecture.max_length, default=embedder.max_length)
            arguments = model.checkpoint.tokenizer, _choose_prompt(recipe, embedder), limit, embedder.lower_case
            if embedder.message_format:
                self._tokenizer = ChatEmbeddingTokenizer(*arguments, embedder.message_format == "structured")
            else:
                self._tokenizer = EmbeddingTokenizer(*arguments)
            if embedder.pooling == "mean":
                self._readout = Readout.MEAN
            self._embedder = embedder
        [self._model] = setup.load_models([Role(model, {self._readout})])
        if self._model.path is ModelPath.SENTENCE_TRANSFORMERS:
            self._embedder = None
            self._tokenizer = _LibraryTexts(self._model.tokenizer, _choose_prompt(recipe, self._model.tokenizer))

    def clear_cache(self) -> None:
        self._references.clear()
        super().clear_cache()

    def evaluate_chunk(self, chunk: Call, job: Job) -> Rows[Result]:
        exchanges = list(chunk.exchanges)
        texts = list(map(self._compared, exchanges))
        [name] = self.columns
        references = each(lambda cell: self._reference(one_text(cell, name)), chunk.columns[name])
        windows = self._windows([*texts, *good(references)])

        def pair(text: str, reference: str) -> list[list[Tokenised]]:
            """Returns the token windows of the response and of its reference text, or [] if the response is empty
            (score 0).
            """
            with reading_data():
                if not (of_reference := self._checked(reference, windows, "its reference")):
                    raise missing_value(name)
            return [of_response, of_reference] if (of_response := self._checked(text, windows, "it")) else []

        def result(exchange: Exchange, row: list[list[Tokenised]], embeddings: list[Floats]) -> Result:
            cosine = np.float32(0)
            if row:
                of_response = embeddings[: len(row[0])]
                of_reference = embeddings[len(row[0]) :]
                self._references.update(zip((window.ids.tobytes() for window in row[1]), of_reference, strict=True))
                cosine = np.dot(_average(row[0], of_response), _average(row[1], of_reference) - self._baseline)
            notices = [self._truncated] if any(window.is_cut for text in row for window in text) else []
            if any("tool_calls" in turn for turn in exchange.response):
                notices.append(_CALLS_UNREAD)
            score = float(self._scale * cosine) + 0  # Adding 0 turns -0 into 0.
            ids = [window.ids for window in row[0]] if row and chunk.explain else [np.empty(0, np.int32)]
            details = chunk.token_details(np.concatenate(ids))
            return Result(max(score, 0.0) if self._clip else score, details=details, notices=tuple(notices))

        rows = chunk.screen(each(pair, texts, references))
        return each(result, exchanges, rows, self._embed(each(lambda row: list(chain(*row)), rows), job))

    def _set_baseline(self, file: Path, lines: dict[int, str]) -> None:
        """Embeds the lines of the baseline file, and stores their mean, normalised to unit length."""
        texts = list(map(self._reference, lines.values()))
        windows = self._windows(texts)
        total = np.zeros(len(self._baseline))
        rows = each(lambda text: self._checked(text, windows, "it"), texts)
        numbers = iter(lines)
        with Job(self.engine) as job:
            for first in range(0, len(rows), _BASELINE_BATCH):
                batch = rows[first : first + _BASELINE_BATCH]
                for mean, number in zip(each(_average, batch, self._embed(batch, job)), numbers, strict=False):
                    if isinstance(mean, RowError):
                        raise InputError(f"{file}, line {number}: {mean}")
                    total += mean
        if cut := sum(text.is_cut for row in good(rows) for text in row):
            warnings.warn(self._truncated.describe(cut, len(rows)), stacklevel=1)
        self._baseline = (total / max(float(np.linalg.norm(total)), 1e-12)).astype(np.float32)

    @property
    def _truncated(self) -> Notice:
        return Notice.truncated(self._tokenizer.max_length, "texts, or their references")

    def _windows(self, texts: Iterable[str]) -> dict[str, list[Tokenised]]:
        if self._overflow:
            return {text: [found] for text, found in self._tokenise(texts).items()}
        return in_windows((text for text in texts if len(text) <= _MOST_CHARACTERS), self._tokenise)

    def _checked(self, text: str, windows: dict[str, list[Tokenised]], subject: str) -> list[Tokenised]:
        """Returns the token sequences (windows) that a text was split into, or [] if it is empty. Raises if it is too
        long.
        """
        if len(text) > _MOST_CHARACTERS and not self._overflow:
            raise InputError(f"{subject} has {len(text):,} characters, and the limit is {_MOST_CHARACTERS:,}; {REMEDY}")
        if text in windows and self._overflow == "error" and windows[text][0].is_cut:
            raise InputError(f"{subject} is longer than max_length, {self._tokenizer.max_length}; {REMEDY}")
        return windows.get(text, [])

    def _reference(self, text: str) -> str:
        """Returns the part of a reference text to embed. A reference may be a model's whole output, with reasoning and
        tags.
        """
        turn = {"role": "assistant", "content": text}
        tagged = self._compared(Exchange((), [turn])) if self._tag else ""
        return tagged or _reply(turn, is_open=False)

    def _compared(self, exchange: Exchange) -> str:
        """Returns the text to embed: the assistant's replies, or only what the recipe's `tag` encloses in them.

        Reasoning is left out, unless the tag is `think`.
        """
        response = drop_end_tokens(exchange.response)
        is_open = opens_reasoning(exchange.prompt)
        turns = [(turn, is_open and at == 0) for at, turn in enumerate(response) if turn["role"] == "assistant"]
        if not self._tag:
            return "\n".join(filter(None, (_reply(*turn) for turn in turns)))
        read = read_flat if may_be_flat_rollout(response) else partial(read_turn, may_be_flat=False)
        messages = [read(*turn) for turn in turns]
        if self._tag != THINK:
            return _tagged_text(messages, self._tag)
        parts = chain.from_iterable(messages)
        blocks = [turn[REASONING] for turn, _ in turns if REASONING in turn]
        blocks += [part.text for part in parts if part.kind is PartKind.REASONING and part.closing]
        return "" if self._drops_reasoning else "\n".join(blocks).strip()

    def _tokenise(self, given: Iterable[str]) -> dict[str, Tokenised]:
        """Maps each distinct text to its token ids, leaving out texts that have no tokens."""
        return self._tokenizer.tokenise(dict.fromkeys(text for text in given if text.strip()))

    def _embed(self, rows: Rows[Sequence[Tokenised]], job: Job) -> Rows[list[Floats]]:
        """Returns the unit embedding of each token sequence. Duplicates and cached reference texts are not computed
        again.
        """
        found = dict[bytes, Floats | RowError]()
        new = dict[bytes, Tokenised]()
        for text in (text for row in good(rows) for text in row):
            if (key := text.ids.tobytes()) not in found and (cached := self._references.get(key)) is not None:
                found[key] = cached
            if key in found or key in new:
                job.count(Stats(input_tokens=len(text.ids)))
            else:
                new[key] = text
        found |= zip(new, self._compute(list(new.values()), job), strict=True)

        def look_up(row: Sequence[Tokenised]) -> list[Floats] | RowError:
            embeddings = [found[text.ids.tobytes()] for text in row]
            return first_error(embeddings) or good(embeddings)

        return each(look_up, rows)

    def _compute(self, texts: Sequence[Tokenised], job: Job) -> Rows[Floats]:
        return each(lambda results: results[0][0], job.run([[self._request(text.ids)] for text in texts]))

    def _request(self, ids: Ints) -> Request:
        last = len(ids) - 1
        prompt_length = self._tokenizer.prompt_length
        if self._embedder is None or self._embedder.pooling == "lasttoken":
            position = last
        else:  # Mean pooling starts at this position, and CLS pooling reads only this position.
            position = 0 if self._embedder.pools_prompt else min(prompt_length, last)
        return Request(ids, self._readout, [position], prompt_length, model=self._model.number)


class _LibraryTexts:
    """Wraps sentence-transformers' tokenizer in the interface of our `EmbeddingTokenizer`."""

    prompt_length = 0  # No prefix is cached when sentence-transformers runs the model.

    def __init__(self, tokenizer: LibraryTokenizer, prompt: str) -> None:
        tokenizer.prompt = prompt
        self._tokenizer = tokenizer
        self.max_length = tokenizer.max_length

    def tokenise(self, texts: Iterable[str]) -> dict[str, Tokenised]:
        encoded = {text: self._tokenizer.encode(well_formed(text)) for text in texts}
        return {text: Tokenised(ids, self._windows(text, ids)) for text, ids in encoded.items() if len(ids)}

    def _windows(self, text: str, ids: Ints) -> int:
        """Counts a text's windows as our own tokenizer does, so that its score does not depend on the path."""
        if self.max_length == LONGEST:
            return 1
        least = least_windows(text, self.max_length)
        if len(ids) < self.max_length:
            return least
        start = well_formed(text[: self.max_length * CHARACTERS_PER_TOKEN])
        length = self._tokenizer.count(start)
        return max(count_windows(length, self._added_tokens, self.max_length), least)

    @cached_property
    def _added_tokens(self) -> int:
        """How many tokens the prompt and the special tokens add to every text."""
        return self._tokenizer.count("")


def _average(windows: Sequence[Tokenised], embeddings: Sequence[Floats]) -> Floats:
    """Averages the embeddings of a long text's windows, weighted by their token counts, and normalises the mean."""
    if len(windows) == 1:
        return embeddings[0]
    total = np.array([len(window.ids) for window in windows], np.float32) @ np.array(embeddings)  # [embedding size]
    direction: Floats = total / max(np.linalg.norm(total), np.float32(1e-12))
    return direction


def _tagged_text(messages: Sequence[Sequence[TurnPart]], tag: str) -> str:
    """Returns the text between <tag> and </tag> in the assistant's messages, or "" unless each tag appears once.

    Tags count only in replies, and not in reasoning or a tool's output. But within one message, all the text between
    the tags is returned. Otherwise a policy could hide text from the score by wrapping it in <tool_response>.
    """
    shown = [parts[1:] if parts[0].kind is PartKind.REASONING else parts for parts in messages]
    text = "\n".join("".join(part.written for part in parts) for parts in shown)
    replies = "\n".join(
        "".join(part.written if part.kind is PartKind.REPLY else " " * len(part.written) for part in parts)
        for parts in shown
    )
    return text[find_tag(replies, tag) or slice(0)].strip()


def _reply(turn: Message, is_open: bool) -> str:
    text: str = drop_reasoning([turn], is_open)[0]["content"]
    return text


def _choose_prompt(recipe: Recipe, embedder: Embedder | LibraryTokenizer) -> str:
    if (name := recipe.settings.get("prompt_name")) is None:
        return str(recipe.settings.get("prompt", embedder.default_prompt))
    if "prompt" in recipe.settings:
        raise recipe.error("has both prompt and prompt_name; keep one")
    if name not in embedder.prompts:
        raise recipe.error(f"the model has no prompt named {name!r}; it has {', '.join(embedder.prompts) or 'none'}")
    return embedder.prompts[name] or ""


def _read_baseline(path: Path) -> dict[int, str]:
    """Reads the baseline file, and returns its non-blank lines keyed by line number."""
    with located(path):
        if path.suffix.lower() in _NOT_LINES:
            raise InputError(f"a baseline is plain text, with one explanation a line, and not {path.suffix}")
        numbered = enumerate(read_text(path, _MAX_BASELINE_BYTES).split("\n"), 1)
        if not (lines := {number: line.strip() for number, line in numbered if line.strip()}):
            raise InputError("holds no explanations")
    return lines
