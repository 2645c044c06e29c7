"""`staged devices`."""

from __future__ import annotations

import textwrap

import staged
from staged.errors import DeviceError


def describe_devices() -> str:
    lines, found = [], staged.devices()
    for index, device in enumerate(found):
        choice = f"vulkan {index}" if device.platform == "vulkan" else device.platform
        limits = ", ".join(f"{name}={value}" for name, value in device.limits.items())
        lines.append(f"{choice}: {device.name} ({device.kind}; {device.driver})")
        lines += textwrap.wrap(limits, 96, initial_indent="  ", subsequent_indent="  ")
    if found[0].platform != "vulkan":
        try:  # The list does not say why there is none, but a call does.
            staged.compile(lambda: 0, target="vulkan")()
        except DeviceError as error:
            lines.append(f"vulkan: {error}")
    return "\n".join(lines)
