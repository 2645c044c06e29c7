"""The work that is taken out of a `scan`: what is left in the loop, and that results stay."""

import pytest

import staged
import staged.numpy as snp
from staged.lower.flattening import loop, loops_around
from staged.ops.contractions import dot
from tests.harness import check, lowering_of, normal, on
from tests.varying import check_varying


def loss(weights, xs, reverse=False):
    def step(hidden, x):
        hidden = snp.tanh(x @ weights[0] + hidden @ weights[1])
        return hidden, hidden

    return (staged.scan(step, snp.zeros((*xs.shape[1:-1], 8)), xs, reverse=reverse)[1] ** 2).sum()


WEIGHTS = normal(5, 8) / 3, normal(8, 8) / 3


def test_a_recurrent_layers_gradient_has_two_loops_with_one_product_each():
    main = lowering_of(
        staged.compile(staged.value_and_grad(loss)).lower(WEIGHTS, normal(20, 1, 5))
    ).main
    around = loops_around(main)
    assert sum(node.primitive is loop for node in main.nodes) == 2
    assert sum(node.primitive is dot and bool(around[node.output]) for node in main.nodes) == 2


@on("cpu", "vulkan", long=["hexagon"])
@pytest.mark.parametrize("shape", [(20, 5), (7, 1, 5), (9, 3, 5), (5, 20, 5)])
@pytest.mark.parametrize("precision", [None, "float16"])
def test_the_results_are_the_interpreters(target, shape, precision):
    f = staged.value_and_grad(lambda w, xs: loss(w, xs, reverse=len(xs) == 7), (0, 1))
    tolerance = 1e-2 if precision else 1e-4
    check(
        f, WEIGHTS, normal(*shape), target=target, precision=precision, tolerance=tolerance, terms=9
    )


def test_a_length_that_varies():
    calls = [(WEIGHTS, normal(length, 1, 5)) for length in (30, 1, 7, 0)]
    check_varying(staged.grad(loss), (None, "n<=30, _, _"), calls, tolerance=1e-4, terms=9)


@on("cpu")
def test_a_sum_that_the_loop_reads_and_loops_that_differ_stay_as_they_are(target):
    def f(xs):
        def step(total, x):
            product = x[:, None] @ x[None]
            return (total[0] + product, total[1] + product, total[2] + product), total[1].sum()

        start = snp.ones((5, 5))
        sums = [staged.scan(lambda c, x, k=k: (c * k + x, c), xs[0], xs) for k in (0.5, 0.25)]
        return staged.scan(step, (start, start, start), xs), sums

    check(f, normal(9, 5), target=target, tolerance=1e-5, terms=30)
