"""Matrix products."""

from __future__ import annotations

import staged.numpy as snp
from staged.frontend import Array
from staged.onnx._table import op

op("Einsum")(lambda *xs, equation: snp.astype(snp.einsum(equation, *xs), xs[0].dtype))


@op("MatMul", accumulates=True)
def _matmul(a: Array, b: Array) -> Array:
    is_half = a.dtype in (snp.float16, snp.bfloat16)
    return snp.matmul(a, b, preferred_element_type=snp.float32 if is_half else None)


@op("Gemm", accumulates=True)
def _gemm(
    a: Array,
    b: Array,
    c: Array = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    def scaled(x: Array, factor: float) -> Array:
        return x if factor == 1 else snp.multiply(x, factor)

    a = snp.matrix_transpose(a) if transA and a.ndim > 1 else a
    product = _matmul(a, snp.transpose(b) if transB else b)
    y = scaled(product, alpha)
    if c is not None and beta:
        y = snp.add(y, scaled(snp.astype(c, product.dtype), beta))
    return snp.astype(y, product.dtype)
