"""Targets: frozen descriptions of what code is generated for."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from staged import host
from staged.errors import TargetError
from staged.ir.dtypes import DType
from staged.vulkan_profile import VulkanProfile, checked_mask


@dataclass(frozen=True)
class Target:
    """Where a compiled function runs. Make one with `Target.cpu`, `.vulkan` or `.hexagon`."""

    @staticmethod
    def cpu(
        *, features: str | None = None, threads: int | None = None, link_params: bool = False
    ) -> Target:
        """This machine's processor.

        `features` limits the instructions to "avx512", "avx2", "baseline" (SSE2) or "neon"; the
        default is all that the machine has. `threads` defaults to `STAGED_NUM_THREADS`, or else
        to the processors that this process may use. `link_params` puts frozen weights in the
        code's read-only data, where otherwise they are passed to it.
        """
        _check_flags(link_params=link_params)
        if features is not None and features not in tuple(_LEVELS):
            choices = ", ".join(map(repr, _LEVELS))
            raise TargetError(f"unknown CPU features {features!r}", f"The choices are {choices}.")
        if threads is not None and (
            not isinstance(threads, int) or not 1 <= threads <= host.MOST_THREADS
        ):
            raise TargetError(
                f"threads={threads!r} is not an integer from 1 to {host.MOST_THREADS}"
            )
        architecture, model, flags = host.processor() if features is None else _LEVELS[features]
        vector_bytes = 64 if "avx512bw" in flags else 32 if "avx2" in flags else 16
        return CpuTarget(
            architecture,
            model,
            flags,
            vector_bytes,
            32 if vector_bytes == 64 or architecture == "aarch64" else 16,
            *host.cache_sizes(),
            threads or host.default_threads(),
            link_params,
            (features, threads),
        )

    @staticmethod
    def vulkan(
        device: int | str | None = None,
        *,
        profile: str | None = None,
        staging: bool = False,
        tune: bool = False,
        **limits: int,
    ) -> Target:
        """A Vulkan device, by its index in `staged.devices()` or by a part of its name.

        The default is the best: discrete before integrated before software. `profile` ("desktop",
        "mobile" or "minimum") and `limits` make the code keep to less than the device offers.
        `staging` copies through host memory even where the device shares it. `tune` times a few
        schedules for each product, and remembers the fastest for this device and driver.
        """
        is_index = type(device) is int and device >= 0
        if device is not None and not is_index and not (isinstance(device, str) and device):
            raise TargetError(
                f"device={device!r} is neither an index nor a name",
                "`python -m staged devices` lists them.",
            )
        _check_flags(staging=staging, tune=tune)
        return VulkanTarget(device or 0, checked_mask(profile, limits), staging, tune)

    @staticmethod
    def hexagon(arch: str = "v68", *, hvx: bool | str = True, link_params: bool = True) -> Target:
        """Qualcomm's DSP: "v68", "v69" or "v73". A call runs under `qemu-hexagon`.

        `hvx` is the vector unit's arithmetic: "qfloat", which every such chip has and True stands
        for; "ieee", which is optional; or False, for no vectors. `link_params` puts frozen weights
        in the code's read-only data, where otherwise they are passed to it.
        """
        _check_flags(link_params=link_params)
        if not isinstance(arch, str) or arch not in _HEXAGONS:
            choices = ", ".join(map(repr, _HEXAGONS))
            raise TargetError(f"unknown Hexagon arch {arch!r}", f"The choices are {choices}.")
        if not isinstance(hvx, bool | str) or hvx not in (True, False, "qfloat", "ieee"):
            raise TargetError(
                f"unknown hvx={hvx!r}", "The choices are True, False, 'qfloat' and 'ieee'."
            )
        return HexagonTarget(arch, "qfloat" if hvx is True else hvx or None, link_params)


def _check_flags(**flags: Any) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TargetError(f"{name}={flag!r} is neither True nor False")


_HEXAGONS = ("v68", "v69", "v73")
_AVX2 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "sse4.1", "sse4.2")
_LEVELS = {
    "avx512": ("x86_64", "x86-64-v4", (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")),
    "avx2": ("x86_64", "x86-64-v3", _AVX2),
    "baseline": ("x86_64", "x86-64", ()),
    "neon": ("aarch64", "generic", ("neon",)),
}


class Tile(NamedTuple):
    """The largest register tile, and how many steps of depth its loop takes at once."""

    rows: int
    vectors: int
    unroll: int


@dataclass(frozen=True, repr=False)
class CpuTarget(Target):
    architecture: str
    #: LLVM's names for the processor and for its features.
    model: str
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    l1_bytes: int
    l2_bytes: int
    threads: int
    link_params: bool
    #: The features and the threads as they were asked for, where None is "whatever there is".
    options: tuple[str | None, int | None] = field(compare=False)

    #: In multiply-adds.
    largest_task = sys.maxsize
    prefetches = True

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def tile(self, dtype: DType) -> Tile:
        return Tile(8, self.registers // 8, 4)

    @property
    def has_fma(self) -> bool:
        return self.architecture == "aarch64" or "fma" in self.features

    @property
    def multiplies_bfloat16(self) -> bool:
        return "avx512bf16" in self.features and self.vector_bytes == 64

    @property
    def converts_float16(self) -> bool:
        return self.architecture == "aarch64" or "f16c" in self.features

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickled, it is for the machine that it has landed on."""
        features, threads = self.options
        return partial(
            Target.cpu, features=features, threads=threads, link_params=self.link_params
        ), ()

    def __repr__(self) -> str:
        return f"cpu ({self.model}, {8 * self.vector_bytes}-bit vectors, {self.threads} threads)"


class HvxFloats(enum.Enum):
    """Where the arithmetic of float vectors is done."""

    HVX = "{}"
    SCALAR = "integers only, as the emulator has no {}"
    #: To check the vector code where HVX float cannot run.
    SCALARISED = "{} lane by lane"


@dataclass(frozen=True, repr=False)
class HexagonTarget(Target):
    arch: str
    hvx: str | None
    link_params: bool
    floats: HvxFloats = HvxFloats.HVX

    architecture = "hexagon"
    vector_bytes, registers, l1_bytes, l2_bytes, threads = 128, 32, 32 << 10, 1 << 20, 1
    #: Some seconds under the emulator, whose worker shows a sign of life after each task.
    largest_task = 2**25
    prefetches = multiplies_bfloat16 = False
    has_fma = True

    def lanes(self, dtype: DType) -> int:
        is_scalar = dtype.kind == "f" and self.floats is HvxFloats.SCALAR
        return 32 if self.hvx and dtype.itemsize == 4 and not is_scalar else 1

    def tile(self, dtype: DType) -> Tile:
        """Scalar sums share their registers with addresses. LLVM spills a larger HVX tile."""
        return Tile(4, 4, 8) if self.lanes(dtype) == 1 else Tile(4, 2, 4)

    @property
    def model(self) -> str:
        return f"hexagon{self.arch}"

    @property
    def features(self) -> tuple[str, ...]:
        floats = {"qfloat": ["hvx-qfloat"], "ieee": ["hvx-ieee-fp"]}[self.hvx or "qfloat"]
        floats = floats if self.floats is HvxFloats.HVX else []
        return (f"hvx{self.arch}", "hvx-length128b", *floats) if self.hvx else ()

    def __repr__(self) -> str:
        vectors = f"HVX: {self.floats.value.format(self.hvx)}" if self.hvx else "no HVX"
        return f"hexagon ({self.arch}, {vectors})"


#: They share their schedules, and are compiled by LLVM.
SimdTarget: TypeAlias = CpuTarget | HexagonTarget


@dataclass(frozen=True, repr=False)
class VulkanTarget(Target):
    device: int | str
    mask: tuple[tuple[str, Any], ...]
    staging: bool
    tune: bool
    #: The device's, masked. None until lowering, which asks the device.
    profile: VulkanProfile | None = None

    def on(self, offered: VulkanProfile) -> VulkanTarget:
        return replace(self, profile=offered.masked(dict(self.mask)))

    def __reduce__(self) -> tuple[Any, ...]:
        return VulkanTarget, (self.device, self.mask, self.staging, self.tune)

    def __repr__(self) -> str:
        name = self.profile.name if self.profile else self.device
        return f"vulkan ({name})" if name else "vulkan"


_NAMED: dict[str, Callable[[], Target]] = {
    "cpu": Target.cpu,
    "vulkan": Target.vulkan,
    "hexagon": Target.hexagon,
}


def check_target(target: Any) -> None:
    is_name = isinstance(target, str) and target in _NAMED
    if not is_name and not isinstance(target, CpuTarget | VulkanTarget | HexagonTarget):
        raise TargetError(
            f"unknown target {target!r}",
            "The choices are 'cpu', 'vulkan' and 'hexagon', or Target.cpu(...) and its kin.",
        )


def as_target(target: str | Target) -> Target:
    check_target(target)
    return target if isinstance(target, Target) else _NAMED[target]()
