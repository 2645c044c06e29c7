"""Lowers a simplified graph for one target. Read `lower` from top to bottom."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from staged.errors import TargetError, details
from staged.errors.source import SourceLine
from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Kind
from staged.ir.sizes import Symbol
from staged.ir.verify import verify
from staged.lower.algorithms import write_out
from staged.lower.backends.base import Backend
from staged.lower.coalescing import Buffers, remove_copies
from staged.lower.complex_pairs import in_real_pairs
from staged.lower.concatenating import divide_concatenations, join_parts
from staged.lower.emptiness import store_what_may_be_empty
from staged.lower.few_rows import split_depths
from staged.lower.flattening import flatten
from staged.lower.fusion import Fused, fuse, move
from staged.lower.fusion.attention import block_attention
from staged.lower.fusion.quantising import block_quantising
from staged.lower.guarding import GuardBuffers, add_guard, commit, new_verdict
from staged.lower.integers.products import use_dots
from staged.lower.joining import join_products
from staged.lower.long_axes import divide_long_axes
from staged.lower.loops import Loops, verify_loops
from staged.lower.masking import mask_updates
from staged.lower.memory import plan_program
from staged.lower.ordering import order_steps
from staged.lower.overwriting import find_overwrites
from staged.lower.packing import pack
from staged.lower.scans import lighten_scans
from staged.lower.sharing import Twin, number_kernels
from staged.lower.small_loops import fuse_small_loops
from staged.lower.spare_taps import drop_spare_taps
from staged.lower.split_sums import split_sums
from staged.lower.undo import LoggedUpdate, with_undo_log
from staged.lower.winograd import use_winograd
from staged.ops import views
from staged.passes.split import split
from staged.targets.program import Program, Space


@dataclass(frozen=True)
class Lowering:
    """All that `lower` makes of a graph: its two halves, their kernels' loops, and the program."""

    prepare: Graph
    main: Graph
    #: The launches among the program's steps, with their tensors.
    launches: tuple[Fused, ...]
    #: One for each distinct kernel.
    functions: tuple[Loops, ...]
    program: Program
    #: The inputs of `main` that are passed at each call, and not donated.
    arguments: tuple[Var, ...]
    guard: GuardBuffers
    #: The updates of donated arrays that the results after the function's own can undo.
    logged: tuple[LoggedUpdate, ...]
    #: The kernels that are numbered after `functions`, and run their code.
    twins: tuple[Twin, ...]

    def function(self, kernel: int) -> Loops:
        """The code of the kernel with this number."""
        count = len(self.functions)
        return self.functions[kernel if kernel < count else self.twins[kernel - count].function]


def lower(
    graph: Graph,
    frozen: Collection[Var],
    donations: Mapping[int, Var],
    backend: Backend,
    symbols: Sequence[Symbol] = (),
    is_undoable: bool = False,
    shares_code: bool = False,
) -> Lowering:
    """Turns a graph into loops and a program for `backend`.

    `donations` gives, by a result's position, the input whose buffer is to hold it. A call gives
    values to `symbols`. If it `is_undoable`, an alarm loses none of those inputs.
    Only if it `shares_code` may there be twins.
    """
    # Algorithms come first, as they may be complex.
    types = [var.type for var in graph.outputs]
    graph, in_memory = in_real_pairs(write_out(graph, frozen, backend.lines), frozen)
    as_given = {new: old for old, new in in_memory.items()}
    donations = {at: in_memory.get(var, var) for at, var in donations.items()}
    graph, logged, waiting = with_undo_log(graph, donations) if is_undoable else (graph, (), ())
    # Axes are divided first, since the parts of a long dot product are packed like any other.
    graph = flatten(divide_long_axes(lighten_scans(graph)), backend.bindings.most)
    graph = divide_concatenations(
        drop_spare_taps(graph), frozen, backend.bindings.most, backend.joins
    )
    graph = use_dots(mask_updates(graph), frozen, backend.byte_dot)
    graph = store_what_may_be_empty(use_winograd(graph, frozen, backend.direct_speeds))
    graph = split_depths(graph, frozen) if backend.streams else graph
    # Packing precedes the split, which then moves that of frozen weights out of the call.
    graph, panels = pack(graph, frozen, backend.panel, backend.bindings.most)
    parts = split(graph, frozen)
    main = _with_own_buffers(parts.main)
    verify(parts.prepare)
    verify(main)

    donated = dict.fromkeys(donations.values())
    overwrites = find_overwrites(main, donated)
    kernels = fuse(main, panels, backend.bindings, overwrites.reads, backend.joins)
    markers = [node for node in main.nodes if node.primitive.kind is Kind.CONTROL]
    kept = [*main.outputs, *(var for node in markers for var in node.inputs)]
    kernels = block_attention(
        kernels, kept, backend.block_rows, backend.bindings, backend.runs_attention
    )
    if backend.threads:
        kernels = block_quantising(kernels, set(main.inputs), set(kept), backend.threads)
    steps, shared = order_steps(main, kernels, overwrites)
    verdict = new_verdict(steps)
    for at in sorted(donations, key=lambda at: at in waiting):
        if donations[at].type.size and verdict and at in waiting:
            steps.append(last := commit(main.outputs[at], donations[at], verdict))
            shared.append((*last.reasons, donations[at]))
        elif donations[at].type.size:
            steps.append(move(main.outputs[at], donations[at], "donated"))
    weights = parts.prepare.outputs
    arguments = [
        var for var in main.inputs[: len(main.inputs) - len(weights)] if var not in donated
    ]
    results = [var for at, var in enumerate(main.outputs) if at not in donations]
    buffers = Buffers({*results, *donated}, shared)
    steps = remove_copies(steps, buffers, {*arguments, *weights}, buffers.external)
    steps = split_sums(steps, backend.depth_parts, backend.bindings)
    steps = join_parts(join_products(steps, buffers), main) if backend.joins else steps
    steps, guard = add_guard(steps, verdict)
    if backend.most_turns:
        steps = fuse_small_loops(steps, buffers, guard, backend.most_turns)

    launches = [step for step in steps if isinstance(step, Fused)]
    numbers, originals, twins = number_kernels(launches, symbols if shares_code else ())
    functions = [_scheduled(fused, backend, f"kernel{at}") for at, fused in enumerate(originals)]
    # Memory is planned last, when the order of launches has fixed every lifetime.
    external = {
        Space.ARGUMENT: arguments,
        Space.WEIGHT: weights,
        Space.RESULT: [*results, guard.status] if guard.status else results,
        Space.DONATED: list(donated),
    }
    program = plan_program(steps, external, buffers, numbers, guard, symbols, backend.aliases)
    arguments = [as_given.get(var, var) for var in arguments]
    types = [type for at, type in enumerate(types) if at not in donations]
    program = replace(  # A call passes and gets complex arrays as such.
        program,
        arguments=tuple(var.type for var in arguments),
        results=(*types, *program.results[len(types) :]),
        donated=tuple(as_given.get(var, var).type for var in donated),
    )
    return Lowering(
        parts.prepare,
        main,
        tuple(launches),
        tuple(functions),
        program,
        tuple(arguments),
        guard,
        logged,
        tuple(twins),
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
        if fused.sources:
            details(error).source = fused.sources[-1]
        raise
    verify_loops(function)
    return function
