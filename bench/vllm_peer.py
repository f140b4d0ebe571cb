"""vLLM's CPU build as a peer. It runs in the environment that tools/install-vllm makes."""

import json
import os
import signal
import subprocess
from ctypes.util import find_library
from pathlib import Path

import numpy as np
import torch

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
