"""No processor's name can abort LLVM, and each system's facts about a processor are read right."""

import ctypes
import math
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from staged import Target
from staged.support import host
from staged.support.host import linux, macos, windows
from staged.targets.machine_code.machine import X86_MODELS, machine_for
from tests.harness import run_python

_ON_EACH = """
import sys
from dataclasses import replace
import numpy as np
import staged
from staged.support import host
from tests.harness import assert_same, normal
from tests.transformer import block, block_params

features, *names = sys.argv[1:]
arguments, llvm, results = (block_params(24, 2), normal(1, 7, 24)), host.load_llvm(), []
for name in names:
    if features == "own":
        llvm.get_host_cpu_name = lambda: name
        host.processor.cache_clear()
        results.append(staged.compile(block, precision="float16")(*arguments))
        assert_same(results[-1], results[0])
    else:
        target = replace(staged.Target.cpu(features=features), model=name)
        for precision in "float16", "int8":
            f = staged.compile(block, target=target, precision=precision)
            assert "kernel0" in f.lower(*arguments).as_text("assembly")
"""
_LISTING = """
import sys
from staged.targets.machine_code import llvm
llvm().Target.from_triple(sys.argv[1] + "-unknown-linux-gnu").create_target_machine(cpu="help")
"""


def _try_each(features, names):
    done = run_python(_ON_EACH, features, *names)
    assert (done.returncode, done.stderr) == (0, "")


def _known_to_llvm(architecture):
    listed = run_python(_LISTING, architecture).stderr.partition("Available features")[0]
    return re.findall(r"(?m)^  (\S+) +- Select", listed)


def test_this_processor_runs_under_any_name():
    _try_each("own", ["generic", "oryon-1", "ampere1b", "i686", "from-the-future"])


def test_only_tried_names_reach_llvm():
    assert set(X86_MODELS) < set(_known_to_llvm("x86_64"))
    assert machine_for(replace(Target.cpu(features="avx2"), model="znver3")).model == "znver3"
    unknown = machine_for(replace(Target.cpu(features="avx2"), model="znver99"))
    assert unknown.model == "x86-64" and "+avx2" in unknown.features
    snapdragon = machine_for(replace(Target.cpu(features="neon-bf16"), model="oryon-1"))
    assert snapdragon.model == "generic" and "+i8mm" in snapdragon.features


@pytest.mark.long
@pytest.mark.parametrize(
    ("features", "architecture"),
    [("own", host.processor()[0]), ("avx2", "x86_64"), ("neon-bf16", "aarch64")],
)
def test_every_name_that_llvm_has(features, architecture):
    names = _known_to_llvm(architecture)
    assert len(names) > 90
    _try_each(features, names)


def test_this_system_knows_its_memory():
    assert 1 << 28 < host.memory_bytes() < math.inf


@pytest.mark.skipif(host.processor()[0] != "aarch64", reason="It reads Arm's features.")
def test_arm_s_features_are_those_that_numpy_finds():
    found = np._core._multiarray_umath.__cpu_features__
    assert ("dotprod" in Target.cpu().features) == found["ASIMDDP"]
    assert ("fp16fml" in Target.cpu().features) == found["ASIMDFHM"] or sys.platform == "win32"


def _library(monkeypatch, **functions):
    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(**functions))


def test_linux_on_a_cortex_a76_and_on_a_graviton_3(monkeypatch):
    _library(monkeypatch, getauxval={16: 0x10119FFF, 26: 0}.get)
    assert linux.arm_features() == ["lse", "dotprod"]
    _library(monkeypatch, getauxval={16: 0xDFFFFFFF, 26: 0x1F201}.get)
    assert linux.arm_features() == ["lse", "dotprod", "fp16fml", "i8mm", "bf16"]


_M1_PRO = {
    **{f"hw.optional.arm.FEAT_{name}": 1 for name in ("LSE", "DotProd", "FHM")},
    **{f"hw.optional.arm.FEAT_{name}": 0 for name in ("I8MM", "BF16")},
    "hw.nperflevels": 2,
    "hw.perflevel0.name": b"Performance\0",
    "hw.perflevel0.logicalcpu": 8,
    "hw.perflevel0.l1dcachesize": 128 << 10,
    "hw.perflevel0.l2cachesize": 12 << 20,
    "hw.perflevel0.cpusperl2": 4,
    "hw.perflevel1.name": b"Efficiency\0",
    "hw.perflevel1.logicalcpu": 2,
}


def _as_a_mac(monkeypatch, facts):
    def sysctlbyname(name, value, size, new, new_size):
        if (fact := facts.get(name.decode())) is None:
            return -1
        data = fact if isinstance(fact, bytes) else fact.to_bytes(4, "little")
        value[: len(data)], size.contents.value = data, len(data)
        return 0

    _library(monkeypatch, sysctlbyname=sysctlbyname)


def test_a_mac_s_fast_cores_from_a_stand_in_for_sysctl(monkeypatch):
    _as_a_mac(monkeypatch, _M1_PRO)
    assert macos.arm_features() == ["lse", "dotprod", "fp16fml"]
    assert (macos.most_threads(), dict(macos.data_caches())) == (8, {1: 128 << 10, 2: 3 << 20})
    two_fast_kinds = {"hw.perflevel0.name": b"Super\0", "hw.perflevel1.name": b"Performance\0"}
    _as_a_mac(monkeypatch, _M1_PRO | two_fast_kinds)
    assert macos.most_threads() == 10
    _as_a_mac(monkeypatch, {})
    assert (macos.most_threads(), list(macos.data_caches())) == (math.inf, [])


@pytest.mark.skipif(host.SYSTEM != "windows", reason="It asks Windows.")
def test_windows_lists_its_caches():
    sizes = dict(windows.data_caches())
    assert 16 << 10 <= sizes[1] < sizes[2]
