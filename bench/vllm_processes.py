"""Starts vLLM's engine, or its HTTP server, in the environment that tools/install-vllm makes."""

import json
import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from ctypes.util import find_library
from pathlib import Path
from typing import NamedTuple

import numpy as np
import requests
import torch

from testing.servers import Server

ROOT = Path(__file__).parents[1]
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",  # A server would otherwise drop its connections each time it resumes.
    "HF_HUB_OFFLINE": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}
_MOST_START_SECONDS = 900


class Setting(NamedTuple):
    mode: str  # eager or compiled
    block_size: int

    def __str__(self):
        return f"vLLM {self.mode}, blocks of {self.block_size}"


def each_setting(config):
    """Returns each mode with each block size that pytest was given."""
    sizes = config.getoption("--vllm-block-size") or [32]
    return [Setting(mode, size) for size in sizes for mode in ("eager", "compiled")]


class _Process:
    """vLLM's processes. They are suspended between calls, since their idle threads spin and would slow the others."""

    def __init__(self, arguments, **pipes):
        python = subprocess.check_output([ROOT / "tools/install-vllm"], text=True).strip()
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[: torch.get_num_threads()]))
        allocator = find_library("tcmalloc_minimal")
        assert allocator, "vLLM is slower without tcmalloc; on Debian, install libtcmalloc-minimal4"
        self._process = subprocess.Popen(
            [python, "-P", *map(str, arguments)],
            text=True,
            env=os.environ | _ENVIRONMENT | {"VLLM_CPU_OMP_THREADS_BIND": cores, "LD_PRELOAD": allocator},
            start_new_session=True,
            **pipes,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._signal(signal.SIGKILL)
        self._process.communicate()

    @contextmanager
    def awake(self):
        self._signal(signal.SIGCONT)
        try:
            yield
        finally:
            self._signal(signal.SIGSTOP)

    def _signal(self, number):
        with suppress(ProcessLookupError):  # If vLLM has stopped by itself, the call that needs it says so.
            os.killpg(self._process.pid, number)


class VllmEngine(_Process):
    """vLLM's offline engine. Its `task` is "classify" or "log_probs", and it has only that method."""

    def __init__(self, model, dtype, task, setting):
        arguments = [ROOT / "bench/vllm_worker.py", model, dtype, task, *setting]
        super().__init__(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.setting = setting

    def clear_cache(self):
        assert self._ask(None), "vLLM kept its prefix cache"

    def classify(self, sequences):
        """Returns the head's outputs at each sequence's last token, as [sequences, outputs]."""
        return np.array(self._ask({"sequences": sequences}))

    def log_probs(self, sequences, starts, top_k):
        """Returns the lists `values`, `top_ids` and `top_values`, with a row for each token from each start on."""
        return self._ask({"sequences": sequences, "starts": starts, "top_k": top_k})

    def _ask(self, message):
        with self.awake():
            print(json.dumps(message), file=self._process.stdin, flush=True)
            reply = self._process.stdout.readline()
        assert reply, "vLLM stopped; its log is in the captured output"
        return json.loads(reply)


class VllmServer(_Process, Server):
    """vLLM's HTTP server on loopback, with more `flags` for its task. It answers at `url` only inside `awake()`."""

    def __init__(self, model, dtype, setting, *flags):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        Server.__init__(self, f"http://127.0.0.1:{port}")
        # `vllm serve` fails on this build, since it looks up a package named vllm. This module starts the same server.
        arguments = ["-m", "vllm.entrypoints.launchers.api_server.entry", "--model", model]
        arguments += ["--host", "127.0.0.1", "--port", port]
        arguments += ["--dtype", dtype, "--block-size", setting.block_size, "--enable-prefix-caching"]
        arguments += ["--enforce-eager"] if setting.mode == "eager" else []
        _Process.__init__(self, [*arguments, "--disable-uvicorn-access-log", *flags])

    def wait_until_ready(self):
        deadline = time.monotonic() + _MOST_START_SECONDS
        with self.awake():
            while not self._is_ready():
                assert self._process.poll() is None, "vLLM stopped; its log is in the captured output"
                assert time.monotonic() < deadline, f"vLLM's server did not start in {_MOST_START_SECONDS} s"
                time.sleep(0.5)

    def _is_ready(self):
        try:
            return self.ask("/health").ok
        except requests.ConnectionError:
            return False


@contextmanager
def vllm_server(model, dtype, setting, *flags):
    """Yields a `VllmServer` that has started."""
    with VllmServer(model, dtype, setting, *flags) as server:
        server.wait_until_ready()
        yield server


@contextmanager
def engines_for_each_setting(model, dtype, task, config):
    """Yields an engine for each mode and each block size, by name. Each starts up until its first call returns."""
    settings = each_setting(config)
    with ExitStack() as stack:
        yield {str(setting): stack.enter_context(VllmEngine(model, dtype, task, setting)) for setting in settings}
