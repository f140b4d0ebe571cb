"""Checks and times `log_probs`, and checks the top k on the logits that are hardest to select from."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

import sidebranch
from gpu.correctness import REAL_HEADS
from gpu.models import language_model
from gpu.results import Row
from sidebranch.benchmark.baselines.teaching import TeachingBaseline, as_scores
from sidebranch.benchmark.comparison import Comparison, alternate
from sidebranch.benchmark.timing import log_probs_cold
from sidebranch.benchmark.tolerances import Agreement, within, within_baseline_error
from sidebranch.benchmark.workloads import PATTERNS, TeacherWorkload
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.runtime.placement import choose_placement
from sidebranch_kernels import MAX_TOP_K, triton_ops
from testing import tiny
from testing.baselines import Float32Compute
from testing.workloads import hard_logits

_MOST_SCRATCH_MB = 300
_ROUNDS = 3


def check_selection(device: torch.device) -> Iterator[Row]:
    """Checks the kernel against a stable sort. On a GPU, each row repeats, so that a race has many chances to show."""
    on_gpu = device.type == "cuda"
    vocabulary, width, copies = (150_000, 4096, 1024) if on_gpu else (4200, 8, 1)
    logits = hard_logits(vocabulary).to(device)  # [kinds, vocabulary]
    kinds = len(logits)
    best = (logits / 64).log_softmax(1).sort(descending=True, stable=True)
    hidden = torch.eye(kinds, width, dtype=torch.float16, device=device).repeat(copies, 1) / 64
    lm_head = hidden.new_zeros(vocabulary, width)
    lm_head[:, :kinds] = logits.T
    order = torch.arange(len(hidden), dtype=torch.int32, device=device)
    select = partial(triton_ops.top_log_probs, hidden, lm_head, order, order)
    for k in (1, 100, MAX_TOP_K):
        name = f"the top {k} of {vocabulary:,} hard logits"
        values, ids = (each.view(copies, kinds, k) for each in select(k)[1:])
        yield Row.check(f"{name}: values", within(values.cpu(), best.values[:, :k].cpu()))
        yield Row.check(f"{name}: wrong ids", Agreement(int((ids != best.indices[:, :k]).sum()), 0))
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        select(100)
        scratch = (torch.cuda.max_memory_allocated(device) - before) / 1e6
        yield Row.check(f"the top 100 of {len(hidden):,} rows: MB of scratch", Agreement(scratch, _MOST_SCRATCH_MB))


def check_log_probs(device: torch.device, family: str) -> Iterator[Row]:
    """Checks a policy's top k, and its reference's values, against transformers."""
    on_gpu = device.type == "cuda"
    # On a GPU, the job is several steps long, and the vocabulary is several slabs wide.
    sizes = REAL_HEADS | {"vocab_size": 9001} if on_gpu else {}
    prompts, responses = tiny.candidates(0, 24, 4, 300, 150) if on_gpu else tiny.candidates(prompts=2, prompt_words=8)
    encode = tiny.make_tokenizer().encode
    job = TeacherWorkload(family, list(map(encode, prompts)), list(map(encode, responses)), top_k=100)
    with tempfile.TemporaryDirectory() as scratch:
        folders = [
            tiny.save(Path(scratch, str(seed)), tiny.make_model(family, False, seed, **sizes)) for seed in (0, 1)
        ]
        load = partial(sidebranch.load, folders[0], reference=folders[1], device=str(device))
        exact, rounded = (
            TeachingBaseline(list(map(Checkpoint, folders)), device, dtype) for dtype in (torch.float32, torch.bfloat16)
        )
        for name, limit in (("float32", None), ("small steps", 64 << 20)):
            found = log_probs_cold(load(dtype="float32", memory_limit=limit), job)
            yield Row.check(f"{family}: {name}", within(as_scores(found), exact.score(job, found)))
        found = log_probs_cold(load(dtype="bfloat16"), job)
        agreement = within_baseline_error(as_scores(found), exact.score(job, found), rounded.score(job, found))
        yield Row.check(f"{family}: bfloat16", agreement)


def measure_log_probs(device: torch.device, kind: str) -> Iterator[Row]:
    """Times the workload of `sidebranch bench` against transformers, and against itself with no top k."""
    shape, pattern, prompts = "Llama-3.1-8B", PATTERNS[kind], 4
    if device.type != "cuda":
        shape, pattern, prompts = "rehearsal", replace(pattern, prompt_tokens=(20, 20), response_tokens=(5, 5)), 1
    checkpoint = Checkpoint(folder := language_model(shape, device))
    job = TeacherWorkload.of(pattern.make(prompts), checkpoint.tokenizer, 100)
    name = f"log_probs, {shape}, {job.description}"
    reward = sidebranch.load(folder, reference="none", device=str(device))
    found = log_probs_cold(reward, job)
    calls = {
        "ours": partial(log_probs_cold, reward, job),
        "k = 0": partial(log_probs_cold, reward, replace(job, top_k=0)),
    }
    calls["k = 0"]()
    rounds = alternate(calls, _ROUNDS)
    ours = rounds.pop("ours")
    reward.release()

    baseline = TeachingBaseline([checkpoint], device, choose_placement(device, "auto", "auto").dtype)
    first = replace(job, prompts=job.prompts[:1], responses=job.responses[:1]), found[:1]
    with Float32Compute():
        exact = baseline.score(*first)
    agreement = within_baseline_error(as_scores(found[:1]), exact, baseline.score(*first))
    yield Row.check(f"{name}, against float32 transformers", agreement)
    yield Row.figure(name, sum(map(len, job.responses)) / median(ours.seconds), "response tokens/s")
    yield Row.figure(name, Comparison(ours, rounds).speed_up().ratio, "x the speed with no top k", 0.9)
    comparison = Comparison(ours, alternate(baseline.strategies(job, found), 1))
    yield Row.figure(name, comparison.speed_up().ratio, "x transformers' best batching")
