"""What the commands and the server must know of a reward, which may run in another process."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

BY_PROMPT = ""  # This stands among the names of columns by which rows are grouped.


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a front end must know of a reward to call it rightly. `/v1/models` sends these names."""

    reads_prompt: bool = True
    has_diagnosis: bool = False  # An evaluation learns something from its parts.
    writes: bool = False  # It adds turns or markers to the chat, so it cannot score text that is templated already.
    compares: bool = False  # A score is a chance of winning against the other responses of its group.
    group_by: Sequence[str] = ()  # Rows that are equal in one of these columns must be scored together.
    has_relative: bool = False  # An explanation compares a response with the others to its prompt.
    needs_split: bool = True  # It must know where the response starts.
    reply_marker: str = ""  # Its template writes this just before a response.
    has_steps: bool = False  # Its explanations have a probability for each step.
    scores_are_weights: bool = False  # A vote weighs by its scores, and not by their sigmoid.
    takes_given: bool = False  # It calls a function, which gets the texts and all columns as they were given.
    raw_columns: Sequence[str] = ()  # Only a function reads these, so they may hold anything.
    gold_columns: Sequence[str] = ()  # These hold right answers, of which a cell may list several.
    optional_columns: Sequence[str] = ()  # Only parts of weight 0 read these.
    parts: Sequence[str] = ()  # verl needs the same keys for every sample, also for one that has no score.
    inner_parts: Sequence[str] = ()  # These are the parts of a sum's parts, such as a judge's criteria, as PART/NAME.
    counts: Sequence[str] = ("unscored",)  # This lists what its rows may be counted as, for the same keys.
    has_moving_floor: bool = False  # Whether a floor within its score follows the real scores so far.
    threshold: float | None = 0.0  # As a gate, it is open above this by default. None means that it has no default.

    def text_columns(self, needed: Iterable[str]) -> list[str]:
        return [name for name in needed if name not in self.raw_columns]

    def grouping(self, explain: bool) -> list[str]:
        """Returns the columns by which the rows of such a call must be kept together."""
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
