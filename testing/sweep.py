"""Compares each family's log-probabilities and head values on a forked tree with each sequence alone."""

import argparse
import json
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

import sidebranch
from sidebranch.errors import ModelError, one_line
from sidebranch.planning.request import next_token_request
from sidebranch.runtime.job import Job
from testing import tiny
from testing.families import save_family

TOLERANCE = 1e-4


def forked_sequences() -> list[np.ndarray]:
    """Returns sequences that are several windows long, and fork before, at and after a window's end."""
    generator = np.random.default_rng(0)
    trunk = generator.integers(4, 340, 90, np.int32)
    forks = [(90, 0), (70, 9), (24, 40), (23, 1), (5, 20), (0, 11)]
    return [np.concatenate([trunk[:fork], generator.integers(4, 340, more, np.int32)]) for fork, more in forks]


@torch.no_grad()
def exact_log_probs(folder: Path) -> list[np.ndarray]:
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    # Fused attention drops a soft cap.
    options = {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    sequences = [torch.from_numpy(ids).long() for ids in forked_sequences()]
    return [
        model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0].numpy()
        for ids in sequences
    ]


def log_prob_error(reward, expected: list[np.ndarray]) -> float:
    """The first sequences come in a call of their own, so that the others meet the prefix cache."""
    requests = [next_token_request(ids, 1, len(ids)) for ids in forked_sequences()]
    with Job(reward.engine) as job:
        found = job.run([requests[1:2]])[0], job.run([requests])[0]
    return max(
        float(np.abs(a - b).max()) for a, b in zip([*found[0], *found[1]], [expected[1], *expected], strict=True)
    )


@torch.no_grad()
def head_error(folder: Path, **options) -> float:
    explained = sidebranch.load(folder, dtype="float32", **options).explain(*tiny.candidates(prompts=1, responses=2))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager")
    return max(abs(model(torch.tensor([each.token_ids["reward"]])).logits.item() - each.score) for each in explained)


def try_family(family: str, folder: Path) -> dict:
    """The result's `outcome` is the path that the family took, or else "not buildable", "refused" or "wrong"."""
    try:
        expected = exact_log_probs(save_family(folder / "lm", family))
        assert all(np.isfinite(values).all() for values in expected), "transformers gives NaN"
    except Exception as error:
        return {"outcome": "not buildable", "why": one_line(error)[:150]}
    try:
        reward = sidebranch.load(folder / "lm", reference="none", dtype="float32", device="cpu")
    except ModelError as error:
        return {"outcome": "refused", "why": one_line(error).removeprefix(f"{folder / 'lm'}: ")[:200]}
    outcome, _, why = reward.engine.runners[0].path.partition(", ")
    errors = [log_prob_error(reward, expected)]
    if outcome != "unshared" and family in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        errors.append(head_error(save_family(folder / "head", family, head=True), device="cpu"))
    return {"outcome": outcome if max(errors) <= TOLERANCE else "wrong", "why": why, "error": max(errors)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    outcomes = defaultdict(list)
    for family in parser.parse_args().families:
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = try_family(family, Path(folder))
            except Exception as error:
                result = {"outcome": "failed", "why": f"{type(error).__name__}: {one_line(error)[:200]}"}
        outcomes[result["outcome"]].append(family)
        print(family, json.dumps(result), flush=True)
    for outcome, families in outcomes.items():
        print(f"{outcome}: {len(families)} ({', '.join(families)})")
    return int("wrong" in outcomes or "failed" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
