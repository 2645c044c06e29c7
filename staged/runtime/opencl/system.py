"""Finds OpenCL's devices, and asks each what it offers."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from dataclasses import replace
from typing import Any, NamedTuple

from staged.errors import DeviceError
from staged.runtime.gpu.devices import MOBILE_VENDORS, chosen
from staged.support.extras import optional_import
from staged.support.locks import delays_fork, freed_by_fork
from staged.targets.gpu_profile import OPENCL, GpuProfile, Style

_HOW_TO_INSTALL = (
    "Install your GPU vendor's driver. On Debian or Ubuntu, `sudo apt-get install pocl-opencl-icd` "
    "adds PoCL, which needs no GPU. Or use target='cpu'."
)
_KINDS = "discrete", "integrated", "other", "software"
#: Of a kernel's parameters: the bytes for a buffer with its offset, and those kept for its sizes.
_BUFFER_BYTES, _SIZES_SHARE = 16, 0.5


class PhysicalDevice(NamedTuple):
    """A device that a platform lists, and the process in which it did so."""

    handle: Any
    kind: str
    profile: GpuProfile
    process: int


_found: list[PhysicalDevice] = []
_lock = freed_by_fork(threading.Lock())


def api() -> Any:
    return optional_import("pyopencl", "opencl", DeviceError)


def physical_devices() -> list[PhysicalDevice]:
    """Those that can compile OpenCL C 1.2, the best first."""
    with _lock, delays_fork:
        if not _found:
            cl, handles = api(), list[Any]()
            with contextlib.suppress(cl.Error):  # The loader's way to say that there is none.
                for platform in cl.get_platforms():
                    with contextlib.suppress(cl.Error):
                        handles += filter(_is_usable, platform.get_devices())
            _found.extend(sorted(map(_described, handles), key=lambda x: _KINDS.index(x.kind)))
        return _found


def find_device(choice: int | str) -> PhysicalDevice:
    if not (devices := physical_devices()):
        raise DeviceError(
            "no OpenCL platform was found with a device for OpenCL 1.2", _HOW_TO_INSTALL
        )
    return devices[chosen("OpenCL", [device.profile.name for device in devices], choice)]


def _is_usable(device: Any) -> bool:
    is_old = re.match(r"OpenCL 1\.[01]\b", device.version)
    # The embedded profile makes these optional.
    floats = api().device_fp_config.INF_NAN | api().device_fp_config.ROUND_TO_NEAREST
    is_ready = device.available and device.compiler_available and device.endian_little
    return not is_old and is_ready and device.single_fp_config & floats == floats


def _described(device: Any) -> PhysicalDevice:
    cl, extensions = api(), device.extensions.split()
    kind, style = "other", Style.MOBILE if device.vendor_id in MOBILE_VENDORS else Style.DESKTOP
    if device.type & cl.device_type.CPU:
        kind, style = "software", Style.SOFTWARE
    elif device.type & cl.device_type.GPU:
        kind = "integrated" if device.host_unified_memory else "discrete"
    exact = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    profile = replace(
        OPENCL,
        name=device.name.strip(),
        driver=f"{device.platform.name} {device.driver_version}".strip(),
        style=style,
        # A processor runs a workgroup's members in turn, so a small loop is best left to one.
        subgroup_size=1 if kind == "software" else OPENCL.subgroup_size,
        int64=device.profile == "FULL_PROFILE" or "cles_khr_int64" in extensions,
        float64="cl_khr_fp64" in extensions,
        exact_quotients=bool(device.single_fp_config & exact),
        bindings=int(device.max_parameter_size * (1 - _SIZES_SHARE)) // _BUFFER_BYTES,
        binding_bytes=device.max_mem_alloc_size,
        offset_alignment=device.mem_base_addr_align // 8,
        shared_bytes=device.local_mem_size,
        workgroup_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
    )
    return PhysicalDevice(device, kind, profile, os.getpid())
