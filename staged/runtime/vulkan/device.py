"""A logical device, its queue, and the ownership of its objects."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import weakref
from ctypes import byref
from typing import Any

from staged.errors import DeviceError
from staged.runtime.gpu.devices import forked, lost
from staged.runtime.vulkan import structs as vk
from staged.runtime.vulkan.loader import DeviceLost, handle_from, loader
from staged.runtime.vulkan.physical import PhysicalDevice


class Device:
    """An open device with one queue. It destroys what its `Owner`s leave when it is closed."""

    def __init__(self, physical: PhysicalDevice) -> None:
        self.api, self.physical, self.name = loader(), physical, physical.profile.name
        info = vk.DeviceCreateInfo(
            pNext=physical.features,
            queueCreateInfoCount=1,
            pQueueCreateInfos=vk.DeviceQueueCreateInfo(
                queueFamilyIndex=physical.queue_family,
                queueCount=1,
                pQueuePriorities=vk.array([1.0], ctypes.c_float),
            ),
            enabledExtensionCount=len(physical.extensions),
            ppEnabledExtensionNames=vk.array(physical.extensions, ctypes.c_char_p),
        )
        self.handle = handle_from(self.api.CreateDevice, physical.handle, info, None)
        self.is_lost = False
        #: What each living `Owner` has, the oldest owner first.
        self.owned: dict[object, list[tuple[Any, int]]] = {}
        self._queue = handle_from(self.api.GetDeviceQueue, self.handle, physical.queue_family, 0)
        self._queue_lock = threading.Lock()
        self._process = os.getpid()

    def check_usable(self) -> None:
        if os.getpid() != self._process:
            raise forked("Vulkan")
        if self.is_lost:
            raise self.lost()

    def lost(self) -> DeviceError:
        """Notes that the driver has given up on the device, and gives the error that says so."""
        self.is_lost = True
        return lost("Vulkan", self.name)

    def run(self, submission: Any, fences: Any) -> None:
        """Submits, and waits for the one fence."""
        api = self.api
        try:
            api.ResetFences(self.handle, 1, fences)
            with self._queue_lock:
                api.QueueSubmit(self._queue, 1, byref(submission), fences[0])
            api.WaitForFences(self.handle, 1, fences, True, vk.FOREVER)
        except DeviceLost:
            raise self.lost() from None
        except BaseException:  # The work may be running, and its memory must outlive it.
            self._wait_until_idle()
            raise

    def _wait_until_idle(self) -> None:
        with self._queue_lock, contextlib.suppress(DeviceError):
            self.api.QueueWaitIdle(self._queue)

    def release(self, key: object) -> None:
        if os.getpid() == self._process:
            for destroy, handle in reversed(self.owned.pop(key, [])):
                destroy(self.handle, handle, None)

    def close(self) -> None:
        self.is_lost = True
        self._wait_until_idle()
        for key in reversed(list(self.owned)):
            self.release(key)
        self.api.DestroyDevice(self.handle, None)


class Owner:
    """Owns Vulkan objects, and destroys them, newest first, when it is dropped."""

    def __init__(self, device: Device) -> None:
        device.check_usable()
        self.device, key = device, object()
        self._owned = device.owned[key] = list[tuple[Any, int]]()
        #: Destroys them now.
        self.release = weakref.finalize(self, device.release, key)
        self.release.atexit = False

    def own(self, destroy: str, handle: int) -> int:
        self._owned.append((getattr(self.device.api, destroy), handle))
        return handle

    def create(self, kind: str, info: Any) -> int:
        create = getattr(self.device.api, f"Create{kind}")
        return self.own(f"Destroy{kind}", handle_from(create, self.device.handle, info, None))
