"""GPT-2, and greedy generation on a cache of keys and values."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import staged.numpy as snp
from staged import nn
from staged.api import compile
from staged.errors import ArgumentError, PrecisionWarning, RangeError, ShapeError
from staged.frozen import freeze
from staged.models.checkpoints import Tensors
from staged.precision.policy import Policy
from staged.precision.scopes import full_precision, named_scope
from staged.target import Target

_VOCABULARY, _POSITIONS, _WIDTH, _HEADS, _LAYERS = 50257, 1024, 768, 12, 12


def _dense(layer: Any, x: Any) -> Any:
    return snp.matmul(x, layer["weight"]) + layer["bias"]


def _norm(layer: Any, x: Any) -> Any:
    return nn.layer_norm(x, layer["weight"], layer["bias"])


def _logits(params: Any, ids: Any, positions: Any, attend: Callable[..., Any]) -> Any:
    """`attend(layer number, q, k, v)` takes and returns [N, T, heads, width]."""
    x = snp.take(params["words"], ids, 0) + snp.take(params["positions"], positions, 0)
    for number, layer in enumerate(params["layers"]):
        with named_scope(f"layer{number}/attention"):
            parts = snp.split(_dense(layer["qkv"], _norm(layer["attention_norm"], x)), 3, -1)
            heads = (part.reshape(*x.shape[:2], _HEADS, _WIDTH // _HEADS) for part in parts)
            x = _dense(layer["attended"], attend(number, *heads).reshape(x.shape)) + x
        with named_scope(f"layer{number}/mlp"):
            x = _dense(layer["down"], nn.gelu(_dense(layer["up"], _norm(layer["norm"], x)))) + x
    with named_scope("logits"):
        return snp.matmul(_norm(params["norm"], x), snp.transpose(params["words"]))


def apply(params: Any, input_ids: Any) -> Any:
    """Logits [N, T, 50257] for ids [N, T]. Pad a batch on the right."""
    shape = snp.shape(input_ids)
    if len(shape) != 2 or shape[1] > _POSITIONS:
        raise ShapeError(f"input_ids is {shape}", f"It must be [batch, at most {_POSITIONS}].")

    def attend(_: int, q: Any, k: Any, v: Any) -> Any:
        return nn.dot_product_attention(q, k, v, is_causal=True)

    return _logits(params, input_ids, snp.arange(shape[1]), attend)


def _decode_one(params: Any, cache: Any, token: Any, position: Any) -> tuple[Any, Any]:
    cache = list(cache)

    # The cache is float32, and narrowing all of it for each token would cost more than it saves.
    @full_precision
    def attend(number: int, q: Any, *new: Any) -> Any:
        pairs = zip(cache[number], new, strict=True)
        k, v = cache[number] = [snp.dynamic_update_slice_in_dim(*p, position, 1) for p in pairs]
        return nn.dot_product_attention(q, k, v, mask=snp.arange(k.shape[1]) <= position)

    return snp.argmax(_logits(params, token.reshape(1, 1), position, attend)), cache


class GreedyDecoder:
    """Generates with GPT-2, always taking the likeliest token.

    One step is compiled, for a cache of `capacity` tokens that is updated in place on the device.
    """

    def __init__(
        self,
        params: Any,
        capacity: int = 128,
        *,
        target: str | Target = "cpu",
        precision: str | Policy | None = None,
    ) -> None:
        if not isinstance(capacity, int) or not 1 <= capacity <= _POSITIONS:
            raise ArgumentError(f"capacity={capacity!r} is not an integer from 1 to {_POSITIONS}")
        self._params, self._capacity = freeze(params), capacity
        self._step = compile(_decode_one, target=target, precision=precision, donate_argnums=1)

    def generate(self, input_ids: Sequence[int], max_new_tokens: int) -> list[int]:
        """The `max_new_tokens` ids that follow one prompt."""
        prompt = np.asarray(input_ids)
        if prompt.ndim != 1 or prompt.dtype.kind not in "iu" or not prompt.size:
            raise ArgumentError("the prompt must be a sequence of one or more token ids")
        if not 0 <= prompt.min() <= prompt.max() < _VOCABULARY:
            raise ArgumentError(f"the prompt has an id outside 0 to {_VOCABULARY - 1}")
        if not 0 <= max_new_tokens <= self._capacity - prompt.size:
            raise ArgumentError(
                f"{prompt.size} tokens and {max_new_tokens} more "
                f"do not fit the capacity {self._capacity}"
            )
        while True:
            try:
                return self._generate(prompt, max_new_tokens)
            except RangeError as error:  # The step has been widened, but the cache is spoilt.
                warnings.warn(
                    f"{error.args[0]}. It is now float32.", PrecisionWarning, stacklevel=2
                )

    def _generate(self, prompt: Any, max_new_tokens: int) -> list[int]:
        empty = np.zeros((1, self._capacity, _HEADS, _WIDTH // _HEADS), np.float32)
        cache, tokens = [[empty, empty]] * _LAYERS, prompt.tolist()
        for position in range(prompt.size + max_new_tokens - 1):
            following, cache = self._step(self._params, cache, tokens[position], position)
            if position + 1 == len(tokens):
                tokens.append(int(following))
        return list(tokens[prompt.size :])


def example_inputs() -> tuple[Any, ...]:
    return (np.random.default_rng(0).integers(0, _VOCABULARY, (1, 64), np.int32),)


def read_params(tensor: Tensors) -> dict[str, Any]:
    def pair(name: str, *shape: int) -> dict[str, Any]:
        return {
            "weight": tensor(f"{name}.weight", shape),
            "bias": tensor(f"{name}.bias", shape[-1:]),
        }

    def layer(at: str) -> dict[str, Any]:
        return {
            "attention_norm": pair(f"{at}.ln_1", _WIDTH),
            "qkv": pair(f"{at}.attn.c_attn", _WIDTH, 3 * _WIDTH),
            "attended": pair(f"{at}.attn.c_proj", _WIDTH, _WIDTH),
            "norm": pair(f"{at}.ln_2", _WIDTH),
            "up": pair(f"{at}.mlp.c_fc", _WIDTH, 4 * _WIDTH),
            "down": pair(f"{at}.mlp.c_proj", 4 * _WIDTH, _WIDTH),
        }

    return {
        "words": tensor("wte.weight", (_VOCABULARY, _WIDTH)),
        "positions": tensor("wpe.weight", (_POSITIONS, _WIDTH)),
        "layers": [layer(f"h.{number}") for number in range(_LAYERS)],
        "norm": pair("ln_f", _WIDTH),
    }
