"""Times contenders fairly: a process each, one at a time, in interleaved rounds."""

import itertools
import multiprocessing
import os
import re
import statistics
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import optree

from benchmarks.support.arrays import relative_error

TOLERANCES = {"float32": 5e-5, "float16": 5e-3, "bfloat16": 3e-2, "int8": 3e-2}
#: The peers' narrow modes store every activation narrow, so they are held to less.
PEER_TOLERANCE = 0.2
_SECONDS_PER_ROUND = 0.15
_PAUSE = 0.06  # Long enough for the last contender's threads to stop spinning.
_SAMPLED = 200_000


@dataclass
class Contender:
    """`build(*arguments)` loads what it needs, and returns `start`. That returns `run`.

    Cold start is the time of `start` and of the first `run`.
    """

    build: object
    arguments: tuple
    threads: int
    #: The relative L2 error allowed against the first contender. None for a measure of the machine.
    tolerance: float | None = 5e-5
    #: Whether each round is exactly one call, as where each call is the next part of a stream.
    in_step: bool = False


@dataclass
class Result:
    cold_start: float
    error: float
    rounds: list = field(default_factory=list)
    peak_megabytes: float = 0

    @property
    def seconds(self):
        return statistics.median(self.rounds)

    def over(self, other):
        """The median of the rounds' ratios, in which a shared machine's drift cancels."""
        return statistics.median(a / b for a, b in zip(self.rounds, other.rounds, strict=True))


def _seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def median_seconds(run, fewest=1):
    """The median of as many calls as fit in a round. Quick ones are timed in batches."""
    start, once = time.perf_counter(), _seconds(run)
    batch, times = max(int(2e-4 / once), 1), [once] * (once > _SECONDS_PER_ROUND)
    while len(times) < fewest or time.perf_counter() - start < _SECONDS_PER_ROUND:
        before = time.perf_counter()
        for _ in range(batch):
            run()
        times.append((time.perf_counter() - before) / batch)
    return statistics.median(times)


def _peak_megabytes():
    """`getrusage` would give the parent's peak, if that was higher when this process began."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _pin_lavapipe():
    """After a pause, Linux may keep all its threads on one core for the whole of a short call."""
    names = {int(x.parent.name): x.read_text() for x in Path("/proc/self/task").glob("*/comm")}
    if "llvmpipe-0\n" in names.values():  # Its compute threads are unnamed, but adjacent.
        cores = itertools.cycle(sorted(os.sched_getaffinity(0)))
        for thread in sorted(names.keys() - {os.getpid()}):
            os.sched_setaffinity(thread, [next(cores)])


def _serve(pipe, contender):
    try:
        start = contender.build(*contender.arguments)
        before = time.perf_counter()
        run = start()
        outputs = [np.asarray(leaf).ravel() for leaf in optree.tree_leaves(run())]
        outputs = [x.view(x.real.dtype) for x in outputs]  # A complex number is its two parts.
        cold_start = time.perf_counter() - before
        _pin_lavapipe()
        pipe.send((cold_start, [np.float64(x[:: x.size // _SAMPLED | 1]) for x in outputs]))
        while pipe.recv():
            pipe.send(_seconds(run) if contender.in_step else median_seconds(run))
        pipe.send(_peak_megabytes())
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))
    os._exit(0)  # ncnn can crash while the interpreter shuts down.


def _launch(contender):
    """The child inherits an affinity, which bounds the engines that have no setting for threads."""
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    for name in ("STAGED", "LP", "OPENBLAS", "OMP"):
        os.environ[f"{name}_NUM_THREADS"] = str(contender.threads)
    context, everywhere = multiprocessing.get_context("spawn"), os.sched_getaffinity(0)
    ours, theirs = context.Pipe()
    os.sched_setaffinity(0, sorted(everywhere)[: contender.threads])
    context.Process(target=_serve, args=(theirs, contender), daemon=True).start()
    os.sched_setaffinity(0, everywhere)
    return ours


def _answer(pipe):
    answer = pipe.recv()
    if isinstance(answer, Exception):
        raise answer
    return answer


def _error(outputs, expected):
    pairs = zip(outputs, expected, strict=True)
    return max(relative_error(a, b) for a, b in pairs)


def contest(contenders, rounds, untimed=()):
    """A `Result` for each name. The first contender's outputs are the reference."""
    pipes, results, expected = {}, {}, None
    for name, contender in contenders.items():
        pipes[name] = _launch(contender)
        cold_start, outputs = _answer(pipes[name])
        expected = expected or outputs
        results[name] = Result(cold_start, _error(outputs, expected) if contender.tolerance else 0)
        # A miss is shown with the times, but an answer that is plainly wrong has no time.
        if not results[name].error <= 3 * (contender.tolerance or 0):
            raise RuntimeError(
                f"{name} is off by {results[name].error:.1e} on {contender.arguments}"
            )
    for _ in range(rounds):
        for name in (name for name in pipes if name not in untimed):
            time.sleep(_PAUSE)
            pipes[name].send(True)
            results[name].rounds.append(_answer(pipes[name]))
    for name, pipe in pipes.items():
        pipe.send(False)
        results[name].peak_megabytes = _answer(pipe)
    return results
