"""Gives each distinct kernel a number, and finds those that can run on another's code.

A kernel's code is given its sizes at run time. So it also serves a kernel that has other symbols
with the same bounds, as a detector has for each of its classes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from staged.ir.index import Axis, Clamp, Index, Quotient, Remainder
from staged.ir.scalar import Expr
from staged.ir.sizes import Size, Symbol, substituted, symbols_in
from staged.lower.fusion import Fused
from staged.lower.kernel import Kernel
from staged.lower.looped import Launched
from staged.targets.program import Code

#: A program with no more symbols has too few such kernels to repay the search.
_FEW_SYMBOLS = 8


class Twin(NamedTuple):
    """A kernel that runs the function with this number, with these sizes for its symbols."""

    function: int
    sizes: Mapping[Symbol, int]


def number_kernels(
    launches: Sequence[Fused], symbols: Sequence[Symbol]
) -> tuple[dict[Launched, int], list[Fused], list[Twin]]:
    """Each kernel's number, a launch for each that needs code, and the twins, numbered last."""
    numbers: dict[Launched, int] = {}
    originals: list[Fused] = []
    twins: dict[Launched, Twin] = {}
    forms: dict[Hashable, tuple[int, list[Symbol]]] = {}
    for fused in launches:
        if (kernel := fused.kernel) in numbers or kernel in twins:
            continue
        if len(symbols) > _FEW_SYMBOLS and isinstance(kernel, Kernel) and not kernel.measured:
            form, own = _form(kernel)
            number, theirs = forms.setdefault(form, (len(originals), own))
            if number < len(originals):
                twins[kernel] = Twin(number, {a: b.size for a, b in zip(theirs, own, strict=True)})
                continue
        numbers[kernel] = len(originals)
        originals.append(fused)
    numbers.update((kernel, at) for at, kernel in enumerate(twins, len(originals)))
    return numbers, originals, list(twins.values())


def _form(kernel: Kernel) -> tuple[Hashable, list[Symbol]]:
    """All that is in it, with its symbols named by their order; and those symbols."""
    symbols = sorted(set(symbols_in(kernel)), key=lambda x: (x.low, x.high, x.key))
    renamed = {x: Symbol(str(at), x.low, x.high).size for at, x in enumerate(symbols)}
    numbers = {expr: at for at, expr in enumerate(kernel.exprs)}

    def spelled(x: Any) -> Any:
        match x:
            case Size():
                return substituted(x, renamed)
            case tuple():
                return tuple(map(spelled, x))
            case Expr():
                return numbers[x]
            case Index():
                return spelled((x.terms, x.constant))
            case Axis():
                return x.name, spelled(x.size)
            case Quotient() | Remainder():
                return type(x), spelled((x.inner, x.divisor))
            case Clamp():
                return type(x), spelled((x.inner, x.low, x.high))
        if dataclasses.is_dataclass(x):
            return spelled(tuple(getattr(x, field.name) for field in dataclasses.fields(x)))
        return x

    exprs = tuple((x.op, x.dtype, x.args, x.index, x.bound, x.detail) for x in kernel.exprs)
    return spelled((kernel, exprs)), symbols


def with_twins(code: Code, twins: Sequence[Twin]) -> Code:
    """The code of a program's functions, and after their records, one for each twin."""

    def extended(records: tuple[Any, ...]) -> tuple[Any, ...]:
        return *records, *(substituted(records[twin.function], twin.sizes) for twin in twins)

    if isinstance(code, tuple):
        return extended(code)
    kernels: Any = extended(code.kernels)
    return dataclasses.replace(code, kernels=kernels)
