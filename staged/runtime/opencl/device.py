"""An open device: its queue, its memory, and the programs that its driver builds."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from staged.errors import DeviceError
from staged.ir.dtypes import NDArray
from staged.ir.tensor_type import TensorType
from staged.runtime.gpu.devices import forked, lost
from staged.runtime.opencl.system import PhysicalDevice, api, find_device
from staged.support import disk_cache
from staged.support.disk_cache import Key, digest
from staged.support.host import linux
from staged.support.locks import delays_fork, freed_by_fork
from staged.targets.target import OpenClTarget

_LESS_MEMORY = "Use a smaller batch or a narrower precision, or drop functions that are not needed."
_LOG_CHARACTERS = 2000
#: PoCL loads up to four forms of a kernel, in four mappings each. Its compiler needs some too.
_MAPPINGS_PER_KERNEL, _OTHER_MAPPINGS = 16, 1024


class Buffer:
    """One allocation. It is freed when this is dropped."""

    def __init__(self, handle: Any, nbytes: int) -> None:
        self.handle, self.nbytes = handle, nbytes


class Device:
    """A context on one device, with a queue that runs its commands in order."""

    def __init__(self, physical: PhysicalDevice) -> None:
        self.cl, self.physical, self.name = api(), physical, physical.profile.name
        self.is_lost = False
        #: The bytes of each living buffer. A driver may overcommit, and then end the process.
        self._held: dict[int, int] = {}
        with self.calling():
            self._context = self.cl.Context([physical.handle])
            timing = self.cl.command_queue_properties.PROFILING_ENABLE
            self.queue = self.cl.CommandQueue(self._context, properties=timing)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """For every use of the driver. Its failures become `DeviceError`s."""
        if self.physical.process != os.getpid():
            raise forked("OpenCL")
        if self.is_lost:
            raise lost("OpenCL", self.name)
        codes = self.cl.status_code
        try:
            yield
        except self.cl.Error as error:
            if error.code in (codes.MEM_OBJECT_ALLOCATION_FAILURE, codes.OUT_OF_HOST_MEMORY):
                raise DeviceError(f"{self.name} is out of memory: {error}", _LESS_MEMORY) from None
            # After a command fails, the specification promises nothing of its context.
            self.is_lost = True
            raise DeviceError(
                f"the OpenCL device {self.name} failed: {error}",
                "It may be out of memory. The next call opens it again, without its DeviceArrays.",
            ) from None

    def buffer(self, nbytes: int) -> Buffer:
        largest, whole = self.physical.profile.binding_bytes, self.physical.handle.global_mem_size
        if nbytes > largest or nbytes + sum(self._held.copy().values()) > whole:
            raise DeviceError(
                f"{self.name} has no room for {nbytes:,} more bytes. It has {whole:,} in all, "
                f"and allows {largest:,} in one buffer",
                _LESS_MEMORY,
            )
        with self.calling():
            handle = self.cl.Buffer(self._context, self.cl.mem_flags.READ_WRITE, max(nbytes, 1))
        self._held[id(buffer := Buffer(handle, nbytes))] = nbytes
        weakref.finalize(buffer, self._held.pop, id(buffer)).atexit = False
        return buffer

    def write(self, buffer: Buffer, array: NDArray) -> None:
        with self.calling():
            if array.size:
                flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
                self.cl.enqueue_copy(self.queue, buffer.handle, flat)

    def read(self, buffer: Buffer, type: TensorType, offset: int = 0) -> NDArray:
        array = np.empty(type.shape, type.dtype)
        with self.calling():
            if array.size:
                flat = array.reshape(-1).view(np.uint8)
                self.cl.enqueue_copy(self.queue, flat, buffer.handle, src_offset=offset)
        return array

    def check_room_for(self, kernels: int) -> None:
        """PoCL 3.1 never unloads a kernel, and ends the process when it cannot load another."""
        needed = kernels * _MAPPINGS_PER_KERNEL + _OTHER_MAPPINGS
        if self.physical.kind == "software" and linux.spare_mappings() < needed:
            raise DeviceError(
                f"{self.physical.profile.driver} cannot load more kernels: this process has "
                "nearly all the memory mappings that Linux allows",
                "What has run still works. Use `shapes` to compile less, a newer driver or a new "
                "process, or raise vm.max_map_count.",
            )

    def built(self, text: str) -> Any:
        """The program for this source. Its binary is kept in the disk cache."""
        cl, handle, profile = self.cl, self.physical.handle, self.physical.profile
        options = ["-cl-std=CL1.2", "-w"]
        options += ["-cl-fp32-correctly-rounded-divide-sqrt"] * profile.exact_quotients
        driver = f"{self.name}, {profile.driver}, {handle.version}, {handle.platform.version}"
        key = Key.of(OpenClTarget.platform, source=digest(text), driver=driver)
        with self.calling(), delays_fork:
            if (binary := disk_cache.load(key, "The driver's binary")) is not None:
                with contextlib.suppress(cl.Error):  # A driver may change and keep its version.
                    return cl.Program(self._context, [handle], [binary]).build(options)
            try:
                program = cl.Program(self._context, text).build(options, cache_dir=False)
            except cl.Error as error:
                raise DeviceError(
                    f"{profile.driver} could not build the kernels: {str(error)[:_LOG_CHARACTERS]}",
                    "`f.lower(*args).as_text('opencl')` prints them. Please report this.",
                ) from None
            if disk_cache.is_on():  # A driver may compile further to give a binary.
                disk_cache.store(key, program.binaries[0])
        return program


_opened: dict[int, Device] = {}
_lock = freed_by_fork(threading.Lock())


def open_device(choice: int | str = 0) -> Device:
    """A device that was lost is opened afresh."""
    physical = find_device(choice)
    with _lock:
        if (device := _opened.get(id(physical))) is None or device.is_lost:
            device = _opened[id(physical)] = Device(physical)
        return device
