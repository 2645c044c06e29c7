"""Forward derivatives of graphs, bound into the running trace, and what reverse mode shares.

None stands for zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import staged.numpy as snp
from staged.errors import TracerError
from staged.ir.graph import Graph, Node, Var
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array, on_behalf_of, replay
from staged.ops import control, indexing
from staged.ops.calls import call
from staged.transforms.control_flow import cond, scan, while_loop
from staged.transforms.walking import affected_in_a_loop, bind_node, is_differentiable

Values = Sequence[Array]


def zeros_if_none(value: Array | None, type: TensorType) -> Array:
    return snp.zeros(type.shape, type.dtype) if value is None else value


def fitted(value: Array | None, type: TensorType) -> Array | None:
    """A rule's result in exactly `type`. Rules may leave it unbroadcast, unsummed or too wide."""
    if value is None:
        return None
    value = value.sum() if value.shape and not type.shape else value
    return snp.broadcast_to(snp.astype(value, type.dtype), type.shape)


def plus(total: Array | None, term: Array | None) -> Array | None:
    return term if total is None else total if term is None else total + term


def only(marks: Sequence[bool], values: Values, variables: Sequence[Var]) -> list[Array]:
    """`values` where marked, with zeros for None, and None elsewhere.

    Every trip of a loop and both sides of a branch must give the same structure.
    """
    triples = zip(marks, values, variables, strict=True)
    return [zeros_if_none(value, var.type) if mark else None for mark, value, var in triples]


def present(values: Values) -> list[bool]:
    return [value is not None for value in values]


def push_forward(
    graph: Graph, primals: Values, tangents: Values
) -> tuple[list[Array], list[Array]]:
    """The graph's results, and their tangents."""
    values = dict(zip(graph.inputs, primals, strict=True))
    slopes = {v: t for v, t in zip(graph.inputs, tangents, strict=True) if is_differentiable(v)}
    for node in graph.nodes:
        operands, given = [values[v] for v in node.inputs], [slopes.get(v) for v in node.inputs]
        if any(present(given)) and any(map(is_differentiable, node.outputs)):
            results, found = _push_node(node, operands, given)
            slopes.update(
                (v, t) for v, t in zip(node.outputs, found, strict=True) if is_differentiable(v)
            )
        else:
            results = bind_primal(node, operands)
        values.update(zip(node.outputs, results, strict=True))
    return [values[var] for var in graph.outputs], [slopes.get(var) for var in graph.outputs]


def bind_primal(node: Node, operands: Values) -> list[Array]:
    with on_behalf_of(node):
        return bind_node(node, operands)


def _push_node(node: Node, operands: Values, tangents: Values) -> Any:
    if node.subgraphs:
        rules = {
            call: _push_call,
            control.cond: _push_cond,
            control.while_loop: _push_while,
            control.scan: _push_scan,
            control.sized: _push_sized,
        }
        with on_behalf_of(node):
            return rules[node.primitive](node, operands, tangents)
    results = bind_primal(node, operands)
    with on_behalf_of(node, derivative=True):
        return results, tangents_of(node, operands, results, tangents)


def tangents_of(node: Node, operands: Values, results: Values, tangents: Values) -> list[Array]:
    """Those of the results of a node without nested graphs, by its primitive's rule."""
    if node.primitive is indexing.scatter:
        return [indexing.scatter_tangent(snp, tangents, *results, *operands, **node.params)]
    rule, is_list = node.primitive.derivative, node.primitive.several_results
    totals: list[Array] = [None] * len(results)
    for at, tangent in enumerate(tangents):
        if tangent is not None and rule is not None:
            found = rule(
                snp, at, tangent, results if is_list else results[0], *operands, **node.params
            )
            terms = map(fitted, found if is_list else [found], (var.type for var in node.outputs))
            totals = list(map(plus, totals, terms))
    return totals


def by_custom_rule(
    node: Node, name: str, operands: Values, slopes: Values, like: Sequence[Var]
) -> list[Array]:
    """What a call's rule gives for `slopes`, the tangents or cotangents of the first of `like`."""
    given, count = node.params["given"], len(node.params[name].inputs) - len(operands)
    filled = map(zeros_if_none, slopes[:count], (var.type for var in like))
    return replay(node.params[name], [*operands[:given], *filled, *operands[given:]])


def check_closure(node: Node, is_differentiated: Sequence[bool]) -> None:
    """A custom rule says nothing of what its function closes over, so that would silently get 0."""
    if any(is_differentiated[node.params["given"] :][: node.params["closed"]]):
        raise TracerError(
            f"{node.params['name']} has a custom derivative, and closes over a value that is being "
            "differentiated, or takes one in nondiff_argnums",
            "Pass that value as an ordinary argument, or apply stop_gradient to it.",
        )


def _push_call(node: Node, operands: Values, tangents: Values) -> Any:
    if "varied" not in node.params:
        return push_forward(node.params["body"], operands, tangents)
    check_closure(node, present(tangents))
    if "tangent" not in node.params:
        raise TracerError(
            f"{node.params['name']} is a custom_vjp, and so has no forward-mode derivative",
            "Use grad, vjp or jacrev, or define it with custom_jvp.",
        )
    results = bind_node(node, operands)
    return results, by_custom_rule(node, "tangent", operands, tangents, node.inputs)


def _push_cond(node: Node, operands: Values, tangents: Values) -> Any:
    def side(name: str) -> Any:
        results, found = push_forward(node.params[name], operands[1:], tangents[1:])
        return results, only(list(map(is_differentiable, node.outputs)), found, node.outputs)

    return cond(operands[0], lambda: side("on_true"), lambda: side("on_false"))


def _push_sized(node: Node, operands: Values, tangents: Values) -> Any:
    def body(_: int) -> Values:
        results, found = push_forward(node.params["body"], operands[1:], tangents[1:])
        return [*results, *map(zeros_if_none, found, (var.type for var in node.outputs))]

    found = control.bind_sized(operands[0], node.params["size"], body)
    return found[: len(node.outputs)], found[len(node.outputs) :]


def _push_while(node: Node, operands: Values, tangents: Values) -> Any:
    body, count = node.params["body"], len(node.outputs)
    marks = affected_in_a_loop(body, present(tangents), count, is_differentiable)[:count]

    def trip(state: Any) -> Any:
        results, found = push_forward(
            body, [*state[0], *operands[count:]], [*state[1], *tangents[count:]]
        )
        return results, only(marks, found, node.outputs)

    def test(state: Any) -> Array:
        return replay(node.params["test"], [*state[0], *operands[count:]])[0]

    initial = list(operands[:count]), only(marks, tangents[:count], node.outputs)
    return while_loop(test, trip, initial)


def _push_scan(node: Node, operands: Values, tangents: Values) -> Any:
    body, count = node.params["body"], node.params["carried"]
    stop, carried = count + node.params["sliced"], node.outputs[:count]
    marks = affected_in_a_loop(body, present(tangents), count, is_differentiable)[:count]

    def trip(state: Any, slices: Any) -> Any:
        primals = [*state[0], *slices[0], *operands[stop:]]
        results, found = push_forward(body, primals, [*state[1], *slices[1], *tangents[stop:]])
        carry = results[:count], only(marks, found[:count], carried)
        return carry, (results[count:], found[count:])

    initial = list(operands[:count]), only(marks, tangents[:count], carried)
    sliced = operands[count:stop], tangents[count:stop]
    state, stacks = scan(trip, initial, sliced, node.params["length"], node.params["reverse"])
    return [*state[0], *stacks[0]], [*state[1], *stacks[1]]
