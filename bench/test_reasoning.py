"""The math rule beside TRL's, and a beam search over steps beside transformers."""

import random
from functools import partial
from itertools import groupby

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer, DynamicCache

import sidebranch
from bench.models import MODEL
from performance.figures import TIMES, Figure
from sidebranch.benchmark.comparison import compare
from sidebranch.benchmark.workloads import WORDS, Workload
from testing import tiny
from testing.process_models import AuthorsWay

BEAMS, CANDIDATES, STEPS, STEP_TOKENS, PROBLEM_TOKENS = 4, 4, 10, 40, 64
FORMS = ["%d", r"\frac{%d}{7}", r"%d\sqrt{3}", "x^2 + %d", "(%d, 2)", "%d.5", r"%d\pi"]


def ordinary_answers(count=1000):
    """No two answers or golds are equal, and a third of the answers are wrong."""
    generator = random.Random(0)
    golds = [f"${FORMS[n % len(FORMS)] % (2 * n)}$" for n in range(1, count + 1)]
    answers = [FORMS[n % len(FORMS)] % (2 * n + (n % 3 == 0)) for n in range(1, count + 1)]
    responses = [f"{' '.join(generator.choices(WORDS, k=150))}. So it is $\\boxed{{{each}}}$." for each in answers]
    return Workload("math", ["?"] * count, responses, {"answer": golds})


def test_math(race, report):
    from trl.rewards import accuracy_reward

    reward, job = sidebranch.load({"kind": "math"}), ordinary_answers()
    chats = [[{"role": "assistant", "content": text}] for text in job.responses]
    baseline = partial(accuracy_reward, chats, job.columns["answer"])
    # The first call also starts the workers.
    assert reward.score(job.prompts, job.responses, columns=job.columns).tolist() == baseline()
    report.add_speed_ups("reasoning", "math", race(reward, job, {"TRL": baseline}), plain=(["TRL"], 1.3))


def test_math_with_answers_that_never_end():
    reward, job = sidebranch.load({"kind": "math"}), ordinary_answers()
    expected, responses = reward.score(job.prompts, job.responses, columns=job.columns), list(job.responses)
    reward.release()
    for index in range(6, 980, 98):  # These golds are numbers. Beside a pair, a tower is refused at once.
        responses[index], expected[index] = rf"\boxed{{9^{{9^{{9^{{{9 + index}}}}}}}}}", 0
    with pytest.warns(UserWarning, match="10 of 1,000"):
        assert np.array_equal(reward.score(job.prompts, responses, columns=job.columns), expected)
    reward.release()
    ours = [child for child in psutil.Process().children() if "worker.py" in " ".join(child.cmdline())]
    assert not psutil.wait_procs(ours, timeout=5)[1]


def beam_search():
    """Returns the problem, and each round's chains. The beams are drawn at random, so both sides get the same."""
    generator, beams, rounds = random.Random(0), [[]] * BEAMS, []

    def words(count):
        return " ".join(generator.choices(WORDS, k=count))

    for _ in range(STEPS):
        rounds.append([[*beam, words(STEP_TOKENS - 1)] for beam in beams for _ in range(CANDIDATES)])
        beams = generator.sample(rounds[-1], BEAMS)
    return words(PROBLEM_TOKENS), rounds


@torch.inference_mode()
def plain_search(authors, problem, rounds, batch):
    scores = []
    for chains in rounds:
        for start in range(0, len(chains), batch):
            rows = [authors.trl_ids(problem, steps) for steps in chains[start : start + batch]]
            ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids, _ in rows], batch_first=True)
            values = authors.model(ids, use_cache=False).logits.softmax(-1)[:, :, 1]
            scores += [row[ends].min().item() for row, (_, ends) in zip(values, rows, strict=True)]
    return scores


@torch.inference_mode()
def search_reusing_kv(authors, problem, rounds):
    """Keeps each chain's KV and its lowest value by hand, and runs a beam's candidates as one batch."""
    model, scores = authors.model, []
    opening = model.model(torch.tensor([authors.trl_ids(problem, [])[0]]), use_cache=True).past_key_values
    known = {(): ([(layer.keys, layer.values) for layer in opening.layers], 1.0)}
    for chains in rounds:
        before, known = known, {}
        for beam, members in groupby(map(tuple, chains), lambda chain: chain[:-1]):
            (past, lowest), siblings = before[beam], list(members)
            rows = [torch.tensor(authors.trl_ids("", chain[-1:])[0][1:]) for chain in siblings]
            cache, length = DynamicCache(), past[0][0].shape[2]
            for layer, pair in enumerate(past):
                cache.update(*(each.expand(len(rows), -1, -1, -1) for each in pair), layer)
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
            values = model(ids, past_key_values=cache, use_cache=True).logits.softmax(-1)[:, :, 1]
            for at, (chain, row) in enumerate(zip(siblings, rows, strict=True)):
                scores.append(min(lowest, values[at, len(row) - 1].item()))
                part = slice(at, at + 1), slice(None), slice(length + len(row))
                known[chain] = [(layer.keys[part], layer.values[part]) for layer in cache.layers], scores[-1]
    return scores


def test_beam_search(rounds, report, tmp_path):
    torch.manual_seed(0)
    tiny.save(tmp_path, AutoModelForTokenClassification.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL))
    reward, authors = sidebranch.load(tmp_path, device="cpu"), AuthorsWay(tmp_path, "trl")
    problem, levels = beam_search()

    def search():
        return [score for chains in levels for score in reward.score(problem, map("\n".join, chains))]

    search()
    sequences = [authors.trl_ids(problem, steps)[0] for chains in levels for steps in chains]
    distinct = len({tuple(ids[:n]) for ids in sequences for n in range(1, len(ids) + 1)})
    report.add("reasoning", "beam_search", tokens=Figure(reward.stats.computed_tokens / distinct, TIMES, at_most=1.1))

    plain = {f"batches of {size}": partial(plain_search, authors, problem, levels, size) for size in (1, 8)}
    reuse = {"KV reused": partial(search_reusing_kv, authors, problem, levels)}
    comparison = compare(search, plain | reuse, rounds, reset=reward.clear_cache)
    comparison.agreement().require()
    report.add_speed_ups("reasoning", "beam_search", comparison, plain=(plain, 6), reuse=(reuse, None))
