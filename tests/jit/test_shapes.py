"""`compile(..., shapes=...)`: what compiles when, what a size can do, and what is refused."""

import math
import pickle
import re
import threading
import warnings
from dataclasses import dataclass

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged import nn
from staged.errors import (
    ArgumentError,
    PrecisionWarning,
    RecompileWarning,
    ShapeError,
    SizeError,
    TracerError,
)
from tests import cpu_only
from tests.harness import (
    assert_same,
    mostly_long,
    normal,
    on,
    on_each_target,
    run_python,
    small_integers,
)
from tests.varying import check_varying, compilations


def vectors(*lengths):
    return [(small_integers(n),) for n in lengths]


def same_as_fixed(function, calls, tolerance=1e-6, **options):
    """Runs `calls` under "auto", and returns how often that compiled."""
    f, fixed = (
        staged.compile(function, shapes="auto", **options),
        staged.compile(function, **options),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RecompileWarning)
        for args in calls:
            assert_same(f(*args), fixed(*args), tolerance)
    return compilations(f)


@on_each_target
def test_one_compilation_serves_every_size_and_an_empty_call_is_right(target):
    def f(w, x):
        y = nn.relu(x @ w)
        return y, y.sum((0, 1)), x[:, :1] + x, x[:, -1:], snp.diff(x, axis=1).sum()

    w, sizes = small_integers(5, 6), [(4, 40), (1, 1), (3, 17), (1, 32), (2, 33)]
    calls = [(w, small_integers(*size, 5)) for size in sizes]
    f = check_varying(f, (None, "batch<=4, length<=40, _"), calls, target=target)
    assert compilations(f) == 1
    assert_same(f(w, small_integers(2, 0, 5))[1], np.zeros(6, np.float32))
    assert f(w, small_integers(1, 0, 5))[0].shape == (1, 0, 6) and compilations(f) == 2


@on_each_target
def test_a_softmax_sees_nothing_beyond_the_real_size(target):
    f = staged.compile(nn.softmax, shapes=("n<=8",), target=target)
    assert f(np.float32([-1, -1])).tolist() == [0.5, 0.5]


def test_two_names_that_happen_to_be_equal_still_broadcast_when_they_differ():
    def f(x, y):
        return x.reshape(-1, 2) * y.reshape(-1, 2)

    calls = [
        (normal(n), normal(m, seed=1)) for n, m in [(4, 4), (2, 4), (8, 8), (6, 2), (4, 6), (3, 3)]
    ]
    assert compilations(check_varying(f, ("n<=8", "m<=8"), calls)) == 3
    assert same_as_fixed(f, calls[:4]) <= 4


def test_a_size_that_is_the_sum_of_two_others_is_found_out():
    def f(past, new, mask):
        return snp.concatenate([past, new]) * mask

    calls = [(normal(a), normal(b), normal(a + b)) for a, b in [(9, 7), (1, 1), (5, 1), (2, 14)]]
    assert compilations(check_varying(f, ("past", "new", "total"), calls)) == 1


def test_sizes_that_must_be_even_or_fit_a_table_compile_once_and_refuse_the_others():
    table = normal(12)

    def f(x):
        pairs = snp.repeat(x[::2] - x[1::2], 2) + x
        return pairs + snp.asarray(table)[: x.shape[0]]

    calls = [(normal(n),) for n in (12, 2, 7, 8, 14, 4)]
    assert compilations(check_varying(f, ("n",), calls)) == 1


NEEDS_A_VALUE = {
    "int": lambda x: x[: int(x.shape[0] / 2)],
    "range": lambda x: sum(x[i] * i for i in range(x.shape[0])),
    "len": lambda x: x / len(x),
    "unstack": lambda x: snp.unstack(x)[-1],
    "split": lambda x: snp.split(x, x.shape[0])[-1],
    "math": lambda x: x * math.sqrt(x.shape[0]),
    "numpy": lambda x: x + np.arange(x.shape[0], dtype=np.float32),
    "set": lambda x: x * (x.shape[0] in {4, 6}),
    "dict": lambda x: x * {10: 3}.get(x.shape[0], 2),
    "greater": lambda x: x + 1 if x.shape[0] > 8 else x - 1,
    "equal": lambda x: x + 1 if x.shape[0] == 6 else x - 1,
    "shape": lambda x: x + 1 if x.shape != (6,) else x - 1,
    "truth": lambda x: x + 1 if x.shape[0] % 2 else x - 1,
    "min": lambda x: x[: min(x.shape[0] - 1, 5)],
}


@pytest.mark.parametrize("name", NEEDS_A_VALUE)
def test_python_that_needs_a_size_is_right_under_auto_and_refused_with_its_line_otherwise(name):
    function = NEEDS_A_VALUE[name]
    same_as_fixed(function, vectors(4, 10, 6, 7))
    line = f"test_shapes.py:{function.__code__.co_firstlineno}"
    with pytest.raises(TracerError, match=rf"(?s)size .*n from 1 to 16.*{line}"):
        staged.compile(function, shapes=("n<=16",))(normal(6))


def test_auto_fixes_only_the_size_that_python_needs():
    calls = [(small_integers(rows, n),) for rows, n in [(2, 3), (3, 4), (3, 9), (3, 50), (3, 1)]]
    assert same_as_fixed(lambda x: sum(row for row in x), calls) == 2


def test_auto_keeps_a_size_varying_on_one_side_of_a_check():
    def f(x):
        assert isinstance(x.shape[0], int) and x.shape[0] <= 100
        return x.sum()

    assert same_as_fixed(f, vectors(3, 5, 100, 1, 64)) == 2


def test_auto_returns_the_text_of_each_call():
    f = staged.compile(lambda x: (x, f"{x.shape}"), shapes="auto")
    assert [f(normal(n))[1] for n in (2, 3, 4)] == ["(2,)", "(3,)", "(4,)"]


def test_bounds_decide_a_condition():
    def f(x):
        return x * 2 if 0 < x.shape[0] <= 16 and x.shape[0] != 20 and x.size else x

    assert compilations(check_varying(f, ("n<=16",), vectors(16, 1))) == 1


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32])
def test_a_size_is_a_number_beside_arrays(dtype):
    def f(x):
        (n,), weights = x.shape, np.float32([1, 2, 3])
        numbers = (
            n,
            n // 2 + 1,
            n / 3,
            1 / n,
            n**-0.5,
            np.sqrt(n),
            n * 0.1 - 2,
            math.prod(x.shape) * n,
        )
        sizes = (
            snp.zeros((math.ceil(n / 4), np.int64(2) * np.prod(x.shape))),
            snp.arange(1, n, 3),
            snp.asarray(x.shape),
        )
        picked = x[n - 1], x[n // 2], x.at[n // 3].set(n), snp.where(n > 4, x, -x)
        return [x * number for number in numbers], weights / n, n, n / 2, sizes, picked

    tolerance = {np.float16: 1e-3, np.float64: 1e-15}.get(dtype, 3e-7)
    calls = [(small_integers(n, dtype=dtype),) for n in (30, 1, 7)]
    assert compilations(check_varying(f, ("n<=30",), calls, tolerance=tolerance)) == 1


@pytest.mark.parametrize("step", mostly_long([1, 3, -1, -2], -2))
def test_every_slice_clamps_as_numpy_does(step):
    ends, x = [None, 0, 2, 9, -1, -4, -30], small_integers(12)
    keys = [slice(start, stop, step) for start in ends for stop in ends]

    def f(x):
        return [x[key] for key in keys], snp.concatenate([x[key] for key in keys[::4]])

    compiled = staged.compile(f, shapes=("n<=12",))
    for n in range(13):
        assert_same(compiled(x[:n]), f(x[:n]))
    assert compilations(compiled) == 2


def test_the_last_vector_of_a_size_that_is_a_difference():
    def f(x):
        return snp.arange(x[x.shape[0] // 2 :].size)

    check_varying(f, ("r<=9, c<=35",), [(normal(9, 35),), (normal(3, 17),)])


def test_shapes_broadcast_without_their_values():
    def f(x):
        return snp.ones(snp.broadcast_shapes(x.shape, (3, 1), 1, ())) * x

    assert compilations(check_varying(f, ("n<=9",), vectors(9, 1, 3))) == 1
    with pytest.raises(ShapeError, match=r"\(2,\) and \(3,\)"):
        snp.broadcast_shapes((2,), 3)


def test_each_call_chooses_between_winograd_and_the_direct_form():
    filters = normal(64, 64, 3, 3)

    def f(x):
        return nn.relu(nn.conv(x, filters, padding=1))

    calls = [(normal(n, 64, h, w),) for n, h, w in [(2, 40, 37), (1, 1, 1), (1, 5, 6), (1, 33, 30)]]
    shapes = ("n<=2, _, h<=40, w<=40",)
    compiled = check_varying(f, shapes, calls, tolerance=1e-5, terms=100)
    assert compilations(compiled) == 1 and "winograd" in compiled.lower(*calls[0]).as_text("main")


def test_auto_grows_its_bounds_in_few_steps():
    assert same_as_fixed(snp.sum, vectors(3, 4, 256, 1, 257, 2000, 90, 2049, 16000)) == 4


def test_a_name_without_a_bound_grows():
    assert compilations(check_varying(snp.cumsum, ("n",), vectors(5, 256, 300, 2, 2048))) == 2


def test_auto_tells_apart_axes_that_were_equal_at_first():
    calls = [(normal(n, m),) for n, m in [(2, 2), (3, 3), (5, 5), (4, 6), (9, 1)]]
    assert same_as_fixed(lambda x: x @ x.T, calls, 1e-5) == 3


@dataclass
class Scale:
    factor: float


def test_a_varying_function_still_sees_its_other_arguments_change():
    scale, shift = Scale(2), 0

    def f(scale, x, y):
        return x * scale.factor + y.sum() + shift

    f, y = staged.compile(f, shapes={"x": "n<=9"}), np.ones(2, np.float32)
    assert f(scale, np.ones(3, np.float32), y).tolist() == [4] * 3
    scale.factor = 3
    assert f(scale, np.ones(2, np.float32), y).tolist() == [5] * 2
    shift = 1
    assert f(scale, np.ones(4, np.float32), y).tolist() == [6] * 4
    assert f(scale, np.ones(4, np.float32), y[:1]).tolist() == [5] * 4
    assert f(scale, np.ones(4, np.float64), y).dtype == np.float64


def test_entries_are_prefixes_and_follow_an_argument_however_it_is_passed():
    def f(batch, other, scale=1.0):
        return batch["ids"].sum(-1) + sum(batch["rest"]).sum((0, 1)) * scale + other

    entry = {"ids": "n<=9, _", "rest": "..., n"}
    for shapes in (entry, None), {"batch": entry}:
        compiled = staged.compile(f, shapes=shapes)
        for n in 2, 5:
            batch = {"ids": small_integers(n, 3), "rest": [small_integers(2, 4, n)] * 2}
            assert_same(compiled(other=1, batch=batch), f(batch, 1))
        assert compilations(compiled) == 1


def test_a_method_counts_its_instance_and_a_pickle_keeps_the_option():
    class Layer:
        @staged.compile(shapes=(None, "n<=9"))
        def __call__(self, x):
            return x + 1

    layer, copy = Layer(), pickle.loads(pickle.dumps(staged.compile(snp.sum, shapes=("n<=9",))))
    for n in 3, 4:
        assert layer(np.zeros(n)).tolist() == [1] * n and copy(np.ones(n)) == n
    assert compilations(layer.__call__) == compilations(copy) == 1


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ("n<=4", "is invalid"),
        (3, "is invalid"),
        (("n<=",), "the term 'n<='"),
        (("n, 3",), "the term '3'"),
        (("_<=4",), "the term '_<=4'"),
        (("n,",), "the term ''"),
        (("n<=0",), "at least 1"),
        (("n<=4", "n<=5"), "the bounds 4 and 5"),
        (("..., ...",), "twice"),
        ((4,), "holds 4"),
        ((None, None, "n"), "argument 2 is not a parameter"),
        ({"z": "n"}, "argument 'z' is not a parameter"),
    ],
)
def test_an_invalid_option_is_refused_at_once(shapes, message):
    with pytest.raises(ArgumentError, match=message):
        staged.compile(lambda x, y: x, shapes=shapes)


def test_a_call_that_does_not_fit_names_the_argument_and_spoils_nothing():
    f = staged.compile(lambda x, ys: x + ys["a"], shapes=("n<=4", "n"))
    f(normal(2), {"a": normal(2)})
    for x, y, message in [
        (normal(5), normal(5), "axis 0 of the argument x has the size 5, past the bound n<=4"),
        (normal(2), normal(1), "n is 1 in axis 0 of the argument ys['a'], and 2 in axis 0 of"),
        (normal(2, 2), normal(2), "the argument x has the shape (2, 2)"),
    ]:
        with pytest.raises(ShapeError, match=re.escape(message)):
            f(x, {"a": y})
    with pytest.raises(ArgumentError, match="ys, which is frozen"):
        f(normal(2), staged.freeze({"a": normal(2)}))
    with pytest.raises(ArgumentError, match="entry of `shapes` for x"):
        staged.compile(lambda x: x, shapes=({"a": "n"},))([normal(2)])
    assert f(normal(4), {"a": normal(4)}).shape == (4,) and compilations(f) == 1


def test_a_mistake_is_reported_with_the_sizes_of_the_call():
    with pytest.raises(ShapeError, match=r"float32\[3,5\] with float32\[4,2\]"):
        staged.compile(lambda x: x @ normal(4, 2), shapes=("n<=9, m<=9",))(normal(3, 5))


def test_a_size_that_is_kept_from_another_trace_is_refused():
    kept = []
    staged.compile(lambda x: kept.append(x.shape[0]) or x, shapes=("n<=9",))(normal(3))
    for shapes in None, ("m<=4",):
        with pytest.raises(TracerError, match="outside the trace that made it"):
            staged.compile(lambda x: x.sum() + snp.ones(kept[0]), shapes=shapes)(normal(3))
    with pytest.raises(TracerError, match="outside the trace that made it"):
        range(kept[0])


def test_the_warning_names_the_remedy():
    f = staged.compile(lambda x: x)
    with pytest.warns(RecompileWarning, match='shapes="auto"'):
        for n in range(10):
            f(normal(n))


@on_each_target
def test_a_scan_its_gradient_and_a_batch_of_them(target):
    def loss(w, xs):
        last, ys = staged.scan(
            lambda h, x: (snp.tanh(h @ w + x), h * x), xs[0], xs[1:], reverse=True
        )
        return (
            last.sum() + ys.sum() + staged.fori_loop(0, xs.shape[0], lambda i, s: s + xs[i, 0], 0.0)
        )

    f = staged.vmap(staged.value_and_grad(loss, (0, 1)), (None, 0))
    calls = [(normal(4, 4) / 2, normal(*size, 4)) for size in [(3, 9), (1, 1), (2, 5)]]
    f = check_varying(f, (None, "b<=3, t<=9, _"), calls, target=target, tolerance=1e-5, terms=4)
    assert compilations(f) == 1


@on("cpu", "vulkan", long=["hvx-scalarised", "minimum"])
def test_long_axes(target):
    def f(x, places):
        counts = snp.zeros(5).at[places].add(x)
        return x.sum(), x.max(), x @ x, counts, snp.argsort(x[:3000]), nn.top_k(x, 2), snp.cumsum(x)

    lengths = 40_000, 2, 4096, 1025, 16_385
    calls = [(small_integers(n), small_integers(n, dtype=np.int32, seed=1)) for n in lengths]
    assert compilations(check_varying(f, ("n<=40000", "n"), calls, target=target)) == 1


@on_each_target
def test_donation_at_each_size(target):
    f = staged.compile(
        lambda x: x.at[-1].add(1), shapes=("n<=9, _",), donate_argnums=0, target=target
    )
    for n in 9, 2, 5:
        state = f(f(np.zeros((n, 3), np.float32)))
        assert state.shape == (n, 3) and np.asarray(state).sum(1).tolist() == [0] * (n - 1) + [6]
    assert compilations(f) == 1


@on_each_target
@pytest.mark.parametrize("scale", [1e6, 1e-7])
def test_the_guard_finds_the_last_real_row_and_nothing_beyond_it(target, scale):
    def layers(x):
        with staged.named_scope("first"):
            y = x[:, :8] @ small_integers(8, 8)
        with staged.named_scope("second"):
            return y, x[:, 8:] @ small_integers(8, 8, seed=1)

    f = staged.compile(layers, shapes=("n<=300, _",), precision="float16", target=target)
    x = small_integers(300, 16)
    x[130, 8:] *= scale
    f(x[:130]), f(x[:3])
    with pytest.warns(PrecisionWarning):
        assert_same(f(x[:131]), layers(x[:131]), 1e-6, 16 * scale)
    assert list(f.policy.sites) == ["second/matmul:0"]


def test_threads_call_with_different_sizes_at_once():
    f, failures = staged.compile(lambda x: x @ x.T, shapes=("n<=64, _",)), []

    def work(n):
        x = small_integers(n, 8)
        failures.extend(n for _ in range(200) if not np.array_equal(f(x), x @ x.T))

    threads = [threading.Thread(target=work, args=(n,)) for n in (3, 40, 64)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert failures == [] and compilations(f) == 1


def test_the_stages_and_the_tools_follow_the_real_size():
    f = staged.compile(
        lambda x: x @ small_integers(8, 16), shapes=("n<=512, _",), precision="float16"
    )
    assert "float32[n,16]" in str(f.trace(normal(3, 8)))
    compiled = f.lower(normal(3, 8)).compile()
    assert [compiled(small_integers(n, 8)).shape for n in (7, 0)] == [(7, 16), (0, 16)]
    with pytest.raises(ArgumentError, match="differ from those"):
        compiled(small_integers(7, 8, dtype=np.float64))
    assert (
        2 * 20 * 8 * 16
        <= max(k.flops for k in staged.profile(f, normal(20, 8)).kernels)
        < 2 * 21 * 8 * 16 + 20 * 16
    )
    assert staged.precision_report(f, normal(20, 8)).sites[0].flops == 2 * 20 * 8 * 16


def test_another_process_finds_it_on_disk_from_another_size(tmp_path):
    program = """
        import sys, numpy as np, staged
        w = np.ones((8, 8), np.float32)
        for target in sys.argv[2:]:
            options = {"shapes": ("n<=99, _",), "target": target, "precision": "float16"}
            f = staged.compile(lambda x: (x[::-2] @ w).sum(), **options)
            print(f(np.ones((int(sys.argv[1]), 8), np.float32)), *f.cache_info()[1:])
    """
    names = cpu_only.among("cpu", "vulkan", "hexagon")
    for rows, printed in (4, "128.0 0 1\n"), (9, "320.0 1 0\n"):
        done = run_python(program, rows, *names, STAGED_CACHE_DIR=str(tmp_path))
        assert done.stdout == printed * len(names), done.stderr


def test_memory_follows_the_real_size():
    """At its bound, the square would take 2^42 bytes."""
    f = staged.compile(
        lambda x: snp.exp(x[:, None] * x) @ snp.stack([x] * 8, 1), shapes=("n<=1000000",)
    )
    x = normal(50) / 9
    assert_same(f(x)[:, 0], np.exp(x[:, None] * x) @ x, 1e-5, 4)
    with pytest.raises(SizeError, match="this call needs"):
        f(normal(1_000_000))
    assert f(x[:7]).shape == (7, 8) and compilations(f) == 1
