"""The work of `sidebranch bench --model URL`: loads a server, and builds the bench JSON. Nothing here imports torch."""

import json
import math
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import Any

from sidebranch.benchmark.clients import Answer, Clients, Failure, Round
from sidebranch.benchmark.figures import FORMAT_VERSION, latency_figures
from sidebranch.benchmark.records import FILE, UserRecords
from sidebranch.benchmark.workloads import Pattern, RandomText, Workload
from sidebranch.data.fields import check_mappings
from sidebranch.errors import InputError
from sidebranch.text.chats import Chat, as_chat

_LEAST_REQUESTS = 64  # in a round, by default
_REQUESTS_PER_CLIENT = 4  # With fewer, most of a round would be its start and its end, when some clients are idle.
_OPENING_WORDS = 8
_SENDABLE_KINDS = ("scalar", "process")  # The other workloads need a certain kind of reward, or another route.


@dataclass(frozen=True)
class LoadTest:
    """One load test. The fields are the flags of `bench`."""

    patterns: Mapping[str, Pattern]
    records: UserRecords | None
    prompts: int | None
    rounds: int
    rate: float | None
    templated: bool

    def __post_init__(self) -> None:
        for name, pattern in self.patterns.items():
            if pattern.kind not in _SENDABLE_KINDS:
                raise InputError(f"the workload {name} needs a model in this process; for a server, use --shape")
        if self.records:
            check_mappings(self.records.reader, ())

    def measure(self, clients: Clients, say: Callable[[str], object]) -> dict[str, Any]:
        """Returns the bench JSON. A server's hardware and settings are unknown, so those groups are empty."""
        results = {}
        for name in [*self.patterns, FILE] if self.records else self.patterns:
            say(f"Measuring {name}")
            results[name] = self._measure_workload(name, clients)
        return {
            "format_version": FORMAT_VERSION,
            "model": clients.served_model() or clients.url,
            "server": clients.url,
            **{"versions": {}, "hardware": {}, "settings": {}},
            "workloads": results,
        }

    def _measure_workload(self, name: str, clients: Clients) -> dict[str, Any]:
        first, *others = self._bodies(self._fresh_job(name, clients.count).by_prompt()[0])
        if isinstance(reply := clients.classify(first), Failure):
            raise InputError(f"{clients.url}/classify fails the first request of {name}: {reply.kind}: {reply.message}")
        clients.send_all(others)  # The rest of one prompt's responses warm the server up.
        rounds = []
        for _ in range(self.rounds):
            job = self._fresh_job(name, clients.count)
            rounds.append(clients.send_all(self._bodies(job), self.rate))
        words = sum(len(str(turn.get("content")).split()) for chat in _chats(job) for turn in chat)
        description = job.description + (", templated" if self.templated else "")
        load = {"clients": clients.count, "rate": self.rate}
        return {"job": description, "responses": len(job.responses), "words": words, **load, **summarise(rounds)}

    def _fresh_job(self, name: str, clients: int) -> Workload:
        """Returns the same lengths each time, but text that no earlier round or run has left in a prefix cache."""
        seed = random.getrandbits(64)
        if self.records and name == FILE:
            return _with_opening(self.records.workload(()), RandomText(seed).text(_OPENING_WORDS).strip())
        pattern = self.patterns[name]
        requests = max(_LEAST_REQUESTS, _REQUESTS_PER_CLIENT * clients)
        return pattern.make(self.prompts or math.ceil(requests / pattern.responses), seed=seed)

    def _bodies(self, job: Workload) -> list[bytes]:
        """Returns a request for each response, shuffled, since a trainer's samples finish in no order."""
        bodies = []
        for index, chat in enumerate(_chats(job)):
            text = {"input": "".join(turn["content"] for turn in chat)} if self.templated else {"messages": chat}
            variables = {name: cells[index] for name, cells in job.columns.items() if cells[index] is not None}
            bodies.append(json.dumps({**text, **variables, "use_activation": False}).encode())
        random.Random(0).shuffle(bodies)
        return bodies


def summarise(rounds: Sequence[Round]) -> dict[str, Any]:
    """Returns the figures of one workload's rounds. A failed request adds to no throughput, and has no latency."""
    replies = [[outcome.reply for outcome in each.outcomes] for each in rounds]
    failures = [reply for own in replies for reply in own if isinstance(reply, Failure)]
    examples = {failure.kind: failure.message for failure in failures}
    counts = Counter(f"{failure.kind}: {examples[failure.kind]}" for failure in failures)
    tokens = [sum(reply.tokens for reply in own if isinstance(reply, Answer)) for own in replies]
    token_rate = median(count / each.seconds for count, each in zip(tokens, rounds, strict=True))
    return {
        **{"requests": sum(map(len, replies)), "failed": len(failures), "failures": dict(counts)},
        "seconds": [each.seconds for each in rounds],
        "responses_per_second": median(len(each.latencies) / each.seconds for each in rounds),
        **({"input_tokens_per_second": token_rate} if token_rate else {}),
        "mean_latencies": [fmean(each.latencies) if each.latencies else None for each in rounds],
        "request_latency": latency_figures([latency for each in rounds for latency in each.latencies]),
    }


def _chats(job: Workload) -> list[Chat]:
    pairs = zip(job.prompts, job.responses, strict=True)
    return [[*as_chat(prompt, "user", "prompt"), *as_chat(reply, "assistant", "response")] for prompt, reply in pairs]


def _with_opening(job: Workload, opening: str) -> Workload:
    """Starts every prompt with the same words, so that the prompts still share with each other what they did."""
    prompts = []
    for prompt in job.prompts:
        first, *rest = as_chat(prompt or "", "user", "prompt")
        prompts.append([{**first, "content": f"{opening} {first.get('content') or ''}"}, *rest])
    return replace(job, prompts=prompts)
