"""Makes large copies quickly: in blocks, and on several threads, as NumPy drops the GIL."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from staged.support import host

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_FEWEST_BYTES_EACH = 8 << 20
_MOST_THREADS = 8  # With more, the memory's bandwidth is the limit.
_ROWS_AT_ONCE = 64
_FITS_THE_CACHE = 1 << 20


def copy_into(destination: np.ndarray[Any, Any], source: np.ndarray[Any, Any]) -> None:
    """Copies between equal shapes. A transposed source is read in strips that stay cached."""
    is_large = source.nbytes > _FITS_THE_CACHE and source.size > source.shape[-1] * _ROWS_AT_ONCE
    if not is_large or source.strides[-1] <= source.itemsize:
        destination[...] = source
        return
    for start in range(0, source.shape[-1], _ROWS_AT_ONCE):
        block = np.s_[..., start : start + _ROWS_AT_ONCE]
        destination[block] = source[block]


def in_shares(
    work: Callable[[Sequence[_Item]], list[_Result]], items: Sequence[_Item], nbytes: Sequence[int]
) -> list[_Result]:
    """`work(items)`, done on runs of the items that have about equal bytes."""
    total = sum(nbytes)
    count = min(total // _FEWEST_BYTES_EACH, _MOST_THREADS)
    if count < 2 or (count := min(count, host.default_threads())) < 2:
        return work(items)
    shares: list[list[_Item]] = [[] for _ in range(count)]
    for item, size, end in zip(items, nbytes, itertools.accumulate(nbytes), strict=True):
        shares[(end - size // 2) * count // (total + 1)].append(item)
    with ThreadPoolExecutor(count - 1, "staged-copying") as helpers:
        pending: list[Future[list[_Result]]] = []
        try:
            pending += (helpers.submit(work, share) for share in shares[:-1])
        except RuntimeError:  # No more threads, or the interpreter is exiting.
            helpers.shutdown()
        own = work([item for share in shares[len(pending) :] for item in share])
    return [*(result for future in pending for result in future.result()), *own]
