"""Writes a quantised site in ordinary ops: codes, an integer product, and scales.

site                the weights have a scale for    the other operand has one for
int8 product        each rotated column or block    each rotated row or block
int8 convolution    each filter                     each sample and group, with a zero point
  of 1 x 1          each filter                     each pixel, with a zero point
int4                each 32, and each column        each 32
table               each row, as an int8 product's columns, so that the two can be one
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from staged.ir.dtypes import FLOAT32, INT32, UINT8
from staged.ir.graph import Node, Var
from staged.ir.literal import Literal, literal, literal_value
from staged.ir.scope import Decision
from staged.ir.sizes import round_up
from staged.ops import contractions, indexing, reductions, views
from staged.ops import elementwise as ops
from staged.ops.quantised import grouped_dot, hadamard
from staged.ops.runs import Run
from staged.passes.rewrite import Rewriter
from staged.precision.activations import in_digits, symmetric, with_zero_point
from staged.precision.rounding import GROUP, Format, format_for, round_weights, signs
from staged.precision.weights import spread_over_batch


def quantised(new: Rewriter, node: Node, operands: Sequence[Var], decision: Decision) -> Var:
    """The site's result, from its float operands."""
    first, type = new.convert(operands[0], FLOAT32), node.output.type
    if node.primitive is indexing.take:
        return new.convert(_looked_up(new, first, operands[1]), type.dtype)
    write = _convolution if node.primitive is contractions.conv else _product
    return new.reshape(
        write(new, node, first, new.convert(operands[1], FLOAT32), decision), type.shape
    )


def on_given_codes(new: Rewriter, node: Node, x: Var, given: Node, decision: Decision) -> Var:
    """A product with weights that came as integers, which are not rounded again.

    On a float rung, `x` is written as several digits of 7 bits, and each is a row of codes. Three
    come within 2^-20 of a group's largest value, and the weights stay as small as they are.
    """
    (_, codes, scales, zero), (_, rows, columns, _) = given.inputs, contractions.extents(node)
    groups, length, _ = codes.type.shape
    x = new.pad_end(new.reshape(x, (1, rows, x.type.shape[-1])), 2, groups * length, 0)
    x = new.reshape(x, (1, rows, groups, length))
    count = 1 if decision.bits else 2 if decision.narrows else 3
    own, own_scales = symmetric(new, x) if count == 1 else in_digits(new, x, count)
    right = [
        new.reshape(var, (1, *var.type.shape)) if var.type.shape else var
        for var in (codes, scales, zero)
    ]
    own_scales = new.reshape(own_scales, own.type.shape[:-1])
    total = new.emit(grouped_dot, own, right[0], own_scales, *right[1:], **given.params, batch=1)
    if count > 1:
        total = new.emit(
            reductions.reduce_sum, new.reshape(total, (rows, count, columns)), axes=(1,)
        )
    return new.reshape(total, node.output.type.shape)


def _with_signs(new: Rewriter, x: Var, size: int, factor: float = 1) -> Var:
    shape = x.type.shape
    blocks = new.reshape(x, (*shape[:-1], shape[-1] // size, size))
    table = new.emit(literal, value=Literal.of(signs(size) * factor))
    return new.reshape(new.combine(ops.mul, blocks, table), shape)


def _looked_up(new: Rewriter, table: Var, positions: Var) -> Var:
    (count, width), picks = table.type.shape, positions.type.shape
    form, matrix = format_for(8, width, is_table=True), new.reshape(table, (1, count, width))
    scales, codes = new.emit_all(round_weights, matrix, form=form)

    def taken(var: Var, length: int) -> Var:
        rows = new.emit(indexing.take, var, positions, axis=1, batch=0)
        return new.convert(new.reshape(rows, (*picks, length)), FLOAT32)

    rows = new.emit(hadamard, taken(codes, form.depth), size=form.rotation)
    rows = new.combine(
        ops.mul, _with_signs(new, rows, form.rotation, form.rotation), taken(scales, 1)
    )
    return new.slice(rows, len(picks), Run.whole(width))


def _product(new: Rewriter, node: Node, lhs: Var, rhs: Var, decision: Decision) -> Var:
    """Batch axes along which the weights are only repeated become rows, so they are held once."""
    (_, rows, columns, depth), shared = contractions.extents(node), node.params["batch"]
    sizes, ranks = lhs.type.shape[:shared], (len(lhs.type.shape), len(rhs.type.shape))
    pair, own = [lhs, rhs], sizes
    if var := spread_over_batch(new.producer(pair[decision.weights], views.broadcast), shared):
        pair[decision.weights] = var = new.reshape(
            var, (1,) * (ranks[decision.weights] - len(var.type.shape)) + var.type.shape
        )
        own = var.type.shape[:shared]
    pair[1] = new.transpose(pair[1], [*range(shared), *range(shared + 1, ranks[1]), shared])
    step = 1 if decision.weights else -1
    (x, weights), (rows, columns) = pair[::step], (rows, columns)[::step]
    order = sorted(range(shared), key=lambda axis: own[axis] != sizes[axis])
    batch, repeats = math.prod(own), math.prod(sizes[at] for at in order if own[at] != sizes[at])
    x = new.transpose(new.reshape(x, (*sizes, rows, depth)), [*order, shared, shared + 1])
    x, weights = (
        new.reshape(x, (batch, repeats * rows, depth)),
        new.reshape(weights, (batch, columns, depth)),
    )
    result = _rows_by_columns(
        new, x, weights, format_for(decision.bits, depth, decision.shares_table)
    )
    result = new.reshape(result, (*(sizes[axis] for axis in order), rows, columns))
    return new.transpose(result, [*map(order.index, range(shared)), *(shared, shared + 1)[::step]])


def _rows_by_columns(new: Rewriter, x: Var, weights: Var, form: Format) -> Var:
    x = new.pad_end(x, 2, form.depth, 0)
    if form.rotation > 1:
        x = new.emit(hadamard, _with_signs(new, x, form.rotation), size=form.rotation)
    if form.group:
        x = new.reshape(x, (*x.type.shape[:2], form.depth // form.group, form.group))
    return _by_weights(new, *symmetric(new, x), weights, form)


def _by_weights(new: Rewriter, own: Var, own_scales: Var, weights: Var, form: Format) -> Var:
    """Codes [batch, rows, depth], or [batch, rows, groups, group], by [batch, columns, depth]."""
    scales, codes, *steps = new.emit_all(round_weights, weights, form=form)
    codes, (batch, columns) = new.transpose(codes, (0, 2, 1)), scales.type.shape
    # Each operand was divided by the rotation's size, and the two together multiply by it once.
    scales = new.combine(ops.mul, new.reshape(scales, (batch, 1, columns)), form.rotation)
    if not form.group:
        sums = new.emit(
            contractions.dot, new.convert(own, INT32), new.convert(codes, INT32), batch=1
        )
        return _scaled(new, sums, own_scales, scales)
    total = new.emit(
        grouped_dot,
        own,
        new.reshape(codes, (batch, *own.type.shape[2:], columns)),
        new.reshape(own_scales, own.type.shape[:3]),
        new.transpose(steps[0], (0, 2, 1)),
        new.constant(form.zero, UINT8),
        bits=form.bits,
        batch=1,
    )
    return new.combine(ops.mul, total, scales)


def _convolution(new: Rewriter, node: Node, x: Var, filters: Var, decision: Decision) -> Var:
    *window, channels, features = filters.type.shape
    groups, shape = node.params["groups"], node.output.type.shape
    if decision.bits == 4:
        return _convolution_in_int4(new, node, x, filters)
    depth = math.prod(window) * channels
    matrix = new.transpose(new.reshape(filters, (depth, features)), (1, 0))
    scales, codes = new.emit_all(round_weights, matrix, form=Format(8, depth))
    right = new.convert(new.transpose(codes, (1, 0)), INT32)
    if math.prod(window) == groups == 1:
        for axis, stride in enumerate(node.params["strides"], 1):
            x = new.slice(x, axis, Run(0, shape[axis], stride))
        own, own_scales = with_zero_point(new, x, x, (len(shape) - 1,))
        return _scaled(new, new.emit(contractions.dot, own, right, batch=0), own_scales, scales)

    def by_group(var: Var) -> Var:
        return new.reshape(var, (*var.type.shape[:-1], groups, var.type.shape[-1] // groups))

    axes = *range(1, len(shape) - 1), len(shape)
    own, own_scales = with_zero_point(
        new, by_group(x), by_group(_without_zeros_around(new, x)), axes
    )
    operands = new.reshape(own, x.type.shape), new.reshape(right, filters.type.shape)
    return _scaled(new, by_group(new.copy(node, operands)[0]), own_scales, by_group(scales))


def _convolution_in_int4(new: Rewriter, node: Node, x: Var, filters: Var) -> Var:
    """A product of each window's codes, whose groups run along the channels."""
    *window, channels, features = filters.type.shape
    batch, rows, columns, _ = contractions.extents(node)
    rank, padded = len(window), round_up(channels, GROUP)
    x = new.pad_end(new.reshape(x, (*x.type.shape[:-1], batch, channels)), rank + 2, padded, 0)
    x = new.reshape(x, (*x.type.shape[:-1], padded // GROUP, GROUP))

    def in_windows(var: Var) -> Var:
        gaps, axes = node.params["dilations"], tuple(range(1, rank + 1))
        spans = tuple((size - 1) * gap + 1 for size, gap in zip(window, gaps, strict=True))
        var = new.emit(views.windows, var, axes=axes, window=spans, strides=node.params["strides"])
        taps = range(rank + 4, 2 * rank + 4)
        for axis, size, gap in zip(taps, window, gaps, strict=True):
            var = new.slice(var, axis, Run(0, size, gap))
        var = new.transpose(var, (rank + 1, 0, *axes, *taps, rank + 2, rank + 3))
        return new.reshape(
            var, (batch, rows, math.prod(window) * padded // GROUP, var.type.shape[-1])
        )

    matrix = new.reshape(
        new.pad_end(filters, rank, padded, 0), (math.prod(window) * padded, features)
    )
    weights = new.reshape(new.transpose(matrix, (1, 0)), (batch, columns, matrix.type.shape[0]))
    own, own_scales = map(in_windows, symmetric(new, x))
    form = Format(4, weights.type.shape[2], group=GROUP)
    return new.transpose(_by_weights(new, own, own_scales, weights, form), (1, 0, 2))


def _scaled(new: Rewriter, sums: Var, left: Var, right: Var) -> Var:
    """The scales are multiplied first: their product overflows only if the result does."""
    left, right = (new.spread(var, sums.type.shape) for var in (left, right))
    return new.combine(ops.mul, new.convert(sums, FLOAT32), new.combine(ops.mul, left, right))


def _without_zeros_around(new: Rewriter, x: Var) -> Var:
    """An image before its padding, to measure: a range includes 0 anyway."""
    if (padding := new.producer(x, views.pad)) is None:
        return x
    (samples, *_, channels), fill = padding.params["widths"], padding.inputs[1]
    is_zeros = literal_value(new.producers.get(fill)) == 0
    return padding.inputs[0] if is_zeros and samples == channels == (0, 0) else x
