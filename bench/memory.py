"""Measures this process's resident memory, on Linux."""

import re
from pathlib import Path


def peak_growth(work):
    """Returns the work's result, and how many megabytes the peak during it lay above the memory before it."""
    Path("/proc/self/clear_refs").write_text("5")  # Reset VmHWM, the peak.
    before = _megabytes("VmRSS")
    return work(), _megabytes("VmHWM") - before


def _megabytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
