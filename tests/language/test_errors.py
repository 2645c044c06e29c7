"""Bad input gets an error that names the cause, the user's line and the choices."""

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged import Target, nn
from staged.errors import (
    ArgumentError,
    DTypeError,
    ShapeError,
    TargetError,
    TracerError,
    UnsupportedError,
)
from tests.harness import normal

X = normal(2, 3)
IMAGE = normal(1, 3, 4, 4)


def _assign(x):
    x[0] = 1


WHILE_TRACING = [
    (lambda x: x @ x, ShapeError, r"float32\[2,3\] with float32\[2,3\]: 3 != 2(?s:.*)argument x"),
    (lambda x: x + x.T, ShapeError, r"cannot broadcast float32\[2,3\] with float32\[3,2\]"),
    (lambda x: x.reshape(4, -1), ShapeError, "cannot reshape"),
    (lambda x: x.reshape(7), ShapeError, "6 != 7"),
    (lambda x: x.sum(2), ShapeError, "axes are -2 to 1"),
    (lambda x: x.transpose(0), ShapeError, "each axis exactly once"),
    (lambda x: x[0, 0, 0], ShapeError, "too many indices"),
    (lambda x: x[:0][0], ShapeError, "outside"),
    (lambda x: x[:0].max(), ShapeError, "no elements"),
    (lambda x: snp.concatenate([x, x.T]), ShapeError, "other axes must be equal"),
    (lambda x: x[0, 0].reshape((1,) * 70), ShapeError, "at most 64 axes"),
    (lambda x: snp.zeros((10**7,) * 3), ShapeError, "too large"),
    (lambda x: snp.zeros((-1, 2)), ShapeError, "negative"),
    (lambda x: snp.einsum("ij,ij", x, x.T), ShapeError, "sizes 2 and 3"),
    (lambda x: nn.conv(IMAGE, normal(8, 4, 3, 3)), ShapeError, "C = 3 and groups = 1"),
    (lambda x: nn.conv(IMAGE, normal(8, 3, 5, 5)), ShapeError, "does not fit"),
    (lambda x: nn.conv(x, x), ShapeError, "layout NCW, NCHW or NCDHW"),
    (lambda x: nn.batch_norm(IMAGE, x[0], x[:, 0]), ShapeError, "variance is float32.2.,"),
    (lambda x: nn.max_pool(IMAGE, 2, layout="HWC"), ArgumentError, "layouts are NCW, NCHW"),
    (lambda x: nn.max_pool(IMAGE, 2, stride=0), ArgumentError, "positive integers"),
    (lambda x: nn.avg_pool(IMAGE, 2, padding="full"), ArgumentError, "'SAME', 'VALID'"),
    (lambda x: x.astype("datetime64"), DTypeError, "dtypes are bool, int8"),
    (lambda x: snp.polyfit, UnsupportedError, "staged.numpy.polyfit is not supported"),
    (lambda x: np.unique(x), TracerError, "unique.*depends on the data(?s:.*)size="),
    (lambda x: np.linalg.eig(x), UnsupportedError, "numpy.linalg.eig is not"),
    (lambda x: staged.grad(snp.sin)(x), ShapeError, "one scalar result"),
    (lambda x: staged.vmap(snp.add)(x, x.T), ShapeError, r"\[2, 3\]"),
    (lambda x: staged.cond(True, lambda: x, lambda: x.T), ShapeError, "branches of cond differ"),
    (lambda x: staged.fori_loop(0, 2, lambda i, c: c.T, x), ShapeError, "carry"),
    (lambda x: x & x, DTypeError, "takes bool, int8"),
    (lambda x: x[x], DTypeError, "must be integers"),
    (lambda x: x + "1", DTypeError, "got str"),
    (lambda x: x.astype("int8") + 300, DTypeError, "300 does not fit in int8"),
    (lambda x: x if x.sum() > 0 else -x, TracerError, "snp.where"),
    (lambda x: float(x[0, 0]), TracerError, "astype"),
    (lambda x: x[x > 0], TracerError, "snp.where"),
    (lambda x: np.asarray(x), TracerError, "staged.numpy"),
    (lambda x: snp.zeros(x.argmax()), TracerError, "static_argnums"),
    (_assign, TracerError, "in place"),
]


@pytest.mark.parametrize(("function", "error", "message"), WHILE_TRACING)
def test_errors_while_tracing(function, error, message):
    with pytest.raises(error, match=message) as caught:
        staged.compile(function)(X)
    line = function.__code__.co_firstlineno + (function is _assign)
    assert f"at test_errors.py:{line}  " in str(caught.value)
    assert snp.add(1, 2) == 3  # No trace was left running.


identity = staged.compile(lambda params: params)

AT_THE_CALL = [
    (lambda: staged.compile(target="cuda"), TargetError, "'cuda'(?s:.*)'cpu', 'vulkan'"),
    (lambda: staged.compile(target=np.zeros(2)), TargetError, "'cpu', 'vulkan'"),
    (lambda: staged.compile(precision="fp16"), ArgumentError, "'float32', 'float16', 'bfloat16'"),
    (lambda: staged.compile("vulkan"), ArgumentError, "by keyword"),
    (lambda: staged.compile(lambda x: x, static_argnums=1), ArgumentError, "parameters are: x"),
    (lambda: staged.compile(lambda x: 0, static_argnums=0)([1]), ArgumentError, "cannot be hashed"),
    (lambda: Target.cpu(features="sse9"), TargetError, "'avx512', 'avx2', 'baseline', 'neon'"),
    (lambda: Target.cpu(threads=0), TargetError, "from 1 to"),
    (lambda: identity({"w": X.astype(str)}), DTypeError, r"params\['w'\](?s:.*)dtypes are"),
    (lambda: identity([np.array(["a"])]), DTypeError, r"params\[0\] has the unsupported dtype"),
    (lambda: identity(object()), DTypeError, "static_argnums"),
    (lambda: identity(2**70), DTypeError, "does not fit"),
    (lambda: identity(np.ma.masked_array([1.0])), DTypeError, "masked"),
    (lambda: staged.compile(lambda: {1, 2})(), DTypeError, "the result is a set"),
    (lambda: staged.freeze({"w": object()}), DTypeError, r"tree\['w'\]"),
    (lambda: identity.lower(X).compile()(X.T), ArgumentError, r"params: float32\[2,3\]"),
    (lambda: identity.lower(X).as_text("spirv"), ArgumentError, "'llvm', 'assembly'"),
    (lambda: staged.models.load("resnet"), ArgumentError, "choices are 'resnet50'"),
]


@pytest.mark.parametrize(("action", "error", "message"), AT_THE_CALL)
def test_errors_at_the_call(action, error, message):
    with pytest.raises(error, match=message) as caught:
        action()
    assert f"at test_errors.py:{action.__code__.co_firstlineno}  " in str(caught.value)


def test_a_kept_tracer_names_where_it_was_made():
    kept = []

    @staged.compile
    def f(x):
        kept.append(x * 2)
        return x

    f(X)
    uses = [
        lambda: kept[0] + 1,
        lambda: f(kept[0]),
        lambda: staged.compile(lambda x: x + kept[0])(X),
    ]
    for use in uses:
        with pytest.raises(TracerError, match=r"made at test_errors.py:\d+  kept.append\(x \* 2\)"):
            use()
    np.testing.assert_array_equal(f(X), X)


def test_a_bad_thread_count_in_the_environment(monkeypatch):
    monkeypatch.setenv("STAGED_NUM_THREADS", "many")
    with pytest.raises(TargetError, match="STAGED_NUM_THREADS=many"):
        staged.compile(lambda x: x)(X)
