"""Targets to test on, and comparison with the interpreter."""

import ctypes
import inspect
import math
import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np
import optree
import pytest
from hypothesis import given, seed, settings

import staged
from staged import Target
from staged.ir import dtypes
from staged.ir.interpreter import interpret
from staged.jit.function import arguments_for, specialize, tracing
from staged.jit.platforms import as_target, platform_of
from staged.precision.narrowing import Narrowing
from staged.support import host
from staged.targets.target import HvxFloats
from tests import cpu_only

ROOT = Path(__file__).parent.parent
PROFILE = os.environ.get("HYPOTHESIS_PROFILE", "quick")
#: For each property: on the CPU, and on each other target, as those are slower or much alike.
EXAMPLES, FEWER_EXAMPLES = {"quick": (40, 12), "long": (400, 200)}[PROFILE]
BFLOAT16 = dtypes.bfloat16()
NARROW_FLOATS = dtypes.FLOAT16, BFLOAT16
#: As `terms` of `assert_same`: a device may flush a subnormal, so that it may differ from 0.
SUBNORMALS = 1e-30
ALL_DTYPES = *dtypes.NUMPY_OWN[:-2], BFLOAT16, *dtypes.NUMPY_OWN[-2:]
_HOST = Target.cpu(threads=2)

#: Tile shapes and caches are data, so other machines' schedules run here, on our instructions.
TARGETS = {
    "cpu": _HOST,
    # With VULKAN_PROFILE set, the whole suite runs on that profile.
    "vulkan": Target.vulkan(profile=os.environ.get("VULKAN_PROFILE"), float64=True),
    "desktop": Target.vulkan(profile="desktop", staging=True),
    "mobile": Target.vulkan(profile="mobile"),
    "minimum": Target.vulkan(profile="minimum"),
    "minimum-with-float64": Target.vulkan(profile="minimum", float64=True),
    "opencl": Target.opencl(),
    "opencl-desktop": Target.opencl(profile="desktop", shared_bytes=32768, workgroup_size=256),
    "opencl-mobile": Target.opencl(profile="mobile"),
    # IEEE, so that an emulator which has HVX float gives exact results too.
    "hexagon": Target.hexagon(hvx="ieee"),
    "hvx-scalarised": replace(Target.hexagon(hvx="ieee"), floats=HvxFloats.SCALARISED),
    "avx512-tiles": replace(_HOST, vector_bytes=64, registers=32),
    "neon-tiles": replace(_HOST, vector_bytes=16, registers=32),
    "tiny-caches": replace(_HOST, l1_bytes=2048, l2_bytes=8192, threads=3),
}
if host.processor()[0] == "x86_64":
    TARGETS["baseline"] = Target.cpu(features="baseline", threads=2)
    if (
        _HOST.vector_bytes == 64
    ):  # Those tiles are this machine's own, so mask its features instead.
        del TARGETS["avx512-tiles"]
        TARGETS["avx2"] = Target.cpu(features="avx2", threads=2)
else:
    TARGETS["baseline"] = Target.cpu(features="neon", threads=2)
if {"avxvnni", "avx512vnni"} <= set(_HOST.features):
    TARGETS["avx2-vnni"] = Target.cpu(features="avx2-vnni", threads=2)
if _HOST.has_matrices:
    TARGETS["no-amx"] = _HOST.without_matrices()


def has_float64(target):
    """Many GPUs lack it."""
    resolved = platform_of(target).resolve(as_target(target))
    return not hasattr(resolved, "profile") or resolved.profile.float64


def dtypes_on(target, candidates=ALL_DTYPES):
    return [dtype for dtype in candidates if np.dtype(dtype) != np.float64 or has_float64(target)]


def mostly_long(values, *quick):
    """Parameters of which CI has time only for those in `quick`."""
    return [pytest.param(x, marks=[] if x in quick else pytest.mark.long) for x in values]


_IN_OPENCL = {"vulkan": "opencl", "desktop": "opencl-desktop", "mobile": "opencl-mobile"}


def on(*names, long=(), opencl=True):
    """CI has no time for those in `long`. With `opencl`, those include Vulkan's counterparts."""
    twins = (_IN_OPENCL[name] for name in (*names, *long) if opencl and name in _IN_OPENCL)
    long = [*long, *(name for name in twins if name not in names)]
    marks = {name: [pytest.mark.long] * (name in long) for name in (*names, *long)}
    chosen = [pytest.param(TARGETS[n], id=n, marks=marks[n]) for n in marks if n in TARGETS]
    return pytest.mark.parametrize("target", chosen)


PROFILES = "desktop", "mobile", "minimum"
on_each_target = on("cpu", "vulkan", "hexagon")
on_the_quicker_targets = on("cpu", "vulkan", long=["hexagon"])
on_each_instruction_set = on(
    "cpu", "baseline", "vulkan", "minimum-with-float64", "hvx-scalarised", long=["hexagon", "avx2"]
)
_RARE = "minimum-with-float64", "avx2-vnni", "no-amx"
on_all = on(
    *(name for name in TARGETS if name not in (*_RARE, *_IN_OPENCL.values())),
    long=["desktop", "mobile", "minimum", "neon-tiles", "avx2", "hexagon", "hvx-scalarised"],
)
on_posix = pytest.mark.skipif(os.name != "posix", reason="It tests what Windows does not have.")
on_linux = pytest.mark.skipif(host.SYSTEM != "linux", reason="It tests what only Linux has.")
IS_QEMU = "QEMU_CPU" in os.environ
IS_WINE = host.SYSTEM == "windows" and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")
SPIRV_TOOLS = Path(sysconfig.get_path("purelib"), "cmeel.prefix")


def given_on_target(*strategies, share=1):
    """`hypothesis.given` for a test that takes a `target`, with this `share` of the examples.

    The CPU is quick, and gets as many as any property. Each other target gets fewer, of its own.
    """

    def decorate(test):
        def run(request, **fixed):
            count = EXAMPLES if fixed["target"] is _HOST else FEWER_EXAMPLES
            is_in_ci = PROFILE == "quick" and request.node.get_closest_marker("long") is None
            if is_in_ci and fixed["target"] is TARGETS["opencl"]:
                count //= 4  # A sample for CI: PoCL takes seconds to build each.
            sampled = settings(max_examples=math.ceil(share * count))(given(*strategies)(test))
            (seed(request.node.name)(sampled) if PROFILE == "quick" else sampled)(**fixed)

        first, *others = list(inspect.signature(test).parameters.values())[: -len(strategies)]
        run.__signature__ = inspect.Signature([first.replace(name="request"), first, *others])
        return pytest.mark.hypothesis(run)

    return decorate


def tool(name):
    """The program itself: the script of its name starts Python first, at 50 times the cost."""
    cpu_only.needs(name)
    found = shutil.which(name, path=SPIRV_TOOLS / "bin")
    assert found, f"{name} is not installed"
    return found


def shared_library(name):
    """The name of its file on this system."""
    return {"windows": "{}.dll", "macos": "lib{}.dylib"}.get(host.SYSTEM, "lib{}.so").format(name)


def symlink(path, to):
    """Windows lets few users make a symbolic link."""
    if os.name == "nt":
        pytest.skip("it needs a symbolic link")
    Path(path).symlink_to(to)


def run_python(program, *arguments, cwd=ROOT, **environment):
    """Runs a program, or with "-m" a module, in a new process."""
    command = [program] if program == "-m" else ["-c", textwrap.dedent(program)]
    return subprocess.run(
        [sys.executable, *command, *map(str, arguments)],
        env={**os.environ, **environment},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def interpreted(function, *args, precision=None):
    """The interpreter's results for the graph as traced, with only the precision rule applied."""
    f = staged.compile(function, precision=precision)
    traced = tracing(f, arguments := arguments_for(f, args, {})).for_calls()
    graph = Narrowing().graph(
        traced.widening.precision.decide(traced.capture.graph, traced.capture.frozen).graph
    )
    inputs = traced.capture.arrays(graph.inputs, arguments.leaves)
    return traced.capture.results.unflatten(interpret(graph, inputs))


def assert_same(actual, expected, tolerance=0.0, terms=0.0):
    """Equal types, and each value within `tolerance` of its own size. NaN equals NaN.

    A sum that cancels is only as exact as what was added. For such results, `terms` is the size of
    what was added. A smaller value is then held to the tolerance of `terms`, or of the largest
    value if that is less.
    """
    actual, structure = optree.tree_flatten(actual)
    expected, expected_structure = optree.tree_flatten(expected)
    assert structure == expected_structure
    for got, wanted in zip(actual, map(np.asarray, expected), strict=True):
        assert type(got) is np.ndarray
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if dtypes.is_complex(got.dtype):  # Each part is held to the size of the whole.
            kind = np.complex128
        elif dtypes.is_float(got.dtype):
            kind = np.float64
        else:
            np.testing.assert_array_equal(got, wanted)
            continue
        with np.errstate(invalid="ignore"):
            got, wanted = got.astype(kind), wanted.astype(kind)
        sizes = np.where(np.isfinite(wanted), np.abs(wanted), 0)
        allowed = tolerance * np.maximum(sizes, min(terms, sizes.max(initial=0)))
        is_wrong = ~np.isclose(got, wanted, rtol=0, atol=allowed, equal_nan=True)
        assert not is_wrong.any(), (
            f"{is_wrong.sum()} of {is_wrong.size} differ, from {np.argwhere(is_wrong)[0]} on: "
            f"{got[is_wrong][:5]} are not {wanted[is_wrong][:5]} within {allowed[is_wrong][:5]}"
        )


def check(function, *args, target, precision=None, tolerance=0.0, terms=0.0):
    actual = staged.compile(function, target=target, precision=precision)(*args)
    assert_same(actual, interpreted(function, *args, precision=precision), tolerance, terms)
    return actual


def lowering_of(lowered):
    return lowered._forms.lowering


def loaded_program(compiled_function, *args):
    """What a call with these arguments runs."""
    arguments = arguments_for(compiled_function, args, {})
    return specialize(compiled_function, arguments).compilation.load()


def shaders(compiled_function, *args):
    lowered = compiled_function.lower(*args)
    return lowered._forms.backend.code(lowering_of(lowered).functions)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def small_integers(*shape, dtype=np.float32, seed=0):
    """Sums of their products are exact in any order, so results can be compared bit for bit."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


def relative_error(actual, expected):
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(expected)
