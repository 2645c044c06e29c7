"""The transpose of a strided convolution, against JAX's."""

import jax
import pytest

import staged
from staged import nn
from tests.harness import assert_same, mostly_long, on_the_quicker_targets, small_integers

#: The input's size, the window, the strides, the dilations and the groups.
CASES = {
    "patches": ((9, 8), (4, 4), (4, 4), (1, 1), 1),
    "overlapping, in groups": ((11, 14), (4, 3), (2, 3), (1, 1), 2),
    "one axis of two": ((9, 10), (3, 4), (2, 2), (1, 1), 1),
    "dilated": ((9, 12), (2, 2), (2, 2), (1, 3), 4),
    "a line": ((41,), (16,), (8,), (1,), 1),
    "a volume": ((4, 5, 7), (2, 1, 6), (2, 1, 3), (1, 1, 1), 1),
}


@on_the_quicker_targets
@pytest.mark.parametrize("case", mostly_long(CASES, "overlapping, in groups", "one axis of two"))
def test_the_gradient_of_a_convolution(target, case):
    space, window, strides, dilations, groups = CASES[case]
    x, w = small_integers(2, 4, *space), small_integers(8, 4 // groups, *window)

    def ours(x):
        return nn.conv(x, w, stride=strides, dilation=dilations, groups=groups)

    def theirs(x):
        return jax.lax.conv_general_dilated(x, w, strides, "VALID", None, dilations, None, groups)

    y, pull = jax.vjp(theirs, x)
    t = small_integers(*y.shape)
    assert_same(
        staged.compile(lambda x, t: staged.vjp(ours, x)[1](t), target=target)(x, t), pull(t)
    )


def test_the_work_does_not_grow_with_the_stride():
    x, w = small_integers(1, 1, 4), small_integers(1, 1, 500)
    (site,) = staged.precision_report(lambda x: nn.conv_transpose(x, w, stride=500), x).sites
    assert site.flops == 2 * x.size * w.size
