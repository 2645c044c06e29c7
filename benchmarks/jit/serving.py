"""What a service meets: restarts, more processes than cores, and a long life."""

import gc
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

import staged
from benchmarks.models import engines
from benchmarks.models.contenders import SHAPES, onnx_file, openvino, ours
from benchmarks.support.contest import contest

_SPAWN = multiprocessing.get_context("spawn")
_CROWD_SECONDS = 5
_CALLS, _CYCLES = 100_000, 1_000


def _from_disk_alone(*arguments):
    """It fails if any code is generated."""
    start = engines.with_staged(*arguments)
    staged.jit.compilation.Compilation.lower = None
    staged.targets.machine_code.compiler.compile_module = None
    return start


def _import_seconds(package):
    program = (
        f"import time; t = time.perf_counter(); import {package}; print(time.perf_counter() - t)"
    )
    return float(subprocess.check_output([sys.executable, "-c", program]))


def _median_ratio(samples, a, b):
    return statistics.median(sample[a] / sample[b] for sample in samples)


def start(options):
    rows = []
    for name in ("resnet50", "bert"):
        shape = SHAPES[name][0]
        cold = ours(name, shape, "float32", options.threads)
        pair = {
            "OpenVINO": openvino(options, name, shape),
            "Warm": replace(cold, build=_from_disk_alone),
        }
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, STAGED_CACHE_DIR=cache),
        ):
            row = {"First result, s": name, "Cold": contest({"": cold}, 0)[""].cold_start}
            # The first finds memory that the last process left warm, so they take turns.
            orders = (pair, dict(reversed(pair.items()))) * options.rounds
            samples = [
                {engine: result.cold_start for engine, result in contest(order, 0).items()}
                for order in orders
            ]
        row |= {e: statistics.median(sample[e] for sample in samples) for e in ("Warm", "OpenVINO")}
        rows.append({**row, "Warm over OpenVINO": _median_ratio(samples, "Warm", "OpenVINO")})
    packages = "staged", "jax"
    samples = [{p: _import_seconds(p) for p in packages} for _ in range(2 * options.rounds + 1)]
    row = {p: statistics.median(sample[p] for sample in samples) for p in packages}
    return [rows, [{"Import, s": "", **row, "Ratio": _median_ratio(samples, *packages)}]]


def _calls_per_second(build, arguments, barrier):
    run = build(*arguments)()
    run()
    barrier.wait()
    began, calls = time.perf_counter(), 0
    while time.perf_counter() - began < _CROWD_SECONDS:
        run()
        calls += 1
    return calls / (time.perf_counter() - began)


def crowding(options):
    """Each process believes that it has every core."""
    name, rows = "minilm", []
    shape = SHAPES[name][0]
    builds = {
        "staged": (engines.with_staged, (name, shape, "float32")),
        "ONNX Runtime": (
            engines.with_onnxruntime,
            (name, shape, onnx_file(options, name), options.threads),
        ),
    }
    for count in (1, 2, 8):
        rows.append({f"Calls/s of {name} in all": f"{count} x {options.threads} threads"})
        for engine, (build, arguments) in builds.items():
            with (
                mock.patch.dict(os.environ, STAGED_NUM_THREADS=str(options.threads)),
                _SPAWN.Manager() as manager,
                ProcessPoolExecutor(count, _SPAWN) as pool,
            ):
                task = _calls_per_second, build, arguments, manager.Barrier(count)
                rates = [pool.submit(*task) for _ in range(count)]
                rows[-1][engine] = sum(rate.result() for rate in rates)
    return [rows]


def _usage():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = (len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd"))
    mappings = len(Path("/proc/self/maps").read_text().splitlines())
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6, *counts, mappings


def _soaked(target):
    size = 256 if target == "cpu" else 32  # Work for the CPU's threads; a software driver is slow.
    x, w = np.ones((size // 4, size), np.float32), np.ones((size, size), np.float32)

    def compiled(number):
        f = staged.compile(
            lambda w, x: staged.nn.softmax(x @ w * number), target=target, precision="float16"
        )
        weights = staged.freeze(w)
        return lambda: f(weights, x)

    kept, rows = compiled(0.5), []
    phases = ("calls", _CALLS, lambda _: kept()), ("compilations", _CYCLES, lambda n: compiled(n)())
    for title, count, step in phases:
        for number in range(count // 10):  # Bounded caches fill, and the allocator settles.
            step(-number)
        before = _usage()
        for number in range(count):
            step(number + 1)
        growth = zip(("MB", "Threads", "Descriptors", "Mappings"), before, _usage(), strict=True)
        cells = {column: f"{old:,.0f} to {new:,.0f}" for column, old, new in growth}
        rows.append({"Soak": f"{count:,} {title} on {target}", **cells})
    return rows


def soak(options):
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, STAGED_CACHE_DIR=cache),
        ProcessPoolExecutor(1, _SPAWN, max_tasks_per_child=1) as pool,
    ):
        return [[row for rows in pool.map(_soaked, ("cpu", "vulkan")) for row in rows]]
