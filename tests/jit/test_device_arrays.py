"""`device_put`, `results="device"`, and what a `DeviceArray` can do."""

import gc
import operator
import pickle

import numpy as np
import pytest

import staged
from staged import DeviceArray, Target, nn
from staged.errors import ArgumentError, DTypeError, StagedError
from staged.runtime.vulkan import system
from tests.harness import BFLOAT16, TARGETS, assert_same, normal, on, small_integers

everywhere = on("cpu", "vulkan", "desktop", long=["minimum", "hexagon"])


@everywhere
def test_a_tree_goes_to_the_device_and_back(target):
    x, frozen = normal(3, 5), staged.freeze(normal(2))
    arrays = [x.T, x[:0], x > 0, x.astype(BFLOAT16), np.int8(-3)]
    put = staged.device_put({"a": arrays, "n": (1, 2.5), "rest": ["relu", None, frozen]}, target)
    expected, x[:] = [np.array(array) for array in arrays], 0
    assert {type(leaf) for leaf in (*put["a"], *put["n"])} == {DeviceArray}
    assert_same(list(map(np.asarray, put["a"])), expected)
    assert_same(list(map(np.asarray, put["n"])), [np.int32(1), np.float32(2.5)])
    assert put["rest"] == ["relu", None, frozen]
    assert staged.device_put(put, target)["n"][0] is put["n"][0]


@everywhere
@pytest.mark.parametrize("shapes", [None, "auto"])
def test_results_stay_and_do_not_change_under_later_calls(target, shapes):
    w = staged.freeze(small_integers(6, 7))
    first = staged.compile(
        lambda x: (x @ w, x[:0], x),
        target=target,
        precision="float16",
        shapes=shapes,
        results="device",
    )
    second = staged.compile(lambda y, z: y.sum(1) + z.sum(1), target=target, shapes=shapes)
    inputs = [small_integers(rows, 6, seed=at) for at, rows in enumerate((5, 5, 3, 9, 6, 5))]
    for x, (y, empty, same) in zip(inputs, list(map(first, inputs)), strict=True):
        assert (type(y), y.shape, empty.shape) == (DeviceArray, (len(x), 7), (0, 6))
        assert_same(np.asarray(y), x @ np.asarray(w))
        assert_same(second(y, same), (x @ np.asarray(w)).sum(1) + x.sum(1))


@pytest.mark.parametrize("staging", [False, True])
@pytest.mark.parametrize("size", [16, 2**21])
def test_a_chain_neither_copies_nor_records(spy, staging, size):
    target = Target.vulkan(staging=staging)
    f = staged.compile(operator.add, target=target, results="device")
    g = staged.compile(lambda x: x * 2, target=target, results="device")
    x, step = staged.device_put((np.zeros(size, np.float32), np.ones(size, np.float32)), target)
    np.asarray(step)
    copies = spy("CmdCopyBuffer")
    for _ in range(4):
        x = g(f(x, step))
    calls = spy("QueueSubmit", "AllocateMemory", "BeginCommandBuffer")
    for _ in range(4):
        x = g(f(x, step))
    assert not copies and [name for name, *_ in calls] == ["QueueSubmit"] * 8
    assert (x == 2**9 - 2).all()


def test_a_function_does_not_keep_its_arguments_memory():
    f, device = staged.compile(lambda x: x[0], target="vulkan"), system.open_device()
    f(staged.device_put(normal(2**21), "vulkan"))
    gc.collect()
    before = device.bytes_in_use, len(device.blocks)
    for seed in range(3):
        assert f(staged.device_put(x := normal(2**21, seed=seed), "vulkan")) == x[0]
    assert (device.bytes_in_use, len(device.blocks)) == before


@everywhere
def test_an_array_may_be_donated_and_read_in_one_call(target):
    f = staged.compile(
        lambda a, b: (a + b[::-1], b[::-1] * 2), target=target, donate_argnums=0, results="device"
    )
    expected, x = small_integers(300), staged.device_put(small_integers(300), target)
    for _ in range(2):
        old, (x, doubled) = x, f(x, x)
        assert_same(np.asarray(doubled), expected[::-1] * 2)
        assert_same(np.asarray(x), expected := expected + expected[::-1])
    for use in float, operator.neg, lambda old: staged.device_put(old, target):
        with pytest.raises(ArgumentError, match="was donated"):
            use(old)
    assert_same(np.asarray(f(doubled, x)[1]), expected[::-1] * 2)


@everywhere
def test_an_alarm_still_gives_the_right_result(target):
    w = staged.freeze(small_integers(4, 4))
    f = staged.compile(lambda x: x @ w, target=target, precision="float16", results="device")
    f(small_integers(2, 4))
    with pytest.warns(Warning, match="float16"):
        result = f(staged.device_put(large := small_integers(2, 4) * 2**20, target))
    assert type(result) is DeviceArray
    assert_same(np.asarray(result), large @ np.asarray(w))


def test_an_array_on_another_device_is_copied():
    for source, target in ("cpu", "vulkan"), ("vulkan", "cpu"):
        x = staged.device_put(normal(4), TARGETS[source])
        assert_same(staged.compile(nn.relu, target=target)(x), np.maximum(normal(4), 0))
        assert_same(np.asarray(staged.device_put(x, target)), np.asarray(x))


def test_it_reads_as_a_numpy_array():
    x, other = small_integers(3, 3, dtype=np.int32), small_integers(3, 3, dtype=np.int32) % 3 + 1
    put, scalar = staged.device_put((x, 2.5), "vulkan")
    for name in "add", "sub", "mul", "matmul", "truediv", "mod", "pow", "xor", "eq", "lt", "iadd":
        function = getattr(operator, name)
        assert_same(function(put, other), function(x.copy(), other))
    assert_same(
        (1 - put, -put, abs(put), put[1:, 0], list(put)), (1 - x, -x, abs(x), x[1:, 0], [*x])
    )
    assert (len(put), put.size, float(scalar), int(scalar), f"{scalar:.2f}") == (
        3,
        9,
        2.5,
        2,
        "2.50",
    )
    assert scalar and not staged.device_put(0) and put in {put}
    assert_same(pickle.loads(pickle.dumps(put)), x)
    with pytest.raises(TypeError, match="no axes"):
        len(scalar)


def test_a_function_may_close_over_one_or_differentiate_at_one():
    w = staged.device_put(normal(3), "vulkan")
    f = staged.compile(lambda x: w * x + x * w, target="vulkan")
    for _ in range(2):
        assert_same(f(normal(3)), 2 * normal(3) ** 2)
    assert_same(staged.grad(lambda x: f(x).sum())(w), 2 * normal(3))
    assert_same(np.asarray(staged.freeze(w)), normal(3))


def test_inside_a_trace_nothing_moves():
    inner = staged.compile(lambda x: staged.device_put(x, "vulkan") + 1, results="device")
    assert_same(staged.compile(lambda x: inner(x) * 2)(normal(3)), (normal(3) + 1) * 2)


def test_bad_input():
    with pytest.raises(StagedError, match=r"results.*'gpu'"):
        staged.compile(abs, results="gpu")
    with pytest.raises(StagedError, match="unknown target"):
        staged.device_put(1.0, "tpu")
    with pytest.raises(DTypeError, match=r"the tree\['x'\] is a set"):
        staged.device_put({"x": {1}})
