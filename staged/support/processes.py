"""A helper process that is spoken to through its standard streams."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from typing import IO

_SHOWN_BYTES = 1500


class Child:
    """A helper process, shielded from Ctrl-C. Its program must exit when its input is closed."""

    def __init__(self, command: Sequence[str], cwd: str | None = None, **environment: str) -> None:
        self._owner = os.getpid()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            cwd=cwd,
            env={**os.environ, **environment},
            start_new_session=True,
            creationflags=getattr(
                subprocess, "CREATE_NEW_PROCESS_GROUP", 0
            ),  # The same, on Windows.
        )
        assert self._process.stdin and self._process.stdout
        self.input: IO[bytes] = self._process.stdin
        self.output: IO[bytes] = self._process.stdout
        self.pid = self._process.pid

    @property
    def is_running(self) -> bool:
        """False after a fork too, since the helper then belongs to the parent."""
        return os.getpid() == self._owner and self._process.poll() is None

    def send(self, data: bytes) -> None:
        self.input.write(data)
        self.input.flush()

    def stop(self, patience: float = 0) -> str:
        """Waits `patience` seconds for it to end, kills it, and returns how it ended in words."""
        if os.getpid() != self._owner or self._errors.closed:
            return "is gone"
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        self._process.kill()
        code = self._process.wait()
        self._errors.seek(0)
        said = self._errors.read(_SHOWN_BYTES).decode(errors="replace").strip()
        for stream in (self.input, self.output, self._errors):
            with contextlib.suppress(OSError):
                stream.close()
        ending = (
            f"exited with {code}" if code >= 0 else f"was ended by {signal.Signals(-code).name}"
        )
        return f"{ending}: {said}" if said else ending
