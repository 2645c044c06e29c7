"""Arrays that stay on their device between calls."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from staged.errors import ArgumentError
from staged.ir.dtypes import DType, NDArray, Shape
from staged.ir.graph import TensorType
from staged.locks import freed_by_fork
from staged.runtime import Executable, upload


class DeviceArray:
    """The result of a donated argument. `numpy.asarray` reads it, until it is donated again."""

    __slots__ = ("_buffer", "_executable", "_type")
    _taking = freed_by_fork(threading.Lock())

    def __init__(self, buffer: Any, type: TensorType, executable: Executable) -> None:
        self._buffer, self._type, self._executable = buffer, type, executable

    @property
    def shape(self) -> Shape:
        return self._type.shape

    @property
    def dtype(self) -> DType:
        return self._type.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def _check_alive(self) -> None:
        if self._buffer is None:
            raise ArgumentError(
                f"this {self._type} was donated to a call, which has overwritten it",
                "Use the array that the call returned.",
            )

    def _take(self, executable: Executable) -> Any:
        """Its buffer, for `executable` to overwrite."""
        with self._taking:
            self._check_alive()
            same_memory = executable.memory == self._executable.memory
            buffer = self._buffer if same_memory else upload(executable, np.asarray(self))
            self._buffer = None
            return buffer

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        self._check_alive()
        return np.asarray(self._executable.download(self._buffer, self._type), dtype)

    def __reduce__(self) -> Any:
        """Copied or pickled, it is a NumPy array: two handles must never share a buffer."""
        return np.array, (np.asarray(self),)

    def __repr__(self) -> str:
        return f"DeviceArray({self._type}{', donated' if self._buffer is None else ''})"
