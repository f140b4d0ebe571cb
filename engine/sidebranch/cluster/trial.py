"""Loads a reward once before any engine does, so that a wrong one fails early, and only once."""

import multiprocessing
import pickle
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from sidebranch.api.reward import Reward
from sidebranch.errors import InputError, ModelError
from sidebranch.rewards.traits import RewardInfo


@dataclass(frozen=True)
class Trial:
    info: RewardInfo
    pickled: bytes  # This has the reward's settings, so an engine that restarts does not read the recipe again.
    warnings: list[str]

    def load(self) -> Reward:
        reward: Reward = pickle.loads(self.pickled)
        return reward.loaded()


def try_loading(load: Callable[[], Reward]) -> Trial | Exception:
    """Returns an error rather than raise it, since it must reach another process as it is."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            reward = load()
            return Trial(reward.describe(), pickle.dumps(reward), [str(warning.message) for warning in caught])
    except (InputError, ModelError, OSError, MemoryError) as error:
        return error


def try_in_a_child(load: Callable[[], Reward]) -> Trial | Exception:
    """Tries it in a new process, whose end frees the memory and the GPU for the engines."""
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


def _send_trial(load: Callable[[], Reward], sender: Connection) -> None:
    with suppress(KeyboardInterrupt, BrokenPipeError):  # The command itself reports an interrupt.
        sender.send(try_loading(load))
