"""Device memory, in blocks that buffers share: a driver may allow only 4,096 allocations."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import gc
import threading
import weakref
from collections import deque
from ctypes import byref
from typing import Any, NamedTuple

import numpy as np

from staged.errors import DeviceError
from staged.ir.dtypes import NDArray
from staged.ir.tensor_type import TensorType
from staged.runtime.vulkan import structs as vk
from staged.runtime.vulkan.device import Device, Owner
from staged.runtime.vulkan.loader import OutOfMemory, handle_from
from staged.runtime.vulkan.physical import PhysicalDevice
from staged.support.spans import add_span
from staged.targets.linking.packing import aligned
from staged.targets.program import ALIGNMENT

_SMALLEST_BLOCK, _LARGEST_BLOCK = 4 << 20, 64 << 20


class Use(enum.Enum):
    """What the host does with a buffer, which decides the type of its memory."""

    NONE = "only the device touches it"
    WRITE = "the host writes it"
    READ = "the host reads it"


class Block(Owner):
    """One allocation, under one Vulkan buffer. With `may_settle`, any heap with room will do."""

    def __init__(self, device: Device, nbytes: int, use: Use, may_settle: bool) -> None:
        super().__init__(device)
        self.nbytes, self.use, self.is_mapped = nbytes, use, use is not Use.NONE
        api, usage = device.api, vk.USAGE_STORAGE | vk.USAGE_TRANSFER
        usage |= vk.USAGE_UNIFORM | vk.USAGE_INDIRECT if self.is_mapped else 0
        self.handle = self.create("Buffer", vk.BufferCreateInfo(size=nbytes, usage=usage))
        needs = vk.MemoryRequirements()
        api.GetBufferMemoryRequirements(device.handle, self.handle, byref(needs))
        types = memory_types(device.physical, needs, use)
        self.memory, flags = self._allocate(needs.size, types if may_settle else types[:1])
        self.is_coherent = bool(flags & vk.MEMORY_HOST_COHERENT)
        self.is_cached = self.is_mapped and bool(flags & vk.MEMORY_HOST_CACHED)
        api.BindBufferMemory(device.handle, self.handle, self.memory, 0)
        if self.is_mapped:
            address = handle_from(api.MapMemory, device.handle, self.memory, 0, vk.WHOLE, 0)
            self.bytes: NDArray = np.asarray((ctypes.c_uint8 * nbytes).from_address(address))
        #: The start and the stop of each free stretch, in order.
        self.gaps = [(0, nbytes)]

    def _allocate(self, nbytes: int, types: list[int]) -> tuple[int, int]:
        """Memory of the first of these types that has room, and its flags."""
        device, cause = self.device, "no heap is that large"
        for type in types:
            wanted = vk.MemoryAllocateInfo(allocationSize=nbytes, memoryTypeIndex=type)
            try:
                memory = handle_from(device.api.AllocateMemory, device.handle, wanted, None)
            except OutOfMemory as error:
                cause = error.args[0]
                continue
            return self.own("FreeMemory", memory), device.physical.memory_types[type][0]
        raise OutOfMemory(cause)

    def take(self, nbytes: int) -> int | None:
        for at, (start, stop) in enumerate(self.gaps):
            if start + nbytes <= stop:
                self.gaps[at : at + 1] = [(start + nbytes, stop)] * (start + nbytes < stop)
                return start
        return None


def memory_types(physical: PhysicalDevice, needs: Any, use: Use) -> list[int]:
    """The types of memory that can hold a buffer, the best first."""
    required = 0 if use is Use.NONE else vk.MEMORY_HOST_VISIBLE

    def merit(type: int) -> tuple[bool, ...]:
        flags, _ = physical.memory_types[type]
        is_local = bool(flags & vk.MEMORY_DEVICE_LOCAL)
        if use is Use.NONE:  # A discrete GPU may let the host see only a small part of its memory.
            return is_local, not flags & vk.MEMORY_HOST_VISIBLE
        is_near, is_cached = is_local == physical.shares_memory, bool(flags & vk.MEMORY_HOST_CACHED)
        # The host reads uncached memory slowly, but writes it at full speed.
        first = (is_cached, is_near) if use is Use.READ else (is_near, is_cached)
        return *first, bool(flags & vk.MEMORY_HOST_COHERENT)

    usable = [
        type
        for type, (flags, heap) in enumerate(physical.memory_types)
        if needs.memoryTypeBits >> type & 1 and flags & required == required
        if flags <= vk.MEMORY_KNOWN_FLAGS and needs.size <= heap
    ]
    return sorted(usable, key=merit, reverse=True)


class Span(NamedTuple):
    """A range of bytes in a block."""

    block: Block
    start: int
    stop: int

    def overlaps(self, other: Span) -> bool:
        return self.block is other.block and self.start < other.stop and other.start < self.stop


class Buffer:
    """A stretch of a block, which is free again when this is dropped."""

    def __init__(self, block: Block, start: int, nbytes: int) -> None:
        self.block, self.start, self.nbytes = block, start, nbytes
        self.whole = self.span(0, nbytes)
        self._range = vk.MappedMemoryRange(memory=block.memory, offset=start, size=nbytes)

    def span(self, offset: int, count: int) -> Span:
        return Span(self.block, self.start + offset, self.start + offset + count)

    def view(self, offset: int, type: TensorType) -> NDArray:
        """Part of a mapped buffer. It is valid only while the buffer lives."""
        flat = self.block.bytes[self.start + offset :][: type.nbytes]
        return flat.view(type.dtype).reshape(type.shape)

    def write(self, offset: int, array: NDArray) -> None:
        """Copies an array into a mapped buffer."""
        np.ndarray(array.shape, array.dtype, self.block.bytes, self.start + offset)[...] = array

    def flush(self) -> None:
        """After the host has written."""
        if not self.block.is_coherent:
            device = self.block.device
            device.api.FlushMappedMemoryRanges(device.handle, 1, byref(self._range))

    def invalidate(self) -> None:
        """Before the host reads."""
        if not self.block.is_coherent:
            device = self.block.device
            device.api.InvalidateMappedMemoryRanges(device.handle, 1, byref(self._range))


class Allocator:
    """Hands out one device's buffers, and frees a block when its last buffer is dropped."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.bytes_in_use = 0
        self.blocks: list[Block] = []
        self._lock = threading.Lock()
        # The garbage collector may drop a buffer in a thread that holds the lock.
        self._dropped: deque[Span] = deque()

    def buffer(self, nbytes: int, use: Use) -> Buffer:
        self.device.check_usable()
        # `ALIGNMENT` is also the largest `nonCoherentAtomSize`, so no two buffers share an atom.
        nbytes = aligned(nbytes) or ALIGNMENT
        try:
            return self._buffer(nbytes, use, may_settle=False)
        except OutOfMemory:
            gc.collect()  # Functions that are no longer used may be holding weights.
        try:
            return self._buffer(nbytes, use, may_settle=True)
        except OutOfMemory as error:
            raise DeviceError(
                f"{self.device.name} is out of memory: {nbytes:,} bytes are needed, with "
                f"{self.bytes_in_use:,} in use ({error.args[0]})",
                "Use a smaller batch or precision='float16', or drop frozen weights and compiled "
                "functions that are no longer needed. The device can still be used.",
            ) from None

    def _buffer(self, nbytes: int, use: Use, may_settle: bool) -> Buffer:
        with self._lock:
            self._reclaim()
            for block in self.blocks:
                if block.use is use and (start := block.take(nbytes)) is not None:
                    break
            else:
                self.blocks.append(block := self._new_block(nbytes, use, may_settle))
                start = block.take(nbytes) or 0
            self.bytes_in_use += nbytes
        buffer = Buffer(block, start, nbytes)
        weakref.finalize(buffer, self._drop, buffer.whole).atexit = False
        return buffer

    def _new_block(self, nbytes: int, use: Use, may_settle: bool) -> Block:
        """Blocks grow with what is in use, so that a small program takes little."""
        if nbytes > (largest := self.device.physical.largest_allocation):
            raise OutOfMemory(f"one allocation can hold {largest:,}")
        usual = min(max(self.bytes_in_use, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        if 4 * nbytes <= usual:
            with contextlib.suppress(OutOfMemory):
                return Block(self.device, usual, use, may_settle)
        return Block(self.device, nbytes, use, may_settle)

    def _drop(self, span: Span) -> None:
        self._dropped.append(span)
        if self._lock.acquire(blocking=False):
            try:
                self._reclaim()
            finally:
                self._lock.release()

    def _reclaim(self) -> None:
        while self._dropped:
            block, start, stop = self._dropped.popleft()
            add_span(block.gaps, start, stop)
            self.bytes_in_use -= stop - start
            if block.gaps == [(0, block.nbytes)]:
                self.blocks.remove(block)
                block.release()  # Recorded commands may still name it, but can never run again.
