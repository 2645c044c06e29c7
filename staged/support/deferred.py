"""`DeferredArray`: a read-only array whose values are fetched each time that they are needed."""

from __future__ import annotations

import abc
import math
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from staged.support.host import check_memory
from staged.support.spilling import borrowed

_READ_ONLY = "this array is read from its file, and is read-only. Change a .copy() of it"


class DeferredArray(NDArrayOperatorsMixin, abc.ABC):
    """Reads like a NumPy array, but holds no values. Whatever is computed from it is an `ndarray`.

    Its values never change, so a snapshot keeps it without a copy.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], checksum: str) -> None:
        self._shape, self._dtype = shape, dtype
        #: Stands for its values in any process.
        self.checksum = checksum

    @abc.abstractmethod
    def _fetch(self) -> np.ndarray[Any, Any]:
        """A new row-major array. It has the same values each time, or else this raises."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """What it takes once it is read."""
        return self.size * self.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError("this array is in a file, and cannot be read without a copy")
        check_memory(self.nbytes, "a weight")
        array = self._fetch()
        # A write to what looks like a view would be lost without a word.
        array.flags.writeable = bool(copy)
        return np.asarray(array, dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        written = *options.get("out", ()), *inputs[: method == "at"]
        if any(isinstance(x, DeferredArray) for x in written):
            raise ValueError(_READ_ONLY)
        return getattr(ufunc, method)(*map(fetched, inputs), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(np.asarray(self), name)

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise ValueError(_READ_ONLY)

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def __contains__(self, value: Any) -> bool:
        return value in np.asarray(self)

    def __bool__(self) -> bool:
        return bool(np.asarray(self))


def fetched(value: Any) -> Any:
    """The values of a deferred or a spilled array, in memory for as long as the result is used."""
    return np.asarray(value) if isinstance(value, DeferredArray) else borrowed(value)
