"""A pairwise LLM judge. A response's score is its mean probability of beating its rivals, or a reference response.

A response's "rivals" are the other responses in its group, which by default are those to the same prompt.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from itertools import chain, permutations
from statistics import fmean
from typing import Any

from sidebranch.config.recipe import Recipe
from sidebranch.config.values import Text
from sidebranch.errors import Fault, InputError, RowError, check_choice, located
from sidebranch.rewards.base import Evaluator
from sidebranch.rewards.best import dropped
from sidebranch.rewards.call import Call, may_gain_turns
from sidebranch.rewards.columns import Cell, is_blank
from sidebranch.rewards.floor import Interval
from sidebranch.rewards.judging.choices import A_OR_B, Choices, check_answers
from sidebranch.rewards.judging.model import JudgeAnswer, JudgeKeys, JudgeModel, describe
from sidebranch.rewards.judging.queries import EncodedQuery, JudgedResponse, Query, QueryEncoder
from sidebranch.rewards.results import Result
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.traits import BY_PROMPT, Traits
from sidebranch.rows import Rows, all_good, as_row_error, each, first_error, one_by_one, reading_data
from sidebranch.runtime.job import Job
from sidebranch.text.chats import Chat, as_response

# Response A comes before response B, so the KV of the prompt and A is computed once for all of A's comparisons.
TEMPLATE = """\
<prompt>
{{ prompt }}
</prompt>

<response_a>
{{ response_a }}
</response_a>

<response_b>
{{ response_b }}
</response_b>

{{ criterion }}
{{ request }}"""
INSTRUCTION = "The better response does exactly what the prompt asks, and is correct."
# The largest group in which all pairs are judged. Both orders of 64 responses make 4,032 sequences.
_MOST_IN_ALL_PAIRS = 64
# The score of a response with nothing to be compared with, since a sum's `only_if` skipped the others in its group.
_UNOPPOSED = 0.5
_PLAIN_RIVAL = "I do not know."
_NO_RIVAL = (
    "has no rival, since no other response in its call, record or request has an equal {}; send a group together, "
    "name the column that marks one as group_column, or set column in the recipe, to compare each response with a "
    "reference"
)
_NO_SCORED_RIVAL = RowError("has no rival that can be scored", Fault.DATA)
_TOKENS_BETWEEN = 32  # enough for the markers between a question's two responses
_Pair = tuple[int, int]  # The indices of responses A and B.
# One response's comparisons, keyed by the opponent's name. Each has the judge's answer with this response shown first,
# and with it shown second. The value is None if the opponent could not be scored.
_Comparisons = dict[str, tuple[JudgeAnswer, JudgeAnswer] | None]


class CompareReward(Evaluator):
    class Keys(JudgeKeys):
        pairs: Text | None = None
        instruction: Text | None = None
        group_column: Text | None = None

    limits = Interval(0, 1)
    reads_failed_rows = True

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        settings = recipe.settings
        self._column = recipe.settings.get("column", "").strip()
        self._judge = judge = JudgeModel(recipe, setup, settings.get("choices", A_OR_B))
        self._instruction = settings.get("instruction", INSTRUCTION)
        self._pairs = settings.get("pairs", "all").lower()
        self._group_by = settings.get("group_column", BY_PROMPT).strip()
        with located(recipe.source):
            check_choice("pairs", self._pairs, ["all", "ring"])
        if min(judge.choices.bounds) < 0 or max(judge.choices.bounds) > 1:
            raise recipe.error("a choice's value is the first response's share of the win, so it must be from 0 to 1")
        slots = ["response_a", "response_b"]
        self._query_encoder = judge.query_encoder(TEMPLATE, slots, _request(judge.choices, judge.reasons))
        question = self._query_encoder.question
        if self._column and (self._pairs == "ring" or self._group_by):
            key = "group_column" if self._group_by else "pairs"
            raise recipe.error(f"with column, a response meets only its reference, so {key} has no effect")
        if "instruction" in settings and not question.reads_criterion:
            raise recipe.error(f"{question.key} never writes {{{{ criterion }}}}, which is where the instruction goes")
        super().__init__(recipe, setup, [*filter(None, [self._column, self._group_by]), *question.columns])
        self.traits = Traits(
            compares=not self._column,
            group_by=[] if self._column else [self._group_by],
            reply_marker=judge.reply_marker,
            scores_are_weights=True,
            counts=judge.counts,
            threshold=None,
        )
        judge.load(setup)
        check_answers(self, judge.choices)

    def has_value(self, column: str, cell: Cell) -> bool:
        """Whether a column's value is usable. A blank text is, if only the question's template reads the column."""
        return super().has_value(column, cell) or (
            isinstance(cell, str) and column not in (self._column, self._group_by)
        )

    def sample_cells(self, text: str) -> dict[str, Any]:
        return {name: self._query_encoder.question.sample_cell(name, text) for name in self.columns}

    def split(self, call: Call) -> list[Call]:
        """Leaves `top` only on the groups that a knockout can decide, which are those that are exactly one contest."""
        if call.top != 1 or self._column:
            return super().split(call)
        contests = set(map(tuple, call.contests()))
        knockouts, others = list[int](), list[int]()
        for group in call.groups(self._group_by):
            (knockouts if tuple(group) in contests else others).extend(group)
        pieces = call.select(sorted(knockouts)), replace(call.select(sorted(others)), top=None)
        return list(chain.from_iterable(map(super().split, filter(len, pieces))))

    def evaluate_chunk(self, chunk: Call, job: Job) -> Rows[Result]:
        criteria = [chunk.errors.get(row, [self._instruction]) for row in chunk.ids]
        return (self._against_references if self._column else self._against_rivals)(chunk, criteria, job)

    def _against_references(self, chunk: Call, criteria: Rows[list[str]], job: Job) -> Rows[Result]:
        def read_reference(_: object, cell: Cell, prompt: Chat) -> Chat:
            """Reads a reference response, which is a text or, as in TRL's conversational data, a list of messages."""
            with reading_data():
                return as_response(cell, prompt, f"its column {self._column!r}")

        def encode(row: JudgedResponse) -> list[EncodedQuery]:
            assert row.reference is not None
            orders = [row.response, row.reference], [row.reference, row.response]
            return encoder.encode([Query(row, order, self._instruction) for order in orders])

        encoder = self._query_encoder.for_one_chunk()
        references = each(read_reference, criteria, chunk.columns[self._column], chunk.exchanges.prompts)
        rows = encoder.read(chunk, criteria, references)
        queries = chunk.screen(one_by_one(encode, rows, fails_fast=chunk.fails_fast))
        grows_from = each(lambda own, grows: len(own[0].ids) if grows else 0, queries, may_gain_turns(chunk))
        judge_answers = self._judge.ask_rows(queries, job, grows_from)
        return each(lambda row, pair: self._result(chunk, row, {"reference": (pair[0], pair[1])}), rows, judge_answers)

    def _against_rivals(self, chunk: Call, criteria: Rows[list[str]], job: Job) -> Rows[Result]:
        groups = chunk.groups(self._group_by)
        encoder = self._query_encoder.for_one_chunk()
        prompts = chunk.exchanges.prompts
        mixed = {index for group in groups if len({id(prompts[at]) for at in group}) > 1 for index in group}
        rows = list(encoder.read(chunk, criteria, with_own_prompts=mixed))
        # A response that is alone in its group cannot be compared. If some row lacks a value in `group_column`, that
        # row may be the missing partner, so the data is at fault. Otherwise the configuration is.
        cells = chunk.columns[self._group_by] if self._group_by else ()
        lone_fault = Fault.DATA if any(isinstance(cell, RowError) or is_blank(cell) for cell in cells) else Fault.SETUP
        is_knockout = chunk.top == 1
        rivals = {
            index: named
            for group in groups
            if not is_knockout or len(group) == 1
            for index, named in self._find_rivals(group, rows, encoder, lone_fault).items()
        }
        if is_knockout:
            return self._knockout(chunk, groups, rows, encoder, job)
        judge_answers = self._judge_pairs(chunk, rows, rivals, encoder, job)

        def result(index: int, row: JudgedResponse) -> Result | RowError:
            comparisons: _Comparisons = {}
            for name, rival in rivals[index].items():
                if not isinstance(other := rows[rival], RowError):
                    [first, second] = all_good([judge_answers[index, rival], judge_answers[rival, index]])
                    comparisons[name] = first, second
                elif other.fault is Fault.RESPONSE and chunk.on_error.is_training:
                    comparisons[name] = None
            if rivals[index] and not comparisons and not chunk.on_error.is_training:
                return _NO_SCORED_RIVAL
            return self._result(chunk, row, comparisons)

        return each(result, range(len(rows)), chunk.screen(rows))

    def _knockout(
        self,
        chunk: Call,
        groups: list[list[int]],
        rows: list[JudgedResponse | RowError],
        encoder: QueryEncoder,
        job: Job,
    ) -> Rows[Result]:
        """Pairs off each group's responses, round by round, and scores the last one standing on its own pairs."""
        places = {index: place for group in groups for place, index in enumerate(group)}
        won: dict[int, _Comparisons] = defaultdict(dict)
        standing = groups
        while True:
            chunk.screen(rows)
            if first_error(rows[index] for index in won):  # A response that failed late may have beaten the best.
                won.clear()
                standing = groups
            standing = [[index for index in group if not isinstance(rows[index], RowError)] for group in standing]
            if not (pairs := [pair for group in standing for pair in zip(group[::2], group[1::2], strict=False)]):
                break
            rivals = {a: {f"rival_{places[b]}": b} for pair in pairs for a, b in permutations(pair)}
            answers = self._judge_pairs(chunk, rows, rivals, encoder, job, keeps_first=True)
            losers = set()
            for first, second in (pair for pair in pairs if not first_error(rows[index] for index in pair)):
                [forward, backward] = all_good([answers[first, second], answers[second, first]])
                if _chance((forward, backward)) >= _chance((backward, forward)):
                    won[first][f"rival_{places[second]}"] = forward, backward
                    losers.add(second)
                else:
                    won[second][f"rival_{places[first]}"] = backward, forward
                    losers.add(first)
            standing = [[index for index in group if index not in losers] for group in standing]
        winners = set(chain.from_iterable(standing))

        def result(index: int, row: JudgedResponse) -> Result | RowError:
            if index not in winners:
                return dropped(self._judge.notices(row, ()))
            return self._result(chunk, row, won[index]) if index in won else _NO_SCORED_RIVAL

        return each(result, range(len(rows)), rows)

    def _judge_pairs(
        self,
        chunk: Call,
        rows: list[JudgedResponse | RowError],
        rivals: dict[int, dict[str, int]],
        encoder: QueryEncoder,
        job: Job,
        keeps_first: bool = False,
    ) -> dict[_Pair, JudgeAnswer | RowError]:
        """Asks about each response and its rivals, in both orders, and stores any response's error in `rows`.

        With `keeps_first`, the response that is shown first stays in the prefix cache, for its later pairs.
        """
        queries = self._encode_comparisons(rows, rivals, encoder, chunk.fails_fast)
        chunk.screen(rows)
        kept = []
        if keeps_first:
            lengths = map(encoder.length, all_good([rows[first] for first, _ in queries]))
            for query, length in zip(queries.values(), lengths, strict=True):
                kept.append(min(query.prompt_length + length + _TOKENS_BETWEEN, len(query.ids)))
        judge_answers = dict(zip(queries, self._judge.ask(list(queries.values()), job, kept), strict=True))
        self._fail_invalid_responses(rows, rivals, judge_answers, encoder, job)
        return judge_answers

    def _find_rivals(
        self, group: list[int], rows: list[JudgedResponse | RowError], encoder: QueryEncoder, lone_fault: Fault
    ) -> dict[int, dict[str, int]]:
        """Maps each response's index to the responses that it is compared with, as {"rival_N": index}.

        N is the opponent's position in the group.
        """
        members = [at for at in group if not (isinstance(row := rows[at], RowError) and row.fault is Fault.GATE)]
        size = len(members)
        cause = None
        if len(group) == 1:
            cause = _NO_RIVAL.format(f"value in {self._group_by!r}" if self._group_by else "prompt")
        elif size > _MOST_IN_ALL_PAIRS and self._pairs == "all":
            limit = f'all pairs are judged for at most {_MOST_IN_ALL_PAIRS}; set pairs = "ring", or a column'
            cause = f"its group has {size:,} responses, but {limit}"
        if cause:
            error = RowError(cause, lone_fault if len(group) == 1 else Fault.SETUP)
            probes = each(partial(self._probe, encoder), [rows[index] for index in members])
            for index, probe in zip(members, probes, strict=True):
                # If the response has an error of its own, report that, since a configuration error stops training.
                rows[index] = probe if isinstance(probe, RowError) else error
            return {}
        rivals = {}
        for place, index in enumerate(members):
            places = range(size) if self._pairs == "all" else sorted({(place - 1) % size, (place + 1) % size})
            rivals[index] = {f"rival_{other}": members[other] for other in places if other != place}
        return rivals

    def _encode_comparisons(
        self,
        rows: list[JudgedResponse | RowError],
        rivals: dict[int, dict[str, int]],
        encoder: QueryEncoder,
        fails_fast: bool,
    ) -> dict[_Pair, EncodedQuery]:
        """Tokenises the question for each pair of responses, in both orders. If a pair is too long, the longer one
        fails.
        """
        readable = {index: row for index in rivals if not isinstance(row := rows[index], RowError)}
        waiting = dict(sorted(readable.items(), key=lambda item: -encoder.length(item[1])))
        queries: dict[_Pair, EncodedQuery] = {}
        for index in list(waiting):
            row = waiting.pop(index)
            pairs = [pair for at in rivals[index].values() if at in waiting for pair in ((index, at), (at, index))]
            own_queries = [
                encoder.comparison(readable[first], readable[second], self._instruction) for first, second in pairs
            ]
            try:
                queries |= zip(pairs, encoder.encode(own_queries, row) if own_queries else (), strict=True)
            except InputError as error:
                rows[index] = as_row_error(error)
                if fails_fast:
                    break
        return {pair: queries[pair] for pair in sorted(queries) if not first_error(rows[at] for at in pair)}

    def _fail_invalid_responses(
        self,
        rows: list[JudgedResponse | RowError],
        rivals: dict[int, dict[str, int]],
        judge_answers: dict[_Pair, JudgeAnswer | RowError],
        encoder: QueryEncoder,
        job: Job,
    ) -> None:
        """Finds which response of a pair caused its comparison to fail, and stores the error in `rows`.

        A comparison fails if, for example, the judge answers neither A nor B. Each response of such a pair is compared
        with a dummy response, to see whether it fails alone. So is a response whose opponents have all failed, so that
        it cannot win without the judge reading it.
        """
        invalid = {
            pair: judge_answer for pair, judge_answer in judge_answers.items() if isinstance(judge_answer, RowError)
        }
        judged = {at for pair in judge_answers for at in pair}
        unread = {index for index in rivals if rivals[index] and index not in judged}
        if not (suspects := sorted(unread.union(*invalid))):
            return
        probes = each(partial(self._probe, encoder), [rows[index] for index in suspects])
        for index, outcome in zip(suspects, self._judge.ask_rows(probes, job), strict=True):
            if isinstance(outcome, RowError):
                rows[index] = outcome
        while invalid := {pair: error for pair, error in invalid.items() if not first_error(rows[at] for at in pair)}:
            counts = Counter(at for pair in invalid for at in pair)
            most = max(counts.values())
            for pair, error in invalid.items():
                for index in (at for at in pair if counts[at] == most):
                    rows[index] = error

    def _probe(self, encoder: QueryEncoder, row: JudgedResponse) -> list[EncodedQuery]:
        # The dummy response must not be longer than the response under test, or it could cause a length error itself.
        rival = _PLAIN_RIVAL if encoder.length(row) > len(_PLAIN_RIVAL) else ""
        return encoder.encode(
            [Query(row, order, self._instruction) for order in ([row.response, rival], [rival, row.response])]
        )

    def _result(self, chunk: Call, row: JudgedResponse, comparisons: _Comparisons) -> Result:
        judge_answers = {
            key: judge_answer
            for name, comparison in comparisons.items()
            for key, judge_answer in zip((name, f"{name}.swapped"), comparison or (), strict=False)
        }
        # A response wins against an opponent that could not be scored. If this reward has a negative weight in a sum,
        # it loses instead, so that the failed opponent is always worse off.
        by_default = 0.0 if chunk.is_penalty else 1.0
        chances = {
            name: by_default if comparison is None else _chance(comparison) for name, comparison in comparisons.items()
        }
        details = (
            describe(judge_answers, parts={name: chances[name] / len(chances) for name in chances})
            if chunk.explain
            else None
        )
        notices = self._judge.notices(row, judge_answers.values())
        return Result(fmean(chances.values()) if chances else _UNOPPOSED, details=details, notices=notices)


def _request(choices: Choices, reasons: bool) -> str:
    """Returns the text that asks the judge which response is better, and lists the allowed answers."""
    answer = f"Think it through briefly, and then answer {choices}" if reasons else f"Answer only {choices}"
    if choices.values == A_OR_B:
        return f"Which response is better? {answer}."
    first, second = (pick(choices.values, key=choices.values.__getitem__).strip() for pick in (max, min))
    return f"Which response is better? {answer}, where {first} means response A and {second} means response B."


def _chance(comparison: tuple[JudgeAnswer, JudgeAnswer]) -> float:
    """Returns a response's probability of winning, averaged over both orders to cancel the judge's position bias."""
    return (comparison[0].value + 1 - comparison[1].value) / 2
