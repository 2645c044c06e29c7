"""Layers that several models have, in the form of PyTorch's checkpoints."""

from __future__ import annotations

from typing import Any

import staged.numpy as snp
from staged.errors import ShapeError
from staged.models.checkpoints import Tensors


def read_pair(tensor: Tensors, name: str, *shape: int) -> dict[str, Any]:
    """A weight of this shape, and a bias along its first axis."""
    return {"weight": tensor(f"{name}.weight", shape), "bias": tensor(f"{name}.bias", shape[:1])}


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
