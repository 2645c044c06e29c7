"""The sizes of a trace that depend on data, and whether it serves those that a call has found."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from staged.ir.sizes import Symbol, evaluator, room, substituted, symbols_in
from staged.ir.sizes.assumptions import as_linear


@dataclass
class Uncovered(Exception):
    """A call has found sizes that its trace does not serve. It has changed nothing so far."""

    found: dict[Hashable, int]


def implied(condition: int, known: Collection[Symbol]) -> int:
    """What a size that may not be negative asks of these symbols, whatever the others are."""
    others = {x for x in symbols_in(condition) if x not in known}
    return room(
        substituted(condition, {x: Symbol(x.name, x.low, x.high, x.high).size for x in others})
    )


@dataclass(frozen=True)
class Findings:
    """What each count must be. The counts are a graph's results, after the function's own."""

    sizes: Mapping[Hashable, int]
    #: The position of the first count among the results.
    start: int
    #: The symbols that a call's arguments give.
    given: tuple[Symbol, ...] = ()
    #: Sizes that are not negative.
    conditions: tuple[int, ...] = ()

    @property
    def positions(self) -> dict[Hashable, int]:
        return {key: at for at, key in enumerate(self.sizes, self.start)}

    def origins(self, keys: Collection[Hashable]) -> dict[Symbol, tuple[Hashable, int, int]]:
        """For each symbol that these counts tell, one that is `scale * symbol + offset`."""
        found: dict[Symbol, tuple[Hashable, int, int]] = {}
        for key, size in self.sizes.items():
            if key in keys and (linear := as_linear(size)) and linear[0] not in self.given:
                found.setdefault(linear[0], (key, *linear[1:]))
        return found


class Progress:
    """What a call knows once it has the counts with these keys."""

    def __init__(self, findings: Findings, keys: Collection[Hashable]) -> None:
        self._origins = findings.origins(keys)
        self.symbols = *findings.given, *self._origins
        known = set(self.symbols)
        sizes = {k: x for k, x in findings.sizes.items() if k in keys and known >= {*symbols_in(x)}}
        slacks = [implied(condition, known) for condition in findings.conditions]
        self._keys, self._evaluate = [*sizes], evaluator(self.symbols, [*sizes.values(), *slacks])

    def values(self, given: Sequence[int], found: Mapping[Hashable, int]) -> list[int] | None:
        """Those of its `symbols`, or None if the trace does not serve this call."""
        values = list(given)
        for symbol, (key, scale, offset) in self._origins.items():
            values.append((found[key] - offset) // scale)
            if not symbol.low <= values[-1] <= symbol.high:
                return None
        computed, count = self._evaluate(*values), len(self._keys)
        agrees = computed[:count] == [found[key] for key in self._keys]
        return values if agrees and min(computed[count:], default=0) >= 0 else None
