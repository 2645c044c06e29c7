"""Whatever a function can tell of its arguments, a call sees. The reference is plain Python."""

import collections
import copy
import dataclasses
import functools
import gc
import logging
import pickle
import threading
import types
import weakref

import numpy as np
import optree
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import staged
import staged.numpy as snp
from staged.errors import ArgumentError, DTypeError, RecompileWarning, TracerError
from tests.harness import EXAMPLES, assert_same, on_each_target, small_integers

X, A, B = np.float32([1, 2]), np.float32([1]), np.float32([2])


def joined(d):
    return snp.concatenate(list(d.values()))


@on_each_target
def test_the_order_of_a_dict(target):
    f = staged.compile(joined, target=target)
    assert_same([f({"a": A, "b": B}), f({"b": B, "a": A})], [X, X[::-1]])


@pytest.mark.parametrize(
    "make",
    [
        lambda: staged.compile(joined),
        lambda: lambda d, f=staged.compile(lambda t: joined(t[0]["in"])): f([{"in": d}]),  # noqa: B008
        lambda: lambda d, f=staged.compile(joined): f(collections.defaultdict(list, d)),  # noqa: B008
        lambda: lambda d, f=staged.compile(joined): f(staged.freeze(d)),  # noqa: B008
        lambda: lambda d, f=staged.compile(lambda **d: joined(d)): f(**d),  # noqa: B008
        lambda: staged.compile(joined).lower({"a": A, "b": B}).compile(),
    ],
    ids=["plain", "nested", "defaultdict", "frozen", "keywords", "compiled ahead"],
)
def test_the_order_of_a_dict_wherever_it_is(make):
    f = make()
    for _ in range(2):
        assert_same([f({"a": A, "b": B}), f({"b": B, "a": A})], [X, X[::-1]])


def test_an_order_that_changes_nothing_compiles_nothing():
    f = staged.compile(lambda d, a, b: d["a"] - d["b"] + a - b)
    results = [f({"a": A, "b": B}, a=A, b=B), f({"b": B, "a": A}, b=B, a=A)]
    assert_same(results, [2 * (A - B)] * 2)
    assert f.cache_info() == (1, 0, 1)


@dataclasses.dataclass(frozen=True)
class Config:
    k: object


@optree.dataclasses.dataclass(namespace="one")
class Scaled:
    x: object
    k: object = optree.dataclasses.field(pytree_node=False)


@pytest.mark.parametrize(
    ("hold", "read", "static"),
    [
        (Config, lambda c: c.k, 1),
        (Config, lambda c: c.k, ()),
        (lambda k: (Config((k,)),), lambda c: c[0].k[0], 1),
        (lambda k: frozenset([k]), min, 1),
        (lambda k: {k: None}, min, ()),
        (lambda k: Scaled(None, k), lambda c: c.k, ()),
        (lambda k: staged.freeze(Scaled(None, k)), lambda c: c.k, ()),
        (lambda k: Scaled(None, Config(k)), lambda c: c.k.k, ()),
    ],
)
def test_equal_numbers_of_different_types_differ_wherever_they_are(hold, read, static):
    f, x = staged.compile(lambda x, c: x * read(c), static_argnums=static), np.int8([100])
    assert_same([f(x, hold(2)), f(x, hold(2.0))], [np.int8([-56]), np.float32([200])])


def test_a_named_tuple_that_checks_its_fields():
    class Vectors(collections.namedtuple("Vectors", "a b")):
        def __new__(cls, a, b):
            assert a.ndim == b.ndim == 1
            return super().__new__(cls, a, b)

    f = staged.compile(lambda v: v.a - v.b)
    assert_same([f(Vectors(A, B)), f(Vectors(B, A))], [A - B, B - A])


def test_metadata_that_is_written_into():
    f, tree = staged.compile(lambda s: s.x * s.k[0]), Scaled(X, [2])
    f(tree)
    tree.k[0] = 3
    assert_same(f(tree), X * 3)


class Layer:
    def __init__(self):
        self.w, self.gain, self.rounds = np.float32([2, 2]), 1.0, 1
        self.inner = [types.SimpleNamespace(table={"bias": np.zeros((2, 3), np.float32)[:, 0]})]
        self.activation, self.myself = lambda x: x, self
        self.lock, self.log = threading.Lock(), logging.getLogger(__name__)

    def forward(self, x):
        self.log.debug("forward")
        for _ in range(self.rounds):
            # The arrays are NumPy's, so plain Python can read them.
            x = x * self.w * self.gain if self.w.sum() > 0 else x - max(self.w.tolist())
        return self.activation(x + self.inner[0].table["bias"])


class CallableLayer(Layer):
    __call__ = Layer.forward


CHANGES = [
    lambda m: setattr(m, "w", np.float32([3, 3])),
    lambda m: m.w.fill(-4),
    lambda m: setattr(m, "w", np.float32([5])),
    lambda m: setattr(m, "gain", 2.0),
    lambda m: setattr(m, "rounds", 2),
    lambda m: m.inner[0].table["bias"].fill(7),
    lambda m: m.inner.insert(0, types.SimpleNamespace(table={"bias": X})),
    lambda m: setattr(m, "activation", snp.negative),
]


@on_each_target
def test_a_model_object(target):
    f, m = staged.compile(lambda m, x: m(x), target=target), CallableLayer()
    for change in [lambda m: None, *CHANGES[:2]]:
        change(m)
        assert_same(f(m, X), m(X))


@pytest.mark.parametrize(
    ("hold", "call"),
    [
        (lambda m: m, lambda m, x: m.forward(x)),
        (lambda m: {"net": m}, lambda p, x: p["net"].forward(x)),
        (lambda m: m.forward, lambda f, x: f(x)),
        (lambda m: functools.partial(Layer.forward, m), lambda f, x: f(x)),
        (lambda m: staged.freeze([m.forward]), lambda p, x: p[0](x)),
    ],
    ids=["itself", "in a tree", "its method", "in a partial", "in a frozen tree"],
)
def test_every_change_to_an_object_is_seen(hold, call, caplog):
    f, m = staged.compile(call), Layer()
    passed = hold(m)
    with caplog.at_level(logging.INFO, "staged"):
        for change in [lambda m: None, *CHANGES]:
            change(m)
            assert_same([f(passed, X), f(passed, X)], [m.forward(X)] * 2)
    assert len(caplog.messages) == 1 + len(CHANGES)


@pytest.mark.parametrize("options", [{}, {"slots": True}, {"frozen": True}, {"eq": False}])
def test_dataclasses_of_arrays(options):
    kind = dataclasses.make_dataclass("Weights", ["w"], **options)
    f, first, second = staged.compile(lambda m, x: x * m.w), kind(X.copy()), kind(-X)
    assert_same([f(first, X), f(second, X)], [X * X, -X * X])
    first.w[:] = 5
    assert_same([f(first, X), f(second, X)], [X * 5, -X * X])
    assert f.cache_info().misses == 1


def test_a_dict_whose_keys_are_its_attributes():
    class Weights(dict):
        __getattr__ = dict.__getitem__

    f, m = staged.compile(lambda m, x: x * m.w), Weights(w=X.copy())
    f(m, X)
    m.w[:] = 3
    assert_same(f(m, X), X * 3)


def test_new_weights_in_an_object_compile_nothing_and_the_tenth_trace_warns():
    f, m = staged.compile(lambda m, x: x @ m.w), types.SimpleNamespace()
    x = small_integers(3, 40)
    with pytest.warns(RecompileWarning, match="an object among the arguments"):
        for seed in range(12):
            m.w = small_integers(40, 40, seed=seed)
            assert_same(f(m, x), x @ m.w)
    assert f.cache_info() == (11, 0, 1) and len(f._cache.entries) == 1


def test_a_function_that_changes_its_argument_sees_that():
    def count(m, x):
        m.calls += 1
        return x * m.calls

    f, m = staged.compile(count), types.SimpleNamespace(calls=0)
    assert_same([f(m, X), f(m, X)], [X, X * 2])


def test_objects_are_not_kept_alive_nor_are_their_copies():
    f = staged.compile(lambda m, x: m(x))
    for _ in range(3):
        f(m := CallableLayer(), X)
        alive = weakref.ref(m)
        del m
        gc.collect()
        assert alive() is None and len(f._cache.entries) == 1


def test_code_that_was_compiled_ahead_sees_an_object_too():
    compiled = staged.compile(lambda m, x: m(x)).lower(m := CallableLayer(), X).compile()
    m.w[:] = 3
    assert_same(compiled(m, X), X * 3)
    with pytest.raises(ArgumentError, match="differ from those"):
        compiled(m, A)


@pytest.mark.parametrize("value", [object(), {1}, range(2)])
def test_what_is_neither_an_array_nor_has_attributes_is_refused(value):
    with pytest.raises(DTypeError, match="the argument m is a"):
        staged.compile(lambda m: 0)(value)


@on_each_target
def test_traced_arrays_can_be_copied_but_not_pickled(target):
    f = staged.compile(lambda p: copy.deepcopy(p)["w"] + copy.copy(p["w"]), target=target)
    assert_same(f({"w": X}), X * 2)
    with pytest.raises(TracerError, match="pickle needs the value"):
        staged.compile(pickle.dumps)(X)


@on_each_target
def test_classes_of_any_namespace_are_pytrees(target):
    @dataclasses.dataclass
    class Pair:
        a: object
        b: object

    def loss(p):
        return (p.a * p.b.x * p.b.k).sum()

    optree.register_pytree_node(
        Pair, lambda p: ((p.a, p.b), None), lambda _, parts: Pair(*parts), namespace="another"
    )
    f = staged.compile(staged.grad(loss), target=target)
    for tree in Pair(X, Scaled(-X, 3)), staged.freeze(Pair(X, Scaled(-X, 3))):
        gradient = f(tree)
        assert_same([gradient.a, gradient.b.x], [-3 * X, 3 * X])
    optree.unregister_pytree_node(Pair, namespace="another")
    with pytest.raises(DTypeError, match="a Pair"):
        staged.freeze(Pair(X, X))


@given(st.lists(st.permutations("abcd"), min_size=2, max_size=4), st.booleans())
@settings(max_examples=EXAMPLES // 4)
def test_a_shortcut_finds_each_leaf_whatever_the_order(orders, by_keyword):
    def mixed(a, b, c, d):
        return (a - 2 * b[1]["z"] + 4 * b[1]["y"]) * c + 8 * d

    f = staged.compile(mixed if by_keyword else lambda given: mixed(**given))
    for order in orders:
        for a, y, z in (X, X, X), (X, X + 3, -X):
            values = {"a": a, "b": [None, {"z": z, "y": y}], "c": 2, "d": a.item(0)}
            given = {name: values[name] for name in order}
            assert_same(f(**given) if by_keyword else f(given), mixed(**given))
