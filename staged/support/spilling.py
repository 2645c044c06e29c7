"""Holds large arrays in a file that has no name, so that they take memory only while they are read.

Weights are read once, when they are packed, and may never be needed again.
"""

from __future__ import annotations

import contextlib
import itertools
import mmap
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from staged.support.settings import integer_setting

_Array = np.ndarray[Any, Any]
_USUAL_MEGABYTES = 32
#: Each array starts at a multiple of this, the most that a system maps at one fault.
_STEP = 1 << 16
#: A smaller array would be mostly padding.
_SMALLEST = 2 * _STEP
_AT_ONCE = 64 * _STEP


class Spilled(mmap.mmap):
    """A read-only mapping of such a file. No other program can open the file, or cut it short."""


class _Private(mmap.mmap):
    """A mapping that copies a page when it is written to, and leaves the file as it is."""

    original: Spilled


def spilled(leaves: Sequence[Any], is_writeable: bool = False) -> list[Any]:
    """The leaves, with row-major copies of the large arrays if they are enough, and fit a disk."""
    large = {id(x): x for x in leaves if type(x) is np.ndarray and x.nbytes >= _SMALLEST}
    sizes = (-(-x.nbytes // _STEP) * _STEP for x in large.values())
    *starts, total = itertools.accumulate(sizes, initial=0)
    megabytes, found = integer_setting("STAGED_SPILL_MB", 0), list(leaves)
    if total <= (_USUAL_MEGABYTES if megabytes is None else megabytes) * 10**6:
        return found
    try:
        if 2 * total > shutil.disk_usage(tempfile.gettempdir()).free:
            return found
        with tempfile.TemporaryFile() as file:
            for start, array in zip(starts, large.values(), strict=True):
                file.seek(start)
                file.write(_bytes_of(np.ascontiguousarray(array)).data)
            file.flush()
            mapping: Any = (original := Spilled(file.fileno(), 0, access=mmap.ACCESS_READ))
            if is_writeable:
                mapping = _Private(file.fileno(), 0, access=mmap.ACCESS_COPY)
                mapping.original = original
    except OSError:
        return found
    pairs = zip(large.items(), starts, strict=True)
    copies = {key: np.ndarray(x.shape, x.dtype, mapping, start) for (key, x), start in pairs}
    return [copies.get(id(leaf), leaf) for leaf in leaves]


def sealed(leaf: Any) -> Any:
    """A writeable spilled array as a read-only one, unless it has been changed. Else `leaf`."""
    mapping: Any = leaf.base if type(leaf) is np.ndarray else None
    if type(mapping) is not _Private or not leaf.flags.c_contiguous:
        return leaf
    start = _start(leaf, mapping)
    original = np.ndarray(leaf.shape, leaf.dtype, mapping.original, start)
    for at in range(0, leaf.nbytes, _AT_ONCE):
        ours, its = (_bytes_of(x)[at : at + _AT_ONCE] for x in (leaf, original))
        if not np.array_equal(ours, its):
            return leaf
        for each in mapping, mapping.original:
            _drop(each, start + at, len(ours))
    return original


def borrowed(array: Any) -> Any:
    """A spilled array as a view whose pages are given back once nothing uses it. Else `array`."""
    mapping: Any = array.base if type(array) is np.ndarray else None
    if type(mapping) is not Spilled:
        return array
    start = _start(array, mapping)
    # Through a memoryview, so that views of the result have this array as their base.
    flat = np.frombuffer(memoryview(mapping), array.dtype, array.size, start)
    weakref.finalize(flat, _drop, mapping, start, array.nbytes).atexit = False
    return flat.reshape(array.shape)


def _drop(mapping: mmap.mmap, start: int, count: int) -> None:
    """Gives pages back, unless the system cannot, or the process has locked its memory."""
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_DONTNEED, start, count)


def _start(array: _Array, mapping: mmap.mmap) -> int:
    return array.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data


def _bytes_of(array: _Array) -> _Array:
    return array.reshape(-1).view(np.uint8)
