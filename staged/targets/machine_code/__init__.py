"""Compiles LLVM IR. The compiler uses this for kernels, and the runtimes for their own loops."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from staged.errors import InternalError
from staged.support import disk_cache, host
from staged.support.disk_cache import Key, digest
from staged.support.interrupts import uninterrupted
from staged.targets.machine_code import compiler
from staged.targets.machine_code.isolation import compile_apart
from staged.targets.machine_code.machine import adapted, machine_for, triple
from staged.targets.target import SimdTarget

__all__ = [
    "assembly",
    "cache_key",
    "llvm",
    "object_file",
    "support_code",
    "target_machine",
    "triple",
]


@functools.cache
@uninterrupted()
def llvm() -> Any:
    host.load_llvm()
    return compiler.llvm()


def _is_native(target: SimdTarget) -> bool:
    return (target.architecture, target.system) == (host.processor()[0], host.SYSTEM)


@uninterrupted()
def target_machine(target: SimdTarget) -> Any:
    llvm()
    return compiler.target_machine(*machine_for(target))


def _options(target: SimdTarget, pipelines: bool) -> list[str]:
    has_vector_floats = not {"hvx-qfloat", "hvx-ieee-fp"}.isdisjoint(target.features)
    return [
        # This pass, which regroups unaligned loads, aborts on some masked stores.
        "-hexagon-vector-combine=false",
        # Vector constants that leave an outer loop crowd a tile's sums out of their registers.
        f"-disable-machine-licm={str(has_vector_floats).lower()}",
        f"-enable-pipeliner={str(pipelines).lower()}",
    ]


def _compile(text: str, target: SimdTarget, as_text: bool) -> bytes:
    llvm()
    request = adapted(text, target), tuple(machine_for(target)), target.llvm_passes, as_text
    try:
        if _is_native(target):
            with uninterrupted():
                return compiler.compile_module(*request)
        try:
            return compile_apart(_options(target, pipelines=True), request)
        except InternalError:
            # LLVM aborts on some HVX loops that it has pipelined. The rest are faster for it.
            return compile_apart(_options(target, pipelines=False), request)
    except RuntimeError as error:
        raise InternalError(f"LLVM refused the generated code: {error}") from error


def object_file(text: str, target: SimdTarget) -> bytes:
    return _compile(text, target, as_text=False)


def support_code(text: str, target: SimdTarget) -> bytes:
    """The object file of a runtime's own code, from the disk cache if it is there."""
    key = cache_key(target, source=digest(text))
    return disk_cache.remembered(key, "The runtime's code", lambda: object_file(text, target))


def cache_key(target: SimdTarget, **parts: str) -> Key:
    facts = {field.name: str(getattr(target, field.name)) for field in dataclasses.fields(target)}
    for name in ("features", "link_params", "options"):  # No kernel depends on how it links.
        facts.pop(name, None)
    return Key.of(
        target.platform,
        **parts,
        target=", ".join([triple(target), *map("=".join, facts.items())]),
        features=",".join(target.features),
        llvm=".".join(map(str, llvm().llvm_version_info)),
    )


def assembly(text: str, target: SimdTarget) -> str:
    return _compile(text, target, as_text=True).decode()
