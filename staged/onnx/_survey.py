"""Goes through a model before it is traced, to list all that cannot be compiled."""

from __future__ import annotations

import math
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from staged.errors import UnsupportedError
from staged.frontend import LONGEST_ARGUMENT
from staged.onnx._definitions import resolved, standard_op
from staged.onnx._graph import DTYPES, Function, Graph, Node, Port, Unsupported, type_name
from staged.onnx._reading import Functions
from staged.onnx._table import Op
from staged.support.tables import first_few

_MOST_LISTED = 3
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
#: The short inputs and initializers that a value is computed from, or None if it depends on data.
_Origin: TypeAlias = frozenset[str] | None
_CONSTANT: _Origin = frozenset()


def is_float(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "fV"


def survey(name: str, main: Function, functions: Functions) -> set[str]:
    """The names of the static inputs and initializers: those that decide shapes.

    If anything cannot be compiled, it raises one `UnsupportedError` that lists it all.
    """
    walk, graph = _Walk(functions), main.graph
    for port in (*graph.inputs, *graph.outputs):
        if isinstance(port.dtype, Unsupported):
            walk.problems[f"{port.dtype.what} is not supported"].append(port.name)
    origins: dict[str, _Origin] = {}
    for port in graph.inputs:
        origins[port.name] = frozenset([port.name]) if _is_short(port) else None
        if is_float(port.dtype) and port.shape != ():
            walk.float_vectors.add(port.name)
    for key, value in graph.initializers.items():
        if isinstance(value, np.ndarray) and is_float(value.dtype):
            origins[key] = frozenset([key]) if value.size <= LONGEST_ARGUMENT else None
    walk.graph(graph, origins, main, {})
    if walk.problems:
        lines = [f"{cause}: at {listed_names(places)}" for cause, places in walk.problems.items()]
        raise UnsupportedError(f"{name} cannot be compiled. " + "; ".join(lines))
    return walk.static


def listed_names(places: list[str]) -> str:
    return first_few([*map(repr, dict.fromkeys(places))], _MOST_LISTED)


def _is_short(port: Port) -> bool:
    sizes = [size for size in port.shape or () if isinstance(size, int)]
    return len(port.shape or ()) <= 1 and math.prod(sizes) <= LONGEST_ARGUMENT


def _joined(origins: Iterable[_Origin]) -> _Origin:
    joined: frozenset[str] = frozenset()
    for origin in origins:
        if origin is None:
            return None
        joined |= origin
    return joined


class _Walk:
    """Visits every node, to collect what is unsupported and to find which values decide shapes."""

    def __init__(self, functions: Functions) -> None:
        self._functions, self._entered = functions, list[Function]()
        #: For each reason to refuse the model, the names of the nodes or values that have it.
        self.problems: dict[str, list[str]] = defaultdict(list)
        self.static: set[str] = set()
        #: Float inputs other than scalars. One may be passed straight to `Resize` as its `scales`,
        #: but whatever is computed from one counts as data.
        self.float_vectors: set[str] = set()

    def graph(
        self,
        graph: Graph,
        origins: MutableMapping[str, _Origin],
        function: Function,
        given: Mapping[str, Any],
    ) -> list[_Origin]:
        for name, value in graph.initializers.items():
            if isinstance(value, Unsupported):
                self.problems[f"{value.what} is not supported"].append(name)
        for node in graph.nodes:
            results = self._node(node, origins, function, given)
            origins.update(zip(node.outputs, results, strict=False))
        return [origins.get(port.name, _CONSTANT) for port in graph.outputs]

    def _node(
        self,
        node: Node,
        origins: MutableMapping[str, _Origin],
        function: Function,
        given: Mapping[str, Any],
    ) -> Sequence[_Origin]:
        inputs = [origins.get(name, _CONSTANT) for name in node.inputs]
        attributes = resolved(node.attributes, given)
        if called := self._functions.get((node.domain, node.op, node.overload)):
            return self._call(node, called, inputs, attributes)
        try:
            op = standard_op(node, function.opsets)
            _check_attributes(node, op, attributes)
        except UnsupportedError as error:
            self.problems[error.args[0]].append(node.name)
            op = None
        deciding = [at for at in (op.static if op else ()) if at < len(inputs)]
        self.static.update(name for at in deciding for name in inputs[at] or ())
        skipped = {*(op.unread if op else ()), *deciding} - {
            n for n in deciding if inputs[n] is None
        }
        result = _joined(origin for at, origin in enumerate(inputs) if at not in skipped)
        if result and not result.isdisjoint(self.float_vectors):
            result = None
        for body in node.subgraphs:
            for _ in range(1 + bool(body.inputs)):  # A loop's results are its next inputs.
                # The first input of Loop's body is the trip's number, which is not data.
                inner: dict[str, _Origin] = dict.fromkeys(
                    [port.name for port in body.inputs[node.op == "Loop" :]], result
                )
                found = self.graph(body, ChainMap(inner, origins), function, given)
                result = _joined([result, *found])
        return [result] * len(node.outputs)

    def _call(
        self, node: Node, called: Function, inputs: list[_Origin], attributes: Mapping[str, Any]
    ) -> Sequence[_Origin]:
        if any(called is entered for entered in self._entered):
            self.problems[f"the function {node.kind} calls itself"].append(node.name)
            return []
        self._entered.append(called)
        origins = dict(zip((port.name for port in called.graph.inputs), inputs, strict=False))
        results = self.graph(called.graph, origins, called, {**called.defaults, **attributes})
        self._entered.pop()
        return results


def _check_attributes(node: Node, op: Op | None, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        if op and (name not in op.parameters or name in op.context):
            raise UnsupportedError(f"{node.op}'s attribute {name} is not supported")
        if isinstance(value, Unsupported):
            raise UnsupportedError(f"{value.what} is not supported")
        if name in _TYPE_ATTRIBUTES and isinstance(value, int) and value and value not in DTYPES:
            raise UnsupportedError(f"{type_name(value)} is not supported")
