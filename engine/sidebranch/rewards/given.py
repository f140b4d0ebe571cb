"""A call's arguments as the caller gave them, which is how a user's function wants them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sidebranch.rewards.columns import as_list, is_column

# These are no columns of a dataset.
TRL_KEYWORDS = ("completion_ids", "trainer_state", "log_extra", "log_metric", "environments")


@dataclass(frozen=True)
class Given:
    """It keeps the whole call, and `rows` says which of its responses are meant."""

    prompts: list[Any]
    completions: list[Any]
    columns: dict[str, list[Any]]
    keywords: dict[str, Any]  # These hold for the whole call, as TRL's `trainer_state` does.
    rows: Sequence[int]

    @classmethod
    def of(cls, prompts: list[Any], completions: list[Any], others: Mapping[str, Any]) -> "Given":
        count = len(completions)
        columns = {name: as_list(values) for name, values in others.items() if is_column(values, count)}
        keywords = {name: value for name, value in others.items() if name not in columns}
        return cls(prompts, completions, columns, keywords, range(count))

    def select(self, indices: Sequence[int]) -> "Given":
        return replace(self, rows=[self.rows[index] for index in indices])

    def selected(self, values: Sequence[Any]) -> list[Any]:
        return [values[row] for row in self.rows]

    def as_keywords(self) -> dict[str, Any]:
        lists = self.columns | {"prompts": self.prompts, "completions": self.completions}
        keywords = self.keywords | {name: self.selected(values) for name, values in lists.items()}
        if callable(log := keywords.get("log_extra")) and len(self.rows) < len(self.completions):
            keywords["log_extra"] = partial(self._log_every_row, log)
        return keywords

    def _log_every_row(self, log: Callable[[str, list[Any]], None], column: str, values: Sequence[Any]) -> None:
        """TRL's table of completions needs a value for each, even for those that `only_if` kept from the function."""
        found = dict(zip(self.rows, values, strict=True))
        log(column, list(map(found.get, range(len(self.completions)))))
