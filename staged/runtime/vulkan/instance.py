"""The Vulkan instance, and the validation layer's messages."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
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

_PORTABILITY = b"VK_KHR_portability_enumeration"
_VALIDATION = b"VK_LAYER_KHRONOS_validation"
_FIRST_LAYER_WITH_MATRICES = 1 << 22 | 3 << 12 | 255
_Callback = ctypes.CFUNCTYPE(
    ctypes.c_uint32,
    ctypes.c_uint32,
    ctypes.c_uint32,
    ctypes.POINTER(vk.MessageData),
    ctypes.c_void_p,
)


class Instance:
    """With `checks`, core validation and those `VALIDATE_` features report into `messages`."""

    def __init__(self, checks: Sequence[int] = ()) -> None:
        self.messages: list[str] = []
        api = loader()
        available = extension_names(api.EnumerateInstanceExtensionProperties, None)
        extensions = [_PORTABILITY] if _PORTABILITY in available else []
        layers, chain = [], None
        if checks:
            layers = [_VALIDATION]
            extensions += [b"VK_EXT_debug_utils", b"VK_EXT_validation_features"]
            enabled = vk.array(list(checks), ctypes.c_uint32)
            chain = vk.ValidationFeatures(enabledCount=len(checks), pEnabled=enabled)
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
            self.devices = list_from(api.EnumeratePhysicalDevices, ctypes.c_void_p, self.handle)
        except DeviceError as error:
            raise DeviceError(
                f"no Vulkan driver was found: {error.args[0]}", HOW_TO_INSTALL
            ) from None
        self._messenger = self._listen() if checks else None
        #: An older validation layer reports a false error on cooperative matrices.
        self.allows_matrices = not checks or any(
            layer.layerName == _VALIDATION and layer.specVersion >= _FIRST_LAYER_WITH_MATRICES
            for layer in list_from(api.EnumerateInstanceLayerProperties, vk.LayerProperties)
        )

    def _listen(self) -> int:
        def record(severity: int, kind: int, data: Any, user: Any) -> int:
            self.messages.append(ctypes.string_at(data.contents.pMessage).decode(errors="replace"))
            return 0

        self._listener = vk.MessengerCreateInfo(
            messageSeverity=vk.SEVERITY_WARNING | vk.SEVERITY_ERROR,
            messageType=vk.MESSAGE_VALIDATION | vk.MESSAGE_PERFORMANCE,
            pfnUserCallback=_Callback(record),
        )
        create = loader().extension_function(self.handle, b"vkCreateDebugUtilsMessengerEXT", 4)
        return handle_from(create, self.handle, self._listener, None)

    def close(self) -> None:
        api = loader()
        if self._messenger is not None:
            destroy = api.extension_function(self.handle, b"vkDestroyDebugUtilsMessengerEXT", 3)
            destroy(self.handle, self._messenger, None)
        api.DestroyInstance(self.handle, None)
