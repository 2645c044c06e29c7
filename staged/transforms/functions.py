"""What every transform needs: pytrees traced to nested graphs, and a way to run outside a trace."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import optree

from staged.errors import ArgumentError, DTypeError, ShapeError
from staged.ir import dtypes
from staged.ir.graph import Graph, Var
from staged.ir.interpreter import interpret
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import (
    Array,
    Trace,
    Tracer,
    as_traced,
    is_tracing,
    origin,
    trace_function,
    type_of,
)
from staged.ops.operands import is_weak, operand
from staged.pytrees import trees
from staged.pytrees.frozen import flatten_thawed, thawed
from staged.pytrees.results import Results

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
_ZERO = object()


def flatten_arrays(tree: Any) -> tuple[list[Array], optree.PyTreeSpec]:
    leaves, structure = flatten_thawed(tree, "an operand")
    return [as_traced(operand(leaf)) for leaf in leaves], structure


@dataclass(frozen=True)
class Nested:
    """A traced function. The graph's last inputs take the values in `captured`."""

    graph: Graph
    captured: list[Array]
    results: Results
    #: Which results are weak, as a Python number is.
    weak: list[bool]

    @staticmethod
    def trace(
        function: Callable[..., Any], like: Sequence[TensorType], weak: Sequence[bool] = ()
    ) -> Nested:
        """`function` takes flat arrays, and returns any pytree."""
        found: list[Any] = []

        def flat(*arrays: Array) -> list[Array]:
            results, leaves = Results.flatten(function(*arrays))
            found.extend((results, [getattr(leaf, "weak_type", False) for leaf in leaves]))
            return leaves

        return Nested(*trace_function(flat, like, weak), *found)

    @property
    def types(self) -> list[TensorType]:
        """The types of its results."""
        return [var.type for var in self.graph.outputs]


def sharing_inputs(*functions: Nested) -> tuple[list[Graph], list[Array]]:
    """Their graphs, made to take what any of them closes over, once each."""

    def identity(value: Array) -> Var | int:
        return origin(value)[1] if isinstance(value, Tracer) else id(value)

    shared = {identity(value): value for own in functions for value in own.captured}

    def padded(own: Nested) -> Graph:
        inputs, count = own.graph.inputs, len(own.graph.inputs) - len(own.captured)
        used = dict(zip(map(identity, own.captured), inputs[count:], strict=True))
        closed = [used.get(key) or Var(type_of(value)) for key, value in shared.items()]
        return Graph((*inputs[:count], *closed), own.graph.nodes, own.graph.outputs)

    return list(map(padded, functions)), list(shared.values())


def matching(
    tree: Any, structure: optree.PyTreeSpec, types: Sequence[TensorType], what: str
) -> list[Array]:
    """The leaves of a tangent or a cotangent, checked against the values that they belong to.

    None stands for zero, also in place of a whole subtree.
    """
    given, prefix = trees.flatten(trees.map_leaves(thawed, tree), none_is_leaf=True)
    try:
        parts = trees.flatten_up_to(prefix, structure.unflatten(types))
        filled = (
            trees.map_leaves(lambda _: _ZERO, part) if x is None else x
            for x, part in zip(given, parts, strict=True)
        )
        leaves = trees.flatten_up_to(structure, prefix.unflatten(filled))
    except ValueError:
        raise ShapeError(f"the {what} must have the structure {structure}") from None
    found: list[Array] = []
    for leaf, type, name in zip(leaves, types, trees.leaf_names(structure, what), strict=True):
        if leaf is _ZERO or not dtypes.is_inexact(type.dtype):
            found.append(None)
            continue
        found.append(as_traced(operand(leaf, type.dtype if is_weak(leaf) else None)))
        if type_of(found[-1]) != type:
            error = ShapeError if found[-1].shape != type.shape else DTypeError
            raise error(f"{name} is {type_of(found[-1])}, but must be {type}")
    return found


def check_callable(name: str, *functions: Any) -> None:
    for function in functions:
        if not callable(function):
            raise ArgumentError(f"{name} needs a function, got {function!r}")


def in_a_trace(function: Callable[_Params, _Result]) -> Callable[_Params, _Result]:
    """Makes `function` always run inside a trace.

    If none is running, one is made, and its graph is run at once: on the target of the first
    compiled function that it called, and otherwise on NumPy, as `staged.numpy` is outside a trace.
    """

    @functools.wraps(function)
    def traced(*args: _Params.args, **kwargs: _Params.kwargs) -> Any:
        if is_tracing():
            return function(*args, **kwargs)
        with Trace() as trace:
            results, arrays = Results.flatten(function(*args, **kwargs))
            graph = trace.finish(arrays)
        values = (trace.runner or interpret)(graph, list(trace.captured.values()))
        return results.unflatten([x if x.flags.owndata else x.copy() for x in values])

    return traced
