"""Runs a node on values that follow from varying sizes.

Such a value is an array of objects, or where its own shape varies, a function of coordinates.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from staged.frontend.size_arithmetic import COMBINERS, NeedsSizes, applied, concrete, is_symbolic
from staged.ir.dtypes import DType, NDArray
from staged.ir.graph import Node
from staged.ir.primitive import Kind
from staged.ir.sizes import maximum, minimum, substituted, symbols_in, varies
from staged.ops import constants, indexing, views

Value: TypeAlias = NDArray | Callable[[Sequence[int]], Any]


def holds_sizes(value: Value) -> bool:
    return not isinstance(value, np.ndarray) or value.dtype == object


def has_sizes(node: Node) -> bool:
    """Whether the node itself refers to a varying size."""
    return any(symbols_in((*node.params.values(), *(var.type.shape for var in node.inputs))))


def run_on_sizes(node: Node, operands: list[Value]) -> Value:
    """The node's one result. Raises `NeedsSizes` if that is no function of sizes that we know."""
    type = node.outputs[0].type
    if node.primitive.kind is Kind.CALL:
        raise NeedsSizes
    if varies(*type.shape):
        return functools.partial(_element, node, operands)
    found = _on_arrays(node, operands)
    if found is None:
        found = np.empty(type.shape, object)
        for coords in np.ndindex(*type.shape):
            found[coords] = _element(node, operands, coords)
    return found if any(map(is_symbolic, found.flat)) else found.astype(type.dtype)


def run_at_present_sizes(node: Node, operands: list[NDArray]) -> list[NDArray]:
    """The node's results in the present call, whose sizes then stay fixed."""
    sizes = {symbol: concrete(symbol.size) for symbol in symbols_in(tuple(node.params.values()))}
    params = {name: substituted(value, sizes) for name, value in node.params.items()}
    arrays = map(at_present_sizes, operands, (var.type.dtype for var in node.inputs))
    return node.primitive.run(list(arrays), params)


def at_present_sizes(array: NDArray, dtype: DType) -> NDArray:
    if not holds_sizes(array):
        return array
    return np.array(list(map(concrete, array.flat)), dtype).reshape(array.shape)


def _on_arrays(node: Node, operands: list[Any]) -> NDArray | None:
    """The result of a node that moves or reduces elements, if NumPy can do that on objects."""
    primitive, dtype = node.primitive, node.outputs[0].type.dtype
    if has_sizes(node):
        return None
    if primitive in COMBINERS:
        combine = functools.partial(applied, COMBINERS[primitive], [dtype] * 2, dtype)
        found = operands[0]
        for axis in reversed(node.params["axes"]):
            found = np.frompyfunc(combine, 2, 1).reduce(found, axis, keepdims=True)
        return np.reshape(found, node.outputs[0].type.shape)
    replaces = primitive is indexing.scatter and node.params["combiner"] is None
    has_positions = primitive in (indexing.take, indexing.scatter)
    if not (primitive.kind is Kind.VIEW or replaces) or (
        has_positions and holds_sizes(operands[1])
    ):
        return None
    arrays = [x if has_positions and at == 1 else x.astype(object) for at, x in enumerate(operands)]
    return primitive.run(arrays, node.params)[0].astype(object)


def _element(node: Node, operands: list[Value], coords: Sequence[int]) -> Any:
    """One element of the node's result. Its coordinates may be sizes."""
    primitive, params, type = node.primitive, node.params, node.outputs[0].type
    if primitive is constants.size_value:
        return params["size"]
    if primitive is constants.iota:
        return coords[0]
    if primitive.kind is Kind.ELEMENTWISE:
        types = [var.type for var in node.inputs]
        elements = [_at(x, coords[: len(t.shape)]) for x, t in zip(operands, types, strict=True)]
        return applied(primitive, [its.dtype for its in types], type.dtype, *elements)
    old = node.inputs[0].type.shape
    if primitive is views.broadcast:
        aligned = zip(coords[len(coords) - len(old) :], old, strict=True)
        coords = [0 if size == 1 else at for at, size in aligned]
    elif primitive is views.strided_slice:
        coords = [run.start + at * run.step for at, run in zip(coords, params["runs"], strict=True)]
    elif primitive is views.transpose:
        coords = [coords[params["axes"].index(axis)] for axis in range(len(old))]
    elif primitive is views.reshape:
        flat, coords = sum(at * math.prod(type.shape[n + 1 :]) for n, at in enumerate(coords)), []
        for axis in range(len(old)):
            at, flat = divmod(flat, maximum(math.prod(old[axis + 1 :]), 1))
            coords.append(at)
    elif primitive is indexing.take and len(old) == 1:
        coords = [minimum(maximum(_at(operands[1], coords), 0), old[0] - 1)]
    else:
        raise NeedsSizes
    return _at(operands[0], coords)


def _at(value: Value, coords: Sequence[int]) -> Any:
    if not isinstance(value, np.ndarray):
        return value(coords)
    if varies(*coords):
        raise NeedsSizes
    return value.item(*coords)
