"""What a program's varying sizes come to in one call on a GPU.

Planning and recording commands takes longer than a GPU needs to run them. So memory is laid out for
a *room*: each size rounded up to a power of two. All calls in one room share their commands, and
only the words that hold the kernels' sizes and workgroups are written for each.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from staged.ir.dtypes import INT32, NDArray
from staged.ir.sizes import evaluator, most, varies
from staged.ir.tensor_type import TensorType
from staged.runtime import Sizes
from staged.runtime.gpu.recent import with_newest
from staged.runtime.gpu.watchdog import Cost
from staged.targets.program import (
    ALIGNMENT,
    Jump,
    Launch,
    Place,
    Program,
    Shader,
    SourceKernel,
    Space,
)

#: Runners share a `Sizing`, and each may be at sizes of its own.
_MOST_CALLS = 8


class Call(NamedTuple):
    """One call's sizes, as the runner needs them."""

    room: Sizes
    #: The trips of the loops whose length varies. Commands are recorded for those too.
    trips: tuple[int, ...]
    results: list[TensorType]
    #: What each result takes in the room.
    result_bytes: list[int]
    #: The contents of the buffer of sizes.
    words: NDArray


class Sizing:
    """Evaluates the sizes of one program and its shaders. `budget` is one submission's work."""

    def __init__(
        self, program: Program, shaders: Sequence[Shader | SourceKernel], budget: int
    ) -> None:
        self._program, self._shaders, self.budget = program, shaders, budget
        launches = [step for step in program.steps if isinstance(step, Launch)]
        jumps = [step for step in program.steps if isinstance(step, Jump)]
        places = [place for launch in launches for place in launch.buffers]
        places += [jump.unless for jump in jumps if jump.unless]
        #: Where each kernel's words start, in bytes, by its number and its `follows_layout`.
        self.offsets: dict[tuple[int, bool], int] = {}
        words: list[tuple[int, bool]] = []
        for key in dict.fromkeys((launch.kernel, launch.follows_layout) for launch in launches):
            self.offsets[key] = len(words) * INT32.itemsize
            words += [(size, key[1]) for size in shaders[key[0]].sizes]
            words += [(0, False)] * (-len(words) % (ALIGNMENT // INT32.itemsize))
        self.nbytes = len(words) * INT32.itemsize
        tensors = *program.arguments, *program.results
        needs = [*(place.nbytes for place in places), *(type.nbytes for type in tensors)]
        self._trips = [
            jump.trips for jump in jumps if jump.trips is not None and varies(jump.trips)
        ]
        sizes = [*needs, *self._trips, *(size for size, _ in words), program.arena_bytes]
        sizes += [*(place.at for place in places), *(n for type in tensors for n in type.shape)]
        sizes += [size for shader in shaders for size in (shader.work, *shader.groups)]
        self._numbers = {size: at for at, size in enumerate(dict.fromkeys(sizes))}
        self._evaluate = evaluator(program.symbols, list(self._numbers))
        self._needs = len(set(needs))
        self._heavy = [self._numbers[x.work] for x in shaders if most(x.work) > budget]
        self._result_bytes = [self._numbers[type.nbytes] for type in program.results]
        self._words = [
            self._numbers[size] + len(self._numbers) * in_room for size, in_room in words
        ]
        self._of_layout = {
            place.at
            for launch in launches
            for place in launch.buffers
            if launch.follows_layout and place.space is Space.RESULT
        }
        self._calls: dict[Sizes, Call] = {}

    def call(self, sizes: Sizes) -> Call:
        """The same object whenever recent sizes come again."""
        if (call := self._calls.get(sizes)) is None:
            call = self._evaluated(sizes)
            self._calls = with_newest(self._calls, sizes, call, _MOST_CALLS)
        return call

    def _evaluated(self, sizes: Sizes) -> Call:
        pairs = zip(sizes, self._program.symbols, strict=True)
        room = tuple(min(1 << max(size - 1, 0).bit_length(), its.high) for size, its in pairs)
        now, spacious = self._evaluate(*sizes), self._evaluate(*room)
        shrinks = any(map(int.__gt__, now[: self._needs], spacious))  # As a tensor of 100 - n.
        # An indirect dispatch cannot be divided, and beside so much work recording costs little.
        if shrinks or any(spacious[at] > self.budget for at in self._heavy):
            room, spacious = sizes, now
        results = [
            self._type(type, spacious if at in self._of_layout else now)
            for at, type in enumerate(self._program.results)
        ]
        trips = tuple(now[self._numbers[size]] for size in self._trips)
        nbytes = [spacious[at] for at in self._result_bytes]
        words = np.array(list(map((now + spacious).__getitem__, self._words)), INT32)
        return Call(room, trips, results, nbytes, words)

    def _type(self, type: TensorType, values: list[int]) -> TensorType:
        return TensorType(tuple([values[self._numbers[size]] for size in type.shape]), type.dtype)

    def costs(self, room: Sizes) -> list[Cost]:
        """Each shader's, for the largest call in this room."""
        values = dict(zip(self._numbers, self._evaluate(*room), strict=True))
        return [
            Cost(values[shader.work], shader.steps, (values[x], values[y], values[z]))
            for shader in self._shaders
            for x, y, z in [shader.groups]
        ]

    def laid_out(self, call: Call) -> Program:
        """The program with the places of the call's room, and the trips of the call itself."""
        program, values = self._program, self._evaluate(*call.room)
        trips = dict(zip(self._trips, call.trips, strict=True))

        def placed(place: Place) -> Place:
            return Place(place.space, *(values[self._numbers[n]] for n in (place.at, place.nbytes)))

        def step(old: Launch | Jump) -> Launch | Jump:
            if isinstance(old, Launch):
                return replace(old, buffers=tuple(map(placed, old.buffers)))
            counted = None if old.trips is None else trips.get(old.trips, old.trips)
            return Jump(old.to, old.unless and placed(old.unless), counted)

        arguments, results = (
            tuple(self._type(type, values) for type in types)
            for types in (program.arguments, program.results)
        )
        arena_bytes, steps = values[self._numbers[program.arena_bytes]], map(step, program.steps)
        return replace(
            program,
            arguments=arguments,
            results=results,
            arena_bytes=arena_bytes,
            steps=tuple(steps),
        )
