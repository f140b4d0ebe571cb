"""Divides a model's work equally among the rewards that share it, however many jobs each of them has."""

from collections import OrderedDict
from typing import Any

from sidebranch.planning.request import JobState


class Shares:
    """Counts the work done for each busy reward. A job belongs to the reward whose `totals` it adds to."""

    def __init__(self) -> None:
        self._served: dict[JobState | None, int] = {}

    def join(self, job: JobState) -> None:
        """Notes a job that has work. A reward that was idle starts level with the others, and saves up no credit."""
        self._served.setdefault(job.totals, min(self._served.values(), default=0))

    def charge(self, job: JobState, amount: int) -> None:
        self._served[job.totals] += amount

    def pass_turn(self, queues: OrderedDict[JobState, Any]) -> None:
        """Moves the first job of the least served reward to the front."""
        if len(self._served) > 1:
            first_jobs = {job.totals: job for job in reversed(queues)}
            self._served = {reward: self._served[reward] for reward in first_jobs}
            if first_jobs:
                queues.move_to_end(first_jobs[min(self._served, key=self._served.__getitem__)], last=False)
