"""Random numbers against Threefry's published vectors and against JAX, in each dtype and option."""

import jax
import numpy as np
import pytest

import staged
from staged import random
from staged.errors import ArgumentError, DTypeError, ShapeError
from staged.ops.threefry import encrypted
from tests.harness import BFLOAT16, assert_same, normal, on, on_each_target
from tests.varying import check_varying

LOGITS, ODDS = normal(4, 7), np.float32([1, 0, 2, 5, 1, 1]) / 10
EXACT = {
    "keys": lambda r, k: [
        r.split(k),
        r.split(k, (2, 3)),
        r.fold_in(k, 2**32 - 1),
        r.PRNGKey(2**40 + 5),
    ],
    "bits": lambda r, k: [r.bits(k, (3, 37), dtype) for dtype in ("uint8", "uint16", "uint32")],
    "uniform": lambda r, k: [
        r.uniform(k, (99,), dtype) for dtype in (np.float32, np.float16, BFLOAT16)
    ],
    "bernoulli": lambda r, k: [r.bernoulli(k, 0.3, (5, 9), mode) for mode in ("low", "high")],
    "randint": lambda r, k: [
        r.randint(k, (40,), *bounds)
        for bounds in [
            (0, 10),
            (5, 5),
            (-(2**31), 2**31 - 1),
            (0, 256, "uint8"),
            (-900, 90, "int8"),
            (7, 10**6, "uint32"),
        ]
    ],
    "categorical": lambda r, k: [
        r.categorical(k, LOGITS, 0),
        r.categorical(k, LOGITS, shape=(9, 4)),
        r.categorical(k, LOGITS, 1, (3, 4), False),
    ],
    "permutation": lambda r, k: [
        r.permutation(k, 2000),
        r.permutation(k, LOGITS, 1),
        r.permutation(k, LOGITS, 1, True),
    ],
    "choice": lambda r, k: [
        r.choice(k, 6, (2, 2), replace, p) for replace in (True, False) for p in (None, ODDS)
    ],
}


def test_the_known_answers_of_random123():
    words = [0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3]
    for given, wanted in ([0] * 4, [0x6B200159, 0x99BA4EFE]), (words, [0xC4923A9C, 0x483DF7A0]):
        assert np.concatenate(encrypted(*np.uint32(given)[:, None])).tolist() == wanted


@on("cpu", "vulkan", long=["hexagon", "hvx-scalarised", "minimum"])
@pytest.mark.parametrize("name", EXACT)
def test_the_bits_are_those_of_jax(target, name):
    wanted = EXACT[name](jax.random, jax.random.PRNGKey(7))
    assert_same(
        staged.compile(lambda k: EXACT[name](random, k), target=target)(random.key(7)), wanted
    )
    assert_same([np.asarray(x) for x in EXACT[name](random, random.key(7))], wanted)


@on_each_target
def test_floats_are_those_of_jax_to_their_last_digits(target):
    def f(r, k):
        ends = np.float32([-2, 0.5, 3]), np.float32([[1], [4]]) + 3
        tails = [r.exponential(k, (999,)), r.gumbel(k, (999,)), r.gumbel(k, (9,), mode="high")]
        return (
            r.normal(k, (5000,)),
            r.normal(k, (9,), "complex64"),
            r.truncated_normal(k, -2, 2, (99,)),
            tails,
            r.uniform(k, (2, 3), "float32", *ends),
        )

    found = staged.compile(lambda k: f(random, k), target=target)(random.key(1))
    assert_same(found, f(jax.random, jax.random.PRNGKey(1)), 1e-5, terms=0.1)


def test_64_bits():
    def f(r, k):
        whole = r.bits(k, (9,), "uint64"), r.randint(k, (9,), -5, 2**40, "int64")
        return whole, r.uniform(k, (9,), "float64"), r.normal(k, (200_000,), "float64")

    with jax.enable_x64():
        seed = np.int64(2**40 + 5)
        wanted = f(jax.random, jax.random.PRNGKey(seed))
    assert_same(staged.compile(lambda seed: f(random, random.key(seed)))(seed), wanted, 1e-11)


def test_dropout_is_one_kernel():
    def dropout(key, x):
        return staged.numpy.where(random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)

    assert len(staged.compile(dropout).lower(random.key(0), normal(64, 64)).kernels) == 1


def test_a_size_that_varies_gives_the_numbers_of_a_fixed_one():
    def f(key, x):
        return random.normal(key, x.shape), random.permutation(key, x), random.choice(key, x, (3,))

    calls = [(random.key(3), normal(n)) for n in (3000, 1, 1625, 1626)]
    check_varying(f, (None, "n<=3000"), calls, tolerance=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda k: random.normal(random.split(k)), DTypeError, r"not uint32\[2,2\](?s:.*)vmap"),
        (lambda k: random.normal(0), DTypeError, r"random.key\(seed\)"),
        (lambda k: random.key(1.5), DTypeError, "one integer"),
        (lambda k: random.uniform(k, (), "int32"), DTypeError, "cannot give int32"),
        (lambda k: random.uniform(k, (2,), minval=LOGITS[:, :2]), ShapeError, "broadcast"),
        (lambda k: random.choice(k, 3, (4,), replace=False), ArgumentError, "4 of 3"),
    ],
)
def test_mistakes_are_named(call, error, text):
    with pytest.raises(error, match=text):
        call(random.key(0))
