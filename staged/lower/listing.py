"""Describes a program's launches for people."""

from __future__ import annotations

from staged.ir.graph import name_values
from staged.lower.pipeline import Lowering
from staged.targets.program import Jump, Space


def describe_launches(lowering: Lowering) -> tuple[str, ...]:
    """A text for each launch and the jumps after it. Tensors are named as in the main graph."""
    names = name_values(lowering.main)
    descriptions: list[str] = []
    steps, launches = lowering.program.steps, iter(lowering.launches)
    for position, launch in enumerate(steps):
        if isinstance(launch, Jump):
            flag = f" if the flag at arena + {launch.unless.at} is 0" if launch.unless else ""
            descriptions[-1] += f"\n\nstep {position}: go to step {launch.to}{flag}"
            continue
        fused = next(launches)
        sources = f"  # {', '.join(map(str, fused.sources))}" if fused.sources else ""
        joins = ", with the step before" * launch.joins
        lines = [f"step {position}: {lowering.function(launch.kernel).name}{joins}{sources}"]
        for number, (var, place) in enumerate(zip(fused.buffers, launch.buffers, strict=True)):
            where = f"arena + {place.at}" if place.space is Space.ARENA else place.space.value
            why = f", stored: {fused.reasons[var]}" if var in fused.reasons else ""
            why = ", updated in place" if var is fused.overwrites else why
            name = names.get(var) or var.name
            lines.append(f"  b{number} = {name}: {var.type} ({where}){why}")
        lines += [f"  {line}" for line in repr(fused.kernel).splitlines()]
        descriptions.append("\n".join(lines))
    return tuple(descriptions)
