"""How long the search for a tolerance takes, and how much it widens."""

import time
import warnings
from importlib import resources

import numpy as np

import staged
from benchmarks.models.contenders import onnx_file
from benchmarks.support.arrays import relative_error
from staged.cli.images import read_image
from staged.errors import PrecisionWarning
from staged.precision.rule import decide

#: Those that come with scikit-image.
_PHOTOS = "chelsea.png", "astronaut.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"
_DETR_TOLERANCE = 2e-3


def _percent_wide(apply, args, policy):
    sites = decide(staged.compile(apply).trace(*args).graph, policy).sites
    return 100 * sum(x.flops for x in sites if not x.is_narrowed) / sum(x.flops for x in sites)


def _error(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return max(relative_error(np.float64(a), np.float64(b)) for a, b in pairs)


def _halving_berts_error():
    model = staged.models.load("bert")
    args = staged.freeze(model.params), *model.example_inputs()

    def error(precision):
        return _error([staged.compile(model.apply, precision=precision)(*args)], [expected])

    expected = staged.compile(model.apply)(*args)
    before, began = error("float16"), time.perf_counter()
    policy = staged.calibrate(model.apply, [args], tolerance=before / 2)
    return {
        "Calibrating to half the error": "bert",
        "Seconds": time.perf_counter() - began,
        "Error before": before,
        "Error after": error(policy),
        "FLOPs widened, %": _percent_wide(model.apply, args, policy),
    }


def _detr(options):
    """Each photo gets a new function, so that its call is checked."""
    model, bundled = staged.onnx.load(onnx_file(options, "detr")), staged.models.load("detr")
    params, their_params, rows = staged.freeze(model.params), staged.freeze(bundled.params), []
    wide, half = staged.compile(model.apply), {"precision": "float16", "on_overflow": "ignore"}
    narrow, by_hand = (staged.compile(its.apply, **half) for its in (model, bundled))
    for name in _PHOTOS:
        x = read_image(resources.files("skimage") / "data" / name)
        f = staged.compile(model.apply, precision="float16", tolerance=_DETR_TOLERANCE)
        expected, began = wide(params, x), time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=PrecisionWarning):
            found = f(params, x)
        rows.append(
            {
                f"DETR from ONNX, tolerance {_DETR_TOLERANCE:g}": name,
                "First call, s": time.perf_counter() - began,
                "Error before": _error(narrow(params, x), expected),
                "Error after": _error(found, expected),
                "FLOPs widened, %": _percent_wide(model.apply, (params, x), f.policy),
                "Bundled: error": _error(by_hand(their_params, x), expected),
                "Bundled: widened, %": _percent_wide(
                    bundled.apply, (their_params, x), by_hand.policy
                ),
            }
        )
    return rows


def calibration(options):
    return [[_halving_berts_error()], _detr(options)]
