"""Targets: frozen descriptions of what code is generated for."""

from __future__ import annotations

import enum
import sys
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

from staged.errors import TargetError, check_choice
from staged.ir.dtypes import INT32, DType
from staged.support import host
from staged.targets.dots import ByteDot, PairDot
from staged.targets.gpu_profile import (
    OPENCL_LIMITS,
    VULKAN_LIMITS,
    GpuProfile,
    check_flags,
    checked_mask,
)


@dataclass(frozen=True)
class Target:
    """Where a compiled function runs. Make one with `Target.cpu`, `.vulkan` or their kin."""

    #: The name of its row in `staged.jit.platforms`.
    platform: ClassVar[str] = ""

    @staticmethod
    def cpu(
        *,
        features: str | None = None,
        threads: int | None = None,
        link_params: bool = False,
        system: str | None = None,
    ) -> CpuTarget:
        """This machine's processor.

        `features` limits the instructions to "avx512", "avx2", "baseline" (SSE2) or "neon", or to
        one of those with integer dot products: "avx512-vnni", "avx2-vnni", "neon-dotprod" or
        "neon-i8mm". "neon-fp16fml" has dot products and products of float16, and "neon-bf16" has
        all of Arm's. The default is all that the machine has. `threads` defaults to
        `STAGED_NUM_THREADS`, or else to the processors that this process may use. `link_params`
        puts frozen weights in the code's read-only data, where otherwise they are passed to it.

        `system` is "linux", "android", "windows" or "macos", for an export to another system than
        this one. `features` then defaults to "neon" for Android, and "neon-fp16fml" for macOS.
        """
        asked = features, threads, system
        if system is not None:
            check_choice("system", system, SYSTEMS, TargetError)
            if features is None and system != host.SYSTEM:
                features = _ON_EVERY_DEVICE.get(system)
        check_flags(link_params=link_params)
        if features is not None:
            check_choice("CPU features", features, LEVELS, TargetError)
        if threads is not None and (
            not isinstance(threads, int) or not 1 <= threads <= host.MOST_THREADS
        ):
            raise TargetError(
                f"threads={threads!r} is not an integer from 1 to {host.MOST_THREADS}"
            )
        architecture, model, flags = host.processor() if features is None else LEVELS[features]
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
            system or host.SYSTEM,
            asked,
        )

    @staticmethod
    def vulkan(
        device: int | str | None = None,
        *,
        profile: str | None = None,
        staging: bool = False,
        tune: bool = False,
        **limits: int,
    ) -> VulkanTarget:
        """A Vulkan device, by its index in `staged.devices()` or by a part of its name.

        The default is the best: discrete before integrated before software. `profile` ("desktop",
        "mobile" or "minimum") and `limits` make the code keep to less than the device offers.
        `staging` copies through host memory even where the device shares it. `tune` times a few
        schedules for each product, and remembers the fastest for this device and driver.
        """
        check_flags(staging=staging, tune=tune)
        mask = checked_mask("Vulkan", VULKAN_LIMITS, profile, limits)
        return VulkanTarget(_checked_device(device), mask, staging, tune)

    @staticmethod
    def opencl(
        device: int | str | None = None, *, profile: str | None = None, **limits: int
    ) -> OpenClTarget:
        """An OpenCL device, by its index among OpenCL's or by a part of its name.

        The default is the best. `profile` and `limits` are as for `vulkan`, but the limits are only
        int64, float64, bindings, shared_bytes and workgroup_size. A call needs the `opencl` extra.
        """
        mask = checked_mask("OpenCL", OPENCL_LIMITS, profile, limits)
        return OpenClTarget(_checked_device(device), mask)

    @staticmethod
    def hexagon(
        arch: str = "v68", *, hvx: bool | str = True, link_params: bool = True
    ) -> HexagonTarget:
        """Qualcomm's DSP: "v68", "v69" or "v73". A call runs under `qemu-hexagon`.

        `hvx` is the vector unit's arithmetic: "qfloat", which every such chip has and True stands
        for; "ieee", which is optional; or False, for no vectors. `link_params` puts frozen weights
        in the code's read-only data, where otherwise they are passed to it.
        """
        check_flags(link_params=link_params)
        check_choice("Hexagon arch", arch, _HEXAGONS, TargetError)
        if not isinstance(hvx, bool | str) or hvx not in (True, False, "qfloat", "ieee"):
            raise TargetError(
                f"unknown hvx={hvx!r}", "The choices are True, False, 'qfloat' and 'ieee'."
            )
        return HexagonTarget(arch, "qfloat" if hvx is True else hvx or None, link_params)


def _checked_device(device: Any) -> int | str:
    is_index = type(device) is int and device >= 0
    if device is not None and not is_index and not (isinstance(device, str) and device):
        raise TargetError(
            f"device={device!r} is neither an index nor a name",
            "`python -m staged devices` lists them.",
        )
    return device or 0


_HEXAGONS = ("v68", "v69", "v73")
_AVX2 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "sse4.1", "sse4.2")
_AVX512 = *_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"
LEVELS = {
    "avx512": ("x86_64", "x86-64-v4", _AVX512),
    "avx512-vnni": ("x86_64", "x86-64-v4", (*_AVX512, "avx512vnni")),
    "avx2": ("x86_64", "x86-64-v3", _AVX2),
    "avx2-vnni": ("x86_64", "x86-64-v3", (*_AVX2, "avxvnni")),
    "baseline": ("x86_64", "x86-64", ()),
    "neon": ("aarch64", "generic", ("neon",)),
    "neon-dotprod": ("aarch64", "generic", ("neon", "dotprod")),
    "neon-i8mm": ("aarch64", "generic", ("neon", "dotprod", "i8mm")),
    "neon-fp16fml": ("aarch64", "generic", ("neon", "dotprod", "fp16fml")),
    "neon-bf16": ("aarch64", "generic", ("neon", "dotprod", "i8mm", "fp16fml", "bf16")),
}
SYSTEMS = "linux", "android", "windows", "macos"
_ON_EVERY_DEVICE = {"android": "neon", "macos": "neon-fp16fml"}


class Tile(NamedTuple):
    """The largest register tile, and how many steps of depth its loop takes at once."""

    rows: int
    vectors: int
    unroll: int


@dataclass(frozen=True, repr=False)
class CpuTarget(Target):
    """An x86-64 or AArch64 processor, with what the schedules need to know of it."""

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
    system: str
    #: The features, threads and system as they were asked for, where None is "whatever there is".
    options: tuple[str | None, int | None, str | None] = field(compare=False)
    #: Whether the code is for a linker, and not for this process.
    is_exported: bool = False

    platform = "cpu"
    disabled_features = llvm_passes = ()
    #: The most multiply-adds that one task may have.
    largest_task = sys.maxsize
    prefetches = True

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def tile(self, dtype: DType) -> Tile:
        return Tile(8, self.registers // 8, 4)

    @property
    def word_tile(self) -> Tile:
        return self.tile(INT32)

    def byte_dot(self, bits: int) -> ByteDot:
        """The best instruction for a right operand of this many bits."""
        has = set(self.features).__contains__
        if self.architecture == "aarch64":
            is_vector = has("dotprod") and self.vector_bytes == 16
            return (ByteDot.SMMLA if has("i8mm") else ByteDot.SDOT) if is_vector else ByteDot.PLAIN
        if self.vector_bytes > (64 if has("avx512bw") else 32 if has("avx2") else 16):
            return ByteDot.PLAIN
        if has("avx512vnni") or (has("avxvnni") and self.vector_bytes < 64):
            return ByteDot.VNNI
        return ByteDot.NIBBLES if bits == 4 and has("avx2") else ByteDot.HALVES

    @property
    def has_fma(self) -> bool:
        return self.architecture == "aarch64" or "fma" in self.features

    def pair_dot(self, dtype: str) -> PairDot | None:
        """The instruction for products of the narrow float of this name, if there is one."""
        wanted = [(dtype, feature, self.vector_bytes) for feature in self.features]
        return next((dot for dot in PairDot if dot.value in wanted), None)

    @property
    def has_matrices(self) -> bool:
        """Whether it multiplies bfloat16 in matrix registers, which Intel calls AMX."""
        return "amx-bf16" in self.features and self.pair_dot("bfloat16") is not None

    def without_matrices(self) -> CpuTarget:
        return replace(self, features=tuple(f for f in self.features if not f.startswith("amx")))

    def for_export(self) -> CpuTarget:
        """AMX kills a program that has not asked for it."""
        return replace(self.without_matrices(), is_exported=True)

    @property
    def converts_float16(self) -> bool:
        return self.architecture == "aarch64" or "f16c" in self.features

    @property
    def widening_delays_products(self) -> bool:
        """AMD's processors convert on other units than those that multiply."""
        return not self.model.startswith("znver")

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickled, it is for the machine that it has landed on."""
        asked: dict[str, Any] = dict(
            zip(("features", "threads", "system"), self.options, strict=True)
        )
        return partial(Target.cpu, **asked, link_params=self.link_params), ()

    def __repr__(self) -> str:
        vectors, other = 8 * self.vector_bytes, f", {self.system}" * (self.system != host.SYSTEM)
        return f"cpu ({self.model}, {vectors}-bit vectors, {self.threads} threads{other})"


class HvxFloats(enum.Enum):
    """Where the arithmetic of float vectors is done."""

    HVX = "{}"
    SCALAR = "integers only, and scalar floats, as the emulator has no vector floats"
    #: To check the vector code where HVX float cannot run.
    SCALARISED = "{} lane by lane"


@dataclass(frozen=True, repr=False)
class HexagonTarget(Target):
    """Qualcomm's DSP, with or without its vector unit, HVX."""

    arch: str
    hvx: str | None
    link_params: bool
    floats: HvxFloats = HvxFloats.HVX

    platform, architecture, system, is_exported = "hexagon", "hexagon", "linux", False
    #: Off unless `features` names them. Enabling HVX would enable qfloat too, and a shared library
    #: can have no small data, which is addressed from one register.
    disabled_features = "hvx-qfloat", "small-data"
    #: HVX's helper routines are written as functions, and must be inlined.
    llvm_passes = "always_inliner", "global_dead_code_eliminate", "simplify_cfg"
    vector_bytes, registers, l1_bytes, l2_bytes, threads = 128, 32, 32 << 10, 1 << 20, 1
    #: A task this large takes some seconds under the emulator, which must report between tasks.
    largest_task = 2**25
    prefetches = has_matrices = widening_delays_products = False
    has_fma = True

    def lanes(self, dtype: DType) -> int:
        is_scalar = dtype.kind == "f" and self.floats is HvxFloats.SCALAR
        return 32 if self.hvx and dtype.itemsize == 4 and not is_scalar else 1

    def tile(self, dtype: DType) -> Tile:
        """Scalar sums share their registers with addresses. LLVM spills a larger HVX tile."""
        return Tile(4, 4, 8) if self.lanes(dtype) == 1 else Tile(4, 2, 4)

    @property
    def word_tile(self) -> Tile:
        return Tile(8, 4, 4) if self.hvx else Tile(2, 2, 1)

    def byte_dot(self, bits: int) -> ByteDot:
        return ByteDot.VRMPY if self.hvx else ByteDot.PLAIN

    def pair_dot(self, dtype: str) -> PairDot | None:
        return None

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


#: The targets that share the SIMD schedules, and are compiled by LLVM.
SimdTarget: TypeAlias = CpuTarget | HexagonTarget


@dataclass(frozen=True, repr=False)
class GpuTarget(Target):
    """A driver's device, and the features and limits that its code is to do without."""

    device: int | str
    mask: tuple[tuple[str, Any], ...]
    #: What the device offers, less what `mask` takes away. None until lowering asks the device.
    profile: GpuProfile | None = field(default=None, kw_only=True)

    def on(self, offered: GpuProfile) -> Self:
        return replace(self, profile=offered.masked(dict(self.mask)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, x.name) for x in fields(self) if not x.kw_only)

    def __repr__(self) -> str:
        name = self.profile.name if self.profile else self.device
        return f"{self.platform} ({name})" if name else self.platform


@dataclass(frozen=True, repr=False)
class VulkanTarget(GpuTarget):
    """A Vulkan device."""

    platform = "vulkan"
    staging: bool
    tune: bool


@dataclass(frozen=True, repr=False)
class OpenClTarget(GpuTarget):
    """An OpenCL device."""

    platform = "opencl"
