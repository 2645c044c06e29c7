"""T5's encoder. In FLAN-T5 small, the residual stream reaches 1e5, beyond float16."""

from __future__ import annotations

import bisect
import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import staged.numpy as snp
from staged import nn
from staged.models.checkpoints import Checkpoint, Layout, Tensors
from staged.models.layers import ACTIVATIONS, linear, token_shape
from staged.precision.scopes import named_scope

_END_OF_SEQUENCE = 1
#: What each `feed_forward_proj` means: whether there is a gate, and the activation.
_FEED_FORWARDS = {
    **{name: (False, name) for name in ACTIVATIONS},
    **{f"gated-{name}": (True, name) for name in ACTIVATIONS},
    "gated-gelu": (True, "gelu_new"),
}


@dataclass(frozen=True)
class T5Encoder:
    """A T5 encoder. The fields are the keys of `config.json`, with FLAN-T5 small's values."""

    vocab_size: int = 32128
    num_layers: int = 8
    num_heads: int = 6
    d_model: int = 512
    d_kv: int = 64
    d_ff: int = 1024
    is_gated_act: bool = True
    dense_act_fn: str = "gelu_new"
    layer_norm_epsilon: float = 1e-6
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128

    LAYOUT = Layout(
        landmark="encoder.final_layer_norm.weight",
        base="transformer.",
        unneeded=r"(decoder|lm_head|classification_head|classifier|qa_outputs)\.",
        ties={"shared.weight": "encoder.embed_tokens.weight"},
    )

    def configured(self, checkpoint: Checkpoint) -> T5Encoder:
        config = checkpoint.config
        config.require(model_type="t5", is_decoder=False)
        # The first T5s were saved before there was a choice of feed-forward layer.
        is_plain = checkpoint.rows("encoder.block.0.layer.1.DenseReluDense.wi.weight")
        usual = "relu" if is_plain else "gated-gelu"
        gated, activation = _FEED_FORWARDS[
            config.choice("feed_forward_proj", usual, _FEED_FORWARDS)
        ]
        config.choice("dense_act_fn", activation, ACTIVATIONS)
        network: T5Encoder = config.applied_to(
            replace(self, is_gated_act=gated, dense_act_fn=activation),
            num_layers="num_hidden_layers",
            num_heads="num_attention_heads",
            d_model="hidden_size",
            d_kv="head_dim",
        )
        buckets = network.relative_attention_num_buckets
        if not 0 < buckets // 4 < network.relative_attention_max_distance:
            wanted = "at least 4, and below 4 times relative_attention_max_distance"
            raise config.refusal("relative_attention_num_buckets", buckets, wanted)
        return network

    def _bucket(self, distance: int) -> int:
        """Near distances have a bucket each, and far ones share."""
        side = self.relative_attention_num_buckets // 2
        if distance < (near := side // 2):
            return distance
        # Rounded to float32 as in transformers, which decides the bucket at an exact boundary.
        log = np.float32(math.log(np.float32(distance) / near))
        growth = log / math.log(self.relative_attention_max_distance / near)
        return min(near + int(growth * (side - near)), side - 1)

    def _bias(self, table: Any, length: int) -> Any:
        """Each head's entry of `table` for each pair of positions: [heads, length, length]."""
        side = self.relative_attention_num_buckets // 2
        distances = range(self.relative_attention_max_distance + 1)
        firsts = [bisect.bisect_left(distances, n, key=self._bucket) for n in range(1, side)]
        offsets, positions = snp.arange(1 - length, length), snp.arange(length)
        buckets = (offsets > 0) * side + (abs(offsets)[:, None] >= snp.asarray(firsts)).sum(1)
        by_offset = snp.take(snp.transpose(table), buckets, 1)
        return snp.take(by_offset, positions - positions[:, None] + (length - 1), 1)

    def apply(self, params: Any, input_ids: Any, attention_mask: Any) -> Any:
        """The last hidden state [N, T, width], for ids and a mask of 1s and 0s, both [N, T]."""
        shape, heads = token_shape(input_ids, attention_mask), (self.num_heads, self.d_kv)
        normed = functools.partial(nn.rms_norm, epsilon=self.layer_norm_epsilon)
        activation = ACTIVATIONS[self.dense_act_fn]
        x = snp.take(params["words"], input_ids, 0)
        bias = self._bias(params["distances"], shape[1])
        mask = snp.not_equal(attention_mask, 0)[:, None, None, :]
        for number, layer in enumerate(params["layers"]):
            with named_scope(f"layer{number}/attention"):
                y = normed(x, layer["attention_norm"])
                q, k, v = (linear(layer[n], y).reshape(*shape, *heads) for n in "qkv")
                y = nn.dot_product_attention(q, k, v, bias, mask, scale=1.0)
                x = linear(layer["o"], y.reshape(*shape, math.prod(heads))) + x
            with named_scope(f"layer{number}/mlp"):
                y = normed(x, layer["norm"])
                if self.is_gated_act:
                    y = activation(linear(layer["gate"], y)) * linear(layer["up"], y)
                else:
                    y = activation(linear(layer["up"], y))
                x = linear(layer["down"], y) + x
        return normed(x, params["norm"])

    def shapes(self) -> tuple[str, ...]:
        return "batch, length", "batch, length"

    def example_inputs(self) -> tuple[Any, ...]:
        end = min(32000, self.vocab_size)  # T5's ids below 3 and from 32,000 are special.
        ids = np.random.default_rng(0).integers(min(3, end - 1), end, (1, 128), np.int32)
        ids[:, -1] = _END_OF_SEQUENCE
        return ids, np.ones_like(ids)

    def read_params(self, tensor: Tensors) -> dict[str, Any]:
        width, inner = self.d_model, self.num_heads * self.d_kv
        ups = {"gate": "wi_0", "up": "wi_1"} if self.is_gated_act else {"up": "wi"}

        def layer(at: str) -> dict[str, Any]:
            attention, mlp = f"{at}.0.SelfAttention", f"{at}.1.DenseReluDense"
            return {
                "attention_norm": tensor(f"{at}.0.layer_norm.weight", (width,)),
                **{name: tensor(f"{attention}.{name}.weight", (inner, width)) for name in "qkv"},
                "o": tensor(f"{attention}.o.weight", (width, inner)),
                "norm": tensor(f"{at}.1.layer_norm.weight", (width,)),
                **{n: tensor(f"{mlp}.{its}.weight", (self.d_ff, width)) for n, its in ups.items()},
                "down": tensor(f"{mlp}.wo.weight", (width, self.d_ff)),
            }

        distances = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        return {
            "words": tensor("shared.weight", (self.vocab_size, width)),
            "distances": tensor(distances, (self.relative_attention_num_buckets, self.num_heads)),
            "layers": [layer(f"encoder.block.{number}.layer") for number in range(self.num_layers)],
            "norm": tensor("encoder.final_layer_norm.weight", (width,)),
        }
