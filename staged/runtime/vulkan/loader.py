"""Finds the Vulkan loader, and calls its functions with their results checked."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from staged.errors import DeviceError
from staged.runtime.vulkan import structs

HOW_TO_INSTALL = (
    "Install your GPU vendor's driver. On Debian or Ubuntu, "
    "`sudo apt-get install libvulkan1 mesa-vulkan-drivers` covers Intel and AMD,\n  "
    "and adds lavapipe, which needs no GPU. On macOS, `brew install molten-vk`. "
    "Or use target='cpu'."
)

#: On macOS the loader is not part of the system, and MoltenVK can stand in for it.
_LIBRARIES = {
    "win32": ["vulkan-1.dll"],
    "darwin": [
        folder + name
        for name in ("libvulkan.1.dylib", "libMoltenVK.dylib")
        for folder in ("", "/opt/homebrew/lib/", "/usr/local/lib/")
    ],
}
_ELSEWHERE = ["libvulkan.so.1", "libvulkan.so"]
_FAILURES = {
    -1: "the host is out of memory",
    -2: "the device is out of memory",
    -3: "the driver could not start",
    -4: "the device was lost",
    -6: "a layer is missing",
    -7: "an extension is missing",
    -9: "no compatible driver is installed",
    -10: "there are too many objects",
}

#: Each function's arguments, as in `structs`. "!" marks a VkResult, and "@" a pointer.
SIGNATURES = {
    "EnumerateInstanceExtensionProperties": "!PPP", "CreateInstance": "!PPP",
    "EnumeratePhysicalDevices": "!PPP", "EnumerateDeviceExtensionProperties": "!PPPP",
    "GetPhysicalDeviceProperties": "PP", "GetPhysicalDeviceProperties2": "PP",
    "GetPhysicalDeviceFeatures2": "PP", "GetPhysicalDeviceQueueFamilyProperties": "PPP",
    "GetPhysicalDeviceMemoryProperties": "PP", "CreateDevice": "!PPPP", "GetDeviceQueue": "PIIP",
    "GetBufferMemoryRequirements": "PPP", "AllocateMemory": "!PPPP", "FreeMemory": "PPP",
    "BindBufferMemory": "!PPPQ", "MapMemory": "!PPQQIP", "CreateComputePipelines": "!PPIPPP",
    "DestroyPipeline": "PPP", "AllocateDescriptorSets": "!PPP", "UpdateDescriptorSets": "PIPIP",
    "AllocateCommandBuffers": "!PPP", "BeginCommandBuffer": "!PP", "EndCommandBuffer": "!P",
    "CmdBindPipeline": "PIP", "CmdBindDescriptorSets": "PIPIIPIP", "CmdDispatch": "PIII",
    "CmdDispatchIndirect": "PPQ", "CmdDispatchBase": "PIIIIII",
    "CmdPipelineBarrier": "PIIIIPIPIP", "CmdCopyBuffer": "PPPIP", "QueueSubmit": "!PIPP",
    "WaitForFences": "!PIPIQ", "ResetFences": "!PIP", "QueueWaitIdle": "!P",
    "FlushMappedMemoryRanges": "!PIP", "InvalidateMappedMemoryRanges": "!PIP",
    "CmdResetQueryPool": "PPII", "CmdWriteTimestamp": "PIPI", "GetQueryPoolResults": "!PPIIQPQI",
    "EnumerateInstanceLayerProperties": "!PP", "DestroyDevice": "PP", "DestroyInstance": "PP",
    "GetPipelineCacheData": "!PPPP", "GetInstanceProcAddr": "@PP",
}  # fmt: skip
for _kind in (
    "Buffer", "ShaderModule", "DescriptorSetLayout", "PipelineLayout", "DescriptorPool",
    "CommandPool", "Fence", "QueryPool", "PipelineCache",
):  # fmt: skip
    SIGNATURES.update({f"Create{_kind}": "!PPPP", f"Destroy{_kind}": "PPP"})
_ARGUMENTS = {"P": ctypes.c_void_p, "I": ctypes.c_uint32, "Q": ctypes.c_uint64}


class OutOfMemory(DeviceError):
    """The host or the device refused an allocation."""


class DeviceLost(DeviceError):
    """The driver has given up on the device, which must be opened again."""


def check(result: int, function: Any, arguments: Any = ()) -> int:
    if result < 0:
        kind = {-1: OutOfMemory, -2: OutOfMemory, -4: DeviceLost}.get(result, DeviceError)
        raise kind(f"{function.__name__} failed: {_FAILURES.get(result, f'error {result}')}")
    return result


def _open_library() -> ctypes.CDLL:
    names = _LIBRARIES.get(sys.platform, _ELSEWHERE)
    sdk = os.environ.get("VULKAN_SDK")
    for name in [*names, *([os.path.join(sdk, "lib", names[0])] if sdk else [])]:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name)
    raise DeviceError(f"no Vulkan driver was found: {names[0]} is missing", HOW_TO_INSTALL)


class Loader:
    """`loader.CreateBuffer(...)` calls vkCreateBuffer."""

    def __init__(self) -> None:
        self._library = _open_library()

    def __getattr__(self, name: str) -> Any:
        signature = SIGNATURES[name]
        function = getattr(self._library, f"vk{name}")
        function.argtypes = [_ARGUMENTS[letter] for letter in signature.lstrip("!@")]
        function.restype = ctypes.c_void_p if signature.startswith("@") else None
        if signature.startswith("!"):
            function.restype, function.errcheck = ctypes.c_int32, check
        setattr(self, name, function)
        return function

    def extension_function(self, instance: int, name: bytes, pointers: int) -> Any:
        """One whose arguments are all pointers or handles."""
        address = self.GetInstanceProcAddr(instance, name)
        return ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * pointers)(address)


loader = functools.cache(Loader)


def handle_from(function: Callable[..., Any], *arguments: Any) -> int:
    """Calls a function whose last argument receives a handle. Structures go by reference."""
    result = ctypes.c_void_p()
    passed = [ctypes.byref(x) if isinstance(x, structs.Struct) else x for x in arguments]
    function(*passed, ctypes.byref(result))
    assert result.value is not None
    return result.value


def list_from(function: Callable[..., Any], type: Any, *arguments: Any) -> list[Any]:
    """Calls a function whose last arguments are a count and an array."""
    count = ctypes.c_uint32()
    function(*arguments, ctypes.byref(count), None)
    items = (type * count.value)(*(type() for _ in range(count.value)))
    function(*arguments, ctypes.byref(count), items)
    return list(items[: count.value])


def extension_names(function: Callable[..., Any], *arguments: Any) -> set[bytes]:
    return {
        item.extensionName for item in list_from(function, structs.ExtensionProperties, *arguments)
    }
