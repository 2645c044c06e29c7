"""The cache in memory: when a function is traced again, and what is let go."""

import argparse
import copy
import functools
import gc
import logging
import string
import sys
import types
import typing
import weakref

import numpy as np
import pytest

import staged
from staged.errors import RecompileWarning
from staged.runtime.vulkan import system
from tests.harness import assert_same, on, small_integers

X = small_integers(4)
SCALE = 2
settings = types.ModuleType("settings")
settings.scale = 2


def direct(x):
    return x * SCALE


class Layer:
    def __call__(self, x):
        return direct(x)


compiled_direct = staged.compile(direct)


@pytest.mark.parametrize(
    "function",
    [
        direct,
        lambda x: staged.cond(True, lambda: x * SCALE, lambda: x),
        lambda x: direct(x),
        lambda x: compiled_direct(x),
        functools.partial(lambda f, x: f(x), direct),
        staged.vmap(direct),
        Layer(),
        Layer().__call__,
        lambda x: x * settings.scale,
    ],
)
def test_rebinding_a_global_traces_again(function, monkeypatch):
    f = staged.compile(function)
    assert_same([f(X), f(X), f(X)], [X * 2] * 3)
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 3)
    monkeypatch.setattr(settings, "scale", 3)
    assert_same([f(X), f(X)], [X * 3] * 2)
    assert f.cache_info() == (3, 0, 2)


def test_rebinding_a_closure_variable_reaches_every_signature_and_static_functions():
    w = X

    def shift(x):
        return x + w

    f, apply = staged.compile(shift), staged.compile(lambda g, x: g(x))
    f(X), f(X[None]), apply(shift, X)
    w = -X
    assert not (f(X).any() or f(X[None]).any() or apply(shift, X).any())


def test_an_equal_number_or_the_function_s_own_assignment_is_no_change():
    traces, scale = 0, 0.5

    @staged.compile
    def f(x):
        nonlocal traces
        traces += 1
        return x * scale

    for _ in range(2):
        f(X), f(X[1:])
        scale = float("0.5")
    assert traces == 2
    scale = 0.0
    f(X)
    scale = -0.0
    assert np.signbit(f(np.abs(X))).all()


def test_repeated_compiling_warns_once_and_each_miss_is_logged(caplog):
    f = staged.compile(lambda fixed, tree: fixed + tree["rate"].sum())
    with pytest.warns(RecompileWarning) as heard, caplog.at_level(logging.INFO, "staged"):
        for size in range(12):
            f(X, {"rate": np.zeros(size, np.int8)})
    (warning,) = heard
    assert "the argument tree['rate'] keeps changing" in str(warning.message)
    assert warning.filename == __file__
    assert caplog.messages[2].endswith("tree['rate'] changed from int8[1] to int8[2]")


@on("cpu", "vulkan")
def test_the_least_recently_used_signature_is_freed(target, monkeypatch):
    monkeypatch.setenv("STAGED_CACHE_SIGNATURES", "2")
    gc.collect()
    allocator, f = system.open_device(), staged.compile(lambda x: x + 1, target=target)
    before, executables = allocator.bytes_in_use, {}
    for size in 1, 2, 1, 3:
        f(X[:size])
        newest = max(f._cache.entries.values(), key=lambda entry: entry.last_used)
        executables[size] = weakref.ref(newest.specialization.compilation.load()._executable)
    assert [size for size, alive in executables.items() if alive()] == [1, 3]
    del newest
    f.clear_cache()
    assert not any(alive() for alive in executables.values()) and allocator.bytes_in_use == before
    assert_same(f(X[:1]), X[:1] + 1)
    assert f.cache_info() == (1, 0, 4)


class Net:
    factor = 2

    def __init__(self):
        self.w = 2

    def forward(self, x):
        return x * SCALE

    @property
    def scale(self):
        return SCALE

    @classmethod
    def of_class(cls, x):
        return x * cls.factor

    @staticmethod
    def unbound(x):
        return x * SCALE

    def __matmul__(self, x):
        return x * SCALE

    @staged.compile
    def apply(self, x):
        return x * self.w


class Child(Net):
    def forward(self, x):
        return super().forward(x)


class Slotted:
    __slots__ = ("w",)


class Formatter(string.Formatter):
    """Only its installed base class names this method."""

    def get_value(self, key, args, kwargs):
        return SCALE


def imports(x):
    from a_package.inner import scale

    return x * scale


package = types.ModuleType("a_package")
package.inner = types.ModuleType("a_package.inner")
net, child, slotted, options = Net(), Child(), Slotted(), argparse.Namespace()
TABLE = {"layers": [(direct,)]}
FROZEN = staged.freeze({"f": direct})
ROUTES = {
    "a package's module": lambda x: x * package.inner.scale,
    "an import": imports,
    "a method": lambda x: net.forward(x),
    "an inherited method": lambda x: child.forward(x),
    "a property": lambda x: x * net.scale,
    "a class's attribute": lambda x: Child.of_class(x),
    "a static method": lambda x: Net.unbound(x),
    "an operator": lambda x: net @ x,
    "a new instance": lambda x: Net().forward(x),
    "an attribute": lambda x: x * net.w,
    "a compiled method": lambda x: net.apply(x),
    "a slot": lambda x: x * slotted.w,
    "a namespace": lambda x: x * options.scale,
    "containers": lambda x: TABLE["layers"][0][0](x),
    "a frozen tree": lambda x: FROZEN["f"](x),
    "a default": lambda x, f=direct: f(x),
    "getattr": lambda x: getattr(net, "for" + "ward"[: len(x)])(x),
    "globals": lambda x: x * globals()["scale".upper()],
    "its own module": lambda x: x * sys.modules[__name__].SCALE,
    "a library's call": lambda x: x * int(Formatter().format("{any}")),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_rebound_variable_is_seen_however_it_is_reached(route, monkeypatch):
    monkeypatch.setitem(sys.modules, "a_package.inner", package.inner)
    places = [(sys.modules[__name__], "SCALE"), (package.inner, "scale"), (Net, "factor")]
    places += [(net, "w"), (slotted, "w"), (options, "scale")]
    f = staged.compile(ROUTES[route])
    for scale in 2, 3:
        for owner, name in places:
            monkeypatch.setattr(owner, name, scale, raising=False)
        assert_same([f(X), f(X)], [X * scale] * 2)
    assert f.cache_info() == (2, 0, 2)


def test_an_attribute_that_hides_a_class_s_is_seen_and_one_that_is_not_read_is_not():
    own = Child()
    f = staged.compile(lambda x: x * own.factor)
    f(X)
    own.w = 5
    f(X)
    assert f.cache_info() == (1, 0, 1)
    own.factor = 3
    assert_same(f(X), X * 3)


def test_an_attribute_that_was_unset_or_a_method_that_is_replaced_is_seen():
    own = Net()
    f = staged.compile(lambda x: own.forward(x) * getattr(own, "gain", 1))
    f(X)
    own.gain = 3
    assert_same(f(X), X * 6)
    own.forward = lambda x: -x
    assert_same(f(X), X * -3)


def test_the_methods_of_arguments_are_followed(monkeypatch):
    class Named(typing.NamedTuple):
        x: object

        def forward(self, _):
            return self.x * SCALE

    f, passed = staged.compile(lambda m, x: m.forward(x)), [Net(), Named(X)]
    for scale in 2, 3:
        monkeypatch.setattr(sys.modules[__name__], "SCALE", scale)
        assert_same([f(m, X) for m in passed], [X * scale] * 2)


def test_writes_into_what_is_closed_over_are_not_seen_until_the_cache_is_cleared():
    nets = [Net(), Net()]
    for each in nets:
        each.w = np.float32([2])
        each.apply(X)
        each.w[0] = 3
    assert_same([each.apply(X) for each in nets], [X * 2] * 2)
    nets[0].apply.clear_cache()
    assert_same([each.apply(X) for each in nets], [X * 3, X * 2])
    Net.apply.clear_cache()
    assert_same([each.apply(X) for each in nets], [X * 3] * 2)
    nets[0].w = 4
    assert_same(nets[0].apply(X), X * 4)


def test_a_method_s_cache_lets_an_instance_that_refers_to_itself_die():
    class Tree:
        def __init__(self):
            self.steps, self.last = [self.double, Net()], lambda x: self.double(x)
            self.steps[1].parent = self

        def double(self, x):
            return x * 2

        @staged.compile
        def apply(self, x):
            return self.last(self.steps[0](x))

    tree = Tree()
    assert_same([tree.apply(X), tree.apply(X)], [X * 4] * 2)
    assert tree.apply.cache_info() == (1, 0, 1)
    alive = weakref.ref(tree)
    del tree
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "bind",
    [
        lambda self: staged.compile(self.scaled),
        lambda self: staged.compile(functools.partial(type(self).scaled, self)),
        lambda self: staged.mixed_precision(self.scaled),
        lambda self: self.apply,
    ],
)
def test_a_deep_copy_s_function_is_bound_to_the_copy(bind):
    class Model(Net):
        def scaled(self, x):
            return x * self.w

    original = Model()
    original.run = bind(original)
    original.run(X)
    twin = copy.deepcopy(original)
    twin.w = 3
    assert_same([twin.run(X), original.run(X)], [X * 3, X * 2])
