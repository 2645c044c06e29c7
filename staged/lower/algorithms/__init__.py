"""Writes out each compound primitive, such as a sort or a factorisation, in simpler ones.

The algorithms are written with `staged.numpy`. They come after the transforms and the precision
rule, so neither sees their loops or narrows their products.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import staged.numpy as snp
from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Kind, Primitive
from staged.ir.tracing import Array
from staged.lower.algorithms import elimination, fourier, householder, jacobi, sorting, triangular
from staged.lower.algorithms.lines import Lines
from staged.lower.algorithms.matrices import on_stacks
from staged.ops import decompositions, solving
from staged.ops.fourier import dft
from staged.ops.sorting import argsort, sort
from staged.passes.inline import inline_function
from staged.passes.pipeline import optimised
from staged.passes.rewrite import Rewriter, rewrite
from staged.passes.split import invariant_values


def _algorithms(lines: Lines) -> dict[Primitive, Callable[..., Any]]:
    return {
        sort: partial(sorting.sort, lines),
        argsort: partial(sorting.argsort, lines),
        dft: partial(fourier.dft, lines),
        solving.substitute: on_stacks(triangular.substitute),
        solving.lu: on_stacks(elimination.lu),
        solving.solve: lambda a, *others, **params: solving.solve_by_factors(
            snp, *others, **params
        ),
        solving.determinant: lambda *operands, log: operands[-1],
        decompositions.cholesky: on_stacks(triangular.cholesky),
        decompositions.qr: on_stacks(householder.qr),
        decompositions.eigh: on_stacks(jacobi.eigh),
        decompositions.svd: on_stacks(jacobi.svd),
    }


def write_out(graph: Graph, frozen: Collection[Var], lines: Lines) -> Graph:
    """What depends on frozen values alone is left as it is, for the prepare graph."""
    if not any(node.primitive.kind is Kind.COMPOUND for node in graph.all_nodes()):
        return graph
    invariant, algorithms = invariant_values(graph, frozen), _algorithms(lines)

    def rule(new: Rewriter, node: Node, inputs: list[Var]) -> Sequence[Var] | None:
        if node.primitive.kind is not Kind.COMPOUND or node.outputs[0] in invariant:
            return None

        def written(*operands: Array) -> Sequence[Array]:
            if not any(var.type.size for var in node.outputs):
                return [snp.zeros(var.type.shape, var.type.dtype) for var in node.outputs]
            found = algorithms[node.primitive](*operands, **node.params)
            return found if node.primitive.several_results else [found]

        return inline_function(new, written, inputs, rule)

    return optimised(rewrite(graph, rule))
