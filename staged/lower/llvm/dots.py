"""LLVM's intrinsic for each instruction that multiplies narrow numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from staged.targets.dots import ByteDot, PairDot

_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


def type_in(operand: str) -> str:
    """A constant vector's name has spaces too."""
    return operand.partition(" splat ")[0] if " splat " in operand else operand.rpartition(" ")[0]


def mask(lanes: Sequence[int]) -> str:
    return f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"


class Pen(NamedTuple):
    """Writes into a function. An operand is a type and a name, as LLVM spells them."""

    #: Writes an instruction, and gives its result's name.
    new: Callable[[str], str]
    #: Given a result's type, an intrinsic and its operands, declares it and gives a call of it.
    call: Callable[..., str]
    #: Gives an operand a use that emits nothing.
    keep: Callable[[str], None]

    def cast(self, operand: str, type: str) -> str:
        return f"{type} {self.new(f'bitcast {operand} to {type}')}"

    def repeated(self, word: str, type: str, lanes: Sequence[int]) -> str:
        """A vector of `type`, with the word's elements that `lanes` lists.

        Arm's instructions can take an element by its lane. Without the fence LLVM loads the word
        into every lane instead, which takes an addition and a vector unit.
        """
        floats = "<4 x float>"
        alone = self.new(f"insertelement {floats} poison, {self.cast(word, 'float')}, i32 0")
        fence, fenced = ("v8bf16", type) if "bfloat" in type else ("v4f32", floats)
        alone = self.cast(f"{floats} {alone}", fenced)
        kept = self.new(self.call(fenced, f"arithmetic.fence.{fence}", alone))
        vector = self.cast(f"{fenced} {kept}", type)
        return f"{type} {self.new(f'shufflevector {vector}, {type} poison, {mask(lanes)}')}"


def byte_dot(dot: ByteDot, lanes: int, operands: Sequence[str], pen: Pen) -> str:
    """The instruction for `DOT_BYTES`."""
    words, halves, octets = (f"<{lanes * 32 // bits} x i{bits}>" for bits in (32, 16, 8))
    a, b, total = operands
    if dot is ByteDot.VRMPY:
        return pen.call(words, "hexagon.V6.vrmpybus.acc.128B", total, a, b)
    if dot is ByteDot.SDOT:
        b = pen.repeated(b, words, [0] * 4)
    a, b = (pen.cast(x, halves if dot is ByteDot.HALVES else octets) for x in (a, b))
    if dot is ByteDot.VNNI:
        return pen.call(words, f"x86.avx512.vpdpbusd.{32 * lanes}", total, a, b)
    if dot in (ByteDot.SDOT, ByteDot.SMMLA):
        return pen.call(words, f"aarch64.neon.{dot.name.lower()}.v4i32.v16i8", total, a, b)
    if dot is ByteDot.NIBBLES:
        sums = pen.new(pen.call(halves, f"x86.{_PMADDUBSW[lanes]}", a, b))
        a, b = f"{halves} {sums}", f"{halves} splat (i16 1)"
    products = pen.new(pen.call(words, f"x86.{_PMADDWD[lanes]}", a, b))
    # Given a second use, or LLVM adds several steps' products to each other, and spills the sums.
    pen.keep(total)
    return f"add {total}, {products}"


def pair_dot(dot: PairDot, operands: Sequence[str], pen: Pen) -> str:
    """The instruction for `DOT_PAIRS`."""
    (vector, word, total), (element, _, nbytes) = operands, dot.value
    narrow = f"<{nbytes // 2} x {'half' if element == 'float16' else 'bfloat'}>"
    sums, vector = f"<{nbytes // 4} x float>", pen.cast(vector, narrow)
    if dot is PairDot.VDPBF16PS:
        return pen.call(sums, "x86.avx512bf16.dpbf16ps.512", total, pen.cast(word, narrow), vector)
    if dot is PairDot.BFDOT:
        pairs = pen.repeated(word, narrow, [0, 1] * 4)
        return pen.call(sums, "aarch64.neon.bfdot.v4f32.v8bf16", total, vector, pairs)
    first, second = (pen.repeated(word, narrow, [at] * 8) for at in (0, 1))
    low = pen.new(pen.call(sums, "aarch64.neon.fmlal.v4f32.v8f16", total, vector, first))
    return pen.call(sums, "aarch64.neon.fmlal2.v4f32.v8f16", f"{sums} {low}", vector, second)
