"""What only Windows can say of its processor."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Iterator
from typing import Any

#: By LLVM's name, the number for IsProcessorFeaturePresent. It has none for fp16fml.
_ARM_FEATURES = {"lse": 34, "dotprod": 43, "i8mm": 66, "bf16": 68}
#: SYSTEM_LOGICAL_PROCESSOR_INFORMATION: its relationship, and a cache's level, size and type.
_RECORD = struct.Struct("<8xI4xB3xII4x")
_CACHE, _UNIFIED, _DATA = 2, 0, 2


def kernel32() -> Any:
    return ctypes.CDLL("kernel32")


def arm_features() -> list[str]:
    has = kernel32().IsProcessorFeaturePresent
    return [name for name, number in _ARM_FEATURES.items() if has(number)]


def data_caches() -> Iterator[tuple[int, int]]:
    describe, nbytes = kernel32().GetLogicalProcessorInformation, ctypes.c_uint32()
    describe(None, ctypes.byref(nbytes))
    records = ctypes.create_string_buffer(nbytes.value)
    if describe(records, ctypes.byref(nbytes)):
        for relationship, level, size, kind in _RECORD.iter_unpack(records.raw):
            if relationship == _CACHE and kind in (_UNIFIED, _DATA):
                yield level, size


def most_threads() -> float:
    return math.inf


def allows_amx() -> bool:
    return False
