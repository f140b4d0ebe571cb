"""A BERT-like encoder's forward pass over one packed step, written once for every family and backend.

`trunk` runs the layers on every token, and stops after the last layer's attention. That layer's output projection and
MLP can then run only for the tokens whose output is requested.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from sidebranch.checkpoints.heads import Head
from sidebranch.checkpoints.tensors import Shapes
from sidebranch.models.layers.attention import DistanceBias
from sidebranch.models.layers.embedding import InputLayer
from sidebranch.models.layers.module import WeightLoader, shapes_of
from sidebranch.models.layers.transformer import PackedLayer
from sidebranch.models.model import Model
from sidebranch_kernels import HeadShape, PackedLayout


@dataclass(frozen=True)
class EncoderArchitecture:
    """An encoder without its weights, as a family describes it."""

    embeddings: InputLayer
    layers: tuple[PackedLayer, ...]  # all of the same sizes
    backbone_prefix: str  # The prefix of the backbone's tensor names in a checkpoint that has a head.
    head_modules: tuple[str, ...]  # The sequence classifier's two linear layers, and any norm between them.
    pad_id: int | None = None  # If set, positions start at pad_id + 1 and skip padding, as in RoBERTa.
    attention_bias: DistanceBias | None = None  # shared by all layers
    head_reads_mean: bool = False  # Otherwise the classifier reads the first token.

    @property
    def vocabulary(self) -> int:
        return self.embeddings.words.entries

    @property
    def hidden(self) -> int:
        return self.embeddings.words.width

    @property
    def intermediate(self) -> int:
        return self.layers[0].intermediate

    @property
    def attention(self) -> HeadShape:
        return self.layers[0].shape

    @property
    def max_length(self) -> int:
        return self.embeddings.max_positions - (0 if self.pad_id is None else self.pad_id + 1)

    def shapes(self) -> Shapes:
        """Returns the shape of every tensor that the forward pass uses, by name."""
        return shapes_of(*self.layers, self.embeddings, *filter(None, [self.attention_bias]))


class Encoder(Model):
    def __init__(
        self,
        name: str,
        architecture: EncoderArchitecture,
        loader: WeightLoader,
        head: Head | None = None,
    ) -> None:
        self.architecture = architecture
        loader = replace(loader, is_float8=False)  # Encoders are too small to gain from FP8.
        self._embeddings = architecture.embeddings.load(loader)
        self._bias = architecture.attention_bias.load(loader).table if architecture.attention_bias else None
        self._layers = [layer.load(loader) for layer in architecture.layers]
        super().__init__(name, self._embeddings.words.weight, loader.ops, head, loader.activation_dtype)

    def trunk(self, tokens: Tensor, positions: Tensor, types: Tensor, layout: PackedLayout) -> tuple[Tensor, Tensor]:
        """Returns the result of the last layer's attention, and that layer's float32 input. Each is [rows, hidden]."""
        residual, hidden = self._embeddings(tokens, positions, types)
        for layer in self._layers:
            attended = layer.attend(hidden, positions, layout, self._bias)
            if layer is not self._layers[-1]:
                residual, hidden = layer.finish(attended, residual)
        return attended, residual

    def finish_layer(self, attended: Tensor, residual: Tensor) -> Tensor:
        """Finishes the last layer for any of the rows that `trunk` returned. Returns [rows, hidden] in float32."""
        return self._layers[-1].finish(attended, residual)[0]

    def classify(self, hidden: Tensor) -> Tensor:
        """Returns the reward head's values in float32: [rows], or [rows, outputs] if it has several outputs."""
        assert self.head is not None
        return self.head.apply(hidden, self.ops.head_linear).squeeze(1)
