"""y += up[a] · down[a] · x, where a is each row's adapter.

In a prefill, long runs of consecutive rows use the same adapter, so each run is multiplied without a gather. In a
decode step the adapters are interleaved, so the rows are gathered into one batched matmul.
"""

from collections.abc import Callable
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from sidebranch_kernels.interface import Lora, RowAdapters

_LONG_RUN = 16


def add_lora(y: Tensor, x: Tensor, lora: Lora, adapters: RowAdapters) -> None:
    if "add" not in adapters.derived:
        adapters.derived["add"] = _plan(adapters.ids, len(lora.down))
    adapters.derived["add"](y, x, lora)


def _plan(ids: Tensor, count: int) -> Callable[[Tensor, Tensor, Lora], None]:
    runs = []
    start = 0
    for adapter, members in groupby(ids.tolist()):
        stop = start + len(list(members))
        runs += [(adapter - 1, slice(start, stop))] if adapter else []
        start = stop
    if len(runs) <= 1 or int(ids.count_nonzero()) >= _LONG_RUN * len(runs):
        return partial(_add_by_runs, runs)
    rows = [(ids == adapter + 1).nonzero()[:, 0] for adapter in range(count)]
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).flatten()
    real = (padded >= 0).nonzero()[:, 0]
    return partial(_add_gathered, padded.clamp(min=0), None if len(real) == len(padded) else real, padded[real])


def _add_by_runs(runs: list[tuple[int, slice]], y: Tensor, x: Tensor, lora: Lora) -> None:
    for adapter, rows in runs:
        y[rows].addmm_(x[rows] @ lora.down[adapter].T, lora.up[adapter].T)


def _add_gathered(padded: Tensor, real: Tensor | None, rows: Tensor, y: Tensor, x: Tensor, lora: Lora) -> None:
    """Adds the updates of all adapters with batched matmuls.

    `padded` lists each adapter's rows, padded to equal length. `real` indexes its entries that are not padding, or is
    None if there is no padding. `rows` holds those entries.
    """
    gathered = x.index_select(0, padded).view(len(lora.down), -1, x.shape[1])
    update = torch.bmm(torch.bmm(gathered, lora.down.mT), lora.up.mT).flatten(0, 1)
    y.index_add_(0, rows, update if real is None else update.index_select(0, real))
