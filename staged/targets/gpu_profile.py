"""What a GPU offers to generated code, and the masks that take some of it away."""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from staged.errors import TargetError, check_choice

#: The optional features, with Vulkan's names for them.
FEATURES = {
    "storage_8bit": "storageBuffer8BitAccess",
    "storage_16bit": "storageBuffer16BitAccess",
    "float16_arithmetic": "shaderFloat16",
    "int64": "shaderInt64",
    "float64": "shaderFloat64",
    "float_controls": "shaderSignedZeroInfNanPreserveFloat32",
    "float16_controls": "shaderDenormPreserveFloat16",
    "subgroup_operations": "VK_SUBGROUP_FEATURE_ARITHMETIC_BIT",
    "cooperative_matrices": "cooperativeMatrix",
    "integer_dot_product": "shaderIntegerDotProduct",
}
#: The limits, with the least value that a mask may give each.
LIMITS = {
    "subgroup_size": 1,
    "bindings": 4,
    "binding_bytes": 256,
    "offset_alignment": 1,
    "shared_bytes": 0,
    "workgroup_size": 1,
    "workgroup_count": 1,
}
VULKAN_LIMITS = *FEATURES, *LIMITS
#: The execution modes that are set where a device takes them, each with a width of floats.
#: float32's subnormals are left alone, as keeping them is slow on some GPUs.
FLOAT_MODES = (
    *((mode, n) for mode in ("SignedZeroInfNanPreserve", "RoundingModeRTE") for n in (16, 32, 64)),
    *(("DenormPreserve", bits) for bits in (16, 64)),
)
LAVAPIPE_LOOP_LIMIT = 65535
_POWERS_OF_TWO = {"subgroup_size": 128, "offset_alignment": 256}


class Style(enum.Enum):
    """Which schedules suit a device."""

    DESKTOP = "shared memory is fast, and neighbouring invocations should read neighbouring words"
    MOBILE = "shared memory is no faster than the cache, and registers are few"
    SOFTWARE = "invocations are the lanes of a processor's vectors, and barriers are slow"

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class GpuProfile:
    """A device's features and limits, in Vulkan's terms.

    The defaults, a desktop GPU's, serve where there is none.
    """

    name: str = "no device"
    driver: str = ""
    style: Style = Style.DESKTOP

    storage_8bit: bool = True
    storage_16bit: bool = True
    float16_arithmetic: bool = True
    int64: bool = True
    float64: bool = True
    float_controls: bool = True
    float16_controls: bool = True
    subgroup_operations: bool = True
    cooperative_matrices: bool = True
    integer_dot_product: bool = True

    subgroup_size: int = 32
    bindings: int = 32
    binding_bytes: int = 2**32 - 1
    offset_alignment: int = 64
    shared_bytes: int = 32768
    workgroup_size: int = 1024
    workgroup_count: int = 65535

    #: The execution modes that it takes, each with a width of floats.
    float_modes: tuple[tuple[str, int], ...] = FLOAT_MODES
    #: Whether a shader can demand whole subgroups of `subgroup_size`, and shuffle within them.
    subgroup_shuffles: bool = True
    #: The rows, columns and depth of a cooperative product of float16 into float32.
    matrix_shape: tuple[int, int, int] = (16, 16, 16)
    #: The narrower subgroups that shaders with those products ask for, if the device has any.
    matrix_subgroup_size: int | None = None
    #: Whether a large shader costs seconds to compile, as on software drivers before Vulkan 1.4.
    compiles_slowly: bool = False
    #: After how many iterations the driver silently ends an invocation's loops, if it does.
    loop_iterations: int | None = None
    #: Whether it can round quotients and square roots as IEEE does. Vulkan has no way to ask.
    exact_quotients: bool = False

    def masked(self, mask: Mapping[str, Any]) -> GpuProfile:
        """A mask never grants what the device lacks."""
        changes = dict(mask)
        for name in mask.keys() - {"style", "subgroup_size"}:
            stricter = max if name == "offset_alignment" else min
            changes[name] = stricter(getattr(self, name), mask[name])
        new = replace(self, **changes)
        knows_size = new.subgroup_size == self.subgroup_size <= new.workgroup_size
        has_halves = new.float16_controls and new.float16_arithmetic and new.float_controls
        # A GPU's matrices might flush float16's subnormals. A software driver widens them first.
        is_exact = has_halves or (self.style is Style.SOFTWARE and new.float16_arithmetic)
        return replace(
            new,
            float16_controls=has_halves,
            cooperative_matrices=new.cooperative_matrices and is_exact and knows_size,
            subgroup_shuffles=new.subgroup_shuffles and new.subgroup_operations and knows_size,
        )


#: What an export assumes where there is no GPU to ask.
ANY_GPU = GpuProfile(
    "any GPU",
    storage_8bit=False,
    storage_16bit=False,
    float16_arithmetic=False,
    int64=False,
    float_controls=False,
    integer_dot_product=False,
    bindings=16,
    binding_bytes=2**27,
    shared_bytes=16384,
    workgroup_size=256,
    subgroup_shuffles=False,
    loop_iterations=LAVAPIPE_LOOP_LIMIT,
)
#: What OpenCL 1.2 has on every device. A device adds its limits, and its 64-bit types.
OPENCL = GpuProfile(
    subgroup_operations=False,
    subgroup_shuffles=False,
    cooperative_matrices=False,
    integer_dot_product=False,
    workgroup_size=256,
)
#: Those features and limits that differ between OpenCL's devices, and that a mask may lower.
OPENCL_LIMITS = "int64", "float64", "bindings", "shared_bytes", "workgroup_size"
PROFILES: dict[str, dict[str, Any]] = {
    "desktop": {"style": Style.DESKTOP},
    "mobile": {
        **dict.fromkeys(("storage_8bit", "int64", "float64", "cooperative_matrices"), False),
        "float16_controls": False,
        "style": Style.MOBILE,
        "subgroup_size": 64,
        "bindings": 16,
        "binding_bytes": 2**27,
        "offset_alignment": 256,
        "shared_bytes": 16384,
        "workgroup_size": 256,
        "workgroup_count": 65535,
    },
    # What the specification guarantees.
    "minimum": {
        **dict.fromkeys(FEATURES, False),
        "style": Style.DESKTOP,
        "bindings": 4,
        "binding_bytes": 2**27,
        "offset_alignment": 256,
        "shared_bytes": 16384,
        "workgroup_size": 128,
        "workgroup_count": 65535,
    },
}


def check_flags(**flags: Any) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TargetError(f"{name}={flag!r} is neither True nor False")


def checked_mask(
    api: str, names: Collection[str], profile: Any, limits: Mapping[str, Any]
) -> tuple[tuple[str, Any], ...]:
    """A named profile, with `limits` in place of its own. Only these `names` apply to the API."""
    if profile is not None:
        check_choice(f"{api} profile", profile, PROFILES, TargetError)
    for name, value in limits.items():
        if name not in names:
            choices = ", ".join(names)
            raise TargetError(f"unknown {api} limit {name!r}", f"The choices are {choices}.")
        if name in FEATURES:
            check_flags(**{name: value})
        elif type(value) is not int or value < LIMITS[name]:
            raise TargetError(f"{name}={value!r} is not an integer of at least {LIMITS[name]}")
        elif (most := _POWERS_OF_TWO.get(name)) and most % value:
            raise TargetError(f"{name}={value} is not a power of two up to {most}")
    mask = {**PROFILES.get(profile, {}), **limits}
    return tuple(sorted(pair for pair in mask.items() if pair[0] in ("style", *names)))
