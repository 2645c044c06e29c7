"""A program for Hexagon. Each set of weights has a worker, which stays loaded between calls."""

from __future__ import annotations

import struct
import threading
import time
import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from staged.ir.dtypes import NDArray
from staged.ir.sizes import Symbol, most, substituted
from staged.runtime import Runner, Sizes, Stopwatch
from staged.runtime.hexagon.emulator import Emulator
from staged.runtime.host_memory import HostMemory
from staged.support.locks import freed_by_fork
from staged.targets import machine_code
from staged.targets.bases import in_base_order
from staged.targets.linking import packing
from staged.targets.linking.sizes import SizeWriter
from staged.targets.linking.steps import bases_table, steps_function
from staged.targets.program import ALIGNMENT, Jump, Launch, NativeCode, Program
from staged.targets.target import HexagonTarget

_RECORD, _END = struct.Struct("<iI"), -1
#: Beyond this many workers, the one that has been idle longest is stopped until it is needed again.
_MOST_WORKERS = 16
_runners: weakref.WeakSet[HexagonRunner] = weakref.WeakSet()
_runners_lock = freed_by_fork(threading.Lock())


class HexagonExecutable(HostMemory):
    """A program's kernels, and the main function of the emulated worker that runs them."""

    is_lost = False

    def __init__(self, program: Program, code: NativeCode, target: HexagonTarget) -> None:
        self.program, self.code, self.target = program, code, target
        self.weights = packing.weights_block(program.weights)
        # The worker's memory has a header with the symbols' values, the arguments, the donated
        # arrays and the results. The host sends the start of that, and is sent its end.
        self.header_bytes = packing.aligned(8 * len(program.symbols)) or ALIGNMENT
        #: The steps that a `while_loop` may repeat for ever.
        self.unbounded = {
            position
            for at, step in enumerate(program.steps)
            if isinstance(step, Jump) and step.to <= at and not _is_counted(program, at)
            for position in range(step.to, at)
        }
        self.main = machine_code.support_code(self._main(), target)

    def blocks(
        self, values: Mapping[Symbol, int]
    ) -> tuple[packing.TensorBlock, packing.TensorBlock]:
        """What is sent and what is returned, with these values for the symbols."""
        program = self.program
        sent = substituted((*program.arguments, *program.donated), values)
        returned = substituted((*program.donated, *program.results), values)
        return packing.TensorBlock.of(sent, self.header_bytes), packing.TensorBlock.of(returned)

    def _main(self) -> str:
        program, kernels = self.program, self.code.kernels
        (sent, returned), header = self.blocks({}), self.header_bytes
        whole = packing.TensorBlock.of([*sent.types, *program.results], header)
        sizes = SizeWriter(program.symbols, "@memory")
        names = dict.fromkeys(kernel.symbol for kernel in kernels)
        scratch = whole.nbytes + program.arena_bytes
        size = most(scratch) + max((most(kernel.scratch_bytes) for kernel in kernels), default=0)
        packing.check_fits_hexagon(size + self.weights.nbytes)

        def at(offset: int) -> str:
            return sizes.pointer("@memory", offset)

        pointers, spaces = (
            map(at, whole.offsets),
            (program.arguments, program.donated, program.results),
        )
        arguments, donated, results = ([next(pointers) for _ in types] for types in spaces)
        weights, count = f"@{packing.WEIGHTS}", self.weights.nbytes
        linked = self.target.link_params
        zeros = "internal global [{} x i8] zeroinitializer, align " + str(ALIGNMENT)
        bases = bases_table(
            in_base_order(arguments, donated, results, [weights], [at(whole.nbytes)])
        )
        symbols = ", ptr @memory" * bool(program.symbols)
        call = f"""
  call void @receive(ptr {at(header)}, i32 {sizes.narrow(sent.nbytes - header)})
  call void @steps(ptr %bases, ptr {at(scratch)}{symbols})
  call void @report(i32 {_END}, i32 0)
  call void @send(ptr {at(whole.nbytes - returned.nbytes)}, i32 {sizes.narrow(returned.nbytes)})"""
        return f"""
{packing.reserved_weights(count) if linked else f"{weights} = {zeros.format(count)}"}
@memory = {zeros.format(size)}
declare void @receive(ptr, i32)
declare void @send(ptr, i32)
declare void @report(i32, i32)
declare void @launch(ptr, i32, ptr, i32, ptr, ptr)
{" ".join(f"declare void @{x}(ptr, ptr, ptr, i64)" for x in names)}
{steps_function(program, kernels)}
define internal void @serve() noinline nounwind {{
  call void @receive(ptr @memory, i32 {header})
{chr(10).join(sizes.lines)}
{bases}{call}
  ret void
}}

define void @_start() nounwind {{
  call void @receive(ptr {weights}, i32 {0 if linked else count})
  br label %again
again:
  call void @serve()
  br label %again
}}
"""

    def bind(self, weights: Sequence[NDArray]) -> Runner:
        return HexagonRunner(self, weights)


def _is_counted(program: Program, back: int) -> bool:
    """Whether the loop that ends with this jump has a known number of trips."""
    exits = (step for step in program.steps[:back] if isinstance(step, Jump))
    return any(step.to == back + 1 and step.trips is not None for step in exits)


class HexagonRunner:
    """Calls take turns. The worker holds nothing but weights, so it can always be started again."""

    def __init__(self, executable: HexagonExecutable, weights: Sequence[NDArray]) -> None:
        self._executable, self._weights = executable, weights
        self._turn = freed_by_fork(threading.Lock())
        self.emulator: Emulator | None = None
        self._last_call = 0.0
        with _runners_lock:
            _runners.add(self)

    def _start(self) -> Emulator:
        _make_room()
        executable = self._executable
        weights, main = executable.weights.filled(self._weights), executable.main
        linked = executable.target.link_params
        objects = (
            executable.code.object_file,
            packing.with_weights(main, weights) if linked else main,
        )
        emulator = Emulator(objects, executable.target.arch)
        if not linked:
            emulator.send(weights)
        return emulator

    def call(
        self, arguments: Sequence[NDArray], donated: Sequence[NDArray], sizes: Sizes = ()
    ) -> tuple[list[NDArray], dict[int, list[int]]]:
        """The results, and for each step the packets of each task that it ran."""
        executable, packets = self._executable, dict[int, list[int]]()
        sent, returned = executable.blocks(
            dict(zip(executable.program.symbols, sizes, strict=True))
        )
        with self._turn:
            # Whatever interrupts a call leaves the worker out of step, and it is then dropped.
            emulator, self.emulator = self.emulator, None
            if emulator is None or not emulator.child.is_running:
                emulator = self._start()
            try:
                emulator.note_progress()
                emulator.send(
                    sent.filled([*arguments, *donated], struct.pack(f"<{len(sizes)}q", *sizes))
                )
                while (record := _RECORD.unpack(emulator.receive(_RECORD.size)))[0] != _END:
                    packets.setdefault(record[0], []).append(record[1])
                    if record[0] not in executable.unbounded:
                        emulator.note_progress()
                emulator.note_progress()
                data = np.frombuffer(emulator.receive(returned.nbytes), np.uint8)
            except BaseException:
                emulator.stop()
                raise
            self.emulator, self._last_call = emulator, time.monotonic()
        views = returned.views(data)
        for buffer, view in zip(donated, views, strict=False):
            buffer[...] = view
        return [view.copy() for view in views[len(donated) :]], packets

    def run(
        self, arguments: Sequence[NDArray], donated: Sequence[NDArray], sizes: Sizes, kept: int = 0
    ) -> list[NDArray]:
        return self.call(arguments, donated, sizes)[0]

    def timed(
        self,
        arguments: Sequence[NDArray],
        donated: Sequence[NDArray],
        sizes: Sizes,
        stopwatch: Stopwatch,
    ) -> None:
        """The call's time under the emulator, shared out by packets."""
        start = time.perf_counter()
        _, packets = self.call(arguments, donated, sizes)
        values = dict(zip(self._executable.program.symbols, sizes, strict=True))
        each = (time.perf_counter() - start) / (1 + sum(map(sum, packets.values())))
        for position, counts in packets.items():
            step = self._executable.program.steps[position]
            assert isinstance(step, Launch)
            tasks = substituted(self._executable.code.kernels[step.kernel].tasks, values)
            for first in range(0, len(counts), tasks):
                stopwatch(position, each * max(sum(counts[first : first + tasks]), 1))


def _make_room() -> None:
    with _runners_lock:
        idle = sorted((r for r in _runners if r.emulator), key=lambda runner: -runner._last_call)
    for runner in idle[_MOST_WORKERS - 1 :]:
        if runner._turn.acquire(blocking=False):
            runner.emulator = None
            runner._turn.release()
