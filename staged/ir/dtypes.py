"""The element types, and the meaning of a conversion between them.

bfloat16 comes from ml_dtypes, which takes several times as long to import as the rest of staged.
So it is made when it is first asked for, and is otherwise known by its kind.
"""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import numpy as np

from staged.errors import DTypeError
from staged.support.locks import delays_fork

DType: TypeAlias = np.dtype[Any]
NDArray: TypeAlias = np.ndarray[Any, Any]
Shape: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)

#: Sets of dtypes, by NumPy's letters for their kinds.
Kinds: TypeAlias = str
BOOLS, INTEGERS, FLOATS, COMPLEX = "b", "iu", "fV", "c"
INEXACT, REALS = FLOATS + COMPLEX, INTEGERS + FLOATS
NUMBERS, ORDERED = REALS + COMPLEX, BOOLS + REALS
ALL = BOOLS + NUMBERS

#: The dtypes that a kernel can hold, but for bfloat16.
NUMPY_OWN = (
    BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FLOAT16, FLOAT32, FLOAT64
)  # fmt: skip
# NumPy computes `name` slowly, in Python.
_NAMES = {dtype: dtype.name for dtype in (*NUMPY_OWN, COMPLEX64, COMPLEX128)}
_BY_NAME = {name: dtype for dtype, name in _NAMES.items()}
_CANONICAL = {dtype: dtype for dtype in _NAMES}
_PYTHON_TYPES = {bool: BOOL, int: INT32, float: FLOAT32, complex: COMPLEX64}


def ml_dtypes() -> Any:
    with delays_fork:
        import ml_dtypes

    return ml_dtypes


@functools.cache
def bfloat16() -> DType:
    dtype: DType = np.dtype(ml_dtypes().bfloat16)
    _CANONICAL[dtype] = dtype
    return dtype


def is_canonical(dtype: DType) -> bool:
    """Whether `dtype` is supported as it is. For bfloat16, false until `bfloat16()` has run."""
    return dtype in _CANONICAL


def canonical(dtype: Any, subject: str = "") -> DType:
    """The supported, native-order dtype that `dtype` spells. Python's types are 32-bit."""
    if isinstance(dtype, type) and dtype in _PYTHON_TYPES:
        return _PYTHON_TYPES[dtype]
    if isinstance(dtype, str) and dtype == "bfloat16":
        return bfloat16()
    try:
        if (spelled := np.dtype(dtype)) in _CANONICAL:
            return _CANONICAL[spelled]
        return bfloat16() if spelled.name == "bfloat16" else _BY_NAME[spelled.name]
    except (TypeError, ValueError, KeyError):
        cause = f"{subject} has the unsupported dtype" if subject else "unsupported dtype"
        raise DTypeError(f"{cause} {dtype}", f"The dtypes are {names(ALL)}.") from None


def name(dtype: DType) -> str:
    return "bfloat16" if is_bfloat16(dtype) else _NAMES[dtype]


def names(kinds: Kinds) -> str:
    own = [name for dtype, name in _NAMES.items() if dtype.kind in kinds]
    return ", ".join(own + ["bfloat16"] * ("V" in kinds))


def is_float(dtype: DType) -> bool:
    return dtype.kind in FLOATS


def is_complex(dtype: DType) -> bool:
    return dtype.kind == COMPLEX


def is_inexact(dtype: DType) -> bool:
    """Whether it is a float or a complex dtype: one that rounds, and has derivatives."""
    return dtype.kind in INEXACT


def real_part(dtype: DType) -> DType:
    """The dtype of a complex number's parts. Any other dtype is its own."""
    return {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}.get(dtype, dtype)


def complex_of(dtype: DType) -> DType:
    """The complex dtype in which values of `dtype` are computed."""
    return COMPLEX128 if real_part(dtype).itemsize == 8 else COMPLEX64


def in_64_bits(dtype: DType) -> DType:
    """float64 or complex128: what the oracle computes an inexact dtype in."""
    return COMPLEX128 if is_complex(dtype) else FLOAT64


def in_32_bits(dtype: DType) -> DType:
    """What any `precision` computes `dtype` in."""
    return {FLOAT64: FLOAT32, COMPLEX128: COMPLEX64}.get(dtype, dtype)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.kind == "V"


def is_narrow(dtype: DType) -> bool:
    """Whether it is float16 or bfloat16."""
    return dtype.itemsize == 2 and dtype.kind in FLOATS


def is_integer(dtype: DType) -> bool:
    return dtype.kind in INTEGERS


def accumulator(dtype: DType) -> DType:
    # Summed in float32: a float16 sum of ones stops growing at 2,048.
    return FLOAT32 if is_narrow(dtype) else dtype


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value of `dtype`, which for floats are the infinities."""
    if is_integer(dtype):
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)


def float_info(dtype: DType) -> Any:
    """NumPy's `finfo`, for bfloat16 too."""
    return (ml_dtypes() if is_bfloat16(dtype) else np).finfo(dtype)


def cast(array: NDArray, dtype: DType) -> NDArray:
    """NumPy's `astype`, except where that is undefined: floats saturate, and NaN becomes 0.

    A complex number that becomes a real one loses its imaginary part, without a warning.
    """
    with np.errstate(all="ignore"):
        if is_complex(array.dtype) and dtype.kind in REALS:
            array = array.real
        if is_float(array.dtype) and is_integer(dtype):
            low, high = extremes(dtype)
            wide = np.nan_to_num(array.astype(FLOAT64), nan=0.0)
            too_high = wide >= float(high + 1)
            inside = np.where(too_high, 0, np.maximum(wide, float(low))).astype(dtype)
            return np.where(too_high, dtype.type(high), inside)
        has_bfloat16 = is_bfloat16(array.dtype) or is_bfloat16(dtype)
        if has_bfloat16 and array.dtype not in (dtype, FLOAT64):
            array = array.astype(FLOAT32, copy=False)
        return array.astype(dtype, copy=False)
