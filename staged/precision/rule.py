"""The precision rule: narrow the operands of contractions, and leave all else in float32.

It only records a decision on each site, so that `grad` and `vmap` still see float32.
`staged.precision.narrowing` writes the conversions. Composites are inlined first, and so a
built-in layer gets the same treatment as one that is written out.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from staged.errors import PolicyError
from staged.ir import dtypes
from staged.ir.dtypes import FLOAT32, DType
from staged.ir.graph import Graph, Node, Var
from staged.ir.literal import Literal, literal, literal_value
from staged.ir.primitive import Kind
from staged.ir.scope import AS_STORED, FULL_PRECISION, OUTERMOST, ROUNDED_AS_STORED, Decision, Scope
from staged.ir.sizes import most
from staged.ir.tensor_type import TensorType
from staged.ops import contractions, elementwise, reductions, views
from staged.ops.calls import RULES
from staged.ops.quantised import coded, grouped_dot
from staged.passes.inline import inline
from staged.passes.rewrite import Rewriter
from staged.precision.policy import BITS, DEFAULT_MODES, RUNGS, Policy
from staged.precision.weights import Weights, is_table

_WIDE = "never", "float32"
_NO_DTYPE = "no narrow dtype"


@dataclass(frozen=True)
class Site:
    """A contraction, or any other op that has been narrowed."""

    node: Node
    decision: Decision
    #: Its work in one call. A `while_loop` counts as one trip.
    flops: int

    @property
    def name(self) -> str:
        return self.decision.site

    @property
    def is_narrowed(self) -> bool:
        """Whether the rule narrowed it. A site that the user wrote in 16 bits does not count."""
        is_wide = self.node.inputs[-1].type.dtype == FLOAT32 and not self.decision.watches_result
        return bool(self.decision.bits) or (self.decision.narrows and is_wide)


@dataclass(frozen=True)
class Decided:
    """A graph whose sites carry their decisions, and which has no conversions yet."""

    graph: Graph
    #: How many contractions it has.
    site_count: int

    @property
    def sites(self) -> list[Site]:
        return list(_sites(self.graph, 1))

    @property
    def rounded_outputs(self) -> list[int]:
        """The positions of the results that depend on a narrowed site."""
        reached: set[Var] = set()
        for node in self.graph.nodes:
            if not reached.isdisjoint(node.inputs) or narrows(node):
                reached.update(node.outputs)
        return [at for at, var in enumerate(self.graph.outputs) if var in reached]


def narrows(node: Node) -> bool:
    """Whether it is a narrowed site, or has one in its nested graphs."""
    if decision := decision_of(node):
        return Site(node, decision, 0).is_narrowed
    return any(narrows(inner) for body in node.subgraphs.values() for inner in body.nodes)


def _sites(graph: Graph, trips: int) -> Iterator[Site]:
    for node in graph.nodes:
        if decision := decision_of(node):
            work = node.output.type.size
            if node.primitive.kind is Kind.CONTRACTION:
                work *= 2 * contractions.extents(node)[3]
            yield Site(node, decision, most(work * trips))
        for body in node.subgraphs.values():
            yield from _sites(body, trips * node.params.get("length", 1))


def decision_of(node: Node) -> Decision | None:
    decision = node.scope.decision
    return decision if decision and decision.site else None


def decide(graph: Graph, policy: Policy, frozen: Collection[Var] | None = ()) -> Decided:
    """Records the policy's decision on each site.

    Inputs and results keep their dtypes. In between, float64 is computed as float32. `frozen` is
    None within another trace, whose own decisions then settle which sites can be quantised.
    """
    graph, rule, new = inline(graph, frozen is None), _Rule(policy), Rewriter()
    inputs = [new.convert(var, rule.computed_in(var.type.dtype)) for var in graph.inputs]
    weights = None if frozen is None else Weights(graph, frozen, frozen)
    results = zip(rule.apply(new, graph, inputs, OUTERMOST, weights), graph.outputs, strict=True)
    new.scope = OUTERMOST
    outputs = [new.convert(var, old.type.dtype) for var, old in results]
    rule.check_fit()
    return Decided(new.finish(graph.inputs, outputs), rule.contractions)


class _Rule:
    """Applies one policy to one graph, and names its sites on the way."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._narrow = _float_dtype(policy.dtype or "float32")
        self._counts: Counter[str] = Counter()
        self._site_names: set[str] = set()
        self._scope_paths: set[tuple[str, ...]] = set()
        self.contractions = 0

    def computed_in(self, dtype: DType) -> DType:
        return dtypes.in_32_bits(dtype) if self._policy.dtype else dtype

    def apply(
        self, new: Rewriter, graph: Graph, inputs: list[Var], outer: Scope, weights: Weights | None
    ) -> list[Var]:
        flow = _Flow(graph)

        def rule(new: Rewriter, node: Node, operands: list[Var]) -> Sequence[Var]:
            scope = outer.around(node.scope)
            self._scope_paths.add(scope.names)
            is_unrounded = not flow.unrounded.isdisjoint(node.inputs)
            if is_unrounded:
                flow.unrounded.update(node.outputs)
                operands = self._beside_unrounded(new, node, operands)
            decision = self._decision(node, operands, scope, flow)
            if decision and decision.bits and weights:
                decision = weights.settled(node, decision)
            flow.record(node, decision)
            if decision or node.scope.decision != FULL_PRECISION:
                new.scope = Scope(node.scope.names, decision)
            if node.primitive is elementwise.convert:
                is_dropped = is_unrounded and dtypes.is_narrow(node.params["dtype"])
                dtype = FLOAT32 if is_dropped else self.computed_in(node.params["dtype"])
                return [new.convert(operands[0], dtype)]
            if (value := literal_value(node)) is not None:
                value = dtypes.cast(value, self.computed_in(value.dtype))
                return [new.emit(literal, value=Literal.of(value))]
            nested = {
                name: self._of(name)._nested(body, scope, weights and weights.within(node, body))
                for name, body in node.subgraphs.items()
            }
            return new.copy(node, operands, nested)

        results = zip(new.apply(graph, inputs, rule), graph.outputs, strict=True)
        new.scope = OUTERMOST
        return [new.convert(var, self.computed_in(old.type.dtype)) for var, old in results]

    def _of(self, nested: str) -> _Rule:
        """The rule for a nested graph of this name. A custom derivative stays in float32."""
        return _Rule(Policy(self._policy.dtype and "float32")) if nested in RULES else self

    def _beside_unrounded(self, new: Rewriter, node: Node, operands: list[Var]) -> list[Var]:
        """What follows a widened 16-bit product is in float32, until it has to have its type."""
        has_to = node.subgraphs or node.primitive.kind is Kind.UPDATE
        has_to = has_to or node.primitive is elementwise.nextafter
        written = (old.type.dtype for old in node.inputs)
        return [
            new.convert(var, dtype if has_to else FLOAT32) if dtypes.is_narrow(dtype) else var
            for var, dtype in zip(operands, written, strict=True)
        ]

    def _nested(self, graph: Graph, scope: Scope, weights: Weights | None) -> Graph:
        inputs = [
            Var(TensorType(var.type.shape, self.computed_in(var.type.dtype)), var.name)
            for var in graph.inputs
        ]
        new = Rewriter()
        return new.finish(inputs, self.apply(new, graph, inputs, scope, weights))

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
        written, earlier = operands[0 if kind == "table" else -1].type.dtype, scope.decision
        mode = self._policy.sites.get(site)
        if written != FLOAT32 and is_product:
            is_rounded = dtypes.is_narrow(written) and node.output in flow.rounded
            if is_rounded and mode in _WIDE:
                flow.unrounded.add(node.output)
                return Decision(written, "as written, but its result is not rounded", site)
            watches = self._narrow != FLOAT32 or bool(earlier and earlier.watches_result)
            found = Decision(written, "as written", site, watches_result=is_rounded and watches)
            wish = (
                earlier
                if earlier and mode is None
                else self._verdict(node, kind, site, scope, flow)
            )
            return found._replace(reason=wish.reason, bits=wish.bits) if wish.bits else found
        if written != FLOAT32 and kind != "table":
            return None

        if earlier and earlier.reason == AS_STORED:
            decision = self._verdict(node, kind, site, scope, flow)
            is_open = decision.reason == _NO_DTYPE or (decision.narrows and not decision.bits)
            # A batched product is attention's, and has no weights to keep narrow.
            has_weights = is_product and not (node.params.get("batch") or _exemption(node))
            if has_weights and is_open and mode not in RUNGS:
                decision = earlier._replace(site=site, scales=mode == "scaled")
        elif earlier and earlier.reason == ROUNDED_AS_STORED:
            return None if mode in _WIDE else earlier._replace(site=site)
        elif earlier and (earlier.reason == FULL_PRECISION.reason or mode is None):
            decision = earlier._replace(site=site, watches_result=False)
        elif earlier and earlier.narrows and mode == "scaled":
            decision = Decision(earlier.dtype, "scaled at this site", site, scales=True)
        else:
            decision = self._verdict(node, kind, site, scope, flow)
        if kind == "table":  # Only integers make a table smaller.
            return decision if decision.bits else None
        return decision if is_product else decision._replace(bits=0) if decision.narrows else None

    def _verdict(self, node: Node, kind: str, site: str, scope: Scope, flow: _Flow) -> Decision:
        policy, is_product = self._policy, node.primitive.kind is Kind.CONTRACTION
        mode, reason = DEFAULT_MODES[kind], "the default for its kind"
        if kind in policy.ops:
            mode, reason = policy.ops[kind], f"{policy.ops[kind]} for {kind}"
        name = _innermost_match(scope.names, policy)
        if name is not None and (is_product or kind == "table" or policy.scopes[name] in _WIDE):
            mode, reason = policy.scopes[name], f"{policy.scopes[name]} in {name}"
        if site in policy.sites:
            mode, reason = policy.sites[site], f"{policy.sites[site]} at this site"
        if mode in _WIDE:
            return Decision(FLOAT32, reason, site)
        narrow = _float_dtype(mode) if mode in RUNGS else self._narrow
        if narrow == FLOAT32:
            return Decision(FLOAT32, _NO_DTYPE, site)
        if is_product and (exempt := _exemption(node)):
            return Decision(FLOAT32, exempt, site)
        if kind in ("elementwise", "reduction") and flow.is_statistic(node):
            return Decision(FLOAT32, "a statistic", site)
        if mode == "follow" and not flow.follows(node):
            return Decision(FLOAT32, reason, site)
        bits = BITS.get(policy.dtype or "" if mode in ("always", "follow") else mode, 0)
        return Decision(narrow, reason, site, is_product and mode == "scaled", bits=bits)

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


def _float_dtype(rung: str) -> DType:
    """The dtype of a rung's products, or of those that it cannot quantise."""
    return dtypes.FLOAT16 if rung in BITS else dtypes.canonical(rung)


def _kind(node: Node) -> str | None:
    """The node's kind of op, as `Policy.ops` spells it. None for what no policy narrows."""
    primitive = node.primitive
    if is_table(node):
        return "table"
    if primitive.kind is Kind.CONTRACTION:
        if not dtypes.is_float(node.output.type.dtype) or primitive is grouped_dot:
            return None
        return "conv" if primitive is contractions.conv else "matmul"
    if primitive in (reductions.reduce_max, reductions.reduce_min):
        return "reduction"
    if primitive.kind is not Kind.ELEMENTWISE or primitive in (elementwise.convert, coded):
        return None
    type = node.output.type
    return "elementwise" if dtypes.is_float(type.dtype) and type.shape else None


def _exemption(node: Node) -> str | None:
    """Outer and inner products gain nothing, and often carry positions or variances."""
    _, rows, columns, depth = contractions.extents(node)
    if most(depth) <= 1:
        return "an outer product"
    return "an inner product" if most(rows) <= 1 and most(columns) <= 1 else None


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
        #: The values that the function itself rounds to 16 bits, after views at most.
        self.rounded: set[Var] = set()
        #: What follows a product whose result is not rounded, though it was written so.
        self.unrounded: set[Var] = set()
        for node in reversed(graph.nodes):
            rounds = node.primitive is elementwise.convert and dtypes.is_narrow(
                node.params["dtype"]
            )
            if rounds or (node.primitive.kind is Kind.VIEW and node.output in self.rounded):
                self.rounded.update(node.inputs[:1])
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
