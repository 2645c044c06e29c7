"""The public functions of an export that takes sizes, in LLVM IR. Each checks them first."""

from __future__ import annotations

from collections.abc import Sequence

from staged.ir.sizes import Symbol
from staged.targets.linking.sizes import SizeWriter
from staged.tools.exporting.interface import THREADS, Interface, Status
from staged.tools.exporting.sizes import check_computable

#: The function that does the work: `i32 (ptr %given, ...)`, where `%given` holds the sizes.
CHECKED_RUN = "run.checked"


def sized_functions(interface: Interface, pointers: Sequence[str]) -> str:
    """The entry point, which passes its `pointers` on to `CHECKED_RUN`, and the measuring one."""
    sizes = interface.sizes
    values = [size for _, its in interface.layout() for size in its]
    compared = [size for condition in sizes.conditions for size in condition[:2]]
    check_computable([*values, *compared, *sizes.traced.values()])
    return _accepts(interface) + _run(interface, pointers) + _measure(interface, values)


def _accepts(interface: Interface) -> str:
    """The conditions are computed only within the bounds, where nothing overflows."""
    symbols, bounds, conditions = interface.sizes.symbols, [], []
    writer = SizeWriter(symbols, "%given")

    def require(name: str, comparison: str) -> str:
        return (
            f"  %{name} = icmp {comparison}\n"
            f"  br i1 %{name}, label %{name}.holds, label %refused\n{name}.holds:"
        )

    for at, symbol in enumerate(symbols):
        bounds.append(require(f"low{at}", f"sge i64 {writer.of_symbol(symbol)}, {symbol.low}"))
        bounds.append(require(f"high{at}", f"sle i64 {writer.of_symbol(symbol)}, {symbol.high}"))
    loads = len(writer.lines)
    for at, (left, right, is_equality) in enumerate(interface.sizes.conditions):
        operands = f"i64 {writer.wide(left)}, {writer.wide(right)}"
        conditions.append(require(f"condition{at}", f"{'eq' if is_equality else 'sge'} {operands}"))
    return "\n".join(
        [
            "define internal i1 @accepts(ptr %given) nounwind {",
            *writer.lines[:loads],
            *bounds,
            *writer.lines[loads:],
            *conditions,
            "  ret i1 true\nrefused:\n  ret i1 false\n}\n",
        ]
    )


def _run(interface: Interface, pointers: Sequence[str]) -> str:
    passed = ", ".join(f"ptr {name}" for name in pointers)
    body = [f"  %status = call i32 @{CHECKED_RUN}(ptr %given, {passed})", "  ret i32 %status"]
    return _checking(interface.entry, interface.sizes.symbols, passed, body)


def _measure(interface: Interface, values: Sequence[int]) -> str:
    symbols = interface.sizes.symbols
    writer, stores = SizeWriter([*symbols, THREADS], "%given"), []
    for at, value in enumerate(values):
        stores.append(f"  store i64 {writer.wide(value)}, ptr {writer.pointer('%layout', 8 * at)}")
    head = f"""\
  %count = sext i32 %threads to i64
  %last = getelementptr i64, ptr %given, i32 {len(symbols)}
  store i64 %count, ptr %last
  %others = sub i32 %threads, 1
  %is.count = icmp ult i32 %others, {THREADS.high}
  br i1 %is.count, label %counted, label %refused
counted:
  %is.usable = call i1 @is_usable(ptr %layout, i32 8)
  br i1 %is.usable, label %usable, label %unusable
unusable:
  ret i32 {Status.MISALIGNED.value}
usable:"""
    body = [head, *writer.lines, *stores, f"  ret i32 {Status.OK.value}"]
    return _checking(interface.measure, symbols, "i32 %threads, ptr %layout", body)


def _checking(name: str, symbols: Sequence[Symbol], others: str, body: Sequence[str]) -> str:
    """A function of the sizes and `others`. `%given` has the sizes, and room for one more."""
    sizes = "".join(f"i64 %given{at}, " for at in range(len(symbols)))
    lines = [f"define i32 @{name}({sizes}{others}) nounwind {{"]
    lines.append(f"  %given = alloca [{len(symbols) + 1} x i64]")
    for at in range(len(symbols)):
        lines.append(f"  %place{at} = getelementptr i64, ptr %given, i32 {at}")
        lines.append(f"  store i64 %given{at}, ptr %place{at}")
    lines.append(f"""\
  %is.accepted = call i1 @accepts(ptr %given)
  br i1 %is.accepted, label %accepted, label %refused
refused:
  ret i32 {Status.OUT_OF_BOUNDS.value}
accepted:""")
    return "\n".join([*lines, *body, "}", ""])
