"""Compiles LLVM IR. The compiler uses this for kernels, and the runtime for its own loops."""

from __future__ import annotations

import functools
from typing import Any

from staged import host
from staged.errors import InternalError
from staged.target import CpuTarget


@functools.cache
def llvm() -> Any:
    """llvmlite's binding, initialised. Loading LLVM is slow, so importing staged does not."""
    import llvmlite.binding as binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


def _parse(text: str, target: CpuTarget) -> tuple[Any, Any]:
    architecture, model, _ = host.processor()
    native = target.architecture == architecture
    triple = llvm().get_process_triple() if native else f"{target.architecture}-unknown-linux-gnu"
    flags = dict.fromkeys(target.features, True)
    if native and target.model == model != "generic":
        # A virtual machine may hide features that its model implies.
        flags = {**dict.fromkeys(llvm().get_host_cpu_features(), False), **flags}
    machine = (
        llvm()
        .Target.from_triple(triple)
        .create_target_machine(
            cpu=target.model,
            features=",".join(
                f"{'+' if flags[name] else '-'}{name}"
                for name in sorted(flags, key=flags.__getitem__)
            ),
            opt=2,
            reloc="pic",
            codemodel="small",
        )
    )
    try:
        module = llvm().parse_assembly(text, llvm().create_context())
        module.triple, module.data_layout = triple, str(machine.target_data)
        module.verify()  # LLVM aborts the process on an invalid module.
    except RuntimeError as error:
        raise InternalError(f"LLVM refused the generated code: {error}") from error
    return machine, module


def object_file(text: str, target: CpuTarget) -> bytes:
    machine, module = _parse(text, target)
    return bytes(machine.emit_object(module))


def assembly(text: str, target: CpuTarget) -> str:
    machine, module = _parse(text, target)
    return str(machine.emit_assembly(module))
