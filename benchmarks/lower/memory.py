"""The size of packed weights, and how tightly the memory planner fills its arena."""

import itertools

import staged
from benchmarks.models import engines
from benchmarks.models.contenders import SHAPES
from staged.pytrees.frozen import contents
from staged.targets.program import Launch, Space


def _largest_live_set(lowering):
    first, last = {}, {}
    launches = [step for step in lowering.program.steps if isinstance(step, Launch)]
    for at, (launch, fused) in enumerate(zip(launches, lowering.launches, strict=True)):
        for var, place in zip(fused.buffers, launch.buffers, strict=True):
            if place.space is Space.ARENA and var not in lowering.guard.parts:
                last[var] = at
                first.setdefault(var, at)
    steps = range(len(launches))
    return max(sum(v.type.nbytes for v in first if first[v] <= at <= last[v]) for at in steps)


def memory(options):
    rows = []
    for name in options.models:
        model = staged.models.load(name)
        params = staged.freeze(model.params)
        row = {"Memory": name, "Snapshot, MB": sum(x.nbytes for x in contents(params).leaves) / 1e6}
        ratios = []
        for precision, shape in itertools.product(("float32", "float16"), SHAPES[name][::-1]):
            f = staged.compile(model.apply, precision=precision)
            lowering = f.lower(params, *engines.model_inputs(name, shape))._forms.lowering
            packed = set(lowering.prepare.outputs) - set(lowering.prepare.inputs)
            row[f"Packed in {precision}, MB"] = sum(var.type.nbytes for var in packed) / 1e6
            ratios.append(lowering.program.arena_bytes / _largest_live_set(lowering))
        rows.append({**row, "Arena over the largest live set, at worst": max(ratios)})
    return [rows]
