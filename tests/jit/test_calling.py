"""Arguments, results, the cache and frozen weights."""

import collections
import functools
import gc
import inspect
import pickle
import weakref

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged.errors import PrecisionWarning
from staged.jit import weights
from staged.support import copying
from tests.harness import (
    assert_same,
    normal,
    on_each_target,
    on_the_quicker_targets,
    small_integers,
)

Pair = collections.namedtuple("Pair", "left right")


@on_each_target
def test_pytrees_go_in_and_come_out(target):
    @staged.compile(target=target)
    def f(tree, *rest, mode, scale=2):
        pair = tree["pair"]
        return {"z": Pair(pair.left + rest[0], None), "a": [pair.right * scale, mode, 1.5]}

    x = normal(3)
    result = f({"pair": Pair(x, np.int32(4)), "unused": None}, 1.0, mode="fast", scale=3)
    assert list(result) == ["z", "a"] and result["a"].pop(1) == "fast"
    assert_same(result, {"z": Pair(x + 1, None), "a": [np.int32(12), np.float32(1.5)]})


def _misaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


class _DlpackOnly:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@on_each_target
@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_any_array_works_as_it_is(target):
    f, x = staged.compile(lambda x: x @ x + x, target=target), small_integers(6, 6)
    swapped = x.astype(x.dtype.newbyteorder())
    views = [x.T, x[::-1], np.broadcast_to(x[0], (6, 6)), swapped, _misaligned(x), np.matrix(x)]
    for view in [*views, np.asfortranarray(x), small_integers(12, 12)[::2, 1::2]]:
        plain = np.array(view, np.float32, order="C")
        assert_same(f(view), plain @ plain + plain)
    assert_same(f(_DlpackOnly(x)), x @ x + x)
    assert f.cache_info().misses == 1


@on_each_target
def test_results_are_fresh_arrays(target):
    x, constant = normal(4), normal(4, seed=1)
    f = staged.compile(lambda x: (x, x, y := x + 1, y, constant), target=target)
    first = f(x)
    for result in first:
        assert result.flags.writeable and result.flags.owndata
        result[:] = 0
    assert_same(f(x), (x, x, x + 1, x + 1, constant))
    assert not np.any(first)


@on_each_target
def test_empty_arrays_and_functions(target):
    empty = np.zeros((4, 0), np.float32)
    f = staged.compile(lambda a, b: (a @ b, b @ a, a + 1), target=target)
    assert_same(f(empty, empty.T), (np.zeros((4, 4), np.float32), empty.T @ empty, empty))
    assert staged.compile(lambda: None, target=target)() is None


@on_each_target
def test_python_numbers_are_traced_and_weak(target):
    f, x = staged.compile(lambda x, s: x * s, target=target), np.float16([1, 3])
    assert_same([f(x, 0.1), f(x, 0.2), f(x, np.float64(3))], [x * 0.1, x * 0.2, x * 3])
    assert f.cache_info() == (2, 0, 1)


def test_the_cache_counts_each_signature():
    f = staged.compile(lambda x: x + 1)
    for x in (normal(2), normal(2, seed=1), normal(3), normal(2, dtype=np.float16), normal(3)):
        f(x)
    assert (f.cache_info().hits, f.cache_info().disk_hits, f.cache_info().misses) == (2, 0, 3)


@pytest.mark.filterwarnings("ignore::staged.errors.RecompileWarning")
@pytest.mark.parametrize("option", [{"static_argnums": 1}, {"static_argnames": "value"}])
def test_equal_static_values_of_different_types_are_different_entries(option):
    f = staged.compile(lambda x, value: (x, repr(value)), **option)
    for value in (1, 1.0, True, 0.0, -0.0, (1,), (1.0,)):
        assert f(0, value)[1] == f(0, value=value)[1] == repr(value)


def test_any_callable_compiles_and_keeps_its_signature():
    def scaled(x, factor=2):
        """Its documentation."""
        return x * factor

    class Shift:
        def __call__(self, x):
            return x + 1

    compiled, x = staged.compile(scaled), normal(2)
    assert inspect.signature(compiled) == inspect.signature(scaled)
    assert (compiled.__name__, compiled.__doc__) == ("scaled", "Its documentation.")
    assert_same(staged.compile(functools.partial(scaled, factor=3))(x), x * 3)
    assert_same(staged.compile(Shift())(x), x + 1)
    assert_same(staged.compile(lambda f, x: f(x))(compiled, x), x * 2)


def test_instances_that_share_a_compiled_method_get_their_own_results():
    class Layer:
        def __init__(self, bias):
            self.bias = np.full(2, bias, np.float32)

        @staged.compile(static_argnums=2)
        def apply(self, x, times):
            return (x + self.bias).repeat(times)

    x = np.zeros(2, np.float32)
    assert [Layer(bias).apply(x, 2).tolist() for bias in range(3)] == [[n] * 4 for n in range(3)]
    layer = Layer(5)
    layer.apply(x, 1), layer.apply(x, 1)
    assert layer.apply.cache_info() == (1, 0, 1)
    alive = weakref.ref(layer)
    del layer
    gc.collect()
    assert alive() is None


@on_each_target
def test_plain_arrays_are_read_at_each_call_and_closed_over_ones_once(target):
    x, w, closed = small_integers(8, 8), small_integers(8, 8, seed=1), small_integers(8, 8, seed=2)
    f, original = staged.compile(lambda x, w: x @ w @ closed, target=target), closed.copy()
    f(x, w)
    w += 1
    closed += 1
    assert_same(f(x, w), x @ w @ original)


def test_an_array_changed_during_tracing_is_captured_as_it_was_at_each_use():
    def f(x):
        buffer = np.zeros(2, np.float32)
        for step in range(3):
            buffer[:] = step
            x = x + buffer
        return x

    assert staged.compile(f)(np.zeros(2, np.float32)).tolist() == [3, 3]


def dense(params, x):
    return x @ params["w"] * params["gain"] + snp.exp(params["b"] * 0)


def dense_params(seed):
    return {"w": small_integers(8, 20, seed=seed), "b": normal(20), "gain": seed + 1.0}


@on_each_target
def test_frozen_weights_are_a_snapshot_and_share_compiled_code(target):
    f, x = staged.compile(dense, target=target), small_integers(5, 8)
    trees = [dense_params(seed) for seed in range(2)]
    expected, snapshots = [dense(tree, x) for tree in trees], list(map(staged.freeze, trees))
    trees[0]["w"][:] = 0
    for _ in range(2):
        assert_same([f(snapshot, x) for snapshot in snapshots], expected)
    assert f.cache_info().misses == 1
    assert "exp" in f.lower(snapshots[0], x).as_text("prepare")
    assert "exp" not in f.lower(snapshots[0], x).as_text("main")


@pytest.mark.parametrize("threads", [2, 3, 8])
def test_weights_that_threads_copy_and_pack_keep_their_order_and_their_guard(monkeypatch, threads):
    monkeypatch.setattr(copying, "_FEWEST_BYTES_EACH", 1)
    monkeypatch.setenv("STAGED_NUM_THREADS", str(threads))
    tree = [small_integers(8, width, seed=width) for width in (20, 0, 300, 1, 7)]
    tree[-1][0, 0], x = 2.0**20, small_integers(5, 8)
    f = staged.compile(lambda tree, x: [x @ w for w in tree], precision="float16")
    with pytest.warns(PrecisionWarning) as caught:
        assert_same(f(staged.freeze(tree), x), [x @ w for w in tree])
    assert len(caught) == len(f.policy.sites) == 1


def test_a_snapshot_reads_like_its_tree_and_cannot_be_changed():
    tree, x = dense_params(0), small_integers(5, 8)
    frozen = staged.freeze(tree)
    assert staged.freeze(frozen) is frozen and sorted(frozen.keys()) == sorted(frozen) == sorted(
        tree
    )
    assert_same(dense(frozen, x), dense(tree, x))
    assert_same(staged.compile(lambda x: dense(frozen, x))(x), dense(tree, x))
    assert_same(staged.compile(dense)(pickle.loads(pickle.dumps(frozen)), x), dense(tree, x))
    with pytest.raises(TypeError):
        frozen["w"] = 0
    with pytest.raises(ValueError):
        frozen["w"][0] = 0
    with pytest.raises(ValueError):
        frozen["w"].flags.writeable = True


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@on_the_quicker_targets
@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_first_call_keeps_no_argument_alive(target, precision, no_collector):
    f, tree = staged.compile(dense, target=target, precision=precision), dense_params(0)
    arguments = [staged.freeze(tree), normal(5, 8)]
    f(*arguments), f(tree, arguments[1])
    watched = list(map(weakref.ref, [*arguments, tree["w"]]))
    del arguments, tree
    assert [reference() for reference in watched] == [None] * 3


@on_each_target
def test_prepared_weights_are_shared_and_freed_with_the_snapshot(target, no_collector):
    before = set(weights._resident)
    f, frozen = staged.compile(dense, target=target), staged.freeze(dense_params(0))
    f(frozen, normal(5, 8))
    prepared = set(weights._resident) - before
    f(frozen, normal(9, 8))
    assert prepared and set(weights._resident) - before == prepared
    del frozen
    assert not set(weights._resident) - before


def test_a_large_transposed_weight_and_a_wide_folded_product_arrive_whole():
    w, left, x = small_integers(1000, 333), small_integers(5, 333), small_integers(7, 333)
    f = staged.compile(lambda p, x: (x @ p[0].T, p[1] @ p[0].T + x[0, 0]))
    assert_same(f(staged.freeze((w, left)), x), (x @ w.T, left @ w.T + x[0, 0]))
