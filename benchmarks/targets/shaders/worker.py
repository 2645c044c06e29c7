"""Compiles every workload's shaders on one vendor's driver, and prints a JSON line for each."""

import json
import sys
from functools import partial

import staged
from benchmarks.support.arrays import normal
from benchmarks.targets.shaders.statistics import open_for_statistics, statistics
from benchmarks.targets.shaders.vendors import VENDORS
from staged.runtime.vulkan import system


def _model(name):
    model = staged.models.load(name, seed=0)
    return model.apply, staged.freeze(model.params), *model.example_inputs()


def _matmul(rows, size):
    return staged.numpy.matmul, normal(1, rows, size)[0], staged.freeze(normal(size, size))


def _attention(*shape):
    return partial(staged.nn.dot_product_attention, is_causal=True), *normal(3, *shape)


WORKLOADS = {
    "ResNet-50": partial(_model, "resnet50"),
    "BERT": partial(_model, "bert"),
    "2048³ matmul": partial(_matmul, 2048, 2048),
    "One row by 4096²": partial(_matmul, 1, 4096),
    "Attention, 12 x 512 x 64": partial(_attention, 1, 512, 12, 64),
    "Attention, 8 x 4096 x 128": partial(_attention, 1, 4096, 8, 128),
}


def _kernels(device, function, *args, precision=None):
    """Each distinct kernel, with its loops, its shader and what the driver made of that."""
    forms = staged.compile(function, target="vulkan", precision=precision).lower(*args)._forms
    kernels = dict.fromkeys(launch.kernel for launch in forms.lowering.launches)
    functions = forms.lowering.functions
    for kernel, loops, shader in zip(
        kernels, functions, forms.backend.code(functions), strict=True
    ):
        yield kernel, loops, shader, statistics(device, shader)


def main(vendor):
    vendor, device = VENDORS[vendor], open_for_statistics(system.find_device(0))
    ((*_, trivial),) = _kernels(device, lambda x: x + 1, normal(4096))
    for workload in WORKLOADS:
        built = WORKLOADS[workload]()
        for precision in "float32", "float16":
            for kernel, loops, shader, found in _kernels(device, *built, precision=precision):
                size = loops.workgroup or 64
                waves = found[vendor.waves] / trivial[vendor.waves] if vendor.waves else 1
                resident = vendor.shared_bytes // max(loops.shared_bytes, 1) * size
                row = {
                    "workload": f"{workload}, {precision}",
                    "kernel": kernel.summary(),
                    "registers": found[vendor.registers],
                    "spills": sum(found[name] for name in vendor.spills),
                    "shared": loops.shared_bytes,
                    "instructions": found[vendor.instructions],
                    "waves": min(waves, resident / vendor.invocations),
                    "invocations": shader.groups[0] * shader.groups[1] * shader.groups[2] * size,
                }
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
