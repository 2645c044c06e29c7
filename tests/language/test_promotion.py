"""The dtypes of results, against JAX."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import staged
import staged.numpy as snp
from staged.ir import dtypes
from tests.harness import ALL_DTYPES, assert_same


def test_promotion():
    narrow = [dtype for dtype in ALL_DTYPES if dtype.itemsize < 8]
    for left, right in itertools.product(narrow, [*narrow, True, 2, 2.5, np.float64(2.5)]):
        x = np.ones(2, left)
        y = np.ones(2, right) if isinstance(right, np.dtype) else right
        # JAX itself gives int32 here unless 64-bit types are enabled, which loses values.
        pair = {left, right} if isinstance(right, np.dtype) else set()
        mixed_signs = dtypes.UINT32 in pair and any(dtype.kind == "i" for dtype in pair)
        weak = float(y) if isinstance(y, np.float64) else y
        expected = np.int64 if mixed_signs else jax.eval_shape(jnp.add, x, weak).dtype
        assert snp.add(x, y).dtype == expected, (left, right)
        assert staged.compile(snp.add).trace(x, y).graph.outputs[0].type.dtype == expected


def test_64_bit_arrays_are_honoured():
    x, big = np.array([1 + 2.0**-40]), np.array([2**40 + 1])
    actual = staged.compile(lambda x, n, step: (x * 0.1 + step, n + 1, n / 1))(x, big, 0.1)
    assert_same(actual, (x * 0.1 + 0.1, big + 1, big / 1))


def test_a_64_bit_integer_times_a_python_number_keeps_its_64_bits():
    def f(i, j):
        return -(i * 1.0), i * 1.0 + 1, i * 1.0 + j, (i * 1j).conj()

    i, j = np.int64([2**40 + 1]), np.int32([3])
    assert_same(staged.compile(f)(i, j), f(i, j))
