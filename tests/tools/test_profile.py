"""`profile` counts and attributes work. Its times are checked only for being there."""

import inspect

import numpy as np

import staged
from staged import nn
from tests.harness import assert_same, normal, on_each_target


@on_each_target
def test_kernels_have_their_work_and_lines(target):
    def f(state, w):
        hidden = staged.fori_loop(0, 3, lambda i, x: x @ w, state)
        unrun = staged.cond(hidden.sum() > np.inf, lambda: hidden.T @ hidden, lambda: w)
        return unrun, nn.softmax(hidden)

    f, w = staged.compile(f, target=target, donate_argnums=0), staged.freeze(normal(32, 32))
    state = f(normal(8, 32), w)[1]
    before = np.asarray(state)
    profile = staged.profile(f, state, w)
    (product,) = (k for k in profile.kernels if k.description.startswith("product"))
    assert (product.launches, product.flops) == (3, 3 * 2 * 8 * 32 * 32)
    assert product.nbytes == 3 * 4 * (2 * 8 * 32 + 32 * 32)
    assert product.sources == (f"test_profile.py:{inspect.getsourcelines(f)[1] + 1}",)
    assert product.gflops > 0 and product.bandwidth > 0 and profile.seconds > product.seconds
    assert product.sources[0] in str(profile)
    assert_same(np.asarray(state), before)


def test_a_look_up_counts_only_what_it_reads():
    table, ids = normal(1000, 16), np.arange(4, dtype=np.int32)
    (kernel,) = staged.profile(lambda table, ids: table[ids], table, ids).kernels
    assert kernel.nbytes == ids.nbytes + 2 * table[ids].nbytes
