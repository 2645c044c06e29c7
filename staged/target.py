"""Targets: frozen descriptions of what code is generated for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from staged import host
from staged.errors import TargetError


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
    def vulkan() -> Target:
        """The best Vulkan device: discrete before integrated before software."""
        return VulkanTarget()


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


@dataclass(frozen=True)
class VulkanProfile:
    """What a device offers. The defaults, a desktop GPU's, stand in where there is no device."""

    name: str = "no device"
    #: Vulkan's names for the optional features that generated code can use.
    features: frozenset[str] = frozenset({
        "shaderFloat64", "shaderInt64", "shaderSignedZeroInfNanPreserveFloat32",
        "shaderSignedZeroInfNanPreserveFloat64", "storageBuffer16BitAccess",
        "storageBuffer8BitAccess",
    })  # fmt: skip
    bindings: int = 32
    binding_bytes: int = 2**32 - 1
    #: Where the driver silently ends an invocation's loops, if it does.
    loop_iterations: int | None = None


@dataclass(frozen=True, repr=False)
class VulkanTarget(Target):
    #: None until lowering, which asks the device.
    profile: VulkanProfile | None = None

    def __repr__(self) -> str:
        return f"vulkan ({self.profile.name})" if self.profile else "vulkan"


def check_target(target: Any) -> None:
    is_name = isinstance(target, str) and target in ("cpu", "vulkan")
    if not is_name and not isinstance(target, CpuTarget | VulkanTarget):
        raise TargetError(
            f"unknown target {target!r}",
            "The choices are 'cpu', 'vulkan', Target.cpu(...) and Target.vulkan().",
        )


def as_target(target: str | Target) -> Target:
    check_target(target)
    if isinstance(target, Target):
        return target
    return Target.cpu() if target == "cpu" else Target.vulkan()
