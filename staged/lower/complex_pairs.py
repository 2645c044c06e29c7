"""Turns each complex array into two real ones, so that no kernel or emitter knows of them.

Arguments and results keep their parts side by side in memory. A kernel sees a complex64 there as
one 64-bit word, which vectorises as any elementwise op does, and a complex128 as a last axis of 2.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import staged.numpy as snp
from staged.ir import dtypes
from staged.ir.dtypes import COMPLEX64, FLOAT32, FLOAT64, UINT32, UINT64
from staged.ir.graph import Graph, Node, Var
from staged.ir.literal import Literal, literal, literal_value
from staged.ir.primitive import Kind
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array, bind
from staged.lower.complex_formulas import FORMULAS, Parts, product_along, product_by
from staged.ops import complex_parts, control, elementwise, reductions, views
from staged.passes.inline import inline_function
from staged.passes.pipeline import optimised
from staged.passes.rewrite import Rewriter


def _is_complex(var: Var) -> bool:
    return dtypes.is_complex(var.type.dtype)


def in_real_pairs(graph: Graph, frozen: Collection[Var]) -> tuple[Graph, dict[Var, Var]]:
    """The graph, and the new input for each that it replaces. Frozen inputs stay complex."""
    if not any(
        map(_is_complex, (*graph.inputs, *(v for n in graph.all_nodes() for v in n.outputs)))
    ):
        return graph, {}
    new, kept = Rewriter(), set(frozen)
    stored = {
        v: Var(_in_memory(v.type), v.name) for v in graph.inputs if _is_complex(v) and v not in kept
    }
    inputs = [
        inline_function(new, _unpacked, [stored[var]])[0] if var in stored else var
        for var in graph.inputs
    ]
    outputs = [
        inline_function(new, _packed, _parts(new, [var]))[0] if _is_complex(var) else var
        for var in new.apply(graph, inputs, _separate)
    ]
    return optimised(new.finish([stored.get(var, var) for var in graph.inputs], outputs)), stored


def _in_memory(type: TensorType) -> TensorType:
    is_word = type.dtype == COMPLEX64
    return TensorType(type.shape, UINT64) if is_word else TensorType((*type.shape, 2), FLOAT64)


def _unpacked(x: Array) -> list[Array]:
    if x.dtype == FLOAT64:
        return [bind(complex_parts.join, x[..., 0], x[..., 1])]
    halves = (bind(views.bitcast, half.astype(UINT32), dtype=FLOAT32) for half in (x, x >> 32))
    return [bind(complex_parts.join, *halves)]


def _packed(*parts: Array) -> list[Array]:
    if parts[0].dtype == FLOAT64:
        return [snp.stack(parts, -1)]
    low, high = (bind(views.bitcast, part, dtype=UINT32).astype(UINT64) for part in parts)
    return [high << 32 | low]


def _parts(new: Rewriter, variables: Iterable[Var]) -> list[Var]:
    """The variables, with the two parts in place of each complex one."""
    found: list[Var] = []
    for var in variables:
        if not _is_complex(var):
            found.append(var)
        elif joined := new.producer(var, complex_parts.join):
            found += [new.spread(part, var.type.shape) for part in joined.inputs]
        else:
            found += [new.emit(part, var) for part in (complex_parts.real, complex_parts.imag)]
    return found


def _joined(new: Rewriter, parts: Iterable[Var], like: Sequence[Var]) -> list[Var]:
    """Undoes `_parts`. The nodes that join them are dropped, unless the prepare graph needs one."""
    spare = iter(parts)

    def taken(var: Var) -> Var:
        return new.spread(next(spare), var.type.shape)

    return [
        new.emit(complex_parts.join, taken(v), taken(v)) if _is_complex(v) else taken(v)
        for v in like
    ]


def _is_zero(new: Rewriter, var: Var) -> bool:
    while (node := new.producers.get(var)) and node.primitive.kind is Kind.VIEW:
        if any(other.type.dtype == var.type.dtype for other in node.inputs[1:]):
            return False
        var = node.inputs[0]
    value = literal_value(node)
    return value is not None and not any(value.tobytes())


def _separate(new: Rewriter, node: Node, inputs: list[Var]) -> Sequence[Var] | None:
    """The rewrite. Each complex value in its new graph is the join of two parts."""
    primitive = node.primitive
    if not any(map(_is_complex, (*node.inputs, *node.outputs))):
        return None
    if primitive.kind in (Kind.COMPOUND, Kind.LINE) or primitive is complex_parts.join:
        return None
    return _joined(new, _separated(new, node, inputs), node.outputs)


def _separated(new: Rewriter, node: Node, inputs: list[Var]) -> Sequence[Var]:
    primitive, parts = node.primitive, _parts(new, inputs)
    if (value := literal_value(node)) is not None:
        return [new.emit(literal, value=Literal.of(x)) for x in (value.real, value.imag)]
    if primitive in (complex_parts.real, complex_parts.imag):
        return [parts[primitive is complex_parts.imag]]
    if node.subgraphs:
        return _with_nested(new, node, parts)
    if primitive is elementwise.convert and _is_complex(node.output):
        dtype = dtypes.real_part(node.output.type.dtype)
        return [*(new.convert(part, dtype) for part in parts), new.constant(0, dtype)][:2]
    is_product = primitive is reductions.reduce_prod or primitive.kind is Kind.CONTRACTION
    if not is_product and primitive not in FORMULAS:  # It treats each part alike.
        sides = ([_parts(new, [var])[at] for var in inputs] for at in (0, -1))
        return [new.copy(node, operands)[0] for operands in sides]

    def formula(*arrays: Array) -> Sequence[Array]:
        marks = [_is_zero(new, part) for part in parts[1::2]]
        operands = list(map(Parts, arrays[::2], arrays[1::2], marks))
        if primitive is reductions.reduce_prod:
            return product_along(*operands, **node.params)[:2]
        if is_product:
            return product_by(lambda *pair: bind(primitive, *pair, **node.params), *operands)[:2]
        found = FORMULAS[primitive](*operands)
        return found[:2] if isinstance(found, tuple) else [found]

    return inline_function(new, formula, parts)


def _with_nested(new: Rewriter, node: Node, parts: list[Var]) -> Sequence[Var]:
    params: dict[str, Any] = {name: _nested(x) for name, x in node.subgraphs.items()}
    if node.primitive is control.scan:
        widths, count = [1 + _is_complex(var) for var in node.inputs], node.params["carried"]
        params["carried"] = sum(widths[:count])
        params["sliced"] = sum(widths[count : count + node.params["sliced"]])
    return new.emit_all(node.primitive, *parts, **{**node.params, **params})


def _nested(graph: Graph) -> Graph:
    new = Rewriter()
    inputs = [
        Var(TensorType(var.type.shape, dtypes.real_part(var.type.dtype)))
        for var in graph.inputs
        for _ in range(1 + _is_complex(var))
    ]
    outputs = new.apply(graph, _joined(new, inputs, graph.inputs), _separate)
    return new.finish(inputs, _parts(new, outputs))
