"""`device_put`."""

from __future__ import annotations

from typing import Any

import numpy as np

from staged.ir.tracing import Tracer, is_tracing, refuse_escaped, type_of
from staged.jit.capture import as_buffer
from staged.jit.platforms import as_target, platform_of
from staged.ops.operands import number_dtype
from staged.pytrees import trees
from staged.pytrees.frozen import Frozen
from staged.pytrees.leaves import is_static, normalised, too_deep
from staged.runtime import upload
from staged.runtime.device_array import DeviceArray, check_not_donated, is_in
from staged.targets.target import Target


def device_put(tree: Any, target: str | Target = "cpu") -> Any:
    """The pytree with a `DeviceArray` on the target's device for each array and number.

    What is there already is not copied, and frozen weights stay as they are. Inside a traced
    function it returns `tree`.
    """
    platform = platform_of(target)
    if is_tracing():
        return tree
    storage = platform.storage(as_target(target))

    def placed(leaf: Any, name: str) -> Any:
        if isinstance(leaf, Tracer):
            refuse_escaped(leaf)
        if isinstance(leaf, DeviceArray):
            check_not_donated(leaf)
            if is_in(leaf, storage):
                return leaf
        if isinstance(leaf, Frozen) or is_static(leaf):
            return leaf
        leaf = normalised(leaf, name)
        array = as_buffer(leaf, leaf.dtype if isinstance(leaf, np.ndarray) else number_dtype(leaf))
        return DeviceArray(upload(storage, array), type_of(array), storage)

    try:
        leaves, structure = trees.flatten(tree)
    except RecursionError:
        raise too_deep("the tree") from None
    return structure.unflatten(map(placed, leaves, trees.leaf_names(structure, "the tree")))
