"""Replaces each composite by its body, and writes a traced function into a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from staged.errors.source import attributed_to
from staged.ir.graph import Graph, Node, Var
from staged.ir.tracing import Array, not_tracing, trace_function
from staged.ops.calls import call, is_plain_call
from staged.passes.rewrite import Rewriter, Rule, rewrite


def inline(graph: Graph, keeps_rules: bool = False) -> Graph:
    """With `keeps_rules`, a call stays if it matters to a derivative that is yet to be taken."""
    return rewrite(graph, partial(_inline_call, keeps_rules))


def _inline_call(
    keeps_rules: bool, new: Rewriter, node: Node, inputs: list[Var]
) -> list[Var] | None:
    if not (is_plain_call(node) if keeps_rules else node.primitive is call):
        return None
    return new.apply(node.params["body"], inputs, partial(_inline_call, keeps_rules), new.scope)


def inline_function(
    new: Rewriter,
    function: Callable[..., Sequence[Array]],
    inputs: Sequence[Var],
    rule: Rule = lambda *_: None,
) -> list[Var]:
    """The results of `function`, which is traced on `inputs`, and then rewritten by `rule`."""
    source = new.source
    with not_tracing(), attributed_to(source):
        graph, _ = trace_function(function, [var.type for var in inputs])
    results = new.apply(inline(graph), inputs, rule)
    new.source = source
    return results
