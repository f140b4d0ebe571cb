"""Describes the hardware and software that a measurement ran on, and samples a GPU's counters through NVML."""

import platform
import re
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from importlib.metadata import PackageNotFoundError, version
from operator import or_
from pathlib import Path
from statistics import median
from typing import Any

import pynvml
import torch

from sidebranch.runtime.placement import Placement

_PERIOD = 0.05  # seconds between samples
_THROTTLES = {
    "power cap": pynvml.nvmlClocksEventReasonSwPowerCap,
    "power brake": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
    "heat": pynvml.nvmlClocksEventReasonSwThermalSlowdown | pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "hardware slowdown": pynvml.nvmlClocksEventReasonHwSlowdown,
}
_Summary = Callable[[list[int]], Any]
# Each figure has a function that takes one reading, and one that summarises all the readings.
_FIGURES: dict[str, tuple[Callable[[Any], int], _Summary]] = {
    "peak_memory_bytes": (lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used, max),
    "utilisation_percent": (lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu, median),
    "watts": (lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu), lambda values: median(values) / 1000),
    "clock_mhz": (lambda gpu: pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_SM), median),
    "memory_clock_mhz": (lambda gpu: pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_MEM), median),
    "joules": (
        lambda gpu: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu),
        lambda values: (values[-1] - values[0]) / 1000,
    ),
    "throttled_by": (
        lambda gpu: pynvml.nvmlDeviceGetCurrentClocksEventReasons(gpu),
        lambda values: [name for name, bits in _THROTTLES.items() if reduce(or_, values) & bits],
    ),
}


def describe_machine(placement: Placement) -> dict[str, Any]:
    """Returns the "versions" and "hardware" of the bench JSON."""
    versions = {"python": platform.python_version()}
    for name in ("sidebranch", "torch", "triton", "transformers", "tokenizers"):
        with suppress(PackageNotFoundError):  # A checkout runs without being installed.
            versions[name] = version(name)
    hardware: dict[str, Any] = {"cpu": platform.processor() or platform.machine(), "threads": torch.get_num_threads()}
    with suppress(OSError, IndexError):
        hardware["cpu"] = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    hardware["cpu_instructions"] = torch.backends.cpu.get_cpu_capability()
    if placement.device.type == "cuda":
        hardware["gpu"] = torch.cuda.get_device_name(placement.device)
        versions["cuda"] = str(torch.version.cuda)
        if find_gpu(placement.device) is not None:
            versions["driver"] = pynvml.nvmlSystemGetDriverVersion()
    return {"versions": versions, "hardware": hardware}


def describe_placement(placement: Placement) -> str:
    on_gpu = placement.device.type == "cuda"
    where = torch.cuda.get_device_name(placement.device) if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    return f"{where}, {placement.dtype_name}, {placement.backend} backend"


def find_gpu(device: torch.device) -> Any:
    """Returns the GPU's NVML handle, or None. The lookup is by UUID, since NVML ignores CUDA_VISIBLE_DEVICES."""
    if device.type != "cuda":
        return None
    try:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
    except pynvml.NVMLError as error:
        warnings.warn(f"NVML does not report on {device}: {error}", stacklevel=1)
        return None


@contextmanager
def watching(gpu: Any) -> Iterator[dict[str, Any]]:
    """Samples NVML during the block, and fills the yielded dict when the block ends.

    The figures cover the whole GPU, other processes included. A figure that NVML does not give is left out.
    """
    figures: dict[str, Any] = {}
    if gpu is None:
        yield figures
        return
    readings: dict[str, list[int]] = defaultdict(list)
    finished = threading.Event()

    def read() -> None:
        for name, (reading, _) in _FIGURES.items():
            with suppress(pynvml.NVMLError):
                value = reading(gpu)
                readings[name].append(value)

    def watch() -> None:
        while not finished.wait(_PERIOD):
            read()

    read()
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield figures
    finally:
        finished.set()
        watcher.join()
    read()
    figures |= {name: _FIGURES[name][1](values) for name, values in readings.items()}
