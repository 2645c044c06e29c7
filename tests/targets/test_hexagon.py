"""Hexagon's code: its options, its helper routines, and the HVX code that cannot be run here."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged import Target, nn
from staged.errors import InternalError, TargetError
from staged.ir import dtypes
from staged.lower.llvm import hexagon
from staged.targets import machine_code
from staged.targets.target import HvxFloats
from tests.harness import (
    SUBNORMALS,
    assert_same,
    check,
    interpreted,
    loaded_program,
    normal,
    on,
    small_integers,
)
from tests.language.function_table import OURS, TABLE, evaluate
from tests.language.test_function_table import draw_arrays


def assembly(function, *args, **options):
    return staged.compile(function, **options).lower(*args).as_text("assembly")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "v66"}, "unknown Hexagon arch"),
        ({"arch": 68}, "unknown Hexagon arch"),
        ({"hvx": 128}, "unknown hvx"),
        ({"hvx": ""}, "unknown hvx"),
        ({"link_params": 1}, "neither True nor False"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(TargetError, match=message):
        Target.hexagon(**options)


@pytest.mark.parametrize("arch", ["v68", "v69", "v73"])
@pytest.mark.parametrize("hvx", [True, False])
def test_each_arch_runs(arch, hvx):
    def f(w, x, counts):
        return nn.softmax(x @ w), counts[1:] * counts[:-1]

    args = staged.freeze(normal(20, 40)), normal(5, 20), small_integers(70, dtype=np.int8)
    check(
        f, *args, target=Target.hexagon(arch, hvx=hvx), precision="float16", tolerance=1e-5, terms=4
    )


def test_integer_work_runs_on_hvx():
    f = staged.compile(lambda x: snp.maximum(x, 0) + 1, target="hexagon")
    x = small_integers(100, dtype=np.int32)
    assert_same(f(x), np.maximum(x, 0) + 1)
    as_called = staged.compile(f.__wrapped__, target=loaded_program(f, x).target)
    assert "int32x32" in as_called.lower(x).as_text("loops")


def test_link_params_reaches_nothing_but_the_link():
    def f(w, x):
        return x * (snp.float16(2) + snp.float16(1)) @ (w * snp.float16(0.5))

    w, x = small_integers(8, 8, dtype=np.float16), small_integers(3, 8, dtype=np.float16)
    targets = [
        kind(link_params=flag) for kind in (Target.hexagon, Target.cpu) for flag in (True, False)
    ]

    def run(target):
        lowered = staged.compile(f, target=target).lower(frozen := staged.freeze(w), x)
        assert_same(lowered.compile()(frozen, x), 3 * x @ (w / 2))
        return lowered.as_text("fold")

    with ThreadPoolExecutor(4) as threads:
        graphs = [*map(run, targets), *map(run, targets[::-1]), *threads.map(run, 2 * targets)]
    assert len(set(graphs)) == 1 and "literal(value=3.0)" in graphs[0]


def test_an_abort_in_llvm_is_an_error():
    text = 'define void @f() { call void asm sideeffect "nop", ""()\n ret void }'
    with pytest.raises(InternalError, match=r"LLVM (was ended|exited)(?s:.*)Inline asm"):
        machine_code.object_file(text, Target.hexagon())
    check(lambda x: x + 1, normal(3), target="hexagon")


def test_what_32_bit_addresses_cannot_reach():
    with pytest.raises(TargetError, match=r"Hexagon's limit is 2\^31"):
        staged.compile(lambda x: snp.full(2**29, x), target="hexagon")(1.0)
    with pytest.raises(TargetError, match="Hexagon's addresses allow"):
        staged.compile(lambda x: [snp.full(2**28, x + k) for k in range(2)], target="hexagon")(1.0)


@pytest.mark.parametrize(
    "dtype", [np.float32, np.float64, np.int32, np.uint32, np.int64, np.uint64]
)
def test_division_and_roots_are_numpy_s_bit_for_bit(dtype):
    random = np.random.default_rng(0)
    x, y = (np.frombuffer(random.bytes(4000 * dtype().itemsize), dtype).copy() for _ in range(2))
    if not dtypes.is_float(x.dtype):
        y >>= random.integers(0, 8 * x.itemsize, y.shape).astype(dtype)
        check(lambda x, y: (x // y, x % y), x, y, target="hexagon")
        return
    info = np.finfo(dtype)
    edges = [0, -0.0, 1, -3, np.inf, -np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    x[:100], y[:100] = (np.ravel(its) for its in np.meshgrid(edges, edges))
    x[100:900], y[100:500] = np.arange(800) * info.smallest_subnormal, 2
    with np.errstate(all="ignore"):
        expected = x / y, np.sqrt(x)
    actual = staged.compile(lambda x, y: (x / y, snp.sqrt(x)), target="hexagon")(x, y)
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(got, wanted)
        assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all()


@on("hexagon", "hvx-scalarised")
@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.float16, bool])
def test_parts_of_vectors_at_every_alignment(target, dtype):
    x = small_integers(131, 39).astype(np.int32).astype(dtype)
    check(lambda x: (snp.maximum(x[1:, 2:], x[:-1, :-2]), x.max(1)), x, target=target)


# HVX float


def inner_loops(text):
    """The packets of each hardware loop that multiplies float vectors."""
    loops = re.findall(r"^\.LBB\w+:\n((?:(?!^\.LBB).)*?:endloop0)", text, re.DOTALL | re.MULTILINE)
    return [loop for loop in loops if re.search(r"vmpy\(v\d+\.sf", loop)]


@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize("hvx", ["qfloat", "ieee"])
@pytest.mark.parametrize("arch", ["v68", "v73"])
def test_the_hvx_tile_keeps_to_registers(arch, hvx, precision):
    options = {"target": Target.hexagon(arch, hvx=hvx), "precision": precision}
    for f, x, w in (
        (snp.matmul, normal(48, 96), normal(96, 200)),
        (
            lambda x, w: nn.conv(x, w, padding=1, layout="NHWC"),
            normal(1, 28, 28, 128),
            normal(3, 3, 128, 128),
        ),
    ):
        text = assembly(f, x, staged.freeze(w), **options)
        loop = max(inner_loops(text), key=lambda loop: loop.count("vmpy"))
        assert 32 * loop.count("vmpy") >= 15 * loop.count("{")
        assert not re.search(r"r29|r30|call|vmemu", loop)
        assert ("qf32" in text) == (hvx == "qfloat") and ".hf" not in text


def _selections():
    for group in TABLE:
        for hvx, dtype in ("qfloat", "float32"), ("qfloat", "float16"), ("ieee", "int8"):
            is_quick = dtype == "float32" and group in ("padding", "reductions", "exponentials")
            yield pytest.param(group, hvx, dtype, marks=[] if is_quick else pytest.mark.long)


@pytest.mark.parametrize(("group", "hvx", "dtype"), list(_selections()))
def test_llvm_selects_hvx_code_for_every_function(group, hvx, dtype):
    arrays = draw_arrays((3, 37), np.int32 if group == "logic" else dtype, 0)

    def everything(given):
        results = []
        for text in TABLE[group]:
            try:
                results.append(evaluate(text, OURS, given))
            except (staged.errors.StagedError, ZeroDivisionError):
                assert dtype != "float32"
        return results

    text = assembly(everything, arrays, target=Target.hexagon(hvx=hvx))
    helpers = set(re.findall(r"call (__\w+|[a-z]+f?)\b(?!\d)", text))
    assert "vmem" in text or dtype != "float32"
    assert all(
        re.fullmatch(r"__hexagon_(u?div[sd]i3|divdf3|sqrtf|sqrtdf2)", name) for name in helpers
    )


def test_a_loop_that_llvm_cannot_pipeline_compiles():
    text = assembly(
        lambda x: x.mean(-1), np.ones((3, 37), np.int8), target=Target.hexagon(hvx="ieee")
    )
    assert re.search(r"\.sf = vadd", text)


@pytest.fixture
def qfloat(monkeypatch):
    """A target whose additions and products are an ulp off, and make nonsense of inf and NaN."""
    real = hexagon.vector_routines
    spoil = """
        %size{0} = and <32 x i32> %{0}, splat (i32 2147483647)
        %special{0} = icmp uge <32 x i32> %size{0}, splat (i32 2139095040)
        %after{0} = select <32 x i1> %special{0}, <32 x i32> splat (i32 1234567890), <32 x i32> %{1}
    """

    def routines(scalarised):
        text = real(scalarised)
        for name, operands in {"add": "xy", "sub": "xy", "mul": "xy", "fma": "xyz"}.items():
            start = text.index("  ret <32 x i32> %bits", text.index(f"@hvx_{name}("))
            results = ["odd", *(f"after{operand}" for operand in operands)]
            lines = [
                "%odd = or <32 x i32> %bits, splat (i32 1)",
                *map(spoil.format, operands, results),
            ]
            lines.append(f"ret <32 x i32> %{results[-1]} ;")
            text = text[:start] + "\n".join(lines) + text[start:]
        return text

    monkeypatch.setattr("staged.lower.backends.simd.vector_routines", routines)
    return replace(Target.hexagon(), floats=HvxFloats.SCALARISED)


def test_the_model_of_qfloat_is_in_force(qfloat):
    assert staged.compile(lambda x: x + x, target=qfloat)(np.ones(4, np.float32))[0] > 2


def test_masks_and_activations_need_no_infinity_in_qfloat(qfloat):
    def f(x, mask, keep):
        softmaxes = nn.softmax(x + mask), nn.softmax(snp.where(keep, x, -snp.inf))
        activations = (
            nn.gelu(x),
            nn.gelu(x, approximate=False),
            nn.sigmoid(x + mask),
            snp.exp(x + mask),
        )
        return softmaxes, activations, mask * x + 1, mask - mask + 1, snp.exp(mask - mask)

    x, keep = 4 * normal(5, 45), normal(5, 45, seed=1) > 0
    keep[0] = False
    args = x, np.where(keep, 0, -np.inf).astype(np.float32), keep
    (added, selected), *_ = check(f, *args, target=qfloat, tolerance=1e-5, terms=1)
    assert "hvx_add" in staged.compile(f, target=qfloat).lower(*args).as_text("loops")
    assert np.abs([added[1:][~keep[1:]], selected[1:][~keep[1:]]]).max() < 1e-37


@pytest.mark.parametrize("runs", ["as it is", "as qfloat"])
def test_silu_and_softmax_at_the_extremes(qfloat, runs):
    f = staged.compile(
        lambda x, y: (nn.silu(x), nn.softmax(y)),
        target=qfloat if runs == "as qfloat" else "hexagon",
    )
    actual = f(np.float32([-100, 0, 100]), np.float32([0, -np.inf]))
    assert_same(actual, (np.float32([0, 0, 100]), np.float32([1, 0])), 1e-6, terms=SUBNORMALS)


def test_what_needs_exact_arithmetic_stays_off_qfloat(qfloat):
    def f(x):
        return (
            snp.floor(x),
            snp.rint(x),
            x % 3,
            snp.log(x),
            x.astype(snp.float16),
            x.astype(snp.int8),
        )

    x = np.float32([0.5, 1.5, 2.5, 7, 1e-7, 3e-8, 100.25, 1])
    assert_same(staged.compile(f, target=qfloat)(x), staged.compile(f)(x))
    w = staged.freeze(normal(8, 40))
    layer = lambda x, w: nn.layer_norm(nn.relu(x @ w))  # noqa: E731
    actual = staged.compile(layer, target=qfloat, precision="float16")(normal(5, 8), w)
    assert_same(actual, interpreted(layer, normal(5, 8), w, precision="float16"), 1e-5, terms=1)
