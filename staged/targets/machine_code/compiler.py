"""Runs LLVM: in this process, or as a script that serves requests on its standard streams.

It imports nothing of staged, so that it starts quickly.
"""

from __future__ import annotations

import functools
import pickle
import sys
from typing import Any


@functools.cache
def llvm() -> Any:
    """llvmlite's binding, initialised."""
    import llvmlite.binding as binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


def target_machine(triple: str, model: str, features: str, is_far: bool) -> Any:
    reloc, size = ("static", "large") if is_far else ("pic", "small")
    target = llvm().Target.from_triple(triple)
    return target.create_target_machine(model, features, opt=2, reloc=reloc, codemodel=size)


def compile_module(
    text: str, described: tuple[Any, ...], passes: tuple[str, ...], as_text: bool
) -> bytes:
    """An object file, or assembly. Raises a `RuntimeError` for a module that is not valid."""
    machine = target_machine(*described)
    # Closed in order here: the garbage collector might free the context before its module.
    with llvm().create_context() as context, llvm().parse_assembly(text, context) as module:
        module.triple, module.data_layout = described[0], str(machine.target_data)
        module.verify()  # LLVM aborts the process on an invalid module.
        if passes:
            _optimise(module, machine, passes)
        if as_text:
            return bytes(machine.emit_assembly(module).encode())
        return bytes(machine.emit_object(module))


def _optimise(module: Any, machine: Any, passes: tuple[str, ...]) -> None:
    manager = llvm().create_new_module_pass_manager()
    for name in passes:
        getattr(manager, f"add_{name}_pass")()
    options = llvm().create_pipeline_tuning_options(speed_level=2)
    manager.run(module, llvm().create_pass_builder(machine, options))


def _serve() -> None:
    while True:
        answer: bytes | str
        try:
            options, request = pickle.load(sys.stdin.buffer)
            for option in options:
                llvm().set_option("staged", option)
            answer = compile_module(*request)
        except EOFError:
            return
        except RuntimeError as error:
            answer = str(error)
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
