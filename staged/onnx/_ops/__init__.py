"""ONNX's ops, a file for each family. Importing this fills the table."""

from staged.onnx._ops import (  # noqa: F401
    contributed,
    control,
    convolution,
    elementwise,
    indexing,
    norms,
    pooling,
    products,
    quantization,
    random,
    recurrent,
    reductions,
    regions,
    resampling,
    selection,
    sequences,
    shapes,
    signals,
    superseded,
    suppression,
)
