"""Host memory for generated code."""

from __future__ import annotations

import contextlib
import mmap
import weakref
from collections import deque
from collections.abc import Hashable, Sequence

import numpy as np

from staged.ir.dtypes import DType, NDArray, Shape
from staged.ir.tensor_type import TensorType
from staged.support.copying import copy_into
from staged.targets.linking.packing import TensorBlock
from staged.targets.program import ALIGNMENT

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

    def room_for(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return sizes

    def allocate(self, types: Sequence[TensorType]) -> list[NDArray]:
        block = TensorBlock.of(types)
        # Through a memoryview, so that each buffer's base is the block, without its margins.
        return block.views(np.frombuffer(aligned_bytes(block.nbytes).data, np.uint8))

    def write(self, buffer: NDArray, array: NDArray) -> None:
        copy_into(buffer, array)

    def download(self, buffer: NDArray, type: TensorType) -> NDArray:
        return buffer.copy()


class LargeResults:
    """Makes the arrays for one result, and reuses the memory of one that the user has dropped.

    The allocator gives large blocks back to the system, and touching new pages can take as long as
    the work that fills them.
    """

    #: Below this many bytes, the allocator keeps a block by itself.
    SMALLEST = 8 << 20

    def __init__(self) -> None:
        self._spare: deque[NDArray] = deque(maxlen=1)

    def __call__(self, shape: Shape, dtype: DType) -> NDArray:
        type = TensorType(shape, dtype)
        try:
            block = self._spare.pop()
        except IndexError:
            block = None
        if block is None or not type.nbytes <= len(block) <= 2 * type.nbytes:
            block = aligned_bytes(type.nbytes)
        # Through a memoryview, so that views of the result have this array as their base.
        flat = np.frombuffer(block.data, dtype, type.size)
        weakref.finalize(flat, self._spare.append, block).atexit = False
        return flat.reshape(shape)
