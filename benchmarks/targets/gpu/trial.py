"""What a case works with inside the worker. Each finding goes to the parent at once."""

import time
import traceback

import numpy as np
import optree

import staged
from benchmarks.support.contest import median_seconds
from benchmarks.targets.gpu.comparing import exactly, leniently
from benchmarks.targets.gpu.records import Comparison, Status


class Trial:
    def __init__(self, platform, device, options, limits, send):
        self.target = getattr(staged.Target, platform)(device, **options)
        self._send, is_masked = send, (platform, options.get("profile")) == ("vulkan", "minimum")
        self._has_float_controls = limits.get("float_controls", True) and not is_masked

    def step(self, text):
        """Names what comes next, to be blamed if the process dies or hangs."""
        self._send("step", text)

    def note(self, figures):
        self._send("figures", figures)

    def record(self, label, status, detail=""):
        self._send("comparison", Comparison(label, status, detail))

    def for_special_values(self, judge):
        """Without float controls, a driver may assume that there is no NaN or infinity."""
        return judge if self._has_float_controls else leniently(judge)

    def compile(self, function, **options):
        return staged.compile(function, target=self.target, **options)

    def compare(self, label, found, expected, judge=exactly, inputs=()):
        """`found` and `expected` are pytrees. `inputs` are quoted beside a wrong value."""
        found, expected = optree.tree_leaves(found), optree.tree_leaves(expected)
        for number, pair in enumerate(zip(found, expected, strict=True)):
            ours, theirs = map(np.atleast_1d, pair)
            verdict = Status.WRONG, f"the shape is {ours.shape}, not {theirs.shape}"
            if ours.shape == theirs.shape:
                verdict = judge(ours, theirs, inputs)
            self.record(f"{label} [{number}]" if found[1:] else label, *verdict)

    def check(self, label, function, *inputs, expected=None, judge=exactly, **options):
        """Compiles and calls `function`. By default the reference is the same call on NumPy."""
        self.step(label)
        expected = function(*inputs) if expected is None else expected
        try:
            found = self.compile(function, **options)(*inputs)
        except staged.errors.StagedError as error:  # One refused shader should not hide the rest.
            traceback.print_exc()
            self.record(label, Status.ERROR, summary(error))
        else:
            self.compare(label, found, expected, judge, inputs)

    def measure(self, function, inputs, precision, verify, flops=None):
        """Times `function`. `verify(label, outputs)` checks its first call and its last."""
        compiled = self.compile(function, precision=precision)
        self.step("the first call")
        began = time.perf_counter()
        outputs = compiled(*inputs)
        self.note({"First call, s": time.perf_counter() - began})
        verify("first call", outputs)

        self.step("the timed calls")
        latest = {}
        seconds = median_seconds(lambda: latest.update(outputs=compiled(*inputs)), fewest=3)
        self.note({"Median, ms": seconds * 1e3})
        verify("last call", latest["outputs"])
        if precision == "float16":
            self.note({"Sites widened": str(len(compiled.policy.sites))})

        self.step("the profile")
        profile = staged.profile(compiled, *inputs)
        self._send("profile", str(profile))
        flops = sum(kernel.flops for kernel in profile.kernels) if flops is None else flops
        self.note({"Kernels, ms": profile.seconds * 1e3})
        if flops:
            rates = {"GFLOP/s, call": seconds, "GFLOP/s, kernels": profile.seconds}
            self.note({column: flops / taken / 1e9 for column, taken in rates.items()})


def summary(error):
    """Its type and the first line of its message."""
    return f"{type(error).__name__}: {error}".splitlines()[0]
