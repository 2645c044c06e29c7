"""Quantises the operand that is not frozen, at each call, in ordinary ops."""

from __future__ import annotations

import math

import numpy as np

from staged.ir.dtypes import FLOAT32, INT8, INT32, UINT8, Shape
from staged.ir.graph import Var
from staged.ir.literal import Literal, literal, literal_value
from staged.ir.primitive import Kind
from staged.ops import elementwise as ops
from staged.ops import reductions
from staged.passes.rewrite import Rewriter
from staged.precision.rounding import SMALLEST_PEAK

_DIGIT = 128
_FARTHEST_PROOF = 12  # How many ops back a value's sign is traced.


def _reduced(new: Rewriter, x: Var, axes: Shape, is_max: bool = True) -> Var:
    found = new.emit(reductions.reduce_max if is_max else reductions.reduce_min, x, axes=axes)
    return new.reshape(found, tuple(1 if at in axes else n for at, n in enumerate(x.type.shape)))


def _step_and_inverse(new: Rewriter, span: Var, steps: float) -> tuple[Var, Var]:
    """A span of 0 keeps a scale of 0, as a tiny one would make slow subnormals in the epilogue."""
    least = SMALLEST_PEAK / steps
    usable = new.combine(ops.maximum, new.combine(ops.mul, span, 1 / steps), least)
    scale = new.combine(ops.select, new.combine(ops.equal, span, 0), span, usable)
    return scale, new.combine(ops.div, 1, new.combine(ops.maximum, scale, least))


def symmetric(new: Rewriter, x: Var) -> tuple[Var, Var]:
    """int8 codes, and a scale for each row along the last axis. That keeps NaN and infinity."""
    peaks = _reduced(new, new.emit(ops.absolute, x), (len(x.type.shape) - 1,))
    scale, inverse = _step_and_inverse(new, peaks, 127)
    return new.convert(new.emit(ops.rint, new.combine(ops.mul, x, inverse)), INT8), scale


def with_zero_point(new: Rewriter, x: Var, measured: Var, axes: Shape) -> tuple[Var, Var]:
    """uint8 codes less their zero point, in int32, and scales for the range of `measured`."""
    if _is_nonnegative(new, measured):
        high = _reduced(new, new.emit(ops.absolute, measured), axes)
        scale, inverse = _step_and_inverse(new, high, 255)
        codes = new.convert(new.emit(ops.rint, new.combine(ops.mul, x, inverse)), UINT8)
        return new.convert(codes, INT32), scale
    high = _reduced(new, measured, axes)
    low = new.combine(ops.minimum, _reduced(new, measured, axes, is_max=False), 0)
    # In halves, as the whole span may overflow.
    ends = (new.combine(ops.mul, end, 0.5) for end in (new.combine(ops.maximum, high, 0), low))
    scale, inverse = _step_and_inverse(new, new.combine(ops.sub, *ends), 127.5)
    zero = new.emit(ops.rint, new.emit(ops.neg, new.combine(ops.mul, low, inverse)))
    steps = new.combine(ops.add, new.combine(ops.mul, x, inverse), zero)
    codes = new.convert(new.convert(new.emit(ops.rint, steps), UINT8), INT32)
    return new.combine(ops.sub, codes, new.convert(zero, INT32)), scale


def in_digits(new: Rewriter, x: Var, count: int) -> tuple[Var, Var]:
    """Codes and scales of [1, rows, groups, length], with `count` rows for each row.

    Each holds the next 7 bits. The scales are powers of two, so that finding them is exact.
    """
    apply, (_, rows, groups, length) = new.combine, x.type.shape
    x = new.reshape(x, (rows, 1, groups, length))
    peaks = _reduced(new, apply(ops.absolute, x), (3,))
    # The gap to the next float is a power of two, and NaN for an infinity or a NaN.
    halved = apply(ops.mul, apply(ops.maximum, peaks, 2.0**-100), 0.5)
    gap = apply(ops.sub, apply(ops.nextafter, halved, math.inf), halved)
    scale = apply(ops.select, apply(ops.equal, peaks, 0), peaks, apply(ops.mul, gap, 2.0**19))
    powers = _DIGIT ** np.arange(count, dtype=FLOAT32)
    places = new.emit(literal, value=Literal.of(powers.reshape(-1, 1, 1)))
    inverse = apply(ops.div, 1, apply(ops.maximum, scale, SMALLEST_PEAK))
    shifted = apply(ops.mul, apply(ops.mul, x, inverse), places)
    earlier = apply(ops.mul, apply(ops.rint, apply(ops.mul, shifted, 1 / _DIGIT)), _DIGIT)
    rest = apply(ops.select, apply(ops.equal, places, 1), shifted, apply(ops.sub, shifted, earlier))
    found = new.convert(apply(ops.rint, rest), INT8), apply(ops.div, scale, places)
    codes, scales = (new.reshape(var, (1, rows * count, *var.type.shape[2:])) for var in found)
    return codes, scales


def _is_nonnegative(new: Rewriter, var: Var, reach: int = _FARTHEST_PROOF) -> bool:
    """Whether it is known never to be below 0, as after a ReLU. That saves finding its minimum."""
    if (node := new.producers.get(var)) is None or not reach:
        return False
    if (value := literal_value(node)) is not None:
        return bool((value >= 0).all())
    if node.primitive is ops.select:
        test, (_, chosen, otherwise) = new.producer(node.inputs[0], ops.less_equal), node.inputs
        is_floor = test is not None and test.inputs == (otherwise, chosen)
        sides = [chosen] if is_floor else [chosen, otherwise]
        return all(_is_nonnegative(new, side, reach - 1) for side in sides)
    proofs = (_is_nonnegative(new, operand, reach - 1) for operand in node.inputs)
    if node.primitive is ops.maximum:
        return any(proofs)
    keeps_sign = node.primitive in (ops.minimum, reductions.reduce_max)
    return (keeps_sign or node.primitive.kind is Kind.VIEW) and all(proofs)
