"""The instance and the devices that all the Vulkan functions of a process share."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Sequence

from staged.errors import DeviceError
from staged.runtime.gpu.devices import chosen, forked
from staged.runtime.vulkan.device import Device
from staged.runtime.vulkan.instance import Instance
from staged.runtime.vulkan.loader import HOW_TO_INSTALL
from staged.runtime.vulkan.physical import KINDS, PhysicalDevice, compute_family
from staged.runtime.vulkan.transfers import DeviceMemory
from staged.support.locks import delays_fork, freed_by_fork


class _System:
    """This process's instance, its devices with the best first, and those that are open."""

    def __init__(self, checks: Sequence[int]) -> None:
        self.instance, self.process = Instance(checks), os.getpid()
        families = ((handle, compute_family(handle)) for handle in self.instance.devices)
        self.physical = ranked(
            [PhysicalDevice(self.instance, handle, family) for handle, family in families if family]
        )
        self.opened: dict[PhysicalDevice, DeviceMemory] = {}
        self.lost: list[Device] = []


_system: _System | None = None
_lock = freed_by_fork(threading.RLock())


def start(checks: Sequence[int] = ()) -> _System:
    """Starts Vulkan, unless that is done. Only the first call's validation `checks` count."""
    global _system
    with _lock, delays_fork:
        _system = _system or _System(checks)
        return _system


def ranked(devices: Sequence[PhysicalDevice]) -> list[PhysicalDevice]:
    return sorted(devices, key=lambda device: list(KINDS.values()).index(device.kind))


def physical_devices() -> list[PhysicalDevice]:
    return start().physical


def find_device(choice: int | str) -> PhysicalDevice:
    """By its index, or the best whose name holds `choice` in any case."""
    devices = physical_devices()
    if not devices:
        raise DeviceError("no Vulkan driver was found with a device for Vulkan 1.1", HOW_TO_INSTALL)
    return devices[chosen("Vulkan", [device.profile.name for device in devices], choice)]


def open_device(choice: int | str = 0) -> DeviceMemory:
    """The device's memory. A device that was lost is opened afresh."""
    with _lock:
        system, physical = start(), find_device(choice)
        if system.process != os.getpid():
            raise forked("Vulkan")
        if physical in system.opened and system.opened[physical].device.is_lost:
            system.lost.append(system.opened.pop(physical).device)
        if physical not in system.opened:
            system.opened[physical] = DeviceMemory(Device(physical))
        return system.opened[physical]


@atexit.register
def shut_down() -> None:
    """Releases everything, unless a daemon thread may still be using it."""
    global _system
    if _system is None or _system.process != os.getpid() or threading.active_count() > 1:
        return
    system, _system = _system, None
    for device in (*system.lost, *(its.device for its in system.opened.values())):
        device.close()
    system.instance.close()
