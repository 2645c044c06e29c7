"""Computes 64-bit integers as pairs of words, for a device that has none."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from staged.ir import dtypes
from staged.ir.dtypes import FLOAT32, FLOAT64, INT32, UINT32, DType
from staged.lower import loops
from staged.lower.legalising.replay import Parts, Replay
from staged.lower.loops import Address, Loops, Opcode, Register
from staged.lower.numerics.bits import bits, power_of_two
from staged.lower.values import Value

_WIDE = (dtypes.INT64, dtypes.UINT64)
_BITWISE = (Opcode.AND, Opcode.OR, Opcode.XOR)
_MOVING_LANES = (Opcode.SPLAT, Opcode.VECTOR, Opcode.LANE, Opcode.SHUFFLE)


def in_pairs(function: Loops) -> Loops:
    retyped = {
        memory: replace(memory, dtype=UINT32, size=2 * memory.size)
        for memory in function.memories
        if memory.dtype in _WIDE
    }
    results = (s.result for s in loops.statements(function.body) if isinstance(s, loops.Op))
    has_any = retyped or any(x.dtype in _WIDE for x in (*function.constants, *results))
    return _Pairs(function, retyped).run() if has_any else function


class _Pair(NamedTuple):
    """A 64-bit integer as two words. Both are unsigned, whatever the sign of the whole."""

    low: Value
    high: Value

    @property
    def is_negative(self) -> Value:
        return self.high >= 2**31


def _select(condition: Value, a: _Pair, b: _Pair) -> _Pair:
    return _Pair(condition.select(a.low, b.low), condition.select(a.high, b.high))


def _add(a: _Pair, b: _Pair) -> _Pair:
    low = a.low + b.low
    return _Pair(low, a.high + b.high + (low < a.low).as_number(UINT32))


def _subtract(a: _Pair, b: _Pair) -> _Pair:
    return _Pair(a.low - b.low, a.high - b.high - (a.low < b.low).as_number(UINT32))


def _negated_if(condition: Value, a: _Pair) -> _Pair:
    return _select(condition, _Pair(-a.low, ~a.high + a.low.eq(0).as_number(UINT32)), a)


def _multiply(a: _Pair, b: _Pair) -> _Pair:
    (a0, a1), (b0, b1) = ((x & 0xFFFF, x >> 16) for x in (a.low, b.low))
    first = a1 * b0 + (a0 * b0 >> 16)
    second = a0 * b1 + (first & 0xFFFF)
    carried = a1 * b1 + (first >> 16) + (second >> 16)
    return _Pair(a.low * b.low, carried + a.low * b.high + a.high * b.low)


def _less(a: _Pair, b: _Pair, signed: bool) -> Value:
    tops = [x.high.bitcast(INT32 if signed else UINT32) for x in (a, b)]
    return (tops[0] < tops[1]) | (a.high.eq(b.high) & (a.low < b.low))


def _shifted_left(a: _Pair, count: Value) -> _Pair:
    within = count & 31
    low, high = a.low << within, a.high << within | a.low >> 1 >> 31 - within
    return _select(count < 32, _Pair(low, high), _Pair(low.like(0), low))


def _shifted_right(a: _Pair, count: Value, signed: bool) -> _Pair:
    def top(by: Value) -> Value:
        dtype = INT32 if signed else UINT32
        return (a.high.bitcast(dtype) >> by.bitcast(dtype)).bitcast(UINT32)

    within = count & 31
    low, fill = a.low >> within | a.high << 1 << 31 - within, top(count.like(31))
    beyond = _Pair(top(within), fill if signed else low.like(0))
    return _select(count < 32, _Pair(low, top(within)), beyond)


def _divide(a: _Pair, b: _Pair, signed: bool) -> _Pair:
    """Long division, a bit at a time. The quotient grows where the dividend was."""
    if signed:
        size = _divide(_negated_if(a.is_negative, a), _negated_if(b.is_negative, b), signed=False)
        return _negated_if(a.is_negative ^ b.is_negative, size)

    def step(_: object, words: list[Value]) -> list[Value]:
        doubled = [words[at] << 1 | words[at - 1] >> 31 for at in (1, 2, 3)]
        rest = _Pair(*doubled[1:])
        fits = (words[3] >= 2**31) | ~_less(rest, b, signed=False)
        lowest = words[0] << 1 | fits.as_number(UINT32)
        return [lowest, doubled[0], *_select(fits, _subtract(rest, b), rest)]

    builder = a.low.builder
    zero = builder.constant(0, UINT32, a.low.lanes)
    trips = builder.constant(64, builder.index_dtype)
    return _Pair(*builder.counted(trips, range(64, 65), [*a, zero, zero], step)[:2])


def _to_float(a: _Pair, signed: bool, dtype: DType) -> Value:
    if signed:
        size = _to_float(_negated_if(a.is_negative, a), False, dtype)
        return a.is_negative.select(-size, size)
    if dtype == FLOAT64:
        return a.high.convert(dtype) * 2.0**32 + a.low.convert(dtype)
    # The top bits, with a trace of the others in the last, so that there is one rounding.
    count = a.high.eq(0).select(0, (bits(a.high.convert(FLOAT32)) >> 23) - 126)
    top = _shifted_right(a, count, signed=False)
    back = _shifted_left(top, count)
    inexact = back.low.ne(a.low) | back.high.ne(a.high)
    rounded = (top.low | inexact.as_number(UINT32)).convert(FLOAT32)
    return rounded * power_of_two(count, rounded)


def _from_float(x: Value) -> _Pair:
    size = (x < 0).select(-x, x)
    high = (size * 2.0**-32).convert(UINT32)
    low = (size - high.convert(x.dtype) * 2.0**32).convert(UINT32)
    return _negated_if(x < 0, _Pair(low, high))


class _Pairs(Replay):
    """The rewrite in which each 64-bit integer is two values, and two words in memory."""

    def constant(self, old: Register) -> Parts:
        if old.dtype not in _WIDE:
            return super().constant(old)
        words = (int(old.constant) >> at & 0xFFFFFFFF for at in (0, 32))
        return tuple(self.builder.constant(word, UINT32, old.lanes) for word in words)

    def _pair(self, old: Register) -> _Pair:
        return _Pair(*self.parts(old))

    def _places(self, old: Address) -> list[Address]:
        memory, offset = self.retyped[old.memory], self.value(old.offset) * 2
        starts = range(old.displacement, old.displacement + old.active)
        return [Address(memory, offset, 2 * start, 2, True) for start in starts]

    def _gathered(self, elements: list[Value], lanes: int) -> Parts:
        """The vectors of low and of high words, from a vector of two words for each lane."""
        return tuple(self.builder.vector([x.lane(at) for x in elements], lanes) for at in (0, 1))

    def _element(self, old: Register, lane: int) -> Value:
        return self.builder.vector([part.lane(lane) for part in self.parts(old)], 2)

    def load(self, load: loops.Load) -> Parts:
        if load.address.memory not in self.retyped:
            return super().load(load)
        elements = [self.builder.load_here(at, UINT32, 2) for at in self._places(load.address)]
        return self._gathered(elements, load.result.lanes)

    def store(self, store: loops.Store) -> None:
        if store.address.memory not in self.retyped:
            super().store(store)
            return
        for lane, place in enumerate(self._places(store.address)):
            self.builder.add(loops.Store(place, self._element(store.value, lane)))

    def op(self, op: loops.Op) -> Parts:
        if all(value.dtype not in _WIDE for value in (op.result, *op.args)):
            return super().op(op)
        if op.code in (Opcode.CONVERT, Opcode.BITCAST):
            return self._converted(op.args[0], op.result.dtype, op.code is Opcode.BITCAST)
        if op.code is Opcode.SELECT:
            return _select(self.value(op.args[0]), *map(self._pair, op.args[1:]))
        if op.code in _BITWISE or op.code in _MOVING_LANES:
            return tuple(
                self.builder.emit(op.code, UINT32, op.result.lanes, *words, detail=op.detail)
                for words in zip(*map(self.parts, op.args), strict=True)
            )
        (a, b), signed = map(self._pair, op.args), op.args[0].dtype.kind == "i"
        match op.code:
            case Opcode.EQ:
                return (a.low.eq(b.low) & a.high.eq(b.high),)
            case Opcode.NE:
                return (a.low.ne(b.low) | a.high.ne(b.high),)
            case Opcode.LT:
                return (_less(a, b, signed),)
            case Opcode.LE:
                return (~_less(b, a, signed),)
            case Opcode.SHL:
                return _shifted_left(a, b.low)
            case Opcode.SHR:
                return _shifted_right(a, b.low, signed)
            case Opcode.DIV:
                return _divide(a, b, signed)
        return {Opcode.ADD: _add, Opcode.SUB: _subtract, Opcode.MUL: _multiply}[op.code](a, b)

    def _converted(self, old: Register, dtype: DType, keeps_bits: bool) -> Parts:
        builder, lanes = self.builder, range(old.lanes)
        if old.dtype in _WIDE and dtype in _WIDE:
            return self.parts(old)
        if keeps_bits and dtype == FLOAT64:
            elements = (self._element(old, at) for at in lanes)
            floats = [builder.emit(Opcode.BITCAST, dtype, 1, words) for words in elements]
            return (builder.vector(floats, old.lanes),)
        if old.dtype in _WIDE:
            pair, signed = self._pair(old), old.dtype.kind == "i"
            is_float = dtypes.is_float(dtype)
            return (_to_float(pair, signed, dtype) if is_float else pair.low.bitcast(dtype),)
        x = self.value(old)
        if keeps_bits:
            pairs = [builder.emit(Opcode.BITCAST, UINT32, 2, x.lane(at)) for at in lanes]
            return self._gathered(pairs, old.lanes)
        if dtypes.is_float(x.dtype):
            return _from_float(x)
        high = x >> 31 if x.dtype.kind == "i" else builder.constant(0, UINT32, x.lanes)
        return x.bitcast(UINT32), high.bitcast(UINT32)
