"""Sequences and optionals within a graph, which are Python lists and None while tracing."""

from __future__ import annotations

from typing import Any

import staged.numpy as snp
from staged.frontend import Array
from staged.onnx._ops.shapes import integers, split_into
from staged.onnx._table import EVERY_INPUT, one, op

op("OptionalHasElement", unread=[0])(lambda x=None: snp.asarray(x is not None))
op("OptionalGetElement", moves=[0])(lambda x: x)
op("SequenceEmpty")(lambda dtype=1: [])
op("SequenceConstruct", moves=EVERY_INPUT)(lambda *items: list(items))
op("SequenceLength", unread=[0])(lambda items: integers(len(items)))
op("SequenceAt", static=[1], moves=[0])(lambda items, position: items[one(position)])


@op("SequenceInsert", static=[2], moves=[0, 1])
def _insert(items: list[Array], item: Array, position: Any = None) -> list[Array]:
    at = len(items) if position is None else one(position)
    return [*items[:at], item, *items[at:]]


@op("SequenceErase", static=[1], moves=[0])
def _erase(items: list[Array], position: Any = -1) -> list[Array]:
    at = range(len(items))[one(position)]
    return items[:at] + items[at + 1 :]


@op("ConcatFromSequence", moves=[0])
def _join(items: list[Array], axis: int, new_axis: int = 0) -> Array:
    return (snp.stack if new_axis else snp.concatenate)(items, axis)


@op("SplitToSequence", static=[1], moves=[0])
def _split(x: Array, split: Any = None, axis: int = 0, keepdims: int = 1) -> list[Array]:
    if split is None and not keepdims:
        return list(snp.unstack(x, axis=axis))
    if not isinstance(split, list):
        whole, rest = divmod(x.shape[axis], split or 1)
        split = [split or 1] * whole + [rest] * bool(rest)
    return split_into(x, split, axis)
