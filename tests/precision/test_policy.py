"""Policies, scopes, and `mixed_precision` among the other transforms."""

import json
import pickle

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged import Policy, nn
from staged.errors import ArgumentError, PolicyError, PrecisionWarning
from tests.harness import ROOT, assert_same, normal, on_each_target, relative_error

#: Rounds to 1 in float16 and in bfloat16, so a product with the identity shows its dtype.
X, EYE = np.full((4, 4), 1 + 2.0**-12, np.float32), np.eye(4, dtype=np.float32)


def four_products(x):
    with staged.named_scope("encoder"):
        first = x @ EYE
        with staged.named_scope("mlp"):
            second = (x * 2) @ EYE / 2
    return first, second, (x * 4) @ EYE / 4, nn.conv(x[None], EYE[..., None])[0]


def narrowed(results):
    return [bool((result == 1).all()) for result in results]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (Policy(), [1, 1, 1, 1]),
        (Policy("float32"), [0, 0, 0, 0]),
        (Policy("bfloat16", ops={"conv": "never"}), [1, 1, 1, 0]),
        (Policy(scopes={"encoder": "never"}), [0, 0, 1, 1]),
        (Policy(scopes={"encoder": "never", "mlp": "always"}), [0, 1, 1, 1]),
        (Policy(ops={"matmul": "never"}, scopes={"encoder/mlp": "always"}), [0, 1, 0, 1]),
        (Policy(scopes={"encoder": "never"}, sites={"encoder/matmul:0": "always"}), [1, 0, 1, 1]),
        (Policy(sites={"matmul:0": "never", "conv:0": "follow"}), [1, 1, 0, 0]),
    ],
)
def test_overrides(policy, expected):
    f = staged.compile(four_products, precision=policy)
    assert narrowed(f(X)) == expected and f.policy == policy


@on_each_target
@pytest.mark.parametrize(
    ("mode", "expected"), [("never", [0, 0]), ("follow", [1, 0]), ("always", [1, 1])]
)
def test_elementwise_modes(target, mode, expected):
    def f(ones, tiny):
        return ones @ EYE + tiny, ones + tiny

    f = staged.compile(f, target=target, precision=Policy(ops={"elementwise": mode}))
    assert narrowed(f(np.ones_like(X), X - 1)) == expected


@on_each_target
def test_a_narrowed_elementwise_op_is_guarded(target):
    policy = Policy(ops={"elementwise": "follow"})
    f = staged.compile(lambda x: snp.exp(x @ EYE * 16) * 1e-6, target=target, precision=policy)
    with pytest.warns(PrecisionWarning, match="exp:0 overflows"):
        assert_same(f(X), np.full_like(X, np.exp(16) * 1e-6), 1e-3)


@on_each_target
def test_sums_accumulate_in_float32_whatever_the_policy(target):
    policy = Policy(ops=dict.fromkeys(["elementwise", "reduction"], "always"))
    f = staged.compile(lambda x: (x * x).sum(1), target=target, precision=policy)
    assert_same(f(np.full((2, 4097), 300, np.float32)), np.float32([9e4 * 4097] * 2), 1e-6)


def test_every_spelling_of_full_precision():
    def product(x):
        return x @ EYE

    def f(x):
        with staged.full_precision:
            first = product(x)
        with staged.full_precision():
            second = staged.scan(lambda c, _: (product(c), None), x, length=2)[0]
            third = staged.mixed_precision(product, "float16")(x)
        decorated = staged.full_precision(product), staged.full_precision()(product)
        return first, second, third, *(g(x) for g in decorated), product(x)

    assert narrowed(staged.compile(f, precision="float16")(X)) == [0, 0, 0, 0, 0, 1]
    with staged.full_precision:  # It is no ambient option: a cached trace cannot inherit it.
        assert narrowed([staged.compile(product, precision="float16")(X)]) == [1]


def test_full_precision_holds_under_transforms():
    wide = staged.full_precision(lambda w: (X @ w * X).sum())

    def f(w):
        return staged.grad(wide)(w), staged.vmap(wide)(w[None]), staged.jvp(wide, (w,), (w,))

    assert "float16" not in str(staged.compile(f, precision="float16").lower(X).graph)


def test_mixed_precision_alone_and_under_vmap():
    f = staged.mixed_precision(lambda x, w: x @ w, "float16")
    assert "convert(x, dtype=float16)" in str(f.trace(X, EYE))
    assert narrowed([f(X, EYE), staged.vmap(f, (0, None))(X, EYE)]) == [1, 1]
    # Each member is an inner product, and stays wide although together they would be a matvec.
    assert narrowed([staged.vmap(f, (0, None))(X, EYE[0])]) == [0]
    with pytest.warns(PrecisionWarning):
        assert_same(staged.compile(staged.vmap(f, (0, None)))(X * 1e5, EYE), X * 1e5)


def test_an_inner_precision_outranks_the_callers():
    inner = staged.compile(lambda x: x @ EYE, precision="float32")
    f = staged.compile(lambda x: (inner(x), x @ EYE), precision="float16")
    assert narrowed(f(X)) == [0, 1]


def test_a_learnt_site_is_not_applied_to_another_graph():
    def f(x, extra):
        return (x.T @ EYE if extra else x), x @ EYE

    f = staged.compile(f, precision="float16", static_argnums=1)
    with pytest.warns(PrecisionWarning):
        f(X * 1e5, False)
    assert narrowed(f(X, True)) == [1, 1]


def test_saving_and_loading(tmp_path):
    policy = Policy(
        "bfloat16",
        ops={"elementwise": "follow"},
        scopes={"encoder/mlp": "never"},
        sites={"matmul:0": "never"},
        site_count=4,
    )
    policy.save(tmp_path / "policy.json")
    assert [path.name for path in tmp_path.iterdir()] == ["policy.json"]
    stored = Policy.load(ROOT / "tests/data/policy_v1.json")
    copies = Policy.load(tmp_path / "policy.json"), pickle.loads(pickle.dumps(policy)), stored
    assert {policy, *copies, eval(repr(policy))} == {policy}
    with pytest.raises(FileNotFoundError, match="missing"):
        policy.save(tmp_path / "missing/policy.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version 3"),
        ({"format": "other"}, "not a policy"),
        ({"dtype": "int2"}, "unknown precision 'int2'"),
        ({"ops": {"matmul": "sometimes"}}, "unknown mode 'sometimes'"),
        ({"ops": {"dense": "never"}}, "unknown kind of op 'dense'"),
        ({"sites": ["matmul:0"]}, "must map names to modes"),
        ({"site_count": "4"}, "not a count"),
        ({"extra": 1}, "unknown field 'extra'"),
        (b'{"format": "staged.pol', "not JSON"),
        (b"\xff\x00\x81", "not JSON"),
        (b'{"sites": {"matmul:0": "never"}, "sites": {}}', "the key 'sites' twice"),
        (b'{"sites": {"matmul:0": "never", "matmul:0": "always"}}', "the key 'matmul:0' twice"),
    ],
)
def test_a_bad_file(tmp_path, change, message):
    if isinstance(change, dict):
        change = json.dumps({**json.loads(Policy().to_json()), **change}).encode()
    (tmp_path / "bad.json").write_bytes(change)
    with pytest.raises(PolicyError, match=f"bad.json: .*{message}"):
        Policy.load(tmp_path / "bad.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    policy = Policy(scopes={"décodeur": "never"}, sites={"matmul:0": "never"})
    text = json.dumps(json.loads(policy.to_json()), ensure_ascii=False, indent=2)
    (tmp_path / "policy.json").write_text(text, encoding, newline="\r\n")
    assert Policy.load(tmp_path / "policy.json") == policy
    assert Policy.from_json("\N{BYTE ORDER MARK}" + text) == policy


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Policy(sites={"matmul:1": "never"}), "site 'matmul:1'"),
        (Policy(scopes={"decoder": "never"}), "scope 'decoder'"),
        (Policy(site_count=5), "with 5 products and convolutions, and this one has 4"),
    ],
)
def test_a_policy_that_does_not_fit(policy, message):
    with pytest.raises(PolicyError, match=message):
        staged.compile(four_products, precision=policy)(X)


def chain(planted, xs):
    """Fifty products. The planted one takes a small difference of large values."""
    x, mixers = xs, np.linalg.qr(normal(50, 16, 16))[0]
    for number, mixer in enumerate(mixers):
        x = (x + 300) @ mixer - 300 * mixer.sum(0) if number == planted else x @ mixer
    return x


@pytest.mark.parametrize("planted", [0, 31, 49])
def test_calibration_finds_a_planted_site(planted):
    f, samples = staged.compile(chain, static_argnums=0), [normal(8, 16), normal(8, 16, seed=1)]
    policy = staged.calibrate(f, [(planted, x) for x in samples], tolerance=4e-3)
    assert f"matmul:{planted}" in policy.sites and len(policy.sites) <= 3
    calibrated = staged.compile(chain, precision=policy, static_argnums=0)
    assert all(
        1e-4 < relative_error(calibrated(planted, x), f(planted, x)) <= 4e-3 for x in samples
    )


def test_calibration_through_loops_overflow_and_several_shapes():
    w = normal(16, 16) / 4

    def f(x):
        x = staged.fori_loop(0, 2, lambda i, y: (y + 100) @ w - 100 * w.sum(0), x @ w)
        return (x * 1e5) @ w @ w * 1e-5, x @ w

    policy = staged.calibrate(f, [normal(3, 16), normal(5, 16)], tolerance=2e-3)
    assert set(policy.sites) == {"matmul:1", "matmul:2", "matmul:3"}
    assert staged.calibrate(lambda x: x @ w, [normal(3, 16)], tolerance=0.1) == Policy()
    assert len(staged.calibrate(f, [normal(3, 16)], tolerance=1e-9).sites) == 5


@pytest.mark.parametrize(
    ("samples", "tolerance"), [([], 1), (X, 1), ([X], 0), ([X], float("nan")), ([X], "1")]
)
def test_calibration_refuses(samples, tolerance):
    with pytest.raises(ArgumentError):
        staged.calibrate(four_products, samples, tolerance=tolerance)
