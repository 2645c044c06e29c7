"""The ops of opsets 7 to 10 that later ones changed, and not merely extended.

Every other row of the table serves those opsets as it is. onnx's version converter would change
which elements `Resize` keeps where it shrinks, and refuses `BatchNormalization` with `spatial=0`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

import staged.numpy as snp
from staged.errors import UnsupportedError
from staged.frontend import Array
from staged.onnx._ops.control import scan_op
from staged.onnx._ops.norms import batch_norm
from staged.onnx._ops.resampling import resize
from staged.onnx._ops.shapes import pad
from staged.onnx._table import choice, op
from staged.transforms.control_flow import scan

_LARGEST = float(np.finfo(np.float32).max)

op("Clip-6", moves=[0])(lambda x, min=-_LARGEST, max=_LARGEST: snp.clip(x, min, max))


@op("Pad-2", moves=[0])
def _pad(x: Array, pads: list[int], value: float = 0.0, mode: str = "constant") -> Array:
    return pad(x, pads, snp.asarray(value, x.dtype), mode=mode)


@op("Upsample", static=[1], moves=[0])
@op("Resize-10", static=[1], moves=[0])
def _resize(x: Array, scales: list[float], mode: str = "nearest") -> Array:
    mode = choice("mode", mode, {"nearest": "nearest", "linear": "linear", "bilinear": "linear"})
    # As in ONNX Runtime, the nearest element is the next one where an axis shrinks.
    for rounding, its in ("ceil", np.minimum(scales, 1)), ("floor", np.maximum(scales, 1)):
        options: Any = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        x = resize(x, None, its.tolist(), mode=mode, **options)
    return x


@op("BatchNormalization-7", widens=True, passes_to=batch_norm)
def _batch_norm(x: Array, *others: Array, spatial: int = 1, **options: Any) -> tuple[Array, ...]:
    if spatial:
        return batch_norm(x, *others, **options)
    (y,) = batch_norm(snp.reshape(x, (x.shape[0], -1)), *map(snp.ravel, others), **options)
    return (snp.reshape(y, x.shape),)


@op("Scan-8")
def _scan_of_batches(
    lengths: Array, *inputs: Array, body: Any, num_scan_inputs: int, directions: Any = ()
) -> tuple[Array, ...]:
    if lengths is not None:
        raise UnsupportedError("Scan with sequence_lens is not supported")
    options = {"num_scan_inputs": num_scan_inputs, "scan_input_directions": directions}
    return tuple(scan(lambda _, its: (None, scan_op(*its, body=body, **options)), None, inputs)[1])
