"""Quantised files run on their own integers, in the kernels that `precision="int8"` uses."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import staged
from staged.errors import UnsupportedError
from tests.harness import assert_same, lowering_of, normal, on, relative_error
from tests.lower.test_integer_products import codes, works
from tests.onnx.onnx_models import proto, saved, with_onnxruntime


def compiled(path, **options):
    model = staged.onnx.load(path)
    return staged.compile(model.apply, **options), staged.freeze(model.params)


def integer_products(f, *args):
    return [work.split()[0] for work in works(f, *args) if "product" in work]


def blocks(folder, b, scales, zeros=None, depth=None, bits=4, **attributes):
    """A file of one MatMulNBits, whose codes `b` are [columns, blocks, block size]."""

    def packed(x):
        each = 8 // bits
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % each)])
        return np.uint8((x.reshape(*x.shape[:-1], -1, each) << np.arange(0, 8, bits)).sum(-1))

    columns, count, size = b.shape
    depth, weights = depth or count * size, {"b": packed(b), "scales": np.float32(scales).ravel()}
    if zeros is not None:
        weights["zeros"] = zeros if zeros.dtype.kind == "f" else packed(zeros).ravel()
    attributes.update(K=depth, N=columns, bits=bits, block_size=size)
    text = f"""blocks (float[rows, {depth}] a) => (float[rows, {columns}] y) {{
        y = com.microsoft.MatMulNBits <{", ".join(f"{k} = {v}" for k, v in attributes.items())}>
            (a, {", ".join(weights)})
    }}"""
    model = proto(text, **weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, path := folder / "model.onnx")
    return path


@on("cpu", "avx2", "vulkan", "minimum", "hexagon")
def test_a_last_block_that_is_not_full(tmp_path, target):
    path = blocks(tmp_path, np.full((4, 2, 32), 9), [[1, 0.5]] * 4, np.full((4, 2), 8), depth=40)
    f, params = compiled(path, target=target)
    for rows in (1, 3):
        assert_same(f(params, np.ones((rows, 40), np.float32)), np.full((rows, 4), 36, np.float32))


@on("cpu", long=["avx2", "baseline", "vulkan", "minimum", "hexagon"])
@pytest.mark.parametrize(
    ("bits", "size", "zeros"),
    [(4, 32, "packed"), (4, 16, None), (8, 64, "packed"), (2, 32, "packed"), (4, 32, "float")],
)
def test_blocks_have_float32_s_accuracy_and_stay_small(tmp_path, target, bits, size, zeros):
    """With 3 blocks a row, each row's packed zero points start on a new byte."""
    b, scales, x = codes(np.uint8, 37, 3, size) >> 8 - bits, normal(37, 3), normal(5, 3 * size)
    points = {"packed": codes(np.uint8, 37, 3) >> 8 - bits, "float": normal(37, 3) + 8}.get(zeros)
    f, params = compiled(path := blocks(tmp_path, b, scales, points, bits=bits), target=target)
    weights = (b - np.float64(2 ** (bits - 1) if points is None else points[..., None])) * scales[
        ..., None
    ]
    assert relative_error(f(params, x), x @ weights.reshape(37, -1).T) < 1e-6
    assert relative_error(f(params, x), with_onnxruntime(path, x)) < 1e-5
    if zeros != "float":
        assert integer_products(f, params, x) == [f"int{max(bits, 4)}"]


def test_the_other_operand_is_rounded_only_as_far_as_the_file_or_the_precision_allows(tmp_path):
    b, scales, x = codes(np.uint8, 64, 8, 32) >> 4, normal(64, 8), normal(5, 256)
    expected = x @ ((b - 8.0) * scales[..., None]).reshape(64, -1).T

    def error(level, precision):
        f, params = compiled(blocks(tmp_path, b, scales, accuracy_level=level), precision=precision)
        assert (
            sum(v.type.nbytes for v in lowering_of(f.lower(params, x)).prepare.outputs)
            < b.size * 0.7
        )
        return relative_error(f(params, x), expected)

    assert error(0, None) < 1e-6 < error(0, "float16") < 3e-4 < error(4, None) < 1e-2
    assert error(4, None) == error(0, "int8") == error(0, "int4")
    assert error(4, staged.Policy(None, sites={"MatMulNBits_0/matmul:0": "never"})) < 1e-6


def test_blocks_have_derivatives_and_run_eagerly(tmp_path):
    b, scales, x = codes(np.uint8, 8, 2, 16) >> 4, normal(8, 2), normal(3, 32)
    model = staged.onnx.load(blocks(tmp_path, b, scales))
    weights = np.float32((b - 8.0) * scales[..., None]).reshape(8, -1)
    assert_same(model.apply(model.params, x), x @ weights.T, 1e-5, terms=10)
    slope = staged.grad(lambda x: model.apply(model.params, x).sum())(x)
    assert_same(slope, np.tile(weights.sum(0), (3, 1)), 1e-5, terms=10)


@pytest.mark.parametrize("kind", ["INT4", "UINT4", "INT8"])
@pytest.mark.parametrize("block_size", [0, 16])
def test_weights_alone_are_dequantised(tmp_path, kind, block_size):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind))
    w = codes(np.uint8 if kind == "UINT4" else np.int8, 41, 9) >> 4 * ("4" in kind)
    scale, x = normal(*(3, 9)[not block_size :]), normal(2, 41)
    text = f"""weights (float[2, 41] x) => (float[2, 9] y) {{
        real = DequantizeLinear <axis = {int(not block_size)}, block_size = {block_size}> (w, scale)
        y = MatMul(x, real)
    }}"""
    f, params = compiled(saved(tmp_path, text, 21, w=w.astype(dtype), scale=scale))
    spread = np.repeat(scale, 16, 0)[:41] if block_size else scale
    assert relative_error(f(params, x), x @ (w * np.float64(spread))) < 1e-6
    assert integer_products(f, params, x) == [f"int{kind[-1]}"]


def test_4_bit_tensors_are_refused_where_they_are_not_weights(tmp_path):
    text = """rounds (float[2] x) => (float[2] y) {
        q = QuantizeLinear(x, s, z)
        y = DequantizeLinear(q, s, z)
    }"""
    zero = np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4))
    with pytest.raises(UnsupportedError, match="int4"):
        staged.onnx.load(saved(tmp_path, text, 21, s=np.float32(1), z=zero))


_NETWORK = """network (float[batch, 8, 6, 6] x) => (float[batch, 30] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
    b = Relu(a)
    c = Conv <pads = [1, 1, 1, 1], group = 48> (b, w2)
    d = Add(b, c)
    e = GlobalAveragePool(d)
    f = Flatten(e)
    g = Gemm <transB = 1> (f, w3, b1)
    y = MatMul(g, w4)
}"""


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, x):
        self._feeds = iter([{"x": x}])

    def get_next(self):
        return next(self._feeds, None)


@on("cpu", long=["avx2", "vulkan", "hexagon"])
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
@pytest.mark.parametrize("per_channel", [True, False])
def test_what_onnx_runtime_s_quantiser_writes(tmp_path, target, form, per_channel):
    """With weights of 7 bits, since ONNX Runtime's own sums saturate on AVX2."""
    shapes = {"w1": (48, 8, 3, 3), "b1": (48,), "w2": (48, 1, 3, 3), "w3": (48, 48), "w4": (48, 30)}
    source = saved(tmp_path, _NETWORK, **{k: normal(*v) / 4 for k, v in shapes.items()})
    x, path = normal(4, 8, 6, 6), tmp_path / "quantised.onnx"
    options = {"per_channel": per_channel, "reduce_range": True}
    if form == "dynamic":
        quantization.quantize_dynamic(
            source, path, weight_type=quantization.QuantType.QUInt8, **options
        )
    else:
        options["activation_type"] = quantization.QuantType["QUInt8" if per_channel else "QInt8"]
        options["quant_format"] = quantization.QuantFormat[form]
        quantization.quantize_static(source, path, _Samples(x), **options)
    f, params = compiled(path, target=target)
    expected = with_onnxruntime(path, x)
    # Where a sum rounds the other way, a result moves by one of its 255 steps.
    assert np.abs(f(params, x) - expected).max() <= 1.01 * np.ptp(expected) / 255
    assert integer_products(f, params, x) == ["int8"] * 3
