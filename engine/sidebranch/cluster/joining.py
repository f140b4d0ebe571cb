"""Joins a Ray cluster, or starts one on this machine, and divides its GPUs or cores among the engines.

The reward is loaded once as a trial before any engine starts, so that a misconfigured reward fails early, with one
error rather than one per engine.
"""

import logging
import multiprocessing
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

from sidebranch.api.reward import Reward
from sidebranch.api.several import UNNAMED, RewardSet, load_rewards
from sidebranch.config.recipe import Model, is_url
from sidebranch.errors import InputError, ModelError, one_line
from sidebranch.progress import print_warning
from sidebranch.rewards.traits import RewardInfo

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_BACKEND_LOG_LEVEL": "fatal"}
_LOCAL_CLUSTER = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, the variable keeps Ray on loopback on Linux too.
    "RAY_worker_niceness": "0",  # At Ray's default of 15, any busy process beside the engines starves them.
}
# Ray's API server queries the cloud's metadata service even with the dashboard and usage statistics off. No public
# option disables that server, so this private method is patched out, and pyproject.toml pins Ray's version.
_START_API_SERVER = "ray._private.node.Node.start_api_server"


@dataclass(frozen=True)
class Cluster:
    load_all: Callable[[], dict[str, Reward]]  # Each engine calls this to load its own copy of the rewards, by name.
    engines: int
    resources: dict[str, Any]  # the Ray options that reserve one engine's GPUs or cores
    infos: dict[str, RewardInfo]
    ranks: int = 1  # The number of devices that each engine's models are split over.

    @property
    def info(self) -> RewardInfo:
        return self.infos[UNNAMED]

    def load(self) -> Reward:
        return self.load_all()[UNNAMED]

    @property
    def bundle(self) -> dict[str, int]:
        """One engine's resources as a placement group's bundle, which Ray reserves together on one node."""
        amounts = {"CPU": self.resources["num_cpus"], "GPU": self.resources["num_gpus"]}
        return {kind: amount for kind, amount in amounts.items() if amount}


@dataclass(frozen=True)
class Trial:
    infos: dict[str, RewardInfo]
    pickled: bytes  # the rewards with their settings, so that an engine which restarts reads no recipe again
    warnings: list[str]
    ranks: int

    def load(self) -> dict[str, Reward]:
        return {name: reward.loaded() for name, reward in pickle.loads(self.pickled).items()}


def join_cluster(options: dict[str, Any], engines: int, address: str | None) -> AbstractContextManager[Cluster]:
    """Joins for one reward. `options` are the arguments of `load`."""
    others = {name: value for name, value in options.items() if name != "model"}
    return join_for_rewards({UNNAMED: options["model"]}, others, engines, address)


@contextmanager
def join_for_rewards(
    models: Mapping[str, Model], options: dict[str, Any], engines: int, address: str | None
) -> Iterator[Cluster]:
    """Checks the rewards, and only then starts or joins Ray. Every engine has all of them."""
    if any(map(is_url, models.values())):
        raise InputError("a server's URL cannot be spread over Ray; give the server itself --replicas")
    if (device := options.get("device") or "auto") not in ("auto", "cpu", "cuda"):
        raise InputError(f"Ray gives each engine its own GPU, so --device must be auto, cpu or cuda, not {device!r}")
    address = None if address == "local" else address  # "local" is Ray's word for a new cluster.
    ray = _import_ray(address)
    if address:  # This machine may have no room for the model, so a Ray worker does the trial load.
        rewards = RewardSet.read(models, options)
        ranks = rewards.check()
    else:
        trial = _accept(try_in_a_child(partial(load_rewards, models, options)))
        ranks = trial.ranks
    with _connected(address):
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        resources = engine_resources(nodes, engines, device, ranks)
        if address:
            kind, per_engine = ("GPU", ranks) if resources["num_gpus"] else ("CPU", resources["num_cpus"])
            if (free := ray.available_resources().get(kind, 0)) < (needed := engines * per_engine):
                print(f"Waiting for {needed} {kind}s of the Ray cluster; {free:g} are free", file=sys.stderr)
            task = ray.remote(max_calls=1, **resources)(_try_loading)  # The worker then exits, freeing the device.
            trial = _accept(ray.get(task.remote(rewards.load)))
        yield Cluster(trial.load, engines, resources, trial.infos, ranks)


@contextmanager
def _connected(address: str | None) -> Iterator[None]:
    """Connects to the cluster at `address`, or else to a new one that ends with the block."""
    ray = _import_ray(address)
    try:
        with nullcontext() if address else patch(_START_API_SERVER):
            ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(f"cannot join the Ray cluster at {address or 'this machine'}: {one_line(error)}") from None
    try:
        with _notices_on_stderr(ray):
            yield
    except ray.exceptions.RayError as error:
        raise OSError(f"Ray could not finish the work: {one_line(error)}") from error
    finally:
        ray.shutdown()


def _notices_on_stderr(ray: Any) -> AbstractContextManager[object]:
    """Ray prints its notice of a worker's death on stdout, among a command's results, and has no option to move it."""
    if not (show := getattr(ray._private.worker, "print_to_stdstream", None)):
        return nullcontext()

    def show_on_stderr(notice: dict[str, Any], *arguments: Any, **options: Any) -> None:
        show(notice | {"is_err": True}, *arguments, **options)

    return patch.object(ray._private.worker, "print_to_stdstream", show_on_stderr)


def engine_resources(nodes: list[dict[str, float]], engines: int, device: str, ranks: int = 1) -> dict[str, Any]:
    """Returns the Ray options that reserve an engine's GPUs, one for each rank, or else as many cores as it can get.

    Too many engines are an error here, because Ray would wait for their resources for ever.
    """
    kind = "GPU" if device == "cuda" or (device == "auto" and any(node.get("GPU") for node in nodes)) else "CPU"
    counts = [int(node.get(kind, 0)) for node in nodes]
    if kind == "GPU" and ranks > 1 and engines > (room := sum(count // ranks for count in counts)):
        needed = f"{engines} engines need {ranks} GPUs of one node each"
        raise InputError(f"with tensor_parallel = {ranks}, {needed}, but the Ray cluster has room for {room}")
    if engines > sum(counts):
        raise InputError(f"{engines} engines need a {kind} each, but the Ray cluster has {sum(counts)}")
    if kind == "GPU":
        return {"num_gpus": ranks, "num_cpus": 1}
    fitting = (cores for cores in range(max(counts), 0, -1) if sum(count // cores for count in counts) >= engines)
    return {"num_gpus": 0, "num_cpus": next(fitting)}


def _import_ray(address: str | None) -> Any:
    for name, value in (_QUIET if address else _QUIET | _LOCAL_CLUSTER).items():
        os.environ.setdefault(name, value)
    import ray  # Ray reads those variables at import.

    if not address:
        try:
            resolve_name(_START_API_SERVER)
        except (ImportError, AttributeError):
            raise OSError(
                f"Ray {ray.__version__} has no {_START_API_SERVER}, which sidebranch patches to start a cluster; "
                "install the Ray that it pins, with pip install '.[ray]', or give --ray-address a cluster of yours"
            ) from None
    return ray


def _accept(outcome: Trial | Exception) -> Trial:
    if isinstance(outcome, Exception):
        raise outcome
    for message in outcome.warnings:
        print_warning(message)
    return outcome


def _try_loading(load: Callable[[], dict[str, Reward]]) -> Trial | Exception:
    """Loads the rewards. An error is returned rather than raised, so that it reaches the parent process unchanged."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            rewards = load()
            [engine] = {reward.engine for reward in rewards.values()}
            ranks = max((runner.ranks for runner in engine.runners), default=1)
            engine.close()
            infos = {name: reward.describe() for name, reward in rewards.items()}
            return Trial(infos, pickle.dumps(rewards), [str(warning.message) for warning in caught], ranks)
    except (InputError, ModelError, OSError, MemoryError) as error:
        return error


def try_in_a_child(load: Callable[[], dict[str, Reward]]) -> Trial | Exception:
    """Loads the rewards in a child process, whose exit frees the memory and the GPU for the engines."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    with receiver:
        with sender:
            (child := context.Process(target=_send_trial, args=(load, sender))).start()
        try:
            outcome: Trial | Exception = receiver.recv()
        except EOFError:
            child.join()
            return OSError(f"the process that loads the model died, with status {child.exitcode}")
        finally:
            child.kill()
            child.join()
    return outcome


def _send_trial(load: Callable[[], dict[str, Reward]], sender: Connection) -> None:
    with suppress(KeyboardInterrupt, BrokenPipeError):  # The parent process reports an interrupt.
        sender.send(_try_loading(load))
