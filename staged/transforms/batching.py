"""`vmap`. Inside it, every batched value has the batch as its first axis."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import staged.numpy as snp
from staged.errors import ArgumentError, ShapeError
from staged.ir.graph import Graph, Node
from staged.ir.sizes import most
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array, as_traced, bind, on_behalf_of, trace_function
from staged.ops import control
from staged.ops.calls import call, is_plain_call
from staged.ops.operands import as_shape, operand
from staged.passes.printing import silenced
from staged.pytrees import trees
from staged.pytrees.frozen import thawed
from staged.transforms.control_flow import cond, scan, while_loop
from staged.transforms.functions import Nested, check_callable, in_a_trace
from staged.transforms.walking import affected, affected_in_a_loop, bind_node

Values = Sequence[Array]
Flags = Sequence[bool]


def vmap(
    fun: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, *, axis_size: int | None = None
) -> Callable[..., Any]:
    """A function that applies `fun` to each slice along an axis of its arguments, all at once.

    in_axes: the axis to map, or None for a value that all slices share. A tuple has an entry for
        each positional argument, and an entry may be a pytree that goes further into it. Keyword
        arguments are mapped over their first axis.
    out_axes: likewise, where the mapped axis goes in each result. None is for a result that does
        not vary along it.
    axis_size: the number of slices, which is needed only if no argument is mapped.

    A `cond` on a mapped condition runs both sides, and a `while_loop` runs until every slice is
    done.
    """
    check_callable("vmap", fun)

    @functools.wraps(fun, updated=())
    @in_a_trace
    def transformed(*args: Any, **kwargs: Any) -> Any:
        tree: Any = (args, kwargs)
        tree = trees.map_leaves(thawed, tree)
        leaves, structure = trees.flatten(tree)
        given = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        axes = _axis_of_each_leaf(given, tree[0], "in_axes")
        axes += [0] * (len(leaves) - len(axes))
        mapped = {
            at: snp.moveaxis(as_traced(operand(leaves[at])), axis, 0)
            for at, axis in enumerate(axes)
            if axis is not None
        }
        sizes = [x.shape[0] for x in mapped.values()]
        sizes += () if axis_size is None else as_shape(axis_size)
        if not sizes or any(size != sizes[0] for size in sizes):
            found = sorted(dict.fromkeys(sizes), key=most) or "none"
            raise ShapeError(f"vmap needs one size for the mapped axes, got {found}")

        def of_one(*arrays: Array) -> Any:
            replaced = dict(zip(mapped, arrays, strict=True))
            positional, keywords = structure.unflatten(
                replaced.get(at, x) for at, x in enumerate(leaves)
            )
            return fun(*positional, **keywords)

        nested = Nested.trace(of_one, [TensorType(x.shape[1:], x.dtype) for x in mapped.values()])
        batch, operands = _Batch(sizes.pop()), [*mapped.values(), *map(as_traced, nested.captured)]
        flags = [at < len(mapped) for at in range(len(operands))]
        results, flags = batch.graph(nested.graph, operands, flags)
        places = _axis_of_each_leaf(out_axes, nested.results.unflatten(results), "out_axes")
        places = [axis for at, axis in enumerate(places) if at not in nested.results.static]
        if any(flag and axis is None for flag, axis in zip(flags, places, strict=True)):
            raise ShapeError("out_axes is None for a result that varies along the mapped axis")
        results = batch.where([axis is not None for axis in places], results, flags)
        pairs = zip(results, places, strict=True)
        return nested.results.unflatten(
            [x if axis is None else snp.moveaxis(x, 0, axis) for x, axis in pairs]
        )

    return transformed


def _axis_of_each_leaf(axes: Any, tree: Any, option: str) -> list[Any]:
    given, structure = trees.flatten(axes, none_is_leaf=True)
    try:
        subtrees = trees.flatten_up_to(structure, tree)
    except ValueError:
        raise ArgumentError(f"{option}={axes!r} does not match {trees.flatten(tree)[1]}") from None
    return [
        axis for axis, part in zip(given, subtrees, strict=True) for _ in trees.flatten(part)[0]
    ]


class _Batch:
    """Replays graphs on a batch of `size`.

    Its rules take operands, with flags that say which have the batch axis, and return the same for
    the results.
    """

    def __init__(self, size: int) -> None:
        self._size = size

    def where(self, wanted: Flags, values: Values, flags: Flags) -> list[Array]:
        """Gives a batch axis to the `wanted` values that lack one."""
        triples = zip(wanted, values, flags, strict=True)
        return [
            snp.broadcast_to(x, (self._size, *x.shape)) if want and not has else x
            for want, x, has in triples
        ]

    def graph(self, graph: Graph, operands: Values, flags: Flags) -> tuple[list[Array], list[bool]]:
        values = dict(zip(graph.inputs, operands, strict=True))
        batched = dict(zip(graph.inputs, flags, strict=True))
        for node in graph.nodes:
            with on_behalf_of(node):
                inputs = [values[v] for v in node.inputs]
                results, found = self._node(node, inputs, [batched[v] for v in node.inputs])
            values.update(zip(node.outputs, results, strict=True))
            batched.update(zip(node.outputs, found, strict=True))
        return [values[var] for var in graph.outputs], [batched[var] for var in graph.outputs]

    def _node(self, node: Node, operands: Values, flags: Flags) -> tuple[Values, Flags]:
        if not any(flags):
            return bind_node(node, operands), [False] * len(node.outputs)
        if is_plain_call(node):
            return self.graph(node.params["body"], operands, flags)
        if node.primitive.batching is not None:
            found = node.primitive.batching(snp, flags, *operands, **node.params)
            return found if node.primitive.several_results else [found], [True] * len(node.outputs)
        rules = {
            call: self._call,
            control.cond: self._cond,
            control.while_loop: self._while,
            control.scan: self._scan,
            control.sized: self._sized,
        }
        return rules[node.primitive](node, operands, flags)

    def _call(self, node: Node, operands: Values, flags: Flags) -> tuple[Values, Flags]:
        """A call that matters to a derivative stays one, with each of its graphs batched."""
        given, every = node.params.get("given", 0), [True] * len(node.outputs)
        own = flags[: node.params.get("varied", 0)]

        def batched(name: str, graph: Graph) -> Graph:
            marks = [
                *flags[:given],
                *{"body": [], "tangent": own, "cotangent": every}[name],
                *flags[given:],
            ]

            def run(*arrays: Array) -> list[Array]:
                found = self.where([True] * len(graph.outputs), *self.graph(graph, arrays, marks))
                if name != "cotangent":
                    return found
                return [
                    x if flag else x.sum(0, x.dtype) for x, flag in zip(found, own, strict=True)
                ]

            types = [
                TensorType((self._size,) * mark + var.type.shape, var.type.dtype)
                for var, mark in zip(graph.inputs, marks, strict=True)
            ]
            return trace_function(run, types)[0]

        graphs = {name: batched(name, graph) for name, graph in node.subgraphs.items()}
        return bind(call, *operands, **{**node.params, **graphs}), every

    def _cond(self, node: Node, operands: Values, flags: Flags) -> tuple[Values, Flags]:
        every = [True] * len(node.outputs)

        def side(name: str) -> list[Array]:
            return self.where(every, *self.graph(node.params[name], operands[1:], flags[1:]))

        if flags[0]:  # Members of the batch may disagree, so both sides run.
            return _select(operands[0], side("on_true"), side("on_false")), every
        return cond(operands[0], lambda: side("on_true"), lambda: side("on_false")), every

    def _sized(self, node: Node, operands: Values, flags: Flags) -> tuple[Values, Flags]:
        every = [True] * len(node.outputs)

        def body(_: int) -> Values:
            return self.where(every, *self.graph(node.params["body"], operands[1:], flags[1:]))

        return control.bind_sized(snp.max(operands[0], initial=1), node.params["size"], body), every

    def _while(self, node: Node, operands: Values, flags: Flags) -> tuple[Values, Flags]:
        test, body, count = node.params["test"], node.params["body"], len(node.outputs)
        marks = affected_in_a_loop(body, flags, count)
        uneven = test.outputs[0] in affected(test, marks)
        if uneven:  # The loop runs until all members are done, and finished ones keep their state.
            marks[:count] = [True] * count

        def goes_on(state: Values, test: Graph = test) -> Array:
            values = [*state, *operands[count:]]
            return self.where([uneven], *self.graph(test, values, marks))[0]

        def trip(state: Values) -> list[Array]:
            results, found = self.graph(body, [*state, *operands[count:]], marks)
            results = self.where(marks[:count], results, found)
            return _select(goes_on(state, silenced(test)), results, state) if uneven else results

        initial = self.where(marks[:count], operands[:count], flags[:count])
        return while_loop(lambda state: goes_on(state).any(), trip, initial), marks[:count]

    def _scan(self, node: Node, operands: Values, flags: Flags) -> tuple[Values, Flags]:
        body, count = node.params["body"], node.params["carried"]
        stop, marks = count + node.params["sliced"], affected_in_a_loop(body, flags, count)
        found = affected(body, marks)
        wanted = [*marks[:count], *(var in found for var in body.outputs[count:])]

        def trip(state: Values, slices: Values) -> Any:
            results, found = self.graph(body, [*state, *slices, *operands[stop:]], marks)
            results = self.where(wanted, results, found)
            return results[:count], results[count:]

        initial = self.where(marks[:count], operands[:count], flags[:count])
        sliced = _swapped(operands[count:stop], flags[count:stop])
        state, stacks = scan(trip, initial, sliced, node.params["length"], node.params["reverse"])
        return [*state, *_swapped(stacks, wanted[count:])], wanted


def _swapped(values: Values, flags: Flags) -> list[Array]:
    return [x.swapaxes(0, 1) if flag else x for x, flag in zip(values, flags, strict=True)]


def _select(flags: Array, chosen: Values, otherwise: Values) -> list[Array]:
    pairs = zip(chosen, otherwise, strict=True)
    return [snp.where(snp.expand_dims(flags, range(1, x.ndim)), x, y) for x, y in pairs]
