"""Links object files into this process."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable

from staged.errors import InternalError
from staged.support.interrupts import uninterrupted
from staged.targets.machine_code import llvm


class Library:
    """Code that stays mapped while this object lives. It may call nothing outside itself."""

    @uninterrupted()
    def __init__(self, object_file: bytes, symbols: Iterable[str]) -> None:
        builder = llvm().JITLibraryBuilder().add_object_img(object_file)
        for symbol in dict.fromkeys(symbols):
            builder.export_symbol(symbol)
        # A shared linker would keep 8 KB of each library for ever. The tracker keeps this one.
        # Without JITLink each section is mapped by itself, and aborts if they land 2 GiB apart.
        linker = llvm().create_lljit_compiler(
            use_jit_link=sys.platform == "linux", suppress_errors=True
        )
        try:
            self._tracker = builder.link(linker, "staged")
        except RuntimeError as error:
            raise InternalError(f"the generated code does not link: {error}") from error
        weakref.finalize(self, uninterrupted()(self._tracker.close)).atexit = False

    def address(self, symbol: str) -> int:
        return int(self._tracker[symbol])
