"""Writes a `Looped` launch for one workgroup, with a barrier only between stages that meet."""

from __future__ import annotations

from collections.abc import Callable, Collection

from staged.ir.index import ZERO
from staged.lower import loops
from staged.lower.kernel import Kernel
from staged.lower.looped import Body, Branch, Loop, Looped
from staged.lower.schedules.evaluation import Machine, Schedule, Writer, memories
from staged.lower.schedules.launch import builder_for
from staged.lower.values import Value


def _is_scalar(kernel: Kernel) -> bool:
    is_plain = not (kernel.reductions or kernel.watched or kernel.is_update or kernel.line_op)
    return is_plain and len(kernel.stores) == 1 and not kernel.axes and not kernel.inner


class LoopWriter:
    """Runs each stage by the schedule that `choose` picks, with its tasks dealt out in turn."""

    def __init__(
        self, looped: Looped, machine: Machine, choose: Callable[[Kernel], Schedule], workgroup: int
    ) -> None:
        self._looped, self._machine, self._choose = looped, machine, choose
        self._builder, self._buffers = builder_for(machine), memories(looped.stages, machine)
        #: Scalars such as counters, of which each invocation keeps its own copy in a register.
        self._private = set(range(looped.shared, len(self._buffers))).difference(
            store.buffer for x in looped.stages if not _is_scalar(x) for store in x.stores
        )
        for at, memory in list(enumerate(self._buffers))[looped.shared :]:
            is_shared = at not in self._private
            self._buffers[at] = self._builder.scratch(memory.dtype, memory.size, is_shared)
        self._builder.workgroups(1, workgroup)
        #: Since the last barrier.
        self._read: set[int] = set()
        self._written: set[int] = set()

    def write(self, name: str) -> loops.Loops:
        self._body(self._looped.body)
        return self._builder.finish(name, self._buffers[: self._looped.shared])

    def _will_access(self, reads: Collection[int], writes: Collection[int]) -> None:
        # The guard's buffers lie within one another, so all in the device's memory count as one.
        reads, writes = (
            {
                max(x, self._looped.shared - 1)
                for x in set(its) - self._private
                if self._buffers[x].written
            }
            for its in (reads, writes)
        )
        if self._written & (reads | writes) or self._read & writes:
            self._barrier()
        self._read |= reads
        self._written |= writes

    def _barrier(self) -> None:
        if touched := self._read | self._written:
            self._builder.add(loops.Barrier(covers_buffers=min(touched) < self._looped.shared))
        self._read, self._written = set(), set()

    def _flag(self, number: int) -> Value:
        self._will_access([number], [])
        return self._builder.load(self._buffers[number], ZERO).ne(0)

    def _body(self, body: Body) -> None:
        for part in body:
            if isinstance(part, Loop):
                self._loop(part)
            elif isinstance(part, Branch):
                self._branch(part)
            else:
                reads = [expr.detail for expr in part.exprs if expr.op == "load"]
                self._will_access(reads, [*(x.buffer for x in part.stores), *part.watched])
                writer = Writer(part, self._machine, self._builder, self._buffers)
                if part.stores[0].buffer in self._private:
                    writer.at({}).store_results()
                    continue
                with self._builder.tasks_in_turn():
                    self._choose(part)(writer)

    def _loop(self, loop: Loop) -> None:
        def turn(counter: Value, nothing: list[Value]) -> list[Value]:
            self._body(loop.test)
            self._builder.add(loops.Leave(~self._flag(loop.flag)))
            unordered.extend(map(set, (self._read, self._written)))
            self._body(loop.body)
            self._barrier()
            return nothing

        self._barrier()
        turns, unordered = self._builder.value_of(loop.turns), list[set[int]]()
        self._builder.counted(turns, range(1, loop.turns + 1), [], turn)
        self._read, self._written = unordered  # As they were where it was left.

    def _branch(self, branch: Branch) -> None:
        is_taken = self._flag(branch.flag)
        self._barrier()
        for condition, side in (is_taken, branch.taken), (~is_taken, branch.otherwise):
            with self._builder.when(condition):
                self._body(side)
                self._barrier()
