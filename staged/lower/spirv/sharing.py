"""Finds loops that differ only in their integer constants, so that one shader can serve them all.

A software driver takes a good part of a second to compile a kernel, and gains little from knowing
its sizes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from staged.ir.dtypes import INT32, UINT32
from staged.ir.sizes import Symbol, least, most
from staged.lower import loops
from staged.lower.loops import Address, Loops, Opcode, Register, Statement


class Family(NamedTuple):
    """Loops with a symbol for each number in which its members differ."""

    template: Loops
    #: By each member's name, what it has in place of those symbols.
    members: dict[str, dict[Symbol, int]]


def families(functions: Sequence[Loops]) -> Iterator[Family]:
    """Those of at least two members. Each buffer of the `functions` must fit in one binding."""
    alike: dict[Hashable, dict[str, _Outline]] = defaultdict(dict)
    for function in functions:
        outline = _Outline(function, {})
        alike[tuple(outline.form)][function.name] = outline
    for members in (found for found in alike.values() if len(found) > 1):
        columns = list(zip(*(outline.numbers for outline in members.values()), strict=True))
        symbols = {
            column: Symbol(f"number{at}", min(map(least, column)), max(map(most, column)))
            for at, column in enumerate(dict.fromkeys(columns))
            if len(set(column)) > 1
        }
        passed = {at: symbols[x].size for at, x in enumerate(columns) if x in symbols}
        yield Family(
            _Outline(next(iter(members.values())).function, passed).function,
            {name: {x: its[at] for its, x in symbols.items()} for at, name in enumerate(members)},
        )


class _Outline:
    """Separates loops into their `numbers`, in the order of use, and their `form`: all else.

    In its `function`, the numbers at the positions in `passed` are replaced by those sizes.
    """

    def __init__(self, function: Loops, passed: Mapping[int, int]) -> None:
        self.numbers: list[int] = []
        self.form: list[Hashable] = [function.workgroup, function.scratch]
        self.form += [(memory.dtype, memory.written) for memory in function.buffers]
        self._passed, self._names = passed, {function.task: 0}
        self._sizes: dict[int, Register] = {}
        tasks, body = self._number(function.tasks), self._body(function.body)
        reads = [loops.Op(x, Opcode.SIZE, (), size) for size, x in self._sizes.items()]
        self.function = replace(function, tasks=tasks, body=(*reads, *body))

    def _number(self, number: int) -> int:
        self.numbers.append(number)
        return self._passed.get(len(self.numbers) - 1, number)

    def _as_register(self, number: int) -> Register | None:
        """None if the number stays as it is."""
        if (size := self._number(number)) == number:
            return None
        return self._sizes.setdefault(size, Register(-1, INT32, 1, None, None))

    def _use(self, x: Register, before: list[Statement]) -> Register:
        """`x`, or what replaces it. Any statement that this needs is added to `before`."""
        self.form += x.dtype, x.lanes, x.matrix
        if x.constant is None:
            self.form.append(self._names.setdefault(x, len(self._names)))
        elif x.dtype not in (INT32, UINT32) or x.lanes > 1 or x.constant >= 2**31:
            self.form.append(x.constant.tobytes())
        elif size := self._as_register(int(x.constant)):
            before.append(loops.Op(x := replace(size, dtype=x.dtype), Opcode.BITCAST, (size,)))
        return x

    def _address(self, address: Address, before: list[Statement]) -> Address:
        self.form += address.memory.name, address.active, address.aligned, address.pitch
        offset = self._use(address.offset, before)
        if size := self._as_register(address.displacement):
            before.append(loops.Op(moved := replace(size), Opcode.ADD, (offset, size)))
            return replace(address, offset=moved, displacement=0)
        return address if offset is address.offset else replace(address, offset=offset)

    def _body(self, body: Sequence[Statement]) -> tuple[Statement, ...]:
        new: list[Statement] = []

        def used(*values: Register) -> tuple[Register, ...]:
            return tuple([self._use(x, new) for x in values])

        for old in body:
            self.form.append(type(old).__name__)
            match old:
                case loops.Op(result, Opcode.SIZE):
                    old = replace(old, result=used(result)[0], detail=self._number(old.detail))
                case loops.Op(result, code, args, detail):
                    self.form += code, detail
                    old = loops.Op(result, code, used(result, *args)[1:], detail)
                case loops.Load(result, address):
                    old = loops.Load(self._use(result, new), self._address(address, new))
                case loops.Store(address, value, atomic):
                    self.form.append(atomic)
                    old = loops.Store(self._address(address, new), self._use(value, new), atomic)
                case loops.If(condition, nested):
                    old = loops.If(self._use(condition, new), self._body(nested))
                case loops.For(counter, stop, trips, carried, initial, updated, nested):
                    _, stop = used(counter, stop)
                    parts = used(*carried), used(*initial), used(*updated)
                    old = loops.For(counter, stop, trips, *parts, self._body(nested))
                case loops.Barrier():
                    self.form.append(old)
                case _:
                    raise loops.not_implemented(old, "in a shader that is shared")
            new.append(old)
        self.form.append(None)
        return tuple(new)
