"""LLVM IR that computes a program's varying sizes, where no Python is there to do it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from staged.ir.sizes import Symbol
from staged.ir.sizes.evaluation import Arithmetic, computed


class SizeWriter:
    """Spells sizes as i64 operands. `lines` computes them, and must come before their uses.

    `table` is a pointer to the value of each of `symbols`, as i64.
    """

    def __init__(self, symbols: Sequence[Symbol], table: str) -> None:
        self.lines: list[str] = []
        self._known: dict[Any, Any] = {}
        for at, symbol in enumerate(symbols):
            place = self._new(f"getelementptr i64, ptr {table}, i32 {at}")
            self._known[symbol] = self._new(f"load i64, ptr {place}")
        add, multiply = map(self._instruction, ("add", "mul"))
        self._using = Arithmetic(add, multiply, self._floor, *map(self._choosing, ("slt", "sgt")))

    def of_symbol(self, symbol: Symbol) -> str:
        """What the table holds, even for a symbol whose bounds allow only one value."""
        return str(self._known[symbol])

    def wide(self, size: int) -> str:
        return str(computed(size, self._known, self._using))

    def narrow(self, size: int) -> str:
        """`size` as an i32 operand."""
        wide = self.wide(size)
        return self._new(f"trunc i64 {wide} to i32") if wide.startswith("%") else wide

    def pointer(self, base: str, offset: int) -> str:
        """The address `offset` bytes after `base`."""
        return self._new(f"getelementptr i8, ptr {base}, i64 {self.wide(offset)}")

    def _new(self, instruction: str) -> str:
        self.lines.append(f"  %size{len(self.lines)} = {instruction}")
        return f"%size{len(self.lines) - 1}"

    def _instruction(self, name: str) -> Callable[[Any, Any], str]:
        return lambda a, b: self._new(f"{name} i64 {a}, {b}")

    def _choosing(self, test: str) -> Callable[[Any, Any], str]:
        return lambda a, b: self._new(
            f"select i1 {self._new(f'icmp {test} i64 {a}, {b}')}, i64 {a}, i64 {b}"
        )

    def _floor(self, dividend: Any, divisor: Any) -> str:
        """For a negative dividend it is the complement of the complement's quotient."""
        sign = self._new(f"ashr i64 {dividend}, 63")
        quotient = self._new(f"udiv i64 {self._new(f'xor i64 {dividend}, {sign}')}, {divisor}")
        return self._new(f"xor i64 {quotient}, {sign}")
