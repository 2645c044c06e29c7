"""`staged.debug`: what is printed, in which order, and which line is blamed for a NaN."""

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged import debug, nn
from staged.errors import ArgumentError, PrecisionWarning
from tests.harness import assert_same, normal, on_each_target

X = np.float32([1, 2])


def chatty(x):
    debug.print("start {} {name}", x, name="a")

    def trip(total, step):
        staged.cond(step > 1, lambda: debug.print("big {:.1f}", step), lambda: debug.print("small"))
        return total + step, None

    def goes_on(n):
        debug.print("test {}", n)
        return n < 2

    total, _ = staged.scan(trip, 0.0, x, reverse=True)
    staged.while_loop(goes_on, lambda n: (debug.print("body {}", {"n": n}["n"]), n + 1)[1], 0)
    for _ in range(2):
        debug.print("end")
    return total


LINES = [
    "start [1. 2.] a",
    "big 2.0",
    "small",
    "test 0",
    "body 0",
    "test 1",
    "body 1",
    "test 2",
    "end",
    "end",
]


def printed(capsys):
    return capsys.readouterr().out.splitlines()


@on_each_target
def test_each_call_prints_in_order(target, capsys):
    f = staged.compile(chatty, target=target)
    assert [f(X), f(X)] == [3, 3]
    assert printed(capsys) == LINES * 2


def test_outside_compile(capsys):
    chatty(X)
    assert printed(capsys) == LINES


@pytest.mark.parametrize("wrap", [staged.compile, lambda f: f])
@pytest.mark.parametrize("inner", [staged.checkpoint, staged.compile, staged.mixed_precision])
def test_a_gradient_prints_once(wrap, inner, capsys):
    assert_same(wrap(staged.grad(inner(chatty)))(X), np.ones(2, "f"))
    assert printed(capsys) == LINES


def test_a_backward_rule_prints_the_cotangent_of_each_trip(capsys):
    spy = staged.custom_vjp(lambda x: x)
    spy.defvjp(lambda x: (x, None), lambda _, t: (debug.print("back {}", t), (t,))[1])
    staged.compile(staged.grad(lambda x: staged.fori_loop(0, 3, lambda _, y: 2 * spy(y), x)))(1.0)
    assert printed(capsys) == ["back 2.0", "back 4.0", "back 8.0"]


def test_vmap_prints_each_member_and_sizes_may_vary(capsys):
    f = staged.compile(staged.vmap(lambda x: (debug.print("{} {}", x, 5), x)[1]), shapes=("n<=9",))
    f(X), f(X[:1])
    assert printed(capsys) == ["1.0 5", "2.0 5", "1.0 5"]


def test_a_call_that_is_run_again_prints_once_and_keeps_its_donation(capsys):
    def step(x):
        debug.print("{}", (x @ x.T).max())
        return x + 1

    with pytest.warns(PrecisionWarning):
        found = staged.compile(step, precision="float16", donate_argnums=0)(
            np.full((4, 4), 2**17, "f")
        )
    assert isinstance(found, staged.DeviceArray) and [float(x) for x in printed(capsys)] == [2**36]


def test_a_long_loop_says_what_it_left_out(capsys):
    staged.compile(lambda n: staged.fori_loop(0, n, lambda at, _: debug.print("{}", at), None))(
        10_007
    )
    *shown, last = printed(capsys)
    assert shown == list(map(str, range(10_000))) and "7 more trips" in last


def test_mistakes_are_refused(tmp_path):
    with pytest.raises(ArgumentError, match=r"does not fit(?s:.*)test_debug\.py"):
        staged.compile(lambda x: debug.print("{} {}", x))(X)
    with pytest.raises(ArgumentError, match="cannot print"):
        staged.export(chatty, X, path=tmp_path / "f.o")


def model(x):
    masked = nn.softmax(snp.where(x > 0, x, -snp.inf)) + snp.where(x > 1, snp.log(x - 1), 0)
    scaled = masked / (x - 2)
    root = snp.sqrt(x - 1)
    return staged.fori_loop(0, 3, lambda _, y: snp.exp(y), scaled + root).sum()


@pytest.mark.parametrize(
    ("x", "kind", "operation", "code"),
    [
        ([1, 2], "infinity", "div", "scaled ="),
        ([-1, 1], "NaN", "sqrt", "root ="),
        ([1, 9], "infinity", "exp", "return"),
    ],
)
def test_the_first_line_is_named(x, kind, operation, code):
    for function in model, staged.compile(model, precision="float16"):
        found = debug.find_nan(function, np.float32(x))
        assert (found.kind, found.operation) == (kind, operation) and found.code.startswith(code)
        assert "test_debug.py:" in found.source and found.source in str(found)


def test_what_is_meant_or_hidden_is_not_a_finding():
    assert debug.find_nan(model, np.float32([1, 1.5])) is None
    assert debug.find_nan(lambda x, mask: nn.softmax(x + mask), X, np.float32([0, -np.inf])) is None
    assert debug.find_nan(snp.nanmean, np.float32([1, np.nan])) is None


def test_gradients_arguments_and_unguarded_narrowing():
    assert "gives infinity" in str(debug.find_nan(staged.grad(lambda x: snp.sqrt(x).sum()), X - 1))
    assert "the argument x holds NaN" in str(debug.find_nan(lambda x: x + 1, X * np.nan))
    f = staged.compile(lambda x: x @ x, precision="float16", on_overflow="ignore")
    assert debug.find_nan(f, 1e6 * normal(4, 4)).operation == "convert"
