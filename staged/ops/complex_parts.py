"""Between complex numbers and their parts. No kernel sees these: lowering removes them.

As in JAX, the cotangent of `x + iy` is that of `x` minus `i` times that of `y`. So a holomorphic
function's pullback multiplies by its derivative, as a real function's does.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from staged.ir import dtypes
from staged.ir.dtypes import NDArray
from staged.ir.tensor_type import TensorType
from staged.ir.tracing import Array, bind
from staged.ops.elementwise import common_dtype, common_shape, elementwise_primitive


def squared_modulus(x: Array) -> Array:
    """Of real or complex floats."""
    with np.errstate(all="ignore"):  # Outside a trace, the operators are NumPy's.
        return x.real * x.real + x.imag * x.imag if dtypes.is_complex(x.dtype) else x * x


def _part_type(z: TensorType) -> TensorType:
    return TensorType(z.shape, dtypes.real_part(z.dtype))


def _joined_type(*parts: TensorType) -> TensorType:
    dtype = dtypes.complex_of(common_dtype("complex", parts, "f"))
    return TensorType(common_shape("complex", parts), dtype)


def _joined(x: NDArray, y: NDArray) -> NDArray:
    z = np.empty(np.broadcast_shapes(x.shape, y.shape), dtypes.complex_of(x.dtype))
    z.real, z.imag = x, y
    return z


def _on_real_axis(xp: Any, t: Array, *_: Array) -> Array:
    return bind(join, t, xp.zeros((), t.dtype))


def _on_imaginary_axis(xp: Any, t: Array, *_: Array) -> Array:
    return bind(join, xp.zeros((), t.dtype), t)


def _direction(xp: Any, size: Array, z: Array) -> Array:
    return xp.conj(z) / xp.where(size == 0, 1, size)


# fmt: off
real = elementwise_primitive(
    "real", _part_type, np.real, 0, [lambda xp, t, *_: xp.real(t)], [_on_real_axis]
)
imag = elementwise_primitive(
    "imag", _part_type, np.imag, 0,
    [lambda xp, t, *_: xp.imag(t)], [lambda xp, t, *_: _on_imaginary_axis(xp, -t)],
)
join = elementwise_primitive(
    "complex", _joined_type, _joined, 0,
    [_on_real_axis, _on_imaginary_axis],
    [lambda xp, t, *_: xp.real(t), lambda xp, t, *_: -xp.imag(t)],
)
modulus = elementwise_primitive(
    "modulus", _part_type, np.abs, 16,
    [lambda xp, t, size, z: xp.real(t * _direction(xp, size, z))],
    [lambda xp, t, size, z: t * _direction(xp, size, z)],
)
# fmt: on
