"""`staged run --compare`: how each output differs on a second target."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from staged.cli.job import Job
from staged.jit.platforms import as_target
from staged.precision.measuring import relative_error
from staged.support.tables import aligned
from staged.tools.profiling import what_runs


def compare(job: Job, name: str, results: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """The differences from the target of this name, as data and as text."""
    others = job.call_on(target := as_target(name))
    pairs = zip(results.items(), others, strict=True)
    found = [{"name": output, **_difference(ours, theirs)} for (output, ours), theirs in pairs]
    rows = [
        [x["name"], f"{x['relative_error']:.2g}", f"{x['largest']:.3g}", f"{x['differing']:,}"]
        if tuple(x["shape"]) == results[x["name"]].shape
        else [x["name"], "-", "-", f"its shape there is {x['shape']}"]
        for x in found
    ]
    heads = ["output", "relative L2", "largest", "elements that differ"]
    other = what_runs(target)
    text = f"Differences from {other}:\n{aligned([heads, *rows])}"
    return {"target": other, "outputs": found}, text


def _difference(ours: Any, theirs: Any) -> dict[str, Any]:
    """A NaN on one side only is an infinite difference, and so is a shape that data has changed."""
    error, largest, count = math.inf, math.inf, max(ours.size, theirs.size)
    if ours.shape == theirs.shape:
        with np.errstate(all="ignore"):
            differs = (ours != theirs) & ((ours == ours) | (theirs == theirs))
            wide = np.complex128 if ours.dtype.kind == "c" else np.float64
            gaps = abs(ours[differs].astype(wide) - theirs[differs].astype(wide))
        largest = float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))
        error, count = relative_error(ours, theirs) if largest < math.inf else error, len(gaps)
    return {
        "shape": list(theirs.shape),
        "relative_error": error,
        "largest": largest,
        "differing": count,
    }
