"""Moves arrays to and from a device: in place where the host maps its memory, else by staging."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from staged.ir.dtypes import NDArray
from staged.ir.graph import TensorType
from staged.runtime.vulkan.commands import Commands
from staged.runtime.vulkan.memory import Allocator, Buffer, padded


class Mailbox:
    """Tensors side by side, which shaders use in `on_device` and the host through `views`."""

    def __init__(self, allocator: Allocator, types: Sequence[TensorType], staging: bool) -> None:
        sizes = (padded(type.nbytes) for type in types)
        *self.offsets, total = itertools.accumulate(sizes, initial=0)
        self.on_host = allocator.buffer(total, mapped=True)
        self.on_device = allocator.buffer(total, mapped=False) if staging else self.on_host
        self.views = list(map(self.on_host.view, self.offsets, types))

    def record_upload(self, commands: Commands) -> None:
        _record_copy(commands, self.on_host, self.on_device)

    def record_download(self, commands: Commands) -> None:
        _record_copy(commands, self.on_device, self.on_host)


def _record_copy(commands: Commands, source: Buffer, destination: Buffer) -> None:
    if source is not destination:
        commands.copy(source.span(0, source.nbytes), destination.span(0, source.nbytes))


def _copy_now(source: Buffer, destination: Buffer) -> None:
    if source is not destination:
        commands = Commands(source.block.device)
        _record_copy(commands, source, destination)
        commands.finish_recording()
        commands.run()


def _mapped(allocator: Allocator, buffer: Buffer) -> Buffer:
    allocator.device.check_usable()
    return buffer if buffer.block.is_mapped else allocator.buffer(buffer.nbytes, mapped=True)


def read_buffer(allocator: Allocator, buffer: Buffer, type: TensorType) -> NDArray:
    mapped = _mapped(allocator, buffer)
    _copy_now(buffer, mapped)
    mapped.invalidate()
    return mapped.view(0, type).copy()


def write_buffer(allocator: Allocator, buffer: Buffer, array: NDArray) -> None:
    mapped = _mapped(allocator, buffer)
    mapped.view(0, TensorType(array.shape, array.dtype))[...] = array
    mapped.flush()
    _copy_now(mapped, buffer)
