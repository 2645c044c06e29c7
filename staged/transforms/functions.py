"""What every transform needs: pytrees traced to nested graphs, and a way to run outside a trace."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import optree

from staged.errors import ArgumentError
from staged.ir.graph import Graph
from staged.ir.interpreter import interpret
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array, Trace, as_traced, is_tracing, trace_function
from staged.ops.operands import operand
from staged.pytrees.frozen import flatten_thawed
from staged.pytrees.results import Results

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")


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
