"""A script with no `__main__` guard. It has its own process group, scores, forks, and waits to be killed."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist

import sidebranch

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
group = dist.group.WORLD
environment = dict(os.environ)
reward = sidebranch.load(sys.argv[1], device="cpu", tensor_parallel=2)
scores = reward.score("river?", ["yes", "no"]).tolist()
dist.all_reduce(ones := torch.ones(1))
assert (dist.group.WORLD, dist.get_world_size(), ones.item()) == (group, 1, 1)
assert all(os.environ[name] == environment[name] for name in environment)
if (fork := os.fork()) != 0:  # The fork keeps the ranks' connections open after this process has died.
    print(json.dumps([scores, fork]), flush=True)
time.sleep(120)
