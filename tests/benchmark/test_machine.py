import time
from types import SimpleNamespace

import pynvml

from sidebranch.benchmark import machine


def test_nvml_figures_are_summed_up_and_those_that_it_lacks_are_absent(monkeypatch):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    gpu = SimpleNamespace(used=1, energy=5000, reasons=pynvml.nvmlClocksEventReasonGpuIdle, reads=0)

    def memory(_):
        gpu.reads += 1
        return SimpleNamespace(used=gpu.used)

    for name, reading in {
        **{"MemoryInfo": memory, "UtilizationRates": unsupported, "ClockInfo": unsupported},
        **{"PowerUsage": lambda _: 350_000, "TotalEnergyConsumption": lambda handle: handle.energy},
        "CurrentClocksEventReasons": lambda handle: handle.reasons,
    }.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", reading)
    with machine.watching(gpu) as figures:
        gpu.used, gpu.reasons = 9, pynvml.nvmlClocksEventReasonSwPowerCap
        while gpu.reads < 4:
            time.sleep(0.01)
        gpu.used, gpu.energy, gpu.reasons = 2, 12_000, 0
    assert figures == {"peak_memory_bytes": 9, "watts": 350, "joules": 7, "throttled_by": ["power cap"]}
