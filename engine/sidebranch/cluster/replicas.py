"""Runs a server's engines as Ray Serve replicas. A consistent-hash router keeps each prompt on one replica."""

import asyncio
import hashlib
import json
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pickle import PicklingError
from typing import Any, TypeVar
from uuid import uuid4

from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException
from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter

from sidebranch.api.reward import Reward
from sidebranch.cluster.joining import Cluster
from sidebranch.cluster.prefixes import PrefixKeys
from sidebranch.errors import InputError, ModelError, one_line
from sidebranch.rewards.call import Call
from sidebranch.rewards.decisions import DecisionCall
from sidebranch.rewards.floor import Floor
from sidebranch.rewards.log_prob_wire import renumbering, select
from sidebranch.rewards.log_probs import LogProbCall, LogProbs
from sidebranch.rewards.results import Evaluation, Results
from sidebranch.rewards.splitting import split_by_key
from sidebranch.runtime.stats import Stats, total
from sidebranch.serving.engines import Answer, DecisionAnswer, LogProbAnswer, UnavailableError, start_engines
from sidebranch.text.chats import Exchange

_Result = TypeVar("_Result")
_AnyCall = Call | LogProbCall | DecisionCall
_AnyAnswer = Answer | LogProbAnswer | DecisionAnswer

_TRIES = 4  # Scoring has no side effects, so a call whose replica died can safely be sent again.
# Prompts are hashed into this many routing keys per replica, which is enough to balance the load. More would be slower,
# since a request makes one remote call for each key among its prompts.
_KEYS_FOR_EACH_REPLICA = 32
# If the prompt cannot be told from the response in a templated text, this many leading characters are hashed instead.
_KEY_CHARACTERS = 512


@contextmanager
def start_replicas(cluster: Cluster) -> Iterator[dict[str, "Replicas"]]:
    """Deploys the replicas, and removes them on exit. The HTTP routes stay in this process, so Serve needs no proxy."""
    name = f"sidebranch-{uuid4().hex[:8]}"
    # An engine's ranks are child processes of its replica, so one bundle holds all of their devices.
    placement = {"placement_group_bundles": [cluster.bundle]} if cluster.ranks > 1 else {}
    deployment = serve.deployment(
        _Replica,
        num_replicas=cluster.engines,
        ray_actor_options=cluster.resources,
        # In effect no limit: the HTTP routes already bound the queue, and a replica batches best if it sees every call.
        max_ongoing_requests=1 << 20,
        request_router_config=RequestRouterConfig(request_router_class=ConsistentHashRouter),
        **placement,
    )
    status = serve.status()
    quiet = {"enable_access_log": False, "log_level": "ERROR"}
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    if starts_serve := not (status.applications or status.proxies):
        serve.start(proxy_location="Disabled")
    try:
        handle = serve.run(deployment.bind(cluster.load_all), name=name, route_prefix=None, logging_config=quiet)
        yield {reward: Replicas(handle, name, cluster, reward) for reward in cluster.infos}
    finally:
        serve.delete(name)
        # Serve was started above without an HTTP proxy. Shut it down, or the cluster's next user would have no proxy.
        if starts_serve and not serve.status().applications:
            serve.shutdown()


class _Replica:
    def __init__(self, load: Callable[[], dict[str, Reward]]) -> None:
        self._running = ExitStack()  # The engines run until Ray ends the process.
        self._engines = self._running.enter_context(start_engines(load))

    async def answer(self, call: _AnyCall, reward: str) -> _AnyAnswer | Exception:
        """Answers a call. An error is returned rather than raised, since Ray would wrap a raised one."""
        engine = self._engines[reward]
        try:
            if isinstance(call, DecisionCall):
                return await engine.decide(call)
            return await (engine.score(call) if isinstance(call, Call) else engine.log_probs(call))
        except (InputError, ModelError, UnavailableError) as error:
            return error

    async def check_health(self) -> None:
        for engine in self._engines.values():
            await engine.check()


class Replicas:
    """Splits a reward's call by prompt, sends each part to its replica, and joins the answers."""

    def __init__(self, handle: Any, name: str, cluster: Cluster, reward: str) -> None:
        self._handle = handle
        self._name = name
        self._reward = reward
        self.info = cluster.infos[reward]
        self.stats = Stats()
        self._keys = _KEYS_FOR_EACH_REPLICA * cluster.engines
        self._floor = Floor()
        self._prefixes = PrefixKeys()

    async def score(self, call: Call) -> Answer:
        def key_of(exchange: Exchange) -> str:
            return str(_prompt_hash(exchange, call.templated, self.info.reply_marker) % self._keys)

        pieces = split_by_key(call, self.info, key_of)
        answers: list[Answer] = await _gather(self._send(key, piece) for key, piece in pieces.items())
        results = Results()
        for piece, answer in zip(pieces.values(), answers, strict=True):
            results |= zip(piece.ids, answer.evaluation.results, strict=True)
        # A response that cannot be scored gets the floor, a score worse than all real ones. Each replica sees only its
        # own scores, so the floor is set again here from the scores of all replicas.
        self._floor.observe_results(results.values())
        self._floor.assign(results.values(), call.is_penalty)
        return Answer(Evaluation(results, call.ids, self.info.parts), total(answer.stats for answer in answers))

    async def log_probs(self, call: LogProbCall) -> LogProbAnswer:
        async def send(key: str, indices: list[int]) -> LogProbAnswer:
            with renumbering(indices):
                answer: LogProbAnswer = await self._send(key, select(call, indices))
                return answer

        groups = await asyncio.to_thread(self._group_sequences, call)
        answers = await _gather(map(send, groups, groups.values()))
        results: dict[int, LogProbs] = {}
        for indices, answer in zip(groups.values(), answers, strict=True):
            results |= zip(indices, answer.results, strict=True)
        return LogProbAnswer([results[index] for index in range(len(call))], total(each.stats for each in answers))

    async def decide(self, call: DecisionCall) -> DecisionAnswer:
        """Sends all the questions about a state to one replica, which may still have the state's KV."""
        digest = await asyncio.to_thread(hashlib.sha256, call.state.encode(errors="surrogatepass"))
        answer: DecisionAnswer = await self._send(str(int.from_bytes(digest.digest()) % self._keys), call)
        return answer

    def _group_sequences(self, call: LogProbCall) -> dict[str, list[int]]:
        """Returns the sequences' indices by routing key. On the teacher routes, `starts` are not the prompts' ends."""
        groups: dict[str, list[int]] = {}
        for index, (ids, start) in enumerate(zip(call.sequences, call.starts, strict=True)):
            digest = self._prefixes.key_of(ids) if call.shares_rows else hashlib.sha256(ids[:start].tobytes()).digest()
            groups.setdefault(str(int.from_bytes(digest) % self._keys), []).append(index)
        return groups

    async def check(self) -> None:
        try:
            application = (await asyncio.to_thread(serve.status)).applications.get(self._name)
        except (RayError, RayServeException) as error:
            raise UnavailableError(f"the Ray cluster does not answer: {one_line(error)}") from None
        deployments = application.deployments.values() if application else ()
        if not any(deployment.replica_states.get("RUNNING") for deployment in deployments):
            raise UnavailableError("no replica is running")

    async def _send(self, key: str, call: _AnyCall) -> Any:
        for attempt in range(_TRIES):
            await asyncio.sleep(attempt)
            response = self._handle.options(method_name="answer", session_id=key).remote(call, self._reward)
            try:
                outcome = await response
            except asyncio.CancelledError:
                response.cancel()
                raise
            except (PicklingError, RecursionError):
                raise InputError("a message is nested too deeply") from None
            except (RayError, RayServeException) as error:
                outcome = UnavailableError(f"no replica answered: {one_line(error)}")
            if isinstance(outcome, _AnyAnswer):
                self.stats = total([self.stats, outcome.stats])
                return outcome
            if not isinstance(outcome, UnavailableError):
                break
        raise outcome


async def _gather(sends: Iterable[Awaitable[_Result]]) -> list[_Result]:
    """Awaits the calls to replicas together. If one fails, the others are cancelled."""
    tasks = list(map(asyncio.ensure_future, sends))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _prompt_hash(exchange: Exchange, templated: bool, reply_marker: str) -> int:
    """Hashes the prompt. vLLM's clients send a prompt and its response as one text, which is split here."""
    texts = [turn.get("content") or "" for turn in exchange.prompt]
    if templated and not exchange.response[0]["content"]:
        texts = [(reply_marker and texts[0].rpartition(reply_marker)[0]) or texts[0][:_KEY_CHARACTERS]]
    return int.from_bytes(hashlib.sha256(json.dumps(texts).encode()).digest())
