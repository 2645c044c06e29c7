"""`pytest --cpu`: the tests that need only Python and pip's packages, on any system.

Without the option, a driver, an emulator or a compiler that is missing fails a test.
"""

import pytest

from staged import Target
from staged.errors import DeviceError
from staged.jit.platforms import PLATFORMS
from staged.runtime.hexagon.emulator import Emulator
from staged.runtime.opencl import system as opencl
from staged.runtime.vulkan import system
from staged.targets.linking import tools

_OTHER_TARGETS = PLATFORMS.keys() - {"cpu"}
is_chosen = False


def needs(what):
    """Says that the rest of a test needs a program or a driver from outside Python."""
    if is_chosen:
        pytest.skip(f"--cpu leaves out what needs {what}")


def choose():
    """A test that turns out to need another target stops there, whatever this machine has."""
    global is_chosen
    is_chosen, find_linker = True, tools.linker

    def linker():
        try:
            return find_linker()
        except DeviceError:
            return needs("ld.lld")

    tools.linker = linker
    system.start = lambda *_: needs("Vulkan")
    opencl.physical_devices = lambda: needs("OpenCL")
    Emulator.__init__ = lambda *_: needs("Hexagon's emulator")


def among(*platforms):
    """Those that are being tested, for a program that runs in another process."""
    return [name for name in platforms if not (is_chosen and name in _OTHER_TARGETS)]


def names_another_target(text):
    return any(name in text for name in (*_OTHER_TARGETS, "gpu"))


def is_left_out(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    platforms = {value.platform for value in values if isinstance(value, Target)}
    return bool(platforms & _OTHER_TARGETS) or names_another_target(item.nodeid)
