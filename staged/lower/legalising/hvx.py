"""Leaves HVX nothing but whole vectors of integers, since LLVM aborts on much else.

Floats travel as their bits and booleans as masks. Float arithmetic becomes the `HVX_` opcodes,
and float comparisons become integer ones, because HVX's own know neither NaN nor negative zero.
"""

from __future__ import annotations

import operator
from dataclasses import replace

import numpy as np

from staged.ir.dtypes import BOOL, FLOAT32, INT32, UINT32, DType
from staged.lower import loops
from staged.lower.legalising.replay import Parts, Replay
from staged.lower.loops import COMPARISONS, Loops, Opcode, Register
from staged.lower.values import NeedsScalars, Value, VectorFloats

LANES = 32
_SIGN, _INFINITY, _NAN, _TRUE = 1 << 31, 0x7F800000, 0x7FC00000, 2**32 - 1
_LOSE_INFINITIES = (Opcode.ADD, Opcode.SUB, Opcode.MUL)


def in_hvx(function: Loops, floats: VectorFloats) -> Loops:
    """Rewrites `function` for HVX. Raises `NeedsScalars` for what it could do only lane by lane."""
    return _Hvx(function, floats).run()


def _carrier(dtype: DType) -> DType:
    return UINT32 if dtype in (BOOL, FLOAT32) else dtype


def _size(bits: Value) -> Value:
    return bits & _SIGN - 1


class _Hvx(Replay):
    """The rewrite in which every vector is 32 words."""

    def __init__(self, function: Loops, floats: VectorFloats) -> None:
        retyped = {m: replace(m, dtype=UINT32) for m in function.memories if m.dtype == FLOAT32}
        super().__init__(function, retyped)
        self._floats = floats
        #: For each mask, the comparison that it was made from.
        self._conditions: dict[Value, Value] = {}

    def _mask(self, condition: Value) -> Value:
        mask = condition.select(self.builder.constant(_TRUE, UINT32), 0)
        self._conditions[mask] = condition
        return mask

    def _word(self, old: Register, lanes: int) -> Value:
        """A scalar or a constant in the form of a lane: a float's bits, or a boolean's mask."""
        if old.constant is not None:
            number = np.asarray(old.constant)
            word = _TRUE * bool(number) if old.dtype == BOOL else number.view(_carrier(old.dtype))
            return self.builder.constant(word, _carrier(old.dtype), lanes)
        x = self.value(old)
        return self._mask(x) if old.dtype == BOOL else x.bitcast(_carrier(old.dtype))

    def constant(self, old: Register) -> Parts:
        return super().constant(old) if self._is_scalar(old) else (self._word(old, LANES),)

    @staticmethod
    def _is_scalar(*values: Register) -> bool:
        vectors = [value for value in values if value.lanes > 1]
        if any(vector.lanes != LANES or vector.dtype.itemsize > 4 for vector in vectors):
            raise NeedsScalars("a vector of another width")
        return not vectors

    def load(self, load: loops.Load) -> Parts:
        result, address = load.result, self.address(load.address)
        loaded = self.builder.load_here(address, _carrier(result.dtype), result.lanes)
        return (loaded.bitcast(result.dtype) if self._is_scalar(result) else loaded,)

    def store(self, store: loops.Store) -> None:
        value = self.value(store.value).bitcast(_carrier(store.value.dtype))
        self.builder.add(loops.Store(self.address(store.address), value, store.atomic))

    def op(self, op: loops.Op) -> Parts:
        return super().op(op) if self._is_scalar(op.result, *op.args) else (self._vector_op(op),)

    def _vector_op(self, op: loops.Op) -> Value:
        builder, code, dtype, first = self.builder, op.code, op.result.dtype, op.args[0]
        if code is Opcode.SPLAT:
            return builder.splat(self._word(first, 1), LANES)
        if code is Opcode.VECTOR and all(arg.constant is not None for arg in op.args):
            return builder.vector([self._word(arg, 1) for arg in op.args], LANES)
        divides_integers = code is Opcode.DIV and dtype != FLOAT32
        if code is Opcode.VECTOR or (code is Opcode.LANE and op.detail) or divides_integers:
            raise NeedsScalars(code)
        args = list(map(self.value, op.args))
        match code:
            case Opcode.LANE:
                return args[0].lane(0).ne(0) if dtype == BOOL else args[0].lane(0).bitcast(dtype)
            case Opcode.ANY:
                return builder.across_lanes(args[0], operator.or_).ne(0)
            case Opcode.SELECT:
                known = args[0] in self._conditions
                return (self._conditions[args[0]] if known else args[0].ne(0)).select(*args[1:])
            case Opcode.BITCAST:
                return args[0].bitcast(_carrier(dtype))
            case Opcode.NEG:
                return args[0] ^ _SIGN
        if code in COMPARISONS and first.dtype == FLOAT32:
            return self._compared(code, *args)
        if code in COMPARISONS:
            return self._mask(builder.apply(code, *args))
        if FLOAT32 not in (dtype, first.dtype) or code is Opcode.SHUFFLE:
            return builder.emit(code, _carrier(dtype), LANES, *args, detail=op.detail)
        if self._floats is VectorFloats.NONE:
            raise NeedsScalars(code)
        name = f"{first.dtype.kind}_to_{dtype.kind}" if code is Opcode.CONVERT else code
        result = builder.emit(Opcode[f"HVX_{name}".upper()], _carrier(dtype), LANES, *args)
        if self._floats is VectorFloats.APPROXIMATE and code in _LOSE_INFINITIES:
            return _with_infinities(code, args[0], args[1], result)
        return result

    def _compared(self, code: Opcode, a: Value, b: Value) -> Value:
        numbers = self._mask(_larger_size(a, b) <= _INFINITY)
        if a is b and code is Opcode.NE:
            return self._mask(_size(a) > _INFINITY)
        test = Opcode.EQ if code is Opcode.NE else code
        holds = self._mask(self.builder.apply(test, _ordered(a), _ordered(b))) & numbers
        return ~holds if code is Opcode.NE else holds


def _larger_size(a: Value, b: Value) -> Value:
    sizes = [_size(x) for x in (a, b) if x.constant is None or x.constant % _SIGN >= _INFINITY]
    sizes = sizes or [_size(a)]
    return sizes[0] if len(sizes) == 1 else (sizes[0] < sizes[1]).select(sizes[1], sizes[0])


def _ordered(bits: Value) -> Value:
    """Integers in the order of the floats, with the two zeros equal."""
    if bits.constant is not None:
        negative, known = divmod(int(bits.constant), _SIGN)
        return bits.builder.constant(-known if negative else known, INT32, LANES)
    signs, size = bits.bitcast(INT32) >> 31, _size(bits).bitcast(INT32)
    return (size ^ signs) - signs


def _with_infinities(code: Opcode, a: Value, b: Value, finite: Value) -> Value:
    """`finite`, or IEEE's result where an operand is infinite or NaN, which qfloat lacks."""
    largest = _larger_size(a, b)
    if code is Opcode.MUL:
        infinite = (a ^ b) & _SIGN | _INFINITY
        special = _size(a).eq(0).select(_NAN, _size(b).eq(0).select(_NAN, infinite))
    else:
        b = b ^ _SIGN if code is Opcode.SUB else b
        special = (a ^ b).eq(_SIGN).select(_NAN, (_size(a) < _INFINITY).select(b, a))
    return (largest < _INFINITY).select(finite, (largest > _INFINITY).select(_NAN, special))
