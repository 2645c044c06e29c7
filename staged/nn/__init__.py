"""Layers and activations for traced code. Outside a trace they run on NumPy.

Norms, softmax and the smooth activations compute float16 and bfloat16 in float32, and round the
result once. They give floats for integers.
"""

from typing import NoReturn

from staged.nn._activations import (
    celu,
    elu,
    erf,
    gelu,
    glu,
    hard_sigmoid,
    hard_silu,
    hard_tanh,
    leaky_relu,
    log_sigmoid,
    log_softmax,
    logsumexp,
    mish,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    soft_sign,
    softmax,
    softplus,
)
from staged.nn._attention import dot_product_attention
from staged.nn._norms import batch_norm, group_norm, layer_norm, rms_norm
from staged.nn._resize import resize
from staged.nn._selection import one_hot, segment_sum, top_k
from staged.nn._spatial import avg_pool, conv, conv_transpose, max_pool
from staged.numpy import tanh
from staged.ops.refusal import refuse

hard_swish = hard_silu
swish = silu

__all__ = [
    "avg_pool",
    "batch_norm",
    "celu",
    "conv",
    "conv_transpose",
    "dot_product_attention",
    "elu",
    "erf",
    "gelu",
    "glu",
    "group_norm",
    "hard_sigmoid",
    "hard_silu",
    "hard_swish",
    "hard_tanh",
    "layer_norm",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "max_pool",
    "mish",
    "one_hot",
    "relu",
    "relu6",
    "resize",
    "rms_norm",
    "segment_sum",
    "selu",
    "sigmoid",
    "silu",
    "soft_sign",
    "softmax",
    "softplus",
    "swish",
    "tanh",
    "top_k",
]


def __getattr__(name: str) -> NoReturn:
    refuse(__name__, name, __all__)
