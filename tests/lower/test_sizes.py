"""The algebra of varying sizes, and indices that hold them, against Python's integers."""

import itertools
import math
import operator

from hypothesis import given
from hypothesis import strategies as st

from staged.ir.index import ZERO, Axis
from staged.ir.sizes import Symbol, evaluator, least, maximum, minimum, most, room, substituted
from staged.jit.artifact import from_json, to_json

N, M = Symbol("n", 1, 9), Symbol("m", 0, 6)
USED = Symbol("used", 1, 9, N.size)
POINTS = [{N: n, M: m} for n in range(1, 10) for m in range(7)]


def _quotient(a, b):
    return a // maximum(b, 1)


def _remainder(a, b):
    return a % maximum(b, 1)


def expressions(*symbols):
    functions = operator.add, operator.sub, operator.mul, _quotient, _remainder, minimum, maximum
    leaves = st.sampled_from(symbols) | st.integers(-4, 9)
    return st.recursive(leaves, lambda x: st.tuples(st.sampled_from(functions), x, x), max_leaves=8)


def value(expression, values):
    if isinstance(expression, tuple):
        return expression[0](*(value(part, values) for part in expression[1:]))
    return values.get(expression, expression)


SYMBOLIC = {symbol: symbol.size for symbol in (N, M, USED)}


@given(st.lists(expressions(N, M), min_size=5, max_size=5))
def test_a_size_has_the_value_of_what_made_it_within_its_bounds(drawn):
    sizes = [value(expression, SYMBOLIC) for expression in drawn]
    assert from_json(to_json(sizes)) == sizes
    evaluate = evaluator([N, M], sizes)
    for point in POINTS:
        expected = [value(expression, point) for expression in drawn]
        assert evaluate(*point.values()) == list(substituted(tuple(sizes), point)) == expected
        assert all(least(size) <= n <= most(size) for size, n in zip(sizes, expected, strict=True))


@given(expressions(N, USED))
def test_the_room_of_a_size_holds_whatever_is_measured(expression):
    roomy = room(value(expression, SYMBOLIC))
    for used, n in itertools.combinations_with_replacement(range(1, 10), 2):
        assert value(expression, {N: n, USED: used}) <= substituted(roomy, {N: n})


def test_sizes_that_are_reached_in_different_ways_are_equal():
    n, m = N.size, M.size
    assert ((n + 1) // 2 + 1) // 2 == (n + 3) // 4 == -(-n // 4)
    assert (n + 2) * (m + 1) * 6 // (3 * m + 3) == 2 * n + 4
    assert minimum(n + 1, 5) == minimum(4, n) + 1
    assert (n * (m + 1) - 1) // (m + 1) == n - 1 and minimum(n, 9) == n


STEPS = st.sampled_from([1, 2, 4, N.size, M.size + 1, 2 * N.size, N.size * (M.size + 1)])


@given(
    st.lists(st.tuples(st.sampled_from("+-/%c"), STEPS, st.integers(0, 2)), min_size=2, max_size=6)
)
def test_an_index_with_varying_factors_has_its_value_and_its_range(steps):
    axes = Axis("i", N.size), Axis("j", M.size + 1), Axis("k", 2)

    def run(x, positions, now, clamp):
        for kind, size, at in steps:
            size = now(size)
            if kind in "+-":
                x = x + positions[at] * (size if kind == "+" else -size)
            else:
                x = x // size if kind == "/" else x % size if kind == "%" else clamp(x, 0, size - 1)
        return x

    index = run(ZERO, [axis.index for axis in axes], lambda size: size, type(ZERO).clamp)
    for point in POINTS[::4]:
        now = lambda size, point=point: substituted(size, point)  # noqa: E731
        fixed, own = now(index), [Axis(axis.name, now(axis.size)) for axis in axes]
        for positions in itertools.product(*(range(axis.size) for axis in own)):
            expected = run(0, positions, now, lambda x, low, high: min(max(x, low), high))
            assert fixed.evaluate(dict(zip(own, positions, strict=True))) == expected
            assert now(index.low) <= expected <= now(index.high)


def test_the_remainder_of_a_long_sum_is_below_its_divisor():
    height, width = (Symbol(name, 1, 2048).size for name in "hw")
    areas = sum((height // 2**level + 1) * (width // 2**level + 1) for level in range(1, 7))
    assert (least(areas % 4096), most(areas % 4096)) == (0, 4095)


def test_a_long_formula_keeps_the_bounds_of_its_remainders_and_limits():
    total = math.prod(Symbol(f"n{at}", 1, 40).size for at in range(8))
    rows = N.size - N.size // 2
    for size in (
        rows * Symbol("c", 1, 35).size,
        total,
        (total + 1) // 2,
        total - total // 3 - total // 7,
    ):
        assert (least(maximum(size % 16, 1)), most(maximum(size % 16, 1))) == (1, 15)
        assert most(minimum(size, 64)) == 64
