"""Polynomials with integer coefficients, as dicts from monomials. A variable has a `key`."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeAlias

#: A product of variables, in the order of their keys. The empty one stands for 1.
Monomial: TypeAlias = tuple[Any, ...]
Terms: TypeAlias = Iterable[tuple[Monomial, int]]

_KEY = operator.attrgetter("key")


def ordered(terms: Terms) -> list[tuple[Monomial, int]]:
    """Like terms summed and zeros dropped, with the highest degree first and a constant last."""
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = [term for term in sums.items() if term[1]]
    return sorted(kept, key=lambda term: (-len(term[0]), [x.key for x in term[0]]))


def scaled(terms: Terms, factor: int) -> list[tuple[Monomial, int]]:
    return [(monomial, coefficient * factor) for monomial, coefficient in terms]


def product(left: Terms, right: Terms) -> list[tuple[Monomial, int]]:
    return [(tuple(sorted(a + b, key=_KEY)), m * n) for a, m in left for b, n in right]


def without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """`monomial / factors`, or None if that is no monomial."""
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def divided(dividend: Terms, divisor: Terms) -> tuple[Terms, Terms]:
    """Long division, in integers: a quotient and a remainder."""
    divisor = list(divisor)
    (lead, scale), pending, quotient, remainder = divisor[0], list(dividend), [], []
    while pending:
        monomial, coefficient = pending[0]
        if (part := without(monomial, lead)) is None or coefficient % scale:
            remainder.append(pending.pop(0))
        else:
            quotient.append((part, coefficient // scale))
            pending = ordered([*pending, *scaled(product(quotient[-1:], divisor), -1)])
    return quotient, remainder


def shared_variables(terms: Terms) -> Monomial:
    """The largest monomial that divides every term."""
    first, *others = (Counter(monomial) for monomial, _ in terms)
    for other in others:
        first &= other
    return tuple(sorted(first.elements(), key=_KEY))
