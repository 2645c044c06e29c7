"""The thread pool. Workers are Python threads that spend their waking time in `pool.ll`."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import threading
from importlib import resources

import numpy as np

from staged.ir.dtypes import NDArray
from staged.runtime.cpu.jit import Library
from staged.runtime.host_memory import aligned_bytes
from staged.support import host
from staged.support.host import windows
from staged.support.internals import offset_within
from staged.support.locks import freed_by_fork
from staged.targets import machine_code
from staged.targets.target import Target

# How often an idle worker spins before it sleeps: some hundred microseconds, which keeps it
# awake between the calls of a loop.
_PATIENCE = 8192
# In words: the size of pool.ll's %Line, and the positions of the fields of its %Pool.
_LINE = 16
_THREADS, _YIELD, _CLOSING, _RANGES = 0, 1, 4, 4 * _LINE


def source(architecture: str) -> str:
    files, array = resources.files(__package__), np.zeros(1)
    text = "".join(files.joinpath(f"{name}.ll").read_text() for name in ("pool", architecture))
    text = text.replace("TUPLE_ITEMS", str(offset_within((array,), id(array))))
    return text.replace("ARRAY_DATA", str(offset_within(array, array.ctypes.data)))


class _Native:
    """pool.ll, compiled and linked into this process once."""

    def __init__(self) -> None:
        target = Target.cpu(threads=1)
        code = machine_code.support_code(source(target.architecture), target)
        self._library = Library(code, ["run", "serve"], target)
        pointer, word = ctypes.c_void_p, ctypes.c_int64
        self.run = ctypes.CFUNCTYPE(word, pointer, pointer, ctypes.py_object, word, word)(
            self._library.address("run")
        )
        self.serve = ctypes.CFUNCTYPE(None, pointer, word, word)(self._library.address("serve"))


_native = functools.cache(_Native)


def _yield_address() -> int:
    is_windows = host.SYSTEM == "windows"
    function = windows.kernel32().SwitchToThread if is_windows else ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _Pool:
    """`threads - 1` workers. The calling thread takes tasks too."""

    def __init__(self, threads: int) -> None:
        self._native = _native()
        self._state = aligned_bytes(8 * (_RANGES + threads * _LINE)).view(np.int64)
        self._state[:] = 0
        self._state[_THREADS], self._state[_YIELD] = threads, _yield_address()
        self._address = self._state.ctypes.data
        # A worker sleeps by acquiring its bell, and is woken by its release.
        self._bells = [threading.Lock() for _ in range(threads - 1)]
        self._workers: list[threading.Thread] = []
        for number, bell in enumerate(self._bells, 1):
            worker = threading.Thread(
                target=self._serve, args=(number, bell), name=f"staged-{number}", daemon=True
            )
            try:
                worker.start()
            except RuntimeError:  # Out of threads: the others take this one's tasks.
                break
            self._workers.append(worker)

    def _serve(self, number: int, bell: threading.Lock) -> None:
        while bell.acquire() and not self._state[_CLOSING]:
            self._native.serve(self._address, number, _PATIENCE)

    def _wake(self) -> None:
        for bell in self._bells:
            if bell.locked():
                with contextlib.suppress(RuntimeError):  # Another caller has just rung it.
                    bell.release()

    def run(self, call: int, arrays: tuple[NDArray, ...]) -> None:
        """A call that finds the workers busy runs alone, as the cores are busy too."""
        pool, step = self._address if self._bells else None, 0
        while True:
            if pool:
                self._wake()
            if not (step := self._native.run(pool, call, arrays, len(arrays), step)):
                return

    def stop(self) -> None:
        """No worker may be in generated code when the interpreter unloads it."""
        self._state[_CLOSING] = 1
        self._wake()
        for worker in self._workers:
            worker.join()


_pools: dict[int, _Pool] = {}
_creating = freed_by_fork(threading.Lock())


def run(call: int, arrays: tuple[NDArray, ...], threads: int) -> None:
    """Runs the %Call at this address without the GIL, with `arrays` as its first bases."""
    pool = _pools.get(threads)
    if pool is None:
        with _creating:
            if threads not in _pools:
                _pools[threads] = _Pool(threads)
            pool = _pools[threads]
    pool.run(call, arrays)


@atexit.register
def _stop_pools() -> None:
    for pool in list(_pools.values()):
        pool.stop()


def _forget_pools() -> None:
    """A forked child has none of its parent's workers."""
    _pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pools)
