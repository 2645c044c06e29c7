"""The stages of compilation, as objects that print. None needs a device until it is called."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from staged.arguments import Arguments, Parameters
from staged.capture import Capture
from staged.errors import ArgumentError, DeviceError
from staged.frozen import Frozen
from staged.ir.dtypes import DType, NDArray
from staged.ir.graph import Graph
from staged.ir.verify import verify
from staged.lower.backends import backend_for
from staged.lower.listing import describe_launches
from staged.lower.pipeline import lower
from staged.numpy._promotion import number_as
from staged.passes.donation import match_donations
from staged.passes.pipeline import PASSES
from staged.precision.rule import apply_precision
from staged.program import NativeCode
from staged.resident import DeviceArray
from staged.runtime import Executable, Runner
from staged.runtime.cpu.executable import CpuExecutable
from staged.runtime.vulkan.device import shared_device
from staged.runtime.vulkan.executable import VulkanExecutable
from staged.target import CpuTarget, Target, VulkanTarget
from staged.weights import prepare_weights

__all__ = ["Compiled", "Lowered", "Traced"]


def _choose(name: Any, choices: Sequence[str], what: str) -> None:
    if name not in choices:
        raise ArgumentError(
            f"unknown {what} {name!r}", f"The choices are {', '.join(map(repr, choices))}."
        )


class Traced:
    """A function as it was written, for one signature. Made by `f.trace(*args)`."""

    def __init__(
        self,
        capture: Capture,
        parameters: Parameters,
        signature: Hashable,
        target: Target,
        precision: DType | None,
    ) -> None:
        self._capture, self._parameters, self._signature = capture, parameters, signature
        self._target, self._precision = target, precision

    @property
    def graph(self) -> Graph:
        """The graph before any pass, to print."""
        return self._capture.graph

    def lower(self) -> Lowered:
        return Lowered(self)

    def __repr__(self) -> str:
        return repr(self.graph)


class Lowered:
    """A function rewritten, fused and scheduled for its target. Made by `f.lower(*args)`."""

    def __init__(self, traced: Traced) -> None:
        self._traced = traced
        graph = apply_precision(traced.graph, traced._precision)
        self._graphs = {"trace": traced.graph, "precision": graph}
        for name, run_pass in PASSES.items():
            graph = self._graphs[name] = run_pass(graph)
        for result in self._graphs.values():
            verify(result)
        self._graph = graph
        self._target = _with_device_profile(traced._target)
        self._backend = backend_for(self._target)
        self._donations = match_donations(graph, traced._capture.donated)
        self._lowering = lower(graph, traced._capture.frozen, self._donations, self._backend)
        self._graphs.update(prepare=self._lowering.prepare, main=self._lowering.main)

    @property
    def graph(self) -> Graph:
        """The graph after every pass that knows no target, to print."""
        return self._graph

    @property
    def target(self) -> Target:
        """The target, with what was found out about this machine's processor or device."""
        return self._target

    @property
    def kernels(self) -> tuple[str, ...]:
        """A description of each launch, in order: what it computes, and why that is stored."""
        return describe_launches(self._lowering)

    def as_text(self, stage: str = "kernels") -> str:
        """One stage of the pipeline.

        The graph after "trace", "precision", "inline", "simplify" or "fold"; its halves "prepare"
        and "main"; "kernels"; "loops"; and "llvm" and "assembly", or "spirv".
        """
        _choose(stage, [*self._graphs, "kernels", "loops", *self._backend.forms], "stage")
        if stage in self._graphs:
            return repr(self._graphs[stage])
        if stage in self._backend.forms:
            return self._backend.text(self._lowering.functions, stage)
        return "\n\n".join(
            self.kernels if stage == "kernels" else map(repr, self._lowering.functions)
        )

    def compile(self) -> Compiled:
        return Compiled(self)

    def __repr__(self) -> str:
        return self.as_text()


def _with_device_profile(target: Target) -> Target:
    if isinstance(target, VulkanTarget) and target.profile is None:
        with contextlib.suppress(DeviceError):  # Only a call needs the device, and it will say so.
            return VulkanTarget(shared_device().profile)
    return target


class Compiled:
    """Machine code or SPIR-V for one signature. Call it with arguments that match."""

    def __init__(self, lowered: Lowered) -> None:
        self._lowered, self._capture = lowered, lowered._traced._capture
        lowering = lowered._lowering
        self._code = lowered._backend.code(lowering.functions)
        self._feeds = [(self._capture.feeds[v].leaf, v.type.dtype) for v in lowering.arguments]
        self._frozen_leaves = sorted(
            {self._capture.feeds[var].leaf for var in self._capture.frozen}
        )
        self._executable: Executable | None = None
        self._runners = _Runners()
        self._lock = threading.Lock()

    def as_text(self, stage: str | None = None) -> str:
        """The assembly or the SPIR-V, or any earlier stage that `Lowered.as_text` takes."""
        return self._lowered.as_text(self._lowered._backend.forms[-1] if stage is None else stage)

    def __repr__(self) -> str:
        return self.as_text()

    def __deepcopy__(self, memo: Any) -> Compiled:
        return self  # A copy of loaded code would unload it twice.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        traced = self._lowered._traced
        arguments = Arguments(traced._parameters, args, kwargs)
        if arguments.signature != traced._signature:
            expected = ", ".join(
                f"{var.name}: {var.type}" for var in traced.graph.inputs[:8] if var.name
            )
            raise ArgumentError(
                f"these arguments differ from those that this was compiled for ({expected})",
                "Structure, shapes, dtypes and static values must match. "
                "The decorated function takes any.",
            )
        return self._run(arguments.leaves)

    def _run(self, leaves: list[Any]) -> Any:
        leaves = [*leaves, self._capture.closed_over]
        slot = self._runners
        for position in self._frozen_leaves:
            slot = slot.following(leaves[position])
        if slot.runner is None:
            with self._lock:
                slot.runner = slot.runner or self._bind(leaves)
        arrays = [_as_buffer(leaves[position], dtype) for position, dtype in self._feeds]
        donations, executable = self._lowered._donations, self._executable
        if not donations or executable is None:
            return self._capture.results.unflatten(slot.runner(arrays, ()))
        buffers = _take_buffers(
            [leaves[self._capture.feeds[v].leaf] for v in donations.values()], executable
        )
        results: list[Any] = slot.runner(arrays, buffers)
        for (position, var), buffer in zip(donations.items(), buffers, strict=True):
            results.insert(position, DeviceArray(buffer, var.type, executable))
        return self._capture.results.unflatten(results)

    def _bind(self, leaves: list[Any]) -> Runner:
        lowering, target = self._lowered._lowering, self._lowered._target
        if self._executable is None:
            if isinstance(self._code, NativeCode):
                assert isinstance(target, CpuTarget)
                self._executable = CpuExecutable(lowering.program, self._code, target)
            else:
                self._executable = VulkanExecutable(lowering.program, self._code, shared_device())
        arrays, names = [], []
        for var in lowering.prepare.inputs:
            position, within = self._capture.feeds[var]
            arrays.append(_as_buffer(leaves[position]._leaves[within], var.type.dtype))
            names.append(f"{leaves[position]._token}/{within}")
        return self._executable.bind(
            prepare_weights(lowering.prepare, arrays, names, self._executable)
        )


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
    copies = iter([executable.upload(leaf) for leaf in leaves if isinstance(leaf, np.ndarray)])
    return [x._take(executable) if isinstance(x, DeviceArray) else next(copies) for x in leaves]


def _as_buffer(leaf: Any, dtype: DType) -> NDArray:
    if not isinstance(leaf, np.ndarray):
        return np.asarray(leaf) if isinstance(leaf, DeviceArray) else number_as(leaf, dtype)
    flags = leaf.flags
    return leaf if flags.c_contiguous and flags.aligned else leaf.copy()
