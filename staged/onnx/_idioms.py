"""Nodes that exporters write for something else, and that would do worse as they stand."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace

from staged.onnx._graph import Node

_PICKING = "Gather", "Slice", "Split", "Squeeze", "Transpose"
_MOST_PICKS = 4


def as_meant(node: Node, made_by: Mapping[str, Node]) -> Node:
    """The one node that this and those before it stand for, or else itself."""
    return _as_log_sum_exp(node, made_by) or _as_phase(node, made_by) or node


def _operand(reader: Node | None, op: str, made_by: Mapping[str, Node], at: int = 0) -> Node | None:
    found = made_by.get(reader.inputs[at]) if reader and reader.inputs[at:] else None
    return found if found and found.kind == op and found.inputs else None


def _as_log_sum_exp(node: Node, made_by: Mapping[str, Node]) -> Node | None:
    """`Log(ReduceSum(Exp(x)))` as one `ReduceLogSumExp`, or None for any other node.

    Exporters write a log-softmax out that way, and as three nodes it would lose small
    probabilities.
    """
    total = _operand(node, "ReduceSum", made_by) if node.kind == "Log" else None
    if total is None or (exp := _operand(total, "Exp", made_by)) is None:
        return None
    inputs = exp.inputs[0], *total.inputs[1:]
    return replace(node, op="ReduceLogSumExp", inputs=inputs, attributes=total.attributes)


def _as_phase(node: Node, made_by: Mapping[str, Node]) -> Node | None:
    """PyTorch's `atan2` of a transform's parts: `Atan(Div(y, x))`, turned by pi where `x < 0`.

    The nodes give NaN at the origin, and -pi for pi. Our transforms give those zeros exactly,
    where ONNX Runtime's have rounding noise.
    """
    if node.kind != "Where" or not (left := _operand(node, "Less", made_by)):
        return None
    angle, turned = _operand(node, "Atan", made_by, 2), _operand(node, "Where", made_by, 1)
    ratio, upper = _operand(angle, "Div", made_by), _operand(turned, "Greater", made_by)
    turns = _operand(turned, "Add", made_by, 1), _operand(turned, "Sub", made_by, 2)
    if not (ratio and upper) or any(_operand(x, "Atan", made_by) is not angle for x in turns):
        return None
    source = made_by.get(left.inputs[0])
    for _ in range(_MOST_PICKS):
        if source and source.kind in _PICKING and source.inputs:
            source = made_by.get(source.inputs[0])
    is_spectrum = source is not None and source.kind in ("STFT", "DFT")
    if not is_spectrum or ratio.inputs != (upper.inputs[0], left.inputs[0]):
        return None
    return replace(node, domain="staged", op="Phase", inputs=ratio.inputs)


def without_unread_stacks(node: Node, read: Container[str]) -> Node:
    """A `Loop` that stacks nothing need not count its trips."""
    carried = len(node.inputs) - 2
    is_idle = node.kind == "Loop" and not any(name in read for name in node.outputs[carried:])
    return replace(node, outputs=node.outputs[:carried]) if is_idle else node
