"""The thread pool and the life of a process."""

import threading

import numpy as np

import staged
from staged import Target
from tests.harness import assert_same, normal, on_linux, run_python
from tests.transformer import block, block_params


def test_results_do_not_depend_on_the_thread_count():
    def f(params, x, long):
        return block(params, x), long.sum()

    args = staged.freeze(block_params(192, 3)), normal(2, 45, 192), normal(300_001)
    first, *others = (staged.compile(f, target=Target.cpu(threads=n))(*args) for n in (1, 2, 7))
    for other in others:
        assert_same(other, first)


def test_many_short_parallel_launches_lose_no_task():
    def f(x):
        for _ in range(20):
            x = (x + 1).T.reshape(200, 300) + x.max(0)[:1] * 0
        return x

    x = normal(200, 300)
    compiled, expected = staged.compile(f, target=Target.cpu(threads=5)), f(x)
    for _ in range(100):
        np.testing.assert_array_equal(compiled(x), expected)


def test_generated_code_runs_without_the_gil():
    """Another thread sees the pool's flag raised, which holds only around the native call."""
    f, x = staged.compile(lambda x: x @ x, target=Target.cpu(threads=2)), normal(1500, 1500)
    f(x)
    state, generations = staged.runtime.cpu.pool._pools[2]._state, set()
    caller = threading.Thread(target=f, args=(x,))
    caller.start()
    while caller.is_alive():
        generations.add((int(state[32]), int(state[48])))  # The launch, and its finished tasks.
    assert len(generations) > 3


def test_idle_workers_sleep_and_the_process_exits_cleanly():
    done = run_python("""
        import time, numpy as np, staged
        f = staged.compile(lambda x: x + 1, target=staged.Target.cpu(threads=3))
        pools = staged.runtime.cpu.pool._pools
        x = np.zeros(1_000_000, np.float32)
        f(x)
        while not all(bell.locked() for bell in pools[3]._bells):
            time.sleep(0.01)
        print(int(f(x).sum()))
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "1000000\n", "")


@on_linux
def test_importing_loads_neither_llvm_nor_vulkan_nor_jax():
    done = run_python("""
        import sys, staged
        maps = open("/proc/self/maps").read()
        print(sorted({"jax", "torch", "llvmlite"} & set(sys.modules)), "vulkan" in maps)
    """)
    assert done.stdout == "[] False\n", done.stderr


def test_the_memory_of_a_large_result_is_reused_only_once_no_view_of_it_is_left():
    f, x = staged.compile(lambda x, n: x + n), np.zeros((3, 1 << 20), np.float32)
    first = f(x, 1.0)
    address, view = first.ctypes.data, first[1:].T[5]
    del first
    assert f(x, 2.0).ctypes.data != address and (view == 1).all()
    del view
    result = f(x, 3.0)
    assert result.ctypes.data == address and result.flags.writeable and (result == 3).all()


def test_dropped_code_leaves_no_memory_behind():
    done = run_python("""
        import psutil, staged
        from staged.runtime.cpu.jit import Library
        from staged.targets import machine_code
        target = staged.Target.cpu()
        code = machine_code.object_file("define void @f() { ret void }", target)

        def resident_after(count):
            for _ in range(count):
                Library(code, ["f"], target)
            return psutil.Process().memory_info().rss

        before = resident_after(50)
        print((resident_after(500) - before) // 500)
    """)
    assert int(done.stdout) < 2000, done.stderr
