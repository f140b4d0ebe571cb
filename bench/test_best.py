"""`best`, against scoring every response: on vLLM for a process reward, and with `rank` otherwise."""

import random
from functools import partial

import numpy as np
import pytest

import sidebranch
from bench.beside_vllm import PROCESS, save_models, softmax, start_engines
from bench.models import MODEL
from performance.figures import Figure
from sidebranch.benchmark.comparison import compare
from sidebranch.benchmark.workloads import PATTERNS, WORDS, Pattern
from testing.process_models import AuthorsWay

CHAINS, STEPS, STEP_TOKENS, PROBLEM_TOKENS = 32, 10, 40, 64
PROBLEMS = 3  # What can be dropped depends on the draw, so several problems are solved in turn.


def draw_problem(seed):
    generator = random.Random(seed)

    def words(count):
        return " ".join(generator.choices(WORDS, k=count))

    return words(PROBLEM_TOKENS), [[words(STEP_TOKENS - 1) for _ in range(STEPS)] for _ in range(CHAINS)]


def computed_by(reward, run):
    reward.clear_cache()
    before = reward.stats.computed_tokens
    return run(), reward.stats.computed_tokens - before


def test_chains(scalar_model, tmp_path, rounds, report, pytestconfig):
    """vLLM is timed while it reads only each chain's last step, which costs it less than reading them all would."""
    models = save_models(tmp_path, scalar_model)
    reward = sidebranch.load(models.process, device="cpu")
    authors = AuthorsWay(models.process, "trl")
    problems = list(map(draw_problem, range(PROBLEMS)))
    encoded = [[authors.trl_ids(problem, steps) for steps in chains] for problem, chains in problems]

    def solve(method):
        return [method(problem, map("\n".join, chains))[0] for problem, chains in problems]

    def on_vllm(engine):
        return [engine.classify([ids for ids, _ in chains]) for chains in encoded]

    winners, tokens = computed_by(reward, partial(solve, reward.best))
    expected, all_tokens = computed_by(reward, partial(solve, reward.rank))
    assert winners == expected
    with start_engines(models, "float32", pytestconfig) as engines:
        for winner, chains in zip(winners, encoded, strict=True):
            ids, ends = chains[winner.index]
            for engine in engines.values():
                values = softmax(engine.classify([ids[: end + 1] for end in ends])[:, PROCESS])[:, 1]
                assert winner.score == pytest.approx(values.min(), abs=1e-4)

        def clear_caches():
            for each in (*engines.values(), reward):
                each.clear_cache()

        baselines = {name: partial(on_vllm, engine) for name, engine in engines.items()}
        comparison = compare(partial(solve, reward.best), baselines, rounds, reset=clear_caches)
    report.add_speed_ups("best", "chains", comparison, speed=(baselines, 2.5))
    report.add("best", "chains", tokens=Figure(tokens / all_tokens, "%", at_most=0.5))


def test_nothing_to_skip(scalar_model, tmp_path, rounds, report):
    """Every chain is a winner, so the search takes all its rounds and drops nothing."""
    reward = sidebranch.load(save_models(tmp_path, scalar_model).process, device="cpu")
    problem, chains = draw_problem(0)
    responses = ["\n".join(steps[:6]) for steps in chains[:10]]
    reward.best("Warm up.", ["Yes.", "No."])
    found, counts = {}, {}

    def run(method, **options):
        call = partial(getattr(reward, method), problem, responses, **options)
        found[method], counts[method] = computed_by(reward, call)

    comparison = compare(partial(run, "best", k=len(responses)), {"rank": partial(run, "rank")}, rounds)
    assert found["best"] == found["rank"]
    report.add_speed_ups("best", "nothing_to_skip", comparison, speed=(["rank"], 0.9))
    report.add("best", "nothing_to_skip", tokens=Figure(counts["best"] / counts["rank"], "%"))


def test_knockout(rounds, report):
    keys = {"kind": "compare", "model": MODEL, **PATTERNS["compare"].settings}
    reward = sidebranch.load(keys, device="cpu")
    job = Pattern("compare", (200, 200), 16, (200, 200), (1, 1)).make(1)
    reward.best("Warm up.", ["Yes.", "No."])
    counts = {}

    def run(method):
        found, counts[method] = computed_by(reward, partial(getattr(reward, method), job.prompts[0], job.responses))
        assert np.isfinite(found[0].score)

    comparison = compare(partial(run, "best"), {"rank": partial(run, "rank")}, rounds)
    report.add_speed_ups("best", "knockout", comparison, speed=(["rank"], 5))
    report.add("best", "knockout", tokens=Figure(counts["best"] / counts["rank"], "%"))
