"""Times five side branches beside `generate`, and on several streams beside one. Both jobs start from text."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM

import sidebranch
from gpu.folders import reward_model
from gpu.row import Row
from gpu.speed import Case, check_sample
from sidebranch.benchmark.peers.generating import generate
from sidebranch.benchmark.peers.scoring import Tokens, TransformersScorer
from sidebranch.benchmark.timing import score_cold, seconds
from sidebranch.benchmark.workloads import Workload, exactly
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.runtime.placement import choose_placement

_REHEARSAL = "rehearsal", Case(1, 20, 2, 5), 2


def measure_branches(device: torch.device, shape: str) -> Iterator[Row]:
    shape, case, new = (shape, Case(1, 256, 16, 128), 128) if device.type == "cuda" else _REHEARSAL
    folder, job = reward_model(shape, device), case.make()
    peer, name = _load_peer(folder, device), f"{shape}, 5 branches x {len(job.responses)} responses x {new} tokens"
    ours, explained = _time(folder, job, new, device, streams=True)
    yield _check(name, explained, peer)

    [classifier] = peer.models
    with torch.device("meta"):
        generator = AutoModelForCausalLM.from_config(classifier.config, dtype=classifier.dtype).eval()
    generator.model, generator.lm_head.weight = classifier.model, classifier.model.embed_tokens.weight

    def theirs() -> None:
        for branch in explained[0].texts:
            generate(generator, [each.token_ids[branch][:-new] for each in explained], do_sample=False, **exactly(new))
        peer.score([Tokens(each.token_ids["reward"]) for each in explained], len(explained))

    yield Row.figure(name, ours, "s")
    yield Row.figure(name, seconds(theirs) / ours, "x generate, then scoring", 10)


def measure_streams(device: torch.device, shape: str) -> Iterator[Row]:
    """The job has five times a step's rows, so that some texts are prefilled and scored while others decode."""
    shape, case, new = (shape, Case(32, 256, 8, 128), 32) if device.type == "cuda" else _REHEARSAL
    folder, job = reward_model(shape, device), case.make()
    peer, name = _load_peer(folder, device), f"{shape}, 5 branches x {len(job.responses)} responses x {new} tokens"
    times = {}
    for streams in (True, False):
        times[streams], explained = _time(folder, job, new, device, streams)
        yield _check(f"{name}, streams={streams}", explained, peer)
    yield Row.figure(name, times[False] / times[True], "x one stream", 1.1)


def _load_peer(folder: Path, device: torch.device) -> TransformersScorer:
    return TransformersScorer.load([Checkpoint(folder)], device, choose_placement(device, "auto", "auto").dtype)


def _time(
    folder: Path, job: Workload, new: int, device: torch.device, streams: bool
) -> tuple[float, list[sidebranch.Explanation]]:
    keys = {"kind": "structural", "model": folder, "generator": folder, "trained": True, **exactly(new)}
    reward = sidebranch.load(keys, device=str(device), streams=streams)
    explained = reward.explain(job.prompts, job.responses)  # This compiles and captures.
    typical = median(seconds(partial(score_cold, reward, job)) for _ in range(3))
    reward.release()
    return typical, explained


def _check(name: str, explained: list[sidebranch.Explanation], peer: TransformersScorer) -> Row:
    scores, sequences = [each.score for each in explained], [Tokens(each.token_ids["reward"]) for each in explained]
    return Row.check(f"{name}, against float32 transformers", check_sample(scores, sequences, peer))
