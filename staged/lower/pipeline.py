"""Lowers a simplified graph for one target. Read `lower` from top to bottom."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from staged.errors import TargetError
from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Kind
from staged.ir.verify import verify
from staged.lower.backends import Backend
from staged.lower.coalescing import Buffers, remove_copies
from staged.lower.flattening import flatten
from staged.lower.fusion import Fused, fuse, move
from staged.lower.fusion.attention import block_attention
from staged.lower.guarding import Guarding, add_guard
from staged.lower.kernel import Blocked, Kernel
from staged.lower.long_axes import divide_long_axes
from staged.lower.loops import Loops, verify_loops
from staged.lower.memory import plan_program
from staged.lower.ordering import order_steps
from staged.lower.packing import pack
from staged.lower.winograd import use_winograd
from staged.ops import views
from staged.passes.split import split
from staged.program import Program, Space
from staged.source import SourceLine


@dataclass(frozen=True)
class Lowering:
    prepare: Graph
    main: Graph
    #: The launches among the program's steps, with their tensors.
    launches: tuple[Fused, ...]
    #: One for each distinct kernel.
    functions: tuple[Loops, ...]
    program: Program
    #: The inputs of `main` that are passed at each call, and not donated.
    arguments: tuple[Var, ...]
    guarding: Guarding


def lower(
    graph: Graph, frozen: Collection[Var], donations: Mapping[int, Var], backend: Backend
) -> Lowering:
    """`donations` gives, by a result's position, the input whose buffer is to hold it."""
    # First, since the parts of a long dot product are packed like any other.
    graph = flatten(divide_long_axes(graph, backend.bindings.most))
    graph = use_winograd(graph, frozen, backend.direct_speeds)
    # Before the split, which then moves the packing of frozen weights out of the call.
    graph, panels = pack(graph, frozen, backend.panel)
    parts = split(graph, frozen)
    main = _with_own_buffers(parts.main)
    verify(parts.prepare)
    verify(main)

    kernels = fuse(main, panels, backend.bindings)
    markers = [node for node in main.nodes if node.primitive.kind is Kind.CONTROL]
    kept = [*main.outputs, *(var for node in markers for var in node.inputs)]
    kernels = block_attention(kernels, kept, backend.block_rows, backend.bindings)
    steps, shared = order_steps(main, kernels)
    steps += [
        move(main.outputs[at], var, "donated") for at, var in donations.items() if var.type.size
    ]
    weights, donated = parts.prepare.outputs, list(donations.values())
    arguments = [
        var for var in main.inputs[: len(main.inputs) - len(weights)] if var not in donated
    ]
    results = [var for at, var in enumerate(main.outputs) if at not in donations]
    buffers = Buffers({*results, *donated}, shared)
    steps = remove_copies(steps, buffers, {*arguments, *weights}, buffers.external)
    steps, guarding = add_guard(steps)

    launches = [step for step in steps if isinstance(step, Fused)]
    numbers: dict[Kernel | Blocked, int] = {}
    functions: list[Loops] = []
    for fused in launches:
        if fused.kernel not in numbers:
            numbers[fused.kernel] = len(functions)
            functions.append(_scheduled(fused, backend, f"kernel{len(functions)}"))
    # Last, when the order of launches has fixed every lifetime.
    external = {
        Space.ARGUMENT: arguments,
        Space.WEIGHT: weights,
        Space.RESULT: [*results, guarding.status] if guarding.status else results,
        Space.DONATED: donated,
    }
    program = plan_program(steps, external, buffers, numbers, guarding.parts)
    return Lowering(
        parts.prepare, main, tuple(launches), tuple(functions), program, tuple(arguments), guarding
    )


def _with_own_buffers(graph: Graph) -> Graph:
    """Copies what an update overwrites, and a result that is an input or is returned twice."""
    nodes: list[Node] = []

    def copied(var: Var, reason: str, source: SourceLine | None) -> Var:
        nodes.append(Node.create(views.copy, [var], {"reason": reason, "tag": len(nodes)}, source))
        return nodes[-1].output

    for node in graph.nodes:
        if node.primitive.kind is Kind.UPDATE:
            own = copied(node.inputs[0], "about to be updated", node.source)
            node = replace(node, inputs=(own, *node.inputs[1:]))
        nodes.append(node)
    outputs, taken = [], set(graph.inputs)
    for var in graph.outputs:
        outputs.append(copied(var, "result", None) if var in taken else var)
        taken.add(var)
    return Graph(graph.inputs, tuple(nodes), tuple(outputs))


def _scheduled(fused: Fused, backend: Backend, name: str) -> Loops:
    try:
        function = backend.schedule(fused.kernel, name)
    except TargetError as error:
        error._source = fused.sources[-1] if fused.sources else error._source
        raise
    verify_loops(function)
    return function
