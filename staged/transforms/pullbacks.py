"""Reverse derivatives of graphs, bound into the running trace. None stands for zero.

The graph is evaluated again; simplification then shares what is computed twice.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import staged.numpy as snp
from staged.errors import TracerError
from staged.ir import dtypes
from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Primitive
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import (
    Array,
    as_traced,
    bind,
    extend_results,
    on_behalf_of,
    replay,
    trace_function,
    type_of,
)
from staged.ops import control, indexing, views
from staged.ops.calls import call
from staged.passes.printing import silenced
from staged.transforms.control_flow import cond, scan
from staged.transforms.cotangents import Cotangents
from staged.transforms.derivatives import (
    Values,
    bind_primal,
    by_custom_rule,
    check_closure,
    fitted,
    only,
    plus,
    present,
    tangents_of,
    zeros_if_none,
)
from staged.transforms.saving import find_saving
from staged.transforms.walking import affected, affected_in_a_loop, is_differentiable


class _Outer(NamedTuple):
    """What the loops around a graph say of each of its inputs. Outside every loop there is none."""

    #: The sum of its cotangents so far. The graph adds to that, and needs no zeros at each trip.
    totals: Values
    #: Whether it follows from a carry that is updated, and so is costly to keep for each trip.
    buffers: Sequence[bool]


def pull_back(
    graph: Graph, primals: Values, cotangents: Values, wanted: Sequence[bool]
) -> list[Array]:
    """The cotangents of the `wanted` inputs."""
    return _pull_graph(silenced(graph), primals, cotangents, wanted, None)[1]


def transposed(
    linear: Callable[..., Values], like: Sequence[TensorType], cotangents: Values
) -> list[Array]:
    """The transpose of a linear function of the types in `like`, applied to `cotangents`."""
    graph, captured = trace_function(linear, like)
    primals = [*(zeros_if_none(None, type) for type in like), *map(as_traced, captured)]
    wanted = [at < len(like) for at in range(len(primals))]
    return pull_back(graph, primals, cotangents, wanted)[: len(like)]


def _transposed_rule(
    node: Node, push: Callable[[Values], Values], cotangents: Values, wanted: Sequence[bool]
) -> list[Array]:
    """The cotangents of a node's operands, from the function that pushes their tangents forward."""
    types = [var.type for var in node.outputs]
    found = transposed(
        lambda *tangents: list(map(zeros_if_none, push(_spread(tangents, wanted)), types)),
        [var.type for var in itertools.compress(node.inputs, wanted)],
        cotangents,
    )
    return _spread(found, wanted)


def _pull_graph(
    graph: Graph, primals: Values, cotangents: Values, wanted: Sequence[bool], outer: _Outer | None
) -> tuple[list[Array], list[Array]]:
    """The graph's results, and the cotangents of its inputs."""
    values = dict(zip(graph.inputs, primals, strict=True))
    for node in graph.nodes:
        results = bind_primal(node, [values[var] for var in node.inputs])
        values.update(zip(node.outputs, results, strict=True))

    active = affected(graph, wanted, is_differentiable)
    sums = Cotangents(graph, values, in_loop=outer is not None)
    buffers = affected(graph, outer.buffers) if outer else set()

    def accumulate(variables: Sequence[Var], terms: Values, fit: bool = True) -> None:
        for var, term in zip(variables, terms, strict=True):
            if var in active:
                sums.add(var, fitted(term, var.type) if fit else term)

    if outer:
        accumulate(graph.inputs, outer.totals, fit=False)
    accumulate(graph.outputs, cotangents)
    for node in reversed(graph.nodes):
        given = [sums.total(var) for var in node.outputs]
        if not any(present(given)) or sums.add_read(node, given[0]):
            continue
        operands, results = ([values[v] for v in part] for part in (node.inputs, node.outputs))
        needed = [var in active for var in node.inputs]
        with on_behalf_of(node, derivative=True):
            if node.subgraphs:
                marks = [var in buffers for var in node.inputs]
                lent = _Outer(list(map(sums.lend, node.inputs)), marks) if outer else None
                found = _RULES[node.primitive](node, operands, results, given, needed, lent)
                accumulate(node.inputs, found, fit=False)
            elif rule := node.primitive.pullback:
                terms = [
                    rule(snp, at, *given, *results, *operands, **node.params) if need else None
                    for at, need in enumerate(needed)
                ]
                accumulate(node.inputs, terms)
            elif node.primitive.derivative:
                push = functools.partial(tangents_of, node, operands, results)
                accumulate(node.inputs, _transposed_rule(node, push, given, needed))
    return [values[var] for var in graph.outputs], list(map(sums.total, graph.inputs))


class _Halves:
    """The pullback of a nested graph, as a forward half that saves values and a backward half.

    `given` has the types of the cotangents, and then of the totals, with None for each that is
    absent. The backward half does without as many of the inputs in `buffers` as it can.
    """

    def __init__(
        self,
        graph: Graph,
        given: Sequence[TensorType | None],
        wanted: Sequence[bool],
        buffers: Sequence[bool],
    ) -> None:
        count, results = len(graph.inputs), len(graph.outputs)
        self._found: list[bool] = []

        def both(*arrays: Array) -> list[Array]:
            terms = _spread(arrays[count:], present(given))
            values, found = _pull_graph(
                graph, arrays[:count], terms[:results], wanted, _Outer(terms[results:], buffers)
            )
            self._found = present(found)
            return [*values, *_gathered(found)]

        types = [*(var.type for var in graph.inputs), *_gathered(given)]
        whole, self._captured = trace_function(both, types)
        saving = find_saving(whole, count, results, list(itertools.compress(whole.inputs, buffers)))
        #: Whether the backward half takes each of the graph's inputs.
        self.takes = [var not in saving.buffers for var in whole.inputs[:count]]
        self.saved = [var.type for var in saving.saved]
        #: From the graph's inputs to its results, followed by the saved values.
        self.forward = Graph.pruned(
            whole.inputs[:count],
            whole.nodes,
            [*whole.outputs[:results], *saving.saved],
            keeps_effects=False,
        )
        inputs = (*saving.saved, *(var for var in whole.inputs if var not in saving.buffers))
        self._backward = Graph(inputs, saving.nodes, whole.outputs[results:])

    def backward(self, saved: Values, primals: Values, given: Values) -> list[Array]:
        taken = [x for x, takes in zip(primals, self.takes, strict=True) if takes]
        found = replay(self._backward, [*saved, *taken, *_gathered(given), *self._captured])
        return _spread(found, self._found)


def _gathered(values: Values) -> list[Any]:
    return [value for value in values if value is not None]


def _spread(values: Values, marks: Sequence[bool]) -> list[Array]:
    remaining = iter(values)
    return [next(remaining) if mark else None for mark in marks]


def _types(values: Values) -> list[TensorType | None]:
    return [None if value is None else type_of(value) for value in values]


def _pull_call(
    node: Node, operands: Values, results: Values, cotangents: Values, wanted: list[bool],
    outer: _Outer | None,
) -> list[Array]:  # fmt: skip
    if node.params.get("recomputed"):
        operands = [
            bind(views.anew, x) if own else x for x, own in zip(operands, wanted, strict=True)
        ]
    if "varied" not in node.params:
        return _pull_graph(node.params["body"], operands, cotangents, wanted, outer)[1]
    check_closure(node, wanted)
    wanted = [is_wanted and at < node.params["varied"] for at, is_wanted in enumerate(wanted)]
    if "cotangent" in node.params:
        found = by_custom_rule(node, "cotangent", operands, cotangents, node.outputs)
        found += [None] * (len(operands) - len(found))
    else:
        push = functools.partial(by_custom_rule, node, "tangent", operands, like=node.inputs)
        found = _transposed_rule(node, push, cotangents, wanted)
    return list(map(plus, outer.totals, found)) if outer else found


def _pull_sized(
    node: Node, operands: Values, results: Values, cotangents: Values, wanted: list[bool],
    outer: _Outer | None,
) -> list[Array]:  # fmt: skip
    def body(_: int) -> Values:
        found = pull_back(node.params["body"], operands[1:], cotangents, wanted[1:])
        return _gathered(only(wanted, [None, *found], node.inputs))

    found = _spread(control.bind_sized(operands[0], node.params["size"], body), wanted)
    return list(map(plus, outer.totals, found)) if outer else found


def _pull_while(node: Node, *_: Any) -> list[Array]:
    raise TracerError(
        "while_loop has no reverse-mode derivative, as its number of trips is unknown",
        "Use scan, or fori_loop with bounds that are known while tracing, or jvp.",
        node.source,
    )


def _pull_cond(
    node: Node, operands: Values, results: Values, cotangents: Values, wanted: list[bool],
    outer: _Outer | None,
) -> list[Array]:  # fmt: skip
    """Within a loop, the branch itself saves its small reads: the loop may overwrite an operand."""
    (flag, *primals), names = operands, ("on_true", "on_false")
    sides: dict[str, _Halves] = {}
    saved: dict[str, list[Array]] = {name: [] for name in names}
    if outer:
        given = [*cotangents, *outer.totals[1:]]
        for name in names:
            sides[name] = _Halves(node.params[name], _types(given), wanted[1:], outer.buffers[1:])
        if any(side.saved for side in sides.values()):
            graphs = {name: _saving_for_both(sides, name, len(results)) for name in names}
            further = iter(extend_results(results[0], **graphs))
            saved = {name: [next(further) for _ in sides[name].saved] for name in names}

    def side(name: str) -> Any:
        if sides:
            found = sides[name].backward(saved[name], primals, given)
        else:
            found = pull_back(node.params[name], primals, cotangents, wanted[1:])
        return only(wanted, [None, *found], node.inputs)

    return list(cond(flag, lambda: side("on_true"), lambda: side("on_false")))


def _saving_for_both(sides: dict[str, _Halves], name: str, results: int) -> Graph:
    """One side's forward half, with zeros for the values that the other side saves."""

    def forward(*primals: Array) -> list[Array]:
        own = replay(sides[name].forward, primals)
        outputs = own[:results]
        for other, side in sides.items():
            zeros = [zeros_if_none(None, type) for type in side.saved]
            outputs += own[results:] if other == name else zeros
        return outputs

    return trace_function(forward, [var.type for var in sides[name].forward.inputs])[0]


def _pull_scan(
    node: Node, operands: Values, results: Values, cotangents: Values, wanted: list[bool],
    outer: _Outer | None,
) -> list[Array]:  # fmt: skip
    """Keeps each trip's carry on the way forward, and recomputes the rest on the way back.

    Of an updated carry, and of a constant that an outer loop updates, it keeps only small reads.
    """
    body, count, length = node.params["body"], node.params["carried"], node.params["length"]
    stop = count + node.params["sliced"]
    marks = affected_in_a_loop(body, wanted, count, is_differentiable)
    sliced, constants, stacked = operands[count:stop], operands[stop:], cotangents[count:]
    lent, changing = outer or ([None] * len(operands), [False] * len(operands))
    starts = only(marks[stop:], lent[stop:], body.inputs[stop:])
    last = only(marks[:count], cotangents[:count], body.inputs[:count])
    sums = [None if x is None else x.astype(dtypes.accumulator(x.dtype)) for x in starts]

    rows = [None if y is None else TensorType(y.shape[1:], y.dtype) for y in stacked]
    given = [*_types(last), *rows, *[None] * stop, *_types(sums)]
    buffers = [*_updated_carries(body, count), *[False] * len(sliced), *changing[stop:]]
    halves = _Halves(body, given, marks, buffers)
    trip, kept = halves.forward, halves.takes[:count]
    saved = [*trip.outputs[len(results) :], *itertools.compress(trip.inputs, kept)]
    if outer and (halves.saved or not all(kept)):
        # A second loop over the same buffer would need a copy of it at each outer trip.
        graph = Graph(trip.inputs, trip.nodes, (*trip.outputs[: len(results)], *saved))
        stacks = extend_results(results[0], body=graph)
    else:
        graph = Graph.pruned(trip.inputs, trip.nodes, [*trip.outputs[:count], *saved])
        params = {**node.params, "body": graph}
        stacks = bind(control.scan, *operands, **params)[count:] if saved else []

    def backward(state: Any, slices: Any) -> Any:
        (later, sums), (reads, carry, xs, ys) = state, slices
        found = halves.backward(reads, [*carry, *xs, *constants], [*later, *ys, *sums])
        earlier = only(marks[:count], found[:count], body.inputs[:count])
        return (earlier, found[stop:]), found[count:stop]

    reads = len(halves.saved)
    slices = stacks[:reads], _spread(stacks[reads:], kept), sliced, stacked
    (first, sums), found = scan(backward, (last, sums), slices, length, not node.params["reverse"])
    sums = [None if x is None else x.astype(y.dtype) for x, y in zip(sums, starts, strict=True)]
    return [*map(plus, lent, [*first, *found]), *sums]


def _updated_carries(body: Graph, count: int) -> list[bool]:
    """Whether each carry comes from an update, or from a loop or a branch that may hold one."""
    updated: set[Var] = set()
    for node in body.nodes:
        reshapes = node.primitive is views.reshape and node.inputs[0] in updated
        if reshapes or node.primitive in (indexing.scatter, control.scan, control.cond):
            updated.update(node.outputs)
    return [var in updated for var in body.outputs[:count]]


_RULES: dict[Primitive, Callable[..., list[Array]]] = {
    call: _pull_call,
    control.while_loop: _pull_while,
    control.cond: _pull_cond,
    control.scan: _pull_scan,
    control.sized: _pull_sized,
}
