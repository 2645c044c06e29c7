"""Computes sizes from their symbols: as numbers, as other sizes, or as code that does so."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from staged.ir.sizes.algebra import Atom, Extreme, Floor, Size, Symbol, least, maximum, minimum


class Arithmetic(NamedTuple):
    """The operations that sizes are made of. An operand may be a plain `int`."""

    add: Callable[[Any, Any], Any] = operator.add
    multiply: Callable[[Any, Any], Any] = operator.mul
    #: Rounds down. The divisor is at least 1.
    divide: Callable[[Any, Any], Any] = operator.floordiv
    minimum: Callable[[Any, Any], Any] = minimum
    maximum: Callable[[Any, Any], Any] = maximum


def computed(size: int, known: dict[Any, Any], using: Arithmetic = Arithmetic()) -> Any:  # noqa: B008
    """`size`, from the values of its symbols in `known`. Each part is added to that, for reuse."""
    if type(size) is not Size:
        return size
    if size not in known:
        terms = []
        for monomial, coefficient in size.terms:
            factors = [_atom(atom, known, using) for atom in monomial]
            factors += [coefficient] * (coefficient != 1 or not factors)
            terms.append(functools.reduce(using.multiply, factors))
        known[size] = functools.reduce(using.add, terms)
    return known[size]


def _atom(atom: Atom, known: dict[Any, Any], using: Arithmetic) -> Any:
    if atom in known:
        return known[atom]
    operands = [computed(operand, known, using) for operand in atom.operands]
    if isinstance(atom, Symbol):  # One that is left in, such as a measured one.
        limit = operands[0] if operands else None
        high = atom.high if limit is None else -least(-limit)
        known[atom] = Symbol(atom.name, min(atom.low, high), high, limit).size
    elif isinstance(atom, Extreme):
        known[atom] = (using.minimum if atom.choose is min else using.maximum)(*operands)
    else:
        divisor = operands[1] if least(atom.operands[1]) > 0 else using.maximum(operands[1], 1)
        known[atom] = using.divide(operands[0], divisor)
    return known[atom]


def substituted(value: Any, values: Mapping[Symbol, int]) -> Any:
    """`value` with these symbols replaced: a size, tuples of them, or what has `with_sizes`."""
    known: dict[Any, Any] = dict(values)

    def replace(value: Any) -> Any:
        if type(value) is Size:
            return computed(value, known)
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(replace, value))
        return value.with_sizes(replace) if hasattr(value, "with_sizes") else value

    return replace(value)


def symbols_in(value: Any) -> Iterator[Symbol]:
    """The symbols of a size, of tuples of them, or of what has `sizes`. They may repeat."""
    if type(value) is Size:
        yield from value.symbols
    elif isinstance(value, tuple):
        for item in value:
            yield from symbols_in(item)
    elif hasattr(value, "sizes"):
        yield from symbols_in(value.sizes)


def room(size: int) -> int:
    """A size that `size` is never above, whatever is measured while the program runs."""
    return _span(size)[1]


def _span(size: int) -> tuple[int, int]:
    if type(size) is not Size or all(symbol.limit is None for symbol in size.symbols):
        return size, size
    low = high = 0
    for monomial, coefficient in size.terms:
        ends = coefficient, coefficient
        for atom in monomial:
            ends = _hull([a * b for a in ends for b in _atom_span(atom)])
        low, high = low + ends[0], high + ends[1]
    return low, minimum(high, -least(-size))


def _atom_span(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return (atom.size, atom.size) if atom.limit is None else (atom.low, room(atom.limit))
    first, second = map(_span, atom.operands)
    if isinstance(atom, Floor):
        return _hull([a // maximum(d, 1) for a in first for d in second])
    choose = minimum if isinstance(atom, Extreme) and atom.choose is min else maximum
    return choose(first[0], second[0]), choose(first[1], second[1])


def _hull(sizes: list[int]) -> tuple[int, int]:
    return minimum(*sizes), maximum(*sizes)


def evaluator(symbols: Sequence[Symbol], sizes: Sequence[int]) -> Callable[..., list[int]]:
    """A function from the symbols' values to those of `sizes`.

    It is straight-line Python, since walking the sizes would take longer than a small call.
    """
    lines: list[str] = []

    def writing(template: str) -> Callable[[Any, Any], str]:
        def write(first: Any, second: Any) -> str:
            lines.append(f"v{len(lines)} = {template.format(first, second)}")
            return f"v{len(lines) - 1}"

        return write

    templates = "{} + {}", "{} * {}", "{} // {}", "{0} if {0} < {1} else {1}", "max({}, {})"
    using, names = Arithmetic(*map(writing, templates)), [f"s{at}" for at in range(len(symbols))]
    known: dict[Any, Any] = dict(zip(symbols, names, strict=True))
    results = [str(computed(size, known, using)) for size in sizes]
    body = "\n    ".join([*lines, f"return [{', '.join(results)}]"])
    exec(f"def evaluate({', '.join(names)}):\n    {body}", namespace := dict[str, Any]())
    function: Callable[..., list[int]] = namespace["evaluate"]
    return function
