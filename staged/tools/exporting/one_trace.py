"""The one trace that an export is made of. Its example arguments must not limit it."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from staged.errors import ArgumentError
from staged.jit.arguments import Arguments
from staged.jit.function import CompiledFunction, tracing
from staged.jit.shapes import AxisOf, Declared
from staged.jit.symbols import named_axes
from staged.jit.traced import TracedFunction
from staged.tools.exporting.sizes import SizeParameters


def trace_for_export(
    function: CompiledFunction[...], arguments: Arguments
) -> tuple[TracedFunction, SizeParameters]:
    """Without an explicit `shapes`, it is for the arguments' own sizes.

    A trace serves only sizes for which the function decides as it did in the call that was traced.
    So where one does not serve all, several calls are traced, and the most general is kept.
    """
    declared = arguments.shapes
    if not isinstance(declared, Declared) or not (axes := named_axes(declared, arguments)):
        return tracing(function, arguments).for_export(), SizeParameters()
    if unbounded := [name for name in axes.values() if name not in declared.bounds]:
        raise ArgumentError(
            f"the size {unbounded[0]} has no bound, and an export needs one",
            f"Write it as {unbounded[0]}<=512, say, or write _ to keep it fixed.",
        )
    bounds = {name: declared.bounds[name] for name in axes.values()}
    given = {name: arguments.leaves[leaf].shape[axis] for (leaf, axis), name in axes.items()}
    found, errors = [], []
    for sizes in _sizes_to_try(given, bounds):
        try:
            traced, leaves = _trace_at(sizes, axes, function, arguments)
        except Exception as error:  # The function may refuse some sizes, in any way that it likes.
            if sizes == given and min(given.values()) > 1:  # A mistake, and no mere placeholder.
                raise
            errors.append(error)
            continue
        found.append((traced, SizeParameters.of(axes, bounds, traced.capture.coverage, leaves)))
        if _generality(*found[-1]) == (math.prod(bounds.values()), True):
            break
    if not found:
        raise errors[0]
    return max(found, key=lambda pair: _generality(*pair))


def _sizes_to_try(given: Mapping[str, int], bounds: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """The example's, the bounds, sizes that can be halved, and sizes that are all equal."""
    even = {name: 1 << bound.bit_length() - 1 for name, bound in bounds.items()}
    shared = min((size for size in even.values() if size > 1), default=1)
    choices = (
        [max(size, 1) for size in given.values()],
        bounds.values(),
        even.values(),
        [min(size, shared) for size in even.values()],
    )
    return (dict(zip(bounds, its, strict=True)) for its in dict.fromkeys(map(tuple, choices)))


def _trace_at(
    sizes: Mapping[str, int],
    axes: Mapping[AxisOf, str],
    function: CompiledFunction[...],
    arguments: Arguments,
) -> tuple[TracedFunction, list[Any]]:
    """The trace of a call with these sizes, and its leaves, which take no memory."""
    resized = copy.copy(arguments)
    leaves = resized.leaves = list(arguments.leaves)
    for (at, axis), name in axes.items():
        if (shape := leaves[at].shape)[axis] != sizes[name]:
            shape = *shape[:axis], sizes[name], *shape[axis + 1 :]
            leaves[at] = np.broadcast_to(np.zeros((), leaves[at].dtype), shape)
    traced = tracing(function, resized).for_export()
    if read := {feed.leaf for feed in traced.capture.static_feeds} & {leaf for leaf, _ in axes}:
        raise ArgumentError(
            f"the values of {arguments.names()[min(read)]} decide a shape, so its own cannot vary",
            "Leave it out of `shapes`.",
        )
    return traced, leaves


def _generality(traced: TracedFunction, sizes: SizeParameters) -> tuple[int, bool]:
    """How many combinations of sizes it may serve, and whether it serves every one of those."""
    return math.prod(x.high - x.low + 1 for x in traced.capture.symbols), not sizes.conditions
