"""One token's work: products of a few rows with a cache, and products that share an operand."""

import numpy as np
import pytest
from hypothesis import strategies as st

import staged
import staged.numpy as snp
from staged import Target, nn
from staged.targets.program import Launch, Space
from tests.harness import (
    TARGETS,
    assert_same,
    check,
    given_on_target,
    lowering_of,
    mostly_long,
    normal,
    on,
    small_integers,
)
from tests.varying import check_varying, compilations

on_processors = on("cpu", "avx2", long=["baseline", "neon-tiles", "tiny-caches"])


def both_products(q, k, p, v):
    return snp.matmul(q, k.mT, preferred_element_type=np.float32) + 1, p @ v


def _operands(rows, keys, width, dtype=np.float32):
    shapes = (rows, width), (keys, width), (rows, keys), (keys, width)
    return [small_integers(2, *x, dtype=dtype, seed=at) for at, x in enumerate(shapes)]


@on_processors
@given_on_target(
    st.integers(1, 8),
    st.sampled_from([17, 31, 32, 129, 511, 512, 513, 700]),
    st.sampled_from([3, 16, 17, 64, 80, 129, 256]),
    st.sampled_from([np.float32, np.float16]),
    share=0.4,
)
def test_products_with_a_cache(target, rows, keys, width, dtype):
    check(both_products, *_operands(rows, keys, width, dtype), target=target)


@on_processors
def test_a_cache_of_varying_length(target):
    calls = [_operands(3, keys, 20) for keys in (1000, 1, 15, 16, 17, 128, 129, 257, 999)]
    shapes = None, "_, keys<=1000, _", "_, _, keys", "_, keys, _"
    assert compilations(check_varying(both_products, shapes, calls, target=target)) == 1


def attend(q, k, v, lengths):
    return nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths)


@on("cpu", long=["avx2", "baseline", "vulkan", "hexagon"])
@pytest.mark.parametrize("sharing", mostly_long([1, 3, 8], 3))
def test_what_lies_past_a_length_is_not_read(target, sharing):
    q, f = normal(2, 1, 2 * sharing, 24), staged.compile(attend, target=target)
    for lengths in [600, 130], [1, 0], [17, 257]:
        k, v = (normal(2, 600, 2, 24, dtype=np.float16, seed=seed) for seed in (1, 2))
        k[0, lengths[0] :] = v[0, lengths[0] :] = k[1, lengths[1] :] = v[1, lengths[1] :] = np.nan
        arguments = q, k, v, np.int32(lengths)
        assert_same(f(*arguments), attend(*arguments), 1e-5, terms=1)


@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize("sharing", [1, 3, 8])
def test_a_16_bit_cache_is_not_copied(precision, sharing):
    q, cache = np.zeros((1, 1, 2 * sharing, 128), "f"), np.zeros((1, 4096, 2, 128), np.float16)
    lowering = lowering_of(staged.compile(attend, precision=precision).lower(q, cache, cache, 5))
    assert lowering.program.arena_bytes < cache.nbytes // 2


def test_the_results_do_not_depend_on_the_threads():
    arguments = normal(1, 1, 3, 32), normal(1, 900, 1, 32), normal(1, 900, 1, 32, seed=1), 777
    one, three = (staged.compile(attend, target=Target.cpu(threads=n)) for n in (1, 3))
    assert_same(one(*arguments), three(*arguments))


def layer(w, x):
    q = nn.softmax(x @ w[0])  # Its kernel comes between the products.
    k, v = x @ w[1] + snp.cumsum(x, 1)[:, -1:], x @ w[2]
    h = snp.concatenate([q, k, v], 1) / 8
    return nn.silu(h @ w[3]) * (h @ w[4])


WEIGHTS = staged.freeze(
    [
        normal(*x, seed=at) / 8
        for at, x in enumerate([(64, 192), (64, 64), (64, 64), *[(320, 200)] * 2])
    ]
)


def _joined(function, *arguments, **options):
    lowering = lowering_of(staged.compile(function, **options).lower(*arguments))
    return [step for step in lowering.program.steps if isinstance(step, Launch) and step.joins]


@pytest.mark.parametrize("precision", mostly_long([None, "float16", "int8", "int4"], None, "int4"))
def test_products_that_share_an_operand_run_together(precision):
    x = normal(1, 64)
    assert len(_joined(layer, WEIGHTS, x, precision=precision)) == 3
    assert len(_joined(layer, WEIGHTS, normal(40, 64), precision=precision)) == 2
    one, three = (
        staged.compile(layer, target=Target.cpu(threads=n), precision=precision) for n in (1, 3)
    )
    for _ in range(20):
        assert_same(three(WEIGHTS, x), one(WEIGHTS, x))
    if precision is None:
        assert_same(one(WEIGHTS, x), layer(WEIGHTS, x), 1e-4, terms=1e-2)


def test_a_product_waits_for_what_it_reads():
    def chained(w, x):
        first = x @ w[1]
        return x @ w[2] + first.sum()

    assert not _joined(chained, WEIGHTS, normal(1, 64))


def test_joined_launches_share_no_memory():
    """The first one's bias is dead when the second one's result is born, were they in turn."""

    def f(w, x):
        first = x @ w[1] + snp.argsort(x)
        return first.max(), (x @ w[2]).min()

    steps = lowering_of(staged.compile(f).lower(WEIGHTS, normal(40, 64))).program.steps
    (at,) = (at for at, step in enumerate(steps) if step.joins)
    places = [
        p.at for step in steps[at - 1 : at + 1] for p in step.buffers if p.space is Space.ARENA
    ]
    assert len(set(places)) == len(places) == 3


def test_products_are_not_joined_across_a_branch():
    def f(w, x, flag):
        first = x @ w[1]
        return staged.cond(flag, lambda: first * (x @ w[2]).sum(), lambda: first)

    assert not _joined(f, WEIGHTS, normal(1, 64), True)
    check(f, WEIGHTS, normal(1, 64), True, target=TARGETS["cpu"], tolerance=1e-4, terms=1)


@on("cpu", long=["vulkan"])
def test_keys_that_a_mask_hides_at_either_end_are_skipped(target):
    def f(q, k, mask):
        return nn.dot_product_attention(q, k, k, mask=mask, key_value_seq_lengths=290)

    q, k, own, keys = (
        normal(1, 40, 2, 8),
        normal(1, 300, 2, 8),
        np.arange(40)[:, None],
        np.arange(300),
    )
    compiled = staged.compile(f, target=target)
    for first, stop in (0, 100 + own), (own + 130, own + 200), (own * 8, own * 8 + own % 3):
        mask = (keys >= first) & (keys < stop)
        assert_same(compiled(q, k, mask), f(q, k, mask), 1e-5, terms=1)
