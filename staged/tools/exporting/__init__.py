"""`export`: a compiled function as files that a C program uses, with no Python."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from staged.errors import ArgumentError
from staged.ir.dtypes import NDArray
from staged.ir.graph import Var
from staged.jit.arguments import Arguments
from staged.jit.compilation import Compilation, Intermediates
from staged.jit.function import (
    CompiledFunction,
    arguments_for,
    as_compiled,
    target_of,
    tracing,
)
from staged.jit.platforms import as_target, platform_of
from staged.jit.retrying import Retrying
from staged.jit.specialization import Specialization
from staged.jit.weights import prepare_weights
from staged.precision.widening import Offence, warn
from staged.runtime.device_array import on_host
from staged.runtime.host_memory import HostMemory
from staged.support.files import write_together
from staged.targets.target import Target
from staged.tools.exporting import native, vulkan
from staged.tools.exporting.interface import Built, Interface, Tensor
from staged.tools.exporting.one_trace import trace_for_export
from staged.tools.exporting.paths import Exported, c_name, check_replaceable, paths_at
from staged.tools.exporting.sizes import SizeParameters
from staged.tools.names import input_names, output_names


def export(
    fn: Callable[..., Any], /, *args: Any, path: str | os.PathLike[str], **kwargs: Any
) -> Exported:
    """Compiles `fn` for its target and for arguments like these. A plain one is for the CPU.

    `path` ends in ".o" for an object, or in the target system's ".so", ".dll" or ".dylib" for a
    shared library, which needs `ld.lld`, or is a folder for "model.o". For Vulkan it ends in ".c",
    or is a folder for "model.c". The header, the manifest and any weights are written beside it,
    and for Hexagon the files for FastRPC. They replace an earlier export's files only.
    Frozen and closed-over arrays are the weights, and every other array is a parameter.

    So is each name in an explicit `shapes`, which then needs a bound. Under "auto", the export is
    for the shapes of these arguments. With a `tolerance`, it is checked on their values first.
    """
    function = as_compiled(fn)
    # Before the work, and again once it is known if there are weights.
    planned = paths_at(path, target := as_target(target_of(function)), has_weights=False)
    check_replaceable(planned, target)
    arguments = arguments_for(function, args, kwargs)
    traced, sizes = trace_for_export(function, arguments)
    if traced.capture.results.show:
        raise ArgumentError(
            f"{traced.capture.name} calls staged.debug.print, and an export cannot print",
            "Remove that call, or return the value.",
        )
    rules = platform_of(traced.target).export
    traced = replace(traced, target=(target := rules.portable(traced.target)))
    if traced.widening.tolerance is not None:
        _check_on_this_processor(function, arguments)
    widened: list[Offence] = []
    lowered, arrays = Retrying(traced).attempt(_lower_with_weights, arguments.leaves, widened)
    warn(widened)

    names = input_names(function, arguments, traced.capture), output_names(function)
    library, tensors = planned.library, _tensors(lowered, *names, rules.alignment, sizes)
    interface = Interface(c_name(library), sizes, tensors, rules.alignment or 8)
    is_source = library.suffix == ".c"
    built = (vulkan.build if is_source else native.build)(lowered, arrays, interface, target)
    exported = paths_at(path, target, has_weights=built.weights is not None)
    check_replaceable(exported, target)
    files: dict[Path, bytes | memoryview] = {
        **({library: built.code} if is_source else native.files(built, library, target)),
        exported.header: built.header.encode(),
    }
    if exported.weights and built.weights is not None:
        files[exported.weights] = built.weights.data
    files[exported.manifest] = _manifest(built, function, exported, files)
    library.parent.mkdir(parents=True, exist_ok=True)
    write_together(files)
    return exported


def _check_on_this_processor(function: CompiledFunction[...], arguments: Arguments) -> None:
    """Lets the function learn from these arguments, which its own target may be unable to run."""
    traced = replace(tracing(function, arguments).at_fixed_sizes(), target=Target.cpu())
    Specialization(traced).run(on_host(arguments.leaves))


def _lower_with_weights(
    compilation: Compilation, leaves: Sequence[Any]
) -> tuple[Intermediates, list[NDArray]]:
    """Raises `OutOfRange` for a weight that does not fit, as the first call would."""
    lowered = compilation.lower(for_export=True)
    prepare, capture = lowered.lowering.prepare, compilation.capture
    return lowered, prepare_weights(capture, prepare, prepare.inputs, leaves, HostMemory())


def _tensors(
    lowered: Intermediates,
    inputs: Mapping[Var, str],
    outputs: Sequence[str],
    alignment: int,
    sizes: SizeParameters,
) -> tuple[Tensor, ...]:
    """The entry point's arrays, in order. `inputs` and `outputs` are a model's own names."""
    lowering, donations = lowered.lowering, lowered.donations
    results = {Var(v.type): at for at, v in enumerate(lowered.graph.outputs) if at not in donations}
    roles = {"input": lowering.arguments, "donated": donations.values(), "output": results}
    places = {var: (role, at) for role, its in roles.items() for at, var in enumerate(its)}
    names = {var: inputs.get(var, var.name) for var in lowered.graph.inputs if var in places}
    names |= {var: outputs[at] if outputs else f"result[{at}]" for var, at in results.items()}
    return tuple(
        Tensor(
            name,
            *places[var],
            sizes.restated(var.type),
            alignment or min(var.type.dtype.itemsize, 8),
        )
        for var, name in names.items()
    )


def _manifest(
    built: Built,
    function: CompiledFunction[...],
    exported: Exported,
    files: dict[Path, bytes | memoryview],
) -> bytes:
    contents = {
        "format": "staged export",
        "version": built.version,
        **built.facts,
        "precision": function.policy.dtype,
        **built.interface.manifest(),
        "files": {
            kind: {"name": path.name, "sha256": hashlib.sha256(files[path]).hexdigest()}
            for kind, path in exported._asdict().items()
            if path in files
        },
    }
    return (json.dumps(contents, indent=1) + "\n").encode()
