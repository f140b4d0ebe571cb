"""What the commands and the server must know of a reward, which may run in another process."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a front end must know of a reward to call it rightly. `/v1/models` sends these names."""

    reads_prompt: bool = True
    has_diagnosis: bool = False  # An evaluation learns something from its parts.
    writes: bool = False  # It adds turns or markers to the chat, so it cannot score text that is templated already.
    compares: bool = False  # A score depends on the other responses to its prompt, so a group must stay whole.
    needs_split: bool = True  # It must know where the response starts.
    reply_marker: str = ""  # Its template writes this just before a response.
    has_steps: bool = False  # Its explanations have a probability for each step.
    scores_are_weights: bool = False  # A vote weighs by its scores, and not by their sigmoid.
    abstains: bool = False  # It may give a trainer None, even for a row that has every column.
    takes_given: bool = False  # It calls a function, which gets the texts and all columns as they were given.
    raw_columns: Sequence[str] = ()  # Only a function reads these, so they may hold anything.

    def text_columns(self, needed: Iterable[str]) -> list[str]:
        return [name for name in needed if name not in self.raw_columns]

    def needs_groups(self, explain: bool) -> bool:
        """Says whether a prompt's responses must be scored together. An explanation's `relative` compares them too."""
        return self.compares or (explain and self.has_diagnosis)


@dataclass(frozen=True, kw_only=True)
class RewardInfo(Traits):
    """Describes a reward to another process."""

    name: str
    columns: tuple[str, ...]
    fingerprint: str
