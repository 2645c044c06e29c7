"""`devices`: what this machine can run on."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from staged.errors import DeviceError
from staged.runtime.hexagon.emulator import installed_emulator
from staged.runtime.vulkan.system import physical_devices
from staged.target import CpuTarget, HexagonTarget, Target
from staged.vulkan_profile import FEATURES, LIMITS


class Device(NamedTuple):
    #: "vulkan", "cpu" or "hexagon".
    platform: str
    name: str
    #: "discrete", "integrated", "virtual", "other" or "software"; or "processor" or "emulator".
    kind: str
    driver: str
    #: Features and limits. For Vulkan, by the names that `Target.vulkan` takes.
    limits: dict[str, int]
    target: Target


def devices() -> list[Device]:
    """The Vulkan devices, the best first, then the CPU, and Hexagon if it can be emulated."""
    found = []
    with contextlib.suppress(DeviceError):
        for index, device in enumerate(physical_devices()):
            profile, target = device.profile, Target.vulkan(index)
            limits = {name: getattr(profile, name) for name in (*FEATURES, *LIMITS)}
            found.append(
                Device("vulkan", profile.name, device.kind, profile.driver, limits, target)
            )
    cpu = Target.cpu()
    assert isinstance(cpu, CpuTarget)
    limits = {"vector_bytes": cpu.vector_bytes, "threads": cpu.threads}
    found.append(Device("cpu", cpu.model, "processor", "LLVM", limits, cpu))
    if qemu := installed_emulator():
        limits = {"vector_bytes": HexagonTarget.vector_bytes}
        found.append(Device("hexagon", "QEMU", "emulator", qemu, limits, Target.hexagon()))
    return found
