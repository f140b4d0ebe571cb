"""The semantic reward: scale · (cos(response, reference) - cos(response, the mean of the baseline texts))."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from sidebranch.checkpoints.embedder import Embedder, read_embedder
from sidebranch.config.keys import MODEL_KEYS, AnyText
from sidebranch.config.recipe import Recipe
from sidebranch.data.files import read_text
from sidebranch.errors import InputError, ResponseError, UnsupportedError, located
from sidebranch.planning.request import Floats, Ints, Readout, Request
from sidebranch.rewards.base import Reward, warn_of_truncation
from sidebranch.rewards.call import Call, Evaluation
from sidebranch.rewards.columns import column_texts
from sidebranch.rewards.lru import LruCache
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.traits import Traits
from sidebranch.runtime.architectures import is_native_encoder, read_encoder_architecture
from sidebranch.runtime.job import Job
from sidebranch.runtime.library_embedder import LibraryEmbedder
from sidebranch.runtime.loading import Role
from sidebranch.runtime.stats import Stats
from sidebranch.text.chats import well_formed
from sidebranch.text.embedding import ChatEmbeddingTokenizer, EmbeddingTokenizer, Tokenised
from sidebranch.text.encoding import without_reasoning
from sidebranch.text.reasoning import TAG, outside_blocks
from sidebranch.text.tags import read_tag, response_text, tag_text
from sidebranch.text.truncation import REMEDY, Truncation

_MOST_BASELINE_BYTES, _BASELINE_BATCH = 64 << 20, 8192
_NOT_LINES = (".json", ".jsonl", ".csv", ".tsv")
_CACHED_REFERENCES = 8192
_CALLS_UNREAD = "a semantic reward compares only the text of a response, and not its tool calls"


class SemanticReward(Reward):
    keys = {
        **MODEL_KEYS,
        **{"column": str, "tag": str, "baseline": Path, "scale": float, "clip": bool},
        **{"prompt": AnyText, "prompt_name": str},
    }
    traits = Traits(reads_prompt=False)

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        settings, checkpoint = recipe.settings, setup.checkpoint
        super().__init__(recipe, setup, columns=[settings.get("column", "explanation").strip()])
        with located(recipe.source):
            self._tag = read_tag(settings["tag"]) if "tag" in settings else None
        self._scale, self._clip = np.float32(settings.get("scale", 1)), settings.get("clip", False)
        self._truncate, self._drops_reasoning = setup.options.overflow != "error", setup.options.reasoning == "drop"
        self._is_templated = setup.options.templated
        lines = _read_baseline(settings["baseline"]) if "baseline" in settings else {}

        self._library: LibraryEmbedder | None = None
        try:
            width = self._load(recipe, setup)
        except UnsupportedError as error:
            cause = str(error).removeprefix(f"{checkpoint.name}: ")
            self._library = LibraryEmbedder(checkpoint, setup.placement, setup.options.max_length, cause)
            self._prompt, width = _choose_prompt(recipe, self._library), self._library.width

        within_limit = (setup.options.memory_limit or 1 << 62) // 4 // (4 * width)
        self._references = LruCache[Floats](min(_CACHED_REFERENCES, within_limit))
        self._baseline = np.zeros(width, np.float32)
        if lines:
            self._set_baseline(settings["baseline"], lines)

    def _load(self, recipe: Recipe, setup: Setup) -> int:
        """Puts the model on the engine, and returns the width of its embeddings."""
        checkpoint = setup.checkpoint
        if setup.options.backend == "transformers":
            raise UnsupportedError("the backend is transformers")
        if checkpoint.read_json("modules.json") and not checkpoint.first_file("config.json", "adapter_config.json"):
            raise UnsupportedError("it has no config.json")
        encoder = read_encoder_architecture(checkpoint) if is_native_encoder(checkpoint) else None
        architecture = encoder or setup.model.architecture
        self._embedder = embedder = read_embedder(checkpoint, shares_prefixes=encoder is None)
        limit = setup.max_length(architecture.max_length, default=embedder.max_length)
        prompt = _choose_prompt(recipe, embedder)
        arguments, form = (checkpoint.tokenizer, prompt, limit, embedder.lower_case), embedder.message_format
        self._tokenizer = (
            ChatEmbeddingTokenizer(*arguments, form == "structured") if form else EmbeddingTokenizer(*arguments)
        )
        self._readout = Readout.MEAN if embedder.pooling == "mean" else Readout.EMBEDDING
        if encoder:
            self._model = setup.add_encoder(encoder, self._readout)
        else:
            [self._model] = setup.add_decoders([Role(setup.model, {self._readout}, needs_tree=True)])
        return architecture.hidden

    @property
    def paths(self) -> list[str]:
        return [self._library.path] if self._library else super().paths

    def clear_cache(self) -> None:
        self._references.clear()
        super().clear_cache()

    def release(self, *, weights: bool = False) -> None:
        super().release(weights=weights)
        if weights and self._library:
            self._library.move_to_host()

    def evaluate_chunk(self, chunk: Call, job: Job) -> Evaluation:
        exchanges = list(map(without_reasoning, chunk.exchanges) if self._drops_reasoning else chunk.exchanges)
        texts = [response_text(exchange.response, chunk.templated or self._is_templated) for exchange in exchanges]
        texts = list(map(self._tagged, texts)) if self._tag else texts
        references = map(self._reference, column_texts(chunk.columns, self.columns[0]))
        rows, truncation = self._tokenise(zip(texts, references, strict=True))
        embeddings = self._embed(rows, job)
        self._references.update(
            (row[1].ids.tobytes(), pair[1]) for row, pair in zip(rows, embeddings, strict=True) if row
        )
        cosines = [np.dot(pair[0], pair[1] - self._baseline) if pair else 0 for pair in embeddings]
        scores = self._scale * np.array(cosines, np.float32) + 0  # Adding 0 turns -0 into 0.
        return Evaluation(
            scores.clip(min=0) if self._clip else scores,
            details=chunk.sequences_read(row[0].ids if row else np.empty(0, np.int32) for row in rows),
            truncations=[truncation],
            notices=[_CALLS_UNREAD] * any("tool_calls" in turn for each in exchanges for turn in each.response),
        )

    def _set_baseline(self, file: Path, lines: dict[int, str]) -> None:
        """Sets the baseline to the direction of the lines' mean unit embedding."""
        total, first = np.zeros(len(self._baseline)), 0
        try:
            rows, truncation = self._tokenise([self._reference(line)] for line in lines.values())
            with Job(self.engine) as job:
                for first in range(0, len(rows), _BASELINE_BATCH):
                    for embeddings in filter(None, self._embed(rows[first : first + _BASELINE_BATCH], job)):
                        total += embeddings[0]
        except ResponseError as error:
            raise InputError(f"{file}, line {list(lines)[first + error.index]}: {error.cause}") from None
        warn_of_truncation(truncation, len(rows))
        self._baseline = (total / max(float(np.linalg.norm(total)), 1e-12)).astype(np.float32)

    def _reference(self, text: str) -> str:
        """A reference may be a whole model answer, tags and all."""
        text = outside_blocks(text) if self._drops_reasoning else text
        return (self._tag and self._tagged(text)) or text

    def _tagged(self, text: str) -> str:
        """A draft in the reasoning neither counts nor spoils the tag, which may come before or after the block."""
        return tag_text(text if self._tag == TAG else outside_blocks(text), self._tag or "")

    def _tokenise(self, given: Iterable[Iterable[str]]) -> tuple[list[list[Tokenised]], Truncation]:
        """Returns each row's texts with their ids. A row in which any text is empty gets none."""
        table = [row if all(map(str.strip, row)) else [] for row in map(list, given)]
        texts, limit = {text: None for row in table for text in row}, (self._library or self._tokenizer).max_length
        if self._library:
            clean = list(map(well_formed, texts))
            each = zip(texts, clean, self._library.tokenise(clean, self._prompt), strict=True)
            found = {text: Tokenised(ids, is_cut, formed) for text, formed, (ids, is_cut) in each if len(ids)}
        else:
            found = self._tokenizer.tokenise(texts)
        rows = [[found[text] for text in row] if found.keys() >= set(row) else [] for row in table]
        cut = [at for at, row in enumerate(rows) if any(text.is_cut for text in row)]
        if cut and not self._truncate:
            raise ResponseError(cut[0], f"it, or its reference, is longer than max_length, {limit}; {REMEDY}")
        return rows, Truncation(cut, limit, "texts, or their references")

    def _embed(self, rows: Sequence[Sequence[Tokenised]], job: Job) -> list[list[Floats]]:
        """Returns each text's unit embedding. Each distinct text is computed once, unless it is a cached reference."""
        embeddings: dict[bytes, Floats | None] = {}
        groups: list[list[Tokenised]] = []
        for row in rows:
            groups.append([])
            for text in row:
                is_new = (key := text.ids.tobytes()) not in embeddings
                if is_new and embeddings.setdefault(key, self._references.get(key)) is None:
                    groups[-1].append(text)
                else:
                    job.count(Stats(input_tokens=len(text.ids)))
        keys = (text.ids.tobytes() for group in groups for text in group)
        computed = dict(zip(keys, self._compute(groups, job), strict=True))
        found = {key: computed[key] if cached is None else cached for key, cached in embeddings.items()}
        return [[found[text.ids.tobytes()] for text in row] for row in rows]

    def _compute(self, groups: Sequence[Sequence[Tokenised]], job: Job) -> list[Floats]:
        if self._library is None:
            results = job.run([[self._request(text.ids) for text in group] for group in groups])
            return [result[0] for group in results for result in group]
        tokens = sum(len(text.ids) for group in groups for text in group)
        job.count(Stats(tokens, tokens))
        return self._library.embed([text.text for group in groups for text in group], self._prompt)

    def _request(self, ids: Ints) -> Request:
        last, prompt_length = len(ids) - 1, self._tokenizer.prompt_length
        first_pooled = 0 if self._embedder.pools_prompt else min(prompt_length, last)
        position = last if self._embedder.pooling == "lasttoken" else first_pooled
        return Request(ids, self._readout, [position], prompt_length, model=self._model)


def _choose_prompt(recipe: Recipe, embedder: Embedder | LibraryEmbedder) -> str:
    if (name := recipe.settings.get("prompt_name")) is None:
        return str(recipe.settings.get("prompt", embedder.default_prompt))
    if "prompt" in recipe.settings:
        raise recipe.error("has both prompt and prompt_name; keep one")
    if name not in embedder.prompts:
        raise recipe.error(f"the model has no prompt named {name!r}; it has {', '.join(embedder.prompts) or 'none'}")
    return embedder.prompts[name] or ""


def _read_baseline(path: Path) -> dict[int, str]:
    """Returns the lines that are not blank, by their numbers."""
    with located(path):
        if path.suffix.lower() in _NOT_LINES:
            raise InputError(f"a baseline is plain text, with one explanation a line, and not {path.suffix}")
        numbered = enumerate(read_text(path, _MOST_BASELINE_BYTES).split("\n"), 1)
        if not (lines := {number: line.strip() for number, line in numbered if line.strip()}):
            raise InputError("holds no explanations")
    return lines
