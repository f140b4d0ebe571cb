"""Races a job beside vLLM, eager and compiled, with cold caches. Our times run from text, and vLLM's from token ids.

One classifier serves vLLM for every job. Its head has the scalar head's row, the LM head's rows for a judge's choices,
and the process head's rows. So vLLM generates nothing, and can use its prefix cache throughout.
"""

import json
import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager
from ctypes.util import find_library
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

import sidebranch
from bench.models import MODEL
from sidebranch.benchmark.tolerances import within, within_baseline_error
from sidebranch.benchmark.workloads import Workload
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.rewards.judging.choices import YES_OR_NO
from testing import tiny

ROOT = Path(__file__).parents[1]
MODES = ("eager", "compiled")
_SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}
SCALAR, CHOICES, PROCESS = 0, slice(1, 5), slice(5, 7)  # the outputs of vLLM's head


class Vllm:
    """A classifier on vLLM. It is suspended between calls, since its idle threads spin and would slow the others."""

    def __init__(self, folder, dtype, mode, block_size):
        python = subprocess.check_output([ROOT / "tools/install-vllm"], text=True).strip()
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[: torch.get_num_threads()]))
        allocator = find_library("tcmalloc_minimal")
        assert allocator, "vLLM is slower without tcmalloc; on Debian, install libtcmalloc-minimal4"
        self._process = subprocess.Popen(
            [python, "-P", ROOT / "bench/vllm_worker.py", folder, dtype, mode, str(block_size)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | _SETTINGS | {"VLLM_CPU_OMP_THREADS_BIND": cores, "LD_PRELOAD": allocator},
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def clear_cache(self):
        assert self._ask(None), "vLLM kept its prefix cache"

    def classify(self, sequences):
        """Returns the head's outputs at each sequence's last token, as [sequences, outputs]."""
        return np.array(self._ask(sequences))

    def _ask(self, message):
        os.killpg(self._process.pid, signal.SIGCONT)
        print(json.dumps(message), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        assert reply, "vLLM stopped; its log is in the captured output"
        os.killpg(self._process.pid, signal.SIGSTOP)
        return json.loads(reply)


def save_models(folder, scalar_model):
    torch.manual_seed(0)
    tokenizer = Checkpoint(MODEL).tokenizer
    process = AutoModelForTokenClassification.from_pretrained(MODEL)
    torch.nn.init.zeros_(process.score.bias)  # The head that vLLM gets has none.
    joint = AutoModelForSequenceClassification.from_pretrained(scalar_model)
    choices = [token for text in YES_OR_NO for token in tokenizer.encode(text, add_special_tokens=False)]
    rows = torch.cat([joint.score.weight, joint.model.embed_tokens.weight[choices], process.score.weight])
    joint.score.weight, joint.config.num_labels = torch.nn.Parameter(rows), len(rows)
    saved = {
        name: tiny.save(folder / name, model, tokenizer) for name, model in [("joint", joint), ("process", process)]
    }
    return SimpleNamespace(scalar=scalar_model, **saved)


@contextmanager
def start_engines(models, dtype, block_size):
    start = partial(Vllm, models.joint, dtype, block_size=block_size)
    with ExitStack() as stack:
        started = {f"vLLM {mode}": stack.enter_context(start(mode)) for mode in MODES}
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


def race_beside_vllm(name, job, dtype, engines, race, target):
    """`job` has a recipe, a function that scores with its reward, and one that gets the same scores from vLLM."""
    keys, ours, theirs = job
    reward, scores, peer_scores = sidebranch.load(keys, device="cpu", dtype=dtype), [], []
    reward.score("Warm up.", ["Yes.", "No."])

    def run_peer(engine):
        peer_scores.append(theirs(engine))

    def clear_caches():
        for each in (*engines.values(), reward):
            each.clear_cache()

    clear_caches()
    contestant = SimpleNamespace(score=lambda *_, **__: scores.append(ours(reward)), clear_cache=clear_caches)
    race.run(contestant, Workload("", [], []), {mode: partial(run_peer, engine) for mode, engine in engines.items()})
    if dtype == "float32":
        agreement = within(peer_scores, scores[0])
    else:
        exact = ours(sidebranch.load(keys, device="cpu"))
        assert np.corrcoef([exact, *peer_scores])[0].min() > 0.9, "vLLM's scores are not those of this model"
        agreement = within_baseline_error(scores, exact, peer_scores)
    # If a check fails, these show whether it was one mode of vLLM, or one of our rounds, that strayed.
    runs = {mode: peer_scores[index :: len(engines)] for index, mode in enumerate(engines)} | {"our rounds": scores}
    differences = ", ".join(f"{who} {within(each, scores[0]).difference:.1e}" for who, each in runs.items())
    race.report(f"{name}, {dtype}: {len(scores[0])} scores; from our first round, {differences}")
    agreement.require()
    race.judge((engines, target))
