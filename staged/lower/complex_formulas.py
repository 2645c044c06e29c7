"""Complex arithmetic and functions, in terms of real parts. Branch cuts are NumPy's."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import staged.numpy as snp
from staged.ir.dtypes import Shape
from staged.ir.primitive import Primitive
from staged.ir.sizes import ceil_div, most
from staged.ir.tracing import Array
from staged.ops import complex_parts
from staged.ops import elementwise as ops

#: tanh is 1 from here on, even in float64.
_SATURATED = 20


class Parts(NamedTuple):
    """A complex array."""

    real: Array
    imag: Array
    #: Whether `imag` is known to be 0, which halves the work of a product.
    is_real: bool = False


def product_by(times: Callable[[Array, Array], Array], z: Parts, w: Parts) -> Parts:
    """The complex form of `times`, which is linear in each of its operands."""
    if w.is_real:
        return Parts(times(z.real, w.real), times(z.imag, w.real))
    if z.is_real:
        return Parts(times(z.real, w.real), times(z.real, w.imag))
    real = times(z.real, w.real) - times(z.imag, w.imag)
    return Parts(real, times(z.real, w.imag) + times(z.imag, w.real))


def _multiply(z: Parts, w: Parts) -> Parts:
    return product_by(operator.mul, z, w)


def product_along(z: Parts, axes: Shape) -> Parts:
    """Multiplies neighbours, until one is left."""
    ends, count = range(-len(axes), 0), math.prod(z.real.shape[axis] for axis in axes)
    shape = [size for axis, size in enumerate(z.real.shape) if axis not in axes]
    parts = [snp.moveaxis(x, axes, ends).reshape(*shape, count) for x in z[:2]]
    for _ in range(most(count).bit_length() or 1):
        half = ceil_div(count + 1, 2) if most(count) < 1 else ceil_div(count, 2)
        widths = [(0, 0)] * len(shape) + [(0, 2 * half - count)]
        pairs = [
            snp.pad(x, widths, constant_values=one).reshape(*shape, half, 2)
            for x, one in zip(parts, (1, 0), strict=True)
        ]
        parts, count = (
            list(_multiply(*(Parts(*(x[..., at] for x in pairs)) for at in (0, 1)))[:2]),
            half,
        )
    return Parts(parts[0].prod(-1), parts[1].sum(-1))


def _divide(z: Parts, w: Parts) -> Parts:
    """Smith's method, which squares nothing."""
    if w.is_real:
        return Parts(z.real / w.real, z.imag / w.real)
    is_wide = abs(w.real) >= abs(w.imag)
    large, small = snp.where(is_wide, w.real, w.imag), snp.where(is_wide, w.imag, w.real)
    ratio = snp.where(large == 0, 0, small / large)
    first, second = snp.where(is_wide, z.real, z.imag), snp.where(is_wide, z.imag, z.real)
    size, turned = large + small * ratio, second - first * ratio
    return Parts((first + second * ratio) / size, snp.where(is_wide, turned, -turned) / size)


def _scaled(size: Array, wave: Array) -> Array:
    """On an axis the wave is 0, and stays so even if `size` overflows."""
    return snp.where(wave == 0, wave, size * wave)


def _exp(z: Parts) -> Parts:
    size = snp.exp(z.real)
    return Parts(size * snp.cos(z.imag), _scaled(size, snp.sin(z.imag)))


def _expm1(z: Parts) -> Parts:
    real = snp.expm1(z.real) * snp.cos(z.imag) - 2 * snp.square(snp.sin(z.imag / 2))
    return Parts(real, _exp(z).imag)


def _log_modulus(x: Array, y: Array, x_less_one: Array) -> Array:
    """Near the unit circle, the modulus itself would have lost the digits that matter."""
    modulus, excess = snp.hypot(x, y), x_less_one * (x + 1) + y * y
    return snp.where(abs(modulus - 1) < 0.5, snp.log1p(excess) / 2, snp.log(modulus))


def _log(z: Parts, base: float = math.e) -> Parts:
    large, small = snp.maximum(abs(z.real), abs(z.imag)), snp.minimum(abs(z.real), abs(z.imag))
    parts = _log_modulus(large, small, large - 1), snp.atan2(z.imag, z.real)
    return Parts(*(x if base == math.e else x / math.log(base) for x in parts))


def _log1p(z: Parts) -> Parts:
    return Parts(_log_modulus(z.real + 1, z.imag, z.real), snp.atan2(z.imag, z.real + 1))


def _sqrt(z: Parts) -> Parts:
    large = snp.sqrt(snp.hypot(z.real, z.imag) / 2 + abs(z.real) / 2)
    small = snp.where(large == 0, 0, snp.where(snp.isinf(z.imag), large, abs(z.imag) / (2 * large)))
    real, imag = (snp.where(z.real < 0, *pair) for pair in ((small, large), (large, small)))
    return Parts(real, snp.copysign(imag, z.imag))


def _power(z: Parts, w: Parts) -> Parts:
    found, is_one = _exp(_multiply(w, _log(z))), (w.real == 0) & (w.imag == 0)
    is_plain = is_one | ((z.real == 0) & (z.imag == 0) & (w.real > 0))
    return Parts(snp.where(is_plain, is_one, found.real), snp.where(is_plain, 0, found.imag))


def _sin(z: Parts) -> Parts:
    return Parts(_scaled(snp.cosh(z.imag), snp.sin(z.real)), snp.sinh(z.imag) * snp.cos(z.real))


def _cos(z: Parts) -> Parts:
    return Parts(snp.cosh(z.imag) * snp.cos(z.real), -_scaled(snp.sinh(z.imag), snp.sin(z.real)))


def _tanh(z: Parts) -> Parts:
    x = snp.clip(z.real, -_SATURATED, _SATURATED)
    sinh, cosine = snp.sinh(x), snp.cos(z.imag)
    size, beyond = sinh * sinh + cosine * cosine, snp.exp(-2 * abs(z.real - x))
    return Parts(sinh * snp.cosh(x) / size, snp.sin(z.imag) * cosine / size * beyond)


def _tan(z: Parts) -> Parts:
    imag, real, _ = _tanh(Parts(z.imag, z.real))
    return Parts(real, imag)


#: Each takes and gives `Parts`, or gives one real array. Any other op treats the two parts alike.
FORMULAS: dict[Primitive, Callable[..., Any]] = {
    complex_parts.modulus: lambda z: snp.hypot(z.real, z.imag),
    ops.mul: _multiply,
    ops.div: _divide,
    ops.exp: _exp,
    ops.expm1: _expm1,
    ops.log: _log,
    ops.log2: lambda z: _log(z, 2),
    ops.log10: lambda z: _log(z, 10),
    ops.log1p: _log1p,
    ops.sqrt: _sqrt,
    ops.power: _power,
    ops.sin: _sin,
    ops.cos: _cos,
    ops.tan: _tan,
    ops.tanh: _tanh,
    ops.equal: lambda z, w: (z.real == w.real) & (z.imag == w.imag),
    ops.not_equal: lambda z, w: (z.real != w.real) | (z.imag != w.imag),
    ops.convert: lambda z: (z.real != 0) | (z.imag != 0),
}
