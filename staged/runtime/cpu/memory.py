"""Host memory for generated code."""

from __future__ import annotations

import contextlib
import mmap

import numpy as np

from staged.ir.dtypes import NDArray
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
