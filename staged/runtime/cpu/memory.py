"""Host memory for generated code."""

from __future__ import annotations

import numpy as np

from staged.ir.dtypes import NDArray
from staged.program import ALIGNMENT


def aligned_bytes(count: int) -> NDArray:
    """Uninitialised, and aligned so that no vector straddles two cache lines."""
    block = np.empty(count + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + count]
