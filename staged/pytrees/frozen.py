"""Immutable snapshots of weights."""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optree

from staged import trees
from staged.copying import in_shares
from staged.errors import TracerError
from staged.host import check_memory
from staged.ir.tracing import Tracer, snapshot
from staged.leaves import leaf_key, normalised, too_deep


class _Signature:
    """A tree's structure and leaf types. Hashed once, as it can have thousands of entries."""

    def __init__(self, *parts: Any) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Signature) and self._parts == other._parts


class Frozen:
    """What `freeze` returns. It reads like the tree that it was made from, but never changes."""

    __slots__ = ("__weakref__", "_leaves", "_signature", "_structure", "_token")

    def __init__(self, tree: Any) -> None:
        leaves, self._structure = flatten_thawed(tree, "the tree")
        names = trees.leaf_names(self._structure, "tree")
        leaves = list(map(_checked, leaves, names))
        sizes = [x.nbytes if isinstance(x, np.ndarray) else 0 for x in leaves]
        check_memory(sum(sizes), "a snapshot of the tree")
        self._leaves = in_shares(_snapshots, leaves, sizes)
        self._signature = _Signature(self._structure, *map(leaf_key, self._leaves, names))
        #: Names these values among the prepared weights. Unlike an address, it is never reused.
        self._token = uuid.uuid4().hex

    def __getitem__(self, key: Any) -> Any:
        return _thawed(self)[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(_thawed(self), name)

    def __iter__(self) -> Iterator[Any]:
        yield from _thawed(self)

    def __len__(self) -> int:
        return len(_thawed(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(_thawed(self), dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return freeze, (_thawed(self),)

    def __repr__(self) -> str:
        arrays = [leaf for leaf in self._leaves if isinstance(leaf, np.ndarray)]
        return f"Frozen({len(arrays)} arrays, {sum(array.nbytes for array in arrays):,} bytes)"


def _thawed(value: Any) -> Any:
    """New containers around the same read-only leaves, so that changing them changes nothing."""
    return value._structure.unflatten(value._leaves) if isinstance(value, Frozen) else value


def flatten_thawed(tree: Any, subject: str) -> tuple[list[Any], optree.PyTreeSpec]:
    """A snapshot within `tree` counts as the tree that it was made from."""
    try:
        return trees.flatten(trees.map_leaves(_thawed, tree))
    except RecursionError:
        raise too_deep(subject) from None


def _checked(leaf: Any, name: str) -> Any:
    if isinstance(leaf, Tracer):
        raise TracerError(
            f"freeze needs the value of {leaf}", "Call it outside the compiled function."
        )
    return normalised(leaf, name)


def _snapshots(leaves: Sequence[Any]) -> list[Any]:
    return [snapshot(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]


def freeze(tree: Any) -> Frozen:
    """An immutable snapshot of weights, to pass where the tree would be.

    Whatever a compiled function computes from frozen values alone, such as narrowing, packing and
    uploading them, is done once and kept for as long as the snapshot lives. Later changes to the
    original arrays have no effect. One snapshot serves any function, target and precision.
    """
    return tree if isinstance(tree, Frozen) else Frozen(tree)
