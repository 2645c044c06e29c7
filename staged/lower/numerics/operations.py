"""The table from an elementwise primitive's name to its instructions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from staged.ir import dtypes
from staged.ir.dtypes import DType
from staged.lower.loops import Opcode
from staged.lower.numerics import bits, exponentials, trigonometry
from staged.lower.numerics.division import floor_divmod
from staged.lower.numerics.formats import HalfSupport, decoded, encoded, rounded
from staged.lower.values import NeedsScalars, Value, VectorFloats
from staged.ops.threefry import encrypted


def _extreme(a: Value, b: Value, beats: Callable[[Value, Value], Value]) -> Value:
    """The maximum or minimum. NaN wins, as in NumPy: a target's own instruction would lose it."""
    if a.constant is not None:
        a, b = b, a
    chosen = beats(b, a).select(b, a)
    may_be_nan = dtypes.is_float(b.dtype) and (b.constant is None or b.constant != b.constant)
    return bits.is_nan(b).select(b, chosen) if may_be_nan else chosen


def _absolute(x: Value) -> Value:
    return bits.magnitude(x) if dtypes.is_float(x.dtype) else (x < 0).select(-x, x)


def _shift(x: Value, count: Value, left: bool) -> Value:
    """NumPy's results where the count is out of range, which processors leave undefined."""
    last = 8 * x.dtype.itemsize - 1
    valid = (count >= 0) & (count <= last)
    count = valid.select(count, last)
    if left or x.dtype.kind == "u":
        return valid.select(x << count if left else x >> count, 0)
    return x >> count


def _next_after(x: Value, toward: Value, dtype: DType) -> Value:
    narrow = dtypes.is_narrow(dtype)
    word = encoded(x, dtype, dtypes.UINT16) if narrow else bits.bits(x)
    from_zero = bits.is_negative(toward).select(word.like(1 << (8 * dtype.itemsize - 1) | 1), 1)
    word = x.eq(0).select(from_zero, ((toward > x) ^ (x > 0)).select(word - 1, word + 1))
    moved = x.eq(toward).select(toward, decoded(word, dtype) if narrow else word.bitcast(dtype))
    return (bits.is_nan(x) | bits.is_nan(toward)).select(math.nan, moved)


#: The ops whose results need no rounding: they are values of the operands' dtype, or booleans.
_EXACT: dict[str, Callable[..., Value]] = {
    "max": lambda a, b: _extreme(a, b, operator.gt),
    "min": lambda a, b: _extreme(a, b, operator.lt),
    "floor": bits.floor,
    "rint": bits.nearest_integer,
    "signbit": bits.is_negative,
    "shr": lambda x, count: _shift(x, count, left=False),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "eq": Value.eq,
    "ne": Value.ne,
    "lt": operator.lt,
    "le": operator.le,
    "select": Value.select,
    "threefry0": lambda *words: encrypted(*words)[0],
    "threefry1": lambda *words: encrypted(*words)[1],
}

_ROUNDED: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "floor_div": lambda a, b: floor_divmod(a, b)[0],
    "mod": lambda a, b: floor_divmod(a, b)[1],
    "shl": lambda x, count: _shift(x, count, left=True),
    "neg": operator.neg,
    "abs": _absolute,
    "not": operator.invert,
    "sqrt": lambda x: x.builder.apply(Opcode.SQRT, x),
    "exp": exponentials.exp,
    "expm1": exponentials.expm1,
    "log": exponentials.log,
    "log2": exponentials.log2,
    "log10": exponentials.log10,
    "logistic": exponentials.logistic,
    "log1p": exponentials.log1p,
    "tanh": exponentials.tanh,
    "erf": exponentials.erf,
    "pow": exponentials.power,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "atan2": trigonometry.atan2,
}

_ON_BOOLEANS: dict[str, Callable[..., Value]] = {
    "add": operator.or_,
    "max": operator.or_,
    "mul": operator.and_,
    "min": operator.and_,
    "abs": lambda a: a,
    "eq": lambda a, b: ~(a ^ b),
    "ne": operator.xor,
    "lt": lambda a, b: ~a & b,
    "le": lambda a, b: ~a | b,
}

_ON_BITS = ("max", "min", "select", "neg", "abs", "nextafter")
#: The ops that inexact vectors can do. Others need exact cancellation, or exact rounding.
_TOLERANT = ("add", "sub", "mul", "div", "sqrt", "exp", "logistic", "tanh", "erf")


def apply(name: str, args: Sequence[Value], dtype: DType, half: HalfSupport) -> Value:
    """The elementwise op `name`, whose result has `dtype`."""
    if args[-1].dtype == dtypes.BOOL and name in _ON_BOOLEANS:
        return _ON_BOOLEANS[name](*args)
    floats, x = args[0].builder.floats, args[0]
    is_rough = floats in (VectorFloats.APPROXIMATE, VectorFloats.NONE)
    is_float_vector = dtypes.is_float(dtype) and any(arg.lanes > 1 for arg in args)
    if is_float_vector and is_rough and name not in _ON_BITS:
        if floats is VectorFloats.NONE or name not in _TOLERANT:
            raise NeedsScalars(name)
        if len(args) == 1:  # A multiply-add in a series does not keep NaN.
            return rounded(bits.is_nan(x).select(x, _ROUNDED[name](x)), dtype, half)
    if name == "nextafter":
        return _next_after(args[0], args[1], dtype)
    if name in _EXACT:
        return _EXACT[name](*args)
    return rounded(_ROUNDED[name](*args), dtype, half)
