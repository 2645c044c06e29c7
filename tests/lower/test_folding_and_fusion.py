"""What folding and fusion must never change, and what they must achieve."""

import re

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged import nn
from staged.ir.index import volume
from tests.harness import (
    TARGETS,
    assert_same,
    check,
    lowering_of,
    normal,
    on_each_target,
    on_the_quicker_targets,
    small_integers,
)

nan, inf = np.nan, np.inf


def run(function, *args, target):
    return staged.compile(function, target=target)(*args)


def lowering(function, *args, target="cpu", precision=None, on_overflow="widen"):
    f = staged.compile(function, target=target, precision=precision, on_overflow=on_overflow)
    return lowering_of(f.lower(*args))


def reasons(function, *args, **options):
    return [list(fused.reasons.values()) for fused in lowering(function, *args, **options).launches]


@pytest.mark.parametrize("order", [("cpu", "vulkan", "hexagon"), ("hexagon", "vulkan", "cpu")])
def test_float16_scalars_fold_alike_for_every_target(order):
    def f(x):
        return x * (snp.asarray(np.float16(2)) + np.float16(1))

    x = normal(5)
    graphs = set()
    for target in order:
        compiled = staged.compile(f, target=target)
        assert_same(compiled(x), 3 * x)
        graphs.add(str(compiled.lower(x).graph))
    (graph,) = graphs
    assert "literal(value=3.0)" in graph and "add" not in graph


@on_each_target
def test_constants_fold_in_their_own_dtype(target):
    def f(integer, number):
        return (integer + 1) // 2, (number + 1) - number

    values = np.int32(2**31 - 1), np.float32(2**24)
    expected = np.int32(-1073741824), np.float32(0)
    assert_same(run(f, *values, target=target), expected)
    assert_same(run(lambda: f(*map(snp.asarray, values)), target=target), expected)


@on_each_target
def test_a_filled_array_is_never_a_constant(target):
    def f(x):
        return x + snp.full((4096, 4096), 0.5) * snp.exp(snp.zeros((4096, 4096)))

    x = normal(4096)
    program = lowering(f, x, target=target).program
    assert (program.weights, program.arena_bytes) == ((), 0)
    assert_same(run(f, x, target=target), np.broadcast_to(x + np.float32(0.5), (4096, 4096)))


@on_each_target
def test_a_large_closed_over_array_is_not_folded(target, monkeypatch):
    zeros = np.zeros((200000, 10, 10), np.float32)
    f = staged.compile(lambda x: x + snp.sum(zeros), target=target)
    with monkeypatch.context() as patch:
        patch.setattr(staged.ir.primitive.Primitive, "run", None)  # Compiling evaluates nothing.
        compiled = f.lower(np.float32(2)).compile()
    assert len(compiled.as_text()) < 10_000
    assert_same(compiled(np.float32(2)), np.float32(2))


@on_each_target
def test_a_round_trip_through_float16_is_kept(target):
    def f(x):
        return snp.asarray(x).astype(snp.float16).astype(snp.float32)

    values, expected = [1.0001, 2049, 70000], np.float32([1, 2048, inf])
    assert_same(run(f, np.float32(values), target=target), expected)
    assert_same(run(lambda: f(values), target=target), expected)


@on_each_target
def test_a_value_used_twice_has_one_rounding(target):
    x = np.float32([1.1, 2.2, 3.3])
    assert_same(run(lambda x: nn.softmax(x * 1e10), x, target=target), np.float32([0, 0, 1]))


@on_each_target
def test_nan_wins_comparisons(target):
    pair = np.float32([nan, 1]), np.float32([1, nan])
    assert_same(run(snp.maximum, *pair, target=target), np.float32([nan, nan]))
    assert_same(run(snp.argmax, np.float32([2, nan, 7]), target=target), np.int32(1))
    rows = np.where(np.eye(37), nan, 1).astype(np.float32)
    assert np.isnan(run(lambda x: [x.max(1), x.min(0)], rows, target=target)).all()


@on_each_target
def test_multiplying_by_zero_keeps_nan(target):
    x, expected = np.float32([inf, nan, 1]), np.float32([nan, nan, 0])
    assert_same(run(lambda x: x * 0, x, target=target), expected)
    assert_same(run(lambda x, zero: x * zero, x, 0, target=target), expected)
    assert_same(run(lambda x: x * (x > inf), x, target=target), expected)


@on_each_target
def test_a_costly_value_is_not_recomputed_under_a_broadcast(target):
    def f(v, m):
        return snp.tanh(snp.exp(v))[:, None] * m

    v, m = normal(1024), normal(1024, 1024)
    kernels = [fused.kernel for fused in lowering(f, v, m, target=target).launches]
    evaluations = [volume(k.axes + k.inner) for k in kernels for e in k.exprs if e.op == "tanh"]
    assert evaluations == [1024]
    check(f, v, m, target=target, tolerance=1e-6)


def smooth(x, rounds):
    for _ in range(rounds):
        x = (x + snp.roll(x, 1)) / 2
    return x


@on_each_target
def test_repeated_reuse_gives_code_linear_in_its_rounds(target):
    x = normal(100)

    def size(rounds):
        launches = lowering(lambda x: smooth(x, rounds), x, target=target).launches
        return sum(len(fused.kernel.exprs) for fused in launches)

    assert size(128) <= 2.1 * size(64) <= 2.1 * 64 * 20
    check(lambda x: smooth(x, 64), x, target=target)


@on_the_quicker_targets
def test_long_chains_and_wide_sums_stay_within_limits(target):
    def f(arrays):
        x = sum(arrays)
        for step in range(1500):
            x = -x.T + step % 3
        return x, snp.concatenate(arrays)

    check(f, [small_integers(3, 3, seed=seed) for seed in range(70)], target=target)


@pytest.mark.parametrize("nodes", [4000, pytest.param(20_000, marks=pytest.mark.long)])
def test_a_very_long_graph_compiles(nodes):
    def f(x):
        for step in range(nodes // 4):
            x = snp.maximum(x * 0.5 + step, x)
        return x

    x = normal(16)
    assert len(staged.compile(f).trace(x).graph.nodes) >= nodes
    check(f, x, target="cpu")


@on_the_quicker_targets
def test_reshapes_between_transposes_do_not_blow_up(target):
    def f(x):
        for step in range(40):
            x = x.reshape([(6, 35), (10, 21), (14, 15)][step % 3]).T
        return x

    check(f, normal(210), target=target)


@pytest.mark.parametrize("function", [nn.softmax, nn.log_softmax, nn.layer_norm, nn.rms_norm])
def test_norms_are_one_kernel(function):
    assert reasons(function, normal(8, 100)) == [["result"]]


def test_a_written_out_layer_norm_is_one_kernel():
    def f(x):
        return (x - x.mean(-1, keepdims=True)) / snp.sqrt(x.var(-1, keepdims=True) + 1e-5)

    assert reasons(f, normal(8, 100)) == [["result"]]


def test_softmax_computes_each_exponential_once_on_the_cpu():
    loops = staged.compile(nn.softmax).lower(normal(8, 64)).as_text("loops")
    assert loops.count("1.442695") == 1


def test_an_epilogue_takes_bias_activation_residual_and_head_split():
    def f(params, x):
        return (nn.gelu(x @ params["w"] + params["b"]) + x).reshape(6, 4, 8).transpose(1, 0, 2)

    params = staged.freeze({"w": normal(32, 32), "b": normal(32)})
    assert reasons(f, params, normal(6, 32)) == [["result"]]


def test_a_tensor_that_feeds_only_contractions_is_stored_narrow():
    def f(filters, x):
        return nn.conv(nn.relu(nn.conv(x, filters, padding=1)), filters, padding=1)

    def stored(found):
        return [str(var.type.dtype) for fused in found.launches for var in fused.reasons]

    args = staged.freeze(normal(16, 16, 3, 3)), normal(1, 16, 8, 8)
    found = lowering(f, *args, precision="float16", on_overflow="ignore")
    assert stored(found) == ["float16", "float16", "float32"]
    assert [str(type.dtype) for type in found.program.weights] == ["float16"]
    assert stored(lowering(f, *args, precision="float16")) == ["int32", *stored(found), "int32"]


def test_equal_layers_share_a_kernel_and_the_arena():
    def f(weights, x):
        for w in weights:
            x = nn.relu(x @ w)
        return x

    weights = staged.freeze([normal(64, 64, seed=seed) for seed in range(12)])
    found = lowering(f, weights, normal(16, 64))
    assert (len(found.launches), len(found.functions)) == (12, 1)
    assert found.program.arena_bytes == 2 * 16 * 64 * 4


def test_each_stored_tensor_says_why():
    def f(x, w):
        return snp.exp(x[0])[:, None] * (snp.tanh(x) @ w).sum(0)

    text = staged.compile(f, target=TARGETS["cpu"]).lower(normal(8, 8), normal(8, 8)).as_text()
    assert set(re.findall(r"stored: (.*)", text)) == {
        "operand of a contraction",
        "packed for a contraction",
        "read after the epilogue",
        "a reduction that is not read once per row",
        "costly and reused",
        "result",
    }
