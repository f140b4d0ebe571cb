"""Finds whether a step must wait for one on another stream, from the slots that each touches."""

import numpy as np

from sidebranch.planning.request import Ints
from sidebranch.planning.scheduler import Plan


def conflict(first: Plan, second: Plan) -> bool:
    """Says whether either step writes a KV slot or a state that the other uses. They must then run as planned."""
    return _writes_what_is_used(first, second) or _writes_what_is_used(second, first)


def _writes_what_is_used(writer: Plan, user: Plan) -> bool:
    if _meet(writer.write_slots, user.paths) or _meet(writer.write_slots, user.write_slots):
        return True
    if writer.states is None or user.states is None:
        return False
    used, saved = np.concatenate([user.states.sources, user.states.targets]), writer.states.targets
    return _meet(saved[saved > 0], used[used > 0])


def _meet(few: Ints, many: Ints) -> bool:
    marks = np.zeros(few.max(initial=0) + 2, bool)
    marks[few] = True
    return bool(marks.take(many, mode="clip").any())
