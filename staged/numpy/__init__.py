"""NumPy's functions for traced code, with JAX's promotion. Outside a trace they run on NumPy.

Python numbers become 32-bit, unless they meet an array whose dtype they can take, and 64-bit arrays
stay 64-bit. Shapes, axes and counts must be known while tracing. Where a function takes
`axis=None`, it works on all the elements. There are no complex numbers, and no `out` arguments.
"""

import sys
from typing import TYPE_CHECKING, Any

import numpy as _numpy
from numpy import (
    bool,
    bool_,
    e,
    euler_gamma,
    float16,
    float32,
    float64,
    inf,
    int8,
    int16,
    int32,
    int64,
    nan,
    newaxis,
    pi,
    uint8,
    uint16,
    uint32,
    uint64,
)

from staged.ir.dtypes import ml_dtypes as _ml_dtypes
from staged.ir.tracing import Array as ndarray
from staged.numpy import _methods, linalg
from staged.numpy._assembling import (
    append,
    array_split,
    atleast_1d,
    atleast_2d,
    broadcast_arrays,
    diag,
    diagonal,
    from_dlpack,
    hstack,
    isin,
    linspace,
    meshgrid,
    repeat,
    tile,
    trace,
    unstack,
    vstack,
)
from staged.numpy._creation import (
    arange,
    array,
    asarray,
    astype,
    eye,
    full,
    full_like,
    identity,
    ones,
    ones_like,
    tri,
    tril,
    triu,
    zeros,
    zeros_like,
)
from staged.numpy._cumulative import cumprod, cumsum, cumulative_prod, cumulative_sum, diff
from staged.numpy._dtypes import can_cast, isdtype, ndim, result_type, shape, size
from staged.numpy._einsum import einsum
from staged.numpy._elementwise import (
    absolute,
    add,
    atan2,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    ceil,
    clip,
    cos,
    divide,
    equal,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    invert,
    isfinite,
    isinf,
    isnan,
    left_shift,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logical_and,
    logical_not,
    logical_or,
    maximum,
    minimum,
    multiply,
    negative,
    nextafter,
    not_equal,
    power,
    reciprocal,
    remainder,
    right_shift,
    rint,
    signbit,
    sin,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    where,
)
from staged.numpy._indexing import (
    dynamic_index_in_dim,
    dynamic_slice,
    dynamic_slice_in_dim,
    take,
    take_along_axis,
)
from staged.numpy._padding import pad
from staged.numpy._products import dot, inner, kron, matmul, outer, tensordot, vdot, vecdot
from staged.numpy._reductions import (
    all,
    allclose,
    any,
    argmax,
    argmin,
    array_equal,
    count_nonzero,
    max,
    mean,
    min,
    prod,
    std,
    sum,
    var,
)
from staged.numpy._shapes import (
    broadcast_shapes,
    broadcast_to,
    concatenate,
    expand_dims,
    flip,
    matrix_transpose,
    moveaxis,
    ravel,
    reshape,
    roll,
    split,
    squeeze,
    stack,
    swapaxes,
    transpose,
)
from staged.numpy._sorting import argsort, searchsorted, sort
from staged.numpy._special import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atanh,
    copysign,
    cosh,
    deg2rad,
    exp2,
    hypot,
    imag,
    isclose,
    logaddexp,
    logical_xor,
    nan_to_num,
    positive,
    rad2deg,
    round,
    sign,
    sinh,
    trunc,
)
from staged.numpy._updating import at, dynamic_update_slice, dynamic_update_slice_in_dim
from staged.ops.refusal import refuse

__array_api_version__ = "2024.12"

abs = absolute
amax = max
amin = min
arccos = acos
arccosh = acosh
arcsin = asin
arcsinh = asinh
arctan = atan
arctan2 = atan2
arctanh = atanh
around = round
bitwise_invert = bitwise_not = invert
bitwise_left_shift = left_shift
bitwise_right_shift = right_shift
concat = concatenate
empty = zeros
empty_like = zeros_like
mod = remainder
permute_dims = transpose
pow = power
real = conj = conjugate = positive
true_divide = divide

if TYPE_CHECKING:
    from ml_dtypes import bfloat16, finfo, iinfo
    from numpy import dtype

__all__ = [
    "abs", "absolute", "acos", "acosh", "add", "all", "allclose", "amax", "amin", "any", "append",
    "arange", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "argmax",
    "argmin", "argsort", "around", "array", "array_equal", "array_split", "asarray", "asin",
    "asinh", "astype", "at", "atan", "atan2", "atanh", "atleast_1d", "atleast_2d", "bfloat16",
    "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "bool", "bool_", "broadcast_arrays", "broadcast_shapes",
    "broadcast_to", "can_cast", "ceil", "clip", "concat", "concatenate", "conj", "conjugate",
    "copysign", "cos", "cosh", "count_nonzero", "cumprod", "cumsum", "cumulative_prod",
    "cumulative_sum", "deg2rad", "diag", "diagonal", "diff", "divide", "dot", "dtype",
    "dynamic_index_in_dim", "dynamic_slice", "dynamic_slice_in_dim", "dynamic_update_slice",
    "dynamic_update_slice_in_dim", "e", "einsum", "empty", "empty_like", "equal", "euler_gamma",
    "exp", "exp2", "expand_dims", "expm1", "eye", "finfo", "flip", "float16", "float32", "float64",
    "floor", "floor_divide", "from_dlpack", "full", "full_like", "greater", "greater_equal",
    "hstack", "hypot", "identity", "iinfo", "imag", "inf", "inner", "int8", "int16", "int32",
    "int64", "invert", "isclose", "isdtype", "isfinite", "isin", "isinf", "isnan", "kron",
    "left_shift", "less", "less_equal", "linalg", "linspace", "log", "log1p", "log2", "log10",
    "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "matmul",
    "matrix_transpose", "max", "maximum", "mean", "meshgrid", "min", "minimum", "mod", "moveaxis",
    "multiply", "nan", "nan_to_num", "ndarray", "ndim", "negative", "newaxis", "nextafter",
    "not_equal", "ones", "ones_like", "outer", "pad", "permute_dims", "pi", "positive", "pow",
    "power", "prod", "rad2deg", "ravel", "real", "reciprocal", "remainder", "repeat", "reshape",
    "result_type", "right_shift", "rint", "roll", "round", "searchsorted", "shape", "sign",
    "signbit", "sin", "sinh", "size", "sort", "split", "sqrt", "square", "squeeze", "stack", "std",
    "subtract", "sum", "swapaxes", "take", "take_along_axis", "tan", "tanh", "tensordot", "tile",
    "trace", "transpose", "tri", "tril", "triu", "true_divide", "trunc", "uint8", "uint16",
    "uint32", "uint64", "unstack", "var", "vdot", "vecdot", "vstack", "where", "zeros",
    "zeros_like",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in ("bfloat16", "dtype", "finfo", "iinfo"):
        refuse(__name__, name, __all__)
    module = _ml_dtypes()  # With it imported, NumPy knows the name "bfloat16" too.
    return globals().setdefault(name, getattr(_numpy if name == "dtype" else module, name))


_methods.install(sys.modules[__name__])
