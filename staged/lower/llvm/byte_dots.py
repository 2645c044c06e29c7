"""LLVM's intrinsic for each instruction that multiplies small integers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from staged.targets.byte_dots import ByteDot

#: A type and a value, as LLVM spells them.
Typed = tuple[str, str]
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


def byte_dot(
    dot: ByteDot,
    lanes: int,
    operands: Sequence[str],
    new: Callable[[str], str],
    add: Callable[[str], None],
    declarations: set[str],
) -> str:
    """The instruction for `DOT_BYTES` on these three names. `new` and `add` write others."""
    words, halves, octets = (f"<{lanes * 32 // bits} x i{bits}>" for bits in (32, 16, 8))
    a, b, total = operands

    def call(result: str, name: str, *args: Typed) -> str:
        declarations.add(f"declare {result} @llvm.{name}({', '.join(type for type, _ in args)})")
        return f"call {result} @llvm.{name}({', '.join(map(' '.join, args))})"

    def both_as(type: str) -> list[Typed]:
        return [(type, new(f"bitcast {words} {x} to {type}")) for x in (a, b)]

    match dot:
        case ByteDot.VNNI:
            return call(
                words, f"x86.avx512.vpdpbusd.{32 * lanes}", (words, total), *both_as(octets)
            )
        case ByteDot.SDOT | ByteDot.SMMLA:
            name = f"aarch64.neon.{dot.name.lower()}.v4i32.v16i8"
            return call(words, name, (words, total), *both_as(octets))
        case ByteDot.VRMPY:
            name = "hexagon.V6.vrmpybus.acc.128B"
            return call(words, name, (words, total), (words, a), ("i32", b))
        case ByteDot.NIBBLES:
            sums = new(call(halves, f"x86.{_PMADDUBSW[lanes]}", *both_as(octets)))
            pairs = [(halves, sums), (halves, "splat (i16 1)")]
        case _:
            pairs = both_as(halves)
    products = new(call(words, f"x86.{_PMADDWD[lanes]}", *pairs))
    # Given a second use, or LLVM adds several steps' products to each other, and spills the sums.
    declarations.add("declare void @llvm.fake.use(...)")
    add(f"call void (...) @llvm.fake.use({words} {total})")
    return f"add {words} {total}, {products}"
