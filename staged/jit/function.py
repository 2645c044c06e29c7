"""`compile`, and the functions that it returns."""

from __future__ import annotations

import copy
import functools
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, ParamSpec, Self, TypedDict, Unpack, overload

from staged.errors import ArgumentError, StagedError, TargetError, check_choice
from staged.ir.dtypes import NDArray
from staged.ir.graph import Graph
from staged.ir.structure import Structure
from staged.ir.tracing import Trace, is_tracing, outermost_trace, replay
from staged.jit import pickling
from staged.jit.arguments import Arguments, Parameters
from staged.jit.findings import Uncovered
from staged.jit.memory_cache import MemoryCache
from staged.jit.platforms import as_target, platform_of
from staged.jit.shapes import Shapes
from staged.jit.shortcuts import describe, is_as_given, reordering
from staged.jit.specialization import Specialization
from staged.jit.stages import Lowered, Traced
from staged.jit.traced import TracedFunction
from staged.jit.tracing import Tracing, has_guesses
from staged.precision.narrowing import Narrowing
from staged.precision.policy import Policy, as_policy
from staged.precision.search import as_tolerance
from staged.precision.widening import Widening
from staged.pytrees.objects import is_fixed
from staged.pytrees.results import Results
from staged.targets.target import Target

_Params = ParamSpec("_Params")
_NO_SHORTCUT = None, None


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
        self._target, self._cache = target, MemoryCache(widening)
        self._bound_from: tuple[CompiledFunction[...], Any] | None = None
        self._instance_caches: dict[int, tuple[MemoryCache, Any]] = {}

    def __call__(self, /, *args: _Params.args, **kwargs: _Params.kwargs) -> Any:
        if is_tracing():
            return self._inline(args, kwargs)
        cache, tree = self._cache, args
        keys: list[Any] = []
        leaves: list[Any] = []
        if kwargs or self._parameters.has_static:
            positional, keywords = self._parameters.mark_static(args, kwargs)
            tree = (*positional, keywords)  # type: ignore[assignment]
            keys.append("the last are keywords")
        key = tuple(keys) if describe(tree, keys, leaves) else None
        entry, reorder = cache.shortcuts.get(key, _NO_SHORTCUT)
        if entry is not None and not entry.bindings.rebound():
            cache.look_ups = entry.last_used = cache.look_ups + 1
            return entry.specialization.run(reorder(leaves) if reorder else leaves)
        arguments = Arguments(self._parameters, args, kwargs)
        specialization = specialize(self, arguments)
        if specialization.traced.capture.has_unknowns:
            return call(self, arguments, specialization)
        if key is not None and is_as_given(arguments, leaves):
            cache.add_shortcut(key, arguments, reordering(tree))
        return specialization.run(arguments.leaves)

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Inside another trace, the function keeps its precision and takes the caller's target."""
        outermost, widening = outermost_trace(), self._cache.widening
        outermost.runner = outermost.runner or functools.partial(
            _run_graph, self._target, widening.on_overflow, widening.tolerance
        )
        if widening.given.dtype is None:
            return self._function(*args, **kwargs)
        with Trace() as trace:
            results, arrays = Results.flatten(self._function(*args, **kwargs))
            graph = widening.precision.decide(trace.finish(arrays), None).graph
        return results.unflatten(replay(graph, list(trace.captured.values())))

    def trace(self, /, *args: _Params.args, **kwargs: _Params.kwargs) -> Traced:
        """The function's graph for these arguments, of which only the types matter."""
        traced = tracing(self, arguments_for(self, args, kwargs)).for_calls()
        return Traced(traced, traced.capture.graph, functools.partial(call, self))

    def lower(self, /, *args: _Params.args, **kwargs: _Params.kwargs) -> Lowered:
        """The function's kernels for these arguments, of which only the types matter."""
        return self.trace(*args, **kwargs).lower()

    @property
    def policy(self) -> Policy:
        """The precision, with what its calls have taught it. Pass it as `precision` to pin that."""
        return self._cache.widening.current

    def cache_info(self) -> CacheInfo:
        """How many calls found their code in memory, found it on disk, and compiled it."""
        cache = self._cache
        hits = max(cache.look_ups - cache.disk_hits - cache.misses, 0)
        return CacheInfo(hits, cache.disk_hits, cache.misses)

    def clear_cache(self) -> None:
        """Frees its code and working memory. The next call traces again.

        Called on a method through its class, it does so for every instance.
        """
        self._cache.clear()
        for cache, _ in [] if self._bound_from else list(self._instance_caches.values()):
            cache.clear()

    def __get__(self, instance: Any, owner: type | None = None) -> CompiledFunction[...]:
        """As a method, it has a cache for each instance, whose arrays it closes over."""
        if instance is None or not isinstance(self._function, types.FunctionType):
            return self
        key = id(instance)
        if key not in self._instance_caches:
            # An id may be reused once its instance dies. So drop the cache then, or keep it alive.
            try:
                keeper = weakref.ref(instance, lambda _: self._instance_caches.pop(key, None))
            except TypeError:
                keeper = instance
            self._instance_caches.setdefault(
                key, (MemoryCache(copy.copy(self._cache.widening), of_instance=True), keeper)
            )
        method = self.__copy__()
        method._bound_from = self, instance
        method._function = method.__wrapped__ = types.MethodType(self._function, instance)  # type: ignore[attr-defined]
        method._parameters = self._parameters.without_first
        method._cache = self._instance_caches[key][0]
        return method

    def __reduce__(self) -> str | tuple[Any, ...]:
        """No code travels with it: it compiles for the machine that it lands on."""
        if self._bound_from:
            return CompiledFunction.__get__, self._bound_from
        if name := pickling.importable_name(self):
            return name
        widening = copy.copy(self._cache.widening)
        return type(self), (self._picklable, self._target, widening, self._parameters)

    @property
    def _picklable(self) -> Callable[..., Any]:
        if "_renamed" not in vars(self):
            self._renamed = pickling.reachable(self._function, self, "_picklable")
        return self._renamed

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: Any) -> CompiledFunction[...]:
        """As for any function, unless it is bound to an object: the copy is bound to its copy."""
        if self._bound_from:
            unbound, instance = self._bound_from
            return unbound.__get__(copy.deepcopy(instance, memo))
        if is_fixed(self._function):
            return self
        twin = memo[id(self)] = copy.copy(self)  # The object may hold this function.
        twin._function = twin.__wrapped__ = copy.deepcopy(self._function, memo)  # type: ignore[attr-defined]
        twin._cache = MemoryCache(copy.copy(self._cache.widening))
        vars(twin).pop("_renamed", None)
        return twin

    def __repr__(self) -> str:
        return f"<compiled {getattr(self, '__name__', self._function)} for {self._target}>"


def as_compiled(fn: Callable[..., Any]) -> CompiledFunction[...]:
    """For the tools, which compile a plain function for the CPU."""
    return fn if isinstance(fn, CompiledFunction) else compile(fn)


def target_of(f: CompiledFunction[...]) -> str | Target:
    return f._target


def arguments_for(
    f: CompiledFunction[...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    return Arguments(f._parameters, args, kwargs)


def tracing(f: CompiledFunction[...], arguments: Arguments) -> Tracing:
    """What runs the function's Python, whatever its cache holds."""
    options = f._parameters, as_target(f._target), f._cache.widening, f._cache.sizes
    return Tracing(f._function, *options, arguments)


def specialize(f: CompiledFunction[...], arguments: Arguments) -> Specialization:
    """The code that a call with these arguments runs: from the cache, or else new and loaded."""

    def trace(arguments: Arguments) -> TracedFunction:
        return tracing(f, arguments).for_calls(remember=True)

    try:
        return f._cache.find(f._function, arguments, trace)
    except TargetError:
        if arguments.is_cramped or not has_guesses(f._parameters.shapes):
            raise
    # The bounds that were guessed may be past a limit of the target that this call is within.
    arguments.is_cramped = True
    return f._cache.find(f._function, arguments, trace)


def call(
    f: CompiledFunction[...],
    arguments: Arguments,
    first: Specialization | None = None,
    run: Callable[[Specialization, list[Any]], Any] = Specialization.run,
) -> Any:
    """Makes a call. If its data has sizes that its code does not serve, it starts again."""
    specialization, earlier = first or specialize(f, arguments), list[dict[Hashable, int]]()
    while True:
        try:
            return run(specialization, specialization.traced.capture.leaves(arguments))
        except Uncovered as caught:
            arguments.found.update(caught.found)
        except TargetError:  # A chain's programs are compiled as they are reached.
            if arguments.is_cramped or not specialization.traced.capture.findings:
                raise
            arguments.is_cramped = True
        if earlier.count(arguments.found) > 2:
            raise StagedError("a size that depends on data differs each time that it is compiled")
        earlier.append(dict(arguments.found))
        arguments.ruled_out.append(specialization.traced.capture)
        specialization = specialize(f, arguments)


@dataclass(frozen=True)
class _ByStructure:
    """A graph as a cache key, equal to any other that computes the same."""

    structure: Hashable
    graph: Graph = field(compare=False)


@functools.lru_cache(maxsize=32)
def _compiled_graph(
    target: str | Target, on_overflow: str, tolerance: float | None, key: _ByStructure
) -> CompiledFunction[...]:
    return compile(
        lambda *arrays: replay(key.graph, arrays),
        target=target,
        on_overflow=on_overflow,
        tolerance=tolerance,
    )


def _run_graph(
    target: str | Target,
    on_overflow: str,
    tolerance: float | None,
    graph: Graph,
    arrays: list[NDArray],
) -> list[NDArray]:
    """For `grad(compiled)` and its kin, which trace at every call but compile only once."""
    key = _ByStructure(Structure.of(graph), graph)
    results: list[NDArray] = _compiled_graph(target, on_overflow, tolerance, key)(*arrays)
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
    """What `mixed_precision` returns: a compiled function whose trace shows its conversions."""

    def trace(self, /, *args: _Params.args, **kwargs: _Params.kwargs) -> Traced:
        """The rewritten graph for these arguments, with its conversions."""
        traced = tracing(self, arguments_for(self, args, kwargs)).for_calls()
        graph = Narrowing().graph(
            traced.widening.precision.decide(traced.capture.graph, traced.capture.frozen).graph
        )
        return Traced(traced, graph, functools.partial(call, self))

    def __repr__(self) -> str:
        return f"<{getattr(self, '__name__', self._function)} under {self.policy}>"


class _Options(TypedDict, total=False):
    """The keywords of `compile`, for its overloads."""

    target: str | Target
    precision: str | Policy | None
    static_argnums: int | Iterable[int]
    static_argnames: str | Iterable[str]
    donate_argnums: int | Iterable[int]
    on_overflow: str
    shapes: Shapes
    tolerance: float | None
    results: str


@overload
def compile(
    fn: Callable[_Params, Any], **options: Unpack[_Options]
) -> CompiledFunction[_Params]: ...


@overload
def compile(
    fn: None = None, **options: Unpack[_Options]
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
    shapes: Shapes = None,
    tolerance: float | None = None,
    results: str = "host",
) -> Any:
    """Compiles a function of pytrees of arrays. Use it as a decorator, or call it.

    target: "cpu", "vulkan", "opencl", "hexagon" or a `Target`.
    precision: None computes as written. "float16" and "bfloat16" narrow the operands of matrix
        products and convolutions, accumulate in float32, and leave all else in float32. With
        those or "float32", float64 is computed as float32. "int8" and "int4" quantise the products
        that have frozen weights, and take the others in float16. Results keep their dtypes. A
        `Policy` makes exceptions.
    static_argnums, static_argnames: arguments that are Python values while tracing. Each new
        value compiles again. Strings, None and callables are always static.
    donate_argnums: arguments to update in place. A result of the same shape and dtype takes over
        each one's buffer, and stays on the device as a `DeviceArray`, to be donated again.
    on_overflow: what to do where a value does not fit the narrow dtype. "widen" compiles that site
        again in float32, returns the right result and warns once. "raise" raises a `RangeError`.
        "ignore" compiles no guard, and leaves out the check of the first call.
    shapes: which sizes vary from call to call, so that one compilation serves them all. None
        compiles each shape. With "auto", an axis varies once it has been seen to change. Or give
        a tuple by position or a dict by name, of None or strings such as "batch<=32, length, _".
    tolerance: the relative L2 error that each float result may have against float32. Calls 1, 2,
        4, 8 and so on are checked, and the first of each compilation. One that is beyond it
        widens the sites that matter most, warns, and returns a result within it. Without it, the
        first call that generates code is checked, and only warns: above 1e-2 in float16, 1e-1 in
        bfloat16 and int8, and 0.5 in int4.
    results: "host" returns NumPy arrays. "device" returns `DeviceArray`s, which any function for
        the same device takes without a copy.
    """
    platform_of(target)  # Refuses an unknown target now, and not at the first call.
    check_choice("on_overflow", on_overflow, ("widen", "raise", "ignore"))
    check_choice("results", results, ("host", "device"))
    tolerance = None if tolerance is None else as_tolerance(tolerance)
    widening = Widening(as_policy(precision), on_overflow, tolerance)

    def decorate(function: Callable[_Params, Any]) -> CompiledFunction[_Params]:
        if not callable(function):
            raise ArgumentError(
                f"compile needs a function, got {function!r}",
                "Options go by keyword, as in @compile(target='cpu').",
            )
        parameters = Parameters(function, static_argnums, static_argnames, donate_argnums, shapes)
        parameters.keeps_results = results == "device"
        return CompiledFunction(function, target, copy.copy(widening), parameters)

    return decorate if fn is None else decorate(fn)
