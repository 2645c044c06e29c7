"""A command buffer that is recorded once and submitted many times."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import byref

import numpy as np

from staged.runtime.vulkan import structs as vk
from staged.runtime.vulkan.device import Device, Owner
from staged.runtime.vulkan.loader import DeviceLost, handle_from
from staged.runtime.vulkan.memory import Span

_STAGES = vk.STAGE_COMPUTE | vk.STAGE_TRANSFER
_WRITES = vk.SHADER_WRITE | vk.TRANSFER_WRITE
_ACCESSES = _WRITES | vk.SHADER_READ | vk.TRANSFER_READ
#: Spans between two barriers. More would make recording quadratic, and no device runs so much.
_MOST_TRACKED = 256


class Commands(Owner):
    """Puts a barrier only between commands whose memory overlaps, so that others run together."""

    def __init__(self, device: Device, timestamps: int = 0) -> None:
        super().__init__(device)
        family = device.physical.queue_family
        pool = self.create("CommandPool", vk.CommandPoolCreateInfo(queueFamilyIndex=family))
        wanted = vk.CommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
        self.handle = handle_from(device.api.AllocateCommandBuffers, device.handle, wanted)
        self._fences = vk.array([self.create("Fence", vk.FenceCreateInfo())], ctypes.c_void_p)
        self._submission = vk.SubmitInfo(
            commandBufferCount=1, pCommandBuffers=vk.array([self.handle], ctypes.c_void_p)
        )
        self._read: list[Span] = []
        self._written: list[Span] = []
        self._stamps = 0
        device.api.BeginCommandBuffer(self.handle, byref(vk.CommandBufferBeginInfo()))
        if timestamps:
            info = vk.QueryPoolCreateInfo(queryType=vk.QUERY_TIMESTAMP, queryCount=timestamps)
            self._queries = self.create("QueryPool", info)
            device.api.CmdResetQueryPool(self.handle, self._queries, 0, timestamps)

    def will_access(self, reads: Sequence[Span], writes: Sequence[Span]) -> None:
        if (
            len(self._read) + len(self._written) > _MOST_TRACKED
            or any(new.overlaps(old) for new in (*reads, *writes) for old in self._written)
            or any(new.overlaps(old) for new in writes for old in self._read)
        ):
            self._barrier()
        self._read += reads
        self._written += writes

    def _barrier(self, stages: int = _STAGES, accesses: int = _ACCESSES) -> None:
        barrier = vk.MemoryBarrier(srcAccessMask=_WRITES, dstAccessMask=accesses)
        self.device.api.CmdPipelineBarrier(
            self.handle, _STAGES, stages, 0, 1, byref(barrier), 0, None, 0, None
        )
        self._read, self._written = [], []

    def copy(self, source: Span, destination: Span) -> None:
        self.will_access([source], [destination])
        region = vk.BufferCopy(
            srcOffset=source.start, dstOffset=destination.start, size=source.stop - source.start
        )
        self.device.api.CmdCopyBuffer(
            self.handle, source.block.handle, destination.block.handle, 1, byref(region)
        )

    def stamp(self) -> None:
        """Notes the device's clock between all that comes before and all that comes after."""
        self.device.api.CmdWriteTimestamp(self.handle, vk.STAGE_BOTTOM, self._queries, self._stamps)
        self._stamps += 1
        self._barrier()

    def finish_recording(self) -> None:
        """Ends with a barrier that makes every write visible to the host and later submissions."""
        self._barrier(_STAGES | vk.STAGE_HOST, _ACCESSES | vk.HOST_READ)
        self.device.api.EndCommandBuffer(self.handle)

    def run(self) -> None:
        self.device.run(self._submission, self._fences)

    def intervals(self) -> list[float]:
        """The seconds from each stamp to the next, in the last run."""
        device, ticks = self.device, np.zeros(self._stamps, np.uint64)
        try:
            device.api.GetQueryPoolResults(
                device.handle, self._queries, 0, len(ticks), ticks.nbytes, ticks.ctypes.data,
                ticks.itemsize, vk.QUERY_64_BIT | vk.QUERY_WAIT,
            )  # fmt: skip
        except DeviceLost:
            raise device.lost() from None
        elapsed = np.diff(ticks) & np.uint64(2**device.physical.timestamp_bits - 1)
        return [max(int(count), 1) * device.physical.seconds_per_tick for count in elapsed]
