"""Rewards that share a model get equal shares of its work, however many jobs each has."""

import numpy as np

from sidebranch.planning.budget import Budget
from sidebranch.planning.request import Generation, JobState, Readout, Request, RequestState, Stopping
from sidebranch.planning.scheduler import Scheduler
from sidebranch.planning.step import Phase


def flood(scheduler, make_request, jobs_of_each):
    """Adds jobs of 40 sequences that share nothing, and returns each reward's totals."""
    rewards, tokens = [JobState() for _ in jobs_of_each], iter(range(10**6))
    for reward, jobs in zip(rewards, jobs_of_each, strict=True):
        for job in (JobState(reward) for _ in range(jobs)):
            requests = [make_request(np.full(5, next(tokens), np.int32)) for _ in range(40)]
            scheduler.add([RequestState(request, job) for request in requests])
    return rewards


def test_scoring_is_divided_by_reward_and_not_by_job():
    scheduler = Scheduler(Budget(step_tokens=10, cache_tokens=100))
    rewards = flood(scheduler, lambda tokens: Request(tokens, Readout.HEAD, [4]), [30, 1, 5])
    for _ in range(30):
        scheduler.schedule()
    assert [reward.computed_tokens for reward in rewards] == [100] * 3


def test_generations_are_admitted_by_reward_and_not_by_job():
    scheduler = Scheduler(Budget(step_tokens=1000, cache_tokens=4000, decode_rows=32), Stopping(4))
    many, one = flood(scheduler, Generation, [30, 1])
    scheduler.schedule([Phase.PREFILL])
    assert many.computed_tokens == one.computed_tokens > 0
