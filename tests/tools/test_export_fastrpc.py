"""The glue for FastRPC, built against stand-ins for Qualcomm's headers and the CPU's own export."""

import ctypes
import re
from ctypes import byref, c_uint64

import numpy as np
import pytest

import staged
from staged import Target
from staged.errors import ArgumentError
from staged.runtime.host_memory import aligned_bytes
from tests.tools.test_export import W, X, command

BAD_PARAMETER, BAD_STATE, OUT_OF_BOUNDS = 14, 13, 4
_HEADERS = {
    "AEEStdErr.h": "enum { AEE_SUCCESS, AEE_EFAILED, AEE_ENOMEMORY, AEE_EBADSTATE = 13, "
    "AEE_EBADPARM };",
    "qurt.h": """enum { QURT_HVX_MODE_128B = 1 };
int locks, unlocks;
static int qurt_hvx_lock(int mode) { return locks++, mode != 1; }
static int qurt_hvx_unlock(void) { return unlocks++, 0; }""",
}
#: The mapping that qaic's manual gives.
_IN_C = {
    r"in sequence<octet> (\w+)": r"const unsigned char *\1, int \1Len",
    r"(?:in)?rout sequence<octet> (\w+)": r"unsigned char *\1, int \1Len",
    r"rout long (\w+)": r"int *\1",
    r"in long (\w+)": r"int \1",
    r"AEEResult (\w+)\(": r"int net_fastrpc_\1(remote_handle64 h,",
}


def step(w, x, count):
    return x @ w, count + 1


def _glue(folder, shapes):
    """Both exports have one interface. The glue's sizes of buffers become the CPU's."""
    args, options = (staged.freeze(W), X, np.zeros(2, np.int32)), {"donate_argnums": 2}
    paths = {Target.hexagon(link_params=False): folder / "net.o", "cpu": folder / "cpu/net.o"}
    exports = [
        staged.export(staged.compile(step, target=t, shapes=shapes, **options), *args, path=path)
        for t, path in paths.items()
    ]
    interface = (folder / "net_fastrpc.idl").read_text()
    declared = re.search(r"remote_handle64 \{(.*)\};", interface, re.S)[1]
    for pattern, mapped in _IN_C.items():
        declared = re.sub(pattern, mapped, declared)
    headers = {**_HEADERS, "net_fastrpc.h": f"typedef uint64_t remote_handle64;{declared}"}
    for name, text in headers.items():
        (folder / name).write_text(text + "\n")
    source = (folder / "net_fastrpc.c").read_text()
    dsp_s, cpu_s = (its.header.read_text() for its in exports)
    assert dsp_s in source and "not been run on a phone" in source
    (folder / "glue.c").write_text(source.replace(dsp_s, cpu_s))
    strict = "-std=c99", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"
    command("gcc", *strict, "glue.c", "cpu/net.o", "-o", "glue.so", cwd=folder)
    return ctypes.CDLL(str(folder / "glue.so")), exports[1].weights.read_bytes()


def _sequence(array, nbytes=None):
    return ctypes.c_void_p(array.ctypes.data), array.nbytes if nbytes is None else nbytes


@pytest.mark.parametrize("shapes", [None, (None, "rows<=20, _", None)])
def test_a_handle_checks_its_buffers_and_runs(tmp_path, shapes):
    (glue, weights), handle, status = _glue(tmp_path, shapes), c_uint64(), ctypes.c_int(-1)
    count, y = aligned_bytes(8).view(np.int32), np.zeros_like(X @ W)
    count[:] = 5

    def run(rows=X.shape[0], nbytes=None):
        buffers = *_sequence(X), *_sequence(count), *_sequence(y, nbytes)
        return glue.net_fastrpc_run(handle, *[rows] * bool(shapes), *buffers, byref(status))

    assert glue.net_fastrpc_open(b"", byref(handle)) == 0 and run() == BAD_STATE
    assert glue.net_fastrpc_set_weights(handle, weights, len(weights) - 1) == BAD_PARAMETER
    assert glue.net_fastrpc_set_weights(handle, weights, len(weights)) == 0
    assert run(nbytes=y.nbytes - 1) == BAD_PARAMETER and not y.any()
    if shapes:
        assert (run(21), status.value, run(10)) == (0, OUT_OF_BOUNDS, BAD_PARAMETER)
    assert (run(), status.value) == (0, 0) and (y == X @ W).all() and (count == 6).all()
    assert [ctypes.c_int.in_dll(glue, name).value for name in ("locks", "unlocks")] == [1, 1]
    assert glue.net_fastrpc_close(handle) == 0


def test_the_files_replace_only_an_export_s(tmp_path):
    f = staged.compile(lambda w, x: x @ w, target=Target.hexagon(hvx=False))
    for _ in range(2):
        staged.export(f, staged.freeze(W), X, path=tmp_path / "a .o")
    text = (tmp_path / "a_fastrpc.c").read_text() + (tmp_path / "a_fastrpc.idl").read_text()
    assert "qurt" not in text and "set_weights" not in text
    (tmp_path / "a_fastrpc.idl").write_text("interface mine {};")
    with pytest.raises(ArgumentError, match=r"would replace .*a_fastrpc\.idl"):
        staged.export(f, staged.freeze(W), X, path=tmp_path / "a.o")
