"""What the runtime does around the kernels: the guard, control flow, donation and transfers."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import staged
import staged.numpy as snp
from benchmarks.support.arrays import normal
from benchmarks.targets.gpu import references
from benchmarks.targets.gpu.comparing import within


def range_guard(trial):
    x, w = normal(70, 90), normal(90, 130)
    one_large, small_row = x.copy(), x.copy()
    one_large[69, 89], small_row[37] = 1e5, x[37] * 1e-7
    inputs = {"in range": x, "one value overflows": one_large, "one row is too small": small_row}
    for label, operand in inputs.items():
        trial.step(label)
        f, should_widen = trial.compile(snp.matmul, precision="float16"), operand is not x
        with warnings.catch_warnings(action="ignore", category=staged.errors.PrecisionWarning):
            found = f(operand, staged.freeze(w))
        trial.compare(f"{label}: sites widened", len(f.policy.sites), int(should_widen))
        judge = within("float32" if should_widen else "float16")
        trial.compare(label, found, references.matmul(operand, w), judge)


def control_flow(trial):
    def collatz(n):
        def step(state):
            n, steps = state
            return snp.where(n % 2 == 0, n // 2, 3 * n + 1), steps + 1

        return staged.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]

    def running_sums(rows):
        return staged.scan(lambda total, row: (total + row, total + row), rows[0] * 0, rows)[1]

    def branch(flag, x):
        return staged.cond(flag, lambda x: x * 2, lambda x: x - 1, x)

    def loss(w, x):
        return snp.sum(snp.square(x @ w))

    x, w = np.rint(normal(200, 33) * 3), normal(33, 20)
    trial.check("while_loop", collatz, np.int32(27), expected=111)
    trial.check("scan", running_sums, x, expected=x.cumsum(0))
    trial.check("cond, true", branch, np.True_, x, expected=x * 2)
    trial.check("cond, false", branch, np.False_, x, expected=x - 1)
    expected = 2 * x.T @ references.matmul(x, w)
    trial.check("grad", staged.grad(loss), w, x, expected=expected, judge=within("float32"))


def memory(trial):
    trial.step("donation")
    update = trial.compile(lambda cache, at, row: cache.at[at].set(row), donate_argnums=0)
    rows = normal(20, 67)
    cache = np.zeros_like(rows)
    for at, row in enumerate(rows):
        cache = update(cache, at, row)
    trial.compare("donation", np.asarray(cache), rows)

    trial.step("results that stay on the device")
    double, kept = trial.compile(lambda x: x * 2, results="device"), rows
    for _ in range(5):
        kept = double(kept)
    trial.compare("results that stay on the device", np.asarray(kept), rows * 32)

    # A missing flush or barrier shows as the values of an earlier call.
    trial.step("calls from four threads")
    f, x = trial.compile(lambda x: (x + 1).T * 2), np.rint(normal(130, 257) * 9)
    with ThreadPoolExecutor(4) as pool:
        found = np.stack(list(pool.map(lambda n: f(x + n), range(40))))
    trial.compare(
        "calls from four threads", found, np.stack([(x.T + n + 1) * 2 for n in range(40)])
    )

    # More than one block of memory, and more workgroups than one axis of a grid is promised.
    trial.check("72 MB", lambda x: x + 1, np.arange(18_000_001, dtype=np.int32))
