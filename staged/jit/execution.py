"""One lowering's code on its device, bound to each set of frozen weights that it is called with."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from staged import host
from staged.capture import Capture
from staged.errors import ArgumentError
from staged.frozen import Frozen
from staged.ir.dtypes import DType, NDArray
from staged.ir.graph import Graph, Var
from staged.locks import freed_by_fork
from staged.numpy._promotion import number_as
from staged.ops.guard import read_status
from staged.plan import Plan
from staged.program import NativeCode, Program, Shader
from staged.resident import DeviceArray
from staged.runtime import Executable, Runner, Stopwatch, Storage, upload
from staged.runtime.cpu.executable import CpuExecutable
from staged.runtime.hexagon.executable import HexagonExecutable
from staged.runtime.vulkan.executable import VulkanExecutable
from staged.target import CpuTarget, HexagonTarget, Target, VulkanTarget
from staged.weights import OutOfRange, prepare_weights


class Loaded:
    def __init__(self, capture: Capture, plan: Plan, target: Target, from_disk: bool) -> None:
        self._capture, self.plan, self.target, self.from_disk = capture, plan, target, from_disk
        inputs = capture.graph.inputs
        self._feeds = [
            (capture.feeds[inputs[n]].leaf, inputs[n].type.dtype) for n in plan.arguments
        ]
        self._frozen_leaves = capture.frozen_leaves
        self._donated = [capture.feeds[inputs[n]].leaf for _, n in plan.donations]
        self._executable: Executable | None = None
        self._runners = _Runners()
        self._lock = freed_by_fork(threading.Lock())

    def run(self, leaves: Sequence[Any]) -> list[Any]:
        """The flat results. Raises `OutOfRange` where the guard has an alarm."""
        runner, arrays = self._runner(leaves), self._arrays(leaves)
        if not self._donated:
            return self._checked(runner.run(arrays, ()), overwritten=False)
        assert self._executable is not None
        given = [leaves[position] for position in self._donated]
        buffers = _take_buffers(given, self._executable)
        overwritten = any(isinstance(leaf, DeviceArray) for leaf in given)
        results = self._checked(runner.run(arrays, buffers), overwritten)
        donations = zip(self.plan.donations, self.plan.program.donated, buffers, strict=True)
        for (position, _), type, buffer in donations:
            results.insert(position, DeviceArray(buffer, type, self._executable))
        return results

    def timed(self, leaves: Sequence[Any], stopwatch: Stopwatch) -> None:
        """Donated arguments are copied, and stay as they are."""
        runner = self._runner(leaves)
        assert self._executable is not None
        copies = [upload(self._executable, np.asarray(leaves[at])) for at in self._donated]
        runner.timed(self._arrays(leaves), copies, stopwatch)

    def _checked(self, results: list[Any], overwritten: bool) -> list[Any]:
        if (watches := self.plan.watches) and np.count_nonzero(status := results.pop()):
            alarms = read_status(watches, status)
            raise OutOfRange(alarms, in_weights=False, overwritten=overwritten)
        return results

    def _arrays(self, leaves: Sequence[Any]) -> list[NDArray]:
        return [_as_buffer(leaves[position], dtype) for position, dtype in self._feeds]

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
        plan, capture = self.plan, self._capture
        if self._executable is None:
            self._executable = _executable(plan.program, plan.code, self.target)
        frozen = [capture.graph.inputs[at] for at in plan.frozen]
        weights = weights_for(capture, plan.prepare, frozen, leaves, self._executable)
        return self._executable.bind(weights)


def weights_for(
    capture: Capture, prepare: Graph, frozen: Sequence[Var], leaves: Sequence[Any], storage: Storage
) -> list[Any]:
    """Runs `prepare` on the traced graph's inputs `frozen`, which lie within a call's leaves.

    Raises `OutOfRange` if a weight does not fit.
    """
    leaves = [*leaves, capture.closed_over]
    arrays = [input_array(capture, leaves, var) for var in frozen]
    feeds = [capture.feeds[var] for var in frozen]
    names = [f"{leaves[position]._token}/{within}" for position, within in feeds]
    return prepare_weights(prepare, arrays, names, storage)


def _executable(
    program: Program, code: NativeCode | Sequence[Shader], target: Target
) -> Executable:
    if isinstance(code, NativeCode):
        if isinstance(target, HexagonTarget):
            return HexagonExecutable(program, code, target)
        assert isinstance(target, CpuTarget)
        return CpuExecutable(program, code, target)
    assert isinstance(target, VulkanTarget)
    return VulkanExecutable(program, code, target)


class _Runners:
    """A trie from a call's frozen trees to their runner, which is dropped when any of them is."""

    def __init__(self) -> None:
        self.runner: Runner | None = None
        self._next: weakref.WeakKeyDictionary[Frozen, _Runners] = weakref.WeakKeyDictionary()

    def following(self, frozen: Frozen) -> _Runners:
        return self._next.get(frozen) or self._next.setdefault(frozen, _Runners())


def _take_buffers(leaves: list[Any], executable: Executable) -> list[Any]:
    """A NumPy array is copied to the device, and stays as it is. A `DeviceArray` is used up."""
    handles = [leaf for leaf in leaves if isinstance(leaf, DeviceArray)]
    if len(set(handles)) != len(handles):
        raise ArgumentError("the same array is donated twice in one call")
    copies = iter([upload(executable, leaf) for leaf in leaves if isinstance(leaf, np.ndarray)])
    return [x._take(executable) if isinstance(x, DeviceArray) else next(copies) for x in leaves]


def input_array(capture: Capture, leaves: list[Any], var: Var) -> NDArray:
    """The value of one of the graph's inputs. The last of `leaves` is what was closed over."""
    position, within = capture.feeds[var]
    leaf = leaves[position] if within is None else leaves[position]._leaves[within]
    return _as_buffer(leaf, var.type.dtype)


def _as_buffer(leaf: Any, dtype: DType) -> NDArray:
    if not isinstance(leaf, np.ndarray):
        return np.asarray(leaf) if isinstance(leaf, DeviceArray) else number_as(leaf, dtype)
    flags = leaf.flags
    if flags.c_contiguous and flags.aligned:
        return leaf
    host.check_memory(leaf.nbytes, "a row-major copy of an argument")
    return leaf.copy()
