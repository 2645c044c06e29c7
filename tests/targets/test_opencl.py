"""OpenCL's devices, source, limits and failures. `on` runs the other tests on it too."""

import gc
import pickle
import re
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest

import staged
import staged.numpy as snp
from staged import Target, nn
from staged.errors import DeviceError, PrecisionWarning, TargetError
from staged.lower.backends import opencl as backend
from staged.runtime.gpu import watchdog
from staged.runtime.opencl import device, system
from staged.targets.gpu_profile import Style
from tests.harness import (
    TARGETS,
    assert_same,
    check,
    mostly_long,
    normal,
    run_python,
    small_integers,
)

W, X = small_integers(64, 24), small_integers(9, 64)


def layer(w, x):
    return nn.relu(x @ w)


def like_a_device_with(**facts):
    return Target.opencl().on(replace(system.find_device(0).profile, **facts))


def test_devices_and_their_limits():
    found, handle = staged.devices(), system.find_device(0).handle
    first = next(x for x in found if x.platform == "opencl")
    assert found[-1].platform == "opencl" and first.name == handle.name.strip()
    assert first.limits["shared_bytes"] == handle.local_mem_size
    assert first.limits["workgroup_size"] <= handle.max_work_group_size
    assert system.find_device(first.name.upper()[:6]) is system.find_device(0)
    assert pickle.loads(pickle.dumps(TARGETS["opencl-mobile"])) == TARGETS["opencl-mobile"]
    with pytest.raises(DeviceError, match=r"no OpenCL device 99(.|\n)*The devices are 0: "):
        staged.device_put(X, Target.opencl(99))
    with pytest.raises(TargetError, match="unknown OpenCL limit 'subgroup_size'"):
        Target.opencl(subgroup_size=8)


@pytest.mark.filterwarnings("ignore:.*relative error:staged.errors.PrecisionWarning")
@pytest.mark.parametrize(
    "precision", mostly_long([None, "float16", "bfloat16", "int8", "int4"], "bfloat16", "int8")
)
def test_each_precision_gives_the_cpu_s_result(precision):
    found, expected = (
        staged.compile(layer, target=name, precision=precision)(staged.freeze(W), X)
        for name in ("opencl", "cpu")
    )
    assert_same(found, expected, 1e-6, terms=100)


def test_the_source_needs_no_extension_for_halves():
    f = staged.compile(layer, target="opencl", precision="float16")
    text = f.lower(staged.freeze(W[:63]), X[:, :63]).as_text("opencl")
    assert re.search(r"\bvload_half4?\(", text) and re.search(r"\bvstore_half4?_rte\(", text)
    assert "EXTENSION" not in text and not re.search(r"\bhalf\d* \w", text)
    assert re.search(r"kernel void kernel\d+\(\n +global const half \*b0, ", text)


def test_signed_integers_wrap_around():
    x = np.int32([2**31 - 1, -(2**31), 5, -7, 2**30])
    check(lambda x: (x + 1 > x, x * 4 // 4, -x < 0, x >> 3), x, target="opencl")


def test_teams_loops_and_sizes_on_a_desktop_s_schedules():
    def f(w, x):
        scores = nn.softmax(x @ w)
        return staged.while_loop(lambda y: y.max() < 9, lambda y: 2 * y, scores)

    options = {"shapes": (None, "rows<=99, _"), "precision": "float16"}
    target = like_a_device_with(style=Style.DESKTOP, subgroup_size=32, workgroup_size=256)
    compiled, w = staged.compile(f, target=target, **options), staged.freeze(W / 16)
    assert "CLK_GLOBAL_MEM_FENCE" in compiled.lower(w, X).as_text("opencl")
    for rows in 9, 2, 5:
        assert_same(compiled(w, X[:rows]), f(W / 16, X[:rows]), 1e-5)
    assert compiled.cache_info().misses == 1


def test_members_that_make_unequal_trips():
    """PoCL compiles the plain forms of these loops wrongly."""
    w, x = staged.freeze(normal(576, 8)), normal(4, 576)
    options = {"precision": "int4", "tolerance": 2e-6, "terms": 30}
    check(lambda w, x: x @ w, w, x, target=TARGETS["opencl-desktop"], **options)
    target = like_a_device_with(subgroup_size=32)
    f = staged.compile(lambda x: snp.argsort(x[:3000]), target=target, shapes=("n<=40000",))
    x = small_integers(1025)
    assert (f(x) == np.argsort(x, stable=True)).all()


def test_nested_loops_under_a_gpu_s_profile():
    """PoCL 3.1 can crash on them as one kernel, with barriers."""

    def inner(_, y):
        return y - y.mean() + 1

    def f(x):
        return staged.while_loop(
            lambda y: y.max() < 99, lambda y: 2 * staged.fori_loop(0, 3, inner, y), x
        )

    target, x = TARGETS["opencl-desktop"], normal(16)
    assert "CLK_GLOBAL_MEM_FENCE" not in staged.compile(f, target=target).lower(x).as_text("opencl")
    check(f, x, target=target, tolerance=1e-5, terms=99)


def test_a_running_count_of_comparisons():
    """PoCL 3.1 aborts on the plain form, where the processor has AVX-512."""

    def counts(x):
        return [snp.cumsum(x > 0, dtype=dtype) for dtype in ("int32", "float32", "int64")]

    check(lambda x: (counts(x), snp.cumsum(x[:, None] > x, 1)), normal(16), target="opencl")


def test_an_alarm_loses_nothing_that_was_donated():
    def step(w, total, x):
        return total + x @ w

    f = staged.compile(step, target="opencl", precision="float16", donate_argnums=1)
    total = staged.device_put(np.ones((9, 24), np.float32), "opencl")
    with pytest.warns(PrecisionWarning, match="overflow"):
        total = f(w := staged.freeze(W), total, X * 2**16)
    assert isinstance(total, staged.DeviceArray)
    assert_same(np.asarray(total), 1 + (X * 2**16) @ W)
    profile = staged.profile(f, w, total, X)
    assert profile.target.startswith("opencl") and all(x.seconds > 0 for x in profile.kernels)


def test_a_device_without_64_bits_or_exact_division():
    target = like_a_device_with(int64=False, float64=False, exact_quotients=False)
    n, x = np.int64([2**40, -3, 7]), np.float32([41, 9, 0.25])

    def f(n, x):
        return n * n - 5, x / x, snp.sqrt(x * x)

    assert "long" not in staged.compile(f, target=target).lower(n, x).as_text("opencl")
    check(f, n, x, target=target)
    with pytest.raises(TargetError, match="float64 needs the OpenCL extension cl_khr_fp64"):
        staged.compile(snp.exp, target=target)(np.ones(3))


def test_a_long_launch_is_run_in_parts(monkeypatch):
    monkeypatch.setitem(watchdog.MOST_WORK, system.find_device(0).kind, 20_000)
    offsets, enqueue = [], cl.enqueue_nd_range_kernel
    monkeypatch.setattr(
        cl, "enqueue_nd_range_kernel", lambda *a: (offsets.append(a[-1]), enqueue(*a))[1]
    )
    x = small_integers(300, 200)
    check(lambda x: (x.T + 1, x.sum(1)), x, target=TARGETS["opencl-desktop"])
    assert len(set(offsets)) > 3


def test_a_kernel_with_registers_for_fewer_invocations(monkeypatch):
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *_: 12)
    check(lambda x: x + 1, X, target="opencl")
    with pytest.raises(DeviceError, match=r"Target\.opencl\(workgroup_size=12\)"):
        staged.compile(nn.softmax, target=TARGETS["opencl-desktop"])(normal(3, 512))
    check(nn.softmax, X, target=Target.opencl(profile="desktop", workgroup_size=12), tolerance=1e-6)


def test_the_driver_s_binary_comes_back_from_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGED_CACHE_DIR", str(tmp_path))
    forms, program = [], cl.Program
    monkeypatch.setattr(cl, "Program", lambda *a: (forms.append(len(a)), program(*a))[1])

    def call():
        assert_same(staged.compile(lambda x: x + 1, target="opencl")(X), X + 1)

    call(), call()
    from_source, from_binary = 2, 3
    assert forms == [from_source, from_binary]
    opened = device.open_device()
    newer = replace(opened.physical.profile, driver="newer")
    monkeypatch.setattr(opened, "physical", opened.physical._replace(profile=newer))
    call()
    assert forms[2:] == [from_source]


def test_a_failed_build_gives_the_driver_s_words(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(backend, "source", lambda _: "kernel void kernel0() { nonsense; }")
        with pytest.raises(DeviceError, match=r"could not build the kernels(.|\n)*nonsense"):
            staged.compile(lambda x: x + 1, target="opencl")(X)
    check(lambda x: x + 1, X, target="opencl")


def test_exhausted_memory(monkeypatch):
    opened, handle = device.open_device(), system.find_device(0).handle
    with pytest.raises(DeviceError, match="in one buffer"):
        opened.buffer(handle.max_mem_alloc_size + 1)
    gc.collect()
    monkeypatch.setitem(opened._held, 0, handle.global_mem_size - sum(opened._held.values()) - 9000)
    held = staged.device_put(np.ones(2000, np.float32), "opencl")
    with pytest.raises(DeviceError, match="has no room for 2,304 more bytes"):
        staged.device_put(X, "opencl")
    del held
    assert_same(np.asarray(staged.device_put(X, "opencl")), X)


def test_a_process_that_is_out_of_mappings_lives_on():
    program = """
        import mmap, numpy as np, pytest, staged, staged.numpy as snp
        from staged.errors import DeviceError
        from staged.support.host import linux

        x = np.ones(8, "f")
        run, built, new = (staged.compile(f, target="opencl") for f in (abs, snp.sin, snp.cos))
        run(x)
        built = built.lower(x).compile()
        if (spare := linux.spare_mappings()) < 100_000:
            held = [mmap.mmap(-1, 1) for _ in range(spare - 500)]
        else:  # Filling a limit that was raised may take more memory than there is.
            linux.spare_mappings = lambda: 500
        for f in built, new:
            with pytest.raises(DeviceError, match="memory mappings"):
                f(x)
        assert (run(-x) == x).all()
    """
    done = run_python(program)
    assert done.returncode == 0, done.stderr


def _failing_with(code):
    def fail(*_):
        raise cl.RuntimeError(cl._cl._ErrorRecord(msg="", code=code, routine="clEnqueue"))

    return fail


def test_a_device_that_fails_is_opened_again(monkeypatch):
    f, w, codes = staged.compile(layer, target="opencl"), staged.freeze(W), cl.status_code
    kept = staged.device_put(X, "opencl")
    with monkeypatch.context() as patch:
        patch.setattr(
            cl, "enqueue_nd_range_kernel", _failing_with(codes.MEM_OBJECT_ALLOCATION_FAILURE)
        )
        with pytest.raises(DeviceError, match="is out of memory"):
            f(w, kept)
        patch.setattr(cl, "enqueue_nd_range_kernel", _failing_with(codes.OUT_OF_RESOURCES))
        with pytest.raises(DeviceError, match=r"failed: .*OUT_OF_RESOURCES"):
            f(w, kept)
    assert_same(f(w, X), layer(W, X))
    with pytest.raises(DeviceError, match="was lost"):
        np.asarray(kept)


_WITHOUT = """
import sys
if sys.argv[1] == "pyopencl":
    sys.modules["pyopencl"] = None
import staged
f = staged.compile(lambda x: x + 1, target="opencl")
print("kernel void" in f.lower(1.0).as_text("opencl"), staged.devices()[-1].platform != "opencl")
f(1.0)
"""


@pytest.mark.parametrize(
    ("missing", "words"), [("pyopencl", "pip install '.[opencl]'"), ("platform", "pocl-opencl-icd")]
)
def test_only_a_call_needs(missing, words, tmp_path):
    done = run_python(_WITHOUT, missing, OCL_ICD_VENDORS=str(tmp_path))
    assert done.stdout == "True True\n" and "DeviceError" in done.stderr and words in done.stderr


def test_an_export_is_refused(tmp_path):
    with pytest.raises(TargetError, match=r"cannot be exported(.|\n)*'vulkan'"):
        staged.export(staged.compile(layer, target="opencl"), W, X, path=tmp_path)
