"""`export`: a compiled function as files that a C program links, with no Python."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from staged.errors import TargetError
from staged.ir.dtypes import NDArray
from staged.ir.graph import Var
from staged.ir.sizes import maximum, most
from staged.jit.arguments import Arguments
from staged.jit.compilation import Compilation, Intermediates
from staged.jit.function import CompiledFunction, arguments_for, as_compiled, trace_at_fixed_sizes
from staged.jit.platforms import EXPORTABLE, platform_of
from staged.jit.retrying import Retrying
from staged.jit.specialization import Specialization
from staged.jit.weights import prepare_weights
from staged.precision.widening import Offence, warn
from staged.runtime.device_array import on_host
from staged.runtime.host_memory import HostMemory
from staged.support.files import write_together
from staged.targets import machine_code
from staged.targets.linking import packing, tools
from staged.targets.linking.steps import steps_function
from staged.targets.program import NativeKernel, Program
from staged.targets.target import SimdTarget, Target
from staged.tools.exporting import entry
from staged.tools.exporting.header import c_header, identifier
from staged.tools.exporting.interface import Interface, Tensor
from staged.tools.exporting.paths import Exported, check_replaceable, paths_at
from staged.tools.exporting.sizes import SizeParameters
from staged.tools.exporting.tracing import trace_for_export
from staged.tools.names import input_names, output_names

#: The manifest's version. One without sizes is still readable by all that read the first.
_FIXED_FORMAT, _SIZED_FORMAT = 1, 2
_SHARED = ("-shared", "-Bsymbolic", "-z", "defs", "-z", "text")


def export(
    fn: Callable[..., Any], /, *args: Any, path: str | os.PathLike[str], **kwargs: Any
) -> Exported:
    """Compiles `fn` for its target and for arguments like these. A plain one is for the CPU.

    `path` ends in ".o" for an object, or in ".so" for a shared library, which needs `ld.lld`, or
    is a folder for "model.o". The header, the manifest and any weights are written beside it.
    They replace an earlier export's files, and no others.
    Frozen and closed-over arrays are the weights, and every other array is a parameter.

    So is each name in an explicit `shapes`, which then needs a bound. Under "auto", the export is
    for the shapes of these arguments. With a `tolerance`, it is checked on their values first.
    """
    function, exported = as_compiled(fn), paths_at(path, has_weights=False)
    check_replaceable(exported)  # Before the work, and again once it is known if there are weights.
    arguments = arguments_for(function, args, kwargs)
    traced, sizes = trace_for_export(function, arguments)
    if (rules := platform_of(traced.target).export) is None:
        hint = f"Export for {' or '.join(map(repr, EXPORTABLE))}."
        raise TargetError(f"{traced.target} cannot be exported", hint)
    # AMX would kill a program that has not asked the system for it.
    target = cast(SimdTarget, traced.target).without_matrices()
    traced = replace(traced, target=target)
    if traced.widening.tolerance is not None:
        _check_on_this_processor(function, arguments)
    widened: list[Offence] = []
    lowered, arrays = Retrying(traced).attempt(_lower_with_weights, arguments.leaves, widened)
    warn(widened)
    lowering, program = lowered.lowering, lowered.lowering.program

    text, kernels = rules.backend(target).module(lowering.functions, is_private=True)
    text += steps_function(program, kernels)
    alarm_bytes = lowering.guard.status.type.nbytes if lowering.guard.status else 0
    names = input_names(function, arguments, traced.capture), output_names(function)
    library, tensors = exported.library, _tensors(lowered, *names, rules.alignment, sizes)
    interface = _interface(
        _c_name(library), sizes, tensors, program, target, rules.alignment, kernels, alarm_bytes
    )
    check_replaceable(exported := paths_at(path, has_weights=bool(interface.weights_bytes)))
    # A digest of the code alone, so that retrained weights fit and another function's do not.
    header = packing.MAGIC + hashlib.sha256(text.encode()).digest()[:16]
    text += entry.entry_point(interface, program, alarm_bytes, header)
    weights = packing.weights_block(program.weights).filled(arrays, header)
    text = rules.standalone(text, weights.nbytes + most(interface.workspace_bytes))
    if target.link_params and arrays:
        code = machine_code.object_file(text + packing.reserved_weights(weights.nbytes), target)
        code = packing.with_weights(code, weights)
    else:
        code = machine_code.object_file(text, target)

    files: dict[Path, bytes | memoryview] = {
        library: _shared_library(code, library.name) if library.suffix == ".so" else code,
        exported.header: c_header(interface, _described(target)).encode(),
        **({exported.weights: weights.data} if exported.weights else {}),
    }
    files[exported.manifest] = _manifest(interface, target, function, exported, files)
    library.parent.mkdir(parents=True, exist_ok=True)
    write_together(files)
    return exported


def _check_on_this_processor(function: CompiledFunction[...], arguments: Arguments) -> None:
    """Lets the function learn from these arguments, which its own target may be unable to run."""
    traced = replace(trace_at_fixed_sizes(function, arguments), target=Target.cpu())
    Specialization(traced).run(on_host(arguments.leaves))


def _c_name(library: Path) -> str:
    stem = library.stem.removeprefix("lib") if library.suffix == ".so" else library.stem
    name = identifier(stem)
    return name if name[:1].isalpha() else f"model{name}"


def _described(target: SimdTarget) -> str:
    return f"{machine_code.triple(target)} ({target.model})"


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
    results = {v: at for at, v in enumerate(lowering.main.outputs) if at not in donations}
    roles = {"input": lowering.arguments, "donated": donations.values(), "output": results}
    places = {var: (role, at) for role, its in roles.items() for at, var in enumerate(its)}
    names = {var: inputs.get(var, var.name) for var in lowered.graph.inputs if var in places}
    names |= {var: outputs[at] if outputs else f"result[{at}]" for var, at in results.items()}
    return tuple(
        Tensor(name, *places[var], sizes.restated(var.type), alignment or var.type.dtype.itemsize)
        for var, name in names.items()
    )


def _interface(
    name: str,
    sizes: SizeParameters,
    tensors: tuple[Tensor, ...],
    program: Program,
    target: SimdTarget,
    alignment: int,
    kernels: Sequence[NativeKernel],
    alarm_bytes: int,
) -> Interface:
    is_passed = program.weights and not target.link_params
    scratch_bytes = maximum(0, *dict.fromkeys(kernel.scratch_bytes for kernel in kernels))
    return Interface(
        name,
        sizes,
        tensors,
        packing.weights_block(program.weights).nbytes if is_passed else 0,
        alignment or 8,
        sizes.restated(entry.workspace_bytes(program, alarm_bytes)),
        sizes.restated(packing.aligned(scratch_bytes)),
    )


def _shared_library(code: bytes, name: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        tools.link([code], [*_SHARED, f"--soname={name}"], output := Path(folder, "library"))
        return output.read_bytes()


def _manifest(
    interface: Interface,
    target: SimdTarget,
    function: CompiledFunction[...],
    exported: Exported,
    files: dict[Path, bytes | memoryview],
) -> bytes:
    contents = {
        "format": "staged export",
        "version": _SIZED_FORMAT if interface.sizes.symbols else _FIXED_FORMAT,
        "target": {
            "triple": machine_code.triple(target),
            "cpu": target.model,
            "features": list(target.features),
            "link_params": target.link_params,
        },
        "precision": function.policy.dtype,
        **interface.manifest(),
        "files": {
            kind: {"name": path.name, "sha256": hashlib.sha256(files[path]).hexdigest()}
            for kind, path in exported._asdict().items()
            if path in files
        },
    }
    return (json.dumps(contents, indent=1) + "\n").encode()
