"""A server's Prometheus metrics."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from sidebranch.rewards.results import TRUNCATED, UNCHECKED, UNFINISHED, UNSCORED, WARNED
from sidebranch.serving.engines import Engines

_SECONDS = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_COUNTS = {
    UNSCORED: "Responses that could not be scored, or of which a part could not.",
    TRUNCATED: "Responses whose text or prompt was cut.",
    UNCHECKED: "Maths answers that ran out of time or memory, and count as wrong.",
    UNFINISHED: "Responses for which a judge's reasoning was cut off.",
    WARNED: "Responses with any other warning.",
}


class Metrics(Collector):
    def __init__(self, engines: Engines) -> None:
        self._engines = engines
        self.registry = registry = CollectorRegistry()
        counter = partial(Counter, registry=registry)
        self.requests = counter(
            "sidebranch_requests", "HTTP requests. The status 499 means that the client left.", ["route", "status"]
        )
        self.seconds = Histogram(
            "sidebranch_request_seconds",
            "Seconds from a request's arrival to its reply.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.scored = counter("sidebranch_responses", "Responses that were scored.")
        self.counts = {name: counter(f"sidebranch_{name}_responses", meaning) for name, meaning in _COUNTS.items()}
        self.waiting = Gauge("sidebranch_waiting_responses", "Responses that wait for a score.", registry=registry)
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[CounterMetricFamily]:
        for name, count in asdict(self._engines.stats).items():
            yield CounterMetricFamily(f"sidebranch_{name}", f"All {name.replace('_', ' ')} so far.", value=count)
