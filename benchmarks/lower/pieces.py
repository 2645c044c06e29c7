"""Single layers and small functions, and the machine's own limits. Each is a `Contender.build`."""

import ctypes
import threading

import numpy as np

import staged
from benchmarks.support.arrays import normal
from staged.runtime.cpu.jit import Library
from staged.targets import machine_code

FMA_STEPS, FMA_CHAINS = 20_000_000, 12
STREAMED_BYTES = 512 << 20

#: Each takes the numpy and nn namespaces, and an array.
MEMORY_BOUND = {
    "softmax": lambda xp, nn, x: nn.softmax(x),
    "layer norm": lambda xp, nn, x: nn.layer_norm(x, x[0], x[1]),
    "GELU": lambda xp, nn, x: nn.gelu(x),
    "10-op chain": lambda xp, nn, x: xp.abs(xp.maximum((x * 2 + 1) * x - 3, 0.5) / 4 - x) * x + 2,
    "transpose": lambda xp, nn, x: x.T + 1,
    "column sums": lambda xp, nn, x: x.sum(0),
}


def _with_engine(engine, function, *arrays, frozen=None):
    if engine == "numpy":
        return lambda: lambda: function(np, staged.nn, *arrays)
    if engine == "jax":
        import jax

        from benchmarks.models.under_jax import nn

        f = jax.jit(lambda *a: function(jax.numpy, nn, *a))
        return lambda: lambda: np.asarray(f(*arrays))
    f = staged.compile(lambda *a: function(staged.numpy, staged.nn, *a))
    arrays = [staged.freeze(x) if at == frozen else x for at, x in enumerate(arrays)]
    return lambda: lambda: f(*arrays)


def memory_bound(engine, name, shape):
    return _with_engine(engine, MEMORY_BOUND[name], normal(*shape))


def small_call(engine):
    return _with_engine(engine, lambda xp, nn, x, y: x + y, normal(8), normal(8))


def matmul(engine, rows, depth, columns, frozen=None):
    operands = normal(rows, depth), normal(depth, columns)
    return _with_engine(engine, lambda xp, nn, x, w: x @ w, *operands, frozen=frozen)


def conv(engine, side, channels, features, window, stride, groups):
    def layer(xp, nn, x, w):
        return nn.conv(x, w, stride=stride, padding=window // 2, groups=groups, layout="NHWC")

    operands = (
        normal(1, side, side, channels),
        normal(window, window, channels // groups, features),
    )
    return _with_engine(engine, layer, *operands, frozen=1)


def fma_lanes():
    return staged.Target.cpu().vector_bytes // 4


def fma_peak(threads):
    """Independent chains of multiply-adds, in registers, on every thread."""
    type, chains = f"<{fma_lanes()} x float>", range(FMA_CHAINS)
    callee = f"{type} @llvm.fmuladd.v{fma_lanes()}f32"
    lines = [
        "define void @spin(ptr %data) {\nentry:",
        *(f"%p{k} = getelementptr {type}, ptr %data, i64 {k}" for k in chains),
        *(f"%first{k} = load {type}, ptr %p{k}, align 4" for k in chains),
        "br label %loop\nloop:\n%i = phi i64 [0, %entry], [%next, %loop]",
        *(f"%a{k} = phi {type} [%first{k}, %entry], [%b{k}, %loop]" for k in chains),
        *(f"%b{k} = call {callee}({type} %first0, {type} %first0, {type} %a{k})" for k in chains),
        f"%next = add i64 %i, 1\n%more = icmp ult i64 %next, {FMA_STEPS}",
        "br i1 %more, label %loop, label %done\ndone:",
        *(f"store {type} %b{k}, ptr %p{k}, align 4" for k in chains),
        f"ret void\n}}\ndeclare {callee}({type}, {type}, {type})",
    ]
    target = staged.Target.cpu()
    library = Library(machine_code.object_file("\n".join(lines), target), ["spin"], target)

    def run():
        spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("spin"))
        data = np.ones((threads, FMA_CHAINS * fma_lanes()), np.float32)
        _on_threads(lambda row: spin(row.ctypes.data), data)
        return data

    return lambda: run


def read_bandwidth():
    """NumPy's product of a vector with far more than the caches hold."""
    x = np.ones((STREAMED_BYTES // 4096, 1024), np.float32)
    return _with_engine("numpy", lambda xp, nn, x, v: x @ v, x, x[0])


def _on_threads(function, items):
    threads = [threading.Thread(target=function, args=(item,)) for item in items]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
