"""Ops whose node cases leave much untried, and those of old opsets, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import staged
from tests.harness import assert_same, normal, on
from tests.onnx.onnx_models import loaded, matches, one_node, saved, with_onnxruntime

IMAGE = normal(2, 4, 7, 10)
ROIS = np.float32([[0, 0, 9, 6], [-9, -4, 30, 3], [2.5, 1.25, 2.75, 20], [4, 4, 4, 4]])
REGIONS = [IMAGE, ROIS, np.array([1, 0, 0, 1])]
BINS = {"output_height": 2, "output_width": 3, "given": 3}
STATISTICS = [normal(4, 7, 10, seed=n) ** 2 for n in range(4)]
CASES = [
    ("RoiAlign", REGIONS, {**BINS, "spatial_scale": 0.5, "opset": 10}),
    ("RoiAlign", REGIONS, {**BINS, "sampling_ratio": 2}),
    ("RoiAlign", REGIONS, {**BINS, "mode": "max"}),
    ("STFT", [normal(2, 100, 1), 7, normal(20)], {}),
    ("STFT", [normal(2, 100, 2), 9, None, 16], {"onesided": 0}),
    ("STFT", [normal(1, 50), 5, normal(20), 20], {}),
    ("DFT", [normal(2, 9, 5, 2), 7], {"axis": 2}),
    ("DFT", [normal(2, 9, 5, 1), 12, 1], {"onesided": 1, "opset": 20}),
    ("MelWeightMatrix", [40, 400, 16000, np.float32(20), np.float32(7600)], {}),
    ("Det", [normal(3, 5, 5)], {}),
    (
        "Col2Im",
        [normal(2, 12, 20), [7, 6], [2, 3]],
        {"strides": [2, 1], "pads": [1, 2, 1, 1], "dilations": [1, 2]},
    ),
    (
        "DeformConv",
        [IMAGE, normal(6, 2, 3, 2), normal(2, 24, 4, 8) * 3, normal(6), normal(2, 12, 4, 8)],
        {
            "group": 2,
            "offset_group": 2,
            "strides": [2, 1],
            "dilations": [1, 2],
            "pads": [1, 0, 1, 0],
            "opset": 19,
            "given": 3,
        },
    ),
    (
        "Conv",
        [IMAGE, normal(3, 4, 3, 3)],
        {"auto_pad": "SAME_UPPER", "strides": [2, 2], "opset": 7},
    ),
    (
        "ConvTranspose",
        [IMAGE, normal(4, 3, 3, 3)],
        {"auto_pad": "SAME_UPPER", "strides": [2, 2], "opset": 9},
    ),
    ("AveragePool", [IMAGE], {"kernel_shape": [3, 3], "pads": [1] * 4, "opset": 7}),
    ("MaxPool", [IMAGE], {"kernel_shape": [2, 3], "strides": [2, 2], "outputs": 2, "opset": 8}),
    ("BatchNormalization", [IMAGE, *STATISTICS], {"spatial": 0, "opset": 7}),
    ("BatchNormalization", [IMAGE, *(x[:, 0, 0] for x in STATISTICS)], {"opset": 8}),
    ("Clip", [IMAGE], {"min": 0.0, "opset": 9}),
    ("Clip", [IMAGE], {"min": -1.0, "max": 0.5, "opset": 10}),
    ("Pad", [IMAGE], {"pads": [0, 0, 1, -2, 0, 1, 3, 0], "value": 2.0, "opset": 9}),
    ("Pad", [IMAGE], {"pads": [0, 0, 1, 2, 0, 0, 3, 0], "mode": "reflect", "opset": 7}),
    ("Slice", [IMAGE], {"starts": [1, -4], "ends": [99, -1], "axes": [3, 2], "opset": 9}),
    ("TopK", [IMAGE], {"k": 3, "axis": 2, "outputs": 2, "opset": 9}),
    ("Softmax", [IMAGE], {"opset": 8}),
    ("Dropout", [IMAGE], {"ratio": 0.3, "opset": 7}),
    ("Scatter", [normal(3, 3), [[1, 0, 2]], normal(1, 3, seed=1)], {"opset": 9}),
    ("Upsample", [IMAGE], {"scales": [1.0, 1.0, 2.0, 1.5], "opset": 7}),
    *(
        (op, [IMAGE, np.float32([1, 1, *scales])], {"mode": mode, "opset": opset})
        for op, opset, scales in [("Upsample", 9, (2, 2.6)), ("Resize", 10, (0.6, 1.7))]
        for mode in ("nearest", "linear")
    ),
]


@on("cpu", long=["vulkan", "hexagon"])
@pytest.mark.parametrize(("op", "inputs", "options"), CASES, ids=[case[0] for case in CASES])
def test_one_op(tmp_path, target, op, inputs, options):
    matches(*one_node(tmp_path, op, inputs, **options), target=target, terms=30)


def test_a_scan_of_batches(tmp_path):
    text = """m (float[2, 3] start, float[2, 5, 3] x) => (last, y) {
        last, y = Scan ( , start, x) <num_scan_inputs = 1, directions = [1],
            body = b (float[3] s, float[3] row) => (float[3] t, float[3] out) {
                t = Sub(row, s)  out = Neg(t) }> }"""
    matches(saved(tmp_path, text, 8), [normal(2, 3), normal(2, 5, 3)])


def test_the_version_converter_would_change_a_result(tmp_path):
    """Why old opsets are in the table. If this fails, it may have come to serve."""
    text = "m (float[2, 4, 7, 10] x) => (float[2, 4, 7, 6] y) { y = Resize(x, s) }"
    path = saved(tmp_path, text, 10, s=np.float32([1, 1, 1, 0.6]))
    onnx.save(onnx.version_converter.convert_version(onnx.load(path), 11), tmp_path / "new.onnx")
    assert (
        abs(with_onnxruntime(path, IMAGE) - with_onnxruntime(tmp_path / "new.onnx", IMAGE)).max()
        > 0.1
    )


def test_the_phase_of_a_spectrum_is_pytorch_s(tmp_path):
    text = """m (float[3, 4, 1] signal) => (angle) {
        z = DFT(signal)  x = Gather <axis = 2> (z, re)  y = Gather <axis = 2> (z, im)
        ratio = Div(y, x)  half = Atan(ratio)  up = Add(half, pi)  down = Sub(half, pi)
        above = Greater(y, zero)  left = Less(x, zero)  turned = Where(above, up, down)
        angle = Where(left, turned, half) }"""
    model = loaded(tmp_path, text, zero=np.float32(0), pi=np.float32(np.pi), re=0, im=1)
    signal = np.float32([[0, 0, 0, 0], [-1, -1, -1, -1], [1, 5, 2, -3]])
    wanted = np.float32(np.angle(np.fft.fft(signal) + 0))
    assert_same(staged.compile(model.apply)({}, signal[..., None]), wanted, 1e-6)
