"""A Hexagon program running under `qemu-hexagon`, and what that emulator can execute."""

from __future__ import annotations

import functools
import math
import os
import re
import select
import shutil
import subprocess
import tempfile
import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path

import numpy as np

from staged.errors import DeviceError, TargetError
from staged.ir.dtypes import NDArray
from staged.support.processes import Child
from staged.targets import machine_code
from staged.targets.linking.tools import HOW_TO_INSTALL, link, linker, with_hexagon_helpers
from staged.targets.target import HexagonTarget, HvxFloats

_TIMEOUT = "STAGED_HEXAGON_TIMEOUT"
_PROBE = """
@data = global <32 x float> splat (float 1.5), align 128
declare void @send(ptr, i32)
declare void @receive(ptr, i32)
define void @_start() nounwind {
  %x = load volatile <32 x float>, ptr @data
  %square = fmul <32 x float> %x, %x
  %sum = fadd <32 x float> %square, %x
  store volatile <32 x float> %sum, ptr @data
  call void @send(ptr @data, i32 128)
  call void @receive(ptr @data, i32 1)
  unreachable
}
"""


class Crashed(DeviceError):
    """The emulator ended by itself."""


def _timeout() -> float:
    setting = os.environ.get(_TIMEOUT, "").strip() or "120"
    try:
        seconds = float(setting)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise TargetError(f"{_TIMEOUT}={setting} is not a positive number of seconds")
    return seconds


def _qemu() -> str:
    found = shutil.which("qemu-hexagon") or shutil.which("qemu-hexagon-static")
    if found is None:
        raise DeviceError(
            "a call to Hexagon code needs the emulator qemu-hexagon, which is not on the PATH",
            f"{HOW_TO_INSTALL} Lowering and exporting an object need no emulator.",
        )
    return os.path.abspath(found)


@functools.cache
def _model(qemu: str, arch: str) -> str:
    """QEMU 7.2 lists no models and has only v67, which runs all that is emitted but HVX float."""
    try:
        listed = subprocess.run(
            [qemu, "-cpu", "help"], capture_output=True, timeout=min(_timeout(), 10), check=False
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        listed = b""
    return arch if re.search(rf"\b{arch}\b".encode(), listed) else "v67"


@functools.cache
def _support(arch: str) -> bytes:
    text = with_hexagon_helpers(resources.files(__package__).joinpath("system.ll").read_text())
    return machine_code.support_code(text, HexagonTarget(arch, None, link_params=False))


class Emulator:
    """One program under QEMU. A wait fails once the program has made no progress for too long."""

    def __init__(self, objects: Sequence[bytes], arch: str) -> None:
        qemu, self._unread = _qemu(), bytearray()
        self.note_progress()
        # The working folder also takes the core file of a crash.
        self._folder = tempfile.TemporaryDirectory(prefix="staged-", ignore_cleanup_errors=True)
        program = Path(self._folder.name, "worker")
        link([*objects, _support(arch)], ["-static", "-e", "_start"], program)
        try:
            child = Child([qemu, "-cpu", _model(qemu, arch), str(program)], cwd=self._folder.name)
        except OSError as error:
            raise DeviceError(f"{qemu} could not be run: {error}", HOW_TO_INSTALL) from None
        self.child, self.stop = child, weakref.finalize(self, child.stop)
        os.set_blocking(child.input.fileno(), False)
        self.note_progress()

    def note_progress(self) -> None:
        self._deadline = time.monotonic() + _timeout()

    def _wait(self, stream: int, event: int) -> None:
        poll = select.poll()
        poll.register(stream, event)
        while (left := self._deadline - time.monotonic()) > 0:
            if poll.poll(1000 * min(left, 60)):
                return
        self.stop()
        raise DeviceError(
            f"the Hexagon emulator made no sure progress for {_timeout():g} s, and was stopped",
            f"It hung, or a while_loop did not end. If that is just slow, raise {_TIMEOUT}.",
        )

    def _crashed(self) -> Crashed:
        hint = "Nothing is lost: the next call starts it again."
        return Crashed(f"the Hexagon emulator {self.child.stop(patience=5)}", hint)

    def send(self, data: NDArray) -> None:
        left, stream = data.data, self.child.input.fileno()
        while left:
            self._wait(stream, select.POLLOUT)
            try:
                left = left[os.write(stream, left) :]
            except BrokenPipeError:
                raise self._crashed() from None
            self.note_progress()

    def receive(self, count: int) -> bytearray:
        stream = self.child.output.fileno()
        while len(self._unread) < count:
            self._wait(stream, select.POLLIN)
            if not (data := os.read(stream, 1 << 16)):
                raise self._crashed()
            self._unread += data
            self._folder.cleanup()  # The program has started, so its file is needed no more.
        wanted = self._unread[:count]
        del self._unread[:count]
        return wanted


@functools.cache
def _executes_floats(qemu: str, target: HexagonTarget) -> bool:
    emulator = Emulator([machine_code.support_code(_PROBE, target)], target.arch)
    try:
        return bool(np.allclose(np.frombuffer(emulator.receive(128), np.float32), 3.75))
    except Crashed:
        return False
    finally:
        emulator.stop()


def installed_emulator() -> str | None:
    """The path of qemu-hexagon. None if that or the linker is missing."""
    try:
        linker()
        return _qemu()
    except DeviceError:  # Only a call needs them, and it will say so.
        return None


def as_emulated(target: HexagonTarget) -> HexagonTarget:
    """The target whose code a call runs: with scalar floats, unless the emulator has HVX's."""
    if not (target.hvx and target.floats is HvxFloats.HVX):
        return target
    qemu = installed_emulator()
    if qemu and _executes_floats(qemu, replace(target, link_params=False)):
        return target
    return replace(target, floats=HvxFloats.SCALAR)
