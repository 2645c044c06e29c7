"""Turns `where(flag, x.at[i].set(v), x)` into an update that is dropped unless `flag` holds.

That needs no second array, and so can work in place. `vmap` writes a branch or a loop in this form.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from staged.ir.dtypes import Shape
from staged.ir.graph import Graph, Node, Var
from staged.ops import elementwise, indexing, views
from staged.passes.rewrite import Rewriter, rewrite


def mask_updates(graph: Graph) -> Graph:
    if not any(node.primitive is indexing.scatter for node in graph.nodes):
        return graph
    producers = {var: node for node in graph.nodes for var in node.outputs}
    uses = Counter([*(var for node in graph.nodes for var in node.inputs), *graph.outputs])

    def rule(new: Rewriter, node: Node, inputs: list[Var]) -> list[Var] | None:
        if node.primitive is not elementwise.select:
            return None
        if any(var.type != node.output.type for var in inputs[1:]):
            return None
        spread = new.producer(inputs[0], views.broadcast)
        flag, shape = spread.inputs[0] if spread else inputs[0], node.output.type.shape
        for changed, kept in (1, 2), (2, 1):
            chain = _updates_between(node.inputs[kept], node.inputs[changed], producers)
            if not chain or any(uses[step.output] > 1 for step in chain):
                continue
            updates = _updates_between(inputs[kept], inputs[changed], new.producers)
            updates = [step for step in updates if step.primitive is indexing.scatter]
            if updates and all(_can_mask(update, flag, shape) for update in updates):
                x = inputs[kept]
                for update in updates:
                    x = _masked(new, update, x, flag, applies_if=changed == 1)
                return [x]
        return None

    return rewrite(graph, rule)


def _updates_between(old: Var, new: Var, producers: Mapping[Var, Node]) -> list[Node]:
    """The updates and reshapes that lead from `old` to `new`, if nothing else does."""

    def unshaped(var: Var) -> Var:
        node = producers.get(var)
        return node.inputs[0] if node and node.primitive is views.reshape else var

    chain = []
    while unshaped(new) is not unshaped(old):
        node = producers.get(new)
        if node is None or node.primitive not in (indexing.scatter, views.reshape):
            return []
        chain.append(node)
        new = node.inputs[0]
    return chain[::-1]


def _flag_shape(flag: Var, shape: Shape) -> Shape:
    """The flag's shape as it is broadcast to `shape`, without its trailing ones."""
    aligned = (1,) * (len(shape) - len(flag.type.shape)) + flag.type.shape
    return aligned[: max((at + 1 for at, size in enumerate(aligned) if size != 1), default=0)]


def _can_mask(update: Node, flag: Var, shape: Shape) -> bool:
    """Whether the flag varies only along the update's batch, and a position can be negative."""
    rank, positions = len(_flag_shape(flag, shape)), update.inputs[1].type
    in_batch = rank <= update.params["batch"] and positions.shape[:rank] == shape[:rank]
    return in_batch and positions.dtype.kind == "i"


def _masked(new: Rewriter, update: Node, x: Var, flag: Var, applies_if: bool) -> Var:
    _, positions, values = update.inputs
    shape, leading = positions.type.shape, _flag_shape(flag, x.type.shape)
    flag = new.reshape(flag, leading + (1,) * (len(shape) - len(leading)))
    sides = positions, new.constant(-1, positions.type.dtype)
    flag = new.emit(views.broadcast, flag, shape=shape)
    positions = new.emit(elementwise.select, flag, *(sides if applies_if else sides[::-1]))
    shaped = new.reshape(x, update.output.type.shape)
    return new.reshape(new.copy(update, [shaped, positions, values])[0], x.type.shape)
