"""Norms, products, solvers and decompositions from `numpy.linalg`, and two of SciPy's solvers.

A matrix is the last two axes of an array, whose sizes must be known while tracing. Solvers and
decompositions work in 32 bits or more, and no `precision` narrows them or their derivatives. None
raises for a matrix's values: a singular one gives infinities or NaN, as in JAX.
"""

from typing import NoReturn

from staged.numpy._decompositions import cholesky, eigh, eigvalsh, qr, svd, svdvals
from staged.numpy._norms import matrix_norm, norm, vector_norm
from staged.numpy._products import matmul, outer, tensordot, vecdot
from staged.numpy._shapes import matrix_transpose
from staged.numpy._solving import cho_solve, det, inv, slogdet, solve, solve_triangular
from staged.ops.refusal import refuse

__all__ = [
    "cho_solve", "cholesky", "det", "eigh", "eigvalsh", "inv", "matmul", "matrix_norm",
    "matrix_transpose", "norm", "outer", "qr", "slogdet", "solve", "solve_triangular", "svd",
    "svdvals", "tensordot", "vecdot", "vector_norm",
]  # fmt: skip


def __getattr__(name: str) -> NoReturn:
    refuse(__name__, name, __all__)
