"""Applies a graph's nodes in turn, to arrays or to tracers."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

import staged.numpy as snp
from staged.errors import ModelError, StagedError
from staged.frontend import Array, SourceLine, attributed_to, bind_constant
from staged.onnx._codes import Dequantised, real
from staged.onnx._definitions import resolved, schema_body, standard_op
from staged.onnx._graph import Function, Graph, Node
from staged.onnx._reading import Functions
from staged.onnx._table import Op, static
from staged.precision.scopes import named_scope

_NARROW = (np.dtype(snp.float16), np.dtype(snp.bfloat16))


class _Unrounded(NamedTuple):
    """A float16 or bfloat16 tensor that arithmetic has left in float32.

    It stays so through arithmetic and through ops that only select or move values, and is rounded
    where any other op reads it. So a norm that an exporter has written out as separate nodes cannot
    overflow in its squares. For a sequence of such tensors, `wide` is a list.
    """

    wide: Array
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        return int(self.wide.ndim)


def _rounded(value: Any) -> Any:
    if not isinstance(value, _Unrounded):
        return real(value)
    if isinstance(value.wide, list):
        return [snp.astype(item, value.dtype) for item in value.wide]
    return snp.astype(value.wide, value.dtype)


def _widened(value: Any) -> Any:
    if isinstance(value, _Unrounded):
        return value.wide
    if isinstance(value, list):
        return list(map(_widened, value))
    return snp.astype(value, snp.float32) if _is_narrow(value) else value


def _is_narrow(value: Any) -> bool:
    return hasattr(value, "dtype") and value.dtype in _NARROW


def _treatment(op: Op, inputs: list[Any]) -> tuple[np.dtype[Any] | None, bool]:
    """The narrow dtype that the result stands for, if any, and whether to widen the inputs."""
    if op.moves:
        moved = (x for at, x in enumerate(inputs) if at in op.moves)
        narrow = next((x.dtype for x in moved if isinstance(x, _Unrounded)), None)
        return narrow, narrow is not None
    if not ((op.widens or op.accumulates) and _is_narrow(inputs[0])):
        return None, op.widens
    # A batched product is attention's: cheap to widen, and the likeliest to overflow float16.
    return inputs[0].dtype, op.widens or inputs[1].ndim > 2


def _cast(convert: Callable[[Any], Any], value: _Unrounded) -> Any:
    """Another float gets the unrounded value. An integer does not: 2.9999 may stand for 3."""
    result = convert(value.wide)
    if result.dtype == value.dtype:
        return value
    return convert(_rounded(value)) if result.dtype.kind in "biu" else result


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

    def graph(self, graph: Graph, values: MutableMapping[str, Any]) -> list[Any]:
        return list(map(_rounded, self._unrounded(graph, values)))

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
            body = schema_body(node, self.opsets, attributes, list(map(_rounded, inputs)))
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
        # A schema's body defines only the outputs that the node asks for.
        values.update(dict.fromkeys(function.graph.outer_names))
        return inner._unrounded(function.graph, values)

    def _subgraph(self, graph: Graph, outer: MutableMapping[str, Any], *inputs: Any) -> list[Any]:
        own = {name: bind_constant(array) for name, array in graph.initializers.items()}
        own.update(zip((port.name for port in graph.inputs), inputs, strict=True))
        return self.graph(graph, ChainMap(own, outer))

    def _apply(self, op: Op, node: Node, inputs: list[Any], options: dict[str, Any]) -> list[Any]:
        given, inputs = inputs, list(map(real, inputs))
        if op.casts and isinstance(inputs[0], _Unrounded):
            others = list(map(_rounded, inputs[1:]))
            return [_cast(lambda x: op.function(x, *others, **options), inputs[0])]
        narrow, widens = _treatment(op, inputs)
        inputs = [
            static(_rounded(x))
            if at in op.static and at not in op.unread and x is not None
            else (_widened if widens else _rounded)(x)
            for at, x in enumerate(inputs)
        ]
        for at, x in enumerate(given[:2] if op.takes_codes else ()):
            if isinstance(x, Dequantised) and x.real.dtype == snp.float32:
                inputs[at] = x
        while inputs and inputs[-1] is None:
            inputs.pop()
        if "opset" in op.parameters:
            options["opset"] = self.opsets[""]
        if "outputs" in op.parameters:
            options["outputs"] = len(node.outputs)
        found = op.function(*inputs, **options)
        results = list(found) if isinstance(found, tuple) else [found]
        if narrow is None:
            return results
        # Arithmetic's further results, such as a norm's statistics, are float32 in their own right.
        return [
            _Unrounded(x, narrow) if at == 0 or (op.moves and x.dtype == snp.float32) else x
            for at, x in enumerate(results)
        ]
