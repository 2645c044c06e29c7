"""Gives the range guard its memory, and the launches that clear it and read it out.

A watch keeps the peak of each of its rows, as the bits of a float32. All peaks lie in one buffer,
so a program needs one launch to clear them and one to sum them up, however many watches it has.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from staged.ir import scalar
from staged.ir.dtypes import BOOL, FLOAT16, INT32
from staged.ir.graph import Var
from staged.ir.index import ZERO, Axis
from staged.ir.scalar import Expr
from staged.ir.sizes import ceil_div
from staged.ir.tensor_type import TensorType
from staged.lower.fusion import Fused
from staged.lower.kernel import Buffer, Kernel, Store
from staged.lower.ordering import Goto, Label, Step
from staged.ops.guard import range_of
from staged.ops.runs import Run
from staged.targets.program import ALIGNMENT

_BLOCK = ALIGNMENT // INT32.itemsize


@dataclass
class GuardBuffers:
    """The range guard's buffers, and which watch each block of its status belongs to."""

    #: The program's last result, if it has a watch: for each block, its worst peak or 0.
    status: Var | None = None
    #: Each watch's name, and how many of the blocks are its own.
    owners: list[tuple[str, int]] = field(default_factory=list)
    #: Values that lie within another, at this byte offset.
    parts: dict[Var, tuple[Var, int]] = field(default_factory=dict)
    #: The launches that clear them, move their alarms and sum them up.
    launches: list[Fused] = field(default_factory=list)


def new_verdict(steps: Sequence[Step]) -> Var | None:
    """An integer that `add_guard` makes 0 unless there is an alarm. None without a watch."""
    return _integers(1, "verdict") if any(map(_watches, steps)) else None


def commit(source: Var, destination: Var, verdict: Var) -> Fused:
    """A launch that copies `source` into a donated array, unless there is an alarm."""
    axis, dtype = Axis("i0", source.type.size), source.type.dtype
    is_clear = scalar.make("eq", BOOL, scalar.load(1, INT32, ZERO), scalar.constant(0, INT32))
    new, old = (scalar.load(number, dtype, axis.index) for number in (0, 2))
    store = Store(2, axis.index, scalar.make("select", dtype, is_clear, new, old))
    launch = _launch(axis, [source, verdict, destination], [store], "")
    return replace(launch, reasons={Var(source.type): "donated"}, overwrites=destination)


def add_guard(steps: Sequence[Step], verdict: Var | None) -> tuple[list[Step], GuardBuffers]:
    """The steps that read `verdict` are the last, and stay so."""
    commits = [step for step in steps if isinstance(step, Fused) and verdict in step.buffers]
    steps = steps[: len(steps) - len(commits)]
    buffers, starts, size = GuardBuffers(), {}, 0
    for peaks in dict.fromkeys(var for step in steps for var in _watches(step)):
        blocks = ceil_div(peaks.type.size, _BLOCK)
        starts[peaks], size = size, size + blocks * _BLOCK
        buffers.owners.append((peaks.name, blocks))
    if not starts:
        return list(steps), buffers

    # Each trip of a loop has rows of its own. At its end, alarms move to the buffer's second half.
    spans = _spans_of_loops(steps, starts)
    whole = _integers(2 * size if spans else size, "peaks")

    def part(var: Var, start: int) -> Var:
        buffers.parts[var] = whole, start * INT32.itemsize
        return var

    for peaks, start in starts.items():
        part(peaks, start)
    buffers.launches.append(_clear(whole))
    guarded: list[Step] = [*buffers.launches]
    for step in steps:
        if span := spans.get(step):
            current = part(_integers(span.length, "this trip's peaks"), span.start)
            held = part(_integers(span.length, "earlier trips' alarms"), size + span.start)
            buffers.launches.append(_settle(current, held))
            guarded.append(buffers.launches[-1])
        guarded.append(step)
    buffers.status = _integers(whole.type.size // _BLOCK, "alarms")
    last = [_summarise(whole, buffers.status)]
    if verdict and commits:
        last.append(_summarise(buffers.status, verdict))
    buffers.launches += last
    return [*guarded, *last, *commits], buffers


def _watches(step: Step) -> list[Var]:
    return [step.buffers[at] for at in step.kernel.watched] if isinstance(step, Fused) else []


def _spans_of_loops(steps: Sequence[Step], starts: dict[Var, int]) -> dict[Step, Run]:
    """For the jump that closes each loop, the range of peaks of the watches inside the loop."""
    passed: dict[Label, int] = {}
    order = {var: at for at, var in enumerate(starts)}
    spans: dict[Step, Run] = {}
    for position, step in enumerate(steps):
        if isinstance(step, Label):
            passed[step] = position
        elif isinstance(step, Goto) and step.label in passed:
            inside = [var for its in steps[passed[step.label] : position] for var in _watches(its)]
            if inside:
                first, last = (end(inside, key=order.__getitem__) for end in (min, max))
                spans[step] = Run(starts[first], starts[last] + last.type.size - starts[first])
    return spans


def _integers(size: int, name: str) -> Var:
    return Var(TensorType((size,), INT32), name)


def _launch(axis: Axis, buffers: list[Var], stores: list[Store], reason: str) -> Fused:
    declared = tuple(Buffer(var.type.dtype, var.type.size) for var in buffers)
    kernel = Kernel((axis,) if axis.moves else (), (), declared, tuple(stores))
    return Fused(kernel, tuple(buffers), {buffers[s.buffer]: reason for s in stores}, ())


def _if_alarm(peak: Expr) -> Expr:
    """The peak if it is out of float16's range, or else 0. bfloat16 records only overflows."""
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
    """The launch that moves one trip's alarms into `held`, and clears its peaks for the next."""
    axis = Axis("i0", current.type.size)
    peak, earlier = (scalar.load(number, INT32, axis.index) for number in range(2))
    stores = [
        Store(1, axis.index, scalar.make("max", INT32, earlier, _if_alarm(peak))),
        Store(0, axis.index, scalar.constant(0, INT32)),
    ]
    return _launch(axis, [current, held], stores, "ends a trip for the range guard")


def _summarise(peaks: Var, status: Var) -> Fused:
    block, row = Axis("i0", status.type.size), Axis("r1", peaks.type.size // status.type.size)
    peak = scalar.load(0, INT32, block.index * row.size + row.index)
    store = Store(1, block.index, scalar.reduce("max", [row], _if_alarm(peak)))
    return _launch(block, [peaks, status], [store], "the range guard's verdict")
