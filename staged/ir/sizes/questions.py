"""What passes and rules ask of sizes that may vary."""

from __future__ import annotations

import math

from staged.ir.sizes import polynomials
from staged.ir.sizes.algebra import (
    Size,
    from_terms,
    least,
    maximum,
    minimum,
    most,
    terms_of,
)
from staged.ir.sizes.asking import asked


def varies(*sizes: int) -> bool:
    """Whether any of them is not a plain number."""
    return Size in map(type, sizes)


def moves(size: int) -> bool:
    """Whether an axis of this size needs a loop."""
    return type(size) is Size or size > 1


def is_below(first: int, second: int) -> bool:
    """Whether `first < second` at every call."""
    return least(second - first) > 0


def is_within(first: int, second: int) -> bool:
    """Whether `first <= second` at every call."""
    return least(second - first) >= 0


def fits(first: int, second: int) -> bool:
    """Whether `first <= second`, as a type rule demands.

    While tracing, that becomes a condition on the calls that the trace serves. So a pass may
    take it as true.
    """
    return first <= second if asked.oracle else most(second - first) >= 0


def same(first: int, second: int) -> bool:
    """Whether they are equal in the call being traced, where a function's meaning turns on it."""
    gap = first - second
    if asked.oracle is None or least(gap) > 0 or most(gap) < 0 or not varies(gap):
        return gap == 0
    return asked.oracle.equals_zero(gap)


def fixed_part(size: int) -> int:
    """The term of `size` that is a plain number."""
    return dict(terms_of(size)).get((), 0)


def indicator(size: int) -> int:
    """1 where `size` is positive, and 0 elsewhere."""
    return maximum(minimum(size, 1), 0)


def doublings(size: int) -> list[int]:
    """For each power of two that `size` may be above, from 1 up, the `indicator` that it is."""
    return [indicator(size - 2**bit) for bit in range((most(size) - 1).bit_length())]


def ceil_div(total: int, step: int) -> int:
    """`total / step`, rounded up. `step` is positive."""
    return (total + step - 1) // step


def round_up(total: int, step: int) -> int:
    """The least multiple of `step` that is no less than `total`."""
    return ceil_div(total, step) * step


def common_factor(first: int, second: int) -> int:
    """A size that divides both. For numbers, it is the greatest."""
    if not varies(first, second):
        return math.gcd(first, second)
    for part, whole in (first, second), (-first, second), (second, first):
        if least(part) >= 0 and part != 0 and whole % part == 0:
            return part
    terms = [*terms_of(first), *terms_of(second)]
    shared = [x for x in polynomials.shared_variables(terms) if x.low >= 0]
    found: int = from_terms([(tuple(shared), math.gcd(*(n for _, n in terms)))])
    return found
