"""A loop or a branch on frozen values runs at each call, so nothing that follows it is prepared."""

import numpy as np
import pytest

import staged
import staged.numpy as snp
from tests.harness import assert_same, normal, relative_error

W, X = normal(32, 32) + 8 * np.eye(32, dtype=np.float32), normal(4, 32, seed=1)
FLOWS = {
    "cond": lambda w: staged.cond(w[0, 0] > 0, lambda: w + 1, lambda: w * 2),
    "scan": lambda w: staged.fori_loop(0, 3, lambda _, v: v * 1.5, w),
    "while": lambda w: staged.while_loop(lambda v: v.max() < 40, lambda v: v * 2, w),
}
each_flow = pytest.mark.parametrize("flow", FLOWS.values(), ids=FLOWS)


@each_flow
@pytest.mark.parametrize("algorithm", [snp.sort, snp.fft.fft, snp.linalg.inv])
def test_an_algorithm_on_the_result(flow, algorithm):
    def f(w):
        return algorithm(flow(w))

    got, wanted = staged.compile(f)(staged.freeze(W)), f(W)
    assert np.linalg.norm(got - wanted) < 1e-5 * np.linalg.norm(wanted)


@each_flow
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_the_result_is_not_quantised(flow, precision):
    def f(w, x, rows):
        return x @ flow(w), flow(w)[rows], x @ w

    rows = np.int32([3, 0])
    product, gathered, quantised = staged.compile(f, precision=precision)(staged.freeze(W), X, rows)
    assert relative_error(product, X @ flow(W)) < 1e-3 < relative_error(quantised, X @ W)
    assert_same(gathered, flow(W)[rows])
