"""The sizes of a model's steps and of its KV pool."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """The size limits of one model's steps and KV pool.

    The pool starts with one scratch slot per token of a step, for KV that is not cached. The sink slot for padding
    comes next, and then the slots of the prefix cache.
    """

    step_tokens: int
    cache_tokens: int  # at least the length of the longest sequence
    decode_rows: int = 0
    states: int = 0  # Slots for recurrent states. A model with recurrent layers needs at least 2, or 3 to generate.
    # Once the pool has this many tokens, it evicts old calls' prefixes rather than grow; see `PrefixCache`.
    retained_tokens: int | None = None

    @property
    def batch_indices(self) -> int:
        """The most sequences that may be decoding at once. If there are more than `decode_rows`, they take turns."""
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
        """The size limit of a step's `paths`: its block table, with one KV slot per token of each sequence's prefix."""
        return max(256 * self.step_tokens, self.cache_tokens)
