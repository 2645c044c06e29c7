"""Reads one tensor from its place in a file.

Nothing is mapped into memory: a mapped file that is cut short kills the process that reads it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from staged.errors import ModelError
from staged.support.deferred import DeferredArray

_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
#: Elements, so that they stay in the cache between their checksum and their copy.
_AT_ONCE = 1 << 16


class StoredTensor(NamedTuple):
    """A tensor in a file, under the name and in the dtype that it has there."""

    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def parts(self) -> Iterator[Any]:
        """Its elements as they are stored, in flat runs. Each run overwrites the one before."""
        if self.dtype not in _FLOATS:
            raise ModelError(
                f"in {self.path}, {self.name} is stored as {self.dtype}, which is not supported",
                "Use the checkpoint as it was before it was quantised.",
            )
        size = math.prod(self.shape)
        buffer = np.empty(min(size, _AT_ONCE), _FLOATS[self.dtype])
        try:
            # Opened for each read, so that threads and forked processes share no position.
            with open(self.path, "rb") as file:
                file.seek(self.offset)
                for start in range(0, size, _AT_ONCE):
                    part = buffer[: size - start]
                    if file.readinto(part.view(np.uint8).data) != part.nbytes:
                        raise self._changed("it is shorter")
                    yield part
        except OSError as error:
            raise self._changed(f"it cannot be read ({error.strerror})") from error

    def checksum(self) -> str:
        found = xxhash.xxh3_128(self.dtype.encode())
        for part in self.parts():
            found.update(part.view(np.uint8))
        return found.hexdigest()

    def read(self, checksum: str | None = None) -> Any:
        """Its values in float32. The bytes that they are made from must have `checksum`."""
        values, start = np.empty(self.shape, np.float32), 0
        found = xxhash.xxh3_128(self.dtype.encode())
        for part in self.parts():
            values.reshape(-1)[start : start + part.size] = self._as_floats(part)
            start += part.size
            if checksum is not None:
                found.update(part.view(np.uint8))
        if checksum not in (None, found.hexdigest()):
            raise self._changed(f"{self.name} differs")
        return values

    def equals(self, other: StoredTensor) -> bool:
        return self.shape == other.shape and all(
            np.array_equal(self._as_floats(ours), other._as_floats(its), equal_nan=True)
            for ours, its in zip(self.parts(), other.parts(), strict=True)
        )

    def _as_floats(self, part: Any) -> Any:
        if self.dtype == "BF16":  # The top half of a float32. ml_dtypes is slow to import.
            return np.left_shift(part, 16, dtype=np.uint32).view(np.float32)
        return part.astype(np.float32, copy=False)

    def _changed(self, how: str) -> ModelError:
        return ModelError(
            f"{self.path} has changed since the model was loaded: {how}",
            "Load the model again. To do without the file, copy the weights first with "
            "optree.tree_map(numpy.array, model.params).",
        )


class FileArray(DeferredArray):
    """A float32 weight that stays in its checkpoint.

    Each read is held to a checksum from when it was loaded. A file's times would miss a write
    through a mapping, and would refuse a file that was only touched or copied.
    """

    def __init__(self, tensor: StoredTensor) -> None:
        super().__init__(tensor.shape, np.dtype(np.float32), tensor.checksum())
        # The working directory may change, and a link may come to name another revision.
        self._tensor = tensor._replace(path=tensor.path.resolve())

    def _fetch(self) -> Any:
        return self._tensor.read(self.checksum)

    def __repr__(self) -> str:
        shape = ",".join(map(str, self.shape))
        return f"FileArray(float32[{shape}], {self._tensor.name} in {self._tensor.path})"
