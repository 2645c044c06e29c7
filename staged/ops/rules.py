"""Helpers for derivative and batching rules. `xp` is `staged.numpy`, which imports the ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from staged.ir.tracing import Array

#: For each operand, whether its first axis is the batch.
Batched: TypeAlias = Sequence[bool]


def replaced(values: tuple[Any, ...], position: int, *new: Any) -> tuple[Any, ...]:
    return (*values[:position], *new, *values[position + 1 :])


def batch_size(batched: Batched, operands: Sequence[Array]) -> int:
    size: int = operands[list(batched).index(True)].shape[0]
    return size


def all_batched(xp: Any, batched: Batched, *operands: Array) -> list[Array]:
    size = batch_size(batched, operands)
    pairs = zip(operands, batched, strict=True)
    return [x if flag else xp.broadcast_to(x, (size, *x.shape)) for x, flag in pairs]


def dilate(xp: Any, x: Array, axis: int, step: int, start: int, size: int) -> Array:
    """An `axis` of `size` zeros, with the elements of `x` at `start`, `start + step` and so on."""

    def padded(x: Array, axis: int, before: int, after: int) -> Array:
        return xp.pad(x, replaced(((0, 0),) * x.ndim, axis, (before, after)))

    spaced = padded(xp.expand_dims(x, axis + 1), axis + 1, 0, step - 1)
    spaced = spaced.reshape(replaced(x.shape, axis, x.shape[axis] * step))
    spaced = spaced[(slice(None),) * axis + (slice(size - start),)]
    return padded(spaced, axis, start, size - start - spaced.shape[axis])


def product_of_others(xp: Any, x: Array, nonzero_product: Array, zeros: Array) -> Array:
    """A product without its factor `x`, given that of its nonzero factors and how many are 0."""
    others = nonzero_product / xp.where(x == 0, 1, x)
    return xp.where(zeros == (x == 0), others, 0)
