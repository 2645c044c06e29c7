"""Ways to judge a result against its reference. Each returns a status, and a detail to show."""

import numpy as np

from benchmarks.support.arrays import relative_error
from benchmarks.support.contest import TOLERANCES
from benchmarks.targets.gpu.records import Status

_PROMISED_ULP = 4
_SHOWN = 3
_SMALLEST_NORMAL = np.finfo(np.float32).tiny


def _examples(is_bad, found, expected, inputs):
    examples = []
    for at in map(tuple, np.argwhere(is_bad)[:_SHOWN].tolist()):
        given = ", ".join(str(x[at]) for x in inputs if np.shape(x) == is_bad.shape)
        examples.append(f"{list(at)}{given and f' of {given}'} is {found[at]}, not {expected[at]}")
    return f"{is_bad.sum():,} of {is_bad.size:,} values: {'; '.join(examples)}"


def _is_same(found, expected):
    return (found == expected) | (np.isnan(found) & np.isnan(expected))


def exactly(found, expected, inputs):
    is_bad = ~_is_same(found, expected)
    if is_bad.any():
        return Status.WRONG, _examples(is_bad, found, expected, inputs)
    return Status.RIGHT, ""


def within(precision):
    """By the relative L2 error that the project allows in that precision."""

    def judge(found, expected, inputs):
        error, tolerance = relative_error(found, expected), TOLERANCES[precision]
        if error <= tolerance:
            return Status.RIGHT, f"{error:.1e}"
        typical = np.sqrt(np.mean(np.square(expected)))
        is_bad = ~(np.abs(found - expected) <= tolerance * typical)
        examples = _examples(is_bad, found, expected, ())
        return Status.WRONG, f"error {error:.1e}, above {tolerance:.0e}, in {examples}"

    return judge


def in_ulp(found, expected, inputs):
    """For float32 results, and a reference in float64. A subnormal result may be flushed to 0."""
    rounded = expected.astype(np.float32)
    is_flushed = (np.abs(expected) < _SMALLEST_NORMAL) & (found == 0)
    distance = np.where(_is_same(found, rounded) | is_flushed, 0, np.abs(found - expected))
    ulp = np.where(distance == 0, 0, distance / np.spacing(np.abs(rounded)))
    is_beyond = ~(ulp <= _PROMISED_ULP)
    if not is_beyond.any():
        return Status.RIGHT, f"{ulp.max():.1f} ulp"
    # Division and square root have the device's accuracy, and other functions are built on them.
    is_bad = is_beyond & ~(distance / np.abs(expected) <= TOLERANCES["float32"])
    if is_bad.any():
        return Status.WRONG, _examples(is_bad, found, rounded, inputs)
    return Status.DIFFERS, f"{ulp.max():.1f} ulp, {_examples(is_beyond, found, rounded, inputs)}"


def leniently(judge):
    """For what a device is allowed to get wrong, which is still worth knowing."""

    def lenient(*arguments):
        status, detail = judge(*arguments)
        return Status.DIFFERS if status is Status.WRONG else status, detail

    return lenient
