"""What each mechanism is worth: the same job with one switched off at a time, on a GPU if there is one."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import sidebranch
from bench.models import structural_recipe
from performance.figures import Figure
from sidebranch.benchmark.baselines.scoring import Tokens, TransformersScorer
from sidebranch.benchmark.comparison import compare
from sidebranch.benchmark.timing import score_cold
from sidebranch.benchmark.tolerances import within, within_baseline_error
from sidebranch.benchmark.workloads import PATTERNS, WORDS, Workload
from sidebranch.checkpoints.checkpoint import Checkpoint

ON_GPU = torch.cuda.is_available()


@pytest.fixture
def assert_right(scalar_model):
    """Checks scores against transformers on the tokens that were read, which may differ between the two sides."""
    load = partial(TransformersScorer.load, [Checkpoint(scalar_model)], torch.device("cuda" if ON_GPU else "cpu"))

    def check(scores, explained):
        sequences = [Tokens(explanation.token_ids["reward"]) for explanation in explained]
        exact = load().score(sequences)
        if ON_GPU:
            within_baseline_error(scores, exact, load(torch.bfloat16).score(sequences)).require()
        else:
            within(scores, exact).require()

    return check


@pytest.fixture
def report_cost(report, rounds):
    """Returns a function that reports how many times as long a job takes with a mechanism switched off."""

    def measure(name, switched_on, switched_off):
        comparison = compare(switched_on, {"off": switched_off}, rounds)
        report.add("ablation", name, cost=Figure.speed_up(comparison, at_least=1))

    return measure


def test_without_sharing(scalar_model, assert_right, report_cost):
    """Each candidate's text starts with a different word, so the tree can merge nothing."""
    shared, reward = PATTERNS["grpo"].make(16 if ON_GPU else 1), sidebranch.load(scalar_model, templated=True)
    apart = replace(shared, prompts=[f" {WORDS[index]}{prompt}" for index, prompt in enumerate(shared.prompts)])
    for job in (shared, apart):
        assert_right(score_cold(reward, job), reward.explain(job.prompts, job.responses))
    report_cost("sharing", partial(score_cold, reward, shared), partial(score_cold, reward, apart))


def test_without_the_prefix_cache(scalar_model, assert_right, report_cost):
    """Each response is a call of its own, as verl makes them."""
    job, reward = PATTERNS["grpo"].make(2 if ON_GPU else 1), sidebranch.load(scalar_model)
    calls = [Workload("", [prompt], [response]) for prompt, response in zip(job.prompts, job.responses, strict=True)]

    def cached():
        reward.clear_cache()
        return np.concatenate([reward.score(call.prompts, call.responses) for call in calls])

    def uncached():
        return np.concatenate([score_cold(reward, call) for call in calls])

    assert_right([cached(), uncached()], reward.explain(job.prompts, job.responses))
    report_cost("prefix_cache", cached, uncached)


@pytest.mark.skipif(not ON_GPU, reason="a CPU has neither")
@pytest.mark.parametrize("option", ["graphs", "streams"])
def test_without_a_cuda_mechanism(option, scalar_model, assert_right, report_cost, tmp_path):
    recipe, job = structural_recipe(tmp_path, scalar_model, scalar_model), PATTERNS["structural"].make(4)
    rewards = [sidebranch.load(recipe, **{option: is_on}) for is_on in (True, False)]
    for reward in rewards:  # In 16 bits a near tie may change a text, so each side is checked on what it wrote.
        explained = reward.explain(job.prompts, job.responses)
        assert_right([explanation.score for explanation in explained], explained)
        score_cold(reward, job)  # Compile and capture the steps that `score` runs and `explain` does not.
    report_cost(option, *(partial(score_cold, reward, job) for reward in rewards))
