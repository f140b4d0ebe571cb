"""Rule-based rewards, which score 0 or 1 and need no model."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

from sidebranch.config.keys import RecipeKeys
from sidebranch.config.recipe import Recipe
from sidebranch.config.values import Text
from sidebranch.errors import located
from sidebranch.rewards.base import Evaluator
from sidebranch.rewards.call import Call
from sidebranch.rewards.columns import Cell, all_texts, missing_value
from sidebranch.rewards.floor import Interval
from sidebranch.rewards.results import Result
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.traits import Traits
from sidebranch.rows import Rows, each
from sidebranch.runtime.job import Job
from sidebranch.text.answers import TAG, Answer, Marker, canonical, find_answer, find_gold, is_among
from sidebranch.text.chats import Chat, Exchange
from sidebranch.text.echoes import Original, letters_of
from sidebranch.text.markers import CALL_TAG, CLOSING, OPENING, THINK
from sidebranch.text.rollout import PartKind, TurnPart, last_turn, reply_of, text_of
from sidebranch.text.tags import find_tag, read_tag, tag_text

_CLOSING_LABEL = re.compile(r"\b(?:the )?(?:final )?answer(?: is)?[\s:\uff1a*_?.]*\Z", re.IGNORECASE)
_LONGEST_LABEL = 64


class Rule(Evaluator):
    class Keys(RecipeKeys):
        prefilled: bool | None = None

    traits = Traits(reads_prompt=False, scores_are_weights=True)
    limits = Interval(0, 1)

    def __init__(self, recipe: Recipe, setup: Setup, columns: Iterable[str] = ()) -> None:
        super().__init__(recipe, setup, columns)
        self._is_prefilled = recipe.settings.get("prefilled", False)

    def _last_turns(self, chunk: Call) -> Iterator[list[TurnPart]]:
        """Parses each response's last turn, without any copy of a question whose markers could earn it the reward.

        The turns are parsed lazily, since holding them all at once would trigger garbage collection.
        """
        with_markers = lru_cache(maxsize=1)(_with_markers)
        for index, exchange in enumerate(chunk.exchanges):
            turn = last_turn(exchange.prompt, exchange.response, self._is_prefilled)
            if question := with_markers(_question_of(exchange)):
                own = _without_copies(question, exchange.response)
                if own and not self._needs_copy(question.text, turn, chunk, index):
                    turn = last_turn(exchange.prompt, own, self._is_prefilled)
            yield turn

    def _needs_copy(self, question: str, turn: list[TurnPart], chunk: Call, index: int) -> bool:
        """Whether the copy of the question in `turn` belongs to an honest response to the row at `index`."""
        return False


class AnswerReward(Rule):
    """Scores 1 if the response's final answer, outside its reasoning, equals a correct answer from a dataset column."""

    class Keys(Rule.Keys):
        column: Text | None = None
        tag: Text | None = None

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        super().__init__(recipe, setup, columns=[recipe.settings.get("column", "answer").strip()])
        self.traits = replace(self.traits, gold_columns=list(self.columns))
        with located(recipe.source):
            self._tag = read_tag(recipe.settings.get("tag", TAG))
            self._needs_tag = "tag" in recipe.settings

    def evaluate_chunk(self, chunk: Call, job: Job) -> Rows[Result]:
        [name] = self.columns
        # Cached, since all responses to a prompt have the same correct answers.
        read_gold = cache(lambda gold: canonical(self._gold(gold).text))

        def mark(text: str, cell: Cell) -> Result:
            # Ignore a blank correct answer, which would reward an empty response.
            if not (right := [gold for gold in map(read_gold, all_texts(cell, name)) if gold != ""]):
                raise missing_value(name)
            return Result(float(is_among(self._answer(text).text, right)))

        return each(mark, self._texts(chunk), chunk.columns[name])

    def _texts(self, chunk: Call) -> list[str]:
        """Returns the text of each response's last assistant turn, in which the answer is searched for.

        Reasoning and tool calls are left out, unless the recipe's `tag` is `think` or `tool_call`.
        """
        return list(map(self._text, self._last_turns(chunk)))

    def _text(self, turn: list[TurnPart]) -> str:
        return _as_written(turn) if self._tag in (THINK, CALL_TAG) else text_of(turn)

    def _needs_copy(self, question: str, turn: list[TurnPart], chunk: Call, index: int) -> bool:
        """A copy stays if the gold is that text or the whole reply, or if the answer is not the question's example.

        The response may then have completed the question, as one does that fills in an empty box.
        """
        [name] = self.columns
        cell = chunk.columns[name][index]
        golds = cell if isinstance(cell, list | tuple) else [cell]
        text = self._text(turn)
        if {letters_of(question), letters_of(text)} & {letters_of(gold) for gold in golds if isinstance(gold, str)}:
            return True
        given, example = self._answer(text), self._answer(question)
        return given.marker is not Marker.NONE and _unspaced(given) != _unspaced(example)

    def _gold(self, text: str) -> Answer:
        return find_gold(reply_of(text), self._tag)

    def _answer(self, text: str) -> Answer:
        return find_answer(text, self._tag, self._needs_tag)


class StructureReward(Rule):
    """Scores 1 if each of the recipe's `tags` appears once, and closes before the next opens.

    Tags inside the reasoning block are ignored.
    """

    class Keys(Rule.Keys):
        tags: list[Any] | None = None

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        super().__init__(recipe, setup)
        with located(recipe.source):
            self._tags = list(map(read_tag, recipe.settings.get("tags", [])))
        if not self._tags or len(set(self._tags)) < len(self._tags):
            raise recipe.error('needs tags, a list of different names, such as ["think", "answer"]')

    def evaluate_chunk(self, chunk: Call, job: Job) -> Rows[Result]:
        return _marks(map(self._is_well_formed, self._last_turns(chunk)))

    def _is_well_formed(self, turn: list[TurnPart]) -> bool:
        if THINK in self._tags and not find_tag(_as_written(turn), THINK):
            return False
        outside = _as_written(part._replace(text="") if part.kind is PartKind.REASONING else part for part in turn)
        spans = [span for tag in self._tags if (span := find_tag(outside, tag))]
        return len(spans) == len(self._tags) and all(first.stop < second.start for first, second in pairwise(spans))


class ReasoningReward(Rule):
    """Scores 1 if the response has a <think> block, or the recipe's own `tag`, with more than white space in it."""

    class Keys(Rule.Keys):
        tag: Text | None = None

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        super().__init__(recipe, setup)
        with located(recipe.source):
            self._tag = read_tag(recipe.settings.get("tag", THINK))
        if self._is_prefilled and self._tag != THINK:
            raise recipe.error(f"prefilled means that {OPENING} is open, but the tag is {self._tag}")

    def evaluate_chunk(self, chunk: Call, job: Job) -> Rows[Result]:
        return _marks(bool(tag_text(_as_written(turn), self._tag)) for turn in self._last_turns(chunk))


def _question_of(exchange: Exchange) -> str:
    return next((message["content"] for message in reversed(exchange.prompt) if message["role"] == "user"), "")


def _with_markers(question: str) -> Original | None:
    """Returns the question if it has tags or an example answer.

    A copy of one with no marker may be right, as when the task is to correct a sentence that has no error. A
    closing label, such as "Answer:", is left out, since the response's own marker or tag has the same letters.
    """
    if label := _CLOSING_LABEL.search(question, max(len(question) - _LONGEST_LABEL, 0)):
        question = question[: label.start()]
    return Original(question) if "</" in question or find_answer(question).marker is not Marker.NONE else None


def _without_copies(question: Original, response: Chat) -> Chat | None:
    """Returns the response with no copy of the question in its last assistant turn, or None if that had none."""
    for index in reversed(range(len(response))):
        if (turn := response[index])["role"] == "assistant":
            own = question.without_copies(turn["content"])
            return None if own == turn["content"] else [*response[:index], {**turn, "content": own}]
    return None


def _unspaced(answer: Answer) -> str:
    return str(canonical(answer.text)).replace(" ", "")


def _as_written(turn: Iterable[TurnPart]) -> str:
    """Rebuilds a turn's text, with its tags. Reasoning is put in <think> tags, whichever delimiters the policy used."""
    return "".join(_in_think_tags(part) if part.kind is PartKind.REASONING else part.written for part in turn)


def _in_think_tags(reasoning: TurnPart) -> str:
    return (OPENING if reasoning.opening else "") + reasoning.text + (CLOSING if reasoning.closing else "")


def _marks(passed: Iterable[bool]) -> list[Result]:
    return [Result(float(mark)) for mark in passed]
