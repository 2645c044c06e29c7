"""`compile`, and the functions that it returns."""

from __future__ import annotations

import copy
import functools
import operator
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, ParamSpec, Self, overload

from staged import pickling
from staged.arguments import Arguments, Parameters, quick_signature
from staged.capture import capture
from staged.errors import ArgumentError
from staged.ir.dtypes import NDArray
from staged.ir.graph import Graph
from staged.ir.structure import Structure
from staged.ir.tracing import Trace, is_tracing, outermost_trace, replay
from staged.precision.narrowing import Narrowing
from staged.precision.policy import Policy, as_policy
from staged.precision.widening import Widening, check_action
from staged.results import Results
from staged.signatures import Signatures
from staged.stages import Compiled, Lowered, Traced
from staged.target import Target, as_target, check_target

_Params = ParamSpec("_Params")


class CacheInfo(NamedTuple):
    """Counts of signature look-ups: found in memory, found on disk, and compiled."""

    hits: int
    disk_hits: int
    misses: int


class CompiledFunction(Generic[_Params]):
    """Compiles a function for each signature that it is called with, and keeps the result."""

    def __init__(
        self,
        function: Callable[_Params, Any],
        target: str | Target,
        widening: Widening,
        parameters: Parameters,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._parameters = function, parameters
        self._target, self._cache = target, Signatures(widening)
        self._bound_from: tuple[CompiledFunction[...], Any] | None = None
        self._instance_caches: dict[int, tuple[Signatures, Any]] = {}

    def __call__(self, /, *args: _Params.args, **kwargs: _Params.kwargs) -> Any:
        if is_tracing():
            return self._inline(args, kwargs)
        cache, shortcut = self._cache, None if kwargs else quick_signature(args)
        entry = cache.shortcuts.get(shortcut)
        if entry is not None and not entry.bindings.rebound():
            cache.look_ups = entry.last_used = cache.look_ups + 1
            return entry.compiled._run(args)
        arguments = Arguments(self._parameters, args, kwargs)
        if shortcut is not None and not all(map(operator.is_, args, arguments.leaves)):
            shortcut = None
        return self._compiled(arguments, shortcut)._run(arguments.leaves)

    def _compiled(self, arguments: Arguments, shortcut: Hashable | None = None) -> Compiled:
        return self._cache.find(self._function, arguments, self._compile, shortcut)

    def _compile(self, arguments: Arguments) -> Compiled:
        traced = self._trace(arguments)
        return Compiled(traced, traced._recipe())

    def _trace(self, arguments: Arguments) -> Traced:
        captured, target = capture(self._function, arguments), as_target(self._target)
        signature = arguments.signature_with(captured.static)
        return Traced(captured, self._parameters, signature, target, self._cache.widening)

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Inside another trace, the function keeps its precision and takes the caller's target."""
        outermost, widening = outermost_trace(), self._cache.widening
        outermost.runner = outermost.runner or functools.partial(
            _run_graph, self._target, widening.on_overflow
        )
        if widening.given.dtype is None:
            return self._function(*args, **kwargs)
        with Trace() as trace:
            results, arrays = Results.flatten(self._function(*args, **kwargs))
            graph = widening.decide(trace.finish(arrays)).graph
        return results.unflatten(replay(graph, list(trace.captured.values())))

    def trace(self, /, *args: _Params.args, **kwargs: _Params.kwargs) -> Traced:
        """The function's graph for these arguments, of which only the types matter."""
        return self._trace(Arguments(self._parameters, args, kwargs))

    def lower(self, /, *args: _Params.args, **kwargs: _Params.kwargs) -> Lowered:
        """The function's kernels for these arguments, of which only the types matter."""
        return self.trace(*args, **kwargs).lower()

    @property
    def policy(self) -> Policy:
        """The precision, with what the guard has widened. Pass it as `precision` to pin that."""
        return self._cache.widening.current

    def cache_info(self) -> CacheInfo:
        cache = self._cache
        hits = max(cache.look_ups - cache.disk_hits - cache.misses, 0)
        return CacheInfo(hits, cache.disk_hits, cache.misses)

    def clear_cache(self) -> None:
        """Frees its code and working memory. The next call traces again."""
        self._cache.clear()

    def __get__(self, instance: Any, owner: type | None = None) -> CompiledFunction[...]:
        """As a method, it has a cache for each instance, whose arrays it closes over."""
        if instance is None or not isinstance(self._function, types.FunctionType):
            return self
        key = id(instance)
        if key not in self._instance_caches:
            # An address stands for an instance only while that lives: watch it, or keep it alive.
            try:
                keeper = weakref.ref(instance, lambda _: self._instance_caches.pop(key, None))
            except TypeError:
                keeper = instance
            self._instance_caches.setdefault(
                key, (Signatures(self._cache.widening.afresh()), keeper)
            )
        method = copy.copy(self)
        method._bound_from = self, instance
        method._function = method.__wrapped__ = types.MethodType(self._function, instance)  # type: ignore[attr-defined]
        method._parameters = self._parameters.without_first()
        method._cache = self._instance_caches[key][0]
        return method

    def __reduce__(self) -> str | tuple[Any, ...]:
        """No code travels with it: it compiles for the machine that it lands on."""
        if self._bound_from:
            return CompiledFunction.__get__, self._bound_from
        if name := pickling.importable_name(self):
            return name
        widening = self._cache.widening
        options = self._target, widening.given, widening.on_overflow, self._parameters
        return _unpickled, (type(self), self._picklable, *options)

    @property
    def _picklable(self) -> Callable[..., Any]:
        if "_renamed" not in vars(self):
            self._renamed = pickling.reachable(self._function, self, "_picklable")
        return self._renamed

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: Any) -> CompiledFunction[_Params]:
        return self  # As for any function.

    def __repr__(self) -> str:
        return f"<compiled {getattr(self, '__name__', self._function)} for {self._target}>"


def _unpickled(
    kind: type[CompiledFunction[...]],
    function: Callable[..., Any],
    target: str | Target,
    policy: Policy,
    on_overflow: str,
    parameters: Parameters,
) -> CompiledFunction[...]:
    return kind(function, target, Widening(policy, on_overflow), parameters)


@dataclass(frozen=True)
class _ByStructure:
    structure: Hashable
    graph: Graph = field(compare=False)


@functools.lru_cache(maxsize=32)
def _compiled_graph(
    target: str | Target, on_overflow: str, key: _ByStructure
) -> CompiledFunction[...]:
    return compile(
        lambda *arrays: replay(key.graph, arrays), target=target, on_overflow=on_overflow
    )


def _run_graph(
    target: str | Target, on_overflow: str, graph: Graph, arrays: list[NDArray]
) -> list[NDArray]:
    """For `grad(compiled)` and its kin, which trace at every call but compile only once."""
    key = _ByStructure(Structure.of(graph), graph)
    results: list[NDArray] = _compiled_graph(target, on_overflow, key)(*arrays)
    return results


def mixed_precision(
    fn: Callable[_Params, Any], precision: str | Policy | None = "float16"
) -> MixedPrecision[_Params]:
    """`fn` under the precision rule, to pass to `compile`, `grad` or `vmap`, or to call on the CPU.

    It gives the same graph as the `precision` option of `compile`, and is guarded in the same way.
    Derivatives taken of it stay in float32.
    """
    if not callable(fn):
        raise ArgumentError(f"mixed_precision needs a function, got {fn!r}")
    return MixedPrecision(
        fn, "cpu", Widening(as_policy(precision), "widen"), Parameters(fn, (), ())
    )


class MixedPrecision(CompiledFunction[_Params]):
    def trace(self, /, *args: _Params.args, **kwargs: _Params.kwargs) -> Traced:
        """The rewritten graph for these arguments, with its conversions."""
        traced = super().trace(*args, **kwargs)
        traced._shown = Narrowing().graph(traced._widening.decide(traced.graph).graph)
        return traced

    def __repr__(self) -> str:
        return f"<{getattr(self, '__name__', self._function)} under {self.policy}>"


@overload
def compile(
    fn: Callable[_Params, Any],
    *,
    target: str | Target = ...,
    precision: str | Policy | None = ...,
    static_argnums: int | Iterable[int] = ...,
    static_argnames: str | Iterable[str] = ...,
    donate_argnums: int | Iterable[int] = ...,
    on_overflow: str = ...,
) -> CompiledFunction[_Params]: ...


@overload
def compile(
    fn: None = None,
    *,
    target: str | Target = ...,
    precision: str | Policy | None = ...,
    static_argnums: int | Iterable[int] = ...,
    static_argnames: str | Iterable[str] = ...,
    donate_argnums: int | Iterable[int] = ...,
    on_overflow: str = ...,
) -> Callable[[Callable[_Params, Any]], CompiledFunction[_Params]]: ...


def compile(
    fn: Any = None,
    *,
    target: str | Target = "cpu",
    precision: str | Policy | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Iterable[int] = (),
    on_overflow: str = "widen",
) -> Any:
    """Compiles a function of pytrees of arrays. Use it as a decorator, or call it.

    target: "cpu", "vulkan", "hexagon" or a `Target`.
    precision: None computes as written. "float16" and "bfloat16" narrow the operands of matrix
        products and convolutions, accumulate in float32, and leave all else in float32. With
        those or "float32", float64 is computed as float32. Results keep their dtypes. A `Policy`
        makes exceptions.
    static_argnums, static_argnames: arguments that are Python values while tracing. Each new
        value compiles again. Strings, None and callables are always static.
    donate_argnums: arguments to update in place. A result of the same shape and dtype takes over
        each one's buffer, and stays on the device as a `DeviceArray`, to be donated again.
    on_overflow: what to do where a value does not fit the narrow dtype. "widen" compiles that site
        again in float32, returns the right result and warns once. "raise" raises a `RangeError`.
        "ignore" compiles no guard.
    """
    check_target(target)
    check_action(on_overflow)
    policy = as_policy(precision)

    def decorate(function: Callable[_Params, Any]) -> CompiledFunction[_Params]:
        if not callable(function):
            raise ArgumentError(
                f"compile needs a function, got {function!r}",
                "Options go by keyword, as in @compile(target='cpu').",
            )
        parameters = Parameters(function, static_argnums, static_argnames, donate_argnums)
        return CompiledFunction(function, target, Widening(policy, on_overflow), parameters)

    return decorate if fn is None else decorate(fn)
