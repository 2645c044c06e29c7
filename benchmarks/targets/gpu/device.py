"""Finds the chosen device and describes it. It runs in the worker, as a driver can crash here."""

import numpy as np

import staged


def describe(trial, choice):
    trial.step("listing the devices")
    platform = trial.target.platform
    try:
        devices = [device for device in staged.devices() if device.platform == platform]
    except ImportError:  # The list includes the CPU, which only llvmlite can describe.
        trial.note({"name": _name_by_calling(trial), "kind": "unknown", "driver": "unknown"})
        return
    for index, device in enumerate(devices):
        if choice == index or (isinstance(choice, str) and choice.lower() in device.name.lower()):
            trial.note({key: getattr(device, key) for key in ("name", "kind", "driver", "limits")})
            trial.note({"others": [other.name for other in devices if other is not device]})
            return
    if not devices:
        _name_by_calling(trial)  # Raises a DeviceError that says if it is the loader or a driver.
    listed = "; ".join(f"{index}: {device.name}" for index, device in enumerate(devices))
    raise LookupError(f"there is no {platform} device {choice!r} among {listed}")


def _name_by_calling(trial):
    f, x = trial.compile(lambda x: x + 1), np.float32([1])
    f(x)
    return str(f.lower(x).target)
