"""The parts of complex numbers. Each function takes real ones too."""

from __future__ import annotations

import math

from staged.ir import dtypes
from staged.ir.tracing import Array
from staged.numpy._elementwise import atan2, multiply, negative
from staged.ops import complex_parts
from staged.ops.operands import bind_broadcast, broadcast, operand


def iscomplexobj(x: Array) -> bool:
    """Whether the dtype of `x` is complex, whatever its values."""
    return dtypes.is_complex(operand(x).dtype)


def real(val: Array, /) -> Array:
    """The real part of each element."""
    return bind_broadcast("real", complex_parts.real, x) if iscomplexobj(x := operand(val)) else x


def imag(val: Array, /) -> Array:
    """The imaginary part of each element: for a real array, zeros in its dtype."""
    if iscomplexobj(x := operand(val)):
        return bind_broadcast("imag", complex_parts.imag, x)
    return broadcast(operand(0, x.dtype), x.shape)


def conj(x: Array, /) -> Array:
    """Each element with its imaginary part negated."""
    return from_parts(real(x), negative(imag(x))) if iscomplexobj(x := operand(x)) else x


def angle(z: Array, deg: bool = False) -> Array:
    """Each element's angle from the real axis: from -pi to pi, or with `deg` in degrees."""
    radians = atan2(imag(z), real(z))
    return multiply(radians, 180 / math.pi) if deg else radians


def from_parts(real: Array, imag: Array) -> Array:
    return bind_broadcast("complex", complex_parts.join, real, imag)
