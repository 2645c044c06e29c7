"""The Vulkan instance, and the choice among its physical devices."""

from __future__ import annotations

import ctypes
from ctypes import byref
from typing import Any

from staged.errors import DeviceError
from staged.runtime.vulkan import structs as vk
from staged.runtime.vulkan.loader import (
    HOW_TO_INSTALL,
    extension_names,
    handle_from,
    list_from,
    loader,
)

_PREFERENCE = [vk.DEVICE_DISCRETE, vk.DEVICE_INTEGRATED, vk.DEVICE_VIRTUAL, 0, vk.DEVICE_CPU]
_PORTABILITY = b"VK_KHR_portability_enumeration"
_Callback = ctypes.CFUNCTYPE(
    ctypes.c_uint32,
    ctypes.c_uint32,
    ctypes.c_uint32,
    ctypes.POINTER(vk.MessageData),
    ctypes.c_void_p,
)


class Instance:
    """With `validate`, core and synchronisation validation report into `messages`."""

    def __init__(self, validate: bool = False) -> None:
        self.messages: list[str] = []
        api = loader()
        available = extension_names(api.EnumerateInstanceExtensionProperties, None)
        extensions = [_PORTABILITY] if _PORTABILITY in available else []
        layers, chain = [], None
        if validate:
            layers = [b"VK_LAYER_KHRONOS_validation"]
            extensions += [b"VK_EXT_debug_utils", b"VK_EXT_validation_features"]
            enabled = vk.array([vk.VALIDATE_SYNCHRONIZATION], ctypes.c_uint32)
            chain = vk.ValidationFeatures(enabledCount=1, pEnabled=enabled)
        info = vk.InstanceCreateInfo(
            pNext=chain,
            flags=vk.ENUMERATE_PORTABILITY if _PORTABILITY in available else 0,
            pApplicationInfo=vk.ApplicationInfo(pEngineName=b"staged", apiVersion=vk.VERSION_1_1),
            enabledLayerCount=len(layers),
            ppEnabledLayerNames=vk.array(layers, ctypes.c_char_p),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=vk.array(extensions, ctypes.c_char_p),
        )
        try:
            self.handle = handle_from(api.CreateInstance, info, None)
            self._physical_devices = list_from(
                api.EnumeratePhysicalDevices, ctypes.c_void_p, self.handle
            )
        except DeviceError as error:
            raise DeviceError(
                f"no Vulkan driver was found: {error.args[0]}", HOW_TO_INSTALL
            ) from None
        if validate:
            self._listen()

    def _listen(self) -> None:
        def record(severity: int, kind: int, data: Any, user: Any) -> int:
            self.messages.append(ctypes.string_at(data.contents.pMessage).decode(errors="replace"))
            return 0

        self._messenger = vk.MessengerCreateInfo(
            messageSeverity=vk.SEVERITY_WARNING | vk.SEVERITY_ERROR,
            messageType=vk.MESSAGE_VALIDATION | vk.MESSAGE_PERFORMANCE,
            pfnUserCallback=_Callback(record),
        )
        type = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 4)
        create = loader().extension_function(self.handle, b"vkCreateDebugUtilsMessengerEXT", type)
        handle_from(create, self.handle, self._messenger, None)

    def best_device(self) -> tuple[int, Any, int]:
        """A physical device, its properties, and its queue family for compute."""
        api, usable = loader(), []
        for device in self._physical_devices:
            properties = vk.Properties()
            api.GetPhysicalDeviceProperties(device, byref(properties))
            families = list_from(
                api.GetPhysicalDeviceQueueFamilyProperties, vk.QueueFamilyProperties, device
            )
            compute = [
                at for at, family in enumerate(families) if family.queueFlags & vk.QUEUE_COMPUTE
            ]
            if compute and properties.apiVersion >= vk.VERSION_1_1:
                usable.append((device, properties, compute[0]))
        if not usable:
            raise DeviceError(
                "no Vulkan driver was found with a device for Vulkan 1.1", HOW_TO_INSTALL
            )
        return min(usable, key=lambda entry: _PREFERENCE.index(entry[1].deviceType))
