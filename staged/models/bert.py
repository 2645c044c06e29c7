"""BERT encoders, of which MiniLM is a small one."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

import staged.numpy as snp
from staged import nn
from staged.models.checkpoints import Checkpoint, Layout, Tensors
from staged.models.layers import ACTIVATIONS, dense, norm, read_pair, token_shape
from staged.precision.scopes import named_scope

_FIRST_WORD = 1000  # In BERT's vocabulary, the ids below this are special or unused.


@dataclass(frozen=True)
class Bert:
    """A BERT encoder. The fields are the keys of `config.json`, with BERT base's values."""

    vocab_size: int = 30522
    type_vocab_size: int = 2
    max_position_embeddings: int = 512
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    hidden_size: int = 768
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12

    LAYOUT = Layout(
        landmark="embeddings.word_embeddings.weight",
        base="bert.",
        unneeded=r"(pooler|cls|classifier|qa_outputs)\.|embeddings\.(position|token_type)_ids$",
    )

    def configured(self, checkpoint: Checkpoint) -> Bert:
        config = checkpoint.config
        config.require(
            model_type="bert",
            position_embedding_type="absolute",
            is_decoder=False,
            add_cross_attention=False,
        )
        config.choice("hidden_act", self.hidden_act, ACTIVATIONS)
        network: Bert = config.applied_to(self)
        config.check_heads(network, "num_attention_heads", "hidden_size")
        return network

    def apply(self, params: Any, input_ids: Any, attention_mask: Any) -> Any:
        """The last hidden state [N, T, width], for ids and a mask of 1s and 0s, both [N, T]."""
        shape = token_shape(input_ids, attention_mask, self.max_position_embeddings)
        normed = functools.partial(norm, epsilon=self.layer_norm_eps)
        x = snp.take(params["words"], input_ids, 0) + params["segments"][0]
        x = normed(params["norm"], x + params["positions"][: shape[1]])
        mask = snp.not_equal(attention_mask, 0)[:, None, None, :]
        split = (*shape, self.num_attention_heads, self.hidden_size // self.num_attention_heads)
        for number, layer in enumerate(params["layers"]):
            with named_scope(f"layer{number}/attention"):
                q, k, v = (dense(layer[n], x).reshape(split) for n in ("query", "key", "value"))
                attended = nn.dot_product_attention(q, k, v, mask=mask).reshape(x.shape)
                x = normed(layer["attended_norm"], dense(layer["attended"], attended) + x)
            with named_scope(f"layer{number}/mlp"):
                hidden = ACTIVATIONS[self.hidden_act](dense(layer["up"], x))
                x = normed(layer["norm"], dense(layer["down"], hidden) + x)
        return x

    def shapes(self) -> tuple[str, ...]:
        return f"batch, length<={self.max_position_embeddings}", "batch, length"

    def example_inputs(self) -> tuple[Any, ...]:
        first = _FIRST_WORD if self.vocab_size > _FIRST_WORD else 0
        shape = 1, min(128, self.max_position_embeddings)
        ids = np.random.default_rng(0).integers(first, self.vocab_size, shape, np.int32)
        return ids, np.ones_like(ids)

    def read_params(self, tensor: Tensors) -> dict[str, Any]:
        width, inner = self.hidden_size, self.intermediate_size
        pair = functools.partial(read_pair, tensor)

        def layer(at: str) -> dict[str, Any]:
            names = "query", "key", "value"
            return {
                **{n: pair(f"{at}.attention.self.{n}", width, width) for n in names},
                "attended": pair(f"{at}.attention.output.dense", width, width),
                "attended_norm": pair(f"{at}.attention.output.LayerNorm", width),
                "up": pair(f"{at}.intermediate.dense", inner, width),
                "down": pair(f"{at}.output.dense", width, inner),
                "norm": pair(f"{at}.output.LayerNorm", width),
            }

        def table(name: str, rows: int) -> Any:
            return tensor(f"embeddings.{name}_embeddings.weight", (rows, width))

        return {
            "words": table("word", self.vocab_size),
            "positions": table("position", self.max_position_embeddings),
            "segments": table("token_type", self.type_vocab_size),
            "norm": pair("embeddings.LayerNorm", width),
            "layers": [layer(f"encoder.layer.{n}") for n in range(self.num_hidden_layers)],
        }
