"""Tensor parallelism: one decoder, split over several devices.

    the caller's process                           one child process for each device (a rank)
    Engine → Scheduler → ParallelRunner ── plan ─→ DecoderRunner on a shard ┐ all-reduce, by
                                        ←─ values  DecoderRunner on a shard ┘ gloo or NCCL

The caller's process plans every step, and holds no weights of a split model. It never joins the ranks' process group,
so a trainer's own group, its NCCL settings and its signals stay apart from ours.

The ranks cannot fall out of step. Every rank runs every command, and no command starts before all ranks have finished
the previous one. If a command that has collectives fails on any rank, all the ranks are killed.
"""
