"""Targets: frozen descriptions of what code is generated for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from staged import host
from staged.errors import TargetError
from staged.vulkan_profile import VulkanProfile, checked_mask


@dataclass(frozen=True)
class Target:
    """Where a compiled function runs. Make one with `Target.cpu` or `Target.vulkan`."""

    @staticmethod
    def cpu(*, features: str | None = None, threads: int | None = None) -> Target:
        """This machine's processor.

        `features` limits the instructions to "avx512", "avx2", "baseline" (SSE2) or "neon"; the
        default is all that the machine has. `threads` defaults to `STAGED_NUM_THREADS`, or else
        to the processors that this process may use.
        """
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
        for name, flag in {"staging": staging, "tune": tune}.items():
            if not isinstance(flag, bool):
                raise TargetError(f"{name}={flag!r} is neither True nor False")
        return VulkanTarget(device or 0, checked_mask(profile, limits), staging, tune)


_AVX2 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "sse4.1", "sse4.2")
_LEVELS = {
    "avx512": ("x86_64", "x86-64-v4", (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")),
    "avx2": ("x86_64", "x86-64-v3", _AVX2),
    "baseline": ("x86_64", "x86-64", ()),
    "neon": ("aarch64", "generic", ("neon",)),
}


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

    @property
    def has_fma(self) -> bool:
        return self.architecture == "aarch64" or "fma" in self.features

    @property
    def multiplies_bfloat16(self) -> bool:
        return "avx512bf16" in self.features and self.vector_bytes == 64

    @property
    def converts_float16(self) -> bool:
        return self.architecture == "aarch64" or "f16c" in self.features

    def __repr__(self) -> str:
        return f"cpu ({self.model}, {8 * self.vector_bytes}-bit vectors, {self.threads} threads)"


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

    def __repr__(self) -> str:
        name = self.profile.name if self.profile else self.device
        return f"vulkan ({name})" if name else "vulkan"


def check_target(target: Any) -> None:
    is_name = isinstance(target, str) and target in ("cpu", "vulkan")
    if not is_name and not isinstance(target, CpuTarget | VulkanTarget):
        raise TargetError(
            f"unknown target {target!r}",
            "The choices are 'cpu', 'vulkan', Target.cpu(...) and Target.vulkan(...).",
        )


def as_target(target: str | Target) -> Target:
    check_target(target)
    if isinstance(target, Target):
        return target
    return Target.cpu() if target == "cpu" else Target.vulkan()
