"""Times a product's candidate schedules on the device, and remembers the winner."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from staged.errors import DeviceError, InternalError, TargetError
from staged.ir import dtypes
from staged.ir.dtypes import NDArray
from staged.ir.tensor_type import TensorType
from staged.lower.backends.vulkan import Tuner
from staged.lower.kernel import Kernel
from staged.runtime import upload
from staged.runtime.vulkan.executable import VulkanExecutable
from staged.runtime.vulkan.system import find_device
from staged.support import disk_cache
from staged.support.disk_cache import Key, digest
from staged.targets.program import Launch, Place, Program, Shader, Space
from staged.targets.target import VulkanTarget

_RUNS = 5
#: The default schedule keeps its place unless another takes less than this share of its time.
_CLEAR_WIN = 0.97
#: A candidate that takes this many times the best so far is not timed again.
_HOPELESS = 2


def tuner_for(target: VulkanTarget) -> Tuner | None:
    """None unless the target asks for tuning, and its device is there."""
    if target.tune:
        with contextlib.suppress(DeviceError):  # Only a call needs the device, and it will say so.
            find_device(target.device)
            return partial(_remembered, target)
    return None


def _remembered(
    target: VulkanTarget, kernel: Kernel, candidates: Mapping[str, Callable[[], Shader]]
) -> str:
    def winner() -> bytes:
        seconds = time_candidates(target, kernel, candidates)
        default, fastest = next(iter(seconds)), min(seconds, key=seconds.__getitem__)
        return (fastest if seconds[fastest] < _CLEAR_WIN * seconds[default] else default).encode()

    product = digest(repr((kernel, kernel.buffers, list(candidates))))
    key = Key.of(target.platform, product=product, target=repr(target.profile))
    return disk_cache.remembered(key, f"The best schedule for {kernel.summary()}", winner).decode()


def time_candidates(
    target: VulkanTarget, kernel: Kernel, candidates: Mapping[str, Callable[[], Shader]]
) -> dict[str, float]:
    """The seconds of each candidate that the device can run. All must give the same result."""
    trial = _Trial(target, kernel)
    seconds: dict[str, float] = {}
    expected: list[NDArray] = []
    for name, build in candidates.items():
        try:
            shader = build()
        except TargetError:
            if not seconds:
                raise
            continue
        results, taken = trial.run(shader, _HOPELESS * min(seconds.values(), default=math.inf))
        expected = expected or results
        if not all(map(_agree, results, expected)):
            raise InternalError(f"{name} and {next(iter(seconds))} disagree on\n{kernel}")
        seconds[name] = taken
    return seconds


def _agree(a: NDArray, b: NDArray) -> bool:
    """A driver may fuse the epilogue's arithmetic differently in each shader."""
    if not dtypes.is_float(a.dtype):
        return bool(np.array_equal(a, b))
    return bool(np.allclose(np.float64(a), np.float64(b), 1e-2, 1e-3, equal_nan=True))


class _Trial:
    """One launch by itself, on made-up inputs."""

    def __init__(self, target: VulkanTarget, kernel: Kernel) -> None:
        self._target, random = target, np.random.default_rng(0)
        self._types = tuple(TensorType((buffer.size,), buffer.dtype) for buffer in kernel.buffers)
        self._stored = [store.buffer for store in kernel.stores]
        places = (Place(Space.WEIGHT, at, type.nbytes) for at, type in enumerate(self._types))
        self._program = Program((), self._types, (), (), 0, (Launch(0, tuple(places)),))
        self._inputs = [
            random.integers(-2, 3, type.shape, np.int8).astype(type.dtype) for type in self._types
        ]
        for at in kernel.watched:  # The guard's peaks start a call at 0.
            self._inputs[at][:] = 0

    def run(self, shader: Shader, hopeless: float) -> tuple[list[NDArray], float]:
        executable = VulkanExecutable(self._program, [shader], self._target)
        buffers = [upload(executable, array) for array in self._inputs]
        runner, times = executable.bind(buffers), list[float]()
        runner.run((), (), ())  # Some drivers compile at the first dispatch.
        while not times or (len(times) < _RUNS and min(times) < hopeless):
            runner.timed((), (), (), lambda _, seconds: times.append(seconds))
        return [executable.download(buffers[at], self._types[at]) for at in self._stored], min(
            times
        )
