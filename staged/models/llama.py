"""The Llama family: Llama, SmolLM2, Mistral, Qwen2 and Qwen3."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import staged.numpy as snp
from staged import nn
from staged.errors import ShapeError
from staged.models.checkpoints import Checkpoint, Layout, Tensors
from staged.models.config import Config
from staged.models.layers import ACTIVATIONS, projected
from staged.models.rotary import Rotary
from staged.precision.scopes import named_scope

_QWEN = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
}
#: For each `model_type`, those defaults of transformers that differ from Llama's.
MODEL_TYPES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    },
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128},
}
_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Llama:
    """A `Decoder` of the Llama family. The first fields are the keys of `config.json`."""

    model_type: str = "llama"
    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rotary: Rotary = field(default_factory=Rotary)
    #: In `sliding_layers`, how many keys a query sees, with its own.
    sliding_window: int | None = None
    sliding_layers: range | frozenset[int] = range(0)

    LAYOUT = Layout(
        landmark="layers.0.input_layernorm.weight",
        base="model.",
        unneeded=r"(score|qa_outputs)\.|(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq$",
        ties={"embed_tokens.weight": "lm_head.weight"},
        leaves_matrices_in_file=True,
    )

    def configured(self, checkpoint: Checkpoint) -> Llama:
        config = checkpoint.config
        kind = config.choice("model_type", self.model_type, MODEL_TYPES)
        config.require(is_causal=True, use_bidirectional_attention=False)
        config.choice("hidden_act", self.hidden_act, ACTIVATIONS)
        # A setting that is null is derived, and one that is absent has its type's default.
        config = replace(config, values=MODEL_TYPES[kind] | config.values)
        windowed = "sliding_window", "sliding_layers"
        plain = replace(
            config, values={k: x for k, x in config.values.items() if k not in windowed}
        )
        network: Llama = plain.applied_to(self)
        if network.num_key_value_heads:
            config.check_heads(network, "num_key_value_heads", "num_attention_heads")
        if (width := network.key_heads[1]) % 2 or not width:
            raise config.refusal("head_dim", width, "even and positive")
        window, layers = _sliding(config, kind, network.num_hidden_layers)
        rotary = Rotary.configured(config, width, network.max_position_embeddings)
        return replace(network, rotary=rotary, sliding_window=window, sliding_layers=layers)

    @property
    def key_heads(self) -> tuple[int, int]:
        """The number of heads of keys and of values, and the width of every head."""
        count = self.num_attention_heads
        return self.num_key_value_heads or count, self.head_dim or self.hidden_size // count

    @property
    def cache_shape(self) -> tuple[int, int, int]:
        return self.num_hidden_layers, *self.key_heads

    @property
    def limits(self) -> tuple[int, int | None]:
        return self.vocab_size, None

    def window(self, number: int) -> int | None:
        return self.sliding_window if number in self.sliding_layers else None

    def hidden(self, params: Any, ids: Any, positions: Any, attend: Callable[..., Any]) -> Any:
        """`attend` is given queries and keys that are already turned."""
        normed = functools.partial(nn.rms_norm, epsilon=self.rms_norm_eps)
        activation, turned = ACTIVATIONS[self.hidden_act], self.rotary.at(positions)
        x = snp.take(params["words"], ids, 0)
        tokens, (groups, width) = x.shape[:2], self.key_heads
        heads = {"query": self.num_attention_heads, "key": groups, "value": groups}
        for number, layer in enumerate(params["layers"]):
            with named_scope(f"layer{number}/attention"):
                h = normed(x, layer["attention_norm"])
                q, k, v = (
                    projected(layer[name], h).reshape(*tokens, count, width)
                    for name, count in heads.items()
                )
                if "query_norm" in layer:
                    q, k = normed(q, layer["query_norm"]), normed(k, layer["key_norm"])
                h = attend(number, turned(q), turned(k), v)
                x = projected(layer["attended"], h.reshape(*tokens, heads["query"] * width)) + x
            with named_scope(f"layer{number}/mlp"):
                h = normed(x, layer["norm"])
                h = activation(projected(layer["gate"], h)) * projected(layer["up"], h)
                x = projected(layer["down"], h) + x
        return x

    def logits(self, params: Any, hidden: Any) -> Any:
        with named_scope("logits"):
            x = nn.rms_norm(hidden, params["norm"], epsilon=self.rms_norm_eps)
            return snp.matmul(x, snp.transpose(params.get("head", params["words"])))

    def apply(self, params: Any, input_ids: Any) -> Any:
        """Logits [N, T, vocabulary] for ids [N, T]. Pad a batch on the right."""
        if len(shape := snp.shape(input_ids)) != 2:
            raise ShapeError(f"input_ids is {shape}", "It must be [batch, length].")

        def attend(number: int, q: Any, k: Any, v: Any) -> Any:
            window = self.window(number)
            reach = None if window is None else (window - 1, 0)
            return nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=reach)

        return self.logits(params, self.hidden(params, input_ids, snp.arange(shape[1]), attend))

    def shapes(self) -> tuple[str, ...]:
        return ("batch, length",)

    def example_inputs(self) -> tuple[Any, ...]:
        shape = 1, min(64, self.max_position_embeddings)
        return (np.random.default_rng(0).integers(0, self.vocab_size, shape, np.int32),)

    def read_params(self, tensor: Tensors) -> dict[str, Any]:
        kind, width, inner = self.model_type, self.hidden_size, self.intermediate_size
        groups, head = self.key_heads
        queries, keys = self.num_attention_heads * head, groups * head
        # Each type follows only the settings for biases that it has in transformers.
        out_bias = self.attention_bias and kind in ("llama", "qwen3")
        in_bias, mlp_bias = out_bias or kind == "qwen2", self.mlp_bias and kind == "llama"

        def projection(name: str, outputs: int, inputs: int, has_bias: bool) -> dict[str, Any]:
            found = {"weight": tensor(f"{name}_proj.weight", (outputs, inputs))}
            return found | ({"bias": tensor(f"{name}_proj.bias", (outputs,))} if has_bias else {})

        def layer(at: str) -> dict[str, Any]:
            found = {
                "attention_norm": tensor(f"{at}.input_layernorm.weight", (width,)),
                "query": projection(f"{at}.self_attn.q", queries, width, in_bias),
                "key": projection(f"{at}.self_attn.k", keys, width, in_bias),
                "value": projection(f"{at}.self_attn.v", keys, width, in_bias),
                "attended": projection(f"{at}.self_attn.o", width, queries, out_bias),
                "norm": tensor(f"{at}.post_attention_layernorm.weight", (width,)),
                "gate": projection(f"{at}.mlp.gate", inner, width, mlp_bias),
                "up": projection(f"{at}.mlp.up", inner, width, mlp_bias),
                "down": projection(f"{at}.mlp.down", width, inner, mlp_bias),
            }
            if kind == "qwen3":
                found["query_norm"] = tensor(f"{at}.self_attn.q_norm.weight", (head,))
                found["key_norm"] = tensor(f"{at}.self_attn.k_norm.weight", (head,))
            return found

        params = {
            "words": tensor("embed_tokens.weight", (self.vocab_size, width)),
            "layers": [layer(f"layers.{number}") for number in range(self.num_hidden_layers)],
            "norm": tensor("norm.weight", (width,)),
        }
        if not self.tie_word_embeddings:
            params["head"] = tensor("lm_head.weight", (self.vocab_size, width))
        return params


def _sliding(config: Config, kind: str, count: int) -> tuple[int | None, range | frozenset[int]]:
    """The window, and which of the `count` layers have it."""
    window = None
    if kind == "mistral" or (kind != "llama" and config.get("use_sliding_window", False)):
        window = config.get("sliding_window", None) if "sliding_window" in config.values else 4096
    if (types := config.values.get("layer_types")) is not None:
        known = [_FULL] if window is None else [_FULL, _SLIDING]
        if type(types) is not list or len(types) != count or any(x not in known for x in types):
            wanted = f"a list with {' or '.join(known)} for each of the {count} layers"
            raise config.refusal("layer_types", types, wanted)
        return window, frozenset(at for at, its in enumerate(types) if its == _SLIDING)
    first = 0 if window is None or kind == "mistral" else config.values.get("max_window_layers", 28)
    if type(first) is not int or first < 0:
        raise config.refusal("max_window_layers", first, "an integer from 0 up")
    return window, range(first, count)
