"""Facts about the machine that this process runs on.

psutil counts cores and memory. What no library knows on every system, each system's module asks
for: `arm_features`, `data_caches` as levels and sizes, `most_threads` and `allows_amx`.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from typing import Any

from staged.errors import SizeError, TargetError
from staged.support.host import cgroups, linux, macos, windows
from staged.support.internals import llvmlite_lock
from staged.support.interrupts import uninterrupted
from staged.support.locks import delays_fork, wait_before_fork
from staged.support.settings import integer_setting

MOST_THREADS = 256
ALWAYS_FITS = 32 << 20
SYSTEM = {"win32": "windows", "darwin": "macos", "android": "android"}.get(sys.platform, "linux")
_own: Any = {"windows": windows, "macos": macos}.get(SYSTEM, linux)
_ARCHITECTURES = {"x86_64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
#: By level. These stand in for a size that is unknown, and half of each is the least believed.
_USUAL_CACHES = {1: 32 << 10, 2: 512 << 10}


@functools.cache
def load_llvm() -> Any:
    """llvmlite's binding. Loading it is slow, so importing staged does not."""
    with uninterrupted(), delays_fork:
        import llvmlite.binding as llvm

        wait_before_fork(llvmlite_lock(llvm))
    return llvm


@functools.cache
def _psutil() -> Any:
    with uninterrupted(), delays_fork:
        import psutil
    return psutil


@functools.cache
@uninterrupted()
def processor() -> tuple[str, str, tuple[str, ...]]:
    """The architecture, and LLVM's names for the model and for the features that it has."""
    llvm = load_llvm()
    # The process's own. Windows names the hardware, even where it emulates x86-64 on Arm.
    kind = llvm.get_process_triple().partition("-")[0]
    if (architecture := _ARCHITECTURES.get(kind)) is None:
        raise TargetError(f"the CPU target needs x86-64 or AArch64, not {kind}")
    if architecture == "aarch64":  # LLVM leaves these features to be implied by the model.
        return architecture, llvm.get_host_cpu_name(), ("neon", *_own.arm_features())
    found = sorted(name for name, is_there in llvm.get_host_cpu_features().items() if is_there)
    if "amx-tile" in found and not _own.allows_amx():
        found = [name for name in found if not name.startswith("amx")]
    return architecture, llvm.get_host_cpu_name(), tuple(found)


@functools.cache
def cache_sizes() -> tuple[int, int]:
    """Bytes in one core's level 1 data cache and level 2 cache. Common sizes where unknown."""
    sizes: dict[int, int] = {}
    for level, size in _own.data_caches():
        sizes.setdefault(level, size)  # Where cores differ, the first one's.
    first, second = (max(sizes.get(n) or usual, usual // 2) for n, usual in _USUAL_CACHES.items())
    return first, second


def default_threads() -> int:
    if setting := integer_setting("STAGED_NUM_THREADS", 1, MOST_THREADS, TargetError):
        return setting
    psutil, allowed = _psutil(), os.cpu_count() or 1
    with contextlib.suppress(AttributeError, OSError, psutil.Error):  # macOS has no affinity.
        allowed = len(psutil.Process().cpu_affinity())
    useful: float = _own.most_threads()
    return math.ceil(min(allowed, useful, MOST_THREADS))


def memory_bytes() -> float:
    """The machine's memory, or the container's if that is less. Infinite where it is unknown."""
    installed = math.inf
    with contextlib.suppress(OSError):  # A sandbox may hide /proc.
        installed = _psutil().virtual_memory().total
    return min(installed, cgroups.memory_bytes())


def check_memory(nbytes: int, what: str) -> None:
    """Refuses what cannot fit: the system would grant it, and kill the process for using it."""
    if nbytes > ALWAYS_FITS and nbytes > (limit := memory_bytes()):
        raise SizeError(
            f"{what} needs {nbytes:,} bytes of memory, and the limit here is {limit:,}",
            "Use a smaller batch, or work through the data in parts.",
        )
