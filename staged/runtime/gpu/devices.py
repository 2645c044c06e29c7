"""Finds the device that a target names, and says why one can no longer be used."""

from __future__ import annotations

from collections.abc import Sequence

from staged.errors import DeviceError

MOBILE_VENDORS = {0x13B5: "Arm", 0x5143: "Qualcomm", 0x1010: "Imagination", 0x14E4: "Broadcom"}


def chosen(api: str, names: Sequence[str], choice: int | str) -> int:
    """The position of the device of this index, or of the first whose name holds `choice`."""
    for index, name in enumerate(names):
        if choice == index or (isinstance(choice, str) and choice.lower() in name.lower()):
            return index
    listed = "; ".join(f"{at}: {name}" for at, name in enumerate(names))
    raise DeviceError(f"there is no {api} device {choice!r}", f"The devices are {listed}.")


def forked(api: str) -> DeviceError:
    return DeviceError(
        f"{api} was started before this process was forked, and does not survive a fork",
        "Start processes with multiprocessing's 'spawn' method.",
    )


def lost(api: str, name: str) -> DeviceError:
    return DeviceError(
        f"the {api} device {name} was lost",
        "A driver does this after a fault or a hang in any program on the device. The next "
        "call opens the device again and uploads its weights. DeviceArrays on it are gone.",
    )
