"""On Vulkan, a loop of small kernels makes many trips in one launch."""

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged import nn
from staged.errors import PrecisionWarning, RangeError
from staged.lower.backends import gpu
from tests.harness import TARGETS, assert_same, check, interpreted, normal, on, small_integers
from tests.lower.bounds import check_lowered

pytestmark = pytest.mark.each_driver
on_vulkan = on("vulkan", "desktop", long=["mobile", "minimum", "opencl"], opencl=False)


def recurrent(w, xs):
    return staged.scan(lambda h, x: (snp.tanh(h @ w + x),) * 2, snp.zeros(xs.shape[1:]), xs)


def _collatz(n):
    def step(state):
        n, count = state
        return staged.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return staged.while_loop(lambda state: state[0] != 1, step, (n, 0))


def _nested(x):
    def outer(i, x):
        return nn.softmax(staged.fori_loop(0, 3, lambda j, y: snp.roll(y, 1) * j + x, x + i))

    return staged.fori_loop(0, 40, outer, x)


def _swapping(xs):
    def step(pair, x):
        return (pair[1][::-1] + x, pair[0]), (pair[0] > 0, snp.sort(x).astype(snp.int8))

    return staged.scan(step, (xs[0], xs[1]), xs, reverse=True)


LOOPS = {
    "one row": (recurrent, staged.freeze(normal(20, 20) / 9), normal(70, 20)),
    "odd rows": (recurrent, normal(13, 13) / 9, normal(70, 5, 13)),
    "gradient": (staged.grad(lambda *a: recurrent(*a)[1].sum()), normal(8, 8) / 9, normal(50, 8)),
    "branches": (_collatz, np.int32(27)),
    "no trip": (_collatz, np.int32(1)),
    "nested": (_nested, normal(300)),
    "narrow, swapped and sorted": (_swapping, small_integers(33, 19, dtype=np.float16)),
}


@on_vulkan
@pytest.mark.parametrize("name", LOOPS)
def test_results(monkeypatch, target, name):
    """With few trips in a launch, the state also passes from one launch to the next."""
    monkeypatch.setattr(gpu, "_STEPS_IN_A_LAUNCH", 50_000)
    function, *args = LOOPS[name]
    check(function, *args, target=target, tolerance=2e-5, terms=1)
    lowered = staged.compile(function, target=target).lower(*args)
    assert "leave unless" in lowered.as_text() or target.mask == TARGETS["minimum"].mask
    check_lowered(lowered)


def test_thousands_of_steps_are_a_few_launches_in_one_submission(spy):
    args = staged.freeze(normal(16, 16) / 9), normal(5000, 16)
    calls = spy("CmdDispatch", "QueueSubmit")
    check(recurrent, *args, target="vulkan", tolerance=2e-5, terms=1)
    names = [name for name, *_ in calls]
    assert names.count("QueueSubmit") == 1 and len(names) < 20


@on("vulkan", "desktop", long=["opencl"], opencl=False)
def test_a_length_that_varies(monkeypatch, target):
    monkeypatch.setattr(gpu, "_STEPS_IN_A_LAUNCH", 2000)

    def running_sum(xs):
        return staged.scan(lambda total, x: (total + x,) * 2, snp.zeros(4), xs)

    f = staged.compile(running_sum, target=target, shapes=("n<=999, _",))
    for length in range(1, 70):
        xs = small_integers(length, 4)
        assert_same(f(xs), (xs.sum(0), xs.cumsum(0)))
    assert f.cache_info().misses == 1 and "leave unless" in f.lower(xs).as_text()


@on_vulkan
@pytest.mark.parametrize("scale", [1e6, 1e-7])
def test_the_guard_sees_every_trip(target, scale):
    def rows(w, xs):
        return staged.scan(lambda h, x: (x, h @ w), xs[0], xs)[1]

    w, xs = staged.freeze(small_integers(8, 8)), small_integers(90, 8) + 0.5
    f = staged.compile(rows, target=target, precision="float16", on_overflow="raise")
    assert_same(f(w, xs), interpreted(rows, w, xs))
    xs[41] *= scale
    with pytest.raises(RangeError):
        f(w, xs)
    with pytest.warns(PrecisionWarning):
        widened = staged.compile(rows, target=target, precision="float16")(w, xs)
    assert_same(widened, interpreted(rows, w, xs), 1e-6, terms=1e-7)


def test_quantised_weights():
    w, xs = staged.freeze(normal(64, 64) / 16), normal(9, 64)
    for precision in "int8", "int4":
        expected = staged.compile(recurrent, precision=precision)(w, xs)
        assert_same(
            staged.compile(recurrent, target="vulkan", precision=precision)(w, xs),
            expected,
            0.03,
            1,
        )


def test_large_steps_keep_the_whole_device():
    f = staged.compile(recurrent, target=TARGETS["desktop"])
    assert "leave unless" not in f.lower(normal(512, 512), normal(9, 64, 512)).as_text()
