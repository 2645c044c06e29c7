"""`devices`: what this machine can run on."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from staged.errors import DeviceError
from staged.runtime.vulkan.system import physical_devices
from staged.target import CpuTarget, Target
from staged.vulkan_profile import FEATURES, LIMITS


class Device(NamedTuple):
    #: "vulkan" or "cpu".
    platform: str
    name: str
    #: "discrete", "integrated", "virtual", "other" or "software", or for the CPU "processor".
    kind: str
    driver: str
    #: Features and limits. For Vulkan, by the names that `Target.vulkan` takes.
    limits: dict[str, int]
    target: Target


def devices() -> list[Device]:
    """The Vulkan devices, the best first, and then the CPU. Without a driver, just the CPU."""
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
    return [*found, Device("cpu", cpu.model, "processor", "LLVM", limits, cpu)]
