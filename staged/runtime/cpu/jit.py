"""Links object files into this process."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Iterable
from typing import Any

from staged.errors import InternalError
from staged.machine_code import llvm

_library_numbers = itertools.count()


@functools.cache
def _linker() -> Any:
    # The older linker maps each section by itself, and aborts if they land 2 GiB apart.
    return llvm().create_lljit_compiler(use_jit_link=sys.platform == "linux", suppress_errors=True)


class Library:
    """Code that stays mapped while this object lives. It may call nothing outside itself."""

    def __init__(self, object_file: bytes, symbols: Iterable[str]) -> None:
        builder = llvm().JITLibraryBuilder().add_object_img(object_file)
        for symbol in symbols:
            builder.export_symbol(symbol)
        self._linker = _linker()
        try:
            self._tracker = builder.link(self._linker, f"staged{next(_library_numbers)}")
        except RuntimeError as error:
            raise InternalError(f"the generated code does not link: {error}") from error

    def address(self, symbol: str) -> int:
        return int(self._tracker[symbol])
