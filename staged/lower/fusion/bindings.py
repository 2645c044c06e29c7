"""How many buffers one kernel may use. Vulkan guarantees only four, of 128 MiB each."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from staged.ir.graph import Var
from staged.ir.index import ceil_div


@dataclass(frozen=True)
class Bindings:
    most: int = sys.maxsize
    #: A larger tensor takes several.
    nbytes: int = sys.maxsize

    def parts(self, nbytes: int) -> int:
        return ceil_div(nbytes, self.nbytes)

    def hold(self, tensors: Iterable[Var]) -> bool:
        return (
            self.most == sys.maxsize
            or sum(self.parts(var.type.nbytes) for var in tensors) <= self.most
        )
