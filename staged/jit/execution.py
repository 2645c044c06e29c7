"""An artifact on its device, bound to each set of frozen weights that it is called with."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from staged.errors import ArgumentError
from staged.ir.dtypes import NDArray
from staged.ir.primitive import Primitive
from staged.ir.sizes import substituted
from staged.ir.tracing import type_of
from staged.jit.artifact import Artifact
from staged.jit.capture import Capture, as_buffer
from staged.jit.platforms import platform_of
from staged.jit.weights import OutOfRange, prepare_weights
from staged.lower.undo import undo
from staged.ops.guard import read_status
from staged.pytrees.frozen import Frozen
from staged.runtime import Executable, Runner, Sizes, Stopwatch, upload
from staged.runtime.device_array import DeviceArray, readable, return_buffer, take_buffer
from staged.support.locks import freed_by_fork
from staged.targets.target import Target


class LoadedProgram:
    """An artifact that can be called. It goes to its device at the first call."""

    def __init__(
        self, capture: Capture, artifact: Artifact, target: Target, from_disk: bool
    ) -> None:
        self._capture, self._artifact = capture, artifact
        self.target, self.from_disk = target, from_disk
        inputs = capture.graph.inputs
        self._feeds = [
            (capture.feeds[inputs[n]].leaf, inputs[n].type.dtype) for n in artifact.arguments
        ]
        self._frozen_leaves, self._coverage = capture.frozen_leaves, capture.coverage
        self._donated = [capture.feeds[inputs[n]].leaf for _, n in artifact.donations]
        #: How many of the program's results are the function's, and no log or status.
        self._kept = len(capture.graph.outputs) - len(self._donated)
        self._executable: Executable | None = None
        self._runners = _Runners()
        self._lock = freed_by_fork(threading.Lock())

    @property
    def is_guarded(self) -> bool:
        return bool(self._artifact.watches)

    def prepares(self, primitive: Primitive) -> bool:
        """Whether it applies this primitive to frozen weights."""
        return any(node.primitive is primitive for node in self._artifact.prepare.nodes)

    def for_capture(self, capture: Capture) -> LoadedProgram:
        """The same code on the same device, for another trace that gave the same graph."""
        program = LoadedProgram(capture, self._artifact, self.target, self.from_disk)
        program._executable = self._executable
        return program

    def run(self, leaves: Sequence[Any], on_device: bool = False) -> list[Any]:
        """The flat results. Raises `OutOfRange` where the guard has an alarm."""
        runner, arrays = self._runner(leaves), self._arrays(leaves)
        sizes = self._coverage.sizes(leaves) if self._coverage else ()
        if not (self._donated or on_device):
            results: list[Any] = runner.run(arrays, (), sizes)
            return self._checked(results, sizes) if self._artifact.watches else results
        assert self._executable is not None
        given = [leaves[position] for position in self._donated]
        buffers = _take_buffers(given, self._executable)
        results = runner.run(arrays, buffers, sizes, self._kept * on_device)
        try:
            results = self._checked(results, sizes)[: self._kept]
        except OutOfRange:
            self._give_back(given, buffers, results)
            raise
        if on_device:
            values = dict(zip(self._capture.symbols, sizes, strict=True))
            kept = self._artifact.program.results[: self._kept]
            pairs = zip(results, substituted(kept, values) if sizes else kept, strict=True)
            results = [DeviceArray(buffer, type, self._executable) for buffer, type in pairs]
        types = [type_of(leaf) for leaf in given] if sizes else self._artifact.program.donated
        for (at, _), type, buffer in zip(self._artifact.donations, types, buffers, strict=True):
            results.insert(at, DeviceArray(buffer, type, self._executable))
        return results

    def timed(self, leaves: Sequence[Any], stopwatch: Stopwatch) -> None:
        """Runs the launches one at a time. Donated arguments are copied, and stay as they are."""
        runner = self._runner(leaves)
        assert self._executable is not None
        copies = [upload(self._executable, np.asarray(leaves[at])) for at in self._donated]
        sizes = self._coverage.sizes(leaves) if self._coverage else ()
        runner.timed(self._arrays(leaves), copies, sizes, stopwatch)

    def _checked(self, results: list[Any], sizes: Sizes) -> list[Any]:
        if (watches := self._artifact.watches) and np.count_nonzero(status := results.pop()):
            assert self._executable is not None
            room = self._executable.room_for(sizes)
            values = dict(zip(self._capture.symbols, room, strict=True))
            alarms = read_status(substituted(watches, values), status)
            raise OutOfRange(alarms, in_weights=False)
        return results

    def _give_back(self, given: list[Any], buffers: list[Any], results: list[NDArray]) -> None:
        """Makes each `DeviceArray` that was donated what it was before the call."""
        assert self._executable is not None
        updates = defaultdict(list)
        for update in self._artifact.logged:
            updates[update.result].append(update)
        for (at, _), leaf, buffer in zip(self._artifact.donations, given, buffers, strict=True):
            if isinstance(leaf, DeviceArray):
                if updates[at]:
                    array = self._executable.download(buffer, type_of(leaf))
                    undo(array, updates[at], results)
                    self._executable.write(buffer, array)
                return_buffer(leaf, buffer, self._executable)

    def use_up(self, leaves: Sequence[Any]) -> None:
        """Takes the `DeviceArray`s that a call would, after one that was made on copies of them."""
        for array in _distinct_handles([leaves[position] for position in self._donated]):
            take_buffer(array)

    def _arrays(self, leaves: Sequence[Any]) -> list[Any]:
        arrays = []
        for position, dtype in self._feeds:  # On each call's path, a comprehension costs more.
            leaf = leaves[position]
            # An array that is donated as well is copied, as the call overwrites it.
            if type(leaf) is DeviceArray and all(leaf is not leaves[at] for at in self._donated):
                assert self._executable is not None
                arrays.append(readable(leaf, self._executable))
            else:
                arrays.append(as_buffer(leaf, dtype))
        return arrays

    def _runner(self, leaves: Sequence[Any]) -> Runner:
        if self._executable is not None and self._executable.is_lost:
            with self._lock:
                self._executable, self._runners = None, _Runners()
        slot = self._runners
        for position in self._frozen_leaves:
            slot = slot.following(leaves[position])
        if slot.runner is None:
            with self._lock:
                slot.runner = slot.runner or self._bind(leaves)
        return slot.runner

    def _bind(self, leaves: Sequence[Any]) -> Runner:
        artifact, capture = self._artifact, self._capture
        if self._executable is None:
            load = platform_of(self.target).load
            self._executable = load(artifact.program, artifact.code, self.target)
        frozen = [capture.graph.inputs[at] for at in artifact.frozen]
        weights = prepare_weights(capture, artifact.prepare, frozen, leaves, self._executable)
        return self._executable.bind(weights)


class _Runners:
    """A trie from a call's frozen trees to their runner, which is dropped when any of them is."""

    def __init__(self) -> None:
        self.runner: Runner | None = None
        self._next: weakref.WeakKeyDictionary[Frozen, _Runners] = weakref.WeakKeyDictionary()

    def following(self, frozen: Frozen) -> _Runners:
        return self._next.get(frozen) or self._next.setdefault(frozen, _Runners())


def _distinct_handles(leaves: list[Any]) -> list[DeviceArray]:
    handles = [leaf for leaf in leaves if isinstance(leaf, DeviceArray)]
    if len(set(map(id, handles))) != len(handles):
        raise ArgumentError("the same array is donated twice in one call")
    return handles


def _take_buffers(leaves: list[Any], executable: Executable) -> list[Any]:
    """A NumPy array is copied to the device, and stays as it is. A `DeviceArray` is used up."""
    _distinct_handles(leaves)
    copies = iter([upload(executable, leaf) for leaf in leaves if isinstance(leaf, np.ndarray)])
    return [
        take_buffer(x, executable) if isinstance(x, DeviceArray) else next(copies) for x in leaves
    ]
