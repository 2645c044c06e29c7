"""How many buffers one kernel may use. Vulkan guarantees only four, of 128 MiB each."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from staged.ir import sizes
from staged.ir.graph import Var
from staged.ir.sizes import ceil_div


@dataclass(frozen=True)
class Bindings:
    """A device's limit on one kernel's buffers: `most` bindings, of `nbytes` each."""

    most: int = sys.maxsize
    nbytes: int = sys.maxsize

    def parts(self, nbytes: int) -> int:
        """How many bindings a tensor of `nbytes` takes."""
        return ceil_div(sizes.most(nbytes), self.nbytes)

    def hold(self, tensors: Iterable[Var]) -> bool:
        needed = (self.parts(var.type.nbytes) for var in tensors)
        return self.most == sys.maxsize or sum(needed) <= self.most
