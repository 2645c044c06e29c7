"""What this machine can run on, for each platform."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from staged.errors import DeviceError
from staged.runtime.hexagon.emulator import installed_emulator
from staged.runtime.opencl import system as opencl
from staged.runtime.vulkan import system as vulkan
from staged.targets.gpu_profile import OPENCL_LIMITS, VULKAN_LIMITS
from staged.targets.target import Target


class Device(NamedTuple):
    """One entry of `staged.devices()`.

    platform: "vulkan", "cpu", "hexagon" or "opencl".
    kind: "discrete", "integrated", "virtual", "other" or "software"; or "processor" or "emulator".
    limits: its features and limits. For Vulkan and OpenCL, by the names that `Target` takes.
    target: what to pass to `compile`.
    """

    platform: str
    name: str
    kind: str
    driver: str
    limits: dict[str, int]
    target: Target


def cpu_devices() -> Iterator[Device]:
    cpu = Target.cpu()
    limits = {"vector_bytes": cpu.vector_bytes, "threads": cpu.threads}
    yield Device(cpu.platform, cpu.model, "processor", "LLVM", limits, cpu)


def vulkan_devices() -> Iterator[Device]:
    return _gpus(vulkan.physical_devices, Target.vulkan, VULKAN_LIMITS)


def opencl_devices() -> Iterator[Device]:
    return _gpus(opencl.physical_devices, Target.opencl, OPENCL_LIMITS)


def _gpus(
    listed: Callable[[], Iterable[Any]], make_target: Callable[[int], Target], names: Iterable[str]
) -> Iterator[Device]:
    with contextlib.suppress(DeviceError):
        for index, device in enumerate(listed()):
            profile, target = device.profile, make_target(index)
            limits = {name: getattr(profile, name) for name in names}
            yield Device(target.platform, profile.name, device.kind, profile.driver, limits, target)


def hexagon_devices() -> Iterator[Device]:
    if qemu := installed_emulator():
        dsp = Target.hexagon()
        yield Device(
            dsp.platform, "QEMU", "emulator", qemu, {"vector_bytes": dsp.vector_bytes}, dsp
        )
