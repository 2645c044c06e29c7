"""Files in float16 or bfloat16, which are computed as `precision` computes one in float32.

Arithmetic leaves its results in float32, and a product's operands are narrowed under the guard.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import staged.numpy as snp
from staged.frontend import Array, in_stored_dtype, watched
from staged.onnx._codes import real
from staged.onnx._table import Op

_NARROW = (np.dtype(snp.float16), np.dtype(snp.bfloat16))


class Unrounded(NamedTuple):
    """A float16 or bfloat16 tensor that is still in float32.

    It stays so through arithmetic and through ops that only select or move values, and is rounded
    where any other op reads it. So a norm that an exporter has written out as separate nodes cannot
    overflow in its squares. For a sequence of such tensors, `wide` is a list.
    """

    wide: Array
    dtype: np.dtype[Any]
    #: Whether the guard is to check its rounding.
    follows_product: bool = False
    #: Whether it is straight from a `Cast`, so that a cast back asks for nothing but the rounding.
    is_cast: bool = False

    @property
    def ndim(self) -> int:
        return int(self.wide.ndim)


def rounded(value: Any) -> Any:
    if not isinstance(value, Unrounded):
        return real(value)
    if isinstance(value.wide, list):
        return [rounded(value._replace(wide=item)) for item in value.wide]
    wide = watched(value.wide, value.dtype) if value.follows_product else value.wide
    return snp.astype(wide, value.dtype)


def _widened(value: Any) -> Any:
    if isinstance(value, Unrounded):
        return value.wide
    if isinstance(value, list):
        return list(map(_widened, value))
    return snp.astype(value, snp.float32) if _is_narrow(value) else value


def _is_narrow(value: Any) -> bool:
    return hasattr(value, "dtype") and value.dtype in _NARROW


def cast(convert: Callable[[Any], Any], value: Any) -> Any:
    """Another float gets the unrounded value. An integer does not: 2.9999 may stand for 3."""
    if not isinstance(value, Unrounded):
        result = convert(value)
        is_narrowed = value.dtype == snp.float32 and _is_narrow(result) and value.ndim
        return Unrounded(value, result.dtype, is_cast=True) if is_narrowed else result
    result = convert(value.wide)
    if result.dtype == value.dtype:
        return value
    return convert(rounded(value)) if result.dtype.kind in "biu" or value.is_cast else result


class Treatment:
    """How one node's inputs are read, and what its results stand for."""

    def __init__(self, op: Op, inputs: list[Any]) -> None:
        self._op, self._narrow, self._widens = op, None, op.widens
        if op.moves:
            inputs = [x for at, x in enumerate(inputs) if at in op.moves]
            self._narrow = next((x.dtype for x in inputs if isinstance(x, Unrounded)), None)
            self._widens = self._narrow is not None
        elif (op.widens or op.multiplies) and _is_narrow(inputs[0]):
            self._narrow, self._widens = inputs[0].dtype, True
        self._follows_product = op.multiplies or any(
            isinstance(x, Unrounded) and x.follows_product for x in inputs
        )

    def read(self, value: Any) -> Any:
        return _widened(value) if self._widens else rounded(value)

    def scope(self) -> contextlib.AbstractContextManager[None]:
        if self._narrow is None or not self._op.multiplies:
            return contextlib.nullcontext()
        return in_stored_dtype(self._narrow)

    def results(self, found: list[Any]) -> list[Any]:
        if self._narrow is None:
            return found
        return [
            Unrounded(x, self._narrow, self._follows_product)
            if at not in self._op.statistics and (isinstance(x, list) or x.dtype == snp.float32)
            else x
            for at, x in enumerate(found)
        ]
