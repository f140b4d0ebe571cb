"""MPNet is a RoBERTa with no token types, whose attention has a learned bias for each bucket of distances."""

from dataclasses import dataclass
from typing import Any

import torch

from sidebranch.checkpoints.tensors import Shapes
from sidebranch.models.encoder import EncoderArchitecture
from sidebranch.models.families import bert
from sidebranch.models.layers.attention import DistanceBias
from sidebranch.models.layers.module import WeightLoader

_REACH = 128  # The bias is the same at any greater distance.


@dataclass
class BucketedBias(DistanceBias):
    buckets: int
    heads: int

    def shapes(self) -> Shapes:
        return {"encoder.relative_attention_bias.weight": (self.buckets, self.heads)}

    def read_weights(self, loader: WeightLoader) -> None:
        from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

        by_bucket = loader.read(*self.shapes(), dtype=torch.float32)
        buckets = MPNetEncoder.relative_position_bucket(torch.arange(-_REACH, _REACH + 1, device="cpu"))
        self.table = by_bucket[buckets.to(loader.device)].T.contiguous()


def describe(config: Any) -> EncoderArchitecture:
    buckets = config.relative_attention_num_buckets
    return EncoderArchitecture(
        embeddings=bert.embeddings(config, token_types=0),
        layers=bert.layers(config, qkv=("attn.q", "attn.k", "attn.v"), output="attn.o", norm="LayerNorm"),
        backbone_prefix="mpnet.",
        head_modules=("classifier.dense", "classifier.out_proj"),
        pad_id=1,  # transformers hard-codes this id, whatever the config says.
        attention_bias=BucketedBias(buckets, config.num_attention_heads) if buckets else None,
    )
