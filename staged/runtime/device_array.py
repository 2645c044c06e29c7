"""Arrays that stay on their device between calls."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from staged.errors import ArgumentError
from staged.ir.dtypes import DType, NDArray, Shape
from staged.ir.tensor_type import TensorType
from staged.runtime import Executable, upload
from staged.support.locks import freed_by_fork

_taking = freed_by_fork(threading.Lock())


class DeviceArray:
    """The result of a donated argument. `numpy.asarray` reads it, until it is donated again."""

    __slots__ = ("_buffer", "_executable", "_type")

    def __init__(self, buffer: Any, type: TensorType, executable: Executable) -> None:
        self._buffer, self._type, self._executable = buffer, type, executable

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self._type.shape

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self._type.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        check_not_donated(self)
        return np.asarray(self._executable.download(self._buffer, self._type), dtype)

    def __reduce__(self) -> Any:
        """Copied or pickled, it is a NumPy array: two handles must never share a buffer."""
        return np.array, (np.asarray(self),)

    def __repr__(self) -> str:
        return f"DeviceArray({self._type}{', donated' if self._buffer is None else ''})"


def check_not_donated(array: DeviceArray) -> None:
    if array._buffer is None:
        raise ArgumentError(
            f"this {array._type} was donated to a call, which has overwritten it",
            "Use the array that the call returned.",
        )


def take_buffer(array: DeviceArray, executable: Executable | None = None) -> Any:
    """Uses the array up, and gives its contents in a buffer that `executable` may overwrite."""
    with _taking:
        check_not_donated(array)
        executable = executable or array._executable
        same_memory = executable.memory == array._executable.memory
        buffer = array._buffer if same_memory else upload(executable, np.asarray(array))
        array._buffer = None
        return buffer


def return_buffer(array: DeviceArray, buffer: Any, executable: Executable) -> None:
    """Undoes `take_buffer`."""
    array._executable, array._buffer = executable, buffer


def on_host(leaves: Iterable[Any]) -> list[Any]:
    """With a copy in the place of each `DeviceArray`, which a call can then not use up."""
    return [np.asarray(x) if isinstance(x, DeviceArray) else x for x in leaves]
