"""Solvers and decompositions at sizes around their blocks, and on hard or singular matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import staged
from staged.errors import ShapeError, UnsupportedError
from staged.numpy import linalg as la
from tests.harness import assert_same, has_float64, mostly_long, normal, on, on_each_target
from tests.language.test_complex import waves
from tests.varying import check_varying, compilations

on_targets = on("cpu", "vulkan", long=["desktop", "minimum", "hexagon", "baseline"])
each_kind = pytest.mark.parametrize("make", mostly_long([normal, waves], normal))


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


def assert_close(found, wanted, tolerance=2e-6):
    """In the norm, which is what these algorithms keep small."""
    assert found.shape == wanted.shape
    assert np.linalg.norm(found - wanted) <= tolerance * np.linalg.norm(wanted)


def assert_orthonormal(q):
    assert_close(
        adjoint(q) @ q,
        np.broadcast_to(np.eye(q.shape[-1]), (*q.shape[:-2], *q.shape[-1:] * 2)),
        1e-5,
    )


@on_targets
@each_kind
@pytest.mark.parametrize("size", mostly_long([1, 5, 32, 33, 150], 5, 150))
def test_solvers(target, make, size):
    a, b = make(2, size, size), make(2, size, 3, seed=3)
    definite = a @ adjoint(a) + size * np.eye(size, dtype=a.dtype)

    def f(a, definite, b):
        factor = la.cholesky(definite)
        return la.solve(a, b), la.slogdet(a), factor, la.cho_solve((factor, True), b[..., 0])

    x, (sign, size_of), factor, y = staged.compile(f, target=target)(a, definite, b)
    assert np.linalg.norm(a @ x - b) < 2e-6 * np.linalg.norm(a) * np.linalg.norm(x)
    assert_same([sign, size_of], list(np.linalg.slogdet(a)), 1e-3, terms=1)
    assert_close(factor, np.linalg.cholesky(definite.astype(complex)))
    assert_close(definite @ y[..., None], b[..., :1])


@on_targets
@each_kind
@pytest.mark.parametrize(
    "shape", mostly_long([(1, 1), (2, 2), (7, 4), (3, 8), (40, 35), (33, 70)], (40, 35), (3, 8))
)
def test_qr_and_svd(target, make, shape):
    a = make(2, *shape)
    f = staged.compile(lambda a: (la.qr(a, "complete"), la.svd(a)), target=target)
    (q, r), (u, s, vh) = f(a)
    for found, wanted in zip((q, r), np.linalg.qr(a, "complete"), strict=True):
        assert_close(found, wanted, 2e-5)
    assert_close(s, np.linalg.svdvals(a))
    assert_close(u[..., : min(shape)] * s[:, None] @ vh[:, : min(shape)], a, 1e-5)
    assert_orthonormal(u)
    assert_orthonormal(vh)


@on_targets
@each_kind
@pytest.mark.parametrize("size", mostly_long([1, 2, 3, 16, 45], 45))
def test_eigh_has_the_signs_of_the_interpreter(target, make, size):
    a = make(2, size, size)
    (values, vectors), wanted = staged.compile(la.eigh, target=target)(a), la.eigh(a)
    assert_close(values, np.linalg.eigvalsh((a + adjoint(a)) / 2))
    assert_close(vectors, wanted.eigenvectors, 2e-4)
    assert_orthonormal(vectors)


def hard_matrices(size=24):
    column, q = normal(size, 1), np.linalg.qr(normal(size, size))[0]
    spectra = (
        np.logspace(0, -12, size),
        np.repeat([1, 2], size // 2),
        np.repeat([1, -1, 0], size // 3),
    )
    others = [np.zeros((size, size)), np.eye(size), np.ones((size, size)), column @ column.T]
    scaled = [(q + q.T) * scale for scale in (1e30, 1e-30)]
    return np.float32([*(q * values @ q.T for values in spectra), *others, *scaled])


@on("cpu", long=["vulkan"])
def test_ranks_ties_and_extreme_scales(target):
    a = hard_matrices()
    f = staged.compile(lambda a: (la.eigh(a), la.svd(a), la.qr(a)), target=target)
    (values, vectors), (u, s, vh), (q, r) = jax.tree.map(np.float64, f(a))
    for found in vectors * values[:, None] @ adjoint(vectors), u * s[:, None] @ vh, q @ r:
        for one, wanted in zip(found, np.float64(a), strict=True):
            assert_close(one, wanted, 1e-5)
    for basis in vectors, u, vh, q:
        assert_orthonormal(basis)


@on_each_target
def test_singular_and_nan_matrices_give_what_jax_gives(target):
    repeated = np.float32([[1, 2, 0, 1], [2, 4, 0, 2], [0, 1, 1, 0], [1, 0, 2, 4]])
    a = np.stack(
        [np.zeros((4, 4), "f"), repeated, -np.eye(4, dtype="f"), np.full((4, 4), np.nan, "f")]
    )

    def f(la, a):
        exact = la.det(a), la.det(a[:, :2, :2]), la.slogdet(a[:3]), la.cholesky(a)
        return jax.tree.leaves(exact), [la.inv(a), la.solve(a, a[1, 0]), *la.eigh(a), *la.svd(a)]

    (exact, others), wanted = staged.compile(lambda a: f(la, a), target=target)(a), f(jnp.linalg, a)
    assert_same(exact, wanted[0])
    for found, expected in zip(others, wanted[1], strict=True):
        finite = (np.isfinite(x).reshape(4, -1).all(1).tolist() for x in (found, expected))
        assert next(finite) == next(finite)
    assert_same(f(la, a)[0], wanted[0])


def test_the_gradient_of_a_singular_determinant_is_the_cofactors():
    a = np.float32([[1, 2, 0, 1], [2, 4, 0, 2], [0, 1, 1, 0], [1, 0, 2, 4]])
    for matrix in a, 0 * a:
        assert_same(
            staged.compile(staged.grad(la.det))(matrix), jax.grad(jnp.linalg.det)(matrix), 1e-5, 30
        )


def test_second_derivatives():
    def f(la, a):
        definite = a @ a.T + np.eye(4, dtype="f")
        parts = la.slogdet(a)[1], la.det(a), la.inv(a)[0, 1], la.cholesky(definite)[3, 1]
        return sum(parts) + la.eigh(definite)[0][0] + la.svd(a)[1][1] + la.qr(a)[1][0, 2]

    a = normal(4, 4) + 3 * np.eye(4, dtype="f")
    found = staged.compile(staged.hessian(lambda a: f(la, a)))(a)
    assert_close(found, np.asarray(jax.jit(jax.hessian(lambda a: f(jnp.linalg, a)))(a)), 1e-4)


@on("cpu", long=["vulkan"])
def test_float64(target):
    if has_float64(target):
        a = np.float64(normal(36, 36))
        inverse, values = staged.compile(lambda a: (la.inv(a), la.svdvals(a)), target=target)(a)
        assert_close(inverse, np.linalg.inv(a), 1e-12)
        assert_close(values, np.linalg.svdvals(a), 1e-14)


def test_a_precision_narrows_neither_a_factorisation_nor_its_gradient():
    a = normal(40, 40) + 40 * np.eye(40, dtype="f")
    f = staged.compile(
        staged.grad(lambda a: la.cholesky(a).sum() + la.inv(a).sum()), precision="float16"
    )
    assert "float16" not in f.lower(a).as_text("main")


def test_a_frozen_matrix_is_factored_once():
    a, b = normal(50, 50), normal(50)
    f = staged.compile(lambda b: la.solve(a, b))
    assert "lu(" in f.lower(b).as_text("prepare")
    assert_close(f(b), np.linalg.solve(a, b), 1e-4)


def test_the_batch_and_the_right_hand_sides_may_vary():
    def f(a, b):
        a = a + 9 * np.eye(34, dtype="f")
        return la.solve(a, b), la.cholesky(a @ a.mT), la.svdvals(a[:, :5, :4])

    calls = [(normal(n, 34, 34), normal(34, k)) for n, k in ((3, 5), (1, 1), (2, 20))]
    f = check_varying(f, ("n<=3, _, _", "_, k<=20"), calls, tolerance=1e-4, terms=10)
    assert compilations(f) == 1


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (3, 0), (0, 3)])
def test_empty_matrices(shape):
    a = np.zeros(shape, "f")
    names = ["qr", "svd"] + ["inv", "det", "slogdet", "cholesky", "eigh"] * (shape[-1] == shape[-2])
    for function, reference in ((getattr(la, name), getattr(np.linalg, name)) for name in names):
        for found in function(a), staged.compile(function)(a):
            assert_same(jax.tree.leaves(found), jax.tree.leaves(reference(a)))


def test_mistakes_are_named():
    with pytest.raises(ShapeError, match=r"inv needs square matrices.*float32\[2,3\]"):
        la.inv(normal(2, 3))
    with pytest.raises(ShapeError, match="must be a vector of 3"):
        la.solve(normal(3, 3), normal(2))
    with pytest.raises(UnsupportedError, match="full_matrices=False"):
        staged.grad(lambda a: la.svd(a).U.sum())(normal(3, 2))
