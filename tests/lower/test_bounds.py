"""No schedule's loops leave a buffer or scratch, at ragged sizes and whatever the data.

These are lowered and never run, so they cover instructions that this machine lacks.
"""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import staged
import staged.numpy as snp
from staged import Target, nn
from staged.ir.index import Index
from staged.lower import loops, winograd
from staged.lower.backends import gpu, simd
from staged.lower.schedules import evaluation
from staged.lower.schedules.gpu import choice
from staged.targets.gpu_profile import PROFILES, GpuProfile, Style
from tests.harness import lowering_of
from tests.lower.bounds import OutOfBounds, check_loops, check_lowered
from tests.lower.test_random_programs import SIZES, STEPS, Program


def _cpu(features, *more, **changes):
    """With fixed caches and no maker's model, so that every machine checks the same loops."""
    target = Target.cpu(features=features, threads=3)
    fixed = {"l1_bytes": 32 << 10, "l2_bytes": 1 << 20, "model": "generic"}
    return replace(target, features=(*target.features, *more), **fixed | changes)


def _gpu(name, **changes):
    profile = replace(GpuProfile().masked(PROFILES[name]), **changes)
    return replace(Target.vulkan(), profile=profile)


TARGETS = {
    "avx512-bf16": _cpu("avx512", "avx512bf16"),
    "amx": _cpu("avx512", "avx512bf16", "amx-tile", "amx-bf16"),
    "avx512-vnni": _cpu("avx512-vnni"),
    "neon-i8mm": _cpu("neon-i8mm"),
    "tiny-caches": _cpu("avx2", l1_bytes=2048, l2_bytes=8192),
    "small-level-1": _cpu("avx2", l1_bytes=2048),
    "baseline": _cpu("baseline"),
    "hvx": Target.hexagon(),
    "no-hvx": Target.hexagon(hvx=False),
    "desktop": _gpu("desktop"),
    "mobile": _gpu("mobile"),
    "minimum": _gpu("minimum"),
    "software": _gpu("desktop", style=Style.SOFTWARE, subgroup_size=8),
}
CPUS, GPUS = ("avx512-bf16", "tiny-caches"), ("desktop", "mobile", "minimum")


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def weights(*shape):
    return staged.freeze(zeros(*shape))


def _dense(w, x):
    return nn.relu(x @ w + w[0])


def _lookups(table, narrow, wide):
    return table[narrow], table.T[:, wide], snp.take_along_axis(table, wide[None, :7], 0)


def _updates(x, narrow, wide):
    return x.at[narrow].add(1), x.at[:, wide].set(2), x.at[wide[0], narrow].max(3)


def _padded(x):
    return snp.pad(x, ((1, 0), (3, 2))), snp.concatenate([x, x[:, ::-2]], 1)


def _depthwise(w, x):
    return nn.conv(x, w, padding=1, groups=x.shape[-1], layout="NHWC")


def _attention(q, k):
    return nn.dot_product_attention(q, k, k, is_causal=True)


def _positions(dtype):
    return zeros(11, 7, dtype=dtype), zeros(5, dtype=np.int8), zeros(9, dtype=np.int64)


#: A function, its arguments and its precision. float16 and bfloat16 bring the guard's watches.
CASES = {
    "scalar": (lambda x, at: x[at] + 1, (zeros(5), np.int32(0)), None),
    "pointwise": (_padded, (zeros(3, 37),), None),
    "pointwise in stretches": (_padded, (zeros(2, 5000),), None),
    "pointwise bytes": (_padded, (zeros(3, 37, dtype=np.int8),), None),
    "pointwise halves": (_padded, (zeros(3, 37, dtype=np.float16),), None),
    "transpose": (lambda x: x.T + 1, (zeros(19, 35),), None),
    "rows": (lambda x: nn.softmax(x), (zeros(3, 131),), None),
    "long rows": (lambda x: x.max(1), (zeros(3, 1031, dtype=np.float16),), None),
    "columns": (lambda x: x.sum(0), (zeros(67, 39, dtype=np.float16),), None),
    "lookups": (_lookups, _positions(np.float16), None),
    "updates": (_updates, _positions(np.int8), None),
    "sort": (lambda x: snp.sort(x), (zeros(3, 37, dtype=np.int32),), None),
    "merges": (lambda x: snp.argsort(x), (zeros(8195),), None),
    "fourier": (lambda x: snp.fft.rfft2(x, (15, 42)), (zeros(13, 37),), None),
    "runs": (
        lambda x, at: (x[at + snp.arange(35)], x[::-1] + x[::2].sum(), x[1::2]),
        (zeros(67), np.int32(0)),
        None,
    ),
    "parts": (lambda x: snp.concatenate([x[:, at:] for at in range(9)], 1), (zeros(3, 21),), None),
    "narrow": (lambda x, y: snp.tanh(snp.exp(x) + y), (zeros(37, 3), zeros(37, 1)), None),
    "product": (_dense, (weights(133, 35), zeros(37, 133)), None),
    "product halves": (_dense, (weights(37, 67), zeros(131, 37)), "float16"),
    "product pairs": (_dense, (weights(70, 19), zeros(7, 70)), "bfloat16"),
    "product matrices": (_dense, (weights(1030, 67), zeros(45, 1030)), "bfloat16"),
    "one row": (_dense, (weights(515, 13), zeros(1, 515)), None),
    "convolution": (
        lambda w, x: nn.conv(x, w, stride=2, padding=1, groups=2),
        (weights(18, 6, 3, 3), zeros(2, 12, 9, 11)),
        "bfloat16",
    ),
    "3 x 3": (
        lambda w, x: nn.conv(x, w, padding=1),
        (weights(19, 5, 3, 3), zeros(2, 5, 9, 7)),
        None,
    ),
    "int8": (_dense, (weights(133, 35), zeros(37, 133)), "int8"),
    "int8 by rows": (_dense, (weights(120, 67), zeros(7, 120)), "int8"),
    "int4": (_dense, (weights(70, 19), zeros(29, 70)), "int4"),
    "int8 convolutions": (
        lambda w, x: nn.conv(nn.relu(nn.conv(x, w, padding=1)), w[:, :, :1, :1]),
        (weights(10, 10, 3, 3), zeros(2, 10, 19, 11)),
        "int8",
    ),
    "depthwise": (_depthwise, (weights(3, 3, 1, 7), zeros(1, 3, 7, 7)), None),
    "attention": (_attention, (zeros(1, 45, 2, 6), zeros(1, 13, 2, 6)), "float16"),
    "deep attention": (_attention, (zeros(1, 96, 4, 24), zeros(1, 96, 4, 24)), "float16"),
    "one token": (_attention, (zeros(1, 1, 6, 19), zeros(1, 531, 2, 19)), None),
}

#: For each case, the targets that the quick tests take, with a schedule that each must choose.
QUICK = {
    "scalar": {"tiny-caches": "plain", "minimum": "plain"},
    "pointwise": dict.fromkeys(["tiny-caches", "hvx"], "pointwise"),
    "pointwise bytes": dict.fromkeys(["hvx", *GPUS], "pointwise"),
    "pointwise halves": dict.fromkeys(["avx512-bf16", *GPUS], "pointwise"),
    "transpose": dict.fromkeys(CPUS, "transposing"),
    "rows": {"tiny-caches": "rows", "hvx": "rows", **dict.fromkeys(GPUS, "team_rows")},
    "long rows": {"avx512-bf16": "rows", **dict.fromkeys(GPUS, "team_rows")},
    "columns": {"tiny-caches": "pointwise", **dict.fromkeys(GPUS, "team_columns")},
    "lookups": dict.fromkeys(["tiny-caches", "hvx", *GPUS], "pointwise"),
    "updates": dict.fromkeys(["tiny-caches", "hvx", *GPUS], "ordered"),
    "sort": {"tiny-caches": "sorting", "hvx": "sorting", **dict.fromkeys(GPUS, "_lines_in_teams")},
    "fourier": {
        "tiny-caches": "fourier",
        "hvx": "fourier",
        **dict.fromkeys(GPUS, "_lines_in_teams"),
    },
    "merges": {"tiny-caches": "sorting", "minimum": "_lines_in_teams"},
    "runs": {"tiny-caches": "pointwise"},
    "parts": {"tiny-caches": "ordered"},
    "narrow": {"avx512-bf16": "_across_rows"},
    "product": dict.fromkeys([*CPUS, "hvx", "no-hvx"], "contraction"),
    "product halves": {
        **dict.fromkeys(["baseline", "hvx"], "contraction"),
        "desktop": "CooperativeTile",
        "mobile": "RegisterTile",
        "minimum": "SharedTile",
    },
    "product pairs": {"avx512-bf16": "contraction", "amx": "matrix_contraction"},
    "product matrices": {"amx": "matrix_contraction"},
    "one row": dict.fromkeys(GPUS, "SplitTile"),
    "convolution": {**dict.fromkeys([*CPUS, "hvx"], "contraction"), "amx": "matrix_contraction"},
    "3 x 3": dict.fromkeys(CPUS, "convolution"),
    "int8 by rows": {"avx512-vnni": "mixing", "neon-i8mm": "Blocked", "desktop": "SplitTile"},
    "int4": {"tiny-caches": "contraction", "hvx": "contraction", "minimum": "GroupTile"},
    "int8 convolutions": {"avx512-vnni": "Blocked"},
    "depthwise": {"tiny-caches": "sliding", **dict.fromkeys(GPUS, "windows")},
    "attention": {"tiny-caches": "Blocked", "hvx": "Blocked", "desktop": "Attention"},
    "deep attention": {"small-level-1": "Blocked"},
    "one token": dict.fromkeys(CPUS, "streaming"),
}


def lower(name, target):
    function, args, precision = CASES[name]
    return staged.compile(function, target=TARGETS[target], precision=precision).lower(*args)


@pytest.fixture(autouse=True)
def winograd_always_pays(monkeypatch):
    monkeypatch.setattr(winograd, "_SAVING", 1e9)


@pytest.fixture
def chosen(monkeypatch):
    """The names of the schedules that lowering uses, and of the kinds of kernel."""
    names, write_loops = set(), simd.write_loops

    def recording(kernel, name, machine, choose, *rest):
        def spy(stage):
            schedule = choose(stage)
            inner = getattr(schedule, "func", schedule)
            names.update([getattr(inner, "__name__", type(inner).__name__), type(kernel).__name__])
            return schedule

        return write_loops(kernel, name, machine, spy, *rest)

    for backend in simd, gpu:
        monkeypatch.setattr(backend, "write_loops", recording)
    write = gpu.Attention.write
    monkeypatch.setattr(gpu.Attention, "write", lambda x: (names.add("Attention"), write(x)))
    return names


@pytest.mark.parametrize(("name", "target"), [(n, t) for n in QUICK for t in QUICK[n]])
def test_each_schedule_stays_in_bounds(chosen, name, target):
    check_lowered(lower(name, target))
    assert QUICK[name][target] in chosen


def test_pairs_matrices_and_the_guards_atomics_are_reached():
    def reached(name, target):
        return [a for f in lowering_of(lower(name, target)).functions for a in check_loops(f, 32)]

    loads = [a for a in reached("product pairs", "avx512-bf16") if isinstance(a, loops.Load)]
    assert any(load.address.active > load.result.lanes for load in loads)
    accesses = reached("product halves", "desktop")
    assert {type(a) for a in accesses if a.address.pitch} == {loops.Load, loops.Store}
    atomics = {a.atomic for a in accesses if isinstance(a, loops.Store)}
    assert atomics == {None, *loops.Atomic} - {loops.Atomic.AND, loops.Atomic.OR}


# Planted faults


def _shortened(body, memory):
    """The statements, with one element less in `memory`."""
    for statement in body:
        if isinstance(statement, loops.For | loops.If):
            yield replace(statement, body=tuple(_shortened(statement.body, memory)))
        elif isinstance(statement, loops.Load | loops.Store) and statement.address.memory == memory:
            shorter = replace(memory, size=memory.size - 1)
            yield replace(statement, address=replace(statement.address, memory=shorter))
        else:
            yield statement


@pytest.mark.parametrize(
    ("name", "target"), [("product", "tiny-caches"), ("sort", "minimum"), ("rows", "hvx")]
)
def test_a_buffer_that_is_one_element_short_is_caught(name, target):
    for function in lowering_of(lower(name, target)).functions:
        for memory in function.buffers:
            with pytest.raises(OutOfBounds, match="covers"):
                check_loops(replace(function, body=tuple(_shortened(function.body, memory))))


def test_scratch_that_is_one_element_short_of_a_matrix_is_caught():
    functions = lowering_of(lower("product halves", "desktop")).functions
    (function,) = (its for its in functions if "matrix_mul_add" in repr(its))
    body = function.body
    for spare in range(5):  # Its last row is followed by four elements of padding.
        body = tuple(
            _shortened(body, replace(function.scratch[-1], size=function.scratch[-1].size - spare))
        )
    stores = [s for s in body if not isinstance(s, loops.For)]  # Leaves out the epilogue's loads.
    with pytest.raises(OutOfBounds, match="covers"):
        check_loops(replace(function, body=tuple(stores)), 32)


@pytest.mark.parametrize("target", ["tiny-caches", "hvx", "minimum"])
def test_a_schedule_that_takes_one_row_too_many_is_caught(monkeypatch, target):
    clamp = Index.clamp
    monkeypatch.setattr(Index, "clamp", lambda x, low, high: clamp(x, low, high + (high == 36)))
    with pytest.raises(OutOfBounds, match="covers"):
        check_lowered(lower("product", target))


@pytest.mark.parametrize("target", ["tiny-caches", "minimum"])
@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_a_run_time_index_that_is_clamped_one_too_far_is_caught(monkeypatch, target, dtype):
    def too_far(*numbers):
        return 11 if numbers[0] == 10 else min(*numbers)

    monkeypatch.setattr(evaluation, "minimum", too_far)
    f = staged.compile(lambda table, at: table[at], target=TARGETS[target])
    with pytest.raises(OutOfBounds, match="covers 0 to 11 of 11"):
        check_lowered(f.lower(zeros(11), zeros(5, dtype=dtype)))


# The wider sweep

on_every_target = pytest.mark.parametrize("target", TARGETS)


@pytest.mark.long
@on_every_target
def test_every_case_on_every_target(target):
    for name in CASES:
        check_lowered(lower(name, target))


@pytest.mark.long
@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("name", ["product", "product halves", "one row", "convolution"])
def test_every_tile_that_tuning_may_choose(monkeypatch, name, target):
    every, offered = choice.tiles, {}

    def first_of_all(kernel, profile):
        for style in Style:
            offered.update(dict.fromkeys(every(kernel, replace(profile, style=style))))
        return list(offered)

    monkeypatch.setattr(choice, "tiles", first_of_all)
    lower(name, target)
    for tile in offered:
        monkeypatch.setattr(choice, "tiles", lambda *_, tile=tile: [tile])
        check_lowered(lower(name, target))


def around(*edges):
    return st.sampled_from([n + step for n in edges for step in (-1, 0, 1)])


PRECISIONS = st.sampled_from([None, "float16", "bfloat16"])


@pytest.mark.long
@on_every_target
@settings(max_examples=12)
@given(around(2, 6, 16, 48), around(3, 8, 64, 514), around(5, 16, 64, 128), PRECISIONS, st.data())
def test_products_of_many_sizes(target, rows, depth, columns, precision, data):
    side, channels, frozen = (
        data.draw(around(4, 8)),
        data.draw(around(2, 16)),
        data.draw(st.booleans()),
    )

    def f(w, filters, x, image, q, k):
        return _dense(w, x), nn.conv(image, filters, padding=1), _attention(q, k)

    params = zeros(depth, columns), zeros(columns, channels, 3, 3)
    args = zeros(rows, depth), zeros(1, channels, side, side + 3)
    args += zeros(1, rows, 2, channels), zeros(1, columns, 2, channels)
    params = staged.freeze(params) if frozen else params
    compiled = staged.compile(f, target=TARGETS[target], precision=precision)
    check_lowered(compiled.lower(*params, *args))


@pytest.mark.long
@on_every_target
@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(SIZES[:-1]), min_size=1, max_size=4),
    st.lists(st.sampled_from(STEPS), min_size=4, max_size=16),
    st.integers(0, 2**32),
    PRECISIONS,
)
def test_random_programs(target, shape, steps, seed, precision):
    def f(x, y):
        return Program(seed).run([y, x], steps)

    compiled = staged.compile(f, target=TARGETS[target], precision=precision)
    check_lowered(compiled.lower(zeros(*shape), zeros(*shape)))
