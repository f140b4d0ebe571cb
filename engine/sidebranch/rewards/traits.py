"""The properties of a reward that the commands, the server and the HTTP client need in order to call it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

BY_PROMPT = ""  # In a list of column names to group responses by, this value stands for the prompt.


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The properties of a reward that a caller needs, such as whether it reads the prompt.

    A server sends these fields to its clients in `/v1/models`, under the same names.
    """

    reads_prompt: bool = True
    has_diagnosis: bool = False  # Whether the reward has sub-scores that `sidebranch eval` can analyse.
    # Whether the reward adds messages or step separators to the chat, and so cannot take already templated text.
    writes: bool = False
    compares: bool = False  # Whether a score is a probability of beating the other responses in its group.
    group_by: Sequence[str] = ()  # Responses with equal values in one of these columns must be scored together.
    has_relative: bool = False  # Whether `explain` reports values relative to the other responses to the same prompt.
    needs_split: bool = True  # Whether the reward must know where the prompt ends and the response starts.
    # The text that the reward's chat template writes before a response, such as <|im_start|>assistant.
    reply_marker: str = ""
    max_model_len: int | None = None  # A teacher's longest sequence, under the name that vLLM's clients read.
    has_steps: bool = False  # Whether `explain` gives a probability for each solution step.
    scores_are_weights: bool = False  # Whether majority voting uses the scores as weights directly, without a sigmoid.
    # Whether the reward calls a user's Python function, which gets the caller's arguments in their original form.
    takes_given: bool = False
    raw_columns: Sequence[str] = ()  # Columns that only a user's function reads. They may hold any type, not just text.
    gold_columns: Sequence[str] = ()  # Columns of correct answers. One value may list several.
    # Columns that may be absent, since only rewards of weight 0 in a sum read them.
    optional_columns: Sequence[str] = ()
    # The names of the reward's sub-scores. They are declared in advance, since verl needs the same keys for every
    # sample, even one with no score.
    parts: Sequence[str] = ()
    unweighted_parts: Sequence[str] = ()  # For a weighted sum: its rewards of weight 0, whose scores it does not add.
    # For a weighted sum: the names of its rewards' own sub-scores, such as a judge's criteria, as REWARD/SUB-SCORE.
    inner_parts: Sequence[str] = ()
    # The names of the counters of affected responses, such as "truncated". They are declared in advance, since trainers
    # need the same keys in every batch.
    counts: Sequence[str] = ("unscored",)
    # Whether this is a weighted sum in which a failed response's fallback score depends on the real scores seen so far.
    has_moving_floor: bool = False
    # If another reward in a sum has `only_if` naming this one, it counts where this reward's score is above this value.
    # A recipe's `above` overrides the value, and is required if the value is None.
    threshold: float | None = 0.0

    def text_columns(self, needed: Iterable[str]) -> list[str]:
        return [name for name in needed if name not in self.raw_columns]

    def grouping(self, explain: bool) -> list[str]:
        """Returns the columns by which responses are grouped. Each group must be scored together, in one batch."""
        return list(dict.fromkeys([*self.group_by, BY_PROMPT] if explain and self.has_relative else self.group_by))

    def needs_groups(self, explain: bool) -> bool:
        return bool(self.grouping(explain))

    @property
    def gives_log_probs(self) -> bool:
        """Whether the reward has `log_probs`, and so can serve as a teacher."""
        return self.max_model_len is not None

    @property
    def group_columns(self) -> list[str]:
        return [name for name in self.group_by if name != BY_PROMPT]

    @property
    def spans_ranks(self) -> bool:
        """Whether responses that are scored together must first be gathered from all of a distributed trainer's ranks.

        A user's function with no `group_column` sees only its own rank's responses, as in TRL.
        """
        return self.compares or bool(self.group_columns)


@dataclass(frozen=True, kw_only=True)
class RewardInfo(Traits):
    """A reward's properties with its name, required columns and fingerprint, for sending to another process."""

    name: str
    columns: tuple[str, ...]
    fingerprint: str
