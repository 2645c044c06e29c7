"""Finds which sites to widen, from few runs.

Sites round independently, so their squared errors add up. Halving the group that adds most soon
tells the sensitive sites from the rest, and those that cost least for their error are widened.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Mapping, Sequence

from staged.ir import dtypes
from staged.ir.dtypes import BOOL
from staged.ir.graph import Graph, Node, TensorType, Var
from staged.ir.scope import OUTERMOST
from staged.ops import control, views
from staged.passes.rewrite import Rewriter
from staged.precision.rule import decision_of

_HALVINGS = 16
_HUGE = 1e100  # Stands for an infinite error, so that sums and differences stay defined.


def with_switches(decided: Graph, sites: Sequence[str]) -> Graph:
    """One more input has a boolean for each site, which says whether it is narrowed.

    So one compilation, and one packing of the weights in each dtype, serves every trial.
    """
    numbers = {site: at for at, site in enumerate(sites)}

    def rewritten(graph: Graph) -> Graph:
        switches = Var(TensorType((len(sites),), BOOL))

        def rule(new: Rewriter, node: Node, operands: list[Var]) -> Sequence[Var]:
            if nested := {name: rewritten(body) for name, body in node.subgraphs.items()}:
                return new.emit_all(
                    node.primitive, *operands, switches, **{**node.params, **nested}
                )
            decision = decision_of(node)
            if decision is None or decision.site not in numbers:
                return new.copy(node, operands)
            new.scope, at = OUTERMOST, numbers[decision.site]
            flag = new.emit(views.strided_slice, switches, ranges=(range(at, at + 1),))
            wide = decision._replace(dtype=dtypes.FLOAT32)
            sides = {}
            for name, chosen in ("on_true", decision), ("on_false", wide):
                inputs = [Var(var.type) for var in operands]
                scope = node.scope._replace(decision=chosen)
                only = Node.create(node.primitive, inputs, node.params, node.source, scope)
                sides[name] = Graph(tuple(inputs), (only,), only.outputs)
            return new.emit_all(control.cond, new.reshape(flag, ()), *operands, **sides)

        new = Rewriter()
        return new.finish([*graph.inputs, switches], new.apply(graph, graph.inputs, rule))

    return rewritten(decided)


def sites_to_widen(
    flops: Mapping[str, int], error_of: Callable[[Collection[str]], float], tolerance: float
) -> list[str]:
    """`error_of` is given the sites that stay narrow."""

    def squared_error(narrow: Collection[str]) -> float:
        return min(min(error_of(narrow), _HUGE) ** 2, _HUGE)

    if (total := squared_error(flops)) <= tolerance**2:
        return []
    shares, goal = _shares(flops, squared_error, total), tolerance**2
    chosen: list[str] = []
    while True:
        fewer, chosen = chosen, _cheapest(flops, shares, goal)
        if len(chosen) <= len(fewer):  # The estimates are spent, so take the next in line.
            rest = [site for site in _ranked(flops, shares) if site not in fewer]
            chosen = fewer + rest[: max(len(fewer) // 8, 1)]
        found = squared_error(flops.keys() - chosen)
        if found <= tolerance**2 or len(chosen) == len(flops):
            return chosen
        goal *= 0.95 * tolerance**2 / found


def _shares(
    flops: Mapping[str, int], squared_error: Callable[[Collection[str]], float], total: float
) -> dict[str, float]:
    """An estimate of each site's squared error."""
    # Sites of one size tend to have one role, and so to be alike.
    groups = [(-total, sorted(flops, key=flops.__getitem__))]
    shares: dict[str, float] = {}
    halvings = 0
    while groups:
        share, group = heapq.heappop(groups)
        if len(group) == 1 or halvings == _HALVINGS:
            shares.update(dict.fromkeys(group, -share / len(group)))
            continue
        halvings += 1
        edges = [at for at in range(1, len(group)) if flops[group[at]] != flops[group[at - 1]]]
        middle = len(group) // 2
        cut = min([at for at in edges if abs(at - middle) <= middle // 2] or [middle])
        for half in group[:cut], group[cut:]:
            heapq.heappush(groups, (-squared_error(half), half))
    return shares


def _ranked(flops: Mapping[str, int], shares: Mapping[str, float]) -> list[str]:
    return sorted(flops, key=lambda site: -shares[site] / max(flops[site], 1))


def _cheapest(flops: Mapping[str, int], shares: Mapping[str, float], goal: float) -> list[str]:
    """Sites whose widening should leave a squared error of at most `goal`."""
    chosen, left = _ranked(flops, shares), 0.0
    while chosen and left + shares[chosen[-1]] <= goal:
        left += shares[chosen.pop()]
    # The last one taken may have done more than enough, and made earlier ones needless.
    for site in sorted(chosen, key=shares.__getitem__):
        if left + shares[site] <= goal:
            left += shares[site]
            chosen.remove(site)
    return chosen
