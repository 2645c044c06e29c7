"""Host memory for generated code."""

from __future__ import annotations

import contextlib
import mmap
import weakref
from collections import deque
from collections.abc import Hashable, Sequence

import numpy as np

from staged.copying import copy_into
from staged.ir.dtypes import NDArray
from staged.ir.graph import TensorType
from staged.linking.packing import Block
from staged.program import ALIGNMENT

_HUGE_PAGE = 2 << 20


def aligned_bytes(count: int) -> NDArray:
    """Uninitialised, and aligned so that no vector straddles two cache lines.

    Large blocks ask for huge pages, which are faster to touch and spread evenly over a cache.
    """
    if count < _HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        block, alignment = np.empty(count + ALIGNMENT, np.uint8), ALIGNMENT
    else:
        try:
            pages = mmap.mmap(-1, count + 2 * _HUGE_PAGE, mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot allocate {count:,} bytes") from error
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        block, alignment = np.frombuffer(pages, np.uint8), _HUGE_PAGE
    start = -block.ctypes.data % alignment
    return block[start : start + count]


class HostMemory:
    """Buffers that are NumPy arrays."""

    memory: Hashable = "host"
    reads_arrays = True

    def allocate(self, types: Sequence[TensorType]) -> list[NDArray]:
        block = Block.of(types)
        return block.views(aligned_bytes(block.nbytes))

    def write(self, buffer: NDArray, array: NDArray) -> None:
        copy_into(buffer, array)

    def download(self, buffer: NDArray, type: TensorType) -> NDArray:
        return buffer.copy()


class LargeResults:
    """Makes arrays of one type, and uses the memory of one again once nothing refers to it.

    The allocator gives large blocks back to the system, and touching new pages can take as long as
    the work that fills them.
    """

    #: Below this many bytes, the allocator keeps a block by itself.
    SMALLEST = 8 << 20

    def __init__(self, type: TensorType) -> None:
        self._type = type
        self._spare: deque[NDArray] = deque(maxlen=1)

    def __call__(self) -> NDArray:
        try:
            block = self._spare.pop()
        except IndexError:
            block = aligned_bytes(self._type.nbytes)
        # Through a memoryview, so that views of the result have this array as their base.
        flat = np.frombuffer(block.data, self._type.dtype)
        weakref.finalize(flat, self._spare.append, block).atexit = False
        return flat.reshape(self._type.shape)
