"""Custom rules, checkpoints, Jacobians, `switch` and `associative_scan`, against JAX."""

import functools
import types

import jax
import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged.errors import ArgumentError, DTypeError, ShapeError, TracerError
from tests.harness import assert_same, lowering_of, normal, on_the_quicker_targets

JAX = types.SimpleNamespace(**{**vars(jax.lax), **vars(jax)})
X = normal(3)


def softplus(t, m):
    """Its rule calls it, and is twice the true one, so that each order shows which was used."""

    @functools.partial(t.custom_jvp, nondiff_argnums=(0,))
    def f(scale, x, shift=1.0):
        return m.log(1 + m.exp(scale * x + shift))

    @f.defjvp
    def _(scale, primals, tangents):
        y = f(scale, *primals)
        return y, 2 * (1 - m.exp(-y)) * (scale * tangents[0] + tangents[1])

    return lambda x: f(2, x).sum() + f(0.5, x[::-1], shift=x[0]).prod()


def clipped(t, m):
    @t.custom_vjp
    def f(pair, count):
        return {"y": m.sin(pair[0]) * pair[1]}

    def bwd(saved, cotangent):
        return (m.clip(saved * cotangent["y"], -0.4, 0.4), None), None

    f.defvjp(lambda pair, count: ({"y": m.sin(pair[0]) * pair[1]}, m.cos(pair[0]) * count), bwd)
    return lambda x: (f((x, x * x), 2)["y"] * m.arange(3)).sum()


def fixed_point(t, m):
    """Its loop has no reverse derivative of its own, and its rule closes over a traced value."""

    def of(x):
        mask = x > -10

        def solve(a):
            return t.while_loop(
                lambda r: m.abs(r * r - a).max() > 1e-5, lambda r: (r + a / r) / 2, a
            )

        root = t.custom_vjp(solve)
        root.defvjp(lambda a: (solve(a),) * 2, lambda r, cotangent: (mask * cotangent / (2 * r),))
        return root(x * x + 1).sum()

    return of


def rematerialised(t, m):
    layer = t.checkpoint(lambda x, name: m.tanh(x * x[::-1]) + len(name), static_argnums=1)
    return lambda x: t.checkpoint(lambda y: layer(layer(y, "a") * x, "bc"))(x).prod()


TRANSFORMS = {
    "value": lambda t, f: f,
    "grad": lambda t, f: t.value_and_grad(f),
    "vmap of grad": lambda t, f: lambda x: t.vmap(t.grad(f))(x[:, None] * X),
    "grad of vmap": lambda t, f: t.grad(lambda x: t.vmap(f)(x[:, None] * X).sum()),
    "grad of scan": lambda t, f: t.grad(
        lambda x: t.scan(lambda c, s: (c * s + f(c) / 9, None), x, X)[0].sum()
    ),
    "grad of cond": lambda t, f: t.grad(lambda x: t.cond(x[0] < 9, f, lambda y: y[0], x)),
    "hessian": lambda t, f: t.hessian(f),
    "reverse twice": lambda t, f: t.jacrev(t.grad(f)),
}


@pytest.mark.parametrize("make", [softplus, clipped, fixed_point, rematerialised])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_rules_under_each_transform(make, name):
    if (make, name) == (fixed_point, "reverse twice"):
        with pytest.raises(TracerError, match="while_loop"):
            staged.jacrev(staged.grad(make(staged, snp)))(X)
        return
    # JAX cannot keep a rule's closure alive in a loop or a branch.
    reference = (
        (lambda x: jax.numpy.sqrt(x * x + 1).sum()) if make is fixed_point else make(JAX, jax.numpy)
    )
    ours = TRANSFORMS[name](staged, make(staged, snp))
    assert_same(staged.compile(ours)(X), TRANSFORMS[name](JAX, reference)(X), 1e-4, terms=1)


def test_a_shared_argument_gets_the_sum_over_a_batch():
    f = staged.custom_vjp(snp.multiply)
    f.defvjp(lambda w, x: (w * x, (w, x)), lambda saved, t: (2 * saved[1] * t, saved[0] * t))
    found = staged.grad(lambda w: staged.vmap(f, (None, 0))(w, normal(4, 3)).sum())(X)
    assert_same(found, 2 * normal(4, 3).sum(0), 1e-6, terms=1)


def test_the_hessian_of_a_custom_vjp_that_calls_itself():
    f = staged.custom_vjp(snp.rint)
    f.defvjp(lambda x: (f(x), None), lambda _, t: (t,))
    assert_same(staged.hessian(lambda x: (f(x) ** 2).sum())(X), 2 * np.eye(3, dtype="f"))


def test_a_rule_survives_an_inner_precision():
    f = staged.custom_jvp(lambda x: x @ normal(3, 3))
    f.defjvps(lambda t, y, x: t @ (np.float32(1 / 3) * np.eye(3, dtype="f")))
    gradient = staged.compile(staged.grad(lambda x: staged.mixed_precision(f)(x).sum()))
    assert_same(gradient(normal(2, 3)), np.full((2, 3), 1 / 3, "f"))


SLOPE = 2.0


def test_a_global_that_only_the_rule_reads_is_watched(monkeypatch):
    f = staged.custom_jvp(snp.sin)
    f.defjvps(lambda t, y, x: SLOPE * t)
    gradient = staged.compile(staged.grad(f))
    assert gradient(1.0) == 2
    monkeypatch.setitem(globals(), "SLOPE", 3.0)
    assert gradient(1.0) == 3


def test_mistakes_in_rules_are_named():
    def closing(w):
        f = staged.custom_jvp(lambda x: x * w)
        f.defjvps(lambda t, y, x: t)
        return f(w)

    with pytest.raises(TracerError, match="closes over"):
        staged.grad(closing)(1.0)
    f = staged.custom_vjp(snp.sin)
    with pytest.raises(ArgumentError, match="defvjp"):
        staged.grad(f)(1.0)
    f.defvjp(lambda x: (x, x), lambda x, t: t)
    with pytest.raises(ShapeError, match="bwd rule of sin must have the structure"):
        staged.grad(f)(1.0)
    f.defvjp(lambda x: (x, x), lambda x, t: (t,))
    with pytest.raises(TracerError, match="no forward-mode"):
        staged.jvp(f, (1.0,), (1.0,))


def test_a_checkpoint_keeps_less():
    def arena(wrap):
        def block(x, w):
            for _ in range(4):
                x = snp.tanh(x @ w)
            return x

        def loss(ws, x):
            return functools.reduce(wrap(block), ws, x).sum()

        lowered = staged.compile(staged.grad(loss)).lower([normal(16, 16)] * 12, normal(4096, 16))
        return lowering_of(lowered).program.arena_bytes

    assert arena(staged.checkpoint) < 0.5 * arena(lambda f: f)


@pytest.mark.parametrize("name", ["jacfwd", "jacrev", "hessian"])
def test_jacobians_of_pytrees(name):
    def jacobian(t, m):
        def f(params, unused, x):
            return [m.sin(params["w"] @ x) * params["b"], x.prod()], x + 1

        return getattr(t, name)(f, (0, 2), has_aux=True)({"w": normal(2, 3), "b": 0.5}, None, X)

    assert_same(jacobian(staged, snp), jacobian(jax, jax.numpy), 1e-5, terms=1)


@on_the_quicker_targets
def test_switch_clamps_and_takes_weak_results(target):
    branches = [lambda x: 1, lambda x: 2.5, lambda x: x.sum(), lambda x: x[0], lambda x: -1]
    f = staged.compile(lambda at, x: staged.switch(at, branches, x), target=target)
    x = np.float16([3, 4])
    assert [f(at, x) for at in range(-2, 7)] == [1, 1, 1, 2.5, 7, 3, -1, -1, -1]
    assert f(0, x).dtype == np.float16
    with pytest.raises(DTypeError, match="integer index"):
        staged.switch(0.5, branches, x)
    with pytest.raises(ShapeError, match="branches of switch"):
        staged.switch(0, [snp.sum, snp.abs], x)


@on_the_quicker_targets
@pytest.mark.parametrize("length", [0, 1, 2, 7, 100])
def test_associative_scan_keeps_the_order_of_its_operands(target, length):
    def compose(first, second):
        return first[0] * second[0], second[0] * first[1] + second[1]

    pair, reverse = (normal(3, length) / 2, normal(3, length, seed=1)), length == 7
    found = staged.compile(
        lambda x: staged.associative_scan(compose, x, reverse, 1), target=target
    )(pair)
    wanted = jax.jit(lambda x: jax.lax.associative_scan(compose, x, reverse, 1))(pair)
    assert_same(found, wanted, 1e-5, terms=1)
