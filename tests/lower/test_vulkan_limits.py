"""Code keeps to a device's profile. Lavapipe forgives too much, so the shaders are inspected.

What drivers get wrong in arithmetic is in test_numerics.py.
"""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import strategies as st

import staged
import staged.numpy as snp
from staged import Target, nn
from staged.errors import TargetError
from tests.harness import (
    BFLOAT16,
    PROFILES,
    SUBNORMALS,
    TARGETS,
    assert_same,
    check,
    dtypes_on,
    given_on_target,
    normal,
    on,
    shaders,
    small_integers,
)
from tests.transformer import block, block_params

on_each_profile = on("vulkan", *PROFILES)


def spirv(function, *args, **options):
    return staged.compile(function, **options).lower(*args).as_text("spirv")


def test_a_mask_grants_nothing(device):
    target = Target.vulkan(bindings=2**40, offset_alignment=1, cooperative_matrices=True)
    assert (
        staged.compile(lambda: 0, target=target).lower().target.profile == device.physical.profile
    )


@pytest.mark.parametrize("precision", [None, "float16", "bfloat16"])
def test_the_minimum_profile_asks_for_nothing_optional(precision):
    def f(params, table, ids):
        x = block(params, table[ids])
        return x, snp.sin(x[0]) ** x[1], x > 0, (ids // 3).astype(snp.int8), snp.sort(x)

    args = block_params(32, 2), normal(50, 32), np.arange(42).reshape(2, 21)
    options = {"target": TARGETS["minimum"], "precision": precision}
    text = spirv(f, *args, **options)
    assert set(re.findall(r"OpCapability (\w+)", text)) == {"Shader"} and "OpExtension" not in text
    assert max(map(int, re.findall(r"LocalSize (\d+)", text))) <= 128
    assert max(len(shader.bindings) for shader in shaders(staged.compile(f, **options), *args)) == 4


@on_each_profile
def test_odd_narrow_and_boolean_shapes(target):
    def f(halves, a, b, flags, bytes, seven):
        return halves + 1, a + b, ~flags, bytes * bytes[::-1], seven[1:] - seven[:-1]

    args = normal(5, 3, dtype=np.float16), normal(1, 1, 3, 3) > 0, normal(4, 1, 1, 3) > 0
    args += normal(7) > 0, small_integers(7, dtype=np.int8), normal(7, dtype=np.float16)
    check(f, *args, target=target)
    if target.platform == "vulkan":
        strides = re.findall(r"ArrayStride (\d+)", spirv(f, *args, target=target))
        assert {int(stride) for stride in strides} <= {1, 2, 4, 8, 16}


@on("vulkan", "minimum")
@given_on_target(st.integers(2, 23), st.integers(0, 5), st.sampled_from([np.float16, BFLOAT16]))
def test_16_bit_floats_are_loaded_as_vectors_at_any_shape(target, width, start, dtype):
    def f(x):
        return x[:, start:].astype(snp.float32)

    x = normal(3, width + start).astype(dtype)
    check(f, x, target=target)
    loops = staged.compile(f, target=target).lower(x).as_text("loops")
    loaded = re.findall(r": (\w+) = b0\[", loops)
    fours = {"vulkan": ("uint32x2", "uint64"), "opencl": ("float32x4", "uint32x4")}
    whole = sum(name in fours[target.platform] for name in loaded)
    assert whole and len(loaded) - whole <= 1  # A lone last one.


@on("minimum")
@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.float16, bool])
def test_neighbours_in_a_word_are_updated_side_by_side(target, dtype):
    x, rows = small_integers(9, 67).astype(np.int32).astype(dtype), np.int32([3, 0, 3, 8])
    check(lambda x, rows: x.at[rows].max(x[4:8]).T, x, rows, target=target)


@on_each_profile
def test_temporaries_of_two_types_share_arena_space(target):
    def f(x):
        order = snp.argsort(x).reshape(6, 8)
        return snp.argsort(snp.sort(order.astype(snp.float32)).reshape(8, 6)) * 2

    check(f, normal(8, 6), target=target)


@on("vulkan", "minimum")
def test_activations_saturate(target):
    f = staged.compile(lambda x: (nn.gelu(x[:2]), nn.silu(x[2:])), target=target)
    actual = f(np.float32([-13.24, 20.62, -100, 0, 100]))
    assert_same(
        actual, (np.float32([0, 20.62]), np.float32([0, 0, 100])), tolerance=1e-7, terms=SUBNORMALS
    )


def test_a_large_launch_folds_its_grid():
    x = np.arange(52000 * 384, dtype=np.float32).reshape(52000, 384)
    f = staged.compile(lambda x: x + 1, target="vulkan")
    (shader,) = shaders(f, x)
    assert max(shader.groups) <= 65535 and shader.groups[1] > 1
    np.testing.assert_array_equal(f(x), x + 1)


@pytest.mark.parametrize(
    "limits",
    [
        {"workgroup_count": 7},
        {"workgroup_size": 1},
        {"workgroup_size": 100},
        {"shared_bytes": 0},
        {"subgroup_operations": False, "subgroup_size": 4},
    ],
    ids=str,
)
def test_workgroups_keep_to_their_limits(limits):
    def f(x, w):
        y = x @ w
        return y - y.max(1, keepdims=True), snp.sort(x), x.sum(0), x[0] @ w

    target, args = Target.vulkan(profile="desktop", **limits), (small_integers(70, 64),)
    args += (staged.freeze(small_integers(64, 600)),)
    check(f, *args, target=target)
    text = spirv(f, *args, target=target)
    assert max(map(int, re.findall(r"LocalSize (\d+)", text))) <= limits.get("workgroup_size", 256)
    assert "ControlBarrier" not in text or "shared_bytes" not in limits
    assert "GroupNonUniform" not in text or "subgroup_operations" not in limits
    groups = [shader.groups for shader in shaders(staged.compile(f, target=target), *args)]
    assert np.max(groups) <= limits.get("workgroup_count", 65535)


@pytest.mark.parametrize("bindings", [4, 8])
def test_kernels_are_split_to_fit_the_bindings(bindings):
    def f(parts):
        total = sum(a * b for a, b in zip(parts[:16], parts[16:], strict=True))
        return snp.concatenate(parts), total, sum(parts[:9], parts[0] @ parts[1])

    parts = [small_integers(8, 8, seed=seed) for seed in range(32)]
    options = {"target": Target.vulkan(bindings=bindings), "precision": "float16"}
    check(f, parts, **options)
    assert max(len(s.bindings) for s in shaders(staged.compile(f, **options), parts)) == bindings


@pytest.mark.parametrize("width", [24, 23])
@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize("profile", [None, "mobile"])
def test_a_tensor_larger_than_one_binding_is_split(width, precision, profile):
    target = Target.vulkan(profile=profile, binding_bytes=2100)
    args = small_integers(70, width), np.int64([0, 69, 21, 22, 43, 5])

    def f(table, positions):
        return table[positions] @ table.T, table + 1, table.at[positions].add(2)

    check(f, *args, target=target, precision=precision)
    found = shaders(staged.compile(f, target=target, precision=precision), *args)
    assert max(len(binding.span) for shader in found for binding in shader.bindings) == 2048


@on("mobile", "minimum")
def test_token_ids_need_no_int64(target):
    def f(table, ids):
        return table[ids], ids * 3 - 1, (ids != 0).sum(), table.at[ids].add(1)

    check(f, normal(9, 8), np.int64([0, 8, -1, 2**32, 2**32 + 3, -(2**40), 5]), target=target)


@on("minimum-with-float64")
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_64_bit_integers_in_pairs_of_words(target, dtype):
    random = np.random.default_rng(0)
    x, y = (random.integers(0, 2**64, 4001, np.uint64).view(dtype) for _ in range(2))
    x, y = (its >> random.integers(0, 64, its.shape).astype(dtype) for its in (x, y))
    x[:40] = (2**24 + 1 << np.arange(40, dtype=dtype)) + np.arange(40, dtype=dtype) % 3 - 1

    def f(x, y):
        floats = [x.astype(to) for to in dtypes_on(target, [snp.float32, snp.float64])]
        exact = x * y, x // y, x % y, x - y, x << (y & 63), x >> (y & 63), x <= y, x.sum(), x.max()
        return exact, floats, [(its / 3).astype(dtype) for its in floats[1:]]

    check(f, x, y, target=target)


@pytest.mark.parametrize(
    ("limits", "x", "message"),
    [
        ({"float64": False}, normal(4, dtype=np.float64), "feature shaderFloat64"),
        ({"bindings": 4, "binding_bytes": 256}, normal(300), "6 bindings of up to 256 bytes"),
        ({"workgroup_count": 1}, normal(500, 4), "workgroups along an axis"),
        ({"loop_iterations": 10}, normal(1001), "loop iterations"),
    ],
)
def test_what_a_device_cannot_do_is_refused_by_name(device, limits, x, message):
    target = replace(Target.vulkan(), profile=replace(device.physical.profile, **limits))
    with pytest.raises(TargetError, match=f"{message}(?s:.*)snp.max"):
        staged.compile(lambda x: snp.max(x, -1), target=target)(x)


@on_each_profile
def test_a_dot_product_of_a_million_elements(target):
    """Mesa 22.3 silently ends an invocation's loops after 65,535 iterations."""
    x = np.ones(1_000_000, np.float32)
    assert staged.compile(snp.dot, target=target)(x, x) == 1_000_000
