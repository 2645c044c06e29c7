"""Finds the chosen device and describes it. It runs in the worker, as a driver can crash here."""

import numpy as np

from staged.jit.platforms import PLATFORMS


def describe(trial, choice):
    trial.step("listing the devices")
    platform = trial.target.platform
    devices = list(PLATFORMS[platform].devices())  # No other driver is loaded, nor llvmlite.
    for index, device in enumerate(devices):
        if choice == index or (isinstance(choice, str) and choice.lower() in device.name.lower()):
            trial.note({key: getattr(device, key) for key in ("name", "kind", "driver", "limits")})
            trial.note({"others": [other.name for other in devices if other is not device]})
            return
    if not devices:  # This raises a DeviceError that says if it is the loader or a driver.
        trial.compile(lambda x: x + 1)(np.float32([1]))
    listed = "; ".join(f"{index}: {device.name}" for index, device in enumerate(devices))
    raise LookupError(f"there is no {platform} device {choice!r} among {listed}")
