"""`associative_scan`: running results in linear work and logarithmic depth."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import staged.numpy as snp
from staged.errors import ShapeError
from staged.ir.tracing import Array, type_of
from staged.ops.operands import as_axis
from staged.ops.rules import replaced
from staged.transforms.functions import check_callable, flatten_arrays, in_a_trace


@in_a_trace
def associative_scan(
    fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0
) -> Any:
    """`[a, fn(a, b), fn(fn(a, b), c), ...]` along `axis` of a pytree, or from its end.

    `fn` must be associative. It gets many pairs at once, with that axis in place, and is traced
    twice for each halving of the length, which must be known while tracing.
    """
    check_callable("associative_scan", fn)
    leaves, structure = flatten_arrays(elems)
    if not leaves:
        return elems
    axis = as_axis(axis, leaves[0].ndim)
    if any(x.shape[axis : axis + 1] != leaves[0].shape[axis : axis + 1] for x in leaves):
        types = ", ".join(str(type_of(x)) for x in leaves)
        raise ShapeError(f"associative_scan needs one length along axis {axis}, got {types}")

    def taken(arrays: list[Array], *bounds: int | None) -> list[Array]:
        return [x[(slice(None),) * axis + (slice(*bounds),)] for x in arrays]

    def combined(*pair: list[Array]) -> list[Array]:
        found, its = flatten_arrays(fn(*map(structure.unflatten, pair)))
        if its != structure or [x.shape for x in found] != [x.shape for x in pair[0]]:
            raise ShapeError(
                "the function given to associative_scan must keep the structure and the shapes"
            )
        return found

    def running(arrays: list[Array], length: int) -> list[Array]:
        if length < 2:
            return arrays
        half = length // 2
        odd = running(combined(taken(arrays, 0, 2 * half, 2), taken(arrays, 1, None, 2)), half)
        even = combined(taken(odd, (length - 1) // 2), taken(arrays, 2, None, 2))
        # After the first come an odd one and an even one in turn.
        pairs = [
            snp.stack(pair, axis + 1).reshape(
                replaced(pair[0].shape, axis, 2 * pair[0].shape[axis])
            )
            for pair in zip(taken(odd, (length - 1) // 2), even, strict=True)
        ]
        parts = zip(taken(arrays, 1), pairs, taken(odd, (length - 1) // 2, None), strict=True)
        return [snp.concatenate(its, axis) for its in parts]

    step = -1 if reverse else 1
    found = running(taken(leaves, None, None, step), operator.index(leaves[0].shape[axis]))
    return structure.unflatten(taken(found, None, None, step))
