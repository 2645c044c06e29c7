"""Arrays that stay on their device between calls."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from staged.errors import ArgumentError
from staged.ir.dtypes import DType, NDArray, Shape
from staged.ir.tensor_type import TensorType
from staged.runtime import Storage, upload
from staged.support.locks import freed_by_fork

_taking = freed_by_fork(threading.Lock())


class DeviceArray:
    """An array in a device's memory, which functions for that device take without a copy.

    `numpy.asarray`, indexing, `float` and NumPy's operators read it to the host. Once it is
    donated, it can no longer be used.
    """

    __slots__ = ("_buffer", "_storage", "_type")

    def __init__(self, buffer: Any, type: TensorType, storage: Storage) -> None:
        self._buffer, self._type, self._storage = buffer, type, storage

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

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._type.size

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an array with no axes")
        return self.shape[0]

    def __format__(self, spec: str) -> str:
        return format(np.asarray(self), spec) if spec else repr(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        check_not_donated(self)
        return np.asarray(self._storage.download(self._buffer, self._type), dtype)

    def __reduce__(self) -> Any:
        """Copied or pickled, it is a NumPy array: two handles must never share a buffer."""
        return np.array, (np.asarray(self),)

    def __repr__(self) -> str:
        return f"DeviceArray({self._type}{', donated' if self._buffer is None else ''})"


def _through_host(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(np.asarray(self), name)(*others)


_BINARY = (
    "add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "divmod", "pow", "lshift",
    "rshift", "and", "or", "xor",
)  # fmt: skip
_OTHERS = (
    "eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "bool", "int", "float",
    "index", "getitem", "iter", "contains",
)  # fmt: skip
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    setattr(DeviceArray, f"__{_name}__", _through_host(f"__{_name}__"))


def check_not_donated(array: DeviceArray) -> None:
    if array._buffer is None:
        raise ArgumentError(
            f"this {array._type} was donated to a call, which has overwritten it",
            "Use the array that the call returned.",
        )


def is_in(array: DeviceArray, storage: Storage) -> bool:
    return bool(array._storage.memory == storage.memory)


def readable(array: DeviceArray, storage: Storage) -> Any:
    """Its buffer if that is in `storage`, and otherwise a copy on the host."""
    buffer = array._buffer
    check_not_donated(array)
    return buffer if is_in(array, storage) else np.asarray(array)


def take_buffer(array: DeviceArray, storage: Storage | None = None) -> Any:
    """Uses the array up, and gives its contents in a buffer that `storage` may overwrite."""
    with _taking:
        check_not_donated(array)
        storage = storage or array._storage
        buffer = array._buffer if is_in(array, storage) else upload(storage, np.asarray(array))
        array._buffer = None
        return buffer


def return_buffer(array: DeviceArray, buffer: Any, storage: Storage) -> None:
    """Undoes `take_buffer`."""
    array._storage, array._buffer = storage, buffer


def on_host(leaves: Iterable[Any]) -> list[Any]:
    """With a copy in the place of each `DeviceArray`, which a call can then not use up."""
    return [np.asarray(x) if isinstance(x, DeviceArray) else x for x in leaves]
