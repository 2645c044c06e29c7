"""A command buffer that is recorded once and submitted many times."""

from __future__ import annotations

import ctypes
from ctypes import byref

from staged.runtime.vulkan import structs as vk
from staged.runtime.vulkan.device import Device, Owner
from staged.runtime.vulkan.loader import handle_from

_WRITES = {vk.STAGE_COMPUTE: vk.SHADER_WRITE, vk.STAGE_TRANSFER: vk.TRANSFER_WRITE}
_ACCESSES = {
    vk.STAGE_COMPUTE: vk.SHADER_READ | vk.SHADER_WRITE,
    vk.STAGE_TRANSFER: vk.TRANSFER_READ | vk.TRANSFER_WRITE,
    vk.STAGE_HOST: vk.HOST_READ,
}


class Commands(Owner):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        pool = self.create(
            "CommandPool", vk.CommandPoolCreateInfo(queueFamilyIndex=device.queue_family)
        )
        wanted = vk.CommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
        self.handle = handle_from(device.api.AllocateCommandBuffers, device.handle, wanted)
        self._fences = vk.array([self.create("Fence", vk.FenceCreateInfo())], ctypes.c_void_p)
        self._submission = vk.SubmitInfo(
            commandBufferCount=1, pCommandBuffers=vk.array([self.handle], ctypes.c_void_p)
        )
        device.api.BeginCommandBuffer(self.handle, byref(vk.CommandBufferBeginInfo()))

    def barrier(self, before: int, after: int) -> None:
        """What the stage `before` has written so far is complete and visible to `after`."""
        barrier = vk.MemoryBarrier(srcAccessMask=_WRITES[before], dstAccessMask=_ACCESSES[after])
        self.device.api.CmdPipelineBarrier(
            self.handle, before, after, 0, 1, byref(barrier), 0, None, 0, None
        )

    def copy(self, source: int, destination: int, count: int, offset: int = 0) -> None:
        region = vk.BufferCopy(srcOffset=offset, size=count)
        self.device.api.CmdCopyBuffer(self.handle, source, destination, 1, byref(region))

    def finish_recording(self) -> None:
        self.device.api.EndCommandBuffer(self.handle)

    def run(self) -> None:
        api, device = self.device.api, self.device.handle
        api.ResetFences(device, 1, self._fences)
        try:
            self.device.submit(self._submission, self._fences[0])
            api.WaitForFences(device, 1, self._fences, True, vk.FOREVER)
        except KeyboardInterrupt:  # The work may be running, and its memory must outlive it.
            self.device.wait_until_idle()
            raise
