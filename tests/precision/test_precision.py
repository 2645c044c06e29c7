"""The precision rule. Inputs are within float16's range wherever they are narrowed."""

import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import staged
import staged.numpy as snp
from staged import Policy, nn
from staged.ir import dtypes
from staged.ir.primitive import Kind
from staged.ir.structure import Structure
from staged.passes.inline import inline
from staged.precision.narrowing import Narrowing
from staged.precision.rule import decide
from tests.harness import (
    EXAMPLES,
    NARROW_FLOATS,
    assert_same,
    given_on_target,
    normal,
    on,
    on_each_target,
    on_the_quicker_targets,
    relative_error,
)
from tests.lower.test_random_programs import STEPS, Program
from tests.transformer import block, block_params


def in_float16(function, *args, target):
    args = [np.asarray(arg, np.float32) for arg in args]
    return staged.compile(function, target=target, precision="float16")(*args)


def written_out_layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / snp.sqrt(snp.einsum("...i,...i", centred, centred)[..., None] / x.shape[-1])


def iou(a, b):
    overlap = snp.prod(snp.minimum(a[2:], b[2:]) - snp.maximum(a[:2], b[:2]))
    return overlap / (snp.prod(a[2:] - a[:2]) + snp.prod(b[2:] - b[:2]) - overlap)


ALTERNATING = np.tile([500, -500], 384)
CASES = {
    "masked softmax": (
        lambda x, keep: nn.softmax(x + (1 - keep) * -1e9),
        [[1, 2, 3, 4], [1, 1, 0, 0]],
        [0.26894142, 0.73105858, 0, 0],
    ),
    "tiny epsilon": (lambda x: nn.layer_norm(x, epsilon=1e-12), [np.zeros(8)], np.zeros(8)),
    "large variance": (nn.layer_norm, [ALTERNATING], ALTERNATING / 500),
    "written out": (written_out_layer_norm, [ALTERNATING], ALTERNATING / 500),
    "outlier": (lambda x: nn.rms_norm(x)[:2], [[1e4, *[1] * 1023]], [31.999836, 0.0031999836]),
    "large sum": (snp.matmul, [np.full((1, 1024), 8), np.full((1024, 4), 8.125)], [[66560] * 4]),
    "many ones": (snp.matmul, [np.ones((1, 4096)), np.ones((4096, 1))], [[4096]]),
    "positions": (
        lambda one: snp.cos(snp.arange(4096.0)[:, None] @ one)[2049],
        [np.ones((1, 1))],
        [np.cos(2049)],
    ),
    "areas": (iou, [[0, 0, 300, 300], [10, 10, 310, 310]], 84100 / 95900),
    "pooling": (lambda x: nn.avg_pool(x, 256), [np.ones((1, 1, 256, 256))], [[[[1]]]]),
    "cut off first": (lambda x, w: nn.relu(x) @ w, [[[-1e5, 2]], np.ones((2, 4))], [[2] * 4]),
}


@on_each_target
@pytest.mark.parametrize("name", CASES)
def test_what_float16_would_spoil_stays_in_float32(target, name):
    function, args, expected = CASES[name]
    assert_same(in_float16(function, *args, target=target), np.float32(expected), tolerance=1e-6)


@on_each_target
def test_operands_are_really_narrowed(target):
    x = np.full((4, 8), 1 + 2.0**-12)
    assert_same(in_float16(snp.matmul, x, x.T, target=target), np.full((4, 4), 8, np.float32))


@on_each_target
@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=dtypes.name)
def test_narrow_arrays_accumulate_in_float32(target, dtype):
    f = staged.compile(lambda x: (x.sum(1), x @ x.T, x.mean()), target=target)
    expected = np.full(4, 4096, dtype), np.full((4, 4), 4096, dtype), np.ones((), dtype)
    assert_same(f(np.ones((4, 4096), dtype)), expected)


def ruled(graph, policy):
    return Narrowing().graph(decide(graph, policy).graph)


def test_only_operands_of_contractions_are_narrow():
    graph = staged.compile(block).trace(block_params(16, 2), normal(1, 5, 16)).graph
    for node in ruled(graph, Policy()).nodes:
        narrow = [var.type.dtype == dtypes.FLOAT16 for var in node.inputs]
        assert all(narrow) if node.primitive.kind is Kind.CONTRACTION else not any(narrow)


MODES = st.sampled_from(["always", "follow", "never"])
POLICIES = st.builds(
    Policy,
    st.sampled_from(["float16", "bfloat16"]),
    ops=st.dictionaries(st.sampled_from(["matmul", "conv", "elementwise", "reduction"]), MODES),
)


@settings(max_examples=EXAMPLES // 2)
@given(st.lists(st.sampled_from(STEPS), min_size=3, max_size=8), st.integers(0, 2**32), POLICIES)
def test_the_rule_commutes_with_inlining_and_is_idempotent(steps, seed, policy):
    def f(x):
        return [nn.softmax(nn.layer_norm(y)) for y in Program(seed).run([nn.gelu(x)], steps)]

    x = normal(2, 3, 4)
    graph = staged.compile(f).trace(x).graph
    once = Structure.of(ruled(graph, policy))
    assert Structure.of(ruled(inline(graph), policy)) == once
    assert Structure.of(ruled(decide(graph, policy).graph, policy)) == once

    option = staged.compile(f, precision=policy).lower(x)
    transformed = staged.mixed_precision(f, policy)
    assert str(transformed.trace(x)) == option.as_text("precision")
    for g in transformed, staged.mixed_precision(transformed, policy):
        assert str(staged.compile(g).lower(x).graph) == str(option.graph)


@on_the_quicker_targets
@given_on_target(POLICIES, st.integers(2, 800), st.sampled_from([0.01, 1, 500]), share=1 / 3)
def test_a_built_in_and_a_written_out_norm_agree(target, policy, width, scale):
    def by_hand(x):
        centred = x - x.mean(-1, keepdims=True)
        return centred / snp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)

    x = normal(3, width) * np.float32(scale)
    functions = [
        staged.compile(norm, target=target, precision=policy) for norm in (nn.layer_norm, by_hand)
    ]
    narrowed = policy.ops.get("elementwise") == "always"
    for f in functions:
        assert_same(f(x), np.float32(by_hand(np.float64(x))), 2e-2 if narrowed else 1e-4, terms=1)
        statistics = re.findall(r": (\w+)\[.*= (?:reduce_sum|sqrt)", str(f.lower(x).graph))
        assert statistics == ["float32"] * 3


@on_the_quicker_targets
@given_on_target(
    st.sampled_from(NARROW_FLOATS),
    st.sampled_from([2, 7, 64, 1000, 20000]),
    st.integers(0, 99),
    st.booleans(),
    share=1 / 2,
)
def test_the_error_is_within_a_bound_from_the_length(target, dtype, depth, seed, positive):
    x, w = normal(5, depth, seed=seed), normal(depth, 6, seed=seed + 1)
    x, w = (np.abs(a) + 1 if positive else a + np.sign(a) for a in (x, w))
    actual = staged.compile(snp.matmul, target=target, precision=dtype.name)(x, w)
    # Two roundings for each product, and then one in float32 for each term of the sum.
    unit = float(ml_dtypes.finfo(dtype).eps) / 2
    bound = (1 + unit) ** 2 * (1 + 2.0**-24) ** (depth + 1) - 1
    x, w = np.float64(x), np.float64(w)
    assert (np.abs(actual - x @ w) <= bound * (np.abs(x) @ np.abs(w))).all()


@on_each_target
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_float64_is_computed_as_float32_and_returned_as_float64(target, precision):
    f = staged.compile(lambda x: nn.softmax(x)[0] + x[1] * 0.1, target=target, precision=precision)
    x = np.array([0, 1 + 2.0**-40])
    assert_same(f(x), np.float64(f(np.float32(x))))


def test_a_compiled_function_keeps_its_precision_inside_another():
    inner = staged.compile(lambda x: x @ x.T, precision="float16")
    x = np.full((4, 8), 1 + 2.0**-12, np.float32)
    narrow, wide = staged.compile(lambda x: (inner(x), x @ x.T))(x)
    assert (narrow == 8).all() and (wide > 8).all()


@on("cpu", long=["vulkan", "hexagon"])
@pytest.mark.parametrize(
    ("precision", "bound"), [(None, 5e-5), ("float16", 5e-3), ("bfloat16", 3e-2)]
)
def test_a_transformer_block_matches_jax(target, precision, bound):
    import jax

    params, x = block_params(96, 3), normal(2, 45, 96)
    expected = block(params, x, jax.numpy, jax.nn)
    f = staged.compile(block, target=target, precision=precision)
    assert relative_error(f(staged.freeze(params), x), expected) < bound
    assert len(f.lower(staged.freeze(params), x).kernels) <= 14
