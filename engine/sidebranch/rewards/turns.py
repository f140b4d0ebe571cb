"""Implements `score_turns`, which scores a multi-turn rollout after each of its assistant turns.

A "cut" is the prefix of a rollout that ends with one assistant turn. Each cut is scored as a response of its own, and
the results are then regrouped by rollout.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from typing import Any, TypeVar

from sidebranch.errors import InputError, ResponseError
from sidebranch.rewards.call import Call, Cut
from sidebranch.rewards.given import CallerArguments
from sidebranch.rewards.results import Evaluation, Result
from sidebranch.rewards.traits import Traits
from sidebranch.text.chats import Turns, as_chat, count_characters
from sidebranch.text.messages import is_message

_Value = TypeVar("_Value")
_MESSAGE_SIZE = 32  # A message's role and punctuation take about this many characters once rendered.


def check_scores_turns(traits: Traits) -> None:
    if traits.compares:
        raise InputError(
            "a comparison cannot score turns, since a cut rollout has no rivals; "
            "set column in its recipe, to compare each with a reference"
        )


def every_turn(call: Call, traits: Traits, with_whole: bool = False) -> list[Cut]:
    """Lists the rollout prefixes to score: one that ends at each assistant turn of each rollout.

    With `with_whole`, each whole rollout's score is needed too. The last turn's prefix usually gives that score, so the
    whole rollout is added only if a tool result follows that turn, or if its score depends on other rollouts.
    """
    check_scores_turns(traits)
    cuts: list[Cut] = []
    for row, response in enumerate(call.exchanges.responses):
        ends = [] if row in call.errors else _turn_ends(response)
        cuts += [Cut(row, turn) for turn in range(len(ends))]
        if not ends or (with_whole and (ends[-1] < _length(response) or traits.needs_groups(call.explain))):
            cuts.append(Cut(row, None))
    return cuts


def expand(call: Call, cuts: Sequence[Cut]) -> Call:
    """Returns a batch in which each rollout prefix that `cuts` lists is a response of its own.

    The prefixes of one rollout share its prompt and message objects, so that those are processed only once.
    """
    responses = call.exchanges.responses
    ends = list(map(_turn_ends, call.exchanges.responses))
    lengths = [_length(responses[row]) if turn is None else ends[row][turn] for row, turn in cuts]
    rows = call.select([cut.rollout for cut in cuts])
    texts = [_first(response, length) for response, length in zip(rows.exchanges.responses, lengths, strict=True)]

    def spread(by_rollout: dict[int, _Value]) -> dict[int, _Value]:
        return {row: by_rollout[cut.rollout] for row, cut in enumerate(cuts) if cut.rollout in by_rollout}

    scopes = rows.scopes
    # `explain` may compare a whole rollout with the others for its prompt. Prefixes must not join that comparison, so
    # they get a different `scopes` value: rows are grouped only if those values are equal.
    if call.explain:
        apart = max([0, *scopes]) + 1
        scopes = [own if cut.turn is None else apart for cut, own in zip(cuts, scopes or [0] * len(cuts), strict=True)]
    return replace(
        rows,
        scopes=scopes,
        exchanges=replace(rows.exchanges, responses=texts),
        ids=range(len(cuts)),
        errors=spread(dict(call.errors)),
        prompt_errors=spread(dict(call.prompt_errors)),
        warnings=spread(dict(call.warnings)),
        given=rows.given and _cut_given(rows.given, responses, texts),
        cuts=cuts,
    )


def by_turn(call: Call, traits: Traits, with_whole: bool = False) -> Call:
    return expand(call, every_turn(call, traits, with_whole))


def collapse_prefixes(call: Call) -> tuple[Call, list[Cut]]:
    """Undoes `expand`, so that an HTTP request holds each rollout only once.

    Returns a batch with the longest prefix of each rollout, and the list of prefixes that the server must score.
    """
    longest: dict[int, int] = {}
    for index in sorted(range(len(call)), key=lambda index: _reach(call, index)):
        longest[call.cuts[call.ids[index]].rollout] = index
    places = {rollout: place for place, rollout in enumerate(sorted(longest))}
    # A failed response is not scored, so turn 0 serves as a placeholder.
    cuts = [Cut(places[call.cuts[row].rollout], 0 if row in call.errors else call.cuts[row].turn) for row in call.ids]
    return call.select([longest[rollout] for rollout in places]), cuts


def expanded_size(call: Call, cuts: Sequence[Cut]) -> int:
    """Estimates the total characters of the rollout prefixes that `cuts` lists. Raises if a turn does not exist."""

    @cache
    def sizes(row: int) -> dict[int | None, int]:
        chat = call.exchanges[row].response
        totals = list(accumulate((_MESSAGE_SIZE + count_characters([message]) for message in chat), initial=0))
        return {None: totals[-1]} | {turn: totals[end] for turn, end in enumerate(_turn_ends(chat))}

    for row, turn in cuts:
        if not (0 <= row < len(call) and turn in sizes(row)):
            raise InputError(f"response {row} has no turn {turn}")
    return sum(sizes(row)[turn] for row, turn in cuts)


@contextmanager
def naming_turns(call: Call) -> Iterator[None]:
    """Catches a `ResponseError` about a per-turn prefix, and raises it again with the rollout's index and the turn."""
    try:
        yield
    except ResponseError as error:
        if not call.cuts:
            raise
        row, turn = call.cuts[error.index]
        raise type(error)(row, error.cause if turn is None else f"{error.cause} (turn {turn})") from error.__cause__


def regroup(call: Call, evaluation: Evaluation, traits: Traits) -> Evaluation:
    """Merges the results of each rollout's per-turn prefixes into one result per rollout.

    The merged result has the last prefix's score, every turn's result, all their warnings, and the first error.
    """
    rows: dict[int, list[Result]] = defaultdict(list)
    turns: dict[int, list[Result]] = defaultdict(list)
    for (row, turn), result in zip(call.cuts, evaluation.results, strict=True):
        if turn is not None:
            result = replace(result, error=result.error.noting(f"turn {turn}")) if result.error else result
            turns[row].append(result)
        rows[row].append(result)
    results = {
        row: replace(
            own[-1],
            notices=tuple(dict.fromkeys(notice for result in own for notice in result.notices)),
            error=next((result.error for result in own if result.error), None),
            turns=turns[row] or own,  # An invalid rollout has no turns, so its one failed result stands in for them.
        )
        for row, own in rows.items()
    }
    return Evaluation(results, list(results), traits.parts)


def _turn_ends(response: Turns) -> list[int]:
    """Returns, for each assistant turn, the number of messages up to and including it."""
    if isinstance(response, str):
        return [1]
    return [index + 1 for index, message in enumerate(response) if message["role"] == "assistant"]


def _length(response: Turns) -> int:
    return 1 if isinstance(response, str) else len(response)


def _first(response: Turns, length: int) -> Turns:
    return response if length == _length(response) else response[:length]


def _reach(call: Call, index: int) -> int:
    return 0 if call.ids[index] in call.errors else _length(call.exchanges.responses[index])


def _cut_given(given: CallerArguments, responses: Sequence[Turns], cuts: Sequence[Turns]) -> CallerArguments:
    """Truncates each completion to the matching prefix in `cuts`, for a user's reward function.

    The completions stay in the caller's original message format. `responses` holds their normalised messages.
    """
    given_lengths = cache(lambda row: _given_lengths(given.completions[row]))

    def cut(row: int, clean: Turns) -> Any:
        if not (left_out := _length(responses[row]) - _length(clean)):
            return given.completions[row]
        length = given_lengths(row).get(left_out)
        # If the prefix ends inside one of the caller's original messages, pass the normalised messages instead.
        return clean if length is None else given.completions[row][:length]

    columns = {name: given.selected(values) for name, values in given.columns.items()}
    completions = list(map(cut, given.rows, cuts))
    rows = range(len(cuts))
    return CallerArguments(given.selected(given.prompts), completions, columns, given.keywords, rows, rows)


def _given_lengths(messages: Any) -> dict[int, int]:
    """Returns {n: how many of the caller's original messages remain if the last n normalised messages are dropped}.

    The counts differ because normalising may split one API message into several, or join several into one.
    """

    def count(start: int, stop: int) -> int:
        return len(as_chat(messages[start:stop], "assistant", "it"))

    def end_of_turn(start: int) -> int:
        own = count(start, start + 1)
        reach = 2
        while start + reach < len(messages) and count(start, start + reach) == own:
            reach *= 2
        stops = range(start + 1, min(start + reach, len(messages)) + 1)
        return stops[bisect_right(stops, own, key=partial(count, start)) - 1]

    kept = {0: 0}  # {a number of normalised messages: the number of original messages that produce them}
    cleaned = 0
    while not is_message(messages) and (start := kept[cleaned]) < len(messages):
        cleaned += count(start, stop := end_of_turn(start))
        kept[cleaned] = stop
    return {cleaned - length: stop for length, stop in kept.items()}
