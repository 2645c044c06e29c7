"""Code for Windows, macOS and Android, as far as it can be checked from another system."""

import json
import pickle
import re
import struct

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged import Target, nn
from staged.errors import ArgumentError, TargetError
from staged.runtime.cpu import pool
from staged.support import host
from staged.targets import machine_code
from staged.targets.linking.tools import link
from tests.harness import assert_same, on_linux, run_python
from tests.tools.test_export import W, X, command, layer, run_bare
from tests.transformer import block, block_params

OTHER = "macos" if host.SYSTEM != "macos" else "linux"
#: Enough arrays that the table of their addresses takes several pages of the stack.
MANY = [np.float32([at]) for at in range(1100)]


def total(arrays):
    return snp.concatenate(arrays).sum()


def _exported(path, function, *args, shapes=None, **options):
    f = staged.compile(function, target=Target.cpu(**options), precision="float16", shapes=shapes)
    return staged.export(f, *args, path=path)


def test_the_choice_of_a_system():
    assert Target.cpu(system=host.SYSTEM) == Target.cpu()
    assert Target.cpu(system="android") == Target.cpu(system="android", features="neon")
    assert Target.cpu(system="android", features="avx2").architecture == "x86_64"
    assert pickle.loads(pickle.dumps(Target.cpu(system=OTHER))).system == OTHER
    with pytest.raises(TargetError, match=r"'darwin'(.|\n)*'macos'"):
        Target.cpu(system="darwin")
    with pytest.raises(TargetError, match=f"cannot run here: this system is {host.SYSTEM}"):
        staged.compile(layer, target=Target.cpu(system=OTHER))(W, X)


@pytest.mark.parametrize(
    ("system", "features", "name", "triple", "opening"),
    [
        ("windows", "avx2", "f.dll", "x86_64-pc-windows-gnu", b"MZ"),
        ("windows", "neon-bf16", "f.dll", "aarch64-pc-windows-gnu", b"MZ"),
        ("macos", "neon-fp16fml", "libf.dylib", "arm64-apple-macosx11.0.0", b"\xcf\xfa\xed\xfe"),
        pytest.param(
            *("windows", "baseline", "f.dll", "x86_64-pc-windows-gnu", b"MZ"),
            marks=pytest.mark.long,
        ),
        pytest.param(
            *("macos", "avx2", "libf.dylib", "x86_64-apple-macosx11.0.0", b"\xcf\xfa\xed\xfe"),
            marks=pytest.mark.long,
        ),
        ("android", None, "libf.so", "aarch64-unknown-linux-android", b"\x7fELF"),
    ],
)
def test_a_shared_library_links_with_nothing_else(
    tmp_path, system, features, name, triple, opening
):
    def f(params, x, wide, many):
        return block(params, x), snp.sin(wide) ** wide.astype(snp.float16), total(many)

    args = staged.freeze(block_params(24, 2)), np.ones((1, 7, 24), "f"), np.ones(5), MANY[:600]
    options = {"system": system, "features": features, "link_params": True}
    shapes = None, "_, n<=9, _", None, None
    exported = _exported(tmp_path / name, f, *args, shapes=shapes, **options)
    manifest, library = json.loads(exported.manifest.read_text()), exported.library.read_bytes()
    assert (manifest["target"]["triple"], manifest["entry"]) == (triple, "f_run")
    assert library.startswith(opening) and b"measure" in library
    assert (b"/usr/lib/libSystem.B.dylib" in library) == (system == "macos")
    others = set(tmp_path.iterdir()) - set(exported)
    assert others == ({tmp_path / "f.lib"} if system == "windows" else set())


def test_an_import_library_replaces_only_another(tmp_path):
    for _ in range(2):
        _exported(tmp_path / "f.dll", layer, W, X, system="windows")
    (tmp_path / "f.lib").write_bytes(b"!<arch>\nthe user's own")
    with pytest.raises(ArgumentError, match=r"would replace .*f\.lib"):
        _exported(tmp_path / "f.dll", layer, W, X, system="windows")
    with pytest.raises(ArgumentError, match=r"'\.o' or '\.obj' or '\.dll'"):
        _exported(tmp_path / "f.so", layer, W, X, system="windows")


def _convolved(w, x):
    return (nn.conv(x.reshape(1, 4, 9, 10), w[:8, :36].reshape(8, 4, 3, 3), padding=1),)


@pytest.mark.parametrize("system", ["linux", "android", "windows", "macos"])
def test_only_linux_s_code_uses_x18(system):
    target = Target.cpu(features="neon", system=system)
    text = staged.compile(_convolved, target=target).lower(W, X).as_text("assembly")
    text += machine_code.assembly(pool.source("aarch64"), target)
    assert bool(re.search(r"\b[xw]18\b", text)) == (system == "linux")
    assert re.search(r"\bisb\b", text) and "yield\n" not in text


def test_android_s_library_has_16_kb_pages_and_its_object_runs(tmp_path):
    args, target = (staged.freeze(W), X), Target.cpu(system="android")
    library = _exported(tmp_path / "libf.so", _convolved, *args, system="android").library
    data = library.read_bytes()
    (start,), (size, count) = (
        struct.unpack_from("<Q", data, 32),
        struct.unpack_from("<2H", data, 54),
    )
    segments = [struct.unpack_from("<2I6Q", data, start + at * size) for at in range(count)]
    assert {alignment for kind, *_, alignment in segments if kind == 1} == {16384}
    ends = [address + n for kind, _, _, address, _, _, n, _ in segments if kind == 0x6474E552]
    assert [end % 16384 for end in ends] == [0]  # What is made read-only after loading.
    exported = _exported(tmp_path / "model.o", _convolved, *args, system="android")
    assert_same(run_bare(target, exported, X, tmp_path), _convolved(W, X))


def test_arm_s_stack_probe_reaches_the_frame_s_last_page(tmp_path):
    """Windows' routine, called from a Linux program under the emulator."""
    target = Target.cpu(features="neon", system="windows").for_export()
    probe = machine_code.machine.adapted("", target)
    # mov x15, 768; bl __chkstk; sub x0, sp, x17; lsr x0, x0, 12; mov x8, 93; svc 0
    words = [0xD280600F, 0x94000005, 0xCB3163E0, 0xD34CFC00, 0xD2800BA8, 0xD4000001]
    start = f"define void @_start() naked prologue [6 x i32] {[f'i32 u{w:#x}' for w in words]}"
    text = start.replace("'", "") + " { unreachable }" + probe
    code = machine_code.object_file(text, Target.cpu(features="neon", system="linux"))
    link([code], ["-static", "-e", "_start"], tmp_path / "main")
    assert command("sh", "-c", 'qemu-aarch64 "$0"; echo $?', tmp_path / "main") == b"3\n"


_AS_A_MAC = """
import staged
from staged.runtime.cpu import jit
from staged.support import host
from tests.harness import assert_same, interpreted, normal
from tests.transformer import block, block_params

# A linker for macOS asks this process for Apple's unwinder. This one does not add Mach-O's "_".
here, machine = staged.Target.cpu(), jit.target_machine
link, find = jit.Library.__init__, jit.Library.address
jit.target_machine = lambda _: machine(here)
jit.Library.__init__ = lambda self, code, names, to: link(self, code, ["_" + x for x in names], to)
jit.Library.address = lambda self, name: find(self, "_" + name)
host.SYSTEM = "macos"
arguments = staged.freeze(block_params(24, 2)), normal(1, 70, 24)
for link_params in False, True:
    target = staged.Target.cpu(threads=2, link_params=link_params)
    f = staged.compile(block, target=target, shapes=(None, "_, n<=99, _"))
    assert "_kernel0:" in f.lower(*arguments).as_text("assembly")
    assert_same(f(*arguments), interpreted(block, *arguments), 1e-5, terms=1)
"""


@on_linux
def test_the_jit_loads_and_runs_macos_s_objects():
    """Mach-O through JITLink, as on a Mac. The two systems pass our arguments alike."""
    done = run_python(_AS_A_MAC)
    assert (done.returncode, done.stderr) == (0, "")


@on_linux
def test_a_process_that_may_not_run_generated_code_is_told_so():
    program = """
    import ctypes, sys
    import staged
    f = staged.compile(lambda x: x + 1)
    f.lower(1.0).as_text("assembly")
    if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE, from Linux 6.3 on.
        sys.exit(77)
    f(1.0)
    """
    done = run_python(program)
    if done.returncode == 77:
        pytest.skip("this kernel cannot forbid it")
    assert done.returncode == 1 and "DeviceError: this process may not run" in done.stderr


def test_a_frame_of_many_pages_on_a_fresh_thread():
    """On Windows, a write past the stack's guard page ends the process."""
    program = """
    import ctypes, threading
    from staged import Target
    from staged.runtime.cpu.jit import Library
    from staged.targets import machine_code

    text = '''define i32 @deep() nounwind {
      %frame = alloca [60000 x i8]
      store volatile i32 7, ptr %frame
      %found = load volatile i32, ptr %frame
      ret i32 %found
    }'''
    library = Library(machine_code.object_file(text, Target.cpu()), ["deep"], Target.cpu())
    deep = ctypes.CFUNCTYPE(ctypes.c_int32)(library.address("deep"))
    threading.Thread(target=lambda: print(deep())).start()
    """
    assert run_python(program).stdout == "7\n"
