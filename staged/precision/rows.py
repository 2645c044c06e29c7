"""The rows of a site's operands, and scaling small ones by a power of two, which is exact."""

from __future__ import annotations

from staged.ir.dtypes import Shape
from staged.ir.graph import Node, Var
from staged.ops import contractions, elementwise, reductions, views
from staged.passes.rewrite import Rewriter

_SMALLEST_NORMAL = 2.0**-126


def of_operand(node: Node, position: int) -> tuple[Shape, tuple[int, ...]]:
    """A shape to view an operand in, and the axes along which its rows then run.

    For a convolution, a row is a sample or a filter.
    """
    shape = node.inputs[position].type.shape
    last = len(shape) - 1
    if node.primitive is not contractions.conv:
        is_right = node.primitive is contractions.dot and position
        return shape, (node.params["batch"] if is_right else last,)
    if position:
        return shape, tuple(range(last))
    if node.params["members"] == 1:
        return shape, tuple(range(1, last + 1))
    return _by_member(shape, node), (*range(1, last), last + 1)


def _by_member(shape: Shape, node: Node) -> Shape:
    members = node.params["members"]
    return *shape[:-1], members, shape[-1] // members


def with_peaks(new: Rewriter, var: Var, axes: tuple[int, ...]) -> tuple[Var, Var]:
    """`var` as it was before any broadcast, and each of its rows' largest magnitude."""
    if broadcast := new.producer(var, views.broadcast):
        own = broadcast.inputs[0].type.shape
        var = new.reshape(broadcast.inputs[0], (1,) * (len(var.type.shape) - len(own)) + own)
    peaks = new.emit(reductions.reduce_max, new.emit(elementwise.absolute, var), axes=axes)
    kept = tuple(1 if at in axes else size for at, size in enumerate(var.type.shape))
    return var, new.reshape(peaks, kept)


def scaled(new: Rewriter, var: Var, peaks: Var, below: float) -> tuple[Var, Var]:
    """`var` with each row whose peak is `below` this brought to 1 or more, and each row's inverse.

    Other rows are multiplied by 1.
    """

    def apply(name: str, *operands: Var | float) -> Var:
        return new.combine(getattr(elementwise, name), *operands)

    # The gap to the next float is a power of two. Raised first, it is never a subnormal.
    raised = apply("mul", apply("maximum", peaks, _SMALLEST_NORMAL), 2.0**64)
    power = apply("mul", apply("sub", apply("nextafter", raised, 2.0**65), raised), 2.0**-41)
    is_small = apply("bitwise_and", apply("less", peaks, below), apply("less", 0, peaks))
    inverse = apply("select", is_small, power, 1)
    return apply("mul", var, apply("div", 1, inverse)), inverse


def along_result(new: Rewriter, factors: Var, node: Node, position: int) -> Var:
    """One factor for each row of an operand, spread over the contraction's result."""
    shape, own = node.output.type.shape, factors.type.shape
    if node.primitive is contractions.dot:
        ones, batch = (1,) * (len(shape) + 1 - len(own)), node.params["batch"]
        own = own[:batch] + ones + own[batch + 1 :] if position else own[:-1] + ones
    elif len(own) > len(shape):
        return new.reshape(new.spread(factors, _by_member(shape, node)), shape)
    return new.spread(new.reshape(factors, own), shape)
