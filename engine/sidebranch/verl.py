"""Provides a reward function for verl, which calls it with one sample at a time."""

import asyncio
import difflib
import os
import threading
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any

from sidebranch.api.loading import load
from sidebranch.api.reward import Reward
from sidebranch.config.options import ALL_OPTIONS
from sidebranch.data.record import find_key
from sidebranch.errors import Fault, InputError, RowError
from sidebranch.rewards.call import Call, OnError, make_call
from sidebranch.rewards.results import Evaluation
from sidebranch.text.messages import as_json_value

__all__ = ["compute_score", "compute_score_async"]

_ARGUMENTS = ("model", *ALL_OPTIONS)
_PROMPTS = ("prompt", "question")
# The key in `extra_info` for a rollout's messages. Datasets already use "messages" for a prompt or a reference answer.
_MESSAGES = "rollout_messages"
_NO_PROMPT = "this reward reads the prompt, which verl does not pass; put it in extra_info['prompt']"
_KNOWN: dict[Reward, set[str]] = {}  # For each reward, the names of the columns that any sample has supplied so far.
_LOADING = threading.Lock()
# The loaded rewards, keyed by the repr of their arguments, which need not be hashable.
_REWARDS: dict[str, Reward] = {}


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Mapping[str, Any] | None = None, **kwargs: Any
) -> dict[str, float]:
    """Scores one sample for verl. Returns the reward under "score", and each sub-score under "reward/NAME".

    "unscored" is 1 if the sample could not be scored, and so got a low fallback score (the floor).

    verl's `reward_kwargs` give `model`, and any other argument of `sidebranch.load`. Each process loads the reward
    once. If an agent loop gives `extra_info["rollout_messages"]`, those messages are scored in place of `solution_str`.
    """
    reward = _load_once(_read_arguments(kwargs))
    call = _sample_call(reward, data_source, solution_str, ground_truth, extra_info)
    return _as_fields(reward, reward.evaluate_and_warn(call))


async def compute_score_async(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Mapping[str, Any] | None = None, **kwargs: Any
) -> dict[str, float]:
    """The async form of `compute_score`. Samples that verl awaits concurrently are scored in one batch."""
    arguments = _read_arguments(kwargs)
    if (reward := _REWARDS.get(repr(arguments))) is None:
        reward = await asyncio.wrap_future(_loader(os.getpid()).submit(_load_once, arguments))
    make = partial(_sample_call, reward, data_source, solution_str, ground_truth, extra_info)
    return _as_fields(reward, await reward.evaluate_async(make))


def _read_arguments(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    _check_spelling(tuple(kwargs))
    if "model" not in kwargs:
        raise InputError("compute_score needs a model: set reward.custom_reward_function.reward_kwargs.model")
    # verl passes a nested setting, such as a recipe, in OmegaConf's containers.
    return {name: as_json_value(kwargs[name]) for name in _ARGUMENTS if name in kwargs}


def _load_once(arguments: dict[str, Any]) -> Reward:
    with _LOADING:
        if (key := repr(arguments)) not in _REWARDS:
            _REWARDS[key] = load(**arguments)
        return _REWARDS[key]


def _sample_call(
    reward: Reward, data_source: str, solution_str: str, ground_truth: Any, extra_info: Mapping[str, Any] | None
) -> Call:
    extra = dict(extra_info or {})
    messages = extra.pop(_MESSAGES, None)
    traits = reward.traits
    known = _KNOWN.setdefault(reward, set())
    prompt: Any = next((extra[name] for name in _PROMPTS if extra.get(name) is not None), None)
    # If no sample so far has had a prompt or a needed column, the configuration is wrong, so raise. If an earlier
    # sample had it, this sample merely has a missing value.
    if extra.keys() & _PROMPTS:
        known.add(_PROMPTS[0])
    if prompt is None and traits.reads_prompt and (extra_info is None or _PROMPTS[0] not in known):
        raise InputError(_NO_PROMPT)

    # `ground_truth` overrides extra_info["answer"], which in verl's datasets is the whole worked solution.
    truths = (
        ground_truth if isinstance(ground_truth, Mapping) else dict.fromkeys(("answer", "ground_truth"), ground_truth)
    )
    columns = {"data_source": data_source, **extra, **truths}
    deciding = [name for name in reward.columns if name not in traits.optional_columns] or reward.columns
    if len(deciding) == 1 and deciding[0] not in known and find_key(deciding[0], columns) is None:
        columns[deciding[0]] = ground_truth
    else:
        known.update(name for name in reward.columns if find_key(name, columns))
    absent = [name for name in reward.columns if find_key(name, columns) is None]
    columns |= {name: None for name in absent if name in known or ground_truth is None}

    if isinstance(messages, str):
        raise InputError("extra_info['rollout_messages'] must be a list of messages, not text; parse its JSON first")
    prompt, response = map(_as_list_if_array, (prompt, solution_str if messages is None else messages))
    as_lists = {name: [value] for name, value in columns.items()}
    call = make_call(reward.columns, [prompt or ""], [response], as_lists, traits=traits, on_error=OnError.FLOOR)
    if prompt is None and traits.reads_prompt:
        call = replace(call, prompt_errors={0: RowError("it has no prompt in extra_info", Fault.DATA)})
    return call


def _as_fields(reward: Reward, evaluation: Evaluation) -> dict[str, float]:
    named = {f"reward/{name}": value for name, value in evaluation.every_parts_mean.items()}
    return {"score": float(evaluation.scores[0])} | named | evaluation.shares(reward.traits.counts)


@cache
def _check_spelling(names: tuple[str, ...]) -> None:
    """Warns of a keyword that looks like a misspelt option of ours. Others are ignored, since verl adds its own."""
    # verl's code sandbox uses this key, which resembles our `memory_limit`.
    for name in sorted(set(names).difference(_ARGUMENTS, ["memory_limit_mb"])):
        if likely := difflib.get_close_matches(name.lower(), _ARGUMENTS, n=1, cutoff=0.8):
            warnings.warn(
                f"reward_kwargs: the unknown key {name!r} is ignored; did you mean {likely[0]}?", stacklevel=1
            )


@cache
def _loader(process: int) -> ThreadPoolExecutor:
    """Returns this process's thread for loading rewards.

    If the event loop's default executor were used, the samples that wait for a load would occupy all its threads.
    """
    return ThreadPoolExecutor(1, "sidebranch-verl")


def _as_list_if_array(chat: Any) -> Any:
    """Converts a chat to a list if it is an array, as it is when it comes from Parquet or from verl's batch."""
    return chat.tolist() if hasattr(chat, "tolist") else chat
