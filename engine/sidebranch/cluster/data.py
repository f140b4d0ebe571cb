"""Scores batches of records on Ray Data.

Each row of the Ray dataset holds a whole batch, so that all the responses to a prompt reach the same engine.
"""

import logging
import os
import pickle
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from sidebranch.api.records import BytesDone, LocalScorer, Outcome
from sidebranch.api.reward import Reward
from sidebranch.cluster.joining import Cluster
from sidebranch.data.tasks import Task
from sidebranch.errors import InputError, ModelError

_MOST_TRIES = 3  # Without a limit, Ray would never stop retrying a batch that kills its worker.


class RayScorer:
    gains_from_bfloat16 = False  # The workers' processors are not known here.

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.info = cluster.info
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)

    def score(
        self, batches: Iterable[list[Task]], explain: bool, skip_bad: bool, progress: BytesDone, turns: bool = False
    ) -> Generator[Outcome]:
        """Puts the batches in Ray's object store, which spills to disk, and yields their outcomes in order.

        This process owns the stored batches, so none is lost when a worker dies.
        """
        blocks = []
        unreadable = None
        cluster = self._cluster
        try:
            for batch in batches:
                blocks.append(ray.put(_pickle_row(batch)))
        except InputError as error:
            unreadable = error
        if blocks:
            tries = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_TryCounter).remote()
            workers = min(cluster.engines, len(blocks))
            # Making the dataset runs tasks, which would wait for ever once a placement group holds every core.
            dataset = ray.data.from_arrow_refs(blocks)
            with _placing(cluster, workers) as placement:
                scored = dataset.map_batches(
                    _Worker,
                    fn_constructor_args=(cluster.load, explain, skip_bad, tries, turns),
                    batch_size=None,
                    batch_format="pyarrow",
                    compute=ray.data.ActorPoolStrategy(size=workers),
                    **cluster.resources,
                    **placement,
                )
                for table in scored.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                    yield from (outcome for outcomes in _unpickle_rows(table) for outcome in outcomes)
        if unreadable:
            yield Outcome([], error=unreadable)


@contextmanager
def _placing(cluster: Cluster, workers: int) -> Iterator[dict[str, Any]]:
    """Yields the Ray options that put tensor-parallel workers in a placement group, with one bundle for each."""
    if cluster.ranks == 1:
        yield {}
        return
    # Ray Data has no other way to take a placement group, and pyproject.toml pins a Ray that still has this one.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    group = ray.util.placement_group([cluster.bundle] * workers)
    try:
        yield {"scheduling_strategy": PlacementGroupSchedulingStrategy(group)}
    finally:
        ray.util.remove_placement_group(group)


class _TryCounter:
    """Counts how often each batch was started. The counter is a separate actor, so it outlives the workers."""

    def __init__(self) -> None:
        self._counts = Counter[str]()

    def count(self, place: str) -> int:
        self._counts[place] += 1
        return self._counts[place]


class _Worker:
    def __init__(
        self, load: Callable[[], Reward], explain: bool, skip_bad: bool, tries: Any, turns: bool = False
    ) -> None:
        self._turns = turns
        self._tries = tries
        reward = load()
        self._engine = reward.engine
        self._scorer = LocalScorer(reward)
        self._explain = explain
        self._skip_bad = skip_bad

    def __call__(self, table: pa.Table) -> pa.Table:
        [batch] = _unpickle_rows(table)
        if ray.get(self._tries.count.remote(place := batch[0].record.place)) > _MOST_TRIES:
            cause = f"{_MOST_TRIES} workers died on the batch that starts here, as they do when memory runs out"
            return _pickle_row([Outcome([], error=ModelError(f"{place}: {cause}"))])
        try:
            return _pickle_row(
                list(self._scorer.score([batch], self._explain, self._skip_bad, lambda _: None, self._turns))
            )
        finally:
            if self._engine.fault:  # A rank has died. Once the worker dies too, Ray restarts it on the same batch.
                os._exit(1)


def _pickle_row(value: object) -> pa.Table:
    """Pickles a value into an Arrow table of one row.

    Arrow's own types would lose how the input wrote its numbers, and characters that are not valid UTF-8.
    """
    return pa.table({"pickled": pa.array([pickle.dumps(value)], pa.large_binary())})


def _unpickle_rows(table: pa.Table) -> list[Any]:
    return [pickle.loads(cell) for cell in table["pickled"].to_pylist()]
