"""The Vulkan section: staged beside ncnn, on one device and driver."""

import gc
import itertools
import os
from collections import Counter
from functools import partial
from unittest import mock

import numpy as np

import staged
import staged.numpy as snp
from benchmarks.models import engines, under_ncnn
from benchmarks.support.arrays import normal
from benchmarks.support.contest import PEER_TOLERANCE, TOLERANCES, Contender, contest
from staged import nn
from staged.runtime.vulkan import system
from staged.runtime.vulkan.commands import Commands

_IMAGE = (1, 3, 224, 224)
_SIDE = 512
_STEPS = 4000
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


def trivial_call(target):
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
        "x + 1": Contender(trivial_call, (_device(options).target,), options.threads),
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


def _average(xs):
    return staged.scan(lambda mean, x: (0.9 * mean + x,) * 2, snp.zeros(xs.shape[1:]), xs)


def _recurrent(w, xs):
    return staged.scan(lambda h, x: (snp.tanh(h @ w + x),) * 2, snp.zeros(xs.shape[1:]), xs)


def _scan(target, width, is_recurrent):
    f, xs = (
        staged.compile(_recurrent if is_recurrent else _average, target=target),
        normal(_STEPS, width),
    )
    args = (staged.freeze(normal(width, width) / (2 * width**0.5)), xs) if is_recurrent else (xs,)
    return lambda: lambda: f(*args)


def _scans(options):
    rows = []
    for width, is_recurrent in itertools.product((1, 16, 64, 128), (False, True)):
        contenders = {
            name: Contender(_scan, (target, width, is_recurrent), options.threads)
            for name, target in (("cpu", "cpu"), ("vulkan", _device(options).target))
        }
        cpu, ours = contest(contenders, options.rounds).values()
        name = f"{'Recurrent layer' if is_recurrent else 'Moving average'} of {width}"
        rows.append(
            {
                f"A scan of {_STEPS:,} steps": name,
                "ms": ours.seconds * 1e3,
                "Over the CPU target": ours.over(cpu),
            }
        )
    return rows


def _gradient(target):
    """Of two transformer blocks, whose many distinct kernels make it slow to start."""

    def loss(blocks, x):
        for qkv, out, up, down in blocks:
            heads = (nn.layer_norm(x) @ qkv).reshape(*x.shape[:2], 3, 4, -1)
            attended = nn.dot_product_attention(
                *(heads[:, :, at] for at in range(3)), is_causal=True
            )
            x = x + attended.reshape(x.shape) @ out
            x = x + nn.gelu(nn.layer_norm(x) @ up) @ down
        return (x * x).mean()

    shapes = (128, 384), (128, 128), (128, 512), (512, 128)
    args = [[normal(*shape) / 16 for shape in shapes]] * 2, normal(4, 64, 128)
    return lambda: partial(staged.compile(staged.grad(loss), target=target), *args)


def _gradients(options):
    contenders = {
        name: Contender(_gradient, (target,), options.threads)
        for name, target in (("cpu", "cpu"), ("vulkan", _device(options).target))
    }
    return [
        {
            "A small transformer's gradient": name,
            "ms": x.seconds * 1e3,
            "Cold start, s": x.cold_start,
        }
        for name, x in contest(contenders, options.rounds).items()
    ]


def _uploads(options):
    """On the path of a discrete GPU, with the first call."""
    api, counts = system.open_device(options.device).device.api, Counter()
    model, target = (
        staged.models.load("resnet50"),
        staged.Target.vulkan(options.device, staging=True),
    )
    real = api.AllocateMemory, api.QueueSubmit

    def allocate(device, wanted, *rest):
        counts.update({"Allocations": 1, "MB allocated": wanted._obj.allocationSize / 1e6})
        return real[0](device, wanted, *rest)

    with mock.patch.multiple(
        api,
        AllocateMemory=allocate,
        QueueSubmit=lambda *a: (counts.update(["Submissions"]), real[1](*a)),
    ):
        f = staged.compile(model.apply, target=target)
        f(staged.freeze(model.params), *engines.model_inputs("resnet50", _IMAGE))
    return [{"Staging": "ResNet-50's weights and first call, float32", **counts}]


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
        _scans(options),
        _gradients(options),
        _memory(options),
        _uploads(options),
    ]
