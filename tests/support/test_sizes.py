"""Sizes that cannot fit are refused with their limit, and large ones that can fit work."""

import functools

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged.errors import ShapeError, SizeError, TargetError
from staged.ir.tracing import DEEPEST_NESTING
from staged.support.host import cgroups

X = np.ones(4, np.float32)
ENORMOUS = np.broadcast_to(np.float32(1), (10**7, 10**6))


def nested(depth, wrap):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), X)


def branches(depth, x):
    return staged.cond(x > 0, lambda: branches(depth - 1, x + 1), lambda: x) if depth else x


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (lambda x: snp.broadcast_to(x, (10**12, 4)), X),
        (lambda x: snp.cumsum(snp.tile(x, 10**11))[-1], X),
        (lambda x: x + snp.sort(snp.tile(snp.exp(X), 10**11))[:4], X),
        (lambda x: x + snp.exp(snp.tile(X, 10**11)).max(), X),
        (lambda x: x.sum(), ENORMOUS),
        (lambda x: x + snp.sum(ENORMOUS), X),
    ],
)
def test_more_than_there_is_memory_for(function, argument):
    with pytest.raises(SizeError, match=r"[\d,]+ bytes of memory, and the limit here is [\d,]+"):
        staged.compile(function)(argument)


def test_a_container_s_memory_is_the_limit(monkeypatch):
    monkeypatch.setattr(cgroups, "memory_bytes", lambda: 50_000_000)
    with pytest.raises(MemoryError, match="limit here is 50,000,000"):
        staged.compile(lambda x: snp.tile(x, 4_000_000))(X)


@pytest.mark.parametrize("target", ["vulkan", "hexagon"])
def test_more_than_32_bit_indices_reach(target):
    with pytest.raises(TargetError, match=r"2,147,483,647|2\^31 - 1"):
        staged.compile(lambda x: snp.tile(x, 2**30), target=target)(X)


def test_rank():
    with pytest.raises(ShapeError, match="at most 64 axes"):
        staged.compile(lambda x: x.reshape(4, *[1] * 64))(X)


@pytest.mark.parametrize(
    "action",
    [
        lambda: staged.compile(lambda tree: 0)(nested(2000, lambda x: [x])),
        lambda: staged.compile(lambda: nested(2000, lambda x: [x]))(),
        lambda: staged.freeze(nested(2000, lambda x: {"w": x})),
        lambda: staged.compile(lambda t: 0, static_argnums=0)(nested(2000, lambda x: (x,))),
        lambda: staged.compile(lambda x: branches(-1, x))(1.0),
    ],
)
def test_nesting(action):
    with pytest.raises(SizeError, match=r"nested too deeply: the limit is [\d,]+ levels"):
        action()


def test_the_deepest_nesting_works():
    assert staged.compile(lambda x: branches(DEEPEST_NESTING, x))(1.0) == DEEPEST_NESTING + 1


def test_a_cpu_array_of_more_than_2_to_the_31_elements():
    size = 2**31 + 1000
    x = np.zeros(size, np.int8)  # Its pages are not made until they are written.
    x[-3] = 5

    @staged.compile
    def f(x, at):
        return x.max(), x[::-1][:4], x[at], snp.argmax(x), x.reshape(-1, 8)[-1]

    peak, last, picked, position, row = f(x, np.int64(size - 3))
    assert (peak, picked, position) == (5, 5, size - 3)
    assert last.tolist() == [0, 0, 5, 0] and row.tolist() == x[-8:].tolist()


@pytest.mark.long
def test_a_cpu_result_of_more_than_2_to_the_31_elements():
    x = np.zeros((2**16 + 3, 2**15), np.int8)
    x[-1, 7] = 5
    y, z = staged.compile(lambda x: (x + 1, snp.at(x.ravel())[x.size - 1].set(9)))(x)
    assert (y[-1, 7], z[-1], y.sum(dtype=np.int64), z.sum()) == (6, 9, x.size + 5, 14)
