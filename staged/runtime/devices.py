"""What this machine can run on, for each platform."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from staged.errors import DeviceError
from staged.runtime.hexagon.emulator import installed_emulator
from staged.runtime.vulkan.system import physical_devices
from staged.targets.target import Target
from staged.targets.vulkan_profile import FEATURES, LIMITS


class Device(NamedTuple):
    """One entry of `staged.devices()`.

    platform: "vulkan", "cpu" or "hexagon".
    kind: "discrete", "integrated", "virtual", "other" or "software"; or "processor" or "emulator".
    limits: its features and limits. For Vulkan, by the names that `Target.vulkan` takes.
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
    with contextlib.suppress(DeviceError):
        for index, device in enumerate(physical_devices()):
            profile, target = device.profile, Target.vulkan(index)
            limits = {name: getattr(profile, name) for name in (*FEATURES, *LIMITS)}
            yield Device(target.platform, profile.name, device.kind, profile.driver, limits, target)


def hexagon_devices() -> Iterator[Device]:
    if qemu := installed_emulator():
        dsp = Target.hexagon()
        yield Device(
            dsp.platform, "QEMU", "emulator", qemu, {"vector_bytes": dsp.vector_bytes}, dsp
        )
