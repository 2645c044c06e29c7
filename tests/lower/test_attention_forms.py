"""Which ways of writing attention run as one launch, with no stored matrix of scores."""

from dataclasses import replace

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged import Target, nn
from staged.errors import RangeError
from staged.targets.gpu_profile import PROFILES, GpuProfile
from tests.harness import TARGETS, check, lowering_of, mostly_long, normal, on, small_integers
from tests.lower.bounds import check_lowered


def _exponentials(scores):
    return snp.exp(scores - scores.max(-1, keepdims=True))


def _explicit(q, k, v, bias):
    weights = _exponentials(q @ k.mT)
    return weights / weights.sum(-1, keepdims=True) @ v


def _normalised_last(q, k, v, bias):
    weights = _exponentials(q @ k.mT)
    return weights @ v / weights.sum(-1, keepdims=True)


def _einsum(q, k, v, bias):
    return snp.einsum("hts,hsd->htd", nn.softmax(snp.einsum("htd,hsd->hts", q, k)), v)


ONE_LAUNCH = {
    "softmax": lambda q, k, v, bias: nn.softmax(q @ k.mT / 4) @ v,
    "einsum": _einsum,
    "explicit": _explicit,
    "masked": lambda q, k, v, bias: nn.softmax(snp.where(bias > 0, q @ k.mT, -snp.inf)) @ v,
    "biased": lambda q, k, v, bias: nn.softmax(q @ k.mT + bias) @ v,
    "capped": lambda q, k, v, bias: nn.softmax(30 * snp.tanh(q @ k.mT / 30)) @ v,
    "dropped out": lambda q, k, v, bias: (nn.softmax(q @ k.mT) * bias) @ v,
    "heads share keys and values": lambda q, k, v, bias: nn.softmax(q @ k[0].T) @ v[0],
}
APART = {
    "normalised last": _normalised_last,
    "scores returned": lambda q, k, v, bias: (nn.softmax(scores := q @ k.mT) @ v, scores),
    "weights returned": lambda q, k, v, bias: ((weights := nn.softmax(q @ k.mT)) @ v, weights),
    "keys on the left": lambda q, k, v, bias: nn.softmax((k @ q.mT).mT) @ v,
    "values on the left": lambda q, k, v, bias: v.mT @ nn.softmax(q @ k.mT).mT,
    "normalised over queries": lambda q, k, v, bias: nn.softmax(q @ k.mT, axis=-2) @ v,
    "not normalised": lambda q, k, v, bias: nn.sigmoid(q @ k.mT) @ v,
    "no first product": lambda q, k, v, bias: nn.softmax((q[:, :, None] * k[:, None]).sum(-1)) @ v,
    "heads share only keys": lambda q, k, v, bias: nn.softmax(q @ k[0].T) @ v,
}


def is_one_launch(function, queries=40, keys=24, width=16, target="cpu"):
    shapes = (queries, width), (keys, width), (keys, width), (queries, keys)
    args = [np.zeros((2, *shape), np.float32) for shape in shapes]
    return "rows from start" in staged.compile(function, target=target).lower(*args).as_text()


@pytest.mark.parametrize("form", [*ONE_LAUNCH, *APART])
def test_forms(form):
    assert is_one_launch({**ONE_LAUNCH, **APART}[form]) == (form in ONE_LAUNCH)


@pytest.mark.parametrize(
    ("size", "inside", "outside"), [("queries", 4, 3), ("keys", 16384, 16385), ("width", 256, 257)]
)
def test_sizes(size, inside, outside):
    assert is_one_launch(ONE_LAUNCH["softmax"], **{size: inside})
    assert not is_one_launch(ONE_LAUNCH["softmax"], **{size: outside})


def test_a_few_queries_read_many_keys_in_place():
    assert is_one_launch(ONE_LAUNCH["softmax"], queries=9, keys=129)
    assert is_one_launch(ONE_LAUNCH["softmax"], queries=8, keys=128)
    assert not is_one_launch(ONE_LAUNCH["softmax"], queries=8, keys=129)


def test_the_launch_must_fit_in_the_bindings():
    target = replace(Target.vulkan(), profile=GpuProfile().masked(PROFILES["minimum"]))
    assert is_one_launch(ONE_LAUNCH["softmax"], target=target)
    assert not is_one_launch(ONE_LAUNCH["biased"], target=target)


# On a GPU

OTHER_ROWS = {
    "squares": lambda q, k, v, bias: (s := (q @ k.mT) ** 2) / s.sum(-1, keepdims=True) @ v,
    "normalised": lambda q, k, v, bias: nn.layer_norm(q @ k.mT + bias) @ v,
}


@pytest.mark.each_driver
@pytest.mark.parametrize("form", mostly_long([*ONE_LAUNCH, *OTHER_ROWS], "masked", "normalised"))
@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_gpu_goes_through_the_keys_in_tiles(form, precision):
    function, target = {**ONE_LAUNCH, **OTHER_ROWS}[form], TARGETS["desktop"]
    q, k, v = (small_integers(2, *shape) / 4 for shape in ((37, 21), (139, 21), (139, 70)))
    bias = normal(2, 37, 139)
    bias[0, 3, :130], bias[1, 5] = -1, -1  # Whole tiles are masked, and a whole row.
    tolerance = 2e-3 if precision else 2e-5
    check(function, q, k, v, bias, target=target, precision=precision, tolerance=tolerance, terms=9)
    lowered = staged.compile(function, target=target, precision=precision).lower(q, k, v, bias)
    assert "rows from start" in lowered.as_text()
    check_lowered(lowered)


@on("desktop", "mobile", "minimum")
@pytest.mark.parametrize("length", [64, 2048])
def test_a_gpu_s_shared_memory_does_not_grow_with_the_keys(target, length):
    x = np.zeros((1, length, 2, 64), np.float32)
    lowered = staged.compile(nn.dot_product_attention, target=target).lower(x, x, x)
    fused = max(lowering_of(lowered).functions, key=lambda function: function.shared_bytes)
    assert "rows from start" in lowered.as_text()
    assert fused.workgroup >= 128 and fused.shared_bytes <= 16384


def test_the_guard_sees_a_gpu_s_weights_and_not_their_padding():
    def scaled(q, k, v, factor):
        return (nn.softmax(q @ k.mT) * factor) @ v

    f = staged.compile(scaled, target=TARGETS["desktop"], precision="float16", on_overflow="raise")
    q, k = np.full((8, 16), -3, np.float32), np.ones((70, 16), np.float32)
    np.testing.assert_allclose(f(q, k, k, 1.0), 1, 1e-3)
    with pytest.raises(RangeError):
        f(q, k, k, 1e-6)
