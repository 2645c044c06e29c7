"""`export`: a compiled function as files that a C program links, with no Python."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from staged import machine_code
from staged.api import CompiledFunction, compile
from staged.arguments import Arguments
from staged.errors import ArgumentError, TargetError
from staged.exporting import entry
from staged.exporting.interface import Interface, Tensor, identifier
from staged.files import write_together
from staged.ir.dtypes import NDArray
from staged.ir.graph import Var
from staged.linking import packing, tools
from staged.linking.steps import steps_function
from staged.loading import weights_for
from staged.lower.backends.simd import SimdBackend
from staged.precision.widening import range_error
from staged.program import NativeKernel
from staged.runtime.host_memory import HostMemory
from staged.stages import Lowered
from staged.target import CpuTarget, HexagonTarget, SimdTarget, as_target
from staged.weights import OutOfRange

_FORMAT = 1
_SHARED = ("-shared", "-Bsymbolic", "-z", "defs", "-z", "text")


class Exported(NamedTuple):
    """The files that were written."""

    library: Path
    header: Path
    #: None where they are linked in, or there are none.
    weights: Path | None
    manifest: Path


def export(
    fn: Callable[..., Any], /, *args: Any, path: str | os.PathLike[str], **kwargs: Any
) -> Exported:
    """Compiles `fn` for its target and for arguments like these. A plain one is for the CPU.

    `path` ends in ".o" for an object, or in ".so" for a shared library, which needs `ld.lld`, or
    is a folder for "model.o". The header, the manifest and any weights are written beside it.
    Frozen and closed-over arrays are the weights, and every other array is a parameter.
    """
    function = fn if isinstance(fn, CompiledFunction) else compile(fn)
    target, library = as_target(function._target), _library_at(path)
    if not isinstance(target, CpuTarget | HexagonTarget):
        raise TargetError(f"{target} cannot be exported", "Export for 'cpu' or 'hexagon'.")
    lowered, arrays = _with_weights(function, Arguments(function._parameters, args, kwargs))
    backend, lowering, program = lowered._backend, lowered._lowering, lowered._lowering.program
    assert isinstance(backend, SimdBackend)

    text, kernels = backend.module(lowering.functions, is_private=True)
    text += steps_function(program, kernels)
    alarm_bytes = lowering.guarding.status.type.nbytes if lowering.guarding.status else 0
    interface = _interface(_c_name(library), lowered, target, kernels, alarm_bytes)
    # It ties weights to their code, and still lets retrained ones replace them.
    header = packing.MAGIC + hashlib.sha256(text.encode()).digest()[:16]
    text += entry.entry_point(interface, program, alarm_bytes, header)
    weights = packing.weights_block(program.weights).filled(arrays, header)
    if isinstance(target, HexagonTarget):
        packing.check_fits_hexagon(weights.nbytes + interface.workspace_bytes)
        text = tools.with_hexagon_helpers(text)
    if target.link_params and arrays:
        code = machine_code.object_file(text + packing.reserved_weights(weights.nbytes), target)
        code = packing.with_weights(code, weights)
    else:
        code = machine_code.object_file(text, target)

    beside = library.with_suffix(".weights") if interface.weights_bytes else None
    exported = Exported(library, library.with_suffix(".h"), beside, library.with_suffix(".json"))
    files: dict[Path, bytes | memoryview] = {
        library: _shared_library(code, library.name) if library.suffix == ".so" else code,
        exported.header: interface.header(_described(target)).encode(),
        **({beside: weights.data} if beside else {}),
    }
    files[exported.manifest] = _manifest(interface, target, function, exported, files)
    library.parent.mkdir(parents=True, exist_ok=True)
    write_together(files)
    return exported


def _library_at(path: Any) -> Path:
    if isinstance(path, str | os.PathLike):
        if Path(path).is_dir() or not Path(path).suffix:
            return Path(path, "model.o")
        if Path(path).suffix in (".o", ".so"):
            return Path(path)
    raise ArgumentError(
        f"path={path!r} names neither an object, a shared library nor a folder",
        "End it in '.o' or '.so', as in path='build/model.o'.",
    )


def _c_name(library: Path) -> str:
    stem = library.stem.removeprefix("lib") if library.suffix == ".so" else library.stem
    name = identifier(stem)
    return name if name[:1].isalpha() else f"model{name}"


def _described(target: SimdTarget) -> str:
    return f"{machine_code.triple(target)} ({target.model})"


def _with_weights(
    function: CompiledFunction[...], arguments: Arguments
) -> tuple[Lowered, list[NDArray]]:
    """A weight that does not fit its narrow dtype is treated as it would be in a call."""
    traced = function._trace(arguments)
    capture, widening = traced._capture, traced._widening
    while True:
        lowered = traced.lower()
        prepare, guarded = lowered._lowering.prepare, lowered._built.guarded
        try:
            arrays = weights_for(capture, prepare, prepare.inputs, arguments.leaves, HostMemory())
        except OutOfRange as alarm:
            found = guarded.offences(alarm.alarms)
        else:
            return lowered, arrays
        if widening.on_overflow == "raise":
            raise range_error(found)
        if news := widening.learn(found, guarded.decided.site_count):
            widening.warn(news)


def _interface(
    name: str,
    lowered: Lowered,
    target: SimdTarget,
    kernels: Sequence[NativeKernel],
    alarm_bytes: int,
) -> Interface:
    lowering, donations = lowered._lowering, lowered._built.donations
    program, vector = lowering.program, isinstance(target, HexagonTarget) * target.vector_bytes
    results = {v: at for at, v in enumerate(lowering.main.outputs) if at not in donations}
    bases = [*lowering.arguments, *donations.values(), *results]

    def tensor(var: Var, label: str, role: str) -> Tensor:
        return Tensor(label, role, var.type, vector or var.type.dtype.itemsize, bases.index(var))

    tensors = [
        tensor(var, var.name or "", "input" if var in lowering.arguments else "donated")
        for var in lowered.graph.inputs
        if var in bases
    ]
    tensors += [tensor(var, f"result[{at}]", "output") for var, at in results.items()]
    is_passed = program.weights and not target.link_params
    return Interface(
        name,
        tuple(tensors),
        packing.weights_block(program.weights).nbytes if is_passed else 0,
        vector or 8,
        entry.workspace_bytes(program, alarm_bytes),
        packing.aligned(max((kernel.scratch_bytes for kernel in kernels), default=0)),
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
        "version": _FORMAT,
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
