"""Draws one token for each row of logits, [rows, vocabulary].

`torch_ops/sample.py` describes the method, and draws the same tokens.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch_kernels.interface import SAMPLING_BLOCK, SamplingRule
from sidebranch_kernels.numba_ops import vectors as v
from sidebranch_kernels.numba_ops.functions import LOG2_E, exp2
from sidebranch_kernels.numba_ops.launching import Kernel, Team, take_tasks
from sidebranch_kernels.numba_ops.vectors import LANES, Pointer, inline, jit
from sidebranch_kernels.torch_ops.sample import mix, penalise

_mix = inline(mix)


@jit
def _gumbel(key: int, index: int) -> float:
    return -math.log(-math.log(((_mix(_mix(key) + index * 0x9E3779B9) >> 9) + 0.5) * 2.0**-23))


@jit
def _draw(logits: Pointer, peaks: Pointer, size: int, sharpness: float, floor: float, key: int) -> tuple[int, float]:
    """Draws from the softmax of the logits above `floor`. Returns the token, and the log-sum-exp of those logits."""
    best = top = -math.inf
    total = 0.0
    token = 0
    for start in range(0, size, SAMPLING_BLOCK):
        peak = peaks[start // SAMPLING_BLOCK]
        if peak <= floor:
            continue
        mass = v.zeros()
        for first in range(start, start + SAMPLING_BLOCK, LANES):
            x = v.load(logits + first)
            mass += exp2(v.where(floor < x, (x - peak) * (sharpness * LOG2_E), -math.inf))
        log_mass = peak * sharpness + math.log(v.sum_of_lanes(mass))
        total = total * math.exp(top - log_mass) + 1 if log_mass > top else total + math.exp(log_mass - top)
        top = max(top, log_mass)
        noisy = log_mass + _gumbel(key, start // SAMPLING_BLOCK)
        if noisy > best:
            best, token = noisy, start
    best = -math.inf
    for candidate in range(token, token + SAMPLING_BLOCK):
        noisy = logits[candidate] * sharpness + _gumbel(key + 1, candidate) if logits[candidate] > floor else -math.inf
        if noisy > best:
            best, token = noisy, candidate
    return token, top + math.log(total)


@Kernel
def _sample(team: Team, tensors: tuple[Pointer, ...], rows: int, size: int, temperature: float, top_p: float) -> None:
    tokens, all_logits, all_peaks, highest, keys = tensors
    for row in take_tasks(team, rows):
        logits, peaks, key = all_logits + row * size, all_peaks + row * size // SAMPLING_BLOCK, keys[row]
        peak = peaks[highest[row]]
        if not math.isfinite(peak):
            token = -1
        elif not temperature:
            token = highest[row] * SAMPLING_BLOCK
            while logits[token] != peak:
                token += 1
        else:
            token, total = _draw(logits, peaks, size, 1 / temperature, -math.inf, key)
            while top_p < 1 and logits[token] < peak:
                key += 2
                likelier, above = _draw(logits, peaks, size, 1 / temperature, logits[token], key)
                if not above - total >= math.log(top_p):
                    break
                token = likelier
        tokens[row] = token


def sample(logits: Tensor, rule: SamplingRule, keys: Tensor, seen: Tensor | None, batch_indices: Tensor) -> Tensor:
    logits = penalise(logits, rule, seen, batch_indices)
    if padding := -logits.shape[1] % SAMPLING_BLOCK:
        logits = F.pad(logits, (0, padding), value=-math.inf)
    peaks = logits.unflatten(1, (-1, SAMPLING_BLOCK)).amax(2)  # [rows, blocks]; NaN counts as the largest
    tokens = logits.new_empty(len(logits), dtype=torch.int32)
    tensors = tokens, logits.contiguous(), peaks, peaks.argmax(1).int(), keys.int().contiguous()
    _sample(tensors, *logits.shape, float(rule.temperature), float(rule.top_p))
    return tokens
