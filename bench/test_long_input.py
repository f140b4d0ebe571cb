"""What input that is too long costs, on a 2-layer model with a max_length of 4,096, where the host's work shows."""

import random
import re
import warnings
from contextlib import suppress
from pathlib import Path
from statistics import median

import pytest

import sidebranch
from sidebranch.benchmark.timing import seconds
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


def median_seconds(*runs):
    """The runs take turns, so that a noisy machine slows them alike. The first round warms up."""
    rounds = [[seconds(run) for run in runs] for _ in range(10)][1:]
    return [median(column) for column in zip(*rounds, strict=True)]


def megabytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def test_a_prompt_that_is_truncated_costs_about_as_much_as_one_that_fits(folder, report):
    reward = sidebranch.load(folder, overflow="truncate")
    fitting, long = prompt_of(MAX_LENGTH * 3 // 4 - 32), prompt_of(12_000)
    fits, cut = median_seconds(lambda: score(reward, fitting, RESPONSES), lambda: score(reward, long, RESPONSES))
    report(f"256 responses: {fits:.3f} s if the prompt fits, {cut:.3f} s if it is cut; {cut / fits:.2f}x; target 2")
    assert cut <= 2 * fits


@pytest.mark.parametrize("overflow", ["truncate", "error"])
def test_a_huge_prompt_is_held_once(overflow, folder, report):
    reward, prompt = sidebranch.load(folder, overflow=overflow), prompt_of(1000)
    score(reward, prompt, RESPONSES)
    huge = prompt * (10**7 // len(prompt.encode()))
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = megabytes("VmRSS")
    with suppress(sidebranch.InputError if overflow == "error" else ()):
        score(reward, huge, RESPONSES)
    growth = megabytes("VmHWM") - before
    report(f"a 10 MB prompt with 256 responses, under {overflow}: {growth:.0f} MB more at the peak; target 200")
    assert growth < 200


def test_forty_responses_that_are_too_long_are_refused_as_soon_as_two(folder, report):
    reward, long = sidebranch.load(folder), prompt_of(250_000)

    def refuse(count):
        with pytest.raises(sidebranch.InputError, match="response 0: "):
            reward.score("a", responses[:count])

    responses = [f"{index} {long}" for index in range(40)]
    two, forty = median_seconds(lambda: refuse(2), lambda: refuse(40))
    report(f"responses that are too long: {two:.2f} s for two, {forty:.2f} s for forty; {forty / two:.2f}x; target 2")
    assert forty <= 2 * two


def test_time_is_linear_in_a_chats_turns(folder, report):
    reward = sidebranch.load(folder, overflow="truncate")
    chat = [{"role": ("user", "assistant")[turn % 2], "content": RESPONSES[turn % 256]} for turn in range(1001)]
    few, many = median_seconds(lambda: score(reward, chat[:101], ["a"]), lambda: score(reward, chat, ["a"]))
    report(f"a chat: {few:.3f} s for 100 turns, {many:.3f} s for 1,000; {many / few:.1f}x; target 10")
    assert many <= 10 * few
