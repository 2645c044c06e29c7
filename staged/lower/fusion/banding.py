"""Confines each block of attention to the keys that its rows can see, as a `band` node promises."""

from __future__ import annotations

from dataclasses import replace

from staged.ir.index import Axis
from staged.ir.sizes import Symbol, ceil_div, most
from staged.lower.kernel import Band, Blocked, Kernel, reindexed

#: With fewer panels of keys, too few could be skipped to repay loops of unknown length.
_FEWEST_PANELS = 3


def within_band(blocked: Blocked) -> Blocked:
    """`blocked` with the axis of the keys cut down, in every stage, if that can save work."""
    scores, *_, last = blocked.stages
    assert scores.panel is not None and last.panel is not None
    row, keys, step = Axis("row", blocked.height), scores.axes[2].size, scores.panel.width
    panels = ceil_div(keys, step)
    bands = [expr for stage in blocked.stages for expr in stage.exprs if expr.op == "band"]
    if not bands or most(panels) < _FEWEST_PANELS or len(last.reductions[0].bound) != 1:
        return blocked
    ends = bands[0].args[1:]
    axes = ends[0].free_axes | ends[1].free_axes
    is_alike_everywhere = blocked.blocks == 1 and blocked.batch not in axes
    if is_alike_everywhere or not axes <= {row, blocked.batch, blocked.start}:
        return blocked
    first = Symbol("first", 0, most(panels) - 1, panels - 1)
    count = Symbol("count", 1, most(keys), keys)

    def confined(stage: Kernel) -> Kernel:
        if stage.panel:
            along = stage.axes[2:] if stage is scores else stage.reductions[0].bound
        else:
            nests = stage.axes, stage.inner, *(expr.bound for expr in stage.reductions)
            along = tuple(a for nest in nests for a in nest if a.size == keys and a != row)
        new = {axis: Axis(axis.name, count.size) for axis in along}
        values = {old: axis.index + first.size * step for old, axis in new.items()}
        return reindexed(stage, values, lambda nest: tuple(new.get(axis, axis) for axis in nest))

    *stages, whole = map(confined, blocked.stages)
    stages.append(replace(whole, panel=last.panel._replace(depth=keys)))
    return replace(blocked, stages=tuple(stages), band=Band(first, count, step, row, ends))
