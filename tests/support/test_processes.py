"""Threads, forks, signals and pickles."""

import ctypes
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import staged
from staged import Target
from staged.errors import ArgumentError
from staged.runtime.cpu import pool
from staged.support import host
from staged.support.host import cgroups
from staged.targets import machine_code
from tests import cpu_only
from tests.harness import (
    IS_QEMU,
    IS_WINE,
    TARGETS,
    assert_same,
    on,
    on_linux,
    on_posix,
    on_the_quicker_targets,
    run_python,
    small_integers,
)

W, X = small_integers(96, 96), small_integers(64, 96)


@on_the_quicker_targets
def test_eight_threads_on_one_cold_function(target):
    f, frozen = staged.compile(lambda w, x: x @ w @ w, target=target), staged.freeze(W)
    together = threading.Barrier(8)

    def calls(k):
        together.wait()
        return [f(frozen, X + k + n) for n in range(6)]

    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(calls, range(8)))
    assert_same(results, [[(X + k + n) @ W @ W for n in range(6)] for k in range(8)])
    assert f.cache_info() == (47, 0, 1)


@on_posix
@pytest.mark.skipif(IS_QEMU, reason="QEMU 10 aborts when such a child starts a thread.")
def test_forking_while_other_threads_compile_and_call():
    program = """
        import itertools, os, signal, sys, threading, time, numpy as np, staged
        target = staged.Target.cpu(threads=2)
        f = staged.compile(lambda x, c: x * c, static_argnums=1, target=target)
        others = [staged.compile(lambda x: x + 1, target=name) for name in sys.argv[1:]]
        x = np.ones(200_000, np.float32)
        [g(x) for g in others]

        def is_refused(g):
            try:
                g(x)
            except staged.errors.DeviceError as error:
                return "spawn" in str(error)

        def forever(call):
            calls = (call(c) is None for c in itertools.count())
            threading.Thread(target=any, args=(calls,), daemon=True).start()

        forever(lambda c: f(x, c))
        forever(lambda c: f(x, 0))
        for c in range(-6, 0):
            time.sleep(0.07)
            if not os.fork():
                signal.alarm(60)
                os._exit(int(all(map(is_refused, others)) and (f(x, c) == c).all()))
            print(os.waitstatus_to_exitcode(os.wait()[1]), end="")
    """
    done = run_python(program, *cpu_only.among("vulkan", "opencl"))
    assert (done.returncode, done.stdout) == (0, "111111"), done.stderr


def test_exit_while_daemon_threads_take_arguments_apart_and_compile():
    done = run_python(
        """
        import atexit, collections, threading, time
        atexit.register(time.sleep, 0.05)  # Runs after staged's handlers.
        import numpy as np, staged
        f, tree = staged.compile(lambda tree: tree[0]), [np.ones(1)] * 200
        pair = collections.namedtuple("Pair", "a b")(np.ones((9, 99)), 1.0)
        f(tree)

        def call():
            while True:
                f(tree)

        def compile():
            while True:
                staged.compile(lambda pair: staged.nn.softmax(pair.a))(pair)

        for work in call, call, compile:
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.1)
    """,
        STAGED_CACHE_DIR="off",
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_ctrl_c_in_a_loop_or_a_compile_and_exit_with_a_call_running():
    program = """
        import os, signal, sys, threading, time, numpy as np, staged
        from concurrent.futures import ThreadPoolExecutor
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.

        def press_after(seconds):  # Windows calls the handler on a thread of its own.
            send = signal.raise_signal if os.name == "nt" else lambda n: os.kill(os.getpid(), n)
            threading.Timer(seconds, send, [signal.SIGINT]).start()

        def press_again(dropped):  # Python drops an interrupt that lands in a finalizer.
            if dropped.exc_type is KeyboardInterrupt:
                press_after(0.01)

        sys.unraisablehook = press_again

        def interrupted(seconds, action):
            press_after(seconds)
            try:
                while True:
                    action()
            except KeyboardInterrupt:
                pass

        def endless(x):
            return staged.while_loop(lambda x: x[0] != 0, lambda x: x * x % 7, x)

        sizes = {**dict.fromkeys(sys.argv[1:], 1), staged.Target.cpu(threads=2): 200_000}
        for target, size in sizes.items():
            f, x = staged.compile(endless, target=target), np.ones(size, np.int32)
            f(7 * x)
            interrupted(0.05, lambda: f(x))
            print(f(7 * x).sum(), end=" ")
        for step in range(12):
            interrupted(0.01 + 0.007 * step, lambda: staged.compile(endless)(7 * x))
        with ThreadPoolExecutor() as other:
            print(other.submit(staged.compile(endless), 7 * x).result(60).sum())
        threading.Thread(target=f, args=(x,), daemon=True).start()
        time.sleep(0.05)
    """
    done = run_python(program, *(platforms := cpu_only.among("vulkan", "opencl", "cpu")))
    assert (done.returncode, done.stdout) == (0, "0 " * len(platforms) + "0 0\n"), done.stderr


def test_a_signal_at_any_call_into_llvm_waits_until_llvm_is_done():
    done = run_python("""
        import itertools, signal, sys, traceback, staged
        from staged.runtime.cpu.jit import Library
        target, text = staged.Target.cpu(), "define void @f() { ret void }"
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        staged.targets.machine_code.llvm()

        def watch(frame, event, _):
            if "llvmlite" in frame.f_code.co_filename and next(events) == chosen:
                signal.raise_signal(signal.SIGTERM if chosen % 2 else signal.SIGINT)

        for chosen in itertools.count(0, 7):
            events = itertools.count()
            sys.setprofile(watch)
            try:
                kept = Library(staged.targets.machine_code.object_file(text, target), ["f"], target)
                break
            except KeyboardInterrupt as interrupt:
                assert "llvmlite" not in str(traceback.format_exception(interrupt))
            finally:
                sys.setprofile(None)
        print(chosen > 100, signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True True\n", "")


def test_a_call_that_pauses_for_signals_goes_on_where_it_was(monkeypatch):
    def count(n):
        return staged.fori_loop(0, n, lambda i, total: total + i % 3, 0)

    native, pauses = pool._native(), []
    run = native.run
    monkeypatch.setattr(native, "run", lambda *a: pauses.append(run(*a)) or pauses[-1])
    f, n = staged.compile(count), 3
    while not any(pauses):
        n *= 4
        assert f(n) == n


#: In glibc's `fenv_t`: the word with the modes, the count of flags below them, and a value that
#: flushes subnormals and rounds towards zero.
_MODES = {"x86_64": (7, 6, 0xFFC0), "aarch64": (0, 0, 0x1C00000)}


@on_linux
@on("cpu", "vulkan")
def test_the_floating_point_state_is_left_as_found_and_changes_no_cpu_result(target):
    libm, x = ctypes.CDLL("libm.so.6"), np.full(300_000, 1e-38, np.float32)
    usual, odd, after = ((ctypes.c_uint32 * 8)() for _ in range(3))
    f, expected = staged.compile(lambda x: x / 3, target=target), x / np.float32(3)
    word, flags, modes = _MODES[host.processor()[0]]
    libm.fegetenv(usual)
    f(x)
    libm.fegetenv(odd)
    assert odd[word] >> flags == usual[word] >> flags
    odd[word] = modes
    libm.fesetenv(odd)
    try:
        result = f(x)
        libm.fegetenv(after)
    finally:
        libm.fesetenv(usual)
    assert after[word] >> flags == odd[word] >> flags
    if target is TARGETS["cpu"]:
        assert_same(result, expected)


def test_the_pool_compiles_for_aarch64_with_instructions_that_a_process_may_use():
    text = machine_code.assembly(pool.source("aarch64"), Target.cpu(features="neon"))
    assert set(re.findall(r"mrs\s+\w+, (\w+)", text)) == {"CNTVCT_EL0", "FPCR", "FPSR"}


@on_linux
@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/hidden", {"cpu.max": "50000 100000"}, 1),
        ("1:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 6),
        ("0::/", {"cpu.max": "900000 100000"}, 6),
        ("nonsense", {"cpu.max": ""}, 6),
    ],
)
def test_threads_keep_to_the_affinity_and_the_quota(
    tmp_path, monkeypatch, membership, files, threads
):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.delenv("STAGED_NUM_THREADS", raising=False)
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: range(6))
    assert Target.cpu().threads == threads


@staged.compile
def decorated(x):
    return x * 2


def repeated(x, times):
    return (x @ W).repeat(times)


class Layer:
    def __init__(self, bias):
        self.bias = bias

    @staged.compile
    def apply(self, x):
        return x + self.bias


def test_functions_pickle_with_their_options():
    def copied(value):
        return pickle.loads(pickle.dumps(value))

    f = staged.compile(repeated, target=Target.vulkan(), precision="float16", static_argnums=1)
    assert_same(copied(f)(X, 2), repeated(X, 2))
    assert (copied(f).policy, copied(f)._target) == (f.policy, f._target)
    assert copied(decorated) is decorated
    assert_same(copied(Layer(3).apply)(X), X + 3)
    assert_same(copied(staged.mixed_precision(decorated))(X), X * 2)
    with pytest.raises(ArgumentError, match="for this machine alone"):
        pickle.dumps(decorated.lower(X))


def test_a_pickled_target_is_for_the_machine_that_it_lands_on(monkeypatch):
    sent = pickle.dumps([Target.cpu(), Target.cpu(features="neon", threads=3)])
    monkeypatch.setattr(host, "processor", lambda: ("x86_64", "x86-64", ()))
    monkeypatch.setenv("STAGED_NUM_THREADS", "5")
    found, asked = pickle.loads(sent)
    assert (found.features, found.threads, asked.features, asked.threads) == ((), 5, ("neon",), 3)


def test_a_script_s_function_travels_by_name_with_pickle_and_by_value_with_cloudpickle():
    done = run_python("""
        import pickle, cloudpickle, staged
        c = 2

        @staged.compile(precision="float32")
        def f(x, *, shift=1):
            return x * c + shift

        print(pickle.loads(pickle.dumps(f))(3))
        sent = cloudpickle.dumps(f)
        del f, c
        print(pickle.loads(sent)(4))
    """)
    assert done.stdout == "7\n9\n", done.stderr


@pytest.mark.skipif(IS_WINE, reason="dask waits for Windows' coarse clock to repeat itself.")
def test_the_dask_example_sends_weights_once_and_compiles_once_for_each_worker():
    done = run_python("""
        import numpy as np, staged
        from distributed import Client
        from examples.batch_inference import cache_info, embed

        def apply(table, ids, mask):
            return table[ids] @ table.T * mask[..., None]

        table = np.arange(64, dtype=np.float32).reshape(8, 8)
        model = staged.models.Model("small", apply, table, tuple)
        batches = np.random.default_rng(0).integers(0, 8, (12, 4, 16))
        with Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
            found = embed(client, model, batches)
            expected = np.concatenate([apply(table, x, x * 0 + 1).mean(1) for x in batches])
            print(np.allclose(found, expected))

            def state(dask_worker):
                import gc
                snapshots = [x for x in gc.get_objects() if type(x).__name__ == "Frozen"]
                info = cache_info(dask_worker)
                return sum(x._contents.leaves != [] for x in snapshots) <= 1, info.misses, info.hits

            client.amm.run_once()  # It drops idle copies of scattered data.
            states = client.run(state).values()
            print(all(one and misses <= 1 for one, misses, _ in states))
            print(sum(misses + hits for _, misses, hits in states))
    """)
    assert done.stdout == "True\nTrue\n12\n", done.stderr
