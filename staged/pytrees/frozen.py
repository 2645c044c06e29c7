"""Immutable snapshots of weights."""

from __future__ import annotations

import operator
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import optree

from staged.errors import TracerError
from staged.ir.tracing import Tracer, is_snapshot, snapshot
from staged.pytrees import trees
from staged.pytrees.leaves import leaf_key, normalised, particulars, too_deep
from staged.pytrees.objects import is_fixed
from staged.support import spilling
from staged.support.copying import in_shares
from staged.support.deferred import DeferredArray
from staged.support.host import check_memory


class _Signature:
    """A tree's structure and leaf types. Hashed once, as it can have thousands of entries."""

    def __init__(self, *parts: Any) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Signature) and self._parts == other._parts


class Contents:
    """What a `Frozen` holds. It is kept apart, as a `Frozen`'s attributes are its tree's."""

    def __init__(self, tree: Any) -> None:
        leaves, self.structure = flatten_thawed(tree, "the tree")
        names = trees.leaf_names(self.structure, "tree")
        leaves = list(map(_checked, leaves, names))
        self.leaves = _snapshots(leaves)
        self.signature = _Signature(self.structure, *map(leaf_key, self.leaves, names))
        keys, metadata = particulars(self.structure)
        #: The signature, and what else a function can tell of the tree.
        self.variant = _Signature(self.signature, *keys)
        #: What it holds that is not copied, and so may yet change.
        self.objects = [*(x for x in self.leaves if callable(x) and not is_fixed(x)), *metadata]
        #: Names these values among the prepared weights. Unlike an address, it is never reused.
        self.token = uuid.uuid4().hex


class Frozen:
    """What `freeze` returns. It reads like the tree that it was made from, but never changes."""

    __slots__ = ("__weakref__", "_contents")

    def __init__(self, tree: Any) -> None:
        self._contents = Contents(tree)

    def __getitem__(self, key: Any) -> Any:
        return thawed(self)[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(thawed(self), name)

    def __iter__(self) -> Iterator[Any]:
        yield from thawed(self)

    def __len__(self) -> int:
        return len(thawed(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(thawed(self), dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return freeze, (thawed(self),)

    def __repr__(self) -> str:
        arrays = [
            leaf for leaf in self._contents.leaves if isinstance(leaf, np.ndarray | DeferredArray)
        ]
        return f"Frozen({len(arrays)} arrays, {sum(array.nbytes for array in arrays):,} bytes)"


contents: Callable[[Frozen], Contents] = operator.attrgetter("_contents")


def thawed(value: Any) -> Any:
    """The tree behind a `Frozen`: new containers around its read-only leaves. Else `value`."""
    if not isinstance(value, Frozen):
        return value
    return contents(value).structure.unflatten(contents(value).leaves)


def flatten_thawed(tree: Any, subject: str) -> tuple[list[Any], optree.PyTreeSpec]:
    """Flattens `tree`, taking any `Frozen` within it as the tree that it was made from."""
    try:
        return trees.flatten(trees.map_leaves(thawed, tree))
    except RecursionError:
        raise too_deep(subject) from None


def _checked(leaf: Any, name: str) -> Any:
    if isinstance(leaf, Tracer):
        raise TracerError(
            f"freeze needs the value of {leaf}", "Call it outside the compiled function."
        )
    return leaf if isinstance(leaf, DeferredArray) else normalised(leaf, name)


def _snapshots(leaves: Sequence[Any]) -> list[Any]:
    def each(function: Callable[[Any], Any], leaves: Sequence[Any]) -> list[Any]:
        sizes = [x.nbytes if isinstance(x, np.ndarray) else 0 for x in leaves]
        return in_shares(lambda share: list(map(function, share)), leaves, sizes)

    leaves = each(spilling.sealed, leaves)
    loose = {
        at: x for at, x in enumerate(leaves) if isinstance(x, np.ndarray) and not is_snapshot(x)
    }
    check_memory(sum(x.nbytes for x in loose.values()), "a snapshot of the tree")
    copies = dict(zip(loose, each(snapshot, spilling.spilled([*loose.values()])), strict=True))
    return [copies.get(at, leaf) for at, leaf in enumerate(leaves)]


def freeze(tree: Any) -> Frozen:
    """An immutable snapshot of weights, to pass where the tree would be.

    Whatever a compiled function computes from frozen values alone, such as narrowing, packing and
    uploading them, is done once and kept for as long as the snapshot lives. Later changes to the
    original arrays have no effect. One snapshot serves any function, target and precision.
    Weights that a loader left in their file stay there, and are read as they are packed.
    """
    return tree if isinstance(tree, Frozen) else Frozen(tree)
