"""The table from an elementwise primitive's name to its instructions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from staged.ir import dtypes
from staged.ir.dtypes import DType
from staged.lower.loops import Value
from staged.lower.numerics import bits, exponentials, trigonometry
from staged.lower.numerics.formats import HalfSupport, rounded


def _extreme(a: Value, b: Value, beats: Callable[[Value, Value], Value]) -> Value:
    """NaN wins, as in NumPy. The targets' own min and max would lose it."""
    if a.constant is not None:
        a, b = b, a
    chosen = beats(b, a).select(b, a)
    may_be_nan = dtypes.is_float(b.dtype) and (b.constant is None or b.constant != b.constant)
    return bits.is_nan(b).select(b, chosen) if may_be_nan else chosen


def _absolute(x: Value) -> Value:
    return bits.magnitude(x) if dtypes.is_float(x.dtype) else (x < 0).select(-x, x)


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """NumPy's results, without the divisions by 0 and -1 on which processors trap."""
    signed = a.dtype.kind == "i"
    divisor = (b.eq(0) | b.eq(-1) if signed else b.eq(0)).select(1, b)
    quotient = a / divisor
    rest = a - quotient * divisor
    if signed:
        below = rest.ne(0) & ((rest ^ b) < 0)
        quotient = b.eq(-1).select(-a, below.select(quotient - 1, quotient))
        rest = below.select(rest + b, rest)
    return b.eq(0).select(0, quotient), rest


#: Their results are always values of the operands' dtype, or booleans.
_EXACT: dict[str, Callable[..., Value]] = {
    "max": lambda a, b: _extreme(a, b, operator.gt),
    "min": lambda a, b: _extreme(a, b, operator.lt),
    "floor": bits.floor,
    "mod": lambda a, b: _divmod(a, b)[1],
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "eq": Value.eq,
    "ne": Value.ne,
    "lt": operator.lt,
    "le": operator.le,
    "select": Value.select,
}

_ROUNDED: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "floor_div": lambda a, b: _divmod(a, b)[0],
    "neg": operator.neg,
    "abs": _absolute,
    "not": operator.invert,
    "sqrt": lambda x: x.builder.apply("sqrt", x),
    "exp": exponentials.exp,
    "expm1": exponentials.expm1,
    "log": exponentials.log,
    "log1p": exponentials.log1p,
    "tanh": exponentials.tanh,
    "erf": exponentials.erf,
    "pow": exponentials.power,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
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


def apply(name: str, args: Sequence[Value], dtype: DType, half: HalfSupport) -> Value:
    """The elementwise op `name`, whose result has `dtype`."""
    if args[-1].dtype == dtypes.BOOL and name in _ON_BOOLEANS:
        return _ON_BOOLEANS[name](*args)
    if name in _EXACT:
        return _EXACT[name](*args)
    return rounded(_ROUNDED[name](*args), dtype, half)
