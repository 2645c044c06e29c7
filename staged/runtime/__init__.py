"""Runs compiled programs. It knows nothing of how they were made."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias

from staged.ir.dtypes import NDArray

#: From row-major, aligned arguments to fresh results.
Runner: TypeAlias = Callable[[Sequence[NDArray]], list[NDArray]]


class Executable(Protocol):
    """A program loaded on its device."""

    #: Executables with equal `memory` can use each other's uploads.
    memory: Hashable

    def upload(self, weight: NDArray) -> Any:
        """Makes a prepared weight resident. It is freed when the result is dropped."""

    def bind(self, weights: Sequence[Any]) -> Runner: ...
