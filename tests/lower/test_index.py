"""The index algebra against Python's integers."""

import itertools
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from staged.ir.index import ZERO, Axis, ravel, unravel

AXES = [Axis("a", 6), Axis("b", 4), Axis("c", 3)]
POINTS = list(itertools.product(*(range(axis.size) for axis in AXES)))
SMALL = st.sampled_from([1, 2, 3, 4, 6, 8, 12, 24])


def _combine(children):
    """Each pairs an index with its value at every point."""
    return st.one_of(
        st.builds(
            lambda x, y, k: (x[0] + y[0] * k, [p + q * k for p, q in zip(x[1], y[1], strict=True)]),
            children,
            children,
            SMALL | st.integers(-4, 4),
        ),
        st.builds(lambda x, k: (x[0] + k, [p + k for p in x[1]]), children, st.integers(-9, 9)),
        st.builds(lambda x, k: (x[0] // k, [p // k for p in x[1]]), children, SMALL),
        st.builds(lambda x, k: (x[0] % k, [p % k for p in x[1]]), children, SMALL),
        st.builds(
            lambda x, k: (x[0].clamp(0, k), [min(max(p, 0), k) for p in x[1]]), children, SMALL
        ),
    )


INDICES = st.recursive(
    st.sampled_from([(axis.index, [p[at] for p in POINTS]) for at, axis in enumerate(AXES)]),
    _combine,
    max_leaves=8,
)


@settings(max_examples=10 * settings.default.max_examples)
@given(INDICES)
def test_simplification_keeps_values_and_bounds_hold(pair):
    index, values = pair
    for point, value in zip(POINTS, values, strict=True):
        at_point = {axis: ZERO + position for axis, position in zip(AXES, point, strict=True)}
        assert index.substitute(at_point) == ZERO + value
        assert index.low <= value <= index.high


@given(st.lists(st.integers(1, 7), min_size=1, max_size=5))
def test_unravelling_and_ravelling_cancel(shape):
    position = Axis("i", math.prod(shape)).index
    assert ravel(unravel(position, shape), shape) == position


def test_lanes_stay_contiguous_through_a_split_axis():
    vector, lane = Axis("vector", 96), Axis("lane", 8)
    column = vector.index * 8 + lane.index
    assert (column // 64 * 1000 + column % 64).stride(lane) == 1
    assert (column // 12 * 1000 + column % 12).stride(lane) is None
