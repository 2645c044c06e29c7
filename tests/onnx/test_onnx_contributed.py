"""The ops of the domain `com.microsoft`, one by one, against ONNX Runtime or their definitions."""

import numpy as np
import pytest

import staged
from staged import nn
from staged.errors import UnsupportedError
from tests.harness import assert_same, on
from tests.onnx.onnx_models import matches, one_node, with_onnxruntime

on_each = on("cpu", long=["vulkan"])
_random = np.random.default_rng(0)


def real(*shape):
    return _random.standard_normal(shape, "f")


def codes(*shape, dtype=np.uint8):
    """Within 7 bits, since ONNX Runtime's sums of larger products can saturate."""
    return _random.integers(0, 128, shape).astype(dtype)


def quantised(*shape, scale=0.05):
    return [codes(*shape), np.float32(scale), np.uint8(60)]


X, IMAGE = real(2, 5, 32), real(2, 4, 6, 7)
# Its scale is in no simple ratio to the inputs', which would put many values exactly on a step.
RESULT = [np.float32(0.0413), np.uint8(100)]
KEYS = np.int32(np.arange(5) < [[5], [3]])
PROJECTION = [X, real(32, 96) / 6, real(96)]
ANGLES = [np.cos(turns := real(20, 8)), np.sin(turns)]
TABLES = [real(50, 32), real(9, 32), real(2, 32), real(32), real(32)]
IDS = [np.int32(codes(2, 5) % 50), np.int32(codes(2, 5) % 2)]
HEADS, GROUPS = {"num_heads": 2}, {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, "given": 7}


def grouped(rows, past, lasts, total, *others):
    caches = [real(len(lasts), 2, past, 16) for _ in range(2)]
    new = [real(len(lasts), rows, heads * 16) for heads in (4, 2, 2)]
    return [*new, *caches, np.int32(lasts), np.int32(total), *others]


FLOATS = [
    ("FusedConv", [IMAGE, real(3, 4, 3, 3), real(3)], {"activation": "Relu", "pads": [1] * 4}),
    (
        "FusedConv",
        [IMAGE, real(4, 2, 1, 1), None, IMAGE],
        {"activation": "Clip", "activation_params": [0.0, 1.5], "group": 2},
    ),
    (
        "FusedConv",
        [IMAGE, real(3, 4, 1, 1)],
        {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]},
    ),
    (
        "FusedGemm",
        [X[0], real(6, 32), real(6)],
        {"activation": "LeakyRelu", "activation_alpha": 0.2, "transB": 1},
    ),
    ("FusedMatMul", [X, real(2, 4, 32)], {"alpha": 0.5, "transB": 1}),
    (
        "FusedMatMul",
        [real(4, 2, 3, 5), real(4, 2, 3, 6)],
        {"transA": 1, "transBatchA": 1, "transBatchB": 1},
    ),
    ("Gelu", [X], {}),
    ("BiasGelu", [X, real(32)], {}),
    ("FastGelu", [X, real(32)], {}),
    ("QuickGelu", [X], {"alpha": 1.0}),
    ("SkipLayerNormalization", [X, real(5, 32), real(32), real(32), real(32)], {"outputs": [0, 3]}),
    (
        "SkipSimplifiedLayerNormalization",
        [X, real(2, 5, 32), real(32)],
        {"outputs": [0, 3], "epsilon": 0.1},
    ),
    ("EmbedLayerNormalization", [*IDS, *TABLES, KEYS], {"outputs": 3}),
    (
        "EmbedLayerNormalization",
        [IDS[0], None, *TABLES[:2], None, *TABLES[3:], None, np.int32([[8, 0, 1, 1, 4]])],
        {"outputs": 2},
    ),
    ("Attention", PROJECTION, HEADS),
    *(
        ("Attention", [*PROJECTION, mask], {**HEADS, "mask_filter_value": -3.0, "scale": 0.1})
        for mask in (KEYS, np.int32([5, 2]), np.int32([5, 4, 1, 0]), np.int32(real(2, 5, 5) > 0))
    ),
    (
        "Attention",
        [*PROJECTION, None, None, real(1, 2, 5, 5)],
        {**HEADS, "qkv_hidden_sizes": [24, 24, 48]},
    ),
    (
        "Attention",
        [*PROJECTION, np.ones((2, 8), "i"), real(2, 2, 2, 3, 16)],
        {**HEADS, "unidirectional": 1, "outputs": 2},
    ),
    ("MultiHeadAttention", [X, real(2, 7, 32), real(2, 7, 16), real(80), np.int32([7, 2])], HEADS),
    ("MultiHeadAttention", [X, *real(2, 2, 2, 7, 16), real(96)], HEADS),
    (
        "MultiHeadAttention",
        [X, X, -X, None, KEYS, real(2, 1, 5, 5)],
        {**HEADS, "unidirectional": 1},
    ),
    (
        "MultiHeadAttention",
        [X, X, -X, None, None, None, *real(2, 2, 2, 3, 16)],
        {**HEADS, "unidirectional": 1, "outputs": 3},
    ),
    ("RotaryEmbedding", [X, np.array([3]), *ANGLES], {}),
    (
        "RotaryEmbedding",
        [real(2, 3, 5, 16), np.int64(codes(2, 5) % 20), *ANGLES],
        {"interleaved": 1},
    ),
    (
        "RotaryEmbedding",
        [real(2, 5, 64), np.array([0]), *ANGLES],
        {"num_heads": 2, "rotary_embedding_dim": 16},
    ),
    ("GroupQueryAttention", grouped(5, 0, [4, 4], 5, *ANGLES), {**GROUPS, "do_rotary": 1}),
    (
        "GroupQueryAttention",
        grouped(1, 6, [6, 3], 7, *ANGLES),
        {**GROUPS, "do_rotary": 1, "rotary_interleaved": 1},
    ),
    (
        "GroupQueryAttention",
        grouped(3, 12, [6], 7),
        {**GROUPS, "local_window_size": 3, "scale": 0.3},
    ),
    ("GroupQueryAttention", grouped(3, 4, [6], 7), {**GROUPS, "softcap": 2.0, "smooth_softmax": 1}),
    (
        "GroupQueryAttention",
        grouped(3, 4, [6], 7, None, None, None, real(1, 4, 3, 7), real(4)),
        GROUPS,
    ),
    ("GroupQueryAttention", [real(1, 3, 128), None, None, *grouped(3, 4, [6], 7)[3:]], GROUPS),
    ("DynamicQuantizeMatMul", [X, codes(32, 6), abs(real(6)) / 99, codes(6), real(6)], {}),
    (
        "MatMulIntegerToFloat",
        [
            codes(2, 5, 32),
            codes(32, 6, dtype="b"),
            np.float32(0.01),
            abs(real(6)) / 9,
            np.uint8(60),
            None,
            real(6),
        ],
        {},
    ),
    (
        "QAttention",
        [
            codes(2, 5, 32),
            codes(32, 96),
            real(96),
            *np.float32([0.02, 0.004]),
            KEYS,
            np.uint8(60),
            np.uint8(64),
        ],
        HEADS,
    ),
    (
        "QEmbedLayerNormalization",
        [
            *IDS,
            *(codes(*x.shape) for x in TABLES),
            KEYS,
            *np.float32([0.1, 0.2, 0.3, 0.02, 0.01]),
            *codes(5),
        ],
        {"outputs": 2},
    ),
    ("DequantizeLinear", quantised(3, 4), {}),
]
CODES = [
    ("QuantizeLinear", [X, *RESULT], {}),
    ("QLinearAdd", [*quantised(3, 9), *quantised(9), *RESULT], {}),
    ("QLinearMul", [*quantised(3, 9), *quantised(3, 1), RESULT[0]], {}),
    ("QLinearSigmoid", [*quantised(3, 9), np.float32(1 / 256), np.uint8(0)], {}),
    ("QLinearLeakyRelu", [*quantised(3, 9), *RESULT], {"alpha": 0.3}),
    (
        "QLinearSoftmax",
        [*quantised(2, 3, 9), np.float32(1 / 256), np.uint8(0)],
        {"axis": 1, "opset_attribute": 13},
    ),
    (
        "QLinearConcat",
        [*RESULT, *quantised(2, 3), *quantised(2, 4, scale=0.02)],
        {"axis": 1, "given": 3},
    ),
    ("QLinearWhere", [real(3, 9) > 0, *quantised(3, 9), *quantised(9, scale=0.02), *RESULT], {}),
    (
        "QLinearAveragePool",
        [*quantised(2, 6, 7, 3), *RESULT],
        {"kernel_shape": [3, 2], "pads": [1] * 4, "channels_last": 1},
    ),
    ("QLinearGlobalAveragePool", [*quantised(2, 3, 6, 7), *RESULT], {}),
    (
        "QLinearConv",
        [*quantised(2, 6, 7, 4), *quantised(5, 4, 3, 3, scale=0.002), *RESULT],
        {"channels_last": 1},
    ),
    ("NhwcMaxPool", [codes(2, 6, 7, 4)], {"kernel_shape": [2, 2], "strides": [2, 2]}),
]


def each(cases):
    return pytest.mark.parametrize(("op", "inputs", "options"), cases, ids=[x[0] for x in cases])


def node(folder, op, inputs, **options):
    return one_node(folder, f"com.microsoft.{op}", inputs, **options)


def run(path, inputs, **options):
    model = staged.onnx.load(path)
    return staged.compile(model.apply, **options)(staged.freeze(model.params), *inputs)


@on_each
@each(FLOATS)
def test_an_op_that_gives_floats(tmp_path, target, op, inputs, options):
    matches(*node(tmp_path, op, inputs, **options), target=target, terms=8)


@on_each
@each(CODES)
def test_an_op_that_gives_codes(tmp_path, target, op, inputs, options):
    """A value that lies on a step may round either way."""
    path, given = node(tmp_path, op, inputs, **options)
    found, wanted = run(path, given, target=target), with_onnxruntime(path, *given)
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    assert abs(np.int32(found) - wanted).max() <= 1 and (found != wanted).mean() < 0.1


@on_each
def test_the_rms_norm_that_is_written_without_a_domain(tmp_path, target):
    matches(*one_node(tmp_path, "SimplifiedLayerNormalization", [X, real(32)]), target=target)


@on_each
@pytest.mark.parametrize("columns", [(2,), (2, 24)])
def test_a_quantised_lstm(tmp_path, target, columns):
    scaling = [np.full(columns, 0.003, "f"), np.zeros(columns, "b")] * 2
    weights = [codes(2, depth, 24, dtype="b") - 64 for depth in (32, 6)]
    inputs = [X, *weights, real(2, 48), None, *real(2, 2, 5, 6), None, *scaling]
    options = {"direction": "bidirectional", "hidden_size": 6, "outputs": 3}
    matches(*node(tmp_path, "DynamicQuantizeLSTM", inputs, **options), target=target)


def test_the_ops_that_onnx_runtime_lacks_on_the_cpu(tmp_path):
    def found(op, *inputs, **options):
        return run(*node(tmp_path, op, inputs, **options))

    def same(got, wanted):
        assert_same(got, np.asarray(wanted), 1e-5, terms=8)

    bias, w, image = real(32), real(32, 32), np.moveaxis(IMAGE, 1, -1)
    same(found("BiasAdd", X, bias, -X), np.broadcast_to(bias, X.shape))
    same(
        found("BiasSplitGelu", X, bias), (X + bias)[..., :16] * nn.gelu((X + bias)[..., 16:], False)
    )
    same(found("GemmFastGelu", X, w, bias), nn.gelu(X @ w + bias))
    same(found("BiasSoftmax", X, X[:, :1], axis=2, is_inner_broadcast=1), nn.softmax(X + X[:, :1]))
    same(found("BiasSoftmax", X, X[:1], axis=2, is_inner_broadcast=0), nn.softmax(X + X[:1]))
    filters, (scale, shift), skip = real(3, 2, 2, 4), real(2, 4), real(2, 4)
    wanted = nn.conv(IMAGE, np.moveaxis(filters, -1, 1))
    same(found("NhwcConv", image, filters), np.moveaxis(wanted, 1, -1))
    wanted = nn.group_norm(IMAGE + skip[..., None, None], 2, scale, shift)
    same(
        found("SkipGroupNorm", image, scale, shift, skip, groups=2, activation=0),
        np.moveaxis(wanted, 1, -1),
    )
    wanted = nn.silu(nn.group_norm(IMAGE, 2, scale, shift))
    same(found("GroupNorm", IMAGE, scale, shift, groups=2, activation=1, channels_last=0), wanted)
    packed = real(2, 5, 2, 3, 16)
    wanted = nn.dot_product_attention(*np.moveaxis(packed, 3, 0)).reshape(X.shape)
    same(found("MultiHeadAttention", packed, **HEADS), wanted)
    query, pair = packed[..., 0, :].reshape(X.shape), packed[..., 1:, :]
    same(found("MultiHeadAttention", query, pair, **HEADS), wanted)
    mean = found(
        "QLinearReduceMean",
        np.uint8([[60, 70], [0, 40]]),
        np.float32(0.04),
        np.uint8(60),
        np.float32(0.04),
        np.uint8(100),
        axes=[1],
        keepdims=0,
    )
    assert_same(mean, np.uint8([105, 60]))


def test_what_is_refused_is_named(tmp_path):
    with pytest.raises(UnsupportedError, match="attention with do_rotary"):
        run(*node(tmp_path, "Attention", PROJECTION, **HEADS, do_rotary=1))
