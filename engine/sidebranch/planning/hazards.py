"""Finds which steps on other streams a step must wait for, from the slots that each touches."""

import numpy as np

from sidebranch.planning.budget import Budget
from sidebranch.planning.request import Ints
from sidebranch.planning.scheduler import Plan


def touched_slots(plan: Plan, budget: Budget) -> tuple[Ints, Ints]:
    """Returns the slots that a step uses, and those that it writes. State slots are numbered after the KV slots."""
    if plan.states is None:
        return plan.paths, plan.write_slots
    read, saved = (slots[slots > 0] + budget.cache_slots.stop for slots in (plan.states.sources, plan.states.targets))
    return np.concatenate([plan.paths, read, saved]), np.concatenate([plan.write_slots, saved])


class Hazards:
    """Steps are numbered from 1, in the order in which they are planned. That order defines the right result."""

    def __init__(self, streams: int, budget: Budget) -> None:
        slots = budget.cache_slots.stop + budget.states + 1
        self._written = np.zeros((streams, slots), np.int64)  # This has each stream's last step to write a slot.
        self._used = np.zeros((streams, slots), np.int64)  # This has its last to read or write one.

    def last_conflict(self, stream: int, used: Ints, written: Ints) -> int:
        """Returns the last step of `stream` that writes a slot in `used`, or uses one in `written`; or 0."""
        return int(max(self._written[stream].take(used).max(), self._used[stream].take(written).max()))

    def record(self, stream: int, step: int, used: Ints, written: Ints) -> None:
        self._used[stream].put(used, step)
        self._written[stream].put(written, step)
