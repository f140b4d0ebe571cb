"""A decoder on transformers' own layers, which run over one packed step with our attention and our KV pool."""

from collections.abc import Collection, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from sidebranch.checkpoints.heads import Head
from sidebranch.errors import ModelError
from sidebranch.models.hosted.hook import run_packed, setting
from sidebranch.models.hosted.layers import ROW_ADAPTERS
from sidebranch.models.hosted.logits import LogitRule
from sidebranch.models.hosted.recurrent import STATES
from sidebranch.models.hosted.survey import AttentionCall, Survey
from sidebranch.models.model import StateShape, TreeDecoder, TrunkInputs
from sidebranch.planning.request import Readout
from sidebranch_kernels import DecodeLayout, KernelSet, LayerKV, RowAdapters, TreeLayout

_VARIES = "runs another number of layers than it did at load; pass --backend transformers"
_ROW_WIDTHS = 48  # An upper estimate of one token's peak activations, in multiples of the hidden size.


class HostedDecoder(TreeDecoder):
    """A decoder on transformers' layers. `trunk` runs all of them to the end, so the residual it returns is empty."""

    def __init__(
        self,
        name: str,
        backbone: Any,
        found: Survey,
        ops: KernelSet,
        readouts: Collection[Readout],
        head: Head | None,
        logits: LogitRule | None,
        state_shapes: Sequence[StateShape] = (),
    ) -> None:
        super().__init__(name, backbone.get_input_embeddings().weight, ops, head)
        self.backbone = backbone
        self.calls = found.calls
        self.reads_back = found.reads_back
        self._logits = logits
        self.kv_shapes = list({call.kv_layer: call.shape for call in found.calls}.values())
        self.head_shapes = {call.shape for call in found.calls}
        self.state_shapes = state_shapes
        self.kv_dtype = self.dtype
        self.row_width = _ROW_WIDTHS * self.hidden + 3 * max(shape.qkv_width for shape in self.head_shapes)
        self.lm_head = logits.table if logits and any(readout.uses_logits for readout in readouts) else None
        self.logit_cap = logits.cap if logits else None
        self._packed_lm_head = ops.pack_weight(logits.table) if logits and Readout.NEXT_TOKEN in readouts else None

    def trunk(self, inputs: TrunkInputs, kv: Sequence[LayerKV]) -> tuple[Tensor, Tensor]:
        calls = iter(self.calls)

        def attend(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
            if (call := next(calls, None)) is None:
                raise ModelError(f"{self.name}: {_VARIES}")
            return self._attend(call, q, k, v, kv[call.kv_layer], inputs)

        with setting(ROW_ADAPTERS, inputs.adapters), setting(STATES, inputs.states):
            hidden = run_packed(self.backbone, inputs.tokens, inputs.positions, attend)
        if next(calls, None):
            raise ModelError(f"{self.name}: {_VARIES}")
        return hidden, hidden[:, :0]

    def finish_rows(
        self,
        q: Tensor,
        residual: Tensor,
        rows: Tensor,
        layout: TreeLayout,
        adapters: RowAdapters | None,
        kv: Sequence[LayerKV],
    ) -> tuple[Tensor, Tensor]:
        return q.index_select(0, rows), residual[: len(rows)]

    def final_hidden(self, update: Tensor, residual: Tensor) -> Tensor:
        return update

    def lm_head_input(self, hidden: Tensor) -> Tensor:
        assert self._logits is not None
        return self._logits.features(hidden)

    def decode(self, inputs: TrunkInputs, kv: Sequence[LayerKV]) -> tuple[Tensor, Tensor, Tensor]:
        assert self._logits is not None
        assert self._packed_lm_head is not None
        hidden, residual = self.trunk(inputs, kv)
        return (
            self._logits.capped(self.ops.linear(self._logits.features(hidden), self._packed_lm_head)),
            hidden,
            residual,
        )

    def read_head(self, update: Tensor, residual: Tensor, rows: Tensor) -> Tensor:
        assert self.head is not None
        return self.head.apply(update.index_select(0, rows).float()).squeeze(1)

    def _attend(self, call: AttentionCall, q: Tensor, k: Tensor, v: Tensor, kv: LayerKV, inputs: TrunkInputs) -> Tensor:
        """Writes one layer's KV and computes its attention.

        A layer that shares an earlier layer's KV writes it again, because the layers in between have overwritten the
        scratch slots, which hold the KV that is not cached.
        """
        dtype = q.dtype
        rows = kv.rows(inputs.write_slots).long()
        width = call.shape.head_dim
        q = q if abs(call.query_scale - 1) < 1e-9 else q * call.query_scale
        q, k, v = (x if x.shape[2] == width else F.pad(x, (0, width - x.shape[2])) for x in (q, k, v))
        kv.keys.index_copy_(0, rows, k.to(self.dtype))
        kv.values.index_copy_(0, rows, v.to(self.dtype))
        q = q.to(self.dtype).contiguous()
        options = (call.window, call.soft_cap, call.sinks)
        if isinstance(inputs.layout, DecodeLayout):
            attended = self.ops.decode_attention(q, kv, inputs.layout, *options)
        else:
            attended = self.ops.tree_attention(q, kv, inputs.layout, *options)
        return attended[:, :, : call.value_dim].to(dtype).contiguous()
