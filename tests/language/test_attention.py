"""Attention's lengths, windows and grouped heads, against JAX's, and the work that they save."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import staged
from staged import nn
from staged.errors import ArgumentError, DTypeError, ShapeError
from tests.harness import (
    TARGETS,
    assert_same,
    given_on_target,
    interpreted,
    loaded_program,
    mostly_long,
    normal,
    on,
)
from tests.varying import check_varying, compilations


def operands(rows, keys, heads=4, shared=2, width=8, batch=2):
    sizes = (rows, heads), (keys, shared), (keys, shared)
    return [normal(batch, *size, width, seed=at) for at, size in enumerate(sizes)]


@on("cpu", "vulkan", long=["desktop", "mobile", "minimum", "hvx-scalarised", "tiny-caches", "avx2"])
@given_on_target(
    st.sampled_from([1, 5, 70, 200]),
    st.sampled_from([1, 7, 70, 200]),
    st.sampled_from([1, 2, 4]),
    st.sets(st.sampled_from(["causal", "window", "mask", "bias", "queries", "keys"]), min_size=1),
    st.integers(0, 999),
    share=0.25,
)
def test_attention_is_that_of_jax(target, rows, keys, shared, uses, seed):
    random, options, static = np.random.default_rng(seed), {}, {"is_causal": "causal" in uses}
    if "window" in uses:
        static["local_window_size"] = tuple(random.integers(0, 40, 2).tolist())
    if "mask" in uses:  # It leaves some queries without any key.
        options["mask"] = random.random((2, 1, rows, keys)) < random.choice([0.05, 0.9])
    if "bias" in uses:
        options["bias"] = normal(1, 4, rows, keys)
    if "queries" in uses:
        options["query_seq_lengths"] = random.integers(0, rows + 1, 2, np.int32)
    q, k, v = operands(rows, keys, shared=shared)
    lengths = random.integers(1, keys + 1, 2, np.int32) if "keys" in uses else [keys] * 2

    def of_one(at):
        own = {name: x[at : at + 1] if len(x) == 2 else x for name, x in options.items()}
        own = {name: x[..., : lengths[at]] if x.ndim == 4 else x for name, x in own.items()}
        cut = (x[at : at + 1, : lengths[at]] for x in (k, v))
        return jax.nn.dot_product_attention(q[at : at + 1], *cut, **own, **static)

    expected = np.concatenate(jax.jit(lambda: [of_one(0), of_one(1)])())
    if "keys" in uses:
        options["key_value_seq_lengths"] = lengths
        for at, length in enumerate(lengths):
            k[at, length:], v[at, length:] = np.nan, np.inf
    attend = functools.partial(nn.dot_product_attention, **static)
    assert_same(staged.compile(attend, target=target)(q, k, v, **options), expected, 2e-5, 1)
    assert_same(attend(q, k, v, **options), expected, 2e-5, 1)


def test_lengths_on_a_device_with_four_bindings():
    def attend(*arrays):
        return nn.dot_product_attention(*arrays, key_value_seq_lengths=np.int32([3, 7]))

    arrays = *operands(5, 7), normal(1, 4, 5, 7)
    assert_same(
        staged.compile(attend, target=TARGETS["minimum"])(*arrays), attend(*arrays), 2e-5, 1
    )


def test_derivatives_and_batches_with_lengths_are_those_of_jax():
    def transformed(framework, q, k, v, lengths):
        def loss(q, k, v, lengths):
            options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
            return (
                framework.nn.dot_product_attention(q, k, v, is_causal=True, **options) ** 2
            ).sum()

        gradients = framework.vmap(framework.grad(loss, (0, 1, 2)), (None, None, None, 0))
        slope = framework.jvp(lambda k: loss(q, k, v, lengths[0]), (k,), (v,))
        return gradients(q, k, v, lengths), slope

    arguments = *operands(9, 9), np.int32([[3, 7], [9, 1], [2, 2]])
    expected = jax.jit(functools.partial(transformed, jax))(*arguments)
    assert_same(
        staged.compile(functools.partial(transformed, staged))(*arguments), expected, 2e-5, 4
    )


@on("cpu", "vulkan", long=["hexagon", "minimum"])
def test_a_cache_that_fills_in_a_loop_under_the_guard(target):
    """What lies beyond the length would overflow float16, and raises no alarm."""

    def decode(queries, k, v):
        def step(length, q):
            return length + 1, nn.dot_product_attention(q, k, v, key_value_seq_lengths=length)

        return staged.scan(step, np.int32([0, 3]), queries)[1]

    queries, (_, k, v) = normal(4, 2, 1, 4, 8), operands(1, 40)
    k[:, 6:], v[:, 6:] = 1e30, -1e30
    found = staged.compile(decode, target=target, precision="float16")(queries, k, v)
    assert_same(found, interpreted(decode, queries, k, v, precision="float16"), 2e-3, 1)
    assert not found[0, 0].any() and found[1:].all()


@on("cpu", long=["vulkan", "desktop", "hvx-scalarised"])
def test_lengths_and_a_causal_mask_where_sizes_vary(target):
    def f(q, k, v, lengths):
        attend = functools.partial(nn.dot_product_attention, q, k, v)
        return attend(is_causal=True), attend(key_value_seq_lengths=lengths, local_window_size=70)

    sizes = [(300, 300, 2), (1, 1, 1), (130, 257, 1), (5, 64, 2)]
    calls = [(*operands(t, s, batch=b), np.int32([s // 2 + 1, s])[:b]) for t, s, b in sizes]
    shapes = "b<=2, t<=300, _, _", "b, s<=300, _, _", "b, s, _, _", "b"
    assert (
        compilations(check_varying(f, shapes, calls, target=target, tolerance=2e-5, terms=1)) == 1
    )


@on("cpu", "baseline", long=["avx2", "tiny-caches", "desktop"])
@pytest.mark.parametrize("precision", mostly_long(["float16", "bfloat16"], "float16"))
def test_many_queries_on_more_narrow_keys_than_a_block_of_depth(target, precision):
    def f(q, k, v, lengths):
        return nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths)

    arrays = operands(96, 2048, 9, 3, 64, 1)
    compiled = staged.compile(f, target=target, precision=precision)
    for lengths in np.int32([[1500], [1025], [2048]]):
        expected = interpreted(f, *arrays, lengths, precision=precision)
        assert_same(compiled(*arrays, lengths), expected, 2e-3, 1)


def packets(function, *args):
    """Hexagon's emulator counts the work of a call exactly."""
    f = staged.compile(function, target=TARGETS["hvx-scalarised"])
    _, counts = loaded_program(f, *args)._runner(args).call(args, [])
    return sum(map(sum, counts.values()))


@pytest.mark.parametrize("rows", [1, 8])
def test_the_work_follows_the_keys_in_use(rows):
    def work(capacity, length):
        def f(q, k, v, lengths):
            return nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths)

        return packets(f, *operands(rows, capacity, 2, 2, 32, 1), np.int32([length]))

    assert work(4096, 64) < 1.25 * work(512, 64)


@pytest.mark.long
def test_causal_attention_skips_what_is_masked():
    arrays = operands(1024, 1024, 1, 1, 32, 1)
    causal = packets(lambda *x: nn.dot_product_attention(*x, is_causal=True), *arrays)
    assert causal < 0.7 * packets(lambda *x: nn.dot_product_attention(*x), *arrays)


def test_grouped_heads_copy_no_keys():
    lowered = staged.compile(nn.dot_product_attention).lower(
        *operands(16, 64, heads=8, shared=1, width=64)
    )
    launches = lowered._forms.lowering.launches
    assert max(var.type.size for fused in launches[:-1] for var in fused.reasons) <= 2 * 16 * 8 * 64


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key_value_seq_lengths": np.ones(2)}, DTypeError, "key_value_seq_lengths is float64"),
        ({"query_seq_lengths": np.ones(3, int)}, ShapeError, r"must be \(2,\)"),
        ({"local_window_size": -1}, ArgumentError, "local_window_size=-1"),
        ({"key_value_seq_lengths": 2, "mask": np.ones(5, bool)}, ShapeError, "are 4 keys"),
    ],
)
def test_invalid_options(options, error, message):
    with pytest.raises(error, match=message):
        nn.dot_product_attention(*operands(3, 4), **options)
