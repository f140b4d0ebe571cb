"""Commands that tests run inside a rank's process, to look at it or to make it fail."""

import gc
import os
import re
import signal
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

import sidebranch
from sidebranch.models.hosted.experts import find_fused_experts
from sidebranch.runtime import decoder_runner
from sidebranch.runtime.offloading import tensors_of
from sidebranch.runtime.parallel import rank as rank_module

_FAULTS = {
    "memory": lambda: _raise(torch.OutOfMemoryError("CUDA out of memory")),
    "bug": lambda: _raise(RuntimeError("a kernel failed")),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "ctrl-c": lambda: os.kill(os.getppid(), signal.SIGINT),
}


def _raise(error):
    raise error


def _before(owner, name, action):
    """Runs `action` once, before the next call of a method."""
    method = getattr(owner, name)

    def wrapper(*arguments):
        setattr(owner, name, method)
        action()
        return method(*arguments)

    setattr(owner, name, wrapper)


def fail_between_layers(fault, rank):
    """Makes rank 1 fail once in mid-step, while the other ranks wait for it in an all-reduce."""
    if dist.get_rank() == 1:
        _before(rank._runners[0].model._layers[1].attention, "attend", _FAULTS[fault])


def fail_to_grow_pools(rank):
    if dist.get_rank() == 1:
        _before(rank._runners[0].pools, "grow", _FAULTS["memory"])


def miscount_all_reduces(rank):
    """Makes rank 1 report an all-reduce that the others did not launch, which NCCL would not notice."""
    if dist.get_rank() == 1:
        _before(rank._runners[0], "run", lambda: rank._reduced_sizes.append(1))


def pad_like_graphs(rank):
    """Makes the rank pad its recurring steps as CUDA graphs do. A replay runs the captured work again."""
    rank_module.cuda_capture = lambda: lambda work: work


def has_replayed(rank):
    return any(graphed.has_replayed for graphed in rank._streams.graphs.values())


def expect_a_full_pool(rank):
    """Leaves rank 0 as it is after a growth of the pools that succeeded there, and failed on another rank."""
    if dist.get_rank() == 0:
        rank._runners[0]._last_need = 1 << 20, 0


def threshold_once_tuned(thresholds, rank):
    """Returns the rank's threshold for long runs, if the ranks' GPUs were tuned to these."""
    runner = rank._runners[0]
    with patch.object(decoder_runner, "long_run_threshold", return_value=thresholds[dist.get_rank()]):
        runner.read_tilings()
    return runner._long_run_threshold


def watch_last_layer(rank):
    """Notes the dtype of the residual that leaves a hosted model's last layer. Returns its numbers of fused experts."""
    backbone = rank._runners[-1].model.backbone
    backbone.layers[-1].register_forward_hook(lambda _, __, output: setattr(rank, "residual_dtype", output.dtype))
    return find_fused_experts(backbone)


def limit_free_memory(free_bytes, rank):
    rank._runners[-1].free_bytes = lambda: free_bytes[dist.get_rank()]


def spoil_logits(rank):
    """Makes every rank but rank 0 prefer other tokens."""
    model = rank._runners[-1].model
    decode = model.decode

    def spoiled(*arguments):
        logits, update, residual = decode(*arguments)
        return -logits, update, residual

    if dist.get_rank():
        model.decode = spoiled


def last_model_name(rank):
    return rank._runners[-1].name


def budget_and_pool_bytes(rank):
    return rank._runners[-1].budget, rank._runners[-1].pools.nbytes


def _resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def reset_peak(rank):
    """Returns the resident bytes, from which Linux now counts the peak again."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    return _resident_bytes("VmRSS")


def _weight_bytes(model):
    tensors = list(tensors_of(model, set()))
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors if not each.is_mkldnn}
    return sum(each.nbytes() for each in storages.values()) + sum(each.nbytes for each in tensors if each.is_mkldnn)


def weights_and_peak(rank):
    return _weight_bytes(rank._runners[-1].model), _resident_bytes("VmHWM")


def weights_and_peak_unsplit(small, folder, rank):
    """Loads a model whole on rank 0, after a small one that makes the imports. Returns its bytes and peak."""
    if dist.get_rank():
        return None
    sidebranch.load(small, device="cpu")
    before = reset_peak(rank)
    [runner] = sidebranch.load(folder, device="cpu").engine.runners
    return _weight_bytes(runner.model), _resident_bytes("VmHWM") - before
