"""Finds the code for a call of plain arrays in plain containers, without `Arguments`."""

from __future__ import annotations

import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from staged.jit.arguments import Arguments, Static
from staged.jit.state import NO_STATE
from staged.pytrees import trees
from staged.pytrees.frozen import Frozen, contents
from staged.runtime.device_array import DeviceArray, check_not_donated

#: Puts the leaves that `describe` found into the order of `Arguments`. None if they are in it.
Reorder: TypeAlias = Callable[[list[Any]], Sequence[Any]] | None
_DEEPEST = 16
_ALWAYS_STATIC = str, types.FunctionType
#: Static values of which equal ones are alike.
_SIMPLE = (int, bool, type(None), *_ALWAYS_STATIC)


def describe(items: Iterable[Any], keys: list[Any], leaves: list[Any], depth: int = 0) -> bool:
    """Appends to a key and to the leaves. False if anything is not plain."""
    for item in items:
        kind = type(item)
        if kind is np.ndarray:
            keys += item.shape, item.dtype
        elif kind is Frozen:
            keys.append(contents(item).variant)
        elif kind is float or kind is bool or (kind is int and -(2**31) <= item < 2**31):
            keys.append(kind)
        elif kind is DeviceArray:
            check_not_donated(item)
            keys += item.shape, item.dtype
        elif item is None:
            keys.append(None)
            continue
        elif kind in _ALWAYS_STATIC:
            keys += kind, item
        elif kind is Static and type(item.value) in _SIMPLE:
            keys += kind, type(item.value), item.value
        else:
            if kind is dict or kind is OrderedDict:
                keys += kind, tuple(item), tuple(map(type, item))
                item = item.values()
            elif kind is list or kind is tuple or trees.is_named_tuple(kind):
                keys += kind, len(item)
            else:
                return False
            if depth < _DEEPEST and describe(item, keys, leaves, depth + 1):
                continue
            return False
        leaves.append(item)
    return True


def is_as_given(arguments: Arguments, leaves: list[Any]) -> bool:
    """Whether these leaves need no more than `describe`: none is converted, or has a state."""
    found = set(map(id, leaves))
    is_kept = all(type(leaf) is Static or id(leaf) in found for leaf in arguments.leaves)
    return is_kept and arguments.state is NO_STATE


def reordering(tree: Sequence[Any]) -> Reorder:
    """`describe` goes through a dict in its own order, and flattening in that of its keys."""
    leaves, structure = trees.flatten(tree)
    positions: list[int] = []
    describe(structure.unflatten(range(len(leaves))), [], positions)
    order = sorted(range(len(leaves)), key=positions.__getitem__)
    return None if order == sorted(order) else operator.itemgetter(*order)
