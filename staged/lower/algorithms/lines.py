"""The primitives whose kernels hold a whole line of an array in scratch, and work on it there."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from staged.ir import scalar
from staged.ir.dtypes import NDArray
from staged.ir.index import ZERO
from staged.ir.primitive import Element, Kind, Operand, Primitive
from staged.ir.scalar import Expr
from staged.ir.tensor_type import TensorType
from staged.ops.rules import replaced


class Lines(NamedTuple):
    """The longest lines that one task of a target can sort and transform.

    The defaults fit any Vulkan device's shared memory, in 64 bits.
    """

    sorted: int = 1024
    transformed: int = 512


def _network_index(element: Element, x: Operand, is_bitonic: bool) -> Expr:
    (axis,), (*row, place) = element.reduction_axes(x.type.shape[-1:]), element.coords
    key = x.at((*row, axis.index))
    return scalar.make("sorted", key.dtype, key, index=place, bound=(axis,), detail=is_bitonic)


#: Sorts int32 or int64 along the last axis, which may have several. With `is_bitonic`, each line
#: rises and then falls, and its length is a power of two.
network = Primitive(
    "network",
    Kind.LINE,
    lambda x, is_bitonic: x,
    lambda x, is_bitonic: np.sort(x),
    _network_index,
    cost=32,
)


def _butterflies_type(
    real: TensorType, imag: TensorType, roots: TensorType, axis: int, kept: int
) -> TensorType:
    return TensorType((2, *replaced(real.shape, axis, kept)), real.dtype)


def _butterflies(real: NDArray, imag: NDArray, roots: NDArray, axis: int, kept: int) -> NDArray:
    whole = np.fft.fft(real + 1j * imag, roots.shape[1], axis).take(range(kept), axis)
    return np.stack([whole.real, whole.imag]).astype(real.dtype)


def _butterflies_index(
    element: Element, real: Operand, imag: Operand, roots: Operand, axis: int, kept: int
) -> Expr:
    part, coords = element.coords[0], element.coords[1:]
    (along,) = element.reduction_axes((real.type.shape[axis],))
    turn = element.lookup_axis(roots.type.shape[1])
    args = [x.at(replaced(coords, axis, along.index)) for x in (real, imag)]
    args += [roots.at((ZERO + at, turn.index)) for at in range(2)]
    first, second = (
        scalar.make(
            "fourier", args[0].dtype, *args, index=coords[axis], bound=(along, turn), detail=at
        )
        for at in range(2)
    )
    return scalar.select_within(part, 1, first, second)


#: butterflies(real, imag, roots): the two parts of `dft`, stacked. `roots` has those of
#: exp(-2 pi i k / length) for each k. The length has only small factors, and `kept` is 2 or more.
butterflies = Primitive(
    "butterflies", Kind.LINE, _butterflies_type, _butterflies, _butterflies_index, cost=32
)

#: The sizes of the transforms that a kernel does in registers.
RADICES = 8, 10, 9, 7, 6, 5, 4, 3, 2, 11, 13


def radices_of(length: int) -> list[int] | None:
    """Factors of `length` from `RADICES`, or None if it has a larger prime factor."""
    found = []
    for radix in RADICES:
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None
