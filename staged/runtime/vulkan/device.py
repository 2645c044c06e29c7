"""The logical device that every Vulkan function of a process shares."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from ctypes import byref
from typing import Any

from staged.errors import DeviceError
from staged.runtime.vulkan import structs as vk
from staged.runtime.vulkan.instance import Instance
from staged.runtime.vulkan.loader import extension_names, handle_from, loader
from staged.target import VulkanProfile

_STORAGE_8_BIT = b"VK_KHR_8bit_storage"
_FLOAT_CONTROLS = b"VK_KHR_shader_float_controls"
_EXTENSIONS = (_STORAGE_8_BIT, _FLOAT_CONTROLS, b"VK_KHR_portability_subset")
_LAVAPIPE_LOOP_LIMIT = 65535


class Device:
    def __init__(self, validate: bool = False) -> None:
        self.api = api = loader()
        self.instance = Instance(validate)
        physical, properties, self.queue_family = self.instance.best_device()
        offered = extension_names(api.EnumerateDeviceExtensionProperties, physical, None)
        extensions = [name for name in _EXTENSIONS if name in offered]
        features, names = self._features(physical, extensions)
        name = properties.deviceName.decode(errors="replace")
        self.profile = VulkanProfile(
            name,
            frozenset(names),
            properties.maxPerStageDescriptorStorageBuffers,
            properties.maxStorageBufferRange,
            _LAVAPIPE_LOOP_LIMIT if name.startswith("llvmpipe") else None,
        )
        self.is_software = properties.deviceType == vk.DEVICE_CPU
        #: Whether the host can use the device's own memory at full speed.
        self.shares_memory = properties.deviceType in (vk.DEVICE_INTEGRATED, vk.DEVICE_CPU)
        memory = vk.MemoryProperties()
        api.GetPhysicalDeviceMemoryProperties(physical, byref(memory))
        self.memory_types = [
            type.propertyFlags for type in memory.memoryTypes[: memory.memoryTypeCount]
        ]

        priorities = vk.array([1.0], ctypes.c_float)
        info = vk.DeviceCreateInfo(
            pNext=features,
            queueCreateInfoCount=1,
            pQueueCreateInfos=vk.DeviceQueueCreateInfo(
                queueFamilyIndex=self.queue_family, queueCount=1, pQueuePriorities=priorities
            ),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=vk.array(extensions, ctypes.c_char_p),
        )
        self.handle = handle_from(api.CreateDevice, physical, info, None)
        self._queue = handle_from(api.GetDeviceQueue, self.handle, self.queue_family, 0)
        self._queue_lock = threading.Lock()
        self._process = os.getpid()

    def _features(self, physical: int, extensions: list[bytes]) -> tuple[Any, list[str]]:
        """The chain of structures that enables just what shaders can use, and those names."""
        bits8 = vk.Storage8BitFeatures()
        bits16 = vk.Storage16BitFeatures(pNext=bits8 if _STORAGE_8_BIT in extensions else None)
        core, floats = vk.Features2(pNext=bits16), vk.FloatControlsProperties()
        self.api.GetPhysicalDeviceFeatures2(physical, byref(core))
        if _FLOAT_CONTROLS in extensions:
            self.api.GetPhysicalDeviceProperties2(physical, byref(vk.Properties2(pNext=floats)))
        for unused in (core.before, core.after, bits16.rest, bits8.rest):
            ctypes.memset(unused, 0, ctypes.sizeof(unused))
        parts = (core, bits16, bits8, floats)
        return core, [n for n in VulkanProfile().features if any(getattr(p, n, 0) for p in parts)]

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError(
                "Vulkan was started before this process was forked, and does not survive a fork",
                "Start processes with multiprocessing's 'spawn' method.",
            )

    def submit(self, info: Any, fence: int) -> None:
        with self._queue_lock:
            self.api.QueueSubmit(self._queue, 1, byref(info), fence)

    def wait_until_idle(self) -> None:
        with self._queue_lock:
            self.api.QueueWaitIdle(self._queue)


class Owner:
    """Owns Vulkan objects, and destroys them, newest first, when it is dropped."""

    def __init__(self, device: Device) -> None:
        device.check_process()
        self.device = device
        self._owned: list[tuple[Any, int]] = []
        # At exit the driver frees everything, while a daemon thread may still be using it.
        weakref.finalize(self, _destroy, device, self._owned).atexit = False

    def own(self, destroy: str, handle: int) -> int:
        self._owned.append((getattr(self.device.api, destroy), handle))
        return handle

    def create(self, kind: str, info: Any) -> int:
        create = getattr(self.device.api, f"Create{kind}")
        return self.own(f"Destroy{kind}", handle_from(create, self.device.handle, info, None))


def _destroy(device: Device, owned: list[tuple[Any, int]]) -> None:
    if os.getpid() == device._process:
        for destroy, handle in reversed(owned):
            destroy(device.handle, handle, None)


_shared: Device | None = None
_opening = threading.Lock()


def shared_device(validate: bool = False) -> Device:
    """Opens the device at the first call, which alone decides on validation."""
    global _shared
    with _opening:
        if _shared is None:
            _shared = Device(validate)
        return _shared
