"""Runs compiled programs. It knows nothing of how they were made."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias

from staged.ir.dtypes import NDArray
from staged.ir.tensor_type import TensorType

#: Called for each launch with its position among the program's steps, and its seconds.
Stopwatch: TypeAlias = Callable[[int, float], None]
#: The value of each of a program's symbols in one call.
Sizes: TypeAlias = tuple[int, ...]


class Runner(Protocol):
    """A program bound to its weights."""

    def run(
        self, arguments: Sequence[Any], donated: Sequence[Any], sizes: Sizes, kept: int = 0
    ) -> list[Any]:
        """Each argument is a row-major, aligned array or a buffer. `donated` are updated in place.

        The first `kept` results are buffers, and the others are arrays.
        """

    def timed(
        self,
        arguments: Sequence[Any],
        donated: Sequence[Any],
        sizes: Sizes,
        stopwatch: Stopwatch,
    ) -> None:
        """Runs the launches one at a time."""


class Storage(Protocol):
    """A device's memory."""

    #: Identifies the memory. Two storages with equal values can use each other's buffers.
    memory: Hashable
    #: Whether a NumPy array that never changes can serve as a buffer.
    reads_arrays: bool

    def allocate(self, types: Sequence[TensorType]) -> list[Any]:
        """Buffers on the device. They are freed when they are dropped, perhaps only together."""

    def write(self, buffer: Any, array: NDArray) -> None: ...

    def download(self, buffer: Any, type: TensorType) -> NDArray: ...


class Executable(Storage, Protocol):
    """A program loaded on its device."""

    @property
    def is_lost(self) -> bool:
        """Whether its device has failed, so that the program must be loaded again."""

    def room_for(self, sizes: Sizes) -> Sizes:
        """The sizes that memory is laid out for in a call with these."""

    def bind(self, weights: Sequence[Any]) -> Runner: ...


def upload(storage: Storage, array: NDArray) -> Any:
    (buffer,) = storage.allocate([TensorType(array.shape, array.dtype)])
    storage.write(buffer, array)
    return buffer
