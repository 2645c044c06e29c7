"""How a target is described to LLVM. LLVM aborts on much that it dislikes, so little is passed."""

from __future__ import annotations

from typing import NamedTuple

from staged.support import host
from staged.support.interrupts import uninterrupted
from staged.targets.target import SimdTarget

#: Names for which LLVM is known to generate all our code. Any other goes by its features alone.
X86_MODELS = (
    "x86-64", "x86-64-v3", "x86-64-v4", "haswell", "broadwell", "skylake", "skylake-avx512",
    "cascadelake", "cooperlake", "cannonlake", "icelake-client", "icelake-server", "tigerlake",
    "rocketlake", "alderlake", "raptorlake", "meteorlake", "gracemont", "arrowlake", "arrowlake-s",
    "lunarlake", "pantherlake", "wildcatlake", "novalake", "sapphirerapids", "emeraldrapids",
    "graniterapids", "graniterapids-d", "diamondrapids", "sierraforest", "grandridge",
    "clearwaterforest", "znver1", "znver2", "znver3", "znver4", "znver5",
)  # fmt: skip
#: LLVM aborts on some Arm names, and its generic tuning, which is for an in-order core, spills.
_ARM_TUNING = '"tune-cpu"="cortex-a76"'
_TRIPLES = {
    "linux": "{}-unknown-linux-gnu",
    "android": "{}-unknown-linux-android",
    "macos": "{}-apple-macosx11.0.0",
    # Microsoft's linker takes such objects too, and they do not ask its C library for `_fltused`.
    "windows": "{}-pc-windows-gnu",
}
_WITH_MUSL = {"hexagon": "hexagon-unknown-linux-musl"}
#: LLVM's loader for COFF aborts on far sections, so code for this process is ELF. Arm's Windows
#: passes our arguments as Linux does.
_LOADED_ON_WINDOWS = {"x86_64": "x86_64-pc-windows-gnu-elf", "aarch64": "aarch64-unknown-linux-gnu"}
#: Windows grows a stack only by touching its pages in order, so LLVM calls this routine for a large
#: frame. It has a convention of its own, and llvmlite can assemble only for the host.
_STACK_PROBES = {
    "x86_64": (
        "___chkstk_ms",
        "51 50 48 8d 4c 24 18"  # push rcx; push rax; lea rcx, [rsp + 24]
        "48 81 e9 00 10 00 00 84 09"  # 1: sub rcx, 4096; test [rcx], cl
        "48 2d 00 10 00 00 77 ef"  # sub rax, 4096; ja 1b
        "58 59 c3",  # pop rax; pop rcx; ret
    ),
    "aarch64": (
        "__chkstk",
        "f0 ed 7c d3 f1 03 00 91"  # lsl x16, x15, 4; mov x17, sp
        "31 06 40 d1 3f 02 40 f9"  # 1: sub x17, x17, 4096; ldr xzr, [x17]
        "10 06 40 f1 ac ff ff 54"  # subs x16, x16, 4096; b.gt 1b
        "c0 03 5f d6",  # ret
    ),
}


class Machine(NamedTuple):
    """The arguments of one of LLVM's target machines."""

    triple: str
    model: str
    features: str
    #: Whether each address is written whole, as the loader may put sections 2 GiB apart.
    is_far: bool


def _is_loaded_on_windows(target: SimdTarget) -> bool:
    return target.system == "windows" and not target.is_exported


def triple(target: SimdTarget) -> str:
    if _is_loaded_on_windows(target):
        return _LOADED_ON_WINDOWS[target.architecture]
    is_apple_s = (target.system, target.architecture) == ("macos", "aarch64")
    usual = _TRIPLES[target.system].format("arm64" if is_apple_s else target.architecture)
    return _WITH_MUSL.get(target.architecture, usual)


@uninterrupted()
def machine_for(target: SimdTarget) -> Machine:
    model, flags = target.model, dict.fromkeys(target.disabled_features, False)
    if target.architecture == "aarch64":
        model = "generic"
        flags |= {"reserve-x18": True} if target.system != "linux" else {}
    elif target.architecture == "x86_64":
        if (target.architecture, model) == host.processor()[:2]:
            # A virtual machine may hide features that its model implies.
            flags = dict.fromkeys(sorted(host.load_llvm().get_host_cpu_features()), False)
            flags.pop("64bit", None)
        model = model if model in X86_MODELS else X86_MODELS[0]
    # The last word wins, and turning a feature off turns off those that need it.
    flags = {name: is_on for name, is_on in flags.items() if name not in target.features}
    flags |= dict.fromkeys(target.features, True)
    features = ",".join(f"{'+' if is_on else '-'}{name}" for name, is_on in flags.items())
    return Machine(triple(target), model, features, _is_loaded_on_windows(target))


def adapted(text: str, target: SimdTarget) -> str:
    """The module, with what this system and processor ask of each function, which is `nounwind`."""
    attributes = [_ARM_TUNING] * (target.architecture == "aarch64")
    if "windows" in triple(target):
        attributes += ["uwtable"] * target.is_exported  # Windows walks a stack by these tables.
        name, digits = _STACK_PROBES[target.architecture]
        code = [f"i8 {byte}" for byte in bytes.fromhex(digits)]
        body = f"prologue [{len(code)} x i8] [{', '.join(code)}] {{ unreachable }}"
        text += f"\ndefine internal void @{name}() naked {body}\n"
    elif target.system == "windows":
        attributes.append('"probe-stack"="inline-asm"')
    return text.replace("nounwind {", " ".join(["nounwind", *attributes, "{"]))
