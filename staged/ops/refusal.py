"""The error for a name that `staged.numpy`, `staged.nn` or a traced array lacks."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import NoReturn

from staged.errors import UnsupportedError

_DATA_DEPENDENT = "unique_", "extract", "compress"


def refuse(owner: str, name: str, supported: Iterable[str]) -> NoReturn:
    if name.startswith("_"):  # Tools probe for private names, and expect a plain AttributeError.
        raise AttributeError(name)
    if name.startswith(_DATA_DEPENDENT):
        hint = "Its result's shape depends on the data. Use snp.nonzero or snp.unique, with size=."
    else:
        close = difflib.get_close_matches(name, list(supported), cutoff=0.75)
        hint = f"Close names that are: {', '.join(close)}." if close else ""
    raise UnsupportedError(f"{owner}.{name} is not supported", hint)
