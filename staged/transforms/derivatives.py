"""Forward and reverse derivatives of graphs, bound into the running trace. None stands for zero."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import staged.numpy as snp
from staged.errors import TracerError
from staged.ir.graph import Graph, Node, TensorType, Var
from staged.ir.primitive import Primitive
from staged.ir.tracing import Array, on_behalf_of, replay
from staged.ops import control
from staged.ops.calls import call
from staged.transforms.control_flow import cond, scan, while_loop
from staged.transforms.walking import affected, affected_in_a_loop, bind_node, is_differentiable

Values = Sequence[Array]


def zeros_if_none(value: Array | None, type: TensorType) -> Array:
    return snp.zeros(type.shape, type.dtype) if value is None else value


def _fitted(value: Array | None, type: TensorType) -> Array | None:
    """Rules may leave scalars unbroadcast, and the dtype wide."""
    if value is None:
        return None
    value = value.sum() if value.shape and not type.shape else value
    return snp.broadcast_to(snp.astype(value, type.dtype), type.shape)


def _plus(total: Array | None, term: Array | None) -> Array | None:
    return term if total is None else total if term is None else total + term


def _only(marks: Sequence[bool], values: Values, variables: Sequence[Var]) -> list[Array]:
    """A real array wherever a mark is, and None elsewhere: a fixed structure for control flow."""
    triples = zip(marks, values, variables, strict=True)
    return [zeros_if_none(value, var.type) if mark else None for mark, value, var in triples]


def _present(values: Values) -> list[bool]:
    return [value is not None for value in values]


def _rule(primitive: Primitive, name: str) -> Any:
    return getattr(primitive, name) or (lambda *args, **params: None)


# Forward mode


def push_forward(
    graph: Graph, primals: Values, tangents: Values
) -> tuple[list[Array], list[Array]]:
    values = dict(zip(graph.inputs, primals, strict=True))
    slopes = {v: t for v, t in zip(graph.inputs, tangents, strict=True) if is_differentiable(v)}
    for node in graph.nodes:
        operands, given = [values[v] for v in node.inputs], [slopes.get(v) for v in node.inputs]
        if any(_present(given)) and any(map(is_differentiable, node.outputs)):
            results, found = _push_node(node, operands, given)
            slopes.update(
                (v, t) for v, t in zip(node.outputs, found, strict=True) if is_differentiable(v)
            )
        else:
            results = _bind_primal(node, operands)
        values.update(zip(node.outputs, results, strict=True))
    return [values[var] for var in graph.outputs], [slopes.get(var) for var in graph.outputs]


def _bind_primal(node: Node, operands: Values) -> list[Array]:
    with on_behalf_of(node):
        return bind_node(node, operands)


def _push_node(node: Node, operands: Values, tangents: Values) -> Any:
    if node.subgraphs:
        rules = {
            call: lambda node, *values: push_forward(node.params["body"], *values),
            control.cond: _push_cond,
            control.while_loop: _push_while,
            control.scan: _push_scan,
        }
        with on_behalf_of(node):
            return rules[node.primitive](node, operands, tangents)
    (result,), total = _bind_primal(node, operands), None
    with on_behalf_of(node, derivative=True):
        for at, tangent in enumerate(tangents):
            if tangent is not None:
                term = _rule(node.primitive, "derivative")(
                    snp, at, tangent, result, *operands, **node.params
                )
                total = _plus(total, _fitted(term, node.output.type))
    return [result], [total]


def _push_cond(node: Node, operands: Values, tangents: Values) -> Any:
    def side(name: str) -> Any:
        results, found = push_forward(node.params[name], operands[1:], tangents[1:])
        return results, _only(list(map(is_differentiable, node.outputs)), found, node.outputs)

    return cond(operands[0], lambda: side("on_true"), lambda: side("on_false"))


def _push_while(node: Node, operands: Values, tangents: Values) -> Any:
    body, count = node.params["body"], len(node.outputs)
    marks = affected_in_a_loop(body, _present(tangents), count, is_differentiable)[:count]

    def trip(state: Any) -> Any:
        results, found = push_forward(
            body, [*state[0], *operands[count:]], [*state[1], *tangents[count:]]
        )
        return results, _only(marks, found, node.outputs)

    def test(state: Any) -> Array:
        return replay(node.params["test"], [*state[0], *operands[count:]])[0]

    return while_loop(
        test, trip, (list(operands[:count]), _only(marks, tangents[:count], node.outputs))
    )


def _push_scan(node: Node, operands: Values, tangents: Values) -> Any:
    body, count = node.params["body"], node.params["carried"]
    stop, carried = count + node.params["sliced"], node.outputs[:count]
    marks = affected_in_a_loop(body, _present(tangents), count, is_differentiable)[:count]

    def trip(state: Any, slices: Any) -> Any:
        primals = [*state[0], *slices[0], *operands[stop:]]
        results, found = push_forward(body, primals, [*state[1], *slices[1], *tangents[stop:]])
        return (results[:count], _only(marks, found[:count], carried)), (
            results[count:],
            found[count:],
        )

    initial = list(operands[:count]), _only(marks, tangents[:count], carried)
    sliced = operands[count:stop], tangents[count:stop]
    state, stacks = scan(trip, initial, sliced, node.params["length"], node.params["reverse"])
    return [*state[0], *stacks[0]], [*state[1], *stacks[1]]


# Reverse mode. It evaluates the graph again; simplification then shares what is computed twice.


def pull_back(
    graph: Graph, primals: Values, cotangents: Values, wanted: Sequence[bool]
) -> list[Array]:
    """The cotangents of the `wanted` inputs."""
    values = dict(zip(graph.inputs, primals, strict=True))
    for node in graph.nodes:
        results = _bind_primal(node, [values[var] for var in node.inputs])
        values.update(zip(node.outputs, results, strict=True))

    active = affected(graph, wanted, is_differentiable)
    totals: dict[Var, Array] = {}

    def accumulate(variables: Sequence[Var], terms: Values) -> None:
        for var, term in zip(variables, terms, strict=True):
            if var in active:
                totals[var] = _plus(totals.get(var), _fitted(term, var.type))

    accumulate(graph.outputs, cotangents)
    for node in reversed(graph.nodes):
        given = [totals.pop(var, None) for var in node.outputs]
        if any(_present(given)):
            operands, results = ([values[v] for v in part] for part in (node.inputs, node.outputs))
            with on_behalf_of(node, derivative=True):
                needed = [var in active for var in node.inputs]
                accumulate(node.inputs, _pull_node(node, operands, results, given, needed))
    return [totals.get(var) for var in graph.inputs]


def _pull_node(
    node: Node, operands: Values, results: Values, cotangents: Values, wanted: list[bool]
) -> Any:
    if node.primitive is call:
        return pull_back(node.params["body"], operands, cotangents, wanted)
    if node.primitive is control.while_loop:
        raise TracerError(
            "while_loop has no reverse-mode derivative, as its number of trips is unknown",
            "Use scan, or fori_loop with bounds that are known while tracing, or jvp.",
            node.source,
        )
    if node.subgraphs:
        return (_pull_cond if node.primitive is control.cond else _pull_scan)(
            node, operands, cotangents, wanted
        )
    rule = _rule(node.primitive, "pullback")
    return [
        rule(snp, at, *cotangents, *results, *operands, **node.params) if needed else None
        for at, needed in enumerate(wanted)
    ]


def _pull_cond(node: Node, operands: Values, cotangents: Values, wanted: list[bool]) -> Any:
    def side(name: str) -> Any:
        found = pull_back(node.params[name], operands[1:], cotangents, wanted[1:])
        return _only(wanted, [None, *found], node.inputs)

    return cond(operands[0], lambda: side("on_true"), lambda: side("on_false"))


def _pull_scan(node: Node, operands: Values, cotangents: Values, wanted: list[bool]) -> Any:
    """Keeps each trip's carry on the way forward, and recomputes the rest on the way back."""
    body, count, length = node.params["body"], node.params["carried"], node.params["length"]
    stop = count + node.params["sliced"]
    marks = affected_in_a_loop(body, wanted, count, is_differentiable)
    sliced, constants = operands[count:stop], operands[stop:]

    def forward(state: Any, slices: Any) -> Any:
        return replay(body, [*state, *slices, *constants])[:count], state

    def backward(state: Any, slices: Any) -> Any:
        (later, sums), (carry, xs, stacked) = state, slices
        found = pull_back(body, [*carry, *xs, *constants], [*later, *stacked], marks)
        earlier = _only(marks[:count], found[:count], body.inputs[:count])
        return (earlier, list(map(_plus, sums, found[stop:]))), found[count:stop]

    _, carries = scan(forward, list(operands[:count]), sliced, length, node.params["reverse"])
    initial = (
        _only(marks[:count], cotangents[:count], body.inputs[:count]),
        _only(marks[stop:], [None] * len(constants), body.inputs[stop:]),
    )
    saved = carries, sliced, cotangents[count:]
    (first, sums), stacks = scan(backward, initial, saved, length, not node.params["reverse"])
    return [*first, *stacks, *sums]
