"""Random whole programs whose sizes vary, against the interpreter at fixed shapes."""

import itertools
import math

import numpy as np
from hypothesis import note
from hypothesis import strategies as st

import staged
import staged.numpy as snp
from staged import nn
from staged.ir.sizes import key_of, most, varies
from staged.jit.arguments import Arguments
from tests.harness import PROFILE, given_on_target, on, small_integers
from tests.lower.bounds import check_lowered
from tests.lower.test_random_programs import MOVES, STEPS, Program
from tests.varying import check_varying

#: Around the widths of vectors and the heights of tiles.
EDGES = [0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17, 31, 32, 33]
MOST_ELEMENTS = 40_000


class VaryingProgram(Program):
    """What turns on a size is decided in the first trace, on symbols, and then kept in `log`."""

    def __init__(self, seed, log):
        super().__init__(seed)
        self._log, self._asked = log, itertools.count()

    def decided(self, question):
        if (number := next(self._asked)) == len(self._log):
            self._log.append(question())
        return self._log[number]

    def weights(self, *shape):
        table = super().weights(*self.decided(lambda: [max(most(n), 1) for n in shape]))
        return snp.asarray(table)[tuple(map(slice, shape))]

    def like(self, x):
        def fits(y):
            pairs = zip(reversed(y.shape), reversed(x.shape), strict=False)
            return y.ndim <= x.ndim and all(key_of(a) in ("1", key_of(b)) for a, b in pairs)

        return self.values[
            self.pick(self.decided(lambda: np.flatnonzero(list(map(fits, self.values)))))
        ]

    def reshape(self, x):
        sizes, shape = [x.shape[at] for at in self.random.permutation(x.ndim)], []
        for size in sizes if self.pick([True, False]) else x.shape:
            shape += [shape.pop() * size] if shape and self.pick([True, False]) else [size]
        return x.reshape(shape + [1] * self.pick([0, 0, 1]))

    def slice(self, x):
        def end(size):
            return self.pick([None] * 6 + [1, 2, 5, -1, -3, size // 2, size - 2])

        return x[tuple(slice(end(n), end(n), self.pick([1, 1, 1, 2, -1, -3])) for n in x.shape)]

    def attend(self, x):
        x = x.reshape((1,) * (2 - x.ndim) + x.shape)
        if self.decided(lambda: most(x.shape[-2]) > 70):
            return x
        keys = snp.clip(snp.broadcast_to(self.like(x), x.shape), -3, 3)
        scores = x @ keys.mT
        return nn.relu(scores - scores.max(-1, keepdims=True) + 2) @ keys

    def conv(self, x):
        x = x.reshape((1,) * (3 - x.ndim) + x.shape)
        is_fixed = self.decided(lambda: not varies(x.shape[1]) and x.shape[1] > 0)
        return super().conv(x if is_fixed else x[:, None])

    def run(self, inputs, steps):
        self.values = list(inputs)
        for step in steps:
            x = self.pick([self.values[-1], self.values[-1], self.pick(self.values)])
            if self.decided(lambda x=x: x.ndim > 4 or not most(x.size)):
                continue
            y = getattr(self, step)(x)
            if self.decided(lambda y=y: math.prod(map(most, y.shape)) <= MOST_ELEMENTS):
                self.values.append(y if step in MOVES else snp.clip(y, -6, 6))
        return self.values[-1], self.pick(self.values), self.pick(self.values)


@on(
    "cpu",
    "vulkan",
    "hvx-scalarised",
    long=[
        "minimum",
        "desktop",
        "mobile",
        "baseline",
        "avx2",
        "neon-tiles",
        "tiny-caches",
        "hexagon",
    ],
)
@given_on_target(
    st.lists(st.sampled_from(["a", "b", "a", "c", 1, 3, 4, 16]), min_size=0, max_size=2),
    st.lists(st.sampled_from(STEPS), min_size=3, max_size=10),
    st.integers(0, 2**32),
    st.sampled_from([None, "float16"]),
    st.booleans(),
    share=0.3,
)
def test_random_programs_whose_sizes_vary(target, axes, steps, seed, precision, donated):
    random, log = np.random.default_rng(seed), []
    axes.insert(random.integers(len(axes) + 1), "a")
    bounds = dict(zip("abc", random.permutation([35, 9, 17]).tolist(), strict=True))
    pattern = ", ".join(f"{n}<={bounds[n]}" if n in bounds else "_" for n in axes)
    drawn = [{n: min(random.choice(EDGES), bound) for n, bound in bounds.items()} for _ in range(4)]
    shapes = [
        [sizes.get(n, n) for n in axes] for sizes in (bounds, *drawn, dict.fromkeys(bounds, 1))
    ]
    calls = [(small_integers(*shape), small_integers(*shape, seed=1)) for shape in shapes]

    def f(x, y):
        return VaryingProgram(seed, log).run([y, x], steps)

    options = {"target": target, "precision": precision, "donate_argnums": [0] * donated}
    try:
        traced = staged.compile(f, shapes=(pattern, pattern), **options).trace(*calls[0])
    except staged.errors.ShapeError:  # It takes an element of what a slice has left empty.
        return
    note(f"{traced}\n{shapes}")
    check_varying(f, (pattern, pattern), calls, **options)
    if PROFILE == "long":
        check_addresses(traced.lower(), calls[1:])


def check_addresses(lowered, calls):
    """Every access of the finished loops is within its buffer, at the sizes of each call."""
    traced = lowered._traced
    for args in calls:
        if traced.takes(arguments := Arguments(traced.parameters, args, {})):
            check_lowered(lowered, traced.capture.sizes(arguments.leaves))
