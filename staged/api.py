"""`compile`, and the functions that it returns."""

from __future__ import annotations

import copy
import functools
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, ParamSpec, overload

from staged.arguments import Arguments, Parameters
from staged.capture import capture
from staged.errors import ArgumentError
from staged.ir.dtypes import DType, NDArray
from staged.ir.graph import Graph
from staged.ir.structure import structure_of
from staged.ir.tracing import Trace, is_tracing, outermost_trace, replay
from staged.precision.rule import apply_precision, parse_precision
from staged.results import Results
from staged.stages import Compiled, Lowered, Traced
from staged.target import Target, as_target, check_target

_Params = ParamSpec("_Params")


class CacheInfo(NamedTuple):
    """Counts of signature look-ups: found in memory, found on disk, and compiled."""

    hits: int
    disk_hits: int
    misses: int


class _Cache:
    def __init__(self) -> None:
        self.entries: dict[Hashable, Compiled] = {}
        self.hits = self.misses = 0
        self.compiling = threading.RLock()


class CompiledFunction(Generic[_Params]):
    """Compiles a function for each signature that it is called with, and keeps the result."""

    def __init__(
        self,
        function: Callable[_Params, Any],
        target: str | Target,
        precision: DType | None,
        parameters: Parameters,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._parameters = function, parameters
        self._target, self._precision = target, precision
        self._cache = _Cache()
        self._instance_caches: dict[int, tuple[_Cache, Any]] = {}

    def __call__(self, /, *args: _Params.args, **kwargs: _Params.kwargs) -> Any:
        if is_tracing():
            return self._inline(args, kwargs)
        arguments, cache = Arguments(self._parameters, args, kwargs), self._cache
        compiled = cache.entries.get(arguments.signature)
        if compiled is None:
            compiled = self._compile_once(arguments)
        else:
            cache.hits += 1
        return compiled._run(arguments.leaves)

    def _compile_once(self, arguments: Arguments) -> Compiled:
        cache = self._cache
        with cache.compiling:
            if arguments.signature in cache.entries:
                cache.hits += 1
            else:
                cache.misses += 1
                cache.entries[arguments.signature] = self._trace(arguments).lower().compile()
            return cache.entries[arguments.signature]

    def _trace(self, arguments: Arguments) -> Traced:
        captured, target = capture(self._function, arguments), as_target(self._target)
        return Traced(captured, self._parameters, arguments.signature, target, self._precision)

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Inside another trace, the function keeps its precision and takes the caller's target."""
        outermost = outermost_trace()
        outermost.runner = outermost.runner or functools.partial(_run_graph, self._target)
        if self._precision is None:
            return self._function(*args, **kwargs)
        with Trace() as trace:
            results, arrays = Results.flatten(self._function(*args, **kwargs))
            graph = apply_precision(trace.finish(arrays), self._precision)
        return results.unflatten(replay(graph, list(trace.captured.values())))

    def trace(self, /, *args: _Params.args, **kwargs: _Params.kwargs) -> Traced:
        """The function's graph for these arguments, of which only the types matter."""
        return self._trace(Arguments(self._parameters, args, kwargs))

    def lower(self, /, *args: _Params.args, **kwargs: _Params.kwargs) -> Lowered:
        """The function's kernels for these arguments, of which only the types matter."""
        return self.trace(*args, **kwargs).lower()

    def cache_info(self) -> CacheInfo:
        return CacheInfo(self._cache.hits, 0, self._cache.misses)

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
            self._instance_caches.setdefault(key, (_Cache(), keeper))
        method = copy.copy(self)
        method._function = method.__wrapped__ = types.MethodType(self._function, instance)  # type: ignore[attr-defined]
        method._parameters = self._parameters.without_first()
        method._cache = self._instance_caches[key][0]
        return method

    def __deepcopy__(self, memo: Any) -> CompiledFunction[_Params]:
        return self  # As for any function.

    def __repr__(self) -> str:
        return f"<compiled {getattr(self, '__name__', self._function)} for {self._target}>"


@dataclass(frozen=True)
class _ByStructure:
    structure: Hashable
    graph: Graph = field(compare=False)


@functools.lru_cache(maxsize=32)
def _compiled_graph(target: str | Target, key: _ByStructure) -> CompiledFunction[...]:
    return compile(lambda *arrays: replay(key.graph, arrays), target=target)


def _run_graph(target: str | Target, graph: Graph, arrays: list[NDArray]) -> list[NDArray]:
    """For `grad(compiled)` and its kin, which trace at every call but compile only once."""
    results: list[NDArray] = _compiled_graph(target, _ByStructure(structure_of(graph), graph))(
        *arrays
    )
    return results


@overload
def compile(
    fn: Callable[_Params, Any],
    *,
    target: str | Target = ...,
    precision: str | None = ...,
    static_argnums: int | Iterable[int] = ...,
    static_argnames: str | Iterable[str] = ...,
    donate_argnums: int | Iterable[int] = ...,
) -> CompiledFunction[_Params]: ...


@overload
def compile(
    fn: None = None,
    *,
    target: str | Target = ...,
    precision: str | None = ...,
    static_argnums: int | Iterable[int] = ...,
    static_argnames: str | Iterable[str] = ...,
    donate_argnums: int | Iterable[int] = ...,
) -> Callable[[Callable[_Params, Any]], CompiledFunction[_Params]]: ...


def compile(
    fn: Any = None,
    *,
    target: str | Target = "cpu",
    precision: str | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Iterable[int] = (),
) -> Any:
    """Compiles a function of pytrees of arrays. Use it as a decorator, or call it.

    target: "cpu", "vulkan" or a `Target`.
    precision: None computes as written. "float16" and "bfloat16" narrow the operands of matrix
        products and convolutions, accumulate in float32, and leave all else in float32. With
        those or "float32", float64 is computed as float32. Results keep their dtypes.
    static_argnums, static_argnames: arguments that are Python values while tracing. Each new
        value compiles again. Strings, None and callables are always static.
    donate_argnums: arguments to update in place. A result of the same shape and dtype takes over
        each one's buffer, and stays on the device as a `DeviceArray`, to be donated again.
    """
    check_target(target)
    narrow = parse_precision(precision)

    def decorate(function: Callable[_Params, Any]) -> CompiledFunction[_Params]:
        if not callable(function):
            raise ArgumentError(
                f"compile needs a function, got {function!r}",
                "Options go by keyword, as in @compile(target='cpu').",
            )
        parameters = Parameters(function, static_argnums, static_argnames, donate_argnums)
        return CompiledFunction(function, target, narrow, parameters)

    return decorate if fn is None else decorate(fn)
