"""What only macOS can say of its processor. Its kinds of core are levels, the fastest first."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator

_ARM_FEATURES = {
    "lse": "LSE",
    "dotprod": "DotProd",
    "fp16fml": "FHM",
    "i8mm": "I8MM",
    "bf16": "BF16",
}


def _sysctl(name: str) -> bytes:
    """Empty for a name that this system does not have."""
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    read = ctypes.CDLL(None).sysctlbyname
    failed = read(name.encode(), value, ctypes.pointer(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _number(name: str) -> int:
    return int.from_bytes(_sysctl(name), "little")


def arm_features() -> list[str]:
    return [name for name, its in _ARM_FEATURES.items() if _number(f"hw.optional.arm.FEAT_{its}")]


def data_caches() -> Iterator[tuple[int, int]]:
    """A fast core's. The names without a level describe an efficiency core."""
    if sharing := _number("hw.perflevel0.cpusperl2"):
        yield 1, _number("hw.perflevel0.l1dcachesize")
        yield 2, _number("hw.perflevel0.l2cachesize") // sharing


def most_threads() -> float:
    """The cores that are not for efficiency. Every launch would wait for one of those."""
    levels = [f"hw.perflevel{level}" for level in range(_number("hw.nperflevels"))]
    fast = [its for its in levels if not _sysctl(f"{its}.name").startswith(b"Efficiency")]
    return sum(_number(f"{its}.logicalcpu") for its in fast) or math.inf


def allows_amx() -> bool:
    return False
