"""What the commands and the server must know of a reward, which may run in another process."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

BY_PROMPT = ""  # In a list of columns to group by, this value means the prompt.


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a front end must know about a reward to call it correctly. `/v1/models` sends these field names."""

    reads_prompt: bool = True
    has_diagnosis: bool = False  # Whether `eval` can analyse the reward's parts.
    writes: bool = False  # Whether the reward adds turns or markers to the chat, and so cannot score templated text.
    compares: bool = False  # Whether a score is a probability of beating the other responses in its group.
    group_by: Sequence[str] = ()  # Rows that are equal in one of these columns must be scored together.
    has_relative: bool = False  # Whether an explanation compares a response with other responses to the same prompt.
    needs_split: bool = True  # Whether the reward must know where the response starts.
    reply_marker: str = ""  # The text that the reward's template writes just before a response.
    has_steps: bool = False  # Whether explanations have a probability for each step.
    scores_are_weights: bool = False  # Whether voting weights answers by the raw scores, without a sigmoid.
    takes_given: bool = False  # Whether the reward calls a user's function, which gets the caller's original arguments.
    raw_columns: Sequence[str] = ()  # Columns that only a function reads, which may hold any type.
    gold_columns: Sequence[str] = ()  # Columns of correct answers. A cell may list several.
    optional_columns: Sequence[str] = ()  # Columns that may be absent, since only a sum's parts of weight 0 read them.
    # The names of the reward's sub-scores. They are declared in advance, since verl needs the same keys for every
    # sample, even one with no score.
    parts: Sequence[str] = ()
    inner_parts: Sequence[str] = ()  # For a sum: its rewards' sub-scores, such as a judge's criteria, as PART/NAME.
    # The names of the row counters, such as "truncated". They are declared in advance, since trainers need the same
    # keys in every call.
    counts: Sequence[str] = ("unscored",)
    has_moving_floor: bool = False  # Whether a failed part's fallback score depends on the scores seen so far.
    # The default score above which this reward opens an `only_if` gate in a sum. None means that the recipe must set
    # `above`.
    threshold: float | None = 0.0

    def text_columns(self, needed: Iterable[str]) -> list[str]:
        return [name for name in needed if name not in self.raw_columns]

    def grouping(self, explain: bool) -> list[str]:
        """Returns the columns whose groups must not be split, in a call with or without `explain`."""
        return list(dict.fromkeys([*self.group_by, BY_PROMPT] if explain and self.has_relative else self.group_by))

    def needs_groups(self, explain: bool) -> bool:
        return bool(self.grouping(explain))

    @property
    def group_columns(self) -> list[str]:
        return [name for name in self.group_by if name != BY_PROMPT]

    @property
    def spans_ranks(self) -> bool:
        """Whether a group must be gathered from a trainer's ranks. A plain function sees one rank's rows, as in TRL."""
        return self.compares or bool(self.group_columns)


@dataclass(frozen=True, kw_only=True)
class RewardInfo(Traits):
    """Describes a reward to another process."""

    name: str
    columns: tuple[str, ...]
    fingerprint: str
