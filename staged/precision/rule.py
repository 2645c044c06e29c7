"""The precision rule: narrow the operands of contractions, and leave all else in float32.

It only records a decision on each site, so that `grad` and `vmap` still see float32.
`staged.precision.narrowing` writes the conversions. Composites are inlined first, and so a
built-in layer gets the same treatment as one that is written out.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from staged.errors import PolicyError
from staged.ir import dtypes
from staged.ir.dtypes import FLOAT32, FLOAT64, DType
from staged.ir.graph import Graph, Node, TensorType, Var
from staged.ir.literal import Literal, literal, literal_value
from staged.ir.primitive import Kind
from staged.ir.scope import FULL_PRECISION, OUTERMOST, Decision, Scope
from staged.ops import contractions, elementwise, reductions, views
from staged.passes.inline import inline
from staged.passes.rewrite import Rewriter
from staged.precision.policy import DEFAULT_MODES, Policy


@dataclass(frozen=True)
class Site:
    """A contraction, or any other op that has been narrowed."""

    node: Node
    decision: Decision
    #: Of one call. A `while_loop` counts as one trip.
    flops: int

    @property
    def name(self) -> str:
        return self.decision.site

    @property
    def is_narrowed(self) -> bool:
        """By the rule, and not because it was written so."""
        return self.decision.narrows and self.node.inputs[-1].type.dtype == FLOAT32


@dataclass(frozen=True)
class Decided:
    graph: Graph
    #: How many contractions it has.
    site_count: int

    @property
    def sites(self) -> list[Site]:
        return list(_sites(self.graph, 1))


def _sites(graph: Graph, trips: int) -> Iterator[Site]:
    for node in graph.nodes:
        if decision := decision_of(node):
            work = node.output.type.size
            if node.primitive.kind is Kind.CONTRACTION:
                work *= 2 * contractions.extents(node)[3]
            yield Site(node, decision, work * trips)
        for body in node.subgraphs.values():
            yield from _sites(body, trips * node.params.get("length", 1))


def decision_of(node: Node) -> Decision | None:
    decision = node.scope.decision
    return decision if decision and decision.site else None


def decide(graph: Graph, policy: Policy) -> Decided:
    """Inputs and results keep their dtypes. In between, float64 is computed as float32."""
    graph, rule, new = inline(graph), _Rule(policy), Rewriter()
    inputs = [new.convert(var, rule.computed_in(var.type.dtype)) for var in graph.inputs]
    results = zip(rule.apply(new, graph, inputs, OUTERMOST), graph.outputs, strict=True)
    new.scope = OUTERMOST
    outputs = [new.convert(var, old.type.dtype) for var, old in results]
    rule.check_fit()
    return Decided(new.finish(graph.inputs, outputs), rule.contractions)


class _Rule:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._narrow = dtypes.canonical(policy.dtype or FLOAT32)
        self._counts: Counter[str] = Counter()
        self._site_names: set[str] = set()
        self._scope_paths: set[tuple[str, ...]] = set()
        self.contractions = 0

    def computed_in(self, dtype: DType) -> DType:
        return FLOAT32 if dtype == FLOAT64 and self._policy.dtype else dtype

    def apply(self, new: Rewriter, graph: Graph, inputs: list[Var], outer: Scope) -> list[Var]:
        flow = _Flow(graph)

        def rule(new: Rewriter, node: Node, operands: list[Var]) -> Sequence[Var]:
            scope = outer.around(node.scope)
            self._scope_paths.add(scope.names)
            decision = self._decision(node, operands, scope, flow)
            flow.record(node, decision)
            if decision or node.scope.decision != FULL_PRECISION:
                new.scope = Scope(node.scope.names, decision)
            if node.primitive is elementwise.convert:
                return [new.convert(operands[0], self.computed_in(node.params["dtype"]))]
            if (value := literal_value(node)) is not None:
                value = dtypes.cast(value, self.computed_in(value.dtype))
                return [new.emit(literal, value=Literal.of(value))]
            nested = {name: self._nested(body, scope) for name, body in node.subgraphs.items()}
            return new.emit_all(node.primitive, *operands, **{**node.params, **nested})

        return new.apply(graph, inputs, rule)

    def _nested(self, graph: Graph, scope: Scope) -> Graph:
        inputs = [
            Var(TensorType(var.type.shape, self.computed_in(var.type.dtype)), var.name)
            for var in graph.inputs
        ]
        new = Rewriter()
        return new.finish(inputs, self.apply(new, graph, inputs, scope))

    def _decision(
        self, node: Node, operands: list[Var], scope: Scope, flow: _Flow
    ) -> Decision | None:
        kind = _kind(node)
        if kind is None:
            return None
        is_product = kind in ("matmul", "conv")
        stem = "/".join([*scope.names, kind if is_product else node.primitive.name])
        site = f"{stem}:{self._counts[stem]}"
        self._counts[stem] += 1
        self._site_names.add(site)
        self.contractions += is_product
        written = operands[-1].type.dtype
        if written != FLOAT32:
            return Decision(written, "as written", site) if is_product else None

        earlier = scope.decision
        if earlier and (earlier.reason == FULL_PRECISION.reason or site not in self._policy.sites):
            decision = Decision(earlier.dtype, earlier.reason, site)
        else:
            narrows, reason = self._verdict(node, kind, site, scope, flow)
            decision = Decision(self._narrow if narrows else FLOAT32, reason, site)
        return decision if is_product or decision.narrows else None

    def _verdict(
        self, node: Node, kind: str, site: str, scope: Scope, flow: _Flow
    ) -> tuple[bool, str]:
        policy, is_product = self._policy, node.primitive.kind is Kind.CONTRACTION
        mode, reason = DEFAULT_MODES[kind], "the default for its kind"
        if kind in policy.ops:
            mode, reason = policy.ops[kind], f"{policy.ops[kind]} for {kind}"
        name = _innermost_match(scope.names, policy)
        if name is not None and (is_product or policy.scopes[name] == "never"):
            mode, reason = policy.scopes[name], f"{policy.scopes[name]} in {name}"
        if site in policy.sites:
            mode, reason = policy.sites[site], f"{policy.sites[site]} at this site"
        if mode == "never":
            return False, reason
        if self._narrow == FLOAT32:
            return False, "no narrow dtype"
        if is_product and (exempt := _exemption(node)):
            return False, exempt
        if not is_product and flow.is_statistic(node):
            return False, "a statistic"
        return mode == "always" or flow.follows(node), reason

    def check_fit(self) -> None:
        policy, hint = self._policy, "precision_report lists this function's sites."
        if policy.site_count not in (None, self.contractions):
            raise PolicyError(
                f"the policy was made for a function with {policy.site_count} products and "
                f"convolutions, and this one has {self.contractions}",
                "Calibrate again, or take the policy of this function.",
            )
        if unknown := [site for site in policy.sites if site not in self._site_names]:
            raise PolicyError(f"the policy names a site {unknown[0]!r} that is not there", hint)
        for name in policy.scopes:
            if not any(_end_of(name, path) for path in self._scope_paths):
                raise PolicyError(f"the policy names a scope {name!r} that is not there", hint)


def _kind(node: Node) -> str | None:
    """As `Policy.ops` spells it. None for what no policy narrows."""
    primitive = node.primitive
    if primitive.kind is Kind.CONTRACTION:
        if not dtypes.is_float(node.output.type.dtype):
            return None
        return "conv" if primitive is contractions.conv else "matmul"
    if primitive in (reductions.reduce_max, reductions.reduce_min):
        return "reduction"
    if primitive.kind is not Kind.ELEMENTWISE or primitive is elementwise.convert:
        return None
    type = node.output.type
    return "elementwise" if dtypes.is_float(type.dtype) and type.shape else None


def _exemption(node: Node) -> str | None:
    """Outer and inner products gain nothing, and often carry positions or variances."""
    _, rows, columns, depth = contractions.extents(node)
    if depth <= 1:
        return "an outer product"
    return "an inner product" if rows <= 1 and columns <= 1 else None


def _end_of(name: str, path: tuple[str, ...]) -> int:
    """Where the last run of `name`'s parts ends in `path`, or 0."""
    parts = tuple(name.split("/"))
    ends = range(len(parts), len(path) + 1)
    return max((end for end in ends if path[end - len(parts) : end] == parts), default=0)


def _innermost_match(path: tuple[str, ...], policy: Policy) -> str | None:
    matches = [(end, len(name), name) for name in policy.scopes if (end := _end_of(name, path))]
    return max(matches)[2] if matches else None


def _sums(node: Node) -> bool:
    if node.primitive.kind is Kind.CONTRACTION:
        return _exemption(node) == "an inner product"
    return node.primitive in (reductions.reduce_sum, reductions.reduce_prod)


class _Flow:
    """Where each value of one graph comes from and goes, as far as the modes need to know."""

    def __init__(self, graph: Graph) -> None:
        self._narrowed: set[Var] = set()
        #: Inputs and constants, which neither call for narrowing nor stand in its way.
        self._given = set(graph.inputs)
        self._sums: set[Var] = set()
        self._summed: set[Var] = set()
        for node in reversed(graph.nodes):
            passes_on = node.primitive.kind in (Kind.ELEMENTWISE, Kind.VIEW)
            if _sums(node) or (passes_on and node.output in self._summed):
                self._summed.update(node.inputs)

    def follows(self, node: Node) -> bool:
        arrays = [v for v in node.inputs if dtypes.is_float(v.type.dtype) and v not in self._given]
        return bool(arrays) and self._narrowed.issuperset(arrays)

    def is_statistic(self, node: Node) -> bool:
        """Whether it is on its way into a sum, or is a function of sums, as a variance is."""
        return node.output in self._summed or not self._sums.isdisjoint(node.inputs)

    def record(self, node: Node, decision: Decision | None) -> None:
        kind = node.primitive.kind
        if (decision and decision.narrows) or (kind is Kind.VIEW and self.follows(node)):
            self._narrowed.update(node.outputs)
        elif kind in (Kind.VIEW, Kind.CONSTANT) and self._given.issuperset(node.inputs):
            self._given.update(node.outputs)
        keeps = kind in (Kind.ELEMENTWISE, Kind.VIEW) and node.primitive is not views.broadcast
        if _sums(node) or (keeps and not self._sums.isdisjoint(node.inputs)):
            self._sums.update(node.outputs)
