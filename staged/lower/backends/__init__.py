"""What differs between targets: the choice of schedules, the limits, and the emitter."""

from __future__ import annotations

from staged.lower.backends.base import Backend
from staged.lower.backends.simd import CpuBackend, HexagonBackend
from staged.lower.backends.vulkan import Tuner, VulkanBackend
from staged.target import CpuTarget, HexagonTarget, Target, VulkanTarget
from staged.vulkan_profile import VulkanProfile

__all__ = ["Backend", "backend_for"]


def backend_for(target: Target, tuner: Tuner | None = None) -> Backend:
    if isinstance(target, CpuTarget):
        return CpuBackend(target)
    if isinstance(target, HexagonTarget):
        return HexagonBackend(target)
    assert isinstance(target, VulkanTarget)
    return VulkanBackend(target.profile or VulkanProfile(), tuner)
