"""Tables that are looked up by token, position or token type."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from sidebranch.checkpoints.tensors import Shapes
from sidebranch.models.layers.module import Module, WeightLoader
from sidebranch.models.layers.norms import LayerNorm


@dataclass
class Embedding(Module):
    name: str
    entries: int
    width: int

    def shapes(self) -> Shapes:
        return {f"{self.name}.weight": (self.entries, self.width)}

    def read_weights(self, loader: WeightLoader) -> None:
        self.weight = loader.read_matrix(*self.shapes())
        self._dtype = loader.activation_dtype

    def __call__(self, ids: Tensor) -> Tensor:
        """Maps [rows] to [rows, width]."""
        return self.weight.index_select(0, ids).to(self._dtype)


@dataclass
class ScaledEmbedding(Embedding):
    """Scales the looked-up rows, in float32. The table itself stays unscaled, since a tied LM head reads it too."""

    scale: float

    def __call__(self, ids: Tensor) -> Tensor:
        return super().__call__(ids).float().mul_(self.scale)


class InputLayer(Module, ABC):
    """The interface of an encoder's embedding layer."""

    words: Embedding
    max_positions: int

    @abstractmethod
    def __call__(self, tokens: Tensor, positions: Tensor, types: Tensor) -> tuple[Tensor, Tensor]:
        """Embeds token ids, positions and token types, each [rows].

        Returns [rows, width] twice: in float32 as the residual, and in the dtype that the first layer takes.
        """


@dataclass
class EncoderEmbeddings(InputLayer):
    """Sums the token, position and token type embeddings, and applies a layer norm."""

    words: Embedding
    positions: Embedding
    token_types: Embedding | None
    norm: LayerNorm

    def __post_init__(self) -> None:
        self.max_positions = self.positions.entries

    def __call__(self, tokens: Tensor, positions: Tensor, types: Tensor) -> tuple[Tensor, Tensor]:
        words = self.words(tokens).float()
        if self.token_types:
            words += self.token_types(types)
        return self.norm(words, self.positions(positions))
