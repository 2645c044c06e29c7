"""The stage objects: thin handles on a specialization, which print what it has become."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Self, TypeAlias

from staged.errors import ArgumentError, check_choice
from staged.ir.graph import Graph
from staged.jit.arguments import Arguments
from staged.jit.compilation import Compilation
from staged.jit.shapes import Declared
from staged.jit.specialization import Specialization
from staged.jit.symbols import named_axes
from staged.jit.traced import TracedFunction
from staged.lower.listing import describe_launches
from staged.passes.inline import inline
from staged.precision.narrowing import Narrowing
from staged.targets.target import Target

#: Calls the decorated function, which finds other code if what it is given does not serve.
_Call: TypeAlias = Callable[[Arguments, Specialization | None], Any]


class _Stage:
    """A stage object copies as itself, and refuses to be pickled."""

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            f"a {type(self).__name__} is for this machine alone, and cannot be pickled",
            "Pickle the function that staged.compile returned, which compiles where it lands.",
        )

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # It never changes, and a copy of loaded code would unload it twice.


class Traced(_Stage):
    """A function as it was written, for one signature. Made by `f.trace(*args)`."""

    def __init__(self, traced: TracedFunction, graph: Graph, call: _Call) -> None:
        self._traced, self._graph, self._call = traced, graph, call

    @property
    def graph(self) -> Graph:
        """The graph before any pass, to print."""
        return self._graph

    def lower(self) -> Lowered:
        """Rewrites, fuses and schedules it for its target. This needs no device."""
        return Lowered(self._traced, self._traced.compilation(), self._call)

    def __repr__(self) -> str:
        return repr(self.graph)


class Lowered(_Stage):
    """A function rewritten, fused and scheduled for its target. Made by `f.lower(*args)`."""

    def __init__(self, traced: TracedFunction, compilation: Compilation, call: _Call) -> None:
        self._call = call
        self._traced, self._compilation, self._forms = traced, compilation, compilation.lower()

    @property
    def graph(self) -> Graph:
        """The graph after every pass that knows no target, to print."""
        return self._forms.graph

    @property
    def target(self) -> Target:
        """The target, with what was found out about this machine's processor or device."""
        return self._compilation.target

    @property
    def kernels(self) -> tuple[str, ...]:
        """A description of each launch, in order: what it computes, and why that is stored."""
        return describe_launches(self._forms.lowering)

    def as_text(self, stage: str = "kernels") -> str:
        """One stage of the pipeline.

        The graph after "trace", "inline", "precision", "guard", "simplify" or "fold"; its halves
        "prepare" and "main"; "kernels"; "loops"; and "llvm" and "assembly", "spirv" or "opencl".
        """
        graphs, backend, lowering = self._forms.graphs, self._forms.backend, self._forms.lowering
        others = "inline", "precision", "kernels", "loops"
        check_choice("stage", stage, [*graphs, *others, *backend.forms])
        if stage == "inline":
            return repr(inline(graphs["trace"]))
        if stage == "precision":
            return repr(Narrowing().graph(self._forms.narrowed.decided.graph))
        if stage in graphs:
            return repr(graphs[stage])
        if stage in backend.forms:
            return backend.text(lowering.functions, stage)
        return "\n\n".join(self.kernels if stage == "kernels" else map(repr, lowering.functions))

    def compile(self) -> Compiled:
        """Generates its code, or finds that in the disk cache."""
        self._compilation.load(self._forms)
        return Compiled(Specialization(self._traced, self._compilation), self._call)

    def __repr__(self) -> str:
        return self.as_text()


class Compiled(_Stage):
    """The target's code for one signature. Call it with arguments that match."""

    def __init__(self, specialization: Specialization, call: _Call) -> None:
        self._specialization, self._call = specialization, call

    def as_text(self, stage: str | None = None) -> str:
        """The assembly, SPIR-V or OpenCL C, or any earlier stage that `Lowered.as_text` takes."""
        own = self._specialization
        lowered = Lowered(own.traced, own.compilation, self._call)
        return lowered.as_text(lowered._forms.backend.forms[-1] if stage is None else stage)

    def __repr__(self) -> str:
        return self.as_text()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        traced = self._specialization.traced
        arguments = Arguments(traced.parameters, args, kwargs)
        if traced.fits(arguments):
            return self._call(arguments, self._specialization)
        if not traced.takes(arguments):
            if isinstance(declared := traced.parameters.shapes, Declared):
                named = named_axes(declared, arguments)  # Refuses a size past its bound.
                if traced.differs_only_at(named, arguments):  # Such as an axis that is empty.
                    return self._call(arguments, None)
            inputs = traced.capture.graph.inputs[:8]
            expected = ", ".join(f"{var.name}: {var.type}" for var in inputs if var.name)
            raise ArgumentError(
                f"these arguments differ from those that this was compiled for ({expected})",
                "Structure, shapes, dtypes and static values must match. "
                "The decorated function takes any.",
            )
        # A dict is in another order, or an object in another state.
        return self._call(arguments, None)
