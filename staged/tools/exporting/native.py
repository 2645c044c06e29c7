"""An export for a processor: an object or a shared library that needs no other symbol."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from staged.ir.dtypes import NDArray
from staged.ir.sizes import maximum, most
from staged.jit.compilation import Intermediates
from staged.jit.platforms import platform_of
from staged.lower.backends.simd import SimdBackend
from staged.targets import machine_code
from staged.targets.linking import packing, shared
from staged.targets.linking.steps import steps_function
from staged.targets.target import SimdTarget, Target
from staged.tools.exporting import entry, fastrpc
from staged.tools.exporting.header import Declarations
from staged.tools.exporting.interface import Built, Interface, Workspace
from staged.tools.exporting.paths import companions

#: The manifest's version. One without sizes is still readable by all that read the first.
_FIXED_FORMAT, _SIZED_FORMAT = 1, 2


def build(
    lowered: Intermediates, arrays: Sequence[NDArray], interface: Interface, target: Target
) -> Built:
    target, lowering, program = cast(SimdTarget, target), lowered.lowering, lowered.lowering.program
    text, kernels = cast(SimdBackend, lowered.backend).module(lowering.functions, is_private=True)
    text += steps_function(program, kernels)
    alarm_bytes = lowering.guard.status.type.nbytes if lowering.guard.status else 0
    block, is_linked = packing.weights_block(program.weights), target.link_params and bool(arrays)
    scratch_bytes = maximum(0, *dict.fromkeys(kernel.scratch_bytes for kernel in kernels))
    needed = entry.workspace_bytes(program, alarm_bytes), packing.aligned(scratch_bytes)
    workspace = Workspace(*interface.sizes.restated(needed))
    weights_bytes = block.nbytes if arrays and not is_linked else 0
    interface = replace(interface, weights_bytes=weights_bytes, workspace=workspace)
    opening = packing.weights_opening(text)
    text += entry.entry_point(interface, program, alarm_bytes, opening)
    weights = block.filled(arrays, opening)
    text = platform_of(target).export.standalone(text, weights.nbytes + most(workspace.nbytes))
    if is_linked:
        code = machine_code.object_file(text + packing.reserved_weights(weights.nbytes), target)
        code = packing.with_weights(code, weights)
    else:
        code = machine_code.object_file(text, target)
    facts = {
        "triple": machine_code.triple(target),
        "cpu": target.model,
        "features": list(target.features),
        "link_params": target.link_params,
    }
    header = _header(interface, workspace, f"{facts['triple']} ({target.model})")
    version = _SIZED_FORMAT if interface.sizes.symbols else _FIXED_FORMAT
    return Built(
        interface, code, header, weights if weights_bytes else None, {"target": facts}, version
    )


def _header(interface: Interface, workspace: Workspace, target: str) -> str:
    declared = Declarations(interface)
    parameters = [*declared.sizes, *declared.tensors]
    if interface.weights_bytes:
        parameters.append(
            f"const void *weights, /* The file, aligned to {interface.weights_alignment} */"
        )
    parameters.append("void *workspace, staged_parallel_for parallel_for, void *pool")
    macro = f"""\
#define {declared.prefix}_WORKSPACE_{declared.bytes}(threads) \\
    ((size_t){most(workspace.nbytes)} + (size_t)(threads) * {most(workspace.thread_bytes)})
"""
    function = f"""\
/* Arrays are row-major, and none that is written may overlap another. Concurrent calls each need a
   workspace. With a null parallel_for, all runs on the calling thread. Returns a STAGED_ status. */
{declared.signature(interface.entry, parameters)};"""
    return declared.header(target, "", function, macro)


def files(built: Built, library: Path, target: Target) -> dict[Path, bytes]:
    """The library, and the companions that `paths.companions` names."""
    target, interface, found = cast(SimdTarget, target), built.interface, {library: built.code}
    if library.suffix == shared.suffixes(target)[-1]:
        symbols = [interface.entry, *[interface.measure] * bool(interface.sizes.symbols)]
        found = shared.shared_library(built.code, library, symbols, target)
    if platform_of(target).export.is_remote:
        texts = fastrpc.sources(built, uses_hvx=bool(target.features))
        found |= zip(companions(library, target), map(str.encode, texts), strict=True)
    return found
