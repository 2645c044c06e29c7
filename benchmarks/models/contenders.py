"""The whole models that are measured, and the contenders that run them."""

import subprocess
import sys
from pathlib import Path

from benchmarks.models import engines
from benchmarks.support.contest import TOLERANCES, Contender

#: The usual shape, an odd one, and a batch of 8.
_EXPORTER = Path(__file__).with_name("export_onnx.py")
SHAPES = {
    "resnet50": [(1, 3, 224, 224), (3, 3, 200, 312), (8, 3, 224, 224)],
    "bert": [(1, 128), (3, 45), (8, 128)],
    "minilm": [(1, 128), (3, 45), (8, 128)],
    "gpt2": [(1, 64), (3, 45), (8, 64)],
    "detr": [(1, 3, 480, 640), (3, 3, 200, 312), (8, 3, 224, 224)],
}


def ours(name, shape, precision, threads, *more):
    return Contender(
        engines.with_staged, (name, shape, precision, *more), threads, TOLERANCES[precision]
    )


def onnx_file(options, name, script=_EXPORTER):
    if not (path := options.onnx / f"{name}.onnx").exists():
        options.onnx.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, script, options.onnx, name], check=True)
    return path


def onnxruntime(options, name, shape, threads):
    return Contender(
        engines.with_onnxruntime, (name, shape, onnx_file(options, name), threads), threads
    )


def openvino(options, name, shape, precision="f32", tolerance=TOLERANCES["float32"]):
    arguments = name, shape, onnx_file(options, name), options.threads, precision
    return Contender(engines.with_openvino, arguments, options.threads, tolerance)
