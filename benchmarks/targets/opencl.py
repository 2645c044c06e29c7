"""The OpenCL section: the same schedules through OpenCL's driver and through Vulkan's."""

import os

import staged
from benchmarks.models import engines
from benchmarks.support.contest import TOLERANCES, Contender, contest
from benchmarks.targets.vulkan import trivial_call

_RESNET = "resnet50", (1, 3, 224, 224)


def opencl(options):
    # So that a cold start is one, and so that both drivers have the same threads.
    os.environ |= {"MESA_SHADER_CACHE_DISABLE": "true", "POCL_KERNEL_CACHE": "0"}
    os.environ["POCL_MAX_PTHREAD_COUNT"] = str(options.threads)
    first = {device.platform: device for device in reversed(staged.devices())}
    devices = first["vulkan"], first["opencl"]

    def row(title, build, arguments, tolerance=TOLERANCES["float32"]):
        contenders = {
            x.platform: Contender(build, (*arguments, x.target), options.threads, tolerance)
            for x in devices
        }
        theirs, ours = contest(contenders, options.rounds).values()
        return {
            "Work": title,
            "OpenCL, ms": ours.seconds * 1e3,
            "Vulkan, ms": theirs.seconds * 1e3,
            "Ratio": ours.over(theirs),
            "Relative difference": f"{ours.error:.1e}",
            "OpenCL's cold start, s": ours.cold_start,
            "Vulkan's, s": theirs.cold_start,
        }

    rows = [
        row(f"ResNet-50 in {dtype}", engines.with_staged, (*_RESNET, dtype), TOLERANCES[dtype])
        for dtype in ("float32", "float16")
    ]
    drivers = [{"Target": x.platform, "Driver": x.driver, "Kind": x.kind} for x in devices]
    return [drivers, [*rows, row("x + 1", trivial_call, ())]]
