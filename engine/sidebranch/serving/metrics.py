"""A server's Prometheus metrics."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from sidebranch.rewards.results import TRUNCATED, UNCHECKED, UNFINISHED, UNSCORED, WARNED, Evaluation
from sidebranch.serving.engines import Engines

_SECONDS = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_MAGNITUDES = (2, 3, 5, 10, 20, 50, 100)
# Judges and rules score from 0 to 1, and reward heads on any scale.
_SCORES = (*(-size for size in reversed(_MAGNITUDES)), -1, -0.5, *(tenth / 10 for tenth in range(11)), *_MAGNITUDES)
_PROCESS = ProcessCollector(registry=None)
_COUNTS = {
    UNSCORED: "Responses that could not be scored, or of which a part could not.",
    TRUNCATED: "Responses whose text or prompt was cut.",
    UNCHECKED: "Maths answers that ran out of time or memory, and count as wrong.",
    UNFINISHED: "Responses for which a judge's reasoning was cut off.",
    WARNED: "Responses with any other warning.",
}


class RequestMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.requests = Counter(
            "sidebranch_requests",
            "HTTP requests. The status 499 means that the client left.",
            ["route", "status"],
            registry=self.registry,
        )
        self.seconds = Histogram(
            "sidebranch_request_seconds",
            "Seconds from a request's arrival to its reply.",
            ["route"],
            buckets=_SECONDS,
            registry=self.registry,
        )


class Metrics(RequestMetrics, Collector):
    """One reward's metrics."""

    def __init__(self, engines: Engines) -> None:
        super().__init__()
        self._engines = engines
        counter = partial(Counter, registry=self.registry)
        self.scored = counter("sidebranch_responses", "Responses that were scored.")
        self.counts = {name: counter(f"sidebranch_{name}_responses", meaning) for name, meaning in _COUNTS.items()}
        self.waiting = Gauge("sidebranch_waiting_responses", "Responses that wait for a score.", registry=self.registry)
        self._buckets = np.zeros(len(_SCORES) + 1, np.int64)
        self._sum = 0.0
        self.registry.register(self)

    def observe(self, evaluation: Evaluation) -> None:
        for name, counter in self.counts.items():
            if rows := evaluation.counted(name):
                counter.inc(len(rows))
        scores = np.delete(evaluation.scores, evaluation.counted(UNSCORED))  # A floor is no real score.
        scores = scores[np.isfinite(scores)]
        # The bounds are rounded as the scores are, or a score of 0.3 would count as above 0.3.
        self._buckets += np.bincount(
            np.searchsorted(np.array(_SCORES, np.float32), scores), minlength=len(self._buckets)
        )
        self._sum += float(scores.sum(dtype=np.float64))

    def collect(self) -> Iterator[Metric]:
        for name, count in asdict(self._engines.stats).items():
            yield CounterMetricFamily(f"sidebranch_{name}", f"All {name.replace('_', ' ')} so far.", value=count)
        # The library's own histogram leaves out the sum if a bound is negative, and takes one value at a time.
        scores = Metric("sidebranch_scores", "The scores of the responses that were scored in full.", "histogram")
        for bound, count in zip((*_SCORES, np.inf), self._buckets.cumsum().tolist(), strict=True):
            scores.add_sample("sidebranch_scores_bucket", {"le": floatToGoString(bound)}, count)
        scores.add_sample("sidebranch_scores_count", {}, count)
        scores.add_sample("sidebranch_scores_sum", {}, self._sum)
        yield scores


class ByReward(Collector):
    """Joins the metrics of several rewards, under the label `reward`."""

    def __init__(self, metrics: Mapping[str, RequestMetrics]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterator[Metric]:
        joined: dict[str, Metric] = {}
        for reward, metrics in self._metrics.items():
            for family in metrics.registry.collect():
                samples = [sample._replace(labels={"reward": reward, **sample.labels}) for sample in family.samples]
                joined.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                ).samples += samples
        return iter(joined.values())


def render(collector: Collector) -> bytes:
    return generate_latest(collector) + generate_latest(_PROCESS)
