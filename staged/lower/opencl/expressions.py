"""The loop IR's values and operations in OpenCL C.

Every integer is held unsigned, since C leaves a signed overflow undefined, and is cast where its
sign matters. A boolean vector is an `int` vector of 0 and -1, as a comparison gives it.
"""

from __future__ import annotations

import math

import numpy as np

from staged.ir.dtypes import BOOL, FLOAT32, DType
from staged.lower import loops
from staged.lower.loops import Opcode, Register

_FLOATS = {2: "half", 4: "float", 8: "double"}
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_OPERATORS = {
    Opcode.ADD: "+", Opcode.SUB: "-", Opcode.MUL: "*", Opcode.DIV: "/", Opcode.AND: "&",
    Opcode.OR: "|", Opcode.XOR: "^", Opcode.SHL: "<<", Opcode.SHR: ">>", Opcode.EQ: "==",
    Opcode.NE: "!=", Opcode.LT: "<", Opcode.LE: "<=",
}  # fmt: skip
_RETYPING = Opcode.BITCAST, Opcode.CONVERT
_SIGNED = Opcode.DIV, Opcode.SHR, Opcode.LT, Opcode.LE
#: `fma` is emulated where the hardware lacks it, and `mad` may be inexact. This is neither.
_MULTIPLY_ADD = """\
{type} {name}({type} a, {type} b, {type} c) {{
#pragma OPENCL FP_CONTRACT ON
    return a * b + c;
}}
"""
#: Without `cl_khr_fp16` a half can only be in memory.
_ROUND_HALF = """\
{type} {name}({type} x) {{
    ushort bits[{lanes}];
    vstore_half{width}_rte(x, 0, (private half *)bits);
    return vload_half{width}(0, (private const half *)bits);
}}
"""


def width(lanes: int) -> str:
    return str(lanes) if lanes > 1 else ""


def type_name(dtype: DType, lanes: int = 1) -> str:
    if dtype == BOOL:
        return f"int{lanes}" if lanes > 1 else "bool"
    names = _FLOATS if dtype.kind == "f" else _INTEGERS
    return "u" * (dtype.kind == "u") + names[dtype.itemsize] + width(lanes)


def held(dtype: DType) -> DType:
    """The dtype of the variable that holds a value of `dtype`."""
    return np.dtype(f"u{dtype.itemsize}") if dtype.kind == "i" else dtype


def converted(text: str, source: DType, dtype: DType, lanes: int) -> str:
    """To a float it rounds to nearest, and to an integer it truncates, or keeps the low bits."""
    if source == dtype:
        return text
    return f"{'as' if held(source) == held(dtype) else 'convert'}_{type_name(dtype, lanes)}({text})"


def _number(number: float, dtype: DType) -> str:
    if dtype == BOOL:
        return "true" if number else "false"
    if dtype.kind != "f":
        return f"{int(number)}{'u' * (dtype.kind == 'u')}{'l' * (dtype.itemsize == 8)}"
    if not math.isfinite(number):
        bits = np.array(number, dtype).view(f"u{dtype.itemsize}")
        return f"as_{type_name(dtype)}({hex(bits.item())}u{'l' * (dtype.itemsize == 8)})"
    # C promises to read exactly only what has an exact value.
    number = float(dtype.type(number))
    is_short = abs(number) < 2**24 and (number * 256).is_integer()
    digits, _, power = number.hex().partition("p")
    return (repr(number) if is_short else f"{digits.rstrip('0')}p{power}") + "f" * (
        dtype == FLOAT32
    )


class Expressions:
    """Names registers, and writes operations on them, which may call its `helpers`."""

    def __init__(self) -> None:
        self.helpers: dict[str, str] = {}
        self._names: dict[Register, str] = {}
        #: Numbers that a boolean chooses from two constants.
        self._chosen: set[Register] = set()

    def declared(self, value: Register, name: str = "") -> str:
        self._names[value] = name or f"v{len(self._names)}"
        return f"{type_name(held(value.dtype), value.lanes)} {self._names[value]}"

    def of(self, value: Register) -> str:
        return self._names[value] if value.constant is None else self._constant(value, False)

    def signed(self, value: Register) -> str:
        """The value in its own dtype."""
        if value.constant is not None and value.constant != -(1 << 8 * value.dtype.itemsize - 1):
            return self._constant(value, True)
        return converted(self.of(value), held(value.dtype), value.dtype, value.lanes)

    def lane(self, value: Register, number: int) -> str:
        if value.constant is not None:
            return _number(value.constant, held(value.dtype))
        return self.of(value) + f".s{number:x}" * (value.lanes > 1)

    def _constant(self, value: Register, is_signed: bool) -> str:
        if value.dtype == BOOL and value.lanes > 1:
            return f"(int{value.lanes})({-bool(value.constant)})"
        dtype = value.dtype if is_signed else held(value.dtype)
        text = _number(value.constant, dtype)
        return f"({type_name(dtype, value.lanes)})({text})" if value.lanes > 1 else text

    def _helper(self, stem: str, template: str, op: loops.Op) -> str:
        type, lanes = type_name(op.result.dtype, op.result.lanes), op.result.lanes
        name = f"{stem}_{type}"
        self.helpers[name] = template.format(type=type, name=name, lanes=lanes, width=width(lanes))
        return f"{name}({', '.join(map(self.of, op.args))})"

    def _binary(self, op: loops.Op) -> str:
        dtype, lanes = op.args[0].dtype, op.result.lanes
        text = f" {_OPERATORS[op.code]} ".join(
            map(self.signed if op.code in _SIGNED else self.of, op.args)
        )
        if op.code in loops.COMPARISONS:
            return f"convert_int{lanes}({text})" if lanes > 1 and dtype.itemsize == 8 else text
        return converted(text, dtype, held(dtype), lanes) if op.code in _SIGNED else text

    def operation(self, op: loops.Op) -> str:
        """An expression of the type that holds the result."""
        is_choice = op.code is Opcode.SELECT and None not in (x.constant for x in op.args[1:])
        if is_choice or (op.code in _RETYPING and op.args[0] in self._chosen):
            self._chosen.add(op.result)
        if op.code in _OPERATORS:
            return self._binary(op)
        result, (first, *_), args = op.result, op.args, list(map(self.of, op.args))
        type, minus = type_name(held(result.dtype), result.lanes), "-" * (result.dtype == BOOL)
        match op.code:
            case Opcode.NEG:
                return f"-({args[0]})" if args[0].startswith("-") else f"-{args[0]}"
            case Opcode.SQRT:
                return f"sqrt({args[0]})"
            case Opcode.ANY:
                return f"any({args[0]})"
            case Opcode.FMA:
                return self._helper("multiply_add", _MULTIPLY_ADD, op)
            case Opcode.ROUND_HALF:
                return self._helper("round_to_half", _ROUND_HALF, op)
            case Opcode.SELECT:
                is_wide = first.lanes > 1 and result.dtype.itemsize == 8
                mask = f"convert_long{first.lanes}({args[0]})" if is_wide else args[0]
                return f"{mask} ? {args[1]} : {args[2]}"
            case Opcode.CONVERT:
                text = converted(self.signed(first), first.dtype, result.dtype, result.lanes)
                return converted(text, result.dtype, held(result.dtype), result.lanes)
            case Opcode.BITCAST:
                is_same = held(first.dtype) == held(result.dtype)
                return args[0] if is_same else f"as_{type}({args[0]})"
            case Opcode.SPLAT if first in self._chosen and not minus:
                # Less a 0 that it cannot see, or LLVM 15 may broadcast a mask's bit, and abort.
                return f"({type})({args[0]} - ({type_name(held(first.dtype))})get_global_id(1))"
            case Opcode.SPLAT | Opcode.VECTOR:
                return f"{minus}({type})({', '.join(f'(int){x}' if minus else x for x in args)})"
            case Opcode.LANE:
                return self.lane(first, op.detail)
            case Opcode.SHUFFLE:
                parts = (self.lane(op.args[n // first.lanes], n % first.lanes) for n in op.detail)
                return f"({type})({', '.join(parts)})"
        raise loops.not_implemented(op, "for OpenCL")
