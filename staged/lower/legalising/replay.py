"""Copies loops into a new builder. A rewrite overrides the statements that it changes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from staged.lower import loops
from staged.lower.builder import Builder
from staged.lower.loops import Address, Loops, Memory, Register
from staged.lower.values import Value, VectorFloats

#: What stands for one value of the original: itself, or its halves.
Parts = tuple[Value, ...]


class Replay:
    """Copies `function` statement by statement, with each memory in `retyped` replaced."""

    def __init__(self, function: Loops, retyped: Mapping[Memory, Memory]) -> None:
        self.builder = Builder(function.task.dtype, VectorFloats.EXACT, keeps_subnormals=False)
        self._function, self.retyped = function, retyped
        self._parts: dict[Register, Parts] = {}

    def run(self) -> Loops:
        old, builder = self._function, self.builder
        self._parts[old.task] = (task := builder.here(old.task.dtype, 1),)
        self._body(old.body)
        buffers, scratch = (
            tuple(self.retyped.get(memory, memory) for memory in memories)
            for memories in (old.buffers, old.scratch)
        )
        new = builder.finish(old.name, buffers)
        return replace(new, scratch=scratch, task=task, tasks=old.tasks, workgroup=old.workgroup)

    def parts(self, old: Register) -> Parts:
        return self._parts[old] if old.constant is None else self.constant(old)

    def value(self, old: Register) -> Value:
        (new,) = self.parts(old)
        return new

    def address(self, old: Address) -> Address:
        memory = self.retyped.get(old.memory, old.memory)
        return replace(old, memory=memory, offset=self.value(old.offset))

    def constant(self, old: Register) -> Parts:
        return (self.builder.constant(old.constant, old.dtype, old.lanes),)

    def op(self, op: loops.Op) -> Parts:
        args = map(self.value, op.args)
        return (self.builder.emit_here(op.code, op.result, *args, detail=op.detail),)

    def load(self, load: loops.Load) -> Parts:
        address, result = self.address(load.address), load.result
        return (self.builder.load_here(address, result.dtype, result.lanes, result.matrix),)

    def store(self, store: loops.Store) -> None:
        address, value = self.address(store.address), self.value(store.value)
        self.builder.add(loops.Store(address, value, store.atomic))

    def _body(self, body: Sequence[loops.Statement]) -> None:
        for statement in body:
            match statement:
                case loops.Op(result):
                    self._parts[result] = self.op(statement)
                case loops.Load(result):
                    self._parts[result] = self.load(statement)
                case loops.Store():
                    self.store(statement)
                case loops.Barrier():
                    self.builder.add(statement)
                case loops.Leave(condition):
                    self.builder.add(loops.Leave(self.value(condition)))
                case loops.If(condition, nested):
                    with self.builder.when(self.value(condition)):
                        self._body(nested)
                case loops.For():
                    self._for(statement)
                case _:
                    raise loops.not_implemented(statement, "in a rewrite of loops")

    def _for(self, loop: loops.For) -> None:
        initial = [self.parts(value) for value in loop.initial]

        def step(counter: Value, values: list[Value]) -> list[Value]:
            self._parts[loop.counter], remaining = (counter,), iter(values)
            for old, first in zip(loop.carried, initial, strict=True):
                self._parts[old] = tuple(next(remaining) for _ in first)
            self._body(loop.body)
            return [part for value in loop.updated for part in self.parts(value)]

        firsts = [part for parts in initial for part in parts]
        self.builder.counted(self.value(loop.stop), range(loop.most_trips + 1), firsts, step)
