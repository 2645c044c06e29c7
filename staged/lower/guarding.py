"""Gives the range guard its memory, and the launches that clear it and read it out.

A watch keeps the peak of each of its rows, as the bits of a float32. All peaks lie in one buffer,
so a program needs one launch to clear them and one to sum them up, however many watches it has.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from staged.ir import scalar
from staged.ir.dtypes import BOOL, FLOAT16, INT32
from staged.ir.graph import TensorType, Var
from staged.ir.index import Axis, ceil_div
from staged.ir.scalar import Expr
from staged.lower.fusion import Fused
from staged.lower.kernel import Buffer, Kernel, Store
from staged.lower.ordering import Goto, Label, Step
from staged.ops.guard import range_of
from staged.program import ALIGNMENT

_BLOCK = ALIGNMENT // INT32.itemsize


@dataclass
class Guarding:
    #: The program's last result, if it has a watch: for each block, its worst peak or 0.
    status: Var | None = None
    #: The watch that each block belongs to.
    owners: list[str] = field(default_factory=list)
    #: Values that lie within another, at this byte offset.
    parts: dict[Var, tuple[Var, int]] = field(default_factory=dict)


def add_guard(steps: Sequence[Step]) -> tuple[list[Step], Guarding]:
    guarding, starts = Guarding(), {}
    for peaks in dict.fromkeys(var for step in steps for var in _watches(step)):
        starts[peaks] = len(guarding.owners) * _BLOCK
        guarding.owners += [peaks.name] * ceil_div(peaks.type.size, _BLOCK)
    if not starts:
        return list(steps), guarding

    # Each trip of a loop has rows of its own. At its end, alarms move to the buffer's second half.
    size, spans = len(guarding.owners) * _BLOCK, _spans_of_loops(steps, starts)
    whole = _integers(2 * size if spans else size, "peaks")

    def part(var: Var, start: int) -> Var:
        guarding.parts[var] = whole, start * INT32.itemsize
        return var

    for peaks, start in starts.items():
        part(peaks, start)
    guarded: list[Step] = [_clear(whole)]
    for step in steps:
        if span := spans.get(step):
            current = part(_integers(len(span), "this trip's peaks"), span.start)
            held = part(_integers(len(span), "earlier trips' alarms"), size + span.start)
            guarded.append(_settle(current, held))
        guarded.append(step)
    guarding.status = _integers(whole.type.size // _BLOCK, "alarms")
    return [*guarded, _summarise(whole, guarding.status)], guarding


def _watches(step: Step) -> list[Var]:
    return [step.buffers[at] for at in step.kernel.watched] if isinstance(step, Fused) else []


def _spans_of_loops(steps: Sequence[Step], starts: dict[Var, int]) -> dict[Step, range]:
    """By each jump back, the peaks of the watches that it repeats."""
    passed: dict[Label, int] = {}
    spans: dict[Step, range] = {}
    for position, step in enumerate(steps):
        if isinstance(step, Label):
            passed[step] = position
        elif isinstance(step, Goto) and step.label in passed:
            inside = [var for its in steps[passed[step.label] : position] for var in _watches(its)]
            if inside:
                stop = max(starts[var] + var.type.size for var in inside)
                spans[step] = range(min(starts[var] for var in inside), stop)
    return spans


def _integers(size: int, name: str) -> Var:
    return Var(TensorType((size,), INT32), name)


def _launch(axis: Axis, buffers: list[Var], stores: list[Store], reason: str) -> Fused:
    declared = tuple(Buffer(INT32, var.type.size) for var in buffers)
    kernel = Kernel((axis,) if axis.size > 1 else (), (), declared, tuple(stores))
    return Fused(kernel, tuple(buffers), {buffers[s.buffer]: reason for s in stores}, ())


def _if_alarm(peak: Expr) -> Expr:
    """The peak if it is out of range, and otherwise 0. bfloat16 records only what overflows."""
    low, high = (scalar.constant(np.float32(x).view(INT32), INT32) for x in range_of(FLOAT16))
    beyond = scalar.make(
        "or", BOOL, scalar.make("lt", BOOL, peak, low), scalar.make("le", BOOL, high, peak)
    )
    return scalar.make("select", INT32, beyond, peak, scalar.constant(0, INT32))


def _clear(peaks: Var) -> Fused:
    axis = Axis("i0", peaks.type.size)
    store = Store(0, axis.index, scalar.constant(0, INT32))
    return _launch(axis, [peaks], [store], "cleared for the range guard")


def _settle(current: Var, held: Var) -> Fused:
    axis = Axis("i0", current.type.size)
    peak, earlier = (scalar.load(number, INT32, axis.index) for number in range(2))
    stores = [
        Store(1, axis.index, scalar.make("max", INT32, earlier, _if_alarm(peak))),
        Store(0, axis.index, scalar.constant(0, INT32)),
    ]
    return _launch(axis, [current, held], stores, "ends a trip for the range guard")


def _summarise(peaks: Var, status: Var) -> Fused:
    block, row = Axis("i0", status.type.size), Axis("r1", _BLOCK)
    peak = scalar.load(0, INT32, block.index * _BLOCK + row.index)
    store = Store(1, block.index, scalar.reduce("max", [row], _if_alarm(peak)))
    return _launch(block, [peaks, status], [store], "the range guard's verdict")
