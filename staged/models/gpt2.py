"""GPT-2."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import staged.numpy as snp
from staged import nn
from staged.errors import ArgumentError, ShapeError
from staged.models.checkpoints import Checkpoint, Layout, Tensors
from staged.models.layers import ACTIVATIONS, dense, norm, read_pair
from staged.precision.scopes import named_scope

_HEAD_WIDTH = 64  # In every size of the published GPT-2.
#: The settings that affect the results, and that the weights' shapes do not show.
_UNSHAPED = (
    "n_head",
    "activation_function",
    "layer_norm_epsilon",
    "scale_attn_weights",
    "scale_attn_by_inverse_layer_idx",
)
_dense = functools.partial(dense, inputs_first=True)


@dataclass(frozen=True)
class Gpt2:
    """A `Decoder`. The fields are the keys of `config.json`, with the smallest GPT-2's values."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_layer: int = 12
    n_head: int = 12
    n_embd: int = 768
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    LAYOUT = Layout(
        landmark="wpe.weight",
        base="transformer.",
        unneeded=r"(score|classifier|qa_outputs|multiple_choice_head)\."
        r"|h\.\d+\.attn\.(masked_)?bias$",
        ties={"wte.weight": "lm_head.weight"},
    )

    def configured(self, checkpoint: Checkpoint) -> Gpt2:
        config = checkpoint.config
        config.require(model_type="gpt2", add_cross_attention=False)
        config.choice("activation_function", self.activation_function, ACTIVATIONS)
        network: Gpt2 = config.applied_to(
            self,
            n_positions="max_position_embeddings",
            n_layer="num_hidden_layers",
            n_head="num_attention_heads",
            n_embd="hidden_size",
        )
        config.check_heads(network, "n_head", "n_embd")
        return network

    @staticmethod
    def of(params: Any) -> Gpt2:
        """A network that computes as the one that `read_params` made these for."""
        try:
            (words, width), positions = snp.shape(params["words"]), len(params["positions"])
            shaped = Gpt2(words, positions, len(params["layers"]), width // _HEAD_WIDTH, width)
            return replace(shaped, **json.loads(next(iter(params.get("settings", ["{}"])))))
        except (LookupError, TypeError, ValueError) as error:
            raise ArgumentError(f'these are not the params of "gpt2": {error!r}') from error

    @property
    def cache_shape(self) -> tuple[int, int, int]:
        return self.n_layer, *self._heads()

    @property
    def limits(self) -> tuple[int, int | None]:
        return self.vocab_size, self.n_positions

    def window(self, number: int) -> int | None:
        return None

    def hidden(self, params: Any, ids: Any, positions: Any, attend: Callable[..., Any]) -> Any:
        normed = functools.partial(norm, epsilon=self.layer_norm_epsilon)
        activation = ACTIVATIONS[self.activation_function]
        x = snp.take(params["words"], ids, 0) + snp.take(params["positions"], positions, 0)
        for number, layer in enumerate(params["layers"]):
            with named_scope(f"layer{number}/attention"):
                parts = snp.split(_dense(layer["qkv"], normed(layer["attention_norm"], x)), 3, -1)
                heads = (part.reshape(*x.shape[:2], *self._heads()) for part in parts)
                attended = attend(number, *heads, scale=self._scale(number))
                x = _dense(layer["attended"], attended.reshape(x.shape)) + x
            with named_scope(f"layer{number}/mlp"):
                hidden = activation(_dense(layer["up"], normed(layer["norm"], x)))
                x = _dense(layer["down"], hidden) + x
        return x

    def logits(self, params: Any, hidden: Any) -> Any:
        with named_scope("logits"):
            words = params.get("head", params["words"])
            x = norm(params["norm"], hidden, epsilon=self.layer_norm_epsilon)
            return snp.matmul(x, snp.transpose(words))

    def _heads(self) -> tuple[int, int]:
        return self.n_head, self.n_embd // self.n_head

    def _scale(self, number: int) -> float:
        """What a layer multiplies its attention scores by."""
        scale: float = self._heads()[1] ** -0.5 if self.scale_attn_weights else 1.0
        return scale / (number + 1) if self.scale_attn_by_inverse_layer_idx else scale

    def apply(self, params: Any, input_ids: Any) -> Any:
        """Logits [N, T, vocabulary] for ids [N, T]. Pad a batch on the right."""
        shape, longest = snp.shape(input_ids), self.n_positions
        if len(shape) != 2 or shape[1] > longest:
            raise ShapeError(f"input_ids is {shape}", f"It must be [batch, at most {longest}].")

        def attend(number: int, q: Any, k: Any, v: Any, scale: float) -> Any:
            return nn.dot_product_attention(q, k, v, scale=scale, is_causal=True)

        return self.logits(params, self.hidden(params, input_ids, snp.arange(shape[1]), attend))

    def shapes(self) -> tuple[str, ...]:
        return (f"batch, length<={self.n_positions}",)

    def example_inputs(self) -> tuple[Any, ...]:
        shape = 1, min(64, self.n_positions)
        return (np.random.default_rng(0).integers(0, self.vocab_size, shape, np.int32),)

    def read_params(self, tensor: Tensors) -> dict[str, Any]:
        width, inner = self.n_embd, self.n_inner or 4 * self.n_embd
        pair = functools.partial(read_pair, tensor, bias_axis=-1)

        def layer(at: str) -> dict[str, Any]:
            return {
                "attention_norm": pair(f"{at}.ln_1", width),
                "qkv": pair(f"{at}.attn.c_attn", width, 3 * width),
                "attended": pair(f"{at}.attn.c_proj", width, width),
                "norm": pair(f"{at}.ln_2", width),
                "up": pair(f"{at}.mlp.c_fc", width, inner),
                "down": pair(f"{at}.mlp.c_proj", inner, width),
            }

        params = {
            "words": tensor("wte.weight", (self.vocab_size, width)),
            "positions": tensor("wpe.weight", (self.n_positions, width)),
            "layers": [layer(f"h.{number}") for number in range(self.n_layer)],
            "norm": pair("ln_f", width),
        }
        if not self.tie_word_embeddings:
            params["head"] = tensor("lm_head.weight", (self.vocab_size, width))
        # `GreedyDecoder` is given only these. As a key, the settings are part of the tree's
        # structure and add no leaf, so they survive `freeze`, gradients and updates.
        usual = vars(Gpt2.of(params))
        if unusual := {k: getattr(self, k) for k in _UNSHAPED if getattr(self, k) != usual[k]}:
            params["settings"] = {json.dumps(unusual): None}
        return params
