"""Device memory. It is mapped where the host shares it, and reached by copying elsewhere."""

from __future__ import annotations

import ctypes
from ctypes import byref

import numpy as np

from staged.errors import DeviceError
from staged.ir.dtypes import NDArray
from staged.ir.graph import TensorType
from staged.ir.index import ceil_div
from staged.program import ALIGNMENT
from staged.runtime.vulkan import structs as vk
from staged.runtime.vulkan.commands import Commands
from staged.runtime.vulkan.device import Device, Owner
from staged.runtime.vulkan.loader import handle_from

_MAPPABLE = vk.MEMORY_HOST_VISIBLE | vk.MEMORY_HOST_COHERENT


def padded(nbytes: int) -> int:
    return max(ceil_div(nbytes, ALIGNMENT), 1) * ALIGNMENT


class Buffer(Owner):
    def __init__(self, device: Device, nbytes: int, mapped: bool = False) -> None:
        super().__init__(device)
        api, self.nbytes = device.api, padded(nbytes)
        usage = vk.USAGE_STORAGE | vk.USAGE_TRANSFER
        self.handle = self.create("Buffer", vk.BufferCreateInfo(size=self.nbytes, usage=usage))
        needs = vk.MemoryRequirements()
        api.GetBufferMemoryRequirements(device.handle, self.handle, byref(needs))
        type = _memory_type(device, needs.memoryTypeBits, mapped)
        wanted = vk.MemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=type)
        memory = self.own(
            "FreeMemory", handle_from(api.AllocateMemory, device.handle, wanted, None)
        )
        api.BindBufferMemory(device.handle, self.handle, memory, 0)
        if mapped:
            address = handle_from(api.MapMemory, device.handle, memory, 0, vk.WHOLE, 0)
            self._bytes: NDArray = np.asarray((ctypes.c_uint8 * self.nbytes).from_address(address))

    def view(self, offset: int, type: TensorType) -> NDArray:
        """Part of a mapped buffer. It is valid only while the buffer lives."""
        return self._bytes[offset : offset + type.nbytes].view(type.dtype).reshape(type.shape)


def _memory_type(device: Device, allowed: int, mapped: bool) -> int:
    required = _MAPPABLE if mapped else 0
    wishes = [vk.MEMORY_HOST_CACHED] if mapped else []
    wishes += [vk.MEMORY_DEVICE_LOCAL] if device.shares_memory or not mapped else []
    usable = [
        (at, flags)
        for at, flags in enumerate(device.memory_types)
        if allowed >> at & 1 and flags & required == required
    ]
    if not usable:
        raise DeviceError(f"{device.profile.name} has no memory that a buffer can use")
    return max(usable, key=lambda entry: [entry[1] & wish for wish in wishes])[0]


class Mailbox:
    """A buffer that shaders use as `on_device`, and the host as `on_host`. They may be one."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self.on_host = Buffer(device, nbytes, mapped=True)
        self.on_device = self.on_host if device.shares_memory else Buffer(device, nbytes)

    def record_upload(self, commands: Commands) -> None:
        if self.on_device is not self.on_host:
            commands.copy(self.on_host.handle, self.on_device.handle, self.on_host.nbytes)
            commands.barrier(vk.STAGE_TRANSFER, vk.STAGE_COMPUTE)

    def record_download(self, commands: Commands) -> None:
        if self.on_device is self.on_host:
            commands.barrier(vk.STAGE_COMPUTE, vk.STAGE_HOST)
            return
        record_read(commands, self.on_device, 0, self.on_host.nbytes, self.on_host)


def record_read(commands: Commands, source: Buffer, offset: int, count: int, into: Buffer) -> None:
    """Copies what shaders wrote to the start of a mapped buffer, for the host to read."""
    commands.barrier(vk.STAGE_COMPUTE, vk.STAGE_TRANSFER)
    commands.copy(source.handle, into.handle, count, offset)
    commands.barrier(vk.STAGE_TRANSFER, vk.STAGE_HOST)


def host_copy(buffer: Buffer, type: TensorType) -> NDArray:
    mapped, commands = Buffer(buffer.device, buffer.nbytes, mapped=True), Commands(buffer.device)
    record_read(commands, buffer, 0, buffer.nbytes, mapped)
    commands.finish_recording()
    commands.run()
    return mapped.view(0, type).copy()


def write_buffer(buffer: Buffer, array: NDArray) -> None:
    """`buffer` is mapped if the device shares its memory."""
    device = buffer.device
    mapped = buffer if device.shares_memory else Buffer(device, buffer.nbytes, mapped=True)
    mapped.view(0, TensorType(array.shape, array.dtype))[...] = array
    if mapped is not buffer:
        commands = Commands(device)
        commands.copy(mapped.handle, buffer.handle, buffer.nbytes)
        commands.barrier(vk.STAGE_TRANSFER, vk.STAGE_COMPUTE)
        commands.finish_recording()
        commands.run()
