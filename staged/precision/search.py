"""The one search for the sites to widen, which needs few runs.

Sites round independently, so their squared errors add up. Halving the group that adds most soon
tells the sensitive sites from the rest, and those that cost least for their error take a step up
the ladder of dtypes.
"""

from __future__ import annotations

import heapq
import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from staged.errors import ArgumentError
from staged.ir import dtypes
from staged.ir.dtypes import BOOL
from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Kind
from staged.ir.scope import OUTERMOST
from staged.ir.tensor_type import TensorType
from staged.ops import control, views
from staged.ops.runs import Run
from staged.passes.rewrite import Rewriter
from staged.precision.rule import Site, decision_of

#: Where a few elements hold the error, estimates are rough. So the first try widens too little.
_FIRST_GOAL = 1.5
_HUGE = 1e100  # Stands for an infinite error, so that sums and differences stay defined.


class Step(NamedTuple):
    """The next rung for a site: its mode in a policy, and what that costs, in FLOPs."""

    mode: str
    price: int

    @property
    def rung(self) -> str:
        return "float32" if self.mode == "never" else self.mode


def step_up(site: Site) -> Step | None:
    """The ladder. The search takes one step at a time, until it is done or no site has one left."""
    if not site.is_narrowed:
        return None
    if site.decision.bits == 4:
        return Step("int8", site.flops)
    if site.decision.bits and site.node.primitive.kind is Kind.CONTRACTION:
        return Step("float16", 2 * site.flops)
    if site.decision.bits:  # A table costs memory, and is priced as a product by all of it.
        return Step("never", 6 * site.flops * site.node.inputs[0].type.shape[0])
    return Step("never", site.flops)


def as_tolerance(tolerance: Any) -> float:
    if isinstance(tolerance, bool) or not (
        isinstance(tolerance, numbers.Real) and float(tolerance) > 0
    ):
        raise ArgumentError(
            f"tolerance={tolerance!r} is not a positive number",
            "It is a relative error, such as 1e-3.",
        )
    return float(tolerance)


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
            flag = new.emit(views.strided_slice, switches, runs=(Run(at, 1),))
            wide = decision._replace(dtype=dtypes.FLOAT32, bits=0)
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


class Search:
    """Searches among sites that have these `prices`, with about twice `halvings` runs.

    `error_of` is given the sites that stay narrow.
    """

    def __init__(
        self, prices: Mapping[str, int], error_of: Callable[[Collection[str]], float], halvings: int
    ) -> None:
        self._prices, self._error_of, self._halvings = prices, error_of, halvings
        self._tried: dict[frozenset[str], float] = {}

    def _squared(self, narrow: Collection[str]) -> float:
        if (key := frozenset(narrow)) not in self._tried:
            self._tried[key] = min(min(self._error_of(key), _HUGE) ** 2, _HUGE) if key else 0.0
        return self._tried[key]

    @property
    def error(self) -> float:
        """With every site narrow."""
        return math.sqrt(self._squared(self._prices))

    def worst_site(self) -> str:
        """One that adds much of the error, from the fewest runs."""
        group = sorted(self._prices, key=self._prices.__getitem__)
        while len(group) > 1:
            group = max(self._halves(group), key=self._squared)
        return group[0]

    def sites_to_widen(self, tolerance: float) -> dict[str, float]:
        """At least one, each with its own error, the largest first."""
        shares, allowed = self._shares(), tolerance**2
        chosen, goal = list[str](), _FIRST_GOAL * allowed
        while True:
            fewer, chosen = chosen, self._cheapest(shares, goal)
            if len(chosen) <= len(fewer):  # The estimates name no more sites: go by their rank.
                rest = [site for site in self._ranked(shares) if site not in fewer]
                chosen = fewer + rest[: max(len(fewer) // 8, 1)]
            if (found := self._squared(shares.keys() - chosen)) <= allowed:
                break
            goal *= min(max(allowed / found, 0.6), 0.85)
        chosen = self._without_needless(chosen, shares, allowed)
        return {site: math.sqrt(shares[site]) for site in sorted(chosen, key=lambda x: -shares[x])}

    def _halves(self, group: list[str]) -> tuple[list[str], list[str]]:
        """Sites of one size tend to have one role, and so to be alike. They stay together."""
        prices, middle = [self._prices[site] for site in group], len(group) // 2
        edges = [at for at in range(1, len(group)) if prices[at] != prices[at - 1]]
        cut = min([at for at in edges if abs(at - middle) <= middle // 2] or [middle])
        return group[:cut], group[cut:]

    def _shares(self) -> dict[str, float]:
        """An estimate of each site's squared error."""

        def measured(group: list[str]) -> tuple[float, list[str]]:
            """A group is worth halving for its error, and for what widening all of it costs."""
            price = sum(self._prices[site] for site in group) + 1
            return -self._squared(group) * math.sqrt(price), group

        groups = [measured(sorted(self._prices, key=self._prices.__getitem__))]
        shares: dict[str, float] = {}
        halvings = 0
        while groups:
            _, group = heapq.heappop(groups)
            if len(group) == 1 or halvings == self._halvings:
                shares.update(dict.fromkeys(group, self._squared(group) / len(group)))
                continue
            halvings += 1
            for half in self._halves(group):
                heapq.heappush(groups, measured(half))
        return shares

    def _ranked(self, shares: Mapping[str, float]) -> list[str]:
        return sorted(self._prices, key=lambda site: -shares[site] / max(self._prices[site], 1))

    def _cheapest(self, shares: Mapping[str, float], goal: float) -> list[str]:
        """Sites whose widening should leave a squared error of at most `goal`."""
        chosen, left = self._ranked(shares), 0.0
        while chosen and left + shares[chosen[-1]] <= goal:
            left += shares[chosen.pop()]
        # The last one taken may have done more than enough, and made earlier ones needless.
        for site in sorted(chosen, key=shares.__getitem__):
            if left + shares[site] <= goal:
                left += shares[site]
                chosen.remove(site)
        return chosen

    def _without_needless(
        self, chosen: list[str], shares: Mapping[str, float], allowed: float
    ) -> list[str]:
        """Tries the dearest of `chosen` narrow again, as a share may be only its group's mean."""
        for site in sorted(chosen, key=lambda x: -self._prices[x])[: self._halvings // 2]:
            others = [other for other in chosen if other != site]
            if others and self._squared(shares.keys() - others) <= allowed:
                chosen = others
        return chosen
