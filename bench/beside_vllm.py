"""Times a job against vLLM, eager and compiled, on cold caches. Our times run from text, and vLLM's from token ids.

One classifier serves vLLM for every job. Its head has the scalar head's row, the LM head's rows for a judge's choices,
and the process head's rows. So vLLM generates nothing, and can use its prefix cache throughout.
"""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

import sidebranch
from bench.models import MODEL
from bench.vllm_processes import engines_for_each_setting
from sidebranch.benchmark.comparison import compare
from sidebranch.benchmark.tolerances import within
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.rewards.judging.choices import YES_OR_NO
from testing import tiny

SCALAR, CHOICES, PROCESS = 0, slice(1, 5), slice(5, 7)  # the outputs of vLLM's head


def save_models(folder, scalar_model):
    torch.manual_seed(0)
    tokenizer = Checkpoint(MODEL).tokenizer
    process = AutoModelForTokenClassification.from_pretrained(MODEL)
    torch.nn.init.zeros_(process.score.bias)  # vLLM's head has no bias.
    joint = AutoModelForSequenceClassification.from_pretrained(scalar_model)
    choices = [token for text in YES_OR_NO for token in tokenizer.encode(text, add_special_tokens=False)]
    rows = torch.cat([joint.score.weight, joint.model.embed_tokens.weight[choices], process.score.weight])
    joint.score.weight, joint.config.num_labels = torch.nn.Parameter(rows), len(rows)
    saved = {
        name: tiny.save(folder / name, model, tokenizer) for name, model in [("joint", joint), ("process", process)]
    }
    return SimpleNamespace(scalar=scalar_model, **saved)


@contextmanager
def start_engines(models, dtype, config):
    """Yields a warm vLLM classifier for each setting, by name."""
    with engines_for_each_setting(models.joint, dtype, "classify", config) as started:
        for engine in started.values():
            engine.classify([list(range(5, 300)), list(range(5, 400))])
        yield started


def softmax(logits):
    return torch.from_numpy(logits).softmax(1).numpy()


def judged_on_vllm(explained):
    """Returns a function that has vLLM judge the token sequences behind these explanations."""
    sequences = [ids for explanation in explained for ids in explanation.token_ids.values()]

    def on_vllm(engine):
        verdicts = softmax(engine.classify(sequences)[:, CHOICES]) @ list(YES_OR_NO.values())
        return verdicts.reshape(len(explained), -1).mean(1)

    return on_vllm


def compare_with_vllm(job, dtype, engines, rounds):
    """Times both engines and checks their scores.

    `job` has a recipe, a function that scores with its reward, and one that gets the same scores from vLLM.
    """
    keys, ours, theirs = job
    reward = sidebranch.load(keys, device="cpu", dtype=dtype)
    reward.score("Warm up.", ["Yes.", "No."])

    def clear_caches():
        for each in (*engines.values(), reward):
            each.clear_cache()

    baselines = {name: partial(theirs, engine) for name, engine in engines.items()}
    comparison = compare(partial(ours, reward), baselines, rounds, reset=clear_caches)
    # If a check fails, these lines show whether one of vLLM's engines or one of our rounds was off.
    for name, each in {**comparison.baselines, "our rounds": comparison.ours}.items():
        print(f"{name}: within {within(each.scores, comparison.ours.scores[0]).difference:.1e} of our first round")
    if dtype != "float32":
        comparison = replace(comparison, exact=ours(sidebranch.load(keys, device="cpu")))
        vllm_scores = [scores for each in comparison.baselines.values() for scores in each.scores]
        assert np.corrcoef([comparison.exact, *vllm_scores])[0].min() > 0.9, "vLLM's scores are not this model's"
    comparison.agreement().require()
    return comparison
