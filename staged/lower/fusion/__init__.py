"""Groups a graph's nodes into kernels, in three linear passes.

1. `anchors`, forwards: epilogues grow from each tiled contraction, and chains are bounded.
2. `placement`, backwards: each other value is computed where it is read, or stored, with a reason.
3. `assembly`: each group becomes a `Kernel`.

Where the target asks for it, `attention` then joins some of those kernels.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from staged.ir.graph import Graph, Var
from staged.lower.fusion.anchors import find_anchors
from staged.lower.fusion.assembly import Fused, assemble, move
from staged.lower.fusion.bindings import Bindings
from staged.lower.fusion.placement import Placement
from staged.lower.kernel import Panel
from staged.lower.layout import Layouts

__all__ = ["Fused", "fuse", "move"]


def fuse(
    graph: Graph,
    panels: Mapping[Var, Panel],
    bindings: Bindings,
    early_reads: Collection[Var],
    joins: bool,
) -> list[Fused]:
    """The launches that compute `graph`. Each of its outputs must be a distinct node's result.

    `early_reads` are stored, so that they can run before an update overwrites what they read.
    With `joins`, products that share an operand can run at the same time.
    """
    anchors = find_anchors(graph, panels, bindings, early_reads, joins)
    return assemble(graph, Placement(graph, anchors, Layouts(graph), bindings), anchors.measures)
