"""`staged devices`."""

from __future__ import annotations

import textwrap

import staged
from staged.cli.job import platforms_taking
from staged.errors import DeviceError


def describe_devices() -> str:
    lines, found, numbered = [], staged.devices(), platforms_taking("device")
    for index, device in enumerate(found):
        number = [earlier.platform for earlier in found[:index]].count(device.platform)
        choice = f"{device.platform} {number}" if device.platform in numbered else device.platform
        limits = ", ".join(f"{name}={value}" for name, value in device.limits.items())
        lines.append(f"{choice}: {device.name} ({device.kind}; {device.driver})")
        lines += textwrap.wrap(limits, 96, initial_indent="  ", subsequent_indent="  ")
    for name in sorted(set(numbered) - {device.platform for device in found}):
        try:  # The list does not say why there is none, but a call does.
            staged.compile(lambda: 0, target=name)()
        except DeviceError as error:
            lines.append(f"{name}: {error}")
    return "\n".join(lines)
