"""ResNet-50, with batch norm folded as its tools do, and a matmul, on ncnn's Vulkan back end."""

import os
import tempfile
from pathlib import Path

import numpy as np


def _folded(layer):
    gain = layer["scale"] / np.sqrt(layer["variance"] + np.float32(1e-5))
    return layer["filters"] * gain[:, None, None, None], layer["bias"] - layer["mean"] * gain


def resnet(params):
    graph = _NcnnGraph()
    x = graph.max_pool(graph.conv("input", *_folded(params["stem"]), stride=2, relu=True))
    for depth, stage in enumerate(params["stages"]):
        for position, block in enumerate(stage):
            stride = 2 if depth and not position else 1
            x, shortcut = graph.fork(x)
            if "shortcut" in block:
                shortcut = graph.conv(shortcut, *_folded(block["shortcut"]), stride, relu=False)
            x = graph.conv(x, *_folded(block["reduce"]), 1, relu=True)
            x = graph.conv(x, *_folded(block["spatial"]), stride, relu=True)
            x = graph.add_relu(graph.conv(x, *_folded(block["expand"]), 1, relu=False), shortcut)
    graph.classify(x, params["classifier"]["weight"], params["classifier"]["bias"])
    return graph


def matmul(weight, layer):
    """By either of the two layers that can do it."""
    graph, (depth, columns) = _NcnnGraph(), weight.shape
    graph.weights += [bytes(4), weight.T.tobytes()]
    settings = {
        "Gemm": f"3=1 5=1 6=1 8={columns} 9={depth} 10=-1",
        "InnerProduct": f"0={columns} 2={weight.size}",
    }
    graph.layer(layer, ["input"], settings[layer])
    return graph


class _NcnnGraph:
    def __init__(self):
        self.lines, self.blobs, self.weights = ["Input input 0 1 input"], 1, []

    def layer(self, kind, inputs, settings="", outputs=1):
        names = [f"t{self.blobs + at}" for at in range(outputs)]
        self.blobs += outputs
        self.lines.append(
            f"{kind} {names[0]} {len(inputs)} {outputs} {' '.join(inputs + names)} {settings}"
        )
        return names if outputs > 1 else names[0]

    def weighted(self, kind, x, settings, weight, bias):
        self.weights += [bytes(4), weight.tobytes(), bias.tobytes()]  # A tag of 0 means float32.
        return self.layer(kind, [x], f"0={len(weight)} {settings}")

    def conv(self, x, filters, bias, stride, relu):
        side = filters.shape[-1]
        settings = f"1={side} 3={stride} 4={side // 2} 5=1 6={filters.size} 9={int(relu)}"
        return self.weighted("Convolution", x, settings, filters, bias)

    def max_pool(self, x):
        return self.layer("Pooling", [x], "0=0 1=3 2=2 3=1 5=1")

    def fork(self, x):
        return self.layer("Split", [x], outputs=2)

    def add_relu(self, x, y):
        return self.layer("ReLU", [self.layer("BinaryOp", [x, y], "0=0")])

    def classify(self, x, weight, bias):
        pooled = self.layer("Pooling", [x], "0=1 4=1")
        return self.weighted("InnerProduct", pooled, f"1=1 2={weight.size}", weight, bias)


def ncnn_runner(graph, device_name, threads, float16_storage):
    import ncnn

    names = [ncnn.get_gpu_info(at).device_name() for at in range(ncnn.get_gpu_count())]
    if device_name not in names:
        raise RuntimeError(f"ncnn did not find {device_name}, and would run on the CPU")
    folder = tempfile.TemporaryDirectory()
    structure, weights = (Path(folder.name, name) for name in ("model.param", "model.bin"))
    structure.write_text(
        "\n".join(["7767517", f"{len(graph.lines)} {graph.blobs}", *graph.lines, ""])
    )
    weights.write_bytes(b"".join(graph.weights))

    net = ncnn.Net()
    net.set_vulkan_device(names.index(device_name))
    net.opt.use_vulkan_compute, net.opt.num_threads = True, threads
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = float16_storage
    net.opt.use_fp16_arithmetic = False
    if net.load_param(os.fspath(structure)) or net.load_model(os.fspath(weights)):
        raise RuntimeError("ncnn could not load the model")
    folder.cleanup()

    def run(x):
        with net.create_extractor() as extractor:
            extractor.input("input", ncnn.Mat(x).clone())
            return np.array(extractor.extract(f"t{graph.blobs - 1}")[1])

    return run
