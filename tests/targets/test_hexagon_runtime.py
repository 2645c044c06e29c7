"""The emulator's worker: it stays loaded, it stops, and its faults are errors."""

import gc
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import staged
from staged import Target
from staged.errors import DeviceError, TargetError
from staged.runtime.hexagon import emulator, executable
from staged.targets.linking.tools import linker
from staged.targets.target import HvxFloats
from tests.harness import assert_same, loaded_program, run_python, small_integers

W, X = small_integers(16, 8), small_integers(4, 16)


def worker(f, *args):
    (entry,) = f._cache.entries.values()
    return entry.specialization.compilation.load()._runner(args).emulator.child


def is_alive(pid):
    return os.path.exists(f"/proc/{pid}")


def endless(target="hexagon"):
    return staged.compile(
        lambda x: staged.while_loop(lambda x: x != 0, lambda x: x * x % 7, x), target=target
    )


@pytest.mark.parametrize("link_params", [True, False])
def test_a_worker_is_kept_with_its_weights_and_then_stopped(link_params):
    f = staged.compile(lambda w, x: x @ w, target=Target.hexagon(link_params=link_params))
    first, second = staged.freeze(W), staged.freeze(-W)
    assert_same([f(first, X), f(second, X)], [X @ W, X @ -W])
    pid = worker(f, first, X).pid
    assert_same(f(first, 2 * X), 2 * X @ W)
    assert worker(f, first, X).pid == pid != worker(f, second, X).pid
    del first
    gc.collect()
    assert not is_alive(pid)


def test_idle_workers_are_bounded(monkeypatch):
    monkeypatch.setattr(executable, "_MOST_WORKERS", 2)
    f, pids = staged.compile(lambda w, x: x @ w, target="hexagon"), []
    weights = [staged.freeze(k * W) for k in range(4)]
    for k in 0, 1, 2, 3, 0:
        assert_same(f(weights[k], X), k * X @ W)
        pids.append(worker(f, weights[k], X).pid)
    assert list(map(is_alive, pids)) == [False, False, False, True, True]


def test_threads_each_get_their_own_result():
    f = staged.compile(lambda x: x @ W, target="hexagon")
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda k: f(k * X), range(16)))
    assert_same(results, [k * X @ W for k in range(16)])


def test_a_crash_is_an_error_and_the_next_call_works():
    f = endless()
    assert f(7) == 0
    threading.Timer(0.3, os.kill, (worker(f, 7).pid, signal.SIGKILL)).start()
    with pytest.raises(DeviceError, match="emulator was ended by SIGKILL"):
        f(1)
    assert f(7) == 0


@pytest.mark.parametrize("cause", ["a loop", "a frozen process"])
def test_a_hang_is_an_error_and_the_next_call_works(monkeypatch, cause):
    f = endless()
    assert f(7) == 0
    pid = worker(f, 7).pid
    if cause == "a frozen process":
        os.kill(pid, signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setenv("STAGED_HEXAGON_TIMEOUT", "0.3")
        with pytest.raises(DeviceError, match=r"no sure progress for 0\.3 s(?s:.*)f\(1\)"):
            f(1)
    assert not is_alive(pid) and f(7) == 0


def test_only_a_while_loop_is_suspected_of_hanging():
    def unbounded(trips):
        f = staged.compile(
            lambda x, n: staged.fori_loop(0, trips or n, lambda i, x: x * x, x), target="hexagon"
        )
        f(1.0, 2)
        return loaded_program(f, 1.0, 2)._executable.unbounded

    assert unbounded(None) and not unbounded(5)


def test_a_bad_timeout(monkeypatch):
    monkeypatch.setenv("STAGED_HEXAGON_TIMEOUT", "soon")
    with pytest.raises(TargetError, match="STAGED_HEXAGON_TIMEOUT=soon"):
        endless()(7)


def test_ctrl_c_and_fork_leave_a_usable_process_and_no_worker():
    program = """
        import os, signal, threading
        from tests.targets.test_hexagon_runtime import endless, worker
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
        f = endless()
        f(7)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            f(1)
        except KeyboardInterrupt:
            print(f(7), flush=True)
        pid = worker(f, 7).pid
        if not os.fork():
            raise SystemExit(int(f(7) + endless()(14)))
        print(os.wait()[1], f(7), worker(f, 7).pid == pid, pid)
    """
    done = run_python(program)
    *printed, pid = done.stdout.split()
    assert printed == ["0", "0", "0", "True"] and not is_alive(pid), done.stderr


@pytest.mark.parametrize("missing", ["qemu-hexagon", "ld.lld"])
def test_a_missing_tool_is_named_at_the_call(monkeypatch, tmp_path, missing):
    for name, path in {"qemu-hexagon": shutil.which("qemu-hexagon"), "ld.lld": linker()}.items():
        if name != missing:
            (tmp_path / name).symlink_to(path)
    monkeypatch.setenv("PATH", str(tmp_path))
    compiled = staged.compile(lambda x: x + 1, target="hexagon").lower(X).compile()
    assert "vadd" in compiled.as_text()
    with pytest.raises(DeviceError, match=f"{missing}(?s:.*)apt-get install qemu-user lld-19"):
        compiled(X)


@pytest.mark.parametrize("works", [True, False])
def test_the_probe_decides_what_a_call_runs(monkeypatch, works):
    """Today's emulators have no HVX float, so the probe is given a program that they can pass."""
    passing = emulator._PROBE.replace("%sum, ptr", "splat (float 3.75), ptr")
    crashing = emulator._PROBE.replace(
        "load volatile <32 x float>, ptr @data",
        "load volatile <32 x float>, ptr inttoptr (i32 128 to ptr)",
    )
    monkeypatch.setattr(emulator, "_PROBE", passing if works else crashing)
    monkeypatch.setattr(emulator, "_executes_floats", emulator._executes_floats.__wrapped__)
    expected = HvxFloats.HVX if works else HvxFloats.SCALAR
    assert emulator.as_emulated(Target.hexagon()).floats is expected
