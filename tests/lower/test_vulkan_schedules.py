"""Each of Vulkan's schedules is chosen where it should be, and is right. And tuning."""

from dataclasses import replace

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged import Target, nn
from staged.errors import InternalError
from staged.ir import dtypes
from staged.jit import tuning
from staged.lower.schedules.gpu import choice
from staged.targets.gpu_profile import GpuProfile, Style
from tests.harness import TARGETS, check, lowering_of, mostly_long, normal, on, shaders
from tests.harness import small_integers as integers
from tests.lower.bounds import check_lowered

pytestmark = pytest.mark.each_driver


def loops(function, *args, **options):
    return staged.compile(function, **options).lower(*args).as_text("loops")


def _with_infinity(x):
    """It must meet no padding, which would make it NaN."""
    x = np.abs(x) + 1
    x.flat[-2] = np.inf
    return x


def _dense(w, x):
    return nn.relu(x @ w + w[0])


def _conv(w, x):
    return nn.conv(x, w, stride=2, padding=1, groups=2) + 1


PRODUCTS = {
    "whole": (_dense, integers(64, 128), integers(128, 64), "float16"),
    "ragged": (_dense, _with_infinity(integers(133, 67)), _with_infinity(integers(71, 133)), None),
    "ragged halves": (_dense, integers(133, 35), integers(2, 37, 133), "float16"),
    "one row": (_dense, integers(515, 13), integers(1, 515), "bfloat16"),
    "shallow": (_dense, integers(3, 4), integers(19, 3), "float16"),
    "convolution": (_conv, integers(18, 5, 3, 3), integers(2, 10, 9, 11), "float16"),
    "integers": (_dense, integers(40, 9, dtype=np.int64), integers(7, 40, dtype=np.int64), None),
}


@pytest.mark.parametrize("name", mostly_long(PRODUCTS, "ragged halves", "one row", "convolution"))
def test_every_candidate_tile(monkeypatch, name):
    (function, w, x, precision), every, tried = PRODUCTS[name], choice.tiles, []

    def next_untried(kernel, profile):
        offered = [tile for style in Style for tile in every(kernel, replace(profile, style=style))]
        untried[:] = [tile for tile in dict.fromkeys(offered) if tile not in tried]
        tried.append(untried.pop(0))
        return tried[-1:]

    monkeypatch.setattr(choice, "tiles", next_untried)
    untried = [None]
    while untried:
        check(function, staged.freeze(w), x, target=TARGETS["desktop"], precision=precision)
    assert len(tried) >= 3


@pytest.mark.parametrize("shape", [(16, 16, 16), (16, 8, 16), (8, 8, 32)])
def test_cooperative_matrices_of_other_devices_are_valid(shape):
    """Compiled and validated only. `test_every_candidate_tile` runs those that the driver has."""
    target = replace(Target.vulkan(), profile=GpuProfile(matrix_shape=shape))
    for size in 100, 1024:
        args = staged.freeze(normal(size, size)), normal(size, size)
        found = shaders(staged.compile(_dense, target=target, precision="float16"), *args)
        assert sum(shader.full_subgroups for shader in found) == 1
        assert "matrix" not in loops(_dense, *args, target=target)


@pytest.mark.parametrize(
    ("profile", "rows", "expected"),
    [
        ("desktop", 256, "SharedTile"),
        ("mobile", 256, "RegisterTile"),
        ("desktop", 1, "SplitTile"),
        ("mobile", 1, "SplitTile"),
    ],
)
def test_the_tile_suits_the_device(profile, rows, expected):
    f = staged.compile(snp.matmul, target=Target.vulkan(profile=profile))
    lowered = f.lower(normal(rows, 256), staged.freeze(normal(256, 256)))
    launch, *_ = lowering_of(lowered).launches
    assert type(choice.tiles(launch.kernel, lowered.target.profile)[0]).__name__ == expected


@on("desktop", long=["minimum"])
@pytest.mark.parametrize("shape", [(3, 17), (9, 130), (2, 515), (1, 4099)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32, np.int64, np.uint8, bool])
def test_teams_reduce_rows_and_columns(target, shape, dtype):
    def f(x, columns):
        rows = x.sum(1), x.max(1), x.min(1), snp.where(x == 4, -1, 1).prod(1)
        return rows, x * x.max(1, keepdims=True), columns.sum(0), columns.min(0)

    x = integers(*shape).astype(np.int32).astype(dtype)
    if dtypes.is_float(x.dtype):
        x[0] -= 9
        x[1:2, -1] = np.nan
    check(f, x, x.T.copy(), target=target)


@pytest.mark.parametrize(("profile", "uses_subgroups"), [("desktop", True), ("minimum", False)])
def test_a_long_row_is_reduced_by_subgroups(profile, uses_subgroups):
    text = loops(nn.softmax, normal(4, 768), target=TARGETS[profile])
    assert "barrier" in text and ("across_subgroup" in text) == uses_subgroups


@on("vulkan", "minimum")
@pytest.mark.parametrize(("channels", "width", "stride"), [(8, 13, 1), (6, 3, 1), (7, 18, 2)])
@pytest.mark.parametrize("precision", [None, "float16"])
def test_depthwise_convolution(target, channels, width, stride, precision):
    def f(w, x):
        return nn.relu(nn.conv(x, w, stride=stride, padding=1, groups=channels, layout="NHWC"))

    args = staged.freeze(integers(3, 3, 1, channels)), integers(2, 5, width, channels)
    check(f, *args, target=target, precision=precision)
    if channels == 8 and precision is None:  # Four pixels take 3 by 6 inputs, and 9 weights.
        assert loops(f, *args, target=target).count("float32x4 = b") == 27


def test_a_shared_tile_loads_ahead():
    text = loops(
        snp.matmul, normal(256, 64), staged.freeze(normal(64, 256)), target=TARGETS["desktop"]
    )
    turn = text[text.rindex("kernel") :].partition("\n  for ")[2]
    assert turn.index("= b0[") < turn.index("fma") < turn.index("barrier") < turn.index("] = ")


@pytest.mark.parametrize("depth", [128, 256, 4096])
def test_one_row_is_summed_by_subgroups(depth):
    args = integers(1, depth), staged.freeze(integers(depth, 40))
    text = loops(snp.matmul, *args, target=TARGETS["desktop"])
    assert "across_subgroup" in text and text.count("barrier") == 2
    check(snp.matmul, *args, target=TARGETS["desktop"])


def _residual(w, x):
    y = nn.conv(x, w, padding=1, layout="NHWC")
    return nn.relu(y + x), y.astype(snp.float16)


SPLIT = {
    "by taps": (_residual, integers(3, 3, 48, 48), integers(1, 5, 7, 48)),
    "by taps and channels": (_residual, integers(3, 3, 256, 256), integers(1, 3, 3, 256)),
    "batched": (lambda w, x: (x @ w).transpose(2, 0, 1), integers(3, 384, 21), integers(3, 9, 384)),
    "integers": (_dense, integers(512, 9, dtype=np.int32), integers(7, 512, dtype=np.int32)),
}


@on("desktop", long=["mobile", "minimum"])
@pytest.mark.parametrize("name", SPLIT)
@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_product_with_few_results_splits_its_sums(target, name, precision):
    function, w, x = SPLIT[name]
    check(function, w := staged.freeze(w), x, target=target, precision=precision)
    lowered = staged.compile(function, target=target, precision=precision).lower(w, x)
    assert "parts of a sum" in lowered.as_text()
    check_lowered(lowered)


def test_a_large_product_keeps_its_sums_whole():
    f = staged.compile(snp.matmul, target=TARGETS["desktop"])
    assert len(f.lower(normal(1024, 512), staged.freeze(normal(512, 1024))).kernels) == 1


# Tuning

TUNED = Target.vulkan(tune=True)
ARGS = staged.freeze(integers(24, 12)), integers(9, 24)


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """Really runs each candidate, and then declares the last one the fastest."""
    real, found = tuning.time_candidates, []

    def biased(*arguments):
        found.append(real(*arguments))
        return {**found[-1], list(found[-1])[-1]: 1e-12}

    monkeypatch.setenv("STAGED_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "time_candidates", biased)
    return found


def test_tuning_remembers_its_winner_for_each_driver(device, timings):
    def untuned_and_tuned(target):
        return [loops(_dense, *ARGS, target=its) for its in (replace(target, tune=False), target)]

    check(_dense, *ARGS, target=TUNED)
    assert len(timings[0]) >= 4
    untuned, tuned = untuned_and_tuned(TUNED)
    assert untuned != tuned and len(timings) == 1
    untuned_and_tuned(replace(TUNED, profile=replace(device.physical.profile, driver="newer")))
    assert len(timings) == 2


def test_tuning_refuses_a_candidate_that_is_wrong(timings, monkeypatch):
    def idle(writer):
        writer.builder.tasks(1)

    every = choice.tiles
    monkeypatch.setattr(choice, "tiles", lambda *arguments: [every(*arguments)[0], idle])
    with pytest.raises(InternalError, match="disagree"):
        loops(_dense, *ARGS, target=TUNED)
