"""Layers and activations for traced code. Outside a trace they run on NumPy."""

from staged.nn._activations import gelu, log_softmax, relu, sigmoid, silu, softmax
from staged.nn._attention import dot_product_attention
from staged.nn._norms import batch_norm, layer_norm, rms_norm
from staged.nn._spatial import avg_pool, conv, max_pool

__all__ = [
    "avg_pool",
    "batch_norm",
    "conv",
    "dot_product_attention",
    "gelu",
    "layer_norm",
    "log_softmax",
    "max_pool",
    "relu",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
]
