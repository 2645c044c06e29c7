"""Finds the chosen device and describes it. It runs in the worker, as a driver can crash here."""

import numpy as np

from staged.jit.platforms import PLATFORMS
from staged.runtime.gpu.devices import chosen


def describe(trial, choice):
    trial.step("listing the devices")
    platform = trial.target.platform
    devices = list(PLATFORMS[platform].devices())  # No other driver is loaded, nor llvmlite.
    if not devices:  # This raises a DeviceError that says if it is the loader or a driver.
        trial.compile(lambda x: x + 1)(np.float32([1]))
    device = devices.pop(chosen(platform, [device.name for device in devices], choice))
    trial.note({key: getattr(device, key) for key in ("name", "kind", "driver", "limits")})
    trial.note({"others": [other.name for other in devices]})
