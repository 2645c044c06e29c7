"""The one table of targets. Nothing else asks which kind a target is."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from staged.errors import DeviceError, TargetError
from staged.jit.tuning import tuner_for
from staged.lower.backends.base import Backend
from staged.lower.backends.opencl import OpenClBackend
from staged.lower.backends.simd import CpuBackend, HexagonBackend
from staged.lower.backends.vulkan import VulkanBackend
from staged.runtime import Executable, Storage
from staged.runtime.cpu.executable import CpuExecutable
from staged.runtime.devices import (
    Device,
    cpu_devices,
    hexagon_devices,
    opencl_devices,
    vulkan_devices,
)
from staged.runtime.hexagon.emulator import as_emulated
from staged.runtime.hexagon.executable import HexagonExecutable
from staged.runtime.host_memory import HostMemory
from staged.runtime.opencl import system as opencl
from staged.runtime.opencl.executable import OpenClExecutable, OpenClStorage
from staged.runtime.vulkan import system as vulkan
from staged.runtime.vulkan.executable import VulkanExecutable, VulkanStorage
from staged.support.disk_cache import Key, folder
from staged.targets import machine_code
from staged.targets.gpu_profile import ANY_GPU, OPENCL, GpuProfile
from staged.targets.linking import shared
from staged.targets.linking.tools import standalone_for_hexagon
from staged.targets.program import Program
from staged.targets.target import CpuTarget, GpuTarget, HexagonTarget, Target, VulkanTarget

_Target = TypeVar("_Target", bound=Target)
_Gpu = TypeVar("_Gpu", bound=GpuTarget)


class ExportRules(NamedTuple):
    """How a platform's kernels become files for a C program."""

    #: The target without what only this process can use.
    portable: Callable[[Any], Target] = lambda target: target
    #: A target's suffixes for the file that holds the code. The first is the default.
    suffixes: Callable[[Any], tuple[str, ...]] = shared.suffixes
    #: What the caller must align every array to. 0 where its elements' size is enough.
    alignment: int = 0
    #: Given the LLVM IR and the bytes of memory that it uses, adds what it needs to link alone.
    standalone: Callable[[str, int], str] = lambda text, nbytes: text
    #: Whether an app calls the code on another processor, by FastRPC.
    is_remote: bool = False


@dataclass(frozen=True)
class Platform(Generic[_Target]):
    """How one kind of target is made, lowered, cached, loaded, exported and listed."""

    #: Called without arguments for a target that is given by name.
    make_target: Callable[..., _Target]
    backend: Callable[[_Target], Backend]
    #: Given the other parts of a key in the disk cache, adds those that describe the target.
    cache_key: Callable[..., Key]
    #: Puts a program, and the code that `backend` made for it, on the device.
    load: Callable[[Program, Any, _Target], Executable]
    devices: Callable[[], Iterable[Device]]
    export: ExportRules
    #: The memory of the target's device.
    storage: Callable[[_Target], Storage] = lambda target: HostMemory()
    #: Adds to a target what lowering must know of its device.
    resolve: Callable[[_Target], _Target] = lambda target: target
    #: The target whose code a call runs here, where that is not the one that was lowered for.
    as_called: Callable[[_Target], _Target] = lambda target: target
    #: The bytes of one tensor beyond which code is slower or refused. Guessed bounds keep below.
    roomy: Callable[[_Target], int] = lambda target: 2**40


def _with_profile(find: Callable[[int | str], Any], usual: GpuProfile, target: _Gpu) -> _Gpu:
    with contextlib.suppress(DeviceError):  # Only a call needs the device, and it will say so.
        return target if target.profile else target.on(find(target.device).profile)
    return target.on(usual)


_on_vulkan = partial(_with_profile, vulkan.find_device, GpuProfile())
_on_opencl = partial(_with_profile, opencl.find_device, OPENCL)


def _roomy_on_a_gpu(target: GpuTarget) -> int:
    nbytes: int = platform_of(target).resolve(target).profile.binding_bytes
    return min(nbytes, 2**30)


def _for_export(target: VulkanTarget) -> VulkanTarget:
    """A machine with no GPU exports for any, and not for the software driver that it may have."""
    with contextlib.suppress(DeviceError):
        if target.profile or vulkan.find_device(target.device).kind != "software":
            return _on_vulkan(target)
    return replace(target, tune=False).on(ANY_GPU)


def _refuse_export(target: Target) -> tuple[str, ...]:
    raise TargetError(
        f"a function for {target.platform} cannot be exported",
        "Export it for 'vulkan', which runs on the same GPUs.",
    )


PLATFORMS: dict[str, Platform[Any]] = {
    "cpu": Platform(
        Target.cpu,
        CpuBackend,
        machine_code.cache_key,
        CpuExecutable,
        cpu_devices,
        ExportRules(CpuTarget.for_export),
    ),
    "vulkan": Platform(
        Target.vulkan,
        lambda target: VulkanBackend(target.profile, tuner_for(target)),
        lambda t, **parts: Key.of(t.platform, **parts, target=f"{t.profile}, tune={t.tune}"),
        VulkanExecutable,
        vulkan_devices,
        ExportRules(_for_export, lambda target: (".c",)),
        storage=VulkanStorage,
        resolve=_on_vulkan,
        roomy=_roomy_on_a_gpu,
    ),
    "hexagon": Platform(
        Target.hexagon,
        HexagonBackend,
        machine_code.cache_key,
        HexagonExecutable,
        hexagon_devices,
        ExportRules(
            alignment=HexagonTarget.vector_bytes, standalone=standalone_for_hexagon, is_remote=True
        ),
        as_called=as_emulated,
        roomy=lambda target: 2**26,
    ),
    "opencl": Platform(
        Target.opencl,
        lambda target: OpenClBackend(target.profile),
        lambda target, **parts: Key.of(target.platform, **parts, target=repr(target.profile)),
        OpenClExecutable,
        opencl_devices,
        ExportRules(suffixes=_refuse_export),
        storage=OpenClStorage,
        resolve=_on_opencl,
        roomy=_roomy_on_a_gpu,
    ),
}
folder.PLATFORMS[:0] = PLATFORMS


def platform_of(target: Any) -> Platform[Any]:
    """The row for a `Target` or for a name. Anything else is a `TargetError`."""
    name = target.platform if isinstance(target, Target) else target
    if not isinstance(name, str) or name not in PLATFORMS:
        *others, last = map(repr, PLATFORMS)
        raise TargetError(
            f"unknown target {target!r}",
            f"The choices are {', '.join(others)} and {last}, or Target.cpu(...) and its kin.",
        )
    return PLATFORMS[name]


def as_target(target: str | Target) -> Target:
    return target if isinstance(target, Target) else platform_of(target).make_target()


def devices() -> list[Device]:
    """What this machine can run on: Vulkan's devices, the best first; the CPU; Hexagon if its
    emulator is installed; and OpenCL's devices. Pass a device's `target` to `compile`."""
    found = [device for platform in PLATFORMS.values() for device in platform.devices()]
    return sorted(found, key=lambda device: device.platform != VulkanTarget.platform)
