"""The GPUs that Mesa can stand in for, and what each compiler calls its statistics."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

MESA = Path("build/mesa").absolute()


class Vendor(NamedTuple):
    driver: str
    shim: str
    environment: dict
    #: The names of statistics. `spills` are summed. `waves` is None where registers are fixed.
    registers: str
    spills: tuple
    instructions: str
    waves: str | None
    #: One core's shared memory and invocations. These are assumed, not read from the driver.
    shared_bytes: int
    invocations: int

    def command(self, module):
        """Runs a module on Mesa's own libraries, with a shim for the kernel's driver."""
        libraries = MESA / "usr/lib/x86_64-linux-gnu"
        shim = libraries / f"lib{self.shim}_noop_drm_shim.so"
        command = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
        command += ["--preload", shim, os.path.realpath(sys.executable), "-m", module]
        environment = {
            "VK_DRIVER_FILES": str(MESA / f"usr/share/vulkan/icd.d/{self.driver}_icd.json"),
            "PYTHONPATH": os.pathsep.join(sys.path),
            "MESA_SHADER_CACHE_DISABLE": "true",
        }
        return command, {**os.environ, **environment, **self.environment}


# fmt: off
VENDORS = {
    "AMD RDNA 3": Vendor(
        "radeon", "amdgpu", {"AMDGPU_GPU_ID": "navi31"},
        "VGPRs", ("Spilled VGPRs", "Scratch size"), "Instructions", "Subgroups per SIMD",
        65536, 2048,
    ),
    "Intel Arc": Vendor(
        "intel", "intel", {"MOCK_PCI_ID": "56a0"},
        "Max live registers", ("Spills",), "Instructions", None,
        131072, 1024,
    ),
    "NVIDIA Ampere": Vendor(
        "nouveau", "nouveau", {"NOUVEAU_CHIPSET": "172"},
        "Number of GPRs", ("Spills to memory", "SLM size"), "Instruction count", "Max warps/SM",
        102400, 1536,
    ),
    "Adreno 740": Vendor(
        "freedreno", "freedreno", {"FD_GPU_ID": "740"},
        "Registers used", ("STP Count",), "Instruction Count", "Max Waves Per Core",
        32768, 2048,
    ),
    "Apple M1": Vendor(
        "asahi", "asahi", {},
        "GPRs", ("Spills", "Scratch"), "Instructions", "Threads",
        61440, 3072,
    ),
}
# fmt: on
