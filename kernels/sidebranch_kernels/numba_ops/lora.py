"""y += up[a] · down[a] · x, where a is each row's adapter.

`x` is [rows, inputs], `down` [adapters, rank, inputs], `up` [adapters, outputs, rank], and `y` [rows, outputs].
"""

import torch
from torch import Tensor

from sidebranch_kernels.interface import Lora, RowAdapters
from sidebranch_kernels.numba_ops import vectors as v
from sidebranch_kernels.numba_ops.blocks import BLOCK, Product, divide_up, multiply
from sidebranch_kernels.numba_ops.launching import Kernel, Team, take_tasks
from sidebranch_kernels.numba_ops.matmul import to_panels
from sidebranch_kernels.numba_ops.rowwise import add
from sidebranch_kernels.numba_ops.vectors import Pointer

_ROWS = 8


@Kernel
def _add_lora(team: Team, tensors: tuple[Pointer, ...], group_count: int, outputs: int, inputs: int, rank: int) -> None:
    y, x, down, up, groups = tensors
    low_panels, panels = divide_up(rank, BLOCK), divide_up(outputs, BLOCK)
    gathered = v.allocate(_ROWS * inputs)
    low = v.allocate(_ROWS * rank)
    sums = v.allocate(_ROWS * BLOCK)
    for task in take_tasks(team, group_count):
        group = groups + task * (2 + _ROWS)
        adapter, count, rows = group[0], group[1], group + 2
        for i in range(count):
            v.copy(gathered + i * inputs, x + rows[i] * inputs, inputs)
        for panel in range(low_panels):
            width = min(BLOCK, rank - panel * BLOCK)
            weight = down + (adapter * low_panels + panel) * inputs * BLOCK
            multiply(Product(sums, gathered, weight, count, inputs, inputs, 1, False, v.as_bytes(x), 0), width)
            for i in range(count):
                v.copy(low + i * rank + panel * BLOCK, sums + i * BLOCK, width)
        for panel in range(panels):
            width = min(BLOCK, outputs - panel * BLOCK)
            weight = up + (adapter * panels + panel) * rank * BLOCK
            multiply(Product(sums, low, weight, count, rank, rank, 1, False, v.as_bytes(x), 0), width)
            for i in range(count):
                add(y + rows[i] * outputs + panel * BLOCK, sums + i * BLOCK, width)


def add_lora(y: Tensor, x: Tensor, lora: Lora, adapters: RowAdapters) -> None:
    if add_lora not in lora.derived:
        lora.derived[add_lora] = [torch.stack(list(map(to_panels, factors))) for factors in (lora.down, lora.up)]
    if add_lora not in adapters.derived:
        adapters.derived[add_lora] = _group_rows(adapters.ids)
    groups = adapters.derived[add_lora]
    _, rank, inputs = lora.down.shape
    _add_lora((y, x, *lora.derived[add_lora], groups), len(groups), y.shape[1], inputs, rank)


def _group_rows(ids: Tensor) -> Tensor:
    """Returns groups of at most _ROWS rows that share an adapter, each as (adapter, count, the rows, padding)."""
    groups = []
    for adapter in range(1, int(ids.max()) + 1):
        rows = (ids == adapter).nonzero()[:, 0].tolist()
        for first in range(0, len(rows), _ROWS):
            members = rows[first : first + _ROWS]
            groups.append([adapter - 1, len(members), *members, *[0] * (_ROWS - len(members))])
    return ids.new_tensor(groups)
