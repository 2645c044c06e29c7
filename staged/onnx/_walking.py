"""Applies a graph's nodes in turn, to arrays or to tracers."""

from __future__ import annotations

import functools
import zlib
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import staged.numpy as snp
from staged import random
from staged.errors import ModelError, StagedError, UnsupportedError
from staged.frontend import Array, NDArray, SourceLine, attributed_to, bind_constant, fresh_key
from staged.onnx._codes import Dequantised, real
from staged.onnx._definitions import resolved, schema_body, standard_op
from staged.onnx._graph import Function, Graph, Node
from staged.onnx._halves import Treatment, cast, rounded
from staged.onnx._reading import Functions
from staged.onnx._table import Op, static
from staged.precision.scopes import named_scope


@dataclass(frozen=True)
class Walker:
    """Applies the nodes of one function, or of the main graph."""

    path: str
    functions: Functions
    opsets: Mapping[str, int]
    #: The attributes of the node that called the function.
    given: Mapping[str, Any]
    #: False within a body from ONNX's schema, whose nodes mean nothing to the user.
    names_nodes: bool = True
    #: From the seed that the model was loaded with, if any.
    key: NDArray | None = None
    #: A number for each call, and each loop's trip, that it is within.
    place: tuple[Array, ...] = ()

    def graph(self, graph: Graph, values: MutableMapping[str, Any]) -> list[Any]:
        return list(map(rounded, self._unrounded(graph, values)))

    def _unrounded(self, graph: Graph, values: MutableMapping[str, Any]) -> list[Any]:
        for node in graph.nodes:
            if not self.names_nodes:
                self._node(node, values)
                continue
            scope = "/".join(filter(None, node.name.split("/"))) or node.op
            with attributed_to(SourceLine(self.path, 0, node.name, node.kind)), named_scope(scope):
                try:
                    self._node(node, values)
                except StagedError:
                    raise
                except (
                    ArithmeticError,
                    AttributeError,
                    LookupError,
                    TypeError,
                    ValueError,
                ) as error:
                    raise ModelError(f"this {node.kind} node is not valid: {error!r}") from error
        return [values[port.name] for port in graph.outputs]

    def _node(self, node: Node, values: MutableMapping[str, Any]) -> None:
        inputs = [values[name] if name else None for name in node.inputs]
        attributes = resolved(node.attributes, self.given)
        if called := self.functions.get((node.domain, node.op, node.overload)):
            results = self._call(called, node, inputs, attributes)
        elif op := standard_op(node, self.opsets):
            for name, value in attributes.items():
                if isinstance(value, Graph):
                    attributes[name] = functools.partial(self._subgraph, value, values)
            results = self._apply(op, node, inputs, attributes)
        else:
            body = schema_body(node, self.opsets, attributes, list(map(rounded, inputs)))
            results = replace(self, names_nodes=False)._call(body, node, inputs, attributes)
        if any(node.outputs[len(results) :]):
            raise ModelError(f"{node.kind} has only {len(results)} outputs here")
        values.update(zip(node.outputs, results, strict=False))

    def _call(
        self, function: Function, node: Node, inputs: Sequence[Any], attributes: Mapping[str, Any]
    ) -> list[Any]:
        names = [port.name for port in function.graph.inputs]
        values = dict.fromkeys(names) | dict(zip(names, inputs, strict=False))
        inner = replace(self, opsets=function.opsets, given={**function.defaults, **attributes})
        inner = replace(inner, place=(*self.place, _number(node)))
        # A schema's body defines only the outputs that the node asks for.
        values.update(dict.fromkeys(function.graph.outer_names))
        return inner._unrounded(function.graph, values)

    def _subgraph(
        self, graph: Graph, outer: MutableMapping[str, Any], *inputs: Any, trip: Array = 0
    ) -> list[Any]:
        own = {name: bind_constant(array) for name, array in graph.initializers.items()}
        own.update(zip((port.name for port in graph.inputs), inputs, strict=True))
        return replace(self, place=(*self.place, trip)).graph(graph, ChainMap(own, outer))

    def _apply(self, op: Op, node: Node, inputs: list[Any], options: dict[str, Any]) -> list[Any]:
        given, inputs = inputs, list(map(real, inputs))
        if op.casts:
            others = list(map(rounded, inputs[1:]))
            return [cast(lambda x: op.function(x, *others, **options), inputs[0])]
        treatment = Treatment(op, inputs)
        inputs = [
            static(rounded(x))
            if at in op.static and at not in op.unread and x is not None
            else treatment.read(x)
            for at, x in enumerate(inputs)
        ]
        for at, x in enumerate(given[:2] if op.takes_codes else ()):
            if isinstance(x, Dequantised) and x.real.dtype == snp.float32:
                inputs[at] = x
        while inputs and inputs[-1] is None:
            inputs.pop()
        if "opset" in op.context:
            options["opset"] = self.opsets[""]
        if "outputs" in op.context:
            options["outputs"] = len(node.outputs)
        if "key" in op.context:
            options["key"] = self._key(node, options.pop("seed", None))
        with treatment.scope():
            found = op.function(*inputs, **options)
        return treatment.results(list(found) if isinstance(found, tuple) else [found])

    def _key(self, node: Node, seed: float | None) -> Array:
        """The random key of one node, in one trip of each loop around it."""
        if (key := self.key) is None and seed is not None:
            key = np.zeros(2, np.uint32)
        elif key is None and (key := fresh_key()) is None:
            raise UnsupportedError(
                f"{node.kind} draws other numbers at each call, which an export cannot",
                "Load the model with a seed.",
            )
        own = zlib.crc32(np.float32(seed).tobytes()) if seed is not None else _number(node)
        for number in (*self.place, own):
            key = random.fold_in(key, snp.asarray(number, snp.uint32))
        return key


def _number(node: Node) -> int:
    return zlib.crc32(repr(node.outputs).encode())
