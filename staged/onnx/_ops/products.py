"""Matrix products."""

from __future__ import annotations

from typing import Any

import numpy as np

import staged.numpy as snp
from staged.frontend import Array
from staged.onnx._codes import Dequantised, integer_operands, real, rescaled
from staged.onnx._table import op

op("Einsum", multiplies=True)(
    lambda *xs, equation: snp.astype(snp.einsum(equation, *xs), xs[0].dtype)
)


@op("MatMul", multiplies=True, takes_codes=True)
def _matmul(a: Any, b: Any) -> Array:
    has_matrices = min(real(a).ndim, real(b).ndim) > 1
    if has_matrices and (found := integer_operands(a, b, ((-2,), (-1,)), real(a).shape[-1])):
        return rescaled(snp.matmul(*found[:2]), *found[2:])
    a, b = real(a), b.as_weights() if isinstance(b, Dequantised) else b
    return snp.matmul(a, b)


def _transposed(x: Any) -> Any:
    return x.transposed() if isinstance(x, Dequantised) else snp.transpose(x)


@op("Gemm", multiplies=True, takes_codes=True)
def gemm(
    a: Any,
    b: Any,
    c: Array = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    def scaled(x: Array, factor: float) -> Array:
        if x.dtype.kind in "iu" and float(factor).is_integer() and factor != 1:
            return snp.multiply(x, np.int64(factor).astype(x.dtype))  # A float would round `x`.
        return x if factor == 1 else snp.multiply(x, factor)

    if transA and real(a).ndim > 1:
        a = _transposed(a) if real(a).ndim == 2 else snp.matrix_transpose(real(a))
    product = _matmul(a, _transposed(b) if transB else b)
    y = scaled(product, alpha)
    if c is not None and beta:
        y = snp.add(y, scaled(snp.astype(c, product.dtype), beta))
    return snp.astype(y, product.dtype)


op("Det", widens=True)(lambda x: snp.linalg.det(x))
