"""The Vulkan section: staged beside ncnn, on one device and driver."""

import gc
import os

import numpy as np

import staged
from benchmarks.models import engines, under_ncnn
from benchmarks.support.contest import PEER_TOLERANCE, TOLERANCES, Contender, contest
from staged.runtime.vulkan import system
from staged.runtime.vulkan.commands import Commands

_IMAGE = (1, 3, 224, 224)
_SIDE = 512
_PRECISIONS = ("float32", "float16")


def _device(options):
    system.find_device(options.device)  # Says how to install a driver.
    return staged.devices()[options.device]


def driver(options):
    device = _device(options)
    return device.driver if device.kind == "software" else f"{device.name}, {device.driver}"


def _operands():
    return np.random.default_rng(0).standard_normal((2, _SIDE, _SIDE), np.float32)


def _our_matmul(target, precision):
    (x, w), f = _operands(), staged.compile(staged.numpy.matmul, target=target, precision=precision)
    w = staged.freeze(w)
    return lambda: lambda: f(x, w)


def _ncnn(work, *settings):
    if work == "resnet50":
        graph = under_ncnn.resnet(staged.models.load(work).params)
        x = np.ascontiguousarray(engines.model_inputs(work, _IMAGE)[0][0])  # It ignores strides.
    else:
        x, w = _operands()
        graph = under_ncnn.matmul(w, work)

    def start():
        run = under_ncnn.ncnn_runner(graph, *settings)
        return lambda: run(x)

    return start


def _trivial_call(target):
    f, x = staged.compile(lambda x: x + 1, target=target), np.ones(8, np.float32)
    return lambda: lambda: f(x)


def _bare_submission(index):
    """An empty command buffer, through the same binding."""
    commands = Commands(system.open_device(index).device)
    commands.device.api.EndCommandBuffer(commands.handle)
    return lambda: lambda: commands.run() or 0


def _against_ncnn(options, title, ours, works):
    contenders = {
        f"staged {name}": Contender(build, arguments, options.threads, TOLERANCES[name.split()[0]])
        for name, (build, *arguments) in ours.items()
    }
    for label, work in works.items():
        for precision, tolerance in zip(_PRECISIONS, (5e-5, PEER_TOLERANCE), strict=True):
            settings = work, _device(options).name, options.threads, precision == "float16"
            contenders[f"{label} {precision}"] = Contender(
                _ncnn, settings, options.threads, tolerance
            )
    found = contest(contenders, options.rounds)
    peer = min((found[name] for name in found if name.startswith("ncnn")), key=lambda r: r.seconds)
    return [
        {
            title: name,
            "ms": result.seconds * 1e3,
            "Over the fastest ncnn": result.over(peer),
            "Cold start, s": result.cold_start,
        }
        for name, result in found.items()
    ]


def _calls(options):
    contenders = {
        "x + 1": Contender(_trivial_call, (_device(options).target,), options.threads),
        "bare": Contender(_bare_submission, (options.device,), options.threads, None),
    }
    call, bare = contest(contenders, options.rounds).values()
    return [
        {
            "A trivial call, µs": call.seconds * 1e6,
            "A bare submit and wait, µs": bare.seconds * 1e6,
            "Ratio": call.over(bare),
        }
    ]


def _memory(options):
    model, allocator, rows = staged.models.load("resnet50"), system.open_device(options.device), []
    for precision in _PRECISIONS:
        f = staged.compile(model.apply, target=_device(options).target, precision=precision)
        args = staged.freeze(model.params), *engines.model_inputs("resnet50", _IMAGE)
        f(*args)
        weights = sum(type.nbytes for type in f.lower(*args)._forms.lowering.program.weights)
        rows.append(
            {
                "ResNet-50 on the device": precision,
                "Weights, MB": weights / 1e6,
                "All buffers, MB": allocator.bytes_in_use / 1e6,
            }
        )
        del f, args
        gc.collect()
    return rows


def vulkan(options):
    os.environ["MESA_SHADER_CACHE_DISABLE"] = "true"  # So that a cold start is one.
    target, tuned = _device(options).target, staged.Target.vulkan(options.device, tune=True)
    resnets = {p: (engines.with_staged, "resnet50", _IMAGE, p, target) for p in _PRECISIONS}
    matmuls = {p: (_our_matmul, target, p) for p in _PRECISIONS}
    matmuls["float16 tuned"] = _our_matmul, tuned, "float16"
    layers = {f"ncnn {layer}": layer for layer in ("Gemm", "InnerProduct")}
    return [
        _against_ncnn(options, "ResNet-50", resnets, {"ncnn": "resnet50"}),
        _against_ncnn(options, f"{_SIDE}³ matmul", matmuls, layers),
        _calls(options),
        _memory(options),
    ]
