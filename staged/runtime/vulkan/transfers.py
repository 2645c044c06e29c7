"""Moves arrays to and from a device: in place where the host maps its memory, else by staging."""

from __future__ import annotations

from staged.ir.dtypes import NDArray
from staged.ir.tensor_type import TensorType
from staged.runtime.vulkan.commands import Commands
from staged.runtime.vulkan.memory import Allocator, Buffer


class Mailbox:
    """Memory for tensors, which shaders use in `on_device` and the host in `on_host`."""

    def __init__(self, allocator: Allocator, nbytes: int, staging: bool) -> None:
        self.on_host = allocator.buffer(nbytes, mapped=True)
        self.on_device = allocator.buffer(nbytes, mapped=False) if staging else self.on_host

    def record_upload(self, commands: Commands, nbytes: int) -> None:
        _record_copy(commands, self.on_host, self.on_device, nbytes)

    def record_download(self, commands: Commands, nbytes: int) -> None:
        _record_copy(commands, self.on_device, self.on_host, nbytes)


def _record_copy(commands: Commands, source: Buffer, destination: Buffer, nbytes: int) -> None:
    if source is not destination and nbytes:
        commands.copy(source.span(0, nbytes), destination.span(0, nbytes))


def _copy_now(source: Buffer, destination: Buffer) -> None:
    if source is not destination:
        commands = Commands(source.block.device)
        _record_copy(commands, source, destination, source.nbytes)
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
    mapped.write(0, array)
    mapped.flush()
    _copy_now(mapped, buffer)
