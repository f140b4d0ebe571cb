"""The sizes of a model's steps and of its KV pool."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """A model's limits. The pool has a scratch slot for each token of a step, the sink slot, and then cache slots."""

    step_tokens: int
    cache_tokens: int  # at least the length of the longest sequence
    decode_rows: int = 0
    states: int = 0  # Slots for recurrent states. A model with recurrent layers needs at least 2, or 3 to generate.
    retained_tokens: int | None = None  # Above this size, the pool evicts earlier calls' prefixes before it grows.

    @property
    def batch_indices(self) -> int:
        """The most sequences that may be running. If they outnumber a step's rows, they take turns."""
        return 2 * self.decode_rows

    @property
    def sink_slot(self) -> int:
        """The slot that nothing reads. The rows that pad a CUDA graph write to it."""
        return self.step_tokens

    @property
    def cache_slots(self) -> range:
        return range(self.sink_slot + 1, self.sink_slot + 1 + self.cache_tokens)

    @property
    def path_entries(self) -> int:
        """The most entries in a step's path table, where each run lists the slots of its whole prefix."""
        return max(256 * self.step_tokens, self.cache_tokens)
