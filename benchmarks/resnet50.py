"""ResNet-50 at batch 1, beside ONNX Runtime on the CPU and ncnn on Vulkan.

    python benchmarks/resnet50.py [--targets cpu vulkan] [--threads N] [--rounds N]

Each contender runs in a process of its own, one at a time, in interleaved rounds. Its time is the
median of its rounds' medians. Every output is checked against transformers' logits.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import peers

import staged
from staged.cli.images import BUNDLED_PHOTO, read_image

REFERENCES = Path(__file__).parent.parent / "tests/data/resnet50.npz"
TOLERANCES = {"float32": 5e-5, "float16": 5e-3}
#: ncnn's float16 mode stores every activation narrow, so it is held to less.
PEER_TOLERANCE = 2e-2
CONTENDERS = {
    "cpu": [("onnxruntime", "float32"), ("staged", "float32"), ("staged", "float16")],
    "vulkan": [
        ("ncnn", "float32"),
        ("ncnn", "float16"),
        ("staged", "float32"),
        ("staged", "float16"),
    ],
}
SECONDS_PER_ROUND = 3.0


def measure(target, engine, precision, threads):
    model, x = staged.models.load("resnet50"), read_image(BUNDLED_PHOTO)
    start, report = time.perf_counter(), {"device": ""}
    if engine == "staged":
        params = staged.freeze(model.params)
        lowered = staged.compile(model.apply, target=target, precision=precision).lower(params, x)
        compiled = lowered.compile()
        report.update(device=str(lowered.target), compile=time.perf_counter() - start)

        def run(x):
            return compiled(params, x)

    elif engine == "onnxruntime":
        run = peers.onnxruntime_runner(model.params, x.shape, threads)
    else:
        with tempfile.TemporaryDirectory() as folder:
            run, report["device"] = peers.ncnn_runner(
                model.params, Path(folder), threads, precision == "float16"
            )
    logits = run(x)
    report["first"] = time.perf_counter() - start

    expected = np.load(REFERENCES)["photo"]
    report["error"] = float(np.linalg.norm(logits - expected) / np.linalg.norm(expected))
    if not report["error"] <= (TOLERANCES[precision] if engine == "staged" else PEER_TOLERANCE):
        raise RuntimeError(f"{engine} in {precision} is off by {report['error']:.1e}")
    times = []
    while len(times) < 4 or sum(times) < SECONDS_PER_ROUND:
        before = time.perf_counter()
        run(x)
        times.append(time.perf_counter() - before)
    return {**report, "latency": statistics.median(times[1:])}


def measure_in_new_process(target, engine, precision, threads):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    environment.update(STAGED_NUM_THREADS=str(threads), LP_NUM_THREADS=str(threads))
    command = [
        sys.executable,
        __file__,
        "--threads",
        str(threads),
        "--one",
        target,
        engine,
        precision,
    ]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{engine} failed on {target}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def compare(target, threads, rounds):
    reports = {contender: [] for contender in CONTENDERS[target]}
    for number in range(rounds):
        print(f"{target}: round {number + 1} of {rounds}", file=sys.stderr)
        for contender, found in reports.items():
            found.append(measure_in_new_process(target, *contender, threads))

    def median(contender, figure):
        return statistics.median(report[figure] for report in reports[contender])

    best_peer = min(median(c, "latency") for c in reports if c[0] != "staged")
    devices = sorted({found[0]["device"] for found in reports.values()} - {""})
    print(f"\n{'; '.join(devices)}\n")
    print(
        "| Engine | Precision | Latency, ms | Over the best peer | Error "
        "| Compile, s | To first result, s |"
    )
    print("|---|---|---|---|---|---|---|")
    for contender in reports:
        latency = median(contender, "latency")
        compile_time = f"{median(contender, 'compile'):.1f}" if contender[0] == "staged" else ""
        print(
            f"| {' | '.join(contender)} | {latency * 1e3:.1f} | {latency / best_peer:.2f} "
            f"| {median(contender, 'error'):.0e} | {compile_time} "
            f"| {median(contender, 'first'):.1f} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--targets", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(*options.one, options.threads)), flush=True)
        os._exit(0)  # ncnn can crash while the interpreter shuts down.
    for target in options.targets:
        compare(target, options.threads, options.rounds)


if __name__ == "__main__":
    main()
