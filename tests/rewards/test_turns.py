"""Each turn's value is what `score` gives the rollout cut after that turn."""

import asyncio
import random

import numpy as np
import pytest
import torch

import sidebranch
from sidebranch import InputError
from sidebranch.api.reward import TruncationWarning
from sidebranch.errors import ResponseError
from sidebranch_kernels import processor
from testing import process_models, reference, tiny
from tests.rewards.odd_rows import COLUMNS, KINDS, LONG, recipe_of

TOLERANCE = (
    0 if processor.suits(torch.device("cpu"), torch.float32) else 1e-4
)  # Only the Numba kernels promise the bits.


def said(text):
    return {"role": "assistant", "content": text}


def result(text):
    return {"role": "tool", "content": text}


def asked(text):
    return {"role": "user", "content": text}


def cuts_of(rollout):
    if isinstance(rollout, str):
        return [rollout]
    return [rollout[: index + 1] for index, message in enumerate(rollout) if message["role"] == "assistant"]


def draw_rollout(seed, turns, words=3):
    generator = random.Random(seed)
    return [(result if index % 2 else said)(tiny.text(generator, words)) for index in range(2 * turns - 1)]


ROLLOUTS = [
    [said("<answer>5</answer>"), asked("no"), said("a light"), asked("seven"), said("<answer>4</answer>")],
    "<think>hm</think><answer>4</answer>",
    [said("<answer>4</answer>"), asked("stone"), said("blue"), asked("over")],
    [said("<answer>5</answer>"), asked("no"), said("maybe")],
]
PROMPTS = ["river?", "stone?", "river?", "river?"]


@pytest.fixture(scope="module")
def process_model(tmp_path_factory):
    return process_models.save_process_model(tmp_path_factory.mktemp("process"), "trl")


@pytest.fixture(params=["here", "served"])
def reach(request, serve):
    """Gives a reward itself, or a client of its server."""
    return lambda reward: reward if request.param == "here" else sidebranch.load(serve(reward).url)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "compare"])
def test_every_kind_gives_what_score_gives_each_cut(kind, checkpoint, embedder, process_model, serve):
    reward = sidebranch.load(recipe_of(kind, checkpoint, embedder, process_model))
    right = []
    for prompt, rollout in zip(PROMPTS, ROLLOUTS, strict=True):
        columns = {name: [value] for name, value in COLUMNS.items()}
        right.append([reward.score(prompt, [cut], columns=columns)[0] for cut in cuts_of(rollout)])
    for each in (reward, sidebranch.load(serve(reward).url)):
        reward.clear_cache()
        found = each.score_turns(PROMPTS, ROLLOUTS, columns={name: [value] * 4 for name, value in COLUMNS.items()})
        for values, expected in zip(found, right, strict=True):
            np.testing.assert_allclose(values, np.array(expected, np.float32), rtol=0, atol=TOLERANCE, strict=True)
    assert reward.score_turns([], [], columns=dict.fromkeys(COLUMNS, ())) == []


def test_only_the_distinct_tokens_are_computed(scalar, reach):
    rollouts, reward = [draw_rollout(seed, turns=6) for seed in range(3)], reach(scalar)
    reward.score_turns("river?", rollouts)
    tokenizer = tiny.make_tokenizer()
    chats = [tokenizer.apply_chat_template([asked("river?"), *chat], return_dict=False) for chat in rollouts]
    assert reward.stats.computed_tokens == reference.distinct_tokens(chats)


def test_a_comparison_needs_a_column_even_inside_a_sum(checkpoint, reach):
    compare = recipe_of("compare", checkpoint, None, None)
    for recipe in (compare, {"kind": "sum", "part": {"a": {"kind": "reasoning"}, "b": compare}}):
        with pytest.raises(InputError, match=r"a comparison cannot score turns.*set column"):
            reach(sidebranch.load(recipe)).score_turns(PROMPTS, ROLLOUTS)


ITEMS = [
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
    *({"type": "function_call", "call_id": name, "name": "ls", "arguments": "{}"} for name in "abc"),
    *({"type": "function_call_output", "call_id": name, "output": "none"} for name in "abc"),
    {"type": "message", "role": "assistant", "content": "Nothing."},
    {"type": "message", "role": "assistant", "content": "Done."},
]
BLOCKS = [
    said([{"type": "tool_use", "id": name, "name": "ls", "input": {}} for name in "ab"]),
    asked([{"type": "tool_result", "tool_use_id": name, "content": "none"} for name in "ab"]),
    said([{"type": "text", "text": "Done."}]),
    asked("Thanks."),
]


@pytest.mark.parametrize(
    ("rollout", "lengths"),
    [(ITEMS, [5, 9, 10]), (BLOCKS, [1, 3]), ([asked("river?"), *ROLLOUTS[3]], [2, 4]), ("a text", [6])],
    ids=["items", "blocks", "after its prompt", "a text"],
)
def test_a_function_gets_each_cut_alone_and_as_it_was_given(rollout, lengths, reach):
    calls = []

    def watch(prompts, completions, level):
        calls.append((prompts, completions, level))
        return [len(calls)] * len(completions)

    reward = reach(sidebranch.load({"kind": "sum", "part": {"a": {"kind": "function", "function": watch}}}))
    first, second = reward.score_turns("river?", [rollout, "other"], columns={"level": [{"deep": 1}, 2]})
    assert calls == [*((["river?"], [rollout[:n]], [{"deep": 1}]) for n in lengths), (["river?"], ["other"], [2])]
    assert [*first, *second] == list(range(1, len(calls) + 1))


@pytest.mark.parametrize("is_object", [False, True])
def test_an_async_functions_cuts_are_awaited_side_by_side(is_object):
    everyone = asyncio.Barrier(8)

    async def meet(completions):
        await asyncio.wait_for(everyone.wait(), 20)
        return [len(completions[0])]

    class Meeting:
        async def __call__(self, completions):
            return await meet(completions)

    reward = sidebranch.load({"kind": "function", "function": Meeting() if is_object else meet})
    assert reward.score_turns("?", [draw_rollout(0, turns=8)])[0].tolist() == list(range(1, 16, 2))


def test_a_gate_closes_turn_by_turn_also_before_a_server(scalar, serve):
    def is_odd(completions):
        return [len(completions[0]) % 4 == 1]

    parts = {"gate": {"kind": "function", "function": is_odd, "weight": 0}}
    parts["model"] = {"model": serve(scalar).url, "only_if": "gate"}
    rollouts = [draw_rollout(0, turns=4), draw_rollout(1, turns=3)]
    gated = sidebranch.load({"kind": "sum", "part": parts}).score_turns("?", rollouts)
    for found, plain in zip(gated, scalar.score_turns("?", rollouts), strict=True):
        np.testing.assert_allclose(found, plain * (np.arange(len(plain)) % 2 == 0), rtol=0, atol=TOLERANCE)


def test_an_error_names_the_callers_row_and_the_turn(checkpoint, reach):
    def fragile(completions):
        return [1 / (len(completions[0]) - 5)]

    reward = reach(sidebranch.load(checkpoint(), max_length=400))
    long = [*ROLLOUTS[3], result(LONG), said("no"), result("a"), said("yes")]
    with pytest.raises(ResponseError, match=r"^response 2: with its prompt it has .* \(turn 2\)$") as raised:
        reward.score_turns("?", [*ROLLOUTS[:2], long])
    assert raised.value.index == 2
    with pytest.raises(ResponseError, match=r"^response 1: it must start with an assistant turn[^(]*$"):
        reward.score_turns("?", [ROLLOUTS[0], [result("a")]])
    with pytest.raises(ResponseError, match=r"^response 1: .* ZeroDivisionError.* \(turn 2\)$"):
        reach(sidebranch.load({"kind": "function", "function": fragile})).score_turns("?", [ROLLOUTS[3], ROLLOUTS[0]])


def test_a_warning_counts_rollouts_and_names_the_first_turn(checkpoint, reach):
    reward = reach(sidebranch.load(checkpoint(), max_length=400, overflow="truncate"))
    long = [said("a"), result(LONG), said("no"), result("a"), said("yes")]
    with pytest.warns(TruncationWarning, match=r"truncated 1 of 2 .* \(first in response 1, at turn 1\)$") as caught:
        reward.score_turns("?", [ROLLOUTS[0], long])
    assert caught[-1].message.indices == [1]
