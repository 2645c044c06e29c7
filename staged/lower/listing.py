"""Describes a program's launches for people."""

from __future__ import annotations

from staged.ir.printing import name_values
from staged.lower.pipeline import Lowering
from staged.program import Space


def describe_launches(lowering: Lowering) -> tuple[str, ...]:
    """Tensors have the names that they have in the main graph."""
    names = name_values(lowering.main)
    descriptions: list[str] = []
    for fused, launch in zip(lowering.launches, lowering.program.launches, strict=True):
        sources = f"  # {', '.join(map(str, fused.sources))}" if fused.sources else ""
        lines = [f"launch {len(descriptions)}: {lowering.functions[launch.kernel].name}{sources}"]
        for number, (var, place) in enumerate(zip(fused.buffers, launch.buffers, strict=True)):
            where = f"arena + {place.at}" if place.space is Space.ARENA else place.space.value
            why = f", stored: {fused.reasons[var]}" if var in fused.reasons else ""
            lines.append(f"  b{number} = {names[var]}: {var.type} ({where}){why}")
        lines += [f"  {line}" for line in repr(fused.kernel).splitlines()]
        descriptions.append("\n".join(lines))
    return tuple(descriptions)
