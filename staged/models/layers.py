"""Layers that several models have, in the form of PyTorch's checkpoints.

Reports and profiles skip this module's lines, and show the line of the network that calls it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import staged.numpy as snp
from staged import nn
from staged.errors import ShapeError
from staged.models.checkpoints import Tensors

#: Each activation, by its name in transformers.
ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("gelu", "gelu_python"), lambda x: nn.gelu(x, approximate=False)),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), lambda x: nn.gelu(x)),
    **dict.fromkeys(("silu", "swish"), lambda x: nn.silu(x)),
    "leaky_relu": lambda x: nn.leaky_relu(x),
    "mish": lambda x: nn.mish(x),
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "relu": lambda x: nn.relu(x),
    "relu6": lambda x: nn.relu6(x),
    "sigmoid": lambda x: nn.sigmoid(x),
    "tanh": lambda x: snp.tanh(x),
}


def linear(weight: Any, x: Any) -> Any:
    """`x` [..., inputs] times a `weight` that is [outputs, inputs]."""
    return snp.matmul(x, snp.transpose(weight))


def dense(layer: Any, x: Any, *, inputs_first: bool = False) -> Any:
    """`linear` plus a bias. With `inputs_first`, the weight is [inputs, outputs]."""
    product = snp.matmul(x, layer["weight"]) if inputs_first else linear(layer["weight"], x)
    return product + layer["bias"]


def projected(layer: Any, x: Any) -> Any:
    """`linear`, plus a bias if the layer has one."""
    return dense(layer, x) if "bias" in layer else linear(layer["weight"], x)


def norm(layer: Any, x: Any, *, epsilon: float = 1e-5) -> Any:
    """Layer norm along the last axis."""
    return nn.layer_norm(x, layer["weight"], layer["bias"], epsilon=epsilon)


def read_pair(tensor: Tensors, name: str, *shape: int, bias_axis: int = 0) -> dict[str, Any]:
    """A weight of this shape, and a bias as long as the weight's `bias_axis`."""
    weight = tensor(f"{name}.weight", shape)
    return {"weight": weight, "bias": tensor(f"{name}.bias", (shape[bias_axis],))}


def read_conv_norm(tensor: Tensors, conv: str, norm: str, *shape: int) -> dict[str, Any]:
    names = {"mean": "running_mean", "variance": "running_var", "scale": "weight", "bias": "bias"}
    return {
        "filters": tensor(f"{conv}.weight", shape),
        **{ours: tensor(f"{norm}.{its}", shape[:1]) for ours, its in names.items()},
    }


def token_shape(input_ids: Any, attention_mask: Any, longest: int | None = None) -> tuple[int, ...]:
    shape = snp.shape(input_ids)
    if len(shape) != 2 or shape[1] > (longest or shape[1]) or snp.shape(attention_mask) != shape:
        limit = f", with a length of at most {longest}" if longest else ""
        raise ShapeError(
            f"input_ids is {shape} and attention_mask is {snp.shape(attention_mask)}",
            f"Both must be [batch, length]{limit}.",
        )
    return shape
