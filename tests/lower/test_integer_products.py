"""Products of bytes give NumPy's sums exactly, by each target's own instruction."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import strategies as st

import staged
import staged.numpy as snp
from staged import Target, nn
from staged.support import host
from tests.harness import (
    TARGETS,
    assert_same,
    check,
    given_on_target,
    interpreted,
    lowering_of,
    normal,
    on,
)
from tests.tools.test_export import run_bare
from tests.varying import check_varying, compilations

EACH_INSTRUCTION = on(
    "cpu", "avx2", "baseline", "vulkan", "minimum", "hexagon",
    long=["avx2-vnni", "neon-tiles", "avx512-tiles", "tiny-caches", "desktop", "mobile",
          "hvx-scalarised"],
)  # fmt: skip


def codes(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max + 1, shape, dtype)


def centred(x, zero):
    return x.astype(np.int32) - snp.asarray(zero).astype(np.int32)


def product(w, x, x_zero, w_zero):
    return centred(x, x_zero) @ centred(w, w_zero)


def works(f, *args):
    return [fused.kernel.summary() for fused in lowering_of(f.lower(*args)).launches]


def is_in_words(f, *args):
    return any(re.match(r"int[48] product", work) for work in works(f, *args))


@EACH_INSTRUCTION
def test_no_sum_saturates(target):
    def f(w, x):
        return snp.matmul(x, w, preferred_element_type=np.int32)

    f, x = staged.compile(f, target=target), np.full((5, 64), 255, np.uint8)
    w = staged.freeze(np.tile(np.int8([127, -128]), (64, 4)))
    assert_same(f(w, x), np.tile(np.int32([2072640, -2088960]), (5, 4)))


@EACH_INSTRUCTION
def test_padding_is_the_zero_point(target):
    def f(w, x, zero):
        return nn.conv(centred(x, zero), w.astype(np.int32), padding=1)

    f, w = staged.compile(f, target=target), staged.freeze(codes(np.int8, 8, 1, 3))
    args = w, np.full((1, 1, 3), 130, np.uint8), np.array(130, np.uint8)
    assert_same(f(*args), np.zeros((1, 8, 3), np.int32))
    assert is_in_words(f, *args)


BYTES = st.sampled_from([np.int8, np.uint8])


@EACH_INSTRUCTION
@given_on_target(
    st.sampled_from([1, 4, 5, 13, 50]), st.sampled_from([5, 8, 31, 100]),
    st.sampled_from([4, 17, 64, 130]), BYTES, BYTES, st.booleans(), st.booleans(), share=0.25,
)  # fmt: skip
def test_products_are_exact(target, rows, depth, columns, left, right, is_frozen, has_arrays):
    x, w = codes(left, 2, rows, depth), codes(right, depth, columns)
    zeros = codes(left, *(rows, 1)[: 2 * has_arrays]), codes(right, *[columns] * has_arrays)
    f, weight = staged.compile(product, target=target), staged.freeze if is_frozen else np.asarray
    args = weight(w), x, zeros[0], weight(zeros[1])
    assert_same(f(*args), product(w, x, *zeros))
    assert is_in_words(f, *args) == (is_frozen or rows > 1)


@EACH_INSTRUCTION
@given_on_target(
    st.sampled_from([1, 3, 8, 34]), st.sampled_from([1, 4, 20]), st.sampled_from([1, 3]),
    st.sampled_from([1, 2]), st.sampled_from([1, 2]), st.sampled_from([1, 2]), BYTES, BYTES,
    share=0.25,
)  # fmt: skip
def test_convolutions_are_exact(target, channels, each, groups, stride, gap, height, left, right):
    def f(w, x, x_zero, w_zero):
        options = {"stride": stride, "dilation": gap, "groups": groups, "padding": 1}
        return nn.conv(centred(x, x_zero), centred(w, w_zero), **options)

    x, w = codes(left, 2, groups * channels, 6, 7), codes(right, groups * each, channels, height, 3)
    zeros = codes(left), codes(right, groups * each, 1, 1, 1)
    assert_same(staged.compile(f, target=target)(staged.freeze(w), x, *zeros), f(w, x, *zeros))


@on("cpu", "baseline", "vulkan", long=["hvx-scalarised", "hexagon"])
@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 131), (np.int8, -7), (np.int8, 0)])
def test_rounding_to_a_code_is_exact_at_ties_and_at_the_ends(target, dtype, zero):
    def f(x, given):
        steps = [snp.rint(x / np.float32(scale)) for scale in (0.1, 0.0443318, 3, 7e-30)]
        return [(its + z).astype(dtype) for its in steps for z in (zero, given.astype(np.float32))]

    halves = np.arange(-600, 600) / 2
    ties = np.concatenate([np.float32(halves) * np.float32(scale) for scale in (0.1, 0.0443318, 3)])
    x = np.concatenate([ties, *(np.nextafter(ties, np.float32(end)) for end in (-9e9, 9e9))])
    x = np.append(x, np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, -0.0]))
    check(f, x, np.array(zero, dtype), target=target)


@on("cpu", "vulkan", "hexagon")
def test_an_argument_s_codes_are_read_where_they_lie(target):
    def f(w, x, zero):
        image = nn.conv(centred(x, zero), w.astype(np.int32), padding=1, layout="NHWC")
        return image, centred(x, zero) @ w[0, 0].astype(np.int32)

    w, unaligned = codes(np.int8, 3, 3, 8, 5), codes(np.uint8, 321)[1:].reshape(2, 4, 5, 8)
    for x in unaligned, unaligned.view(np.int8):
        zero = np.array(99, x.dtype)
        assert_same(staged.compile(f, target=target)(staged.freeze(w), x, zero), f(w, x, zero))


def test_a_zero_point_that_changes_along_the_depth_is_still_right():
    args = codes(np.int8, 16, 8), codes(np.uint8, 6, 16), codes(np.uint8, 16), codes(np.int8, 16, 1)
    assert_same(staged.compile(product)(*args), product(*args))


def test_sums_wrap_as_int32_does():
    x, w = np.full((4, 70_000), 255, np.uint8), np.full((70_000, 4), 255, np.uint8)
    zero = np.zeros((), np.uint8)
    assert_same(staged.compile(product)(staged.freeze(w), x, zero, zero), product(w, x, zero, zero))


@on("cpu", "vulkan", long=["avx2", "hexagon", "minimum"])
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_one_compilation_serves_every_size(target, precision):
    def f(w, x):
        image = nn.conv(x, w["filters"], padding=1, layout="NHWC")
        return image, x @ w["matrix"]

    w = staged.freeze({"filters": normal(3, 3, 40, 10), "matrix": normal(40, 21)})
    calls = [(w, normal(*shape, 40)) for shape in [(3, 9, 8), (1, 1, 1), (2, 5, 3), (0, 2, 2)]]
    shapes = None, "batch<=3, height<=9, width<=8, _"
    options = {"precision": precision, "target": target, "tolerance": 2e-6, "terms": 30}
    f = check_varying(f, shapes, calls, on_overflow="ignore", **options)
    assert compilations(f) <= 2


@on("cpu", "avx2", long=["vulkan", "hexagon"])
def test_the_depth_and_the_columns_may_vary(target):
    shapes = "k<=70, n<=40", "m<=9, k", None, None
    sizes = (9, 70, 40), (1, 1, 1), (5, 33, 17), (4, 4, 3)
    zeros = np.array(7, np.uint8), np.array(-3, np.int8)
    calls = [(codes(np.int8, k, n), codes(np.uint8, m, k), *zeros) for m, k, n in sizes]
    f = check_varying(product, shapes, calls, target=target)
    assert is_in_words(f, *calls[0])


def _layers(w, x):
    image = x[:, :36].reshape(1, 7, 4, 9)
    return x @ w, x[:1] @ w[:, :5], nn.conv(image, w[:36, :20].reshape(2, 2, 9, 20), layout="NHWC")


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize(
    ("features", "instruction"), [("neon", "mla"), ("neon-dotprod", "sdot"), ("neon-i8mm", "smmla")]
)
def test_arm_s_instructions_run_under_the_emulator(tmp_path, features, instruction, precision):
    target, w, x = Target.cpu(features=features), staged.freeze(normal(120, 40)), normal(7, 120)
    f = staged.compile(_layers, target=target, precision=precision)
    wanted = "sdot" if (instruction, precision) == ("smmla", "int4") else instruction
    assert re.search(rf"\b{wanted}\s+v\d+\.4s", f.lower(w, x).as_text("assembly"))
    actual = run_bare(target, staged.export(f, w, x, path=tmp_path / "model.o"), x, tmp_path)
    expected = interpreted(_layers, w, x, precision=precision)
    assert_same(actual, expected, 0 if precision == "int8" else 2e-6, terms=30)


def _inner_loop(text, instruction):
    return max(re.split(r"(?m)^\.LBB", text), key=lambda block: block.count(instruction))


@pytest.mark.parametrize(
    ("target", "instruction", "count"),
    [
        (Target.cpu(features="avx512-vnni"), "vpdpbusd", 24),
        (Target.cpu(features="avx2-vnni"), "{vex}\tvpdpbusd", 12),
        (Target.cpu(features="avx2"), "vpmaddwd", 12),
        (Target.cpu(features="neon-dotprod"), "sdot", 24),
        (Target.cpu(features="neon-i8mm"), "smmla", 24),
        (Target.hexagon(), "vrmpy", 16),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_tile_keeps_its_sums_in_registers(target, instruction, count):
    f = staged.compile(lambda w, x: x @ w, target=target, precision="int8")
    text = f.lower(staged.freeze(normal(512, 256)), normal(96, 512)).as_text("assembly")
    loop = re.split(r"(?m)^\s+(?:j\w+|b\.\w+|cbn?z)\s|:endloop0", _inner_loop(text, instruction))[0]
    assert loop.count(instruction) >= count
    assert not re.search(r"mm\d+, -?\d*\(%r[sb]p|str\s+q\d+, \[sp|vmem\(r(29|30)", loop), loop


@pytest.mark.skipif("avx512vnni" not in host.processor()[2], reason="The CPU test has AVX-VNNI.")
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_avx_vnni_s_tile_runs_in_its_avx512_encoding(precision):
    target = replace(TARGETS["cpu"], vector_bytes=32, registers=16)
    w, x = staged.freeze(normal(120, 40)), normal(7, 120)
    actual = staged.compile(_layers, target=target, precision=precision)(w, x)
    assert_same(actual, interpreted(_layers, w, x, precision=precision), 2e-6, terms=30)


@pytest.mark.parametrize("has_it", [True, False])
def test_vulkan_uses_the_integer_dot_product_only_where_the_device_has_it(has_it):
    target = Target.vulkan(integer_dot_product=has_it)
    f = staged.compile(lambda w, x: x @ w, target=target, precision="int8")
    text = f.lower(staged.freeze(normal(64, 16)), normal(8, 64)).as_text("spirv")
    assert ("OpSDot" in text) == has_it
