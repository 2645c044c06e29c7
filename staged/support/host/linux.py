"""What only Linux and Android can say of their processor, and of this process."""

from __future__ import annotations

import contextlib
import ctypes
import math
from collections.abc import Iterator
from pathlib import Path

from staged.support.host import cgroups

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_AT_HWCAP, _AT_HWCAP2 = 16, 26
#: By LLVM's name: the word of the auxiliary vector, and the bit in it.
_ARM_FEATURES = {
    "lse": (_AT_HWCAP, 8),
    "dotprod": (_AT_HWCAP, 20),
    "fp16fml": (_AT_HWCAP, 23),
    "i8mm": (_AT_HWCAP2, 13),
    "bf16": (_AT_HWCAP2, 14),
}
_REQUEST_AMX = 158, 0x1023, 18  # arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA.


def arm_features() -> list[str]:
    word = ctypes.CDLL(None).getauxval
    return [name for name, (key, bit) in _ARM_FEATURES.items() if word(key) >> bit & 1]


def data_caches() -> Iterator[tuple[int, int]]:
    for cache in _CACHES.glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            level, kind, size = ((cache / n).read_text().strip() for n in ("level", "type", "size"))
            if kind != "Instruction":
                yield int(level), int(size.removesuffix("K")) << 10


def most_threads() -> float:
    return cgroups.processors()


def spare_mappings() -> float:
    """How many more memory mappings this process may have. Infinite where that is unknown."""
    with contextlib.suppress(OSError):
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        return limit - Path("/proc/self/maps").read_bytes().count(b"\n")
    return math.inf


def allows_amx() -> bool:
    """Asks Linux, which kills a process that uses AMX without leave. A forked child inherits it."""
    return bool(ctypes.CDLL(None).syscall(*_REQUEST_AMX) == 0)
