"""Arithmetic on single elements that follow from varying sizes.

An integer is a `Size`, a bool is a `Size` that is 0 or 1, and a float is a `Ratio`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from staged.ir import dtypes
from staged.ir.dtypes import DType
from staged.ir.primitive import Primitive
from staged.ir.sizes import Size, indicator, maximum, minimum, most, varies
from staged.ops import elementwise, reductions

#: Exporters write the largest integer for "no limit", which leaves no room for arithmetic.
_HUGE = 2**31 - 1


class NeedsSizes(Exception):
    """A value cannot be worked out without the sizes of the present call."""


@dataclass(frozen=True)
class Ratio:
    """A float that is `top / bottom`, but for some `roundings`. `bottom` is positive.

    It is exact wherever that is whole, and never rounds as far as a whole number elsewhere.
    """

    top: int
    bottom: int = 1
    roundings: int = 0


def is_symbolic(element: Any) -> bool:
    return type(element) in (Size, Ratio)


def concrete(element: Any) -> Any:
    """The element in the present call. Its sizes then stay fixed, and the trace is made again."""
    if type(element) is Ratio:
        return concrete(element.top) / concrete(element.bottom)
    return element.concrete("this node") if type(element) is Size else element


def _ratio(element: Any, exact: bool = True) -> Ratio:
    if type(element) is not Ratio:
        if not math.isfinite(element):
            raise NeedsSizes
        return Ratio(*float(element).as_integer_ratio())
    if exact and element.roundings:
        raise NeedsSizes
    return element


def _rounded(top: int, bottom: int, dtype: DType, roundings: int = 0) -> Any:
    """`top / bottom` as a float of `dtype`."""
    if top % bottom == 0 and not roundings:
        top, bottom = top // bottom, 1
    roundings += varies(bottom) or bottom.bit_count() > 1
    digits = 2 ** np.finfo(dtype).nmant if dtype.kind == "f" else 2**7
    limit = digits // (2 * roundings) if roundings else 2 * digits
    # Each comparison that the bounds leave open is a condition on the calls that a trace serves.
    if not (bottom <= limit and -limit <= top <= limit):
        raise NeedsSizes
    return Ratio(top, bottom, roundings) if varies(top, bottom) else top / bottom


def _float_sum(dtype: DType, first: Any, second: Any, sign: int = 1) -> Any:
    a, b = _ratio(first, exact=False), _ratio(second, exact=False)
    if 1 not in (a.bottom, b.bottom):
        a, b = _ratio(first), _ratio(second)
    top = a.top * b.bottom + sign * b.top * a.bottom
    return _rounded(top, a.bottom * b.bottom, dtype, a.roundings + b.roundings)


def _float_product(dtype: DType, first: Any, second: Any) -> Any:
    a, b = _ratio(first), _ratio(second)
    return _rounded(a.top * b.top, a.bottom * b.bottom, dtype)


def _float_quotient(dtype: DType, first: Any, second: Any) -> Any:
    a, b = _ratio(first), _ratio(second)
    sign = 1 if _nonzero(b.top) > 0 else -1
    return _rounded(sign * a.top * b.bottom, sign * a.bottom * b.top, dtype)


def _nonzero(divisor: int) -> int:
    if not (divisor > 0 or divisor < 0):
        raise NeedsSizes
    return divisor


def whole(element: Any) -> int:
    """The size that a float is."""
    if (ratio := _ratio(element)).bottom != 1:
        raise NeedsSizes
    return ratio.top


def _differ(first: int, second: int) -> int:
    return indicator(first - second) + indicator(second - first)


def _select(condition: int, first: Any, second: Any) -> Any:
    are_small = all(isinstance(x, int | Size) and most(abs(x)) < _HUGE for x in (first, second))
    if varies(condition) and are_small:
        return second + condition * (first - second)
    return first if condition > 0 else second


def _converted(element: Any, old: DType, new: DType) -> Any:
    if dtypes.is_float(old):
        ratio = _ratio(element, exact=False)
        if dtypes.is_float(new):
            return _rounded(ratio.top, ratio.bottom, new, ratio.roundings)
        if new == dtypes.BOOL:
            return _differ(ratio.top, 0)
        element = maximum(ratio.top, 0) // ratio.bottom - maximum(-ratio.top, 0) // ratio.bottom
    if dtypes.is_float(new):
        return _rounded(element, 1, new)
    return _differ(element, 0) if new == dtypes.BOOL else _fitting(element, new)


def _fitting(size: int, dtype: DType) -> int:
    low, high = dtypes.extremes(dtype)
    if not int(low) <= size <= int(high):
        raise NeedsSizes
    return size


def _nearest_even(dtype: DType, a: Ratio) -> Any:
    up, rest = divmod(2 * a.top + a.bottom, 2 * a.bottom)
    return _rounded(up - (1 - indicator(rest)) * (up % 2), 1, dtype)


def _floor_quotient(first: int, second: int) -> int:
    return first // _nonzero(second)


_COMPARISONS: dict[Primitive, Callable[..., int]] = {
    elementwise.equal: lambda a, b: 1 - _differ(a, b),
    elementwise.not_equal: _differ,
    elementwise.less: lambda a, b: indicator(b - a),
    elementwise.less_equal: lambda a, b: indicator(b - a + 1),
}
_ON_INTEGERS: dict[Primitive, Callable[..., int]] = {
    **_COMPARISONS,
    elementwise.add: operator.add,
    elementwise.sub: operator.sub,
    elementwise.mul: operator.mul,
    elementwise.floor_div: _floor_quotient,
    elementwise.mod: lambda a, b: a - _floor_quotient(a, b) * b,
    elementwise.neg: operator.neg,
    elementwise.absolute: abs,
    elementwise.maximum: maximum,
    elementwise.minimum: minimum,
}
_ON_BOOLS: dict[Primitive, Callable[..., int]] = {
    **_COMPARISONS,
    **dict.fromkeys((elementwise.bitwise_and, elementwise.mul, elementwise.minimum), minimum),
    **dict.fromkeys((elementwise.bitwise_or, elementwise.add, elementwise.maximum), maximum),
    elementwise.bitwise_xor: _differ,
    elementwise.bitwise_not: lambda a: 1 - a,
}
_ON_FLOATS: dict[Primitive, Callable[..., Any]] = {
    elementwise.add: _float_sum,
    elementwise.sub: lambda dtype, a, b: _float_sum(dtype, a, b, -1),
    elementwise.mul: _float_product,
    elementwise.div: _float_quotient,
    elementwise.neg: lambda dtype, a: Ratio(-a.top, a.bottom, a.roundings),
    elementwise.rint: _nearest_even,
    elementwise.floor: lambda dtype, a: _rounded(a.top // a.bottom, 1, dtype),
}
#: The elementwise op with which each reduction combines.
COMBINERS = {
    reductions.reduce_sum: elementwise.add,
    reductions.reduce_prod: elementwise.mul,
    reductions.reduce_max: elementwise.maximum,
    reductions.reduce_min: elementwise.minimum,
}


def applied(primitive: Primitive, types: list[DType], result: DType, *elements: Any) -> Any:
    """An elementwise primitive on one element of each operand, whose dtypes are `types`."""
    if not any(map(is_symbolic, elements)):
        arrays = list(map(np.asarray, elements, types))
        params = {"dtype": result} if primitive is elementwise.convert else {}
        return primitive.run(arrays, params)[0].item()
    elements = tuple(int(x) if type(x) is bool else x for x in elements)
    if primitive is elementwise.select:
        return _select(*elements)
    if primitive is elementwise.convert:
        return _converted(elements[0], types[0], result)
    if not dtypes.is_float(types[0]):
        if rule := (_ON_BOOLS if types[0] == dtypes.BOOL else _ON_INTEGERS).get(primitive):
            return _fitting(rule(*elements), result)
    elif primitive in _ON_FLOATS:
        return _ON_FLOATS[primitive](result, *elements)
    elif primitive in _COMPARISONS:
        a, b = map(_ratio, elements)
        return _COMPARISONS[primitive](a.top * b.bottom, b.top * a.bottom)
    elif primitive in _ON_INTEGERS:
        return _rounded(_ON_INTEGERS[primitive](*map(whole, elements)), 1, result)
    raise NeedsSizes
