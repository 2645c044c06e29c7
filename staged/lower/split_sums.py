"""Splits the sums of a product whose results are too few to fill a GPU.

One launch multiplies each part of the depth, as a batch. A second adds the parts in order and runs
the epilogue, so a result is the same at every call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from staged.ir import scalar
from staged.ir.graph import Var
from staged.ir.index import ZERO, Axis, Index, ravel, unravel, volume
from staged.ir.sizes import varies
from staged.ir.tensor_type import TensorType
from staged.lower.fusion import Fused
from staged.lower.fusion.bindings import Bindings
from staged.lower.kernel import (
    Buffer,
    Kernel,
    Store,
    merge_axes,
    reindexed,
    rewritten_stores,
    verify_kernel,
)
from staged.lower.ordering import Step

_WHOLE_RUN = 16  # Tiles take the innermost axis of the depth in steps of up to this.


def split_sums(
    steps: Sequence[Step], most_parts: Callable[[Kernel], int], bindings: Bindings
) -> list[Step]:
    new: list[Step] = []
    for step in steps:
        pair: Sequence[Fused] = ()
        if (
            isinstance(step, Fused)
            and isinstance(kernel := step.kernel, Kernel)
            and _may_split(kernel)
        ):
            pair = _split(step, kernel, _cuts(kernel.reductions[0].bound, most_parts(kernel)))
        new += pair if pair and all(bindings.hold(x.buffers) for x in pair) else [step]
    return new


def _may_split(kernel: Kernel) -> bool:
    if not kernel.panel or kernel.measured or len(kernel.reductions) != 1:
        return False
    return not kernel.is_grouped and not varies(volume(kernel.reductions[0].bound))


def _cuts(depth: Sequence[Axis], most_parts: int) -> list[int]:
    """The parts along each axis. Only the last that is cut has any left, so a part is one run."""
    cuts: list[int] = []
    for axis in depth:
        unit = _WHOLE_RUN if axis is depth[-1] else 1
        counts = range(1, max(min(most_parts, axis.size), 1) + 1)
        cuts.append(max(n for n in counts if n == 1 or not axis.size % (n * unit)))
        most_parts = most_parts // axis.size if cuts[-1] == axis.size else 1
    return cuts


def _split(fused: Fused, kernel: Kernel, cuts: list[int]) -> list[Fused]:
    (total,), (batch, row, column) = kernel.reductions, kernel.axes
    part = Axis("part", math.prod(cuts))
    if not part.moves:
        return []
    assert kernel.panel is not None
    both = Axis("parts", batch.size * part.size)
    sums = Var(TensorType((both.size, row.size, column.size), total.dtype), "partial sums")
    buffers = (*kernel.buffers, Buffer(total.dtype, sums.type.size))

    def place(first: Index) -> Index:
        return ravel([first, row.index, column.index], sums.type.shape)

    number, *starts = unravel(both.index, [batch.size, *cuts])
    shorter = {x: Axis(x.name, x.size // n) for x, n in zip(total.bound, cuts, strict=True)}
    values = {x: at * y.size + y.index for (x, y), at in zip(shorter.items(), starts, strict=True)}
    values |= {batch: number} if batch.moves else {}
    product = reindexed(
        replace(kernel, stores=(Store(len(kernel.buffers), ZERO, total),)),
        values,
        lambda nest: tuple(shorter.get(x, x) for x in nest if shorter.get(x, x).moves),
    )
    product = Kernel(
        (both, row, column),
        (),
        buffers,
        (replace(product.stores[0], index=place(both.index)),),
        kernel.panel._replace(depth=volume(total.bound)),
    )
    term = scalar.load(
        len(kernel.buffers), total.dtype, place(batch.index * part.size + part.index)
    )
    stores = rewritten_stores(
        kernel,
        lambda x, args: (
            scalar.reduce("add", [part], term) if x is total else scalar.remade(x, args)
        ),
    )
    epilogue = merge_axes(Kernel(tuple(x for x in kernel.axes if x.moves), (), buffers, stores))
    tensors = (*fused.buffers, sums)
    return [
        _with_own_buffers(replace(fused, reasons={sums: "parts of a sum"}), product, tensors),
        _with_own_buffers(fused, epilogue, tensors),
    ]


def _with_own_buffers(fused: Fused, kernel: Kernel, tensors: Sequence[Var]) -> Fused:
    """The launch of `kernel`, with only those of its buffers that it uses."""
    used = [x.detail for x in kernel.exprs if x.op in ("load", "watch")]
    used = list(dict.fromkeys([*used, *(store.buffer for store in kernel.stores)]))
    kernel = reindexed(kernel, {}, access=lambda buffer, index: (used.index(buffer), index))
    kernel = replace(kernel, buffers=tuple(kernel.buffers[at] for at in used))
    verify_kernel(kernel)
    return replace(fused, kernel=kernel, buffers=tuple(tensors[at] for at in used))
