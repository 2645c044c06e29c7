"""Random whole programs against the interpreter. This is what exercises fusion and layout.

Values stay small integers, so that every result is exact and is compared bit for bit.
"""

import numpy as np
from hypothesis import note
from hypothesis import strategies as st

import staged
import staged.numpy as snp
from staged import nn
from tests.harness import (
    TARGETS,
    assert_same,
    check,
    given_on_target,
    interpreted,
    on,
    small_integers,
)

SIZES = [1, 2, 3, 4, 5, 8, 9, 16]
MOST_ELEMENTS = 6000


class Program:
    """Draws its steps from a seed as it runs, so that it can be traced any number of times."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.values = []

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def weights(self, *shape):
        return small_integers(*shape, seed=int(self.random.integers(99)))

    def axis(self, x):
        return int(self.random.integers(x.ndim))

    def like(self, x):
        """An earlier value that broadcasts against `x`."""
        return self.pick([y for y in self.values if _fits(y.shape, x.shape)])

    def binary(self, x):
        y = self.like(x)
        return self.pick([snp.add, snp.subtract, snp.maximum, snp.multiply])(x, y)

    def unary(self, x):
        # exp(0) is exact, and costly enough to change what fusion stores.
        options = [nn.relu, snp.negative, lambda x: x * snp.exp(x - x), lambda x: x + 1]
        options += [lambda x: x.astype(snp.float16).astype(snp.float32)]
        options += [lambda x: snp.where(x > 0, x, snp.arange(x.shape[-1]))]
        return self.pick(options)(x)

    def bias(self, x):
        return x + self.weights(*(self.pick([1, size]) for size in x.shape))

    def transpose(self, x):
        return x.transpose(self.random.permutation(x.ndim))

    def reshape(self, x):
        shape, rest = [], x.size
        for _ in range(self.random.integers(4)):
            shape.append(self.pick([n for n in range(1, 17) if rest % n == 0]))
            rest //= shape[-1]
        return x.reshape(*shape, rest)

    def slice(self, x):
        starts = [int(self.random.integers(size)) for size in x.shape]
        return x[tuple(slice(self.pick([None, s]), None, self.pick([1, 1, 2, -1])) for s in starts)]

    def pad(self, x):
        return snp.pad(x, self.random.integers(0, 2, (x.ndim, 2)), constant_values=3)

    def concatenate(self, x):
        other = snp.broadcast_to(self.like(x), x.shape)
        return snp.concatenate([x, other, x][: self.pick([2, 3])], self.axis(x))

    def roll(self, x):
        return snp.roll(x, self.pick([1, -2]), self.axis(x))

    def repeat(self, x):
        return snp.repeat(x, 2, self.axis(x))

    def take(self, x):
        positions = self.pick(self.values).ravel()[: self.pick(SIZES)].astype(snp.int32)
        return snp.take(x, positions, self.axis(x))

    def reduce(self, x):
        axes = tuple({self.axis(x), self.pick([self.axis(x), x.ndim - 1])})
        keepdims = len(axes) == x.ndim or self.pick([True, False])
        return self.pick([snp.sum, snp.max])(x, axes, keepdims=keepdims)

    def centre(self, x):
        axis = self.pick([self.axis(x), -1])
        return x - self.pick([snp.sum, snp.max])(x, axis, keepdims=True)

    def dense(self, x):
        return x @ self.weights(x.shape[-1], self.pick(SIZES))

    def gram(self, x):
        if x.ndim < 2:
            return x[:, None] * x
        y = snp.broadcast_to(self.like(x), x.shape)
        return self.pick([lambda: x @ y.mT, lambda: x.mT @ y])()

    def attend(self, x):
        """Has attention's shape, but is exact."""
        x = x.reshape((1,) * (2 - x.ndim) + x.shape)
        if x.shape[-2] > 40:
            return x
        keys = snp.clip(snp.broadcast_to(self.like(x), x.shape), -3, 3)
        scores = x @ keys.mT
        return nn.relu(scores - scores.max(-1, keepdims=True) + 2) @ keys

    def conv(self, x):
        x = x.reshape((1,) * (3 - x.ndim) + x.shape)
        channels, side = x.shape[1], self.pick([1, 3])
        groups = self.pick([1, 1, channels])
        features = self.pick([channels, groups * self.pick(SIZES)])
        filters = self.weights(features, channels // groups, *[side] * (x.ndim - 2))
        return nn.conv(x, filters, stride=self.pick([1, 1, 2]), padding="SAME", groups=groups)

    def pool(self, x):
        return nn.max_pool(x, 2, padding="SAME") if x.ndim > 2 else x

    def scalar(self):
        return self.pick(self.values).ravel()[0].astype(snp.int32)

    def update(self, x):
        positions = self.pick(self.values).ravel()[: self.pick(SIZES)].astype(snp.int32)
        place = x.at[(slice(None),) * self.axis(x) + (self.pick([positions, self.scalar()]),)]
        return self.pick([place.set, place.add, place.max])(
            place.get()[::-1] + 1 if place.get().ndim else 2
        )

    def order(self, x):
        return self.pick([snp.sort, snp.cumsum])(x, self.axis(x))

    def same_shape(self, x):
        """A body that reads values from outside it, some of them computed only for it."""
        outer, square = self.like(x) + 1, self.weights(x.shape[-1], x.shape[-1])
        bodies = [
            lambda y: y + outer * snp.exp(outer - outer),
            lambda y: snp.flip(y) @ square + x @ square,
            lambda y: y.at[0].add(x[-1]) - y.max(),
            lambda y: staged.cond(y.sum() > 0, lambda: x, lambda: y.at[-1].set(y[0]) - outer),
            lambda y: staged.fori_loop(0, 2, lambda i, z: snp.roll(z, 1) + y, x),
        ]
        body = self.pick(bodies)
        return lambda y: snp.clip(body(y), -6, 6)

    def branch(self, x):
        return staged.cond(self.scalar() > 0, self.same_shape(x), self.same_shape(x), x)

    def loop(self, x):
        body, trips = self.same_shape(x), self.pick([0, 3, self.scalar() % 4])
        return staged.fori_loop(0, trips, lambda i, pair: (pair[1], body(pair[0])), (x, -x))[0]

    def scan(self, x):
        body = self.same_shape(x)
        last, sums = staged.scan(
            lambda y, row: (body(y - row), y.max(0)), x, x[:3], reverse=self.pick([True, False])
        )
        return last + sums[0]

    def run(self, inputs, steps):
        self.values = list(inputs)
        bounds = [4] * len(inputs)
        for step in steps:
            position = self.pick([-1, -1, int(self.random.integers(len(self.values)))])
            x = self.values[position]
            y = getattr(self, step)(x)
            if y.size > MOST_ELEMENTS:
                continue
            bound = max(bounds) if step in MOVES else 2 * max(bounds) + 20
            if step in GROWS or bound > 40:
                y, bound = snp.clip(y, -6, 6), 6
            self.values.append(y)
            bounds.append(bound)
        return self.values[-1], self.pick(self.values), self.pick(self.values)


def _fits(shape, wanted):
    pairs = zip(reversed(shape), reversed(wanted), strict=False)
    return len(shape) <= len(wanted) and all(size in (1, other) for size, other in pairs)


MOVES = ["transpose", "reshape", "slice", "pad", "concatenate", "roll", "repeat", "take", "pool"]
GROWS = ["binary", "reduce", "centre", "dense", "gram", "conv"]
GROWS += ["update", "order", "branch", "loop", "scan", "attend"]
STEPS = [*MOVES, *GROWS, "unary", "bias", "binary", "binary", "unary", "dense", "conv"]


@on(
    "cpu",
    "vulkan",
    "minimum",
    "hvx-scalarised",
    "opencl",
    long=["desktop", "mobile", "neon-tiles", "hexagon"],
)
@given_on_target(
    st.lists(st.sampled_from(SIZES[:-1]), min_size=1, max_size=4),
    st.lists(st.sampled_from(STEPS), min_size=4, max_size=16),
    st.integers(0, 2**32),
    st.sampled_from([None, "float16"]),
    st.booleans(),
    st.sampled_from([False, False, False, True]),
    share=2,
)
def test_random_programs(target, shape, steps, seed, precision, frozen, donated):
    def f(x, y):
        return Program(seed).run([y, x], steps)

    x, y = small_integers(*shape), small_integers(*shape, seed=1)
    y = staged.freeze(y) if frozen else y
    note(str(staged.compile(f).trace(x, y)))
    check(f, x, y, target=target, precision=precision)
    if target is TARGETS["hexagon"]:  # What cannot run here must at least compile.
        native = staged.compile(f, target="hexagon", precision=precision).lower(x, y)
        assert "kernel0:" in native.as_text("assembly")
    if donated:
        results = staged.compile(f, target=target, precision=precision, donate_argnums=0)(x, y)
        assert_same(tuple(map(np.asarray, results)), interpreted(f, x, y, precision=precision))
