"""The calls of one signature: most just run, and some are checked or must run again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from staged.errors import StagedError
from staged.ir.dtypes import INT8, UINT8
from staged.jit.checking import check_once, widen_to_tolerance
from staged.jit.checking.samples import Batch, Sample
from staged.jit.compilation import Compilation
from staged.jit.findings import Uncovered
from staged.jit.retrying import Retrying
from staged.jit.traced import TracedFunction
from staged.jit.weights import OutOfRange
from staged.precision.policy import Policy
from staged.precision.rounding import round_weights
from staged.precision.rule import decide
from staged.precision.weights import NOT_FROZEN
from staged.precision.widening import Offence, warn


class Specialization(Retrying):
    """One signature's code, and when its calls are checked."""

    def __init__(self, traced: TracedFunction, compilation: Compilation | None = None) -> None:
        super().__init__(traced, compilation)
        self._may_be_checked = traced.widening.owes_check or traced.widening.tolerance is not None
        self._checked: Compilation | None = None
        self.compilation.awaits_check = self._may_be_checked
        if traced.widening.seeks_weights and not self.compilation.load().prepares(round_weights):
            self._warn_of_no_weights()
        traced.widening.seeks_weights = False

    def _warn_of_no_weights(self) -> None:
        widening, capture = self.traced.widening, self.traced.capture
        sites = widening.precision.decide(capture.graph, capture.frozen).sites
        unfrozen = [site.node.source for site in sites if site.decision.reason in NOT_FROZEN]
        has_codes = any(var.type.dtype in (INT8, UINT8) for var in capture.frozen)
        if has_codes or any(x.decision.bits for x in sites) or (capture.frozen and not unfrozen):
            return
        # The policy may have chosen to widen every product that has weights.
        possible = decide(capture.graph, Policy("int8"), capture.frozen).sites
        if not any(x.decision.bits for x in possible):
            cause = f"nothing in {capture.name} is quantised, as no product has frozen weights"
            hint = "Pass staged.freeze(weights) for them. Until then, products are in float16."
            warn((), [StagedError(cause, hint, next(iter(unfrozen), None))])

    def run(self, leaves: Sequence[Any]) -> Any:
        """The function's result."""
        if self._may_be_checked and self._is_due():
            with self.traced.widening.checking:
                return self._run_with_care(leaves, [], is_checked=True)
        compilation = self.compilation
        try:
            return compilation.run(leaves, self.traced.parameters.keeps_results)
        except OutOfRange as caught:
            alarm = caught
        self.answer(compilation, alarm, leaves, widened := list[Offence]())
        with self.traced.widening.checking:
            return self._run_with_care(leaves, widened, self.traced.widening.tolerance is not None)

    def _is_due(self) -> bool:
        widening, compilation = self.traced.widening, self.compilation
        if widening.tolerance is None:
            self._may_be_checked, program = False, compilation.load()
            may_round = widening.given.dtype is not None or program.is_guarded
            if not (is_due := widening.owes_check and may_round and not program.from_disk):
                compilation.take_decided()
            return is_due
        number = next(widening.calls)
        is_new = compilation is not self._checked or compilation.precision is not widening.precision
        return is_new or not number & (number - 1)

    def _run_with_care(
        self, leaves: Sequence[Any], widened: list[Offence], is_checked: bool
    ) -> Any:
        """Runs on copies of what is donated, so that an error or a warning loses nothing."""
        sample = Sample(Batch(self, self.traced.capture.sizes(leaves), widened), leaves)
        try:
            findings = self._check(sample, is_checked)
            results = sample.results or sample.call()
        except Uncovered:
            warn(widened)
            raise
        warn(widened, findings)
        self.compilation.load().use_up(leaves)
        return self.traced.capture.results.unflatten(results)

    def _check(self, sample: Sample, is_checked: bool) -> list[StagedError]:
        widening, findings = self.traced.widening, []
        if self.traced.capture.findings:  # The reference is computed at the call's own sizes.
            sample.call()
        if is_checked and widening.tolerance is not None:
            findings = widen_to_tolerance([sample], widening.tolerance).findings
            self._checked = self.compilation
        elif is_checked and widening.owes_check:
            findings = check_once(sample)
        if sample.results is None and findings:  # The call may never end, so this cannot wait.
            warn((), [findings.pop()])
        return findings
