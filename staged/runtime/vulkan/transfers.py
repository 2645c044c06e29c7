"""Moves arrays to and from a device: in place where the host maps its memory, else by staging."""

from __future__ import annotations

import threading

import numpy as np

from staged.ir.dtypes import NDArray
from staged.ir.tensor_type import TensorType
from staged.runtime.vulkan.commands import Commands
from staged.runtime.vulkan.device import Device
from staged.runtime.vulkan.memory import Allocator, Buffer, Use
from staged.targets.linking.packing import aligned

_STAGING_BYTES = 16 << 20


class Mailbox:
    """Memory for a call's tensors, which shaders use in `on_device` and the host in `on_host`."""

    def __init__(self, allocator: Allocator, nbytes: int, use: Use, staging: bool) -> None:
        self.on_host = allocator.buffer(nbytes, use)
        self.on_device = allocator.buffer(nbytes, Use.NONE) if staging else self.on_host

    def record_upload(self, commands: Commands, nbytes: int) -> None:
        _record_copy(commands, self.on_host, self.on_device, nbytes)

    def record_download(self, commands: Commands, nbytes: int) -> None:
        _record_copy(commands, self.on_device, self.on_host, nbytes)


def _record_copy(commands: Commands, source: Buffer, destination: Buffer, nbytes: int) -> None:
    if source is not destination and nbytes:
        commands.copy(source.span(0, nbytes), destination.span(0, nbytes))


class DeviceMemory(Allocator):
    """Also writes and reads the buffers that it hands out, through one staging buffer if it must.

    Writes wait there until it is full, or until `settle`, so that many share a submission.
    """

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._staging_lock = threading.Lock()
        self._staging: Buffer | None = None
        #: For each part that waits: its buffer, its bytes in that, and its start in `_staging`.
        self._waiting: list[tuple[Buffer, range, int]] = []
        self._used = 0

    def write(self, buffer: Buffer, array: NDArray) -> None:
        self.device.check_usable()
        if buffer.block.is_mapped:
            buffer.write(0, array)
            buffer.flush()
            return
        flat, done = np.ascontiguousarray(array).reshape(-1).view(np.uint8), 0
        with self._staging_lock:
            staging = self._staging_buffer()
            while done < flat.size:
                if self._used == staging.nbytes:
                    self._submit()
                part = flat[done : done + staging.nbytes - self._used]
                staging.write(self._used, part)
                self._waiting.append((buffer, range(done, done + part.size), self._used))
                done, self._used = done + part.size, self._used + aligned(part.size)

    def settle(self) -> None:
        """Finishes the writes that wait. It must precede any use of their buffers."""
        if self._waiting:
            with self._staging_lock:
                self._submit()

    def read(self, buffer: Buffer, type: TensorType) -> NDArray:
        self.device.check_usable()
        if buffer.block.is_cached:
            buffer.invalidate()
            return buffer.view(0, type).copy()
        flat = np.empty(type.nbytes, np.uint8)
        with self._staging_lock:
            self._submit()
            staging = self._staging_buffer()
            for start in range(0, flat.size, staging.nbytes):
                part, commands = flat[start:][: staging.nbytes], Commands(self.device)
                commands.copy(buffer.span(start, part.size), staging.span(0, part.size))
                commands.finish_recording()
                commands.run()
                staging.invalidate()
                part[:] = staging.view(0, TensorType(part.shape, part.dtype))
        return flat.view(type.dtype).reshape(type.shape)

    def _staging_buffer(self) -> Buffer:
        self._staging = self._staging or self.buffer(_STAGING_BYTES, Use.READ)
        return self._staging

    def _submit(self) -> None:
        if self._waiting:
            staging, commands = self._staging_buffer(), Commands(self.device)
            staging.flush()
            for buffer, part, start in self._waiting:
                commands.copy(staging.span(start, len(part)), buffer.span(part.start, len(part)))
            commands.finish_recording()
            commands.run()
            self._waiting, self._used = [], 0
