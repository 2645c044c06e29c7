"""The table of sections. Each returns tables: lists of rows, which are dicts by column."""

from benchmarks.jit.serving import crowding, soak, start
from benchmarks.jit.varying import varying
from benchmarks.lower.functions import functions
from benchmarks.lower.growth import growth
from benchmarks.lower.layers import layers
from benchmarks.lower.memory import memory
from benchmarks.lower.ported import ported
from benchmarks.models.decoding import decoding
from benchmarks.models.generating import generating
from benchmarks.models.inference import models
from benchmarks.onnx.everyday import everyday
from benchmarks.onnx.imported import imported
from benchmarks.precision.calibration import calibration
from benchmarks.precision.checks import checks
from benchmarks.precision.divergence import divergence
from benchmarks.precision.guard import guard
from benchmarks.precision.quantised import quantised
from benchmarks.targets.arm import arm
from benchmarks.targets.cpu import threads
from benchmarks.targets.hexagon import hexagon
from benchmarks.targets.opencl import opencl
from benchmarks.targets.shaders import shaders
from benchmarks.targets.vulkan import vulkan

SECTIONS = {
    section.__name__: section
    for section in (
        models,
        threads,
        decoding,
        generating,
        varying,
        layers,
        functions,
        ported,
        growth,
        memory,
        guard,
        checks,
        calibration,
        quantised,
        divergence,
        imported,
        everyday,
        start,
        crowding,
        soak,
        vulkan,
        opencl,
        shaders,
        arm,
        hexagon,
    )
}
