"""Runs compiled programs. It knows nothing of how they were made."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias

from staged.ir.dtypes import NDArray
from staged.ir.graph import TensorType

#: From row-major, aligned arguments, and uploaded buffers to update in place, to fresh results.
Runner: TypeAlias = Callable[[Sequence[NDArray], Sequence[Any]], list[NDArray]]


class Executable(Protocol):
    """A program loaded on its device."""

    #: Executables with equal `memory` can use each other's uploads.
    memory: Hashable

    def upload(self, array: NDArray) -> Any:
        """A copy on the device. It is freed when it is dropped."""

    def download(self, buffer: Any, type: TensorType) -> NDArray: ...

    def bind(self, weights: Sequence[Any]) -> Runner: ...
