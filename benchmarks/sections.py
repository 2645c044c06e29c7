"""What is measured. Each section returns tables: lists of rows, which are dicts by column."""

import itertools
import math
import statistics
import sys
import time

import staged
from benchmarks import engines, output, pieces
from benchmarks.contenders import SHAPES, onnxruntime, openvino, ours
from benchmarks.contest import PEER_TOLERANCE, Contender, contest
from benchmarks.hexagon import hexagon
from benchmarks.imported import imported
from benchmarks.serving import crowding, soak, start
from benchmarks.vulkan import vulkan
from staged import host
from staged.program import Launch, Space

#: (rows, depth, columns), from the transformers.
MATMULS = [
    (128, 768, 768), (128, 768, 3072), (128, 3072, 768), (45, 384, 1536), (64, 768, 50257),
    (300, 256, 2048),
]  # fmt: skip
#: (side, channels, features, window, stride, groups), from ResNet-50 and MobileNetV2.
CONVS = [
    (224, 3, 64, 7, 2, 1), (56, 64, 256, 1, 1, 1), (56, 64, 64, 3, 1, 1), (28, 128, 128, 3, 1, 1),
    (28, 256, 256, 3, 2, 1), (14, 256, 256, 3, 1, 1), (7, 512, 512, 3, 1, 1),
    (7, 2048, 512, 1, 1, 1), (75, 144, 144, 3, 1, 144),
]  # fmt: skip


def _spelled(shape):
    return " x ".join(map(str, shape))


def _with_mean(rows, columns):
    means = {c: statistics.geometric_mean(row[c] for row in rows) for c in columns if c in rows[0]}
    return [*rows, {next(iter(rows[0])): "Geometric mean", **means}]


def models(options):
    threads, times, ratios, errors, costs = options.threads, [], [], [], []
    has_bfloat16 = bool({"avx512bf16", "amx-bf16", "bf16"} & set(host.processor()[2]))
    for name in options.models:
        for shape in SHAPES[name][: options.shapes]:
            case = f"{name} {_spelled(shape)}"
            contenders = {
                "ONNX Runtime": onnxruntime(options, name, shape, threads),
                "OpenVINO": openvino(options, name, shape),
                "jax.jit": Contender(engines.with_jax, (name, shape), threads),
                "float32": ours(name, shape, "float32", threads),
                "float16": ours(name, shape, "float16", threads),
            }
            if has_bfloat16:
                contenders["bfloat16"] = ours(name, shape, "bfloat16", threads)
                contenders["OpenVINO bfloat16"] = openvino(
                    options, name, shape, "bf16", PEER_TOLERANCE
                )
            found = contest(contenders, options.rounds)
            ms = {engine: result.seconds * 1e3 for engine, result in found.items()}
            peer = found[min("ONNX Runtime", "OpenVINO", key=ms.get)]
            times.append({"Milliseconds": case, **ms})
            ratios.append(
                {
                    "Our time over the peer's": case,
                    "float32": found["float32"].over(peer),
                    "float16": found["float16"].over(peer),
                    "float32 over jax.jit": found["float32"].over(found["jax.jit"]),
                }
            )
            if has_bfloat16:
                ratios[-1]["bfloat16"] = found["bfloat16"].over(found["OpenVINO bfloat16"])
            errors.append({"Error against ONNX Runtime": case})
            for engine, result in list(found.items())[3:]:
                is_miss = result.error > contenders[engine].tolerance
                errors[-1][engine] = f"{result.error:.1e}{' (a miss)' * is_miss}"
            print(output.markdown(ratios[-1:]).splitlines()[-1], file=sys.stderr, flush=True)
            if shape == SHAPES[name][0]:
                costs.append(
                    {
                        "Start and memory": name,
                        "Cold start, s": found["float32"].cold_start,
                        "Over jax.jit's": found["float32"].cold_start / found["jax.jit"].cold_start,
                        **{f"{e}, peak MB": found[e].peak_megabytes for e in list(found)[:5]},
                    }
                )
    return [_with_mean(ratios, list(ratios[0])[1:]), times, errors, costs]


def threads(options):
    rows = []
    for name in options.models:
        shape, contenders = SHAPES[name][0], {}
        for count in (1, options.threads):
            contenders["peer", count] = onnxruntime(options, name, shape, count)
            contenders["ours", count] = ours(name, shape, "float32", count)
        found = contest(contenders, options.rounds)
        own, peer = (found[e, 1].over(found[e, options.threads]) for e in ("ours", "peer"))
        title = f"Speed-up on {options.threads} threads"
        rows.append({title: name, "staged": own, "ONNX Runtime": peer, "Ratio": own / peer})
    return [_with_mean(rows, ["Ratio"])]


def guard(options):
    rows = []
    for name in ("resnet50", "bert"):
        # Where a process's memory lands moves its time by a few percent, so each side has several.
        contenders = {
            (action, copy): ours(name, SHAPES[name][0], "float16", options.threads, "cpu", action)
            for copy in range(4)
            for action in ("ignore", "raise")
        }
        found = contest(contenders, 3 * options.rounds)
        ratios = (found["raise", copy].over(found["ignore", copy]) for copy in range(4))
        cost = statistics.geometric_mean(ratios) - 1
        rows.append({"The range guard": name, "Time added, %": 100 * cost})
    return [rows]


def calibration(options):
    model = staged.models.load("bert")
    args = staged.freeze(model.params), *model.example_inputs()
    before = staged.precision_report(model.apply, *args)
    began = time.perf_counter()
    policy = staged.calibrate(model.apply, [args], tolerance=before.outputs[0].error / 2)
    seconds = time.perf_counter() - began
    after = staged.precision_report(model.apply, *args, precision=policy)
    widened = sum(site.flops for site in after.sites if site.dtype == "float32")
    row = {
        "Calibrating to half the error": "bert",
        "Seconds": seconds,
        "Error before": before.outputs[0].error,
        "Error after": after.outputs[0].error,
        "FLOPs widened, %": 100 * widened / sum(site.flops for site in after.sites),
    }
    return [[row]]


def _both(options, build, peer, *arguments):
    contenders = {e: Contender(build, (e, *arguments), options.threads) for e in (peer, "staged")}
    found = contest(contenders, options.rounds)
    return found["staged"].seconds, found[peer].seconds


def _bandwidth(options):
    reader = Contender(pieces.read_bandwidth, (), options.threads)
    return pieces.STREAMED_BYTES / contest({"": reader}, options.rounds)[""].seconds


def decoding(options):
    tokens, rows = 32, []
    params = staged.models.load("gpt2").params
    matrices = [
        layer[n]["weight"] for layer in params["layers"] for n in ("qkv", "attended", "up", "down")
    ]
    weights = sum(x.size for x in [*matrices, params["words"]])
    contenders = {
        precision: Contender(engines.decoding, (precision, tokens), options.threads)
        for precision in ("float32", "float16")
    }
    contenders["memory"] = Contender(pieces.read_bandwidth, (), options.threads, None)
    found = contest(contenders, options.rounds)
    bandwidth = pieces.STREAMED_BYTES / found["memory"].seconds
    for precision, size in ("float32", 4), ("float16", 2):
        rate = tokens / found[precision].seconds
        rows.append(
            {
                "GPT-2 decoding": precision,
                "Tokens/s": rate,
                "Over float32": found["float32"].over(found[precision]),
                "Weights, GB/s": rate * weights * size / 1e9,
                "Measured bandwidth, GB/s": bandwidth / 1e9,
                "Share, %": 100 * rate * weights * size / bandwidth,
            }
        )
    return [rows]


def layers(options):
    count, rows = options.threads, []
    spin = Contender(pieces.fma_peak, (count,), count, None)
    spun = 2 * count * pieces.FMA_STEPS * pieces.FMA_CHAINS * pieces.fma_lanes()

    def add(title, flops, build, *arguments):
        contenders = {e: Contender(build, (e, *arguments), count) for e in ("numpy", "staged")}
        found = contest({**contenders, "peak": spin}, options.rounds, untimed=["numpy"])
        rows.append(
            {
                "Layers with frozen weights": title,
                "GFLOP/s": flops / found["staged"].seconds / 1e9,
                "Measured FMA peak": spun / found["peak"].seconds / 1e9,
                "Share, %": 100 * flops / spun * found["peak"].over(found["staged"]),
            }
        )

    for sizes in MATMULS:
        add(f"matmul {_spelled(sizes)}", 2 * math.prod(sizes), pieces.matmul, *sizes, 1)
    for sizes in CONVS:
        side, channels, features, window, stride, groups = sizes
        kind = "depthwise" if groups > 1 else "conv"
        title = (
            f"{kind} {window} x {window} / {stride}, {channels} to {features}, on {side} x {side}"
        )
        flops = 2 * math.ceil(side / stride) ** 2 * channels // groups * features * window**2
        add(title, flops, pieces.conv, *sizes)
    return [rows]


def functions(options):
    shape, bandwidth, fused, plain = (4096, 1024), _bandwidth(options), [], []
    for name in pieces.MEMORY_BOUND:
        own, peer = _both(options, pieces.memory_bound, "jax", name, shape)
        moved = 4 * math.prod(shape) * (1 if name == "column sums" else 2)
        fused.append(
            {
                f"On {_spelled(shape)}": name,
                "ms": own * 1e3,
                "Over jax.jit": own / peer,
                "Over memory's read bandwidth, %": 100 * moved / own / bandwidth,
            }
        )
    for side in (16, 64, 128, 256, 512, 1000, 2048):
        own, peer = _both(options, pieces.matmul, "numpy", side, side, side)
        row = {"staged, µs": own * 1e6, "NumPy, µs": peer * 1e6, "Ratio": own / peer}
        plain.append({"A matmul of plain arrays": _spelled([side] * 2), **row})
    own, peer = _both(options, pieces.small_call, "jax")
    call = {"staged, µs": own * 1e6, "jax.jit, µs": peer * 1e6, "Ratio": own / peer}
    return [fused, plain, [{"A call": "two small arrays", **call}]]


def _largest_live_set(lowering):
    first, last = {}, {}
    launches = [step for step in lowering.program.steps if isinstance(step, Launch)]
    for at, (launch, fused) in enumerate(zip(launches, lowering.launches, strict=True)):
        for var, place in zip(fused.buffers, launch.buffers, strict=True):
            if place.space is Space.ARENA and var not in lowering.guarding.parts:
                last[var] = at
                first.setdefault(var, at)
    steps = range(len(launches))
    return max(sum(v.type.nbytes for v in first if first[v] <= at <= last[v]) for at in steps)


def memory(options):
    rows = []
    for name in options.models:
        model = staged.models.load(name)
        params = staged.freeze(model.params)
        row = {"Memory": name, "Snapshot, MB": sum(x.nbytes for x in params._leaves) / 1e6}
        ratios = []
        for precision, shape in itertools.product(("float32", "float16"), SHAPES[name][::-1]):
            f = staged.compile(model.apply, precision=precision)
            lowering = f.lower(params, *engines.model_inputs(name, shape))._lowering
            packed = set(lowering.prepare.outputs) - set(lowering.prepare.inputs)
            row[f"Packed in {precision}, MB"] = sum(var.type.nbytes for var in packed) / 1e6
            ratios.append(lowering.program.arena_bytes / _largest_live_set(lowering))
        rows.append({**row, "Arena over the largest live set, at worst": max(ratios)})
    return [rows]


SECTIONS = {
    section.__name__: section
    for section in (
        models,
        threads,
        decoding,
        layers,
        functions,
        memory,
        guard,
        calibration,
        imported,
        start,
        crowding,
        soak,
        vulkan,
        hexagon,
    )
}
