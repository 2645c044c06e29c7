"""Lowers a simplified graph for one target. Read `lower` from top to bottom."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from staged.errors import TargetError
from staged.ir.graph import Graph, Node, Var
from staged.ir.verify import verify
from staged.lower.backends import Backend, schedule
from staged.lower.fusion import Fused, fuse
from staged.lower.kernel import Kernel
from staged.lower.long_axes import divide_long_axes
from staged.lower.loops import Loops, verify_loops
from staged.lower.memory import plan_program
from staged.lower.packing import pack
from staged.ops import views
from staged.passes.split import split
from staged.program import Program


@dataclass(frozen=True)
class Lowering:
    prepare: Graph
    main: Graph
    launches: tuple[Fused, ...]
    #: One for each distinct kernel.
    functions: tuple[Loops, ...]
    program: Program


def lower(graph: Graph, frozen: Collection[Var], backend: Backend) -> Lowering:
    # First, since the parts of a long dot product are packed like any other.
    graph = divide_long_axes(graph)
    # Before the split, which then moves the packing of frozen weights out of the call.
    graph, panels = pack(graph, frozen, backend.panel_width)
    parts = split(graph, frozen)
    main = _with_own_results(parts.main)
    verify(parts.prepare)
    verify(main)

    launches = fuse(main, panels)
    numbers: dict[Kernel, int] = {}
    functions: list[Loops] = []
    for fused in launches:
        if fused.kernel not in numbers:
            numbers[fused.kernel] = len(functions)
            functions.append(_scheduled(fused, backend, f"kernel{len(functions)}"))
    # Last, when the order of launches has fixed every lifetime.
    program = plan_program(main, len(parts.prepare.outputs), launches, numbers)
    return Lowering(parts.prepare, main, tuple(launches), tuple(functions), program)


def _with_own_results(graph: Graph) -> Graph:
    """Copies a result that is an input, or is returned twice: each gets a fresh array."""
    nodes, outputs, taken = list(graph.nodes), [], set(graph.inputs)
    for var in graph.outputs:
        if var in taken:
            nodes.append(Node.create(views.store, [var], {"reason": "result"}, None))
        outputs.append(nodes[-1].output if var in taken else var)
        taken.add(var)
    return Graph(graph.inputs, tuple(nodes), tuple(outputs))


def _scheduled(fused: Fused, backend: Backend, name: str) -> Loops:
    function = schedule(backend, fused.kernel, name)
    verify_loops(function)
    try:
        backend.check(function)
    except TargetError as error:
        error._source = fused.sources[-1] if fused.sources else error._source
        raise
    return function
