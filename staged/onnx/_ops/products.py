"""Matrix products."""

from __future__ import annotations

import staged.numpy as snp
from staged.frontend import Array
from staged.onnx._table import op

op("MatMul")(lambda a, b: snp.matmul(a, b))
op("Einsum")(lambda *xs, equation: snp.astype(snp.einsum(equation, *xs), xs[0].dtype))


@op("Gemm")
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

    y = snp.matmul(snp.matrix_transpose(a) if transA and a.ndim > 1 else a, snp.transpose(b) if transB else b)
    y = scaled(y, alpha) if c is None or not beta else snp.add(scaled(y, alpha), scaled(c, beta))
    return snp.astype(y, a.dtype)
