"""`Size`: a polynomial in bounded symbols, their quotients and their extremes.

It is kept in one canonical form, so that sizes which were reached in different ways compare equal.
"""

from __future__ import annotations

import functools
import hashlib
import math
import numbers
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from staged.ir.sizes import polynomials
from staged.ir.sizes.asking import asked, is_user_asking, oracle
from staged.ir.sizes.formula import Formula, Symbolic, note_spelled
from staged.ir.sizes.polynomials import Terms

#: How many atoms one proof may replace by their operands. Each may triple its work.
_PATIENCE = 4
#: A size with more atoms is bounded term by term, and one with half as many less patiently.
_MOST_ATOMS = 8
#: A heavier atom, such as a schedule's formula for its blocks, is bounded by its ends alone.
_HEAVIEST = 10
_LONGEST_KEY = 80
_remembered = functools.lru_cache(maxsize=1 << 15)


class Atom:
    """A factor of a size's terms. Its `key` compares and orders it in every run."""

    __slots__ = ("depth", "high", "key", "low", "operands", "symbols", "weight")

    def __init__(self, key: str, low: int, high: int, *operands: Any) -> None:
        is_long = len(key) > _LONGEST_KEY
        self.key = hashlib.blake2b(key.encode(), digest_size=12).hexdigest() if is_long else key
        self.low, self.high, self.operands = low, high, operands
        inner = [x for x in operands if type(x) is Size]
        self.symbols: frozenset[Symbol] = frozenset().union(*(x.symbols for x in inner))
        self.depth: int = max((atom.depth + 1 for x in inner for atom in x.atoms), default=0)
        #: How many atoms it would take to write out.
        self.weight: int = 1 + sum(atom.weight for x in inner for atom in x.atoms)

    @property
    def size(self) -> Any:
        return self.low if self.low == self.high else Size([((self,), 1)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


class Symbol(Atom):
    """A size of the arguments, from `low` to `high`.

    With a `limit`, it is measured from data while the program runs, and is at most that size.
    """

    __slots__ = ("limit", "name")

    def __init__(self, name: str, low: int, high: int, limit: int | None = None) -> None:
        operands = () if limit is None else (limit,)
        key = f"{name}[{','.join(map(key_of, (low, high, *operands)))}]"
        super().__init__(key, low, high, *operands)
        self.name, self.limit, self.symbols = name, limit, frozenset({self})

    def __repr__(self) -> str:
        return self.name


class Floor(Atom):
    """`dividend // max(divisor, 1)`. A divisor is 0 only where there are no elements."""

    __slots__ = ()

    def __init__(self, dividend: int, divisor: int) -> None:
        ends = [a // max(d, 1) for a in _ends(dividend) for d in _ends(divisor)]
        key = f"({key_of(dividend)})/({key_of(divisor)})"
        super().__init__(key, min(ends), max(ends), dividend, divisor)

    def __repr__(self) -> str:
        return f"({'//'.join(map(_grouped, self.operands))})"


class Extreme(Atom):
    """The smaller of two sizes, or the larger."""

    __slots__ = ("choose",)

    def __init__(self, choose: Callable[[int, int], int], first: int, second: int) -> None:
        first, second = sorted((first, second), key=key_of)
        key = f"{choose.__name__}({key_of(first)},{key_of(second)})"
        low, high = map(choose, _ends(first), _ends(second))
        super().__init__(key, low, high, first, second)
        self.choose = choose

    def __repr__(self) -> str:
        return f"{self.choose.__name__}({', '.join(map(repr, self.operands))})"


def _arithmetic(name: str, function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator and its reflection, which give a size for integers, and else a `Formula`."""

    def method(special: str, order: int) -> Callable[[Size, Any], Any]:
        def apply(self: Size, other: Any) -> Any:
            if (integer := _as_integer(other)) is None:
                return getattr(Symbolic, special)(self, other)
            return function(*(self, integer)[::order])

        return apply

    return method(f"__{name}__", 1), method(f"__r{name}__", -1)


def _ordering(compare: Callable[[Any, Any], Any], sign: int, strict: bool) -> Any:
    """A comparison that holds where `sign * (self - other)` is at least `strict`."""

    def method(self: Size, other: Any) -> Any:
        if isinstance(other, float) and math.isfinite(other):
            other = math.floor(other) if (sign > 0) == strict else math.ceil(other)
        elif isinstance(other, float):
            return compare(0, other)
        if (integer := _as_integer(other)) is None:
            return Formula(compare, (self, other)) if type(other) is Formula else NotImplemented
        slack = (self - integer) * sign - strict
        if least(slack) >= 0 or most(slack) < 0:
            return least(slack) >= 0
        if is_user_asking() and not oracle(self).answers_users:
            return Formula(compare, (self, integer))
        return oracle(self).holds(slack)

    return method


def _divided(dividend: Any, divisor: Any) -> Any:
    """Python's `//`. While tracing, a divisor that may not be positive is looked into."""
    if most(divisor) < 0 or (asked.oracle and least(divisor) < 1 and divisor < 1):
        return _floor(-dividend, -divisor) if divisor < 0 else 1 // 0
    return _floor(dividend, divisor)


@_remembered
def _sum(first: Any, second: Any) -> Any:
    return from_terms([*terms_of(first), *terms_of(second)])


@_remembered
def _product(first: Any, second: Any) -> Any:
    return from_terms(polynomials.product(terms_of(first), terms_of(second)))


if TYPE_CHECKING:
    _Number = int
else:
    _Number = Symbolic


class Size(_Number):
    """A size that varies from call to call. It takes `+ - * // %`, and serves as a number.

    To staged's own code, `==` says whether two sizes are always equal. Any other question that the
    bounds leave open goes to the `Oracle`, and is a fault where there is none.
    """

    kind = int

    def __init__(self, terms: Terms) -> None:
        self.terms = tuple(terms)
        self.key = "+".join("*".join([str(n), *(x.key for x in its)]) for its, n in self.terms)
        self.atoms = tuple(dict.fromkeys(atom for its, _ in self.terms for atom in its))
        self.symbols: frozenset[Symbol] = frozenset().union(*(x.symbols for x in self.atoms))

    __add__, __radd__ = _arithmetic("add", _sum)
    __sub__, __rsub__ = _arithmetic("sub", lambda a, b: a + b * -1)
    __mul__, __rmul__ = _arithmetic("mul", _product)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv", _divided)
    __mod__, __rmod__ = _arithmetic("mod", lambda a, b: a - a // b * b)
    __divmod__, __rdivmod__ = _arithmetic("divmod", lambda a, b: (a // b, a % b))
    __lt__, __le__ = _ordering(operator.lt, -1, True), _ordering(operator.le, -1, False)
    __gt__, __ge__ = _ordering(operator.gt, 1, True), _ordering(operator.ge, 1, False)

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> int:
        return self

    def __abs__(self) -> int:
        return maximum(self, -self)

    def __pow__(self, exponent: Any) -> Any:  # type: ignore[override]
        if type(exponent) is int and exponent >= 0:
            return math.prod([self] * exponent)
        return Symbolic.__pow__(self, exponent)

    def __round__(self, digits: Any = None) -> Any:
        return self if not digits or digits > 0 else round(self.concrete("round()"), digits)

    __floor__ = __ceil__ = __trunc__ = __pos__

    def concrete(self, use: str) -> int:
        return oracle(self).value(self, use)

    def __index__(self) -> int:
        return self.concrete("range(), len(), a Python index or NumPy")

    def bit_length(self) -> int:
        return self.concrete("bit_length()").bit_length()

    def _equals(self, other: Any, by_user: bool) -> Any:
        if type(other) is Size and self.key == other.key:
            return True
        if isinstance(other, float):
            return other.is_integer() and self._equals(int(other), by_user)
        if (integer := _as_integer(other)) is None:
            return NotImplemented
        if asked.oracle is None or least(gap := self - integer) > 0 or most(gap) < 0:
            return False
        if not by_user:
            asked.oracle.doubt(gap)
            return False
        if asked.oracle.answers_users:
            return asked.oracle.equals_zero(gap)
        return Formula(operator.eq, (self, integer))

    def __eq__(self, other: object) -> Any:
        return self._equals(other, is_user_asking())

    def __ne__(self, other: object) -> Any:
        equal = self._equals(other, is_user_asking())
        if type(equal) is Formula:
            return Formula(operator.ne, equal.operands)
        return equal if equal is NotImplemented else not equal

    def __bool__(self) -> bool:
        return not self._equals(0, is_user_asking())

    def __hash__(self) -> int:
        return hash(self.concrete("a dict or a set") if is_user_asking() else self.key)

    def __repr__(self) -> str:
        if is_user_asking():
            note_spelled(self)  # type: ignore[arg-type]
        parts = [
            "*".join([str(abs(n))] * (abs(n) != 1 or not its) + list(map(repr, its)))
            for its, n in self.terms
        ]
        signs = ["-" if n < 0 else "+" for _, n in self.terms]
        return "".join(map(operator.add, signs, parts)).removeprefix("+")

    def __format__(self, spec: str) -> str:
        if is_user_asking():
            note_spelled(self)  # type: ignore[arg-type]
        return repr(self) if spec in ("", ",") else format(self.concrete("a format"), spec)

    def split(self, atom: Atom) -> tuple[Any, Any]:
        """`factor` and `rest`, such that this is `factor * atom + rest`."""
        factor, rest = polynomials.divided(self.terms, [((atom,), 1)])
        return from_terms(factor), from_terms(rest)


def _as_integer(value: Any) -> Any:
    if type(value) is int or type(value) is Size:
        return value
    is_integer = type(value) is not Formula and isinstance(value, numbers.Integral)
    return int(value) if is_integer else None


def _is_zero(size: Any) -> bool:
    return type(size) is int and not size


def key_of(size: Any) -> str:
    """A spelling that differs for sizes that do."""
    return f"({size.key})" if type(size) is Size else str(size)


def _grouped(size: Any) -> str:
    return f"({size})" if any(sign in repr(size) for sign in "+-*") else repr(size)


def terms_of(size: Any) -> Terms:
    return size.terms if type(size) is Size else [((), size)]


def from_terms(terms: Terms) -> Any:
    """The size with these terms, which is an `int` if none of them varies."""
    terms = polynomials.ordered(terms)
    return Size(terms) if terms and terms[0][0] else sum(n for _, n in terms)


@_remembered
def _floor(dividend: Any, divisor: Any) -> Any:
    if type(divisor) is Size:
        whole, rest = map(from_terms, polynomials.divided(terms_of(dividend), divisor.terms))
        for carried in (0, -1):
            left = rest - carried * divisor
            if _is_zero(left) or (least(left) >= 0 and least(divisor - left) > 0):
                return whole + carried
        return Floor(dividend, divisor).size
    if type(dividend) is not Size:
        return dividend // divisor
    whole, rest = map(from_terms, polynomials.divided(dividend.terms, [((), divisor)]))
    if type(rest) is not Size:
        return whole + rest // divisor
    if rest.terms[0][1] < 0:
        return whole - _floor(divisor - 1 - rest, divisor)
    constant = dict(rest.terms).get((), 0)
    rest -= constant
    whole, constant = whole + constant // divisor, constant % divisor
    if (shared := math.gcd(divisor, *(n for _, n in rest.terms))) > 1:
        return whole + _floor(_floor(rest, shared) + constant // shared, divisor // shared)
    for its, n in rest.terms:
        if n == 1 and len(its) == 1 and type(its[0]) is Floor:
            inner, step = its[0].operands
            if type(step) is int:
                return whole + _floor(
                    inner + (rest - its[0].size + constant) * step, step * divisor
                )
    return whole + Floor(rest + constant, divisor).size


def _extreme(choose: Callable[[int, int], int], first: Any, second: Any) -> Any:
    gap = first - second
    for smaller, larger, slack in (second, first, gap), (first, second, -gap):
        if least(slack) >= 0 or (asked.oracle is not None and asked.oracle.knows(slack)):
            return smaller if choose is min else larger
    # What the two share is taken out, so that min(n + 1, 9) is min(n, 8) + 1.
    ahead = from_terms(term for term in gap.terms if term[1] > 0)
    found = first - ahead + Extreme(choose, ahead, ahead - gap).size
    if type(first) is type(second):
        return found
    size, limit = (first, second) if type(first) is Size else (second, first)
    is_light = sum(atom.weight for atom in gap.atoms) <= _HEAVIEST
    if is_light and _ends(found) == tuple(choose(end, limit) for end in _ends(size)):
        return found
    # That form would lose its bounds. With only a number taken out, the atom's own ends are those.
    number = dict(size.terms).get((), 0)
    return Extreme(choose, size - number, limit - number).size + number


def minimum(first: int, *others: int) -> int:
    """`min`, for sizes that may vary."""
    for other in others:
        is_fixed = type(first) is not Size and type(other) is not Size
        first = min(first, other) if is_fixed else _extreme(min, first, other)
    return first


def maximum(first: int, *others: int) -> int:
    """`max`, for sizes that may vary."""
    for other in others:
        is_fixed = type(first) is not Size and type(other) is not Size
        first = max(first, other) if is_fixed else _extreme(max, first, other)
    return first


def least(size: int) -> int:
    """A number that `size` is never below."""
    return _lowest(size, _PATIENCE) if type(size) is Size else size


def most(size: int) -> int:
    """A number that `size` is never above."""
    return -_lowest(-size, _PATIENCE) if type(size) is Size else size


def _ends(size: int) -> tuple[int, int]:
    return least(size), most(size)


@_remembered
def _lowest(size: Any, patience: int) -> int:
    """Replaces one atom, the outermost, by whatever bounds it on the side that matters."""
    if type(size) is not Size:
        return int(size)
    if len(size.atoms) > _MOST_ATOMS and size.terms[1:] and not any(map(_is_of_many, size.atoms)):
        return sum(_lowest(Size([term]), 0) if term[0] else term[1] for term in size.terms)
    patience = min(patience, _PATIENCE // 2) if 2 * len(size.atoms) > _MOST_ATOMS + 2 else patience

    def urgency(atom: Atom) -> tuple[Any, ...]:
        sign = next(n for its, n in size.terms if atom in its)
        return atom.depth, _is_split(atom, sign > 0), atom.key

    atom = max(size.atoms, key=urgency)
    factor, rest = size.split(atom)
    ends = [atom.low] * (most(factor) > 0) + [atom.high] * (least(factor) < 0)
    lowest = min(_lowest(factor * end + rest, patience) for end in ends or [0])
    others = {s for other in size.atoms if other is not atom for s in other.symbols}
    related = {s for x in atom.operands if type(x) is Size for s in x.symbols}
    is_worth_opening = atom.weight <= _HEAVIEST or _is_plain_quotient(atom)
    if len(ends) == 1 and patience and is_worth_opening and not others.isdisjoint(related):
        for cases, scale in _stand_ins(atom, factor, from_below=least(factor) >= 0):
            found = min(_lowest(case + rest * scale, patience - 1) for case in cases)
            lowest = max(lowest, -(-found // scale))
    return lowest


def _is_plain_quotient(atom: Atom) -> bool:
    """Whether it may be part of a remainder, which only a look inside it can bound."""
    return type(atom) is Floor and type(atom.operands[1]) is int


def _is_of_many(atom: Atom) -> bool:
    """Whether replacing it may cancel many terms, as in the remainder of a long sum."""
    dividend = atom.operands[0] if type(atom) is Floor else 0
    return type(dividend) is Size and len(dividend.atoms) >= _MOST_ATOMS


def _is_split(atom: Atom, from_below: bool) -> bool:
    """Whether a bound on it must hold for both of its operands."""
    return type(atom) is Extreme and (atom.choose is min) == from_below


def _stand_ins(atom: Atom, factor: Any, from_below: bool) -> Iterator[tuple[list[Any], int]]:
    """Lists of sizes, each with a scale. `factor * atom * scale` is at least one in each list."""
    if _is_split(atom, from_below):
        yield [factor * operand for operand in atom.operands], 1
    elif type(atom) is Floor:
        dividend, divisor = atom.operands
        multiple = dividend - divisor + 1 if from_below else dividend
        if type(divisor) is not Size:
            yield [factor * multiple], divisor
        elif least(divisor) > 0 and _is_zero(factor % divisor):
            yield [factor // divisor * multiple], 1
        elif least(dividend) >= 0 and not from_below:
            yield [factor * dividend], 1
    elif type(atom) is Extreme or not from_below:
        yield from (([factor * operand], 1) for operand in atom.operands)
