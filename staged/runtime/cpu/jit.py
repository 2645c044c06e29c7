"""Links object files into this process."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Iterable

from staged.errors import DeviceError, InternalError
from staged.support.interrupts import uninterrupted
from staged.targets.machine_code import llvm, target_machine
from staged.targets.target import CpuTarget


def _check_that_code_may_run() -> None:
    """Asks for a page of code as JITLink will, which aborts if it is refused."""
    if sys.platform == "win32":
        return
    protect = ctypes.CDLL(None, use_errno=True).mprotect
    protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    with mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as page:
        start = ctypes.addressof(ctypes.c_char.from_buffer(page))
        if protect(start, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC):
            reason = os.strerror(ctypes.get_errno())
            raise DeviceError(
                f"this process may not run the code that it generates: {reason}",
                "On macOS, an app with the hardened runtime needs the entitlement "
                "com.apple.security.cs.allow-unsigned-executable-memory. On Linux, look for "
                "systemd's MemoryDenyWriteExecute or SELinux's execmem. An export needs neither.",
            )


class Library:
    """Code that stays mapped while this object lives. It may call nothing outside itself."""

    @uninterrupted()
    def __init__(self, object_file: bytes, symbols: Iterable[str], target: CpuTarget) -> None:
        _check_that_code_may_run()
        builder = llvm().JITLibraryBuilder().add_object_img(object_file)
        for symbol in dict.fromkeys(symbols):
            builder.export_symbol(symbol)
        # A shared linker would keep 8 KB of each library for ever. The tracker keeps this one.
        # It compiles a little code of its own, by default for the name of this processor.
        # JITLink, which llvmlite lacks on Windows, keeps sections together, and never makes a page
        # both writeable and executable, which Apple's processors forbid.
        try:
            linker = llvm().create_lljit_compiler(
                target_machine(target),
                use_jit_link=target.system != "windows",
                suppress_errors=True,
            )
            self._tracker = builder.link(linker, "staged")
        except RuntimeError as error:
            raise InternalError(f"the generated code does not link: {error}") from error
        weakref.finalize(self, uninterrupted()(self._tracker.close)).atexit = False

    def address(self, symbol: str) -> int:
        return int(self._tracker[symbol])
