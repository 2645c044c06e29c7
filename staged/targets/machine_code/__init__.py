"""Compiles LLVM IR. The compiler uses this for kernels, and the runtimes for their own loops."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from staged import disk_cache, host
from staged.disk_cache import Key, digest
from staged.errors import InternalError
from staged.interrupts import uninterrupted
from staged.machine_code import compiler
from staged.machine_code.isolation import compile_apart
from staged.target import HexagonTarget, SimdTarget

__all__ = ["assembly", "cache_key", "llvm", "object_file", "support_code", "triple"]

_HEXAGON_PASSES = ("always_inliner", "global_dead_code_eliminate", "simplify_cfg")


@functools.cache
@uninterrupted()
def llvm() -> Any:
    host.load_llvm()
    return compiler.llvm()


def _is_native(target: SimdTarget) -> bool:
    return target.architecture == host.processor()[0]


@uninterrupted()
def triple(target: SimdTarget) -> str:
    if isinstance(target, HexagonTarget):
        return "hexagon-unknown-linux-musl"
    is_native = _is_native(target)
    return llvm().get_process_triple() if is_native else f"{target.architecture}-unknown-linux-gnu"


@uninterrupted()
def _features(target: SimdTarget) -> str:
    flags = dict.fromkeys(target.features, True)
    if isinstance(target, HexagonTarget):
        flags.setdefault("hvx-qfloat", False)  # HVX would bring it along.
        # A shared library can have no small data, which lies at one register's offsets.
        flags["small-data"] = False
    elif _is_native(target) and target.model == host.processor()[1] != "generic":
        # A virtual machine may hide features that its model implies.
        flags = {**dict.fromkeys(llvm().get_host_cpu_features(), False), **flags}
        flags = dict(sorted(flags.items(), key=lambda pair: pair[1]))
    return ",".join(f"{'+' if is_on else '-'}{name}" for name, is_on in flags.items())


def _options(target: SimdTarget) -> list[str]:
    has_vector_floats = not {"hvx-qfloat", "hvx-ieee-fp"}.isdisjoint(target.features)
    return [
        # That pass, which regroups unaligned loads, aborts on some masked stores.
        "-hexagon-vector-combine=false",
        # Vector constants that leave an outer loop crowd a tile's sums out of their registers.
        f"-disable-machine-licm={str(has_vector_floats).lower()}",
    ]


def _compile(text: str, target: SimdTarget, as_text: bool) -> bytes:
    passes = _HEXAGON_PASSES if isinstance(target, HexagonTarget) else ()
    request = text, triple(target), target.model, _features(target), passes, as_text
    try:
        if _is_native(target):
            with uninterrupted():
                return compiler.compile_module(*request)
        return compile_apart(_options(target), request)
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
    for name in ("features", "link_params", "options"):  # Kernels are the same however they link.
        facts.pop(name, None)
    return Key.of(
        "hexagon" if isinstance(target, HexagonTarget) else "cpu",
        **parts,
        target=", ".join([triple(target), *map("=".join, facts.items())]),
        features=",".join(target.features),
        llvm=".".join(map(str, llvm().llvm_version_info)),
    )


def assembly(text: str, target: SimdTarget) -> str:
    return _compile(text, target, as_text=True).decode()
