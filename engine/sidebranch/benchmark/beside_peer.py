"""Checks one workload's scores against transformers', and then times the two."""

import gc
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch

from sidebranch.benchmark.peers.choosing import Peer, choose_peer, peer_checkpoints
from sidebranch.benchmark.peers.loading import float32_device
from sidebranch.benchmark.peers.scoring import Scores, Strategies
from sidebranch.benchmark.subject import Subject
from sidebranch.benchmark.timing import score_cold, speed_up, time_rounds, timed
from sidebranch.benchmark.tolerances import ENOUGH_SCORES, FLOAT32_TOLERANCE, within, within_peer_error
from sidebranch.benchmark.workloads import Pattern, Workload
from sidebranch.rewards.results import Explanation

_ExplainedJob = tuple[Workload, list[Explanation]]


def measure_beside_peer(subject: Subject, job: Workload, rounds: int) -> dict[str, Any] | None:
    """Returns the "peer" figures of the bench JSON, or None if there is no peer. Scores that differ get no ratio."""
    if not (load_peer := choose_peer(subject, job)):
        return None
    reward, device, dtype = subject.reward, subject.setup.placement.device, subject.setup.placement.dtype
    jobs = [job] if dtype == torch.float32 else _with_enough_scores(subject, job)
    checked = [(part, reward.explain(part.prompts, part.responses, columns=part.columns)) for part in jobs]
    explained = [explanation for _, explanations in checked for explanation in explanations]
    ours, tolerance = [explanation.score for explanation in explained], _float32_tolerance(explained)
    reward.release()  # The peer needs the memory.

    exact = None
    if dtype != torch.float32:
        exact = _score_all(load_peer(float32_device(peer_checkpoints(subject.setup), device), torch.float32), checked)
        gc.collect()
    peer = load_peer(device, dtype)
    strategies = peer.strategies(*checked[0])
    fastest, results = _try_each(strategies)
    if exact is None:
        agreement = within(results, ours, tolerance)
    else:
        agreement = within_peer_error(ours, exact, _score_all(peer, checked), tolerance)

    figures = {"way": fastest, "difference": agreement.difference, "allowed_difference": agreement.allowed}
    if not agreement.holds:
        return figures
    score_cold(reward, job)  # This allocates again what `release` freed.
    times = time_rounds({"ours": partial(score_cold, reward, job), "theirs": strategies[fastest]}, rounds)
    return figures | asdict(speed_up(times["ours"], times["theirs"]))


def _with_enough_scores(subject: Subject, job: Workload) -> list[Workload]:
    """Returns the job, and a second one of short texts if it has too few responses for the 16-bit rule."""
    if (missing := ENOUGH_SCORES - len(job.responses)) <= 0:
        return [job]
    return [job, Pattern("scalar", (20, 20), missing, (20, 60), (1, 1)).make(1, list(job.columns), subject.max_words)]


def _float32_tolerance(explained: Sequence[Explanation]) -> float:
    """Scales the tolerance by the largest score or part, since a DPO score has its two large parts' rounding errors."""
    sizes = np.abs([value for explanation in explained for value in (explanation.score, *explanation.parts.values())])
    return FLOAT32_TOLERANCE * float(sizes[np.isfinite(sizes)].max(initial=1))


def _score_all(peer: Peer, checked: Sequence[_ExplainedJob]) -> Scores:
    return np.concatenate([peer.score(job, explained) for job, explained in checked])


def _try_each(strategies: Strategies) -> tuple[str, list[Scores]]:
    """Runs each strategy once, and returns the fastest one's name and every strategy's scores."""
    if len(strategies) > 1:  # The first would otherwise pay for warming up.
        next(iter(strategies.values()))()
    runs = {name: timed(strategy) for name, strategy in strategies.items()}
    return min(runs, key=lambda name: runs[name][1]), [scores for scores, _ in runs.values()]
