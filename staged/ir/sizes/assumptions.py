"""What a trace assumes of its varying sizes, and how that is narrowed when it is not enough.

A function is traced on symbols, with one call's sizes at hand. Where the trace needs more than the
bounds say, the assumptions are revised so that they still hold for that call, and it is traced
again. The calls for which they do not hold get a trace of their own.
"""

from __future__ import annotations

import bisect
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from staged.errors import InternalError, TracerError
from staged.ir.sizes.algebra import Extreme, Floor, Size, Symbol, least, most
from staged.ir.sizes.asking import asked, escaped
from staged.ir.sizes.evaluation import substituted, symbols_in
from staged.ir.sizes.questions import ceil_div, common_factor, varies


@dataclass(frozen=True)
class Assumptions:
    """The calls that one trace is to serve."""

    #: What each of the arguments' varying sizes is, in terms of the symbols.
    sizes: tuple[int, ...]
    #: Each symbol's value in the call that is being traced.
    values: Mapping[Symbol, int]
    #: Sizes that are not negative.
    conditions: tuple[int, ...] = ()
    #: The names of the symbols whose upper bound was only a guess.
    growing: Collection[str] = ()
    #: What each size that depends on data is, in the order in which the trace asked for them.
    found: Mapping[Hashable, int] = field(default_factory=dict)

    def finding(self, key: Hashable, value: int, low: int, high: int) -> Assumptions:
        """With a further size that depends on data, which is `value` in this call."""
        symbol = Symbol(f"found{len(self.found)}", low, high)
        return replace(
            self,
            values={**self.values, **({symbol: abs(value)} if low < high else {})},
            growing={*self.growing, symbol.name},
            found={**self.found, key: -symbol.size if value < 0 else symbol.size},
        )

    def rank(self, symbol: Symbol) -> int:
        """0 for a symbol of the arguments, and otherwise how late in a call it is found."""
        sources = enumerate((self.sizes, *self.found.values()))
        return next((at for at, sizes in sources if symbol in symbols_in(sizes)), 0)

    def now(self, size: int) -> int:
        """A size's value in the call that is being traced."""
        if isinstance(value := substituted(size, self.values), Size):
            raise escaped(size)
        return int(value)

    def _with(self, old: Symbol, size: int, new: Mapping[Symbol, int] = {}) -> Assumptions:
        """With `size` in the place of a symbol."""
        ends = (size - old.low,) + (old.high - size,) * (old.name not in self.growing)
        held = self.sizes, self.conditions, (*self.found.values(),)
        sizes, conditions, found = substituted(held, {old: size})
        values = {symbol: n for symbol, n in self.values.items() if symbol != old} | dict(new)
        found = dict(zip(self.found, found, strict=True))
        return replace(self, sizes=sizes, values=values, conditions=conditions + ends, found=found)

    def _within(self, old: Symbol, low: int, high: int) -> Assumptions:
        new = Symbol(old.name, low, high)
        return self._with(old, new.size, {new: self.values[old]} if low < high else {})

    def bounded(self, highs: Mapping[Symbol, int]) -> Assumptions:
        """With these lower upper bounds."""
        for symbol, high in highs.items():
            self = self._within(symbol, symbol.low, high)
        return self

    def fixing(self, symbols: Collection[Symbol]) -> Assumptions:
        """With these symbols fixed at their present values."""
        for symbol in _in_order(symbols):
            self = self._with(symbol, self.values[symbol])
        return self

    def requiring(self, *conditions: int) -> Assumptions:
        """With further conditions. One on a single symbol moves that symbol's bounds."""
        self = replace(self, conditions=(*self.conditions, *conditions))
        for at in range(len(self.conditions)):
            if isinstance(slack := self.conditions[at], Size) and len(slack.symbols) == 1:
                self = self._tightened(slack, *slack.symbols)
        kept = [slack for slack in dict.fromkeys(self.conditions) if least(slack) < 0]
        return replace(self, conditions=tuple(kept))

    def _tightened(self, slack: int, symbol: Symbol) -> Assumptions:
        def may_hold(low: int, high: int) -> bool:
            return most(substituted(slack, {symbol: Symbol("part", low, high).size})) >= 0

        now, low, high = self.values[symbol], symbol.low, symbol.high
        low += bisect.bisect(range(low, now), False, key=lambda n: may_hold(symbol.low, n))
        high -= bisect.bisect(range(high, now, -1), False, key=lambda n: may_hold(n, symbol.high))
        return self if (low, high) == (symbol.low, symbol.high) else self._within(symbol, low, high)

    def equating(self, gap: Any) -> Assumptions:
        """Narrowed towards `gap == 0`, which holds in this call. It may take several steps."""
        gap //= common_factor(gap, Size(gap.terms[:1])) if gap.terms[1:] else gap.terms[0][1]
        for atom in gap.atoms:
            if (
                isinstance(atom, Extreme)
                and (slack := self._side(gap, atom)) not in self.conditions
            ):
                return self.requiring(slack)
        # A total is best written as the sum of its parts.
        for symbol, size in sorted(self._solutions(gap), key=lambda pair: least(pair[1]) < 0):
            return self._with(symbol, size).requiring()
        symbol = self._latest_first(gap)[0]
        steps = [atom.operands[1] for atom in gap.atoms if isinstance(atom, Floor)]
        if not steps:
            return self.fixing([symbol])
        if isinstance(steps[0], Size):
            # As in `mask.reshape(batch, -1)`: the divisor is likely a factor under another name.
            divisor = _in_order(steps[0].symbols)[-1]
            for other in _in_order(gap.symbols - steps[0].symbols):
                if self.values[other] == self.values[divisor]:
                    return self._with(other, divisor.size).requiring()
            return self.fixing([divisor])
        quotient = next(atom for atom in gap.atoms if isinstance(atom, Floor))
        symbol, step = _in_order(quotient.symbols)[-1], steps[0]
        count, rest = divmod(self.values[symbol], step)
        ends = ceil_div(symbol.low - rest, step), (symbol.high - rest) // step
        new = Symbol(f"({symbol.name}//{step})", *ends)
        self = replace(self, growing={*self.growing, *[new.name] * (symbol.name in self.growing)})
        return self._with(symbol, new.size * step + rest, {new: count} if varies(new.size) else {})

    def _latest_first(self, size: Size) -> list[Symbol]:
        return sorted(_in_order(size.symbols), key=self.rank)[::-1]

    def _solutions(self, gap: Size) -> Iterator[tuple[Symbol, int]]:
        """Each symbol that `gap == 0` gives in terms of others, which a call knows by then."""
        symbols = self._latest_first(gap)
        for symbol in symbols:
            factor, rest = gap.split(symbol)
            if factor in (1, -1) and symbol not in getattr(rest, "symbols", ()):
                is_latest = self.rank(symbol) == self.rank(symbols[0])
                if is_latest or as_linear(rest):
                    yield symbol, -factor * rest

    def _side(self, gap: Size, atom: Extreme) -> int:
        """The condition under which `atom` is the operand that it is now. A tie goes by `gap`."""
        (factor, rest), sign = gap.split(atom), 1 if atom.choose is min else -1
        sides = [((other - own) * sign, own) for own, other in (atom.operands, atom.operands[::-1])]
        possible = [(slack, own) for slack, own in sides if self.now(slack) >= 0]
        slack: int = min(possible, key=lambda side: len([*symbols_in(factor * side[1] + rest)]))[0]
        return slack


def _in_order(symbols: Collection[Symbol]) -> list[Symbol]:
    return sorted(symbols, key=lambda symbol: symbol.key)


def as_linear(size: int) -> tuple[Symbol, int, int] | None:
    """A symbol and two numbers, if the size is `scale * symbol + offset` and so tells that one."""
    if isinstance(size, Size) and isinstance(symbol := size.atoms[0], Symbol):
        scale, offset = size.split(symbol)
        if type(scale) is int and type(offset) is int:
            return symbol, scale, offset
    return None


class Questions:
    """The oracle of one trace. It answers from the present call, and keeps what it was asked."""

    def __init__(self, assumptions: Assumptions, answers_users: bool) -> None:
        self.assumed, self.answers_users = assumptions, answers_users
        self._conditions: dict[int, None] = {}
        self._fixed: set[Symbol] = set()
        self._equal: Size | None = None
        #: The last comparison that found two sizes unequal though they are equal in this call.
        self._doubted: Size | None = None
        self._spelled: set[Symbol] = set()
        #: The last refusal. NumPy may have put an error of its own in the place of that.
        self.refusal: TracerError | None = None

    @contextmanager
    def answering(self) -> Iterator[None]:
        previous, asked.oracle = asked.oracle, self
        try:
            yield
        finally:
            asked.oracle = previous

    def _now(self, size: Size) -> int:
        if any(symbol.limit is not None for symbol in size.symbols):
            raise InternalError(f"{size} is not known until the program runs")
        with without_oracle():
            return self.assumed.now(size)

    def holds(self, slack: Any) -> bool:
        holds = self._now(slack) >= 0
        self._conditions[slack if holds else -1 - slack] = None
        return holds

    def knows(self, slack: Any) -> bool:
        return any(least(slack - known) >= 0 for known in self.assumed.conditions)

    def equals_zero(self, size: Any) -> bool:
        if self._now(size):
            return not self.holds(abs(size) - 1)
        self._equal = size
        return True

    def doubt(self, size: Any) -> None:
        if self.assumed.values.keys() >= size.symbols and not self._now(size):
            self._doubted = size

    def value(self, size: Any, use: str) -> int:
        if not self.answers_users and not all(map(self.assumed.rank, size.symbols)):
            symbols = _in_order(size.symbols)
            ranges = " and ".join(f"{x.name} from {x.low} to {x.high}" for x in symbols)
            self.refusal = TracerError(
                f"{use} needs the value of the size {size}, which varies: {ranges}",
                "Write x.shape[0] for len(x), staged.numpy for numpy, and staged.scan for a loop. "
                "To keep the size fixed, write _ for its axis in `shapes`.",
            )
            raise self.refusal
        value = self._now(size)
        self._fixed |= size.symbols
        return value

    def spelled(self, size: Any) -> None:
        self._spelled |= size.symbols & self.assumed.values.keys()

    def fix_what_was_spelled(self) -> None:
        """For a function that returns text, in which a size may stand."""
        self._fixed |= self._spelled if self.answers_users else set()

    def after_failure(self) -> Assumptions | None:
        """Narrower assumptions that may let a trace succeed which failed only on symbols."""
        if (concluded := self.concluded()).values != self.assumed.values:
            return concluded
        return None if self._doubted is None else self.assumed.equating(self._doubted)

    def revised(self) -> Assumptions | None:
        """What the next trace must assume, if this one has learnt that it is not general."""
        if self._fixed:
            return self.assumed.fixing(self._fixed).requiring()
        return None if self._equal is None else self.assumed.equating(self._equal)

    def concluded(self) -> Assumptions:
        """The assumptions, with the conditions that the answers have added."""
        return self.assumed.requiring(*self._conditions)


@contextmanager
def without_oracle() -> Iterator[None]:
    previous, asked.oracle = asked.oracle, None
    try:
        yield
    finally:
        asked.oracle = previous
