"""What input that is too long costs, on a 2-layer model with a max_length of 4,096, where the host's work shows."""

import random
import warnings
from contextlib import suppress
from statistics import median

import pytest

import sidebranch
from bench.memory import peak_growth
from performance.figures import Figure
from sidebranch.benchmark.comparison import compare
from testing import tiny

MAX_LENGTH = 4096
RESPONSES = [tiny.text(random.Random(seed), 8) for seed in range(256)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny.make_model(num_hidden_layers=2, max_position_embeddings=MAX_LENGTH)
    return tiny.save(tmp_path_factory.mktemp("model"), model)


def prompt_of(tokens):
    tokenizer = tiny.make_tokenizer()
    return tokenizer.decode(tokenizer(tiny.text(random.Random(0), tokens))["input_ids"][:tokens])


def score(reward, prompt, responses):
    reward.clear_cache()
    with warnings.catch_warnings(action="ignore"):
        reward.score(prompt, responses)


def report_cost(report, row, small, large, at_most):
    """Reports how many times as long the large input takes as the small one."""
    compare(small, {"large": large}, rounds=1)  # Warm up.
    comparison = compare(small, {"large": large}, rounds=9)
    seconds = Figure(median(comparison.baselines["large"].seconds), "s")
    report.add("large_input", row, measured=Figure.speed_up(comparison, at_most=at_most), seconds=seconds)


def test_a_prompt_that_is_truncated_costs_about_as_much_as_one_that_fits(folder, report):
    reward = sidebranch.load(folder, overflow="truncate")
    fitting, long = prompt_of(MAX_LENGTH * 3 // 4 - 32), prompt_of(12_000)
    report_cost(
        report, "truncated", lambda: score(reward, fitting, RESPONSES), lambda: score(reward, long, RESPONSES), 2
    )


@pytest.mark.parametrize("overflow", ["truncate", "error"])
def test_a_huge_prompt_is_held_once(overflow, folder, report):
    reward, prompt = sidebranch.load(folder, overflow=overflow), prompt_of(1000)
    score(reward, prompt, RESPONSES)
    huge = prompt * (10**7 // len(prompt.encode()))

    def score_huge():
        with suppress(sidebranch.InputError if overflow == "error" else ()):
            score(reward, huge, RESPONSES)

    _, growth = peak_growth(score_huge)
    report.add("large_input", f"memory_{overflow}", measured=Figure(round(growth), "MB", at_most=200))


def test_forty_responses_that_are_too_long_are_refused_as_soon_as_two(folder, report):
    reward, long = sidebranch.load(folder), prompt_of(250_000)

    def refuse(count):
        with pytest.raises(sidebranch.InputError, match="response 0: "):
            reward.score("a", responses[:count])

    responses = [f"{index} {long}" for index in range(40)]
    report_cost(report, "refused", lambda: refuse(2), lambda: refuse(40), 2)


def test_time_is_linear_in_a_chats_turns(folder, report):
    reward = sidebranch.load(folder, overflow="truncate")
    chat = [{"role": ("user", "assistant")[turn % 2], "content": RESPONSES[turn % 256]} for turn in range(1001)]
    report_cost(report, "turns", lambda: score(reward, chat[:101], ["a"]), lambda: score(reward, chat, ["a"]), 10)
