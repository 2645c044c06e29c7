"""Whole models on the CPU beside their peers: time, error, cold start and memory."""

import sys

from benchmarks.models import engines
from benchmarks.models.contenders import SHAPES, onnxruntime, openvino, ours
from benchmarks.support import output
from benchmarks.support.contest import PEER_TOLERANCE, Contender, contest
from benchmarks.support.tables import spelled, with_mean
from staged.support import host


def models(options):
    threads, times, ratios, errors, costs = options.threads, [], [], [], []
    has_bfloat16 = bool({"avx512bf16", "amx-bf16", "bf16"} & set(host.processor()[2]))
    for name in options.models:
        for shape in SHAPES[name][: options.shapes]:
            case = f"{name} {spelled(shape)}"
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
    return [with_mean(ratios, list(ratios[0])[1:]), times, errors, costs]
