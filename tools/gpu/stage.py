"""Runs one job, and writes each row as it comes. On the CPU, every job is a rehearsal at tiny sizes."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from importlib import import_module

import torch

from gpu.jobs import JOBS, Job
from gpu.results import Row


def run(job: Job, device: torch.device) -> Iterator[Row]:
    module, function = job.function.split(".")
    torch.manual_seed(0)
    yield from getattr(import_module(f"gpu.{module}"), function)(device, *job.arguments)


if __name__ == "__main__":
    name, path, device = sys.argv[1:]
    with open(path, "w") as results:
        for row in run(next(job for job in JOBS if job.name == name), torch.device(device)):
            print(json.dumps(asdict(row)), file=results, flush=True)
