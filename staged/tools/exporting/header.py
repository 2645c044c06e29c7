"""An export's C header."""

from __future__ import annotations

import re
from collections.abc import Iterable

from staged.ir import dtypes
from staged.ir.dtypes import DType
from staged.ir.sizes import most
from staged.tools.exporting.interface import THREADS, Interface, Status

_C_TYPES = {"bool": "uint8_t", "float32": "float", "float64": "double"}
#: Those of every export. A program may include older headers too, so these never change.
_MEANINGS = {
    Status.OK: "The outputs are written.",
    Status.OUT_OF_RANGE: "A value did not fit its narrow dtype. Do not use the outputs.",
    Status.MISALIGNED: "A pointer is null or not aligned. Nothing was written.",
    Status.WRONG_WEIGHTS: "These weights are another export's. Nothing was written.",
}


def identifier(name: str) -> str:
    return "_".join(re.findall(r"[A-Za-z0-9]+", name))


def _c_type(dtype: DType) -> str:
    name = dtypes.name(dtype)
    return "uint16_t" if dtypes.is_narrow(dtype) else _C_TYPES.get(name, f"{name}_t")


def _parameter(role: str, position: int, name: str) -> str:
    """The prefix keeps a user's name apart from C's keywords, and from every other name."""
    return f"{role}{position}_{identifier(name)}".rstrip("_")


def _indented(lines: Iterable[str]) -> str:
    return "\n".join(f"    {line}" for line in lines)


def c_header(interface: Interface, target: str) -> str:
    prefix, symbols = interface.name.upper(), interface.sizes.symbols
    sizes, macros, nbytes = [], [], "MAX_BYTES" if symbols else "BYTES"
    for at, symbol in enumerate(symbols):
        meaning = f"{symbol.name}, from {symbol.low} to {symbol.high}"
        sizes.append(f"int64_t {_parameter('size', at, symbol.name)}, /* {meaning} */")
        macros.append(f"#define {prefix}_SIZE{at}_MIN {symbol.low}")
        macros.append(f"#define {prefix}_SIZE{at}_MAX {symbol.high}")
    parameters = list(sizes)
    for at, tensor in enumerate(interface.tensors):
        name, type = _parameter(tensor.role, at, tensor.name), tensor.type
        pointee = "const " * (tensor.role == "input") + _c_type(type.dtype)
        parameters.append(f"{pointee} *{name}, /* {type}, aligned to {tensor.alignment} */")
        macros.append(f"#define {prefix}_{tensor.role.upper()}{at}_{nbytes} {most(type.nbytes)}")
    if interface.weights_bytes:
        parameters.append(
            f"const void *weights, /* The file, aligned to {interface.weights_alignment} */"
        )
        macros.append(f"#define {prefix}_WEIGHTS_BYTES {interface.weights_bytes}")
    parameters.append("void *workspace, staged_parallel_for parallel_for, void *pool")
    statuses = (f"STAGED_{s.name} = {s.value}, /* {meaning} */" for s, meaning in _MEANINGS.items())
    newline = "\n"
    return f"""\
/* Exported by staged for {target}. */
#ifndef STAGED_EXPORT_{prefix}_H
#define STAGED_EXPORT_{prefix}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

#ifndef STAGED_TYPES_1
#define STAGED_TYPES_1
enum {{
{_indented(statuses)}
}};
typedef void (*staged_task)(void *launch, int32_t task, int32_t thread);
/* Calls run(launch, task, thread) once for each task below count, in any order, and returns when
   all have. Calls that overlap in time must differ in thread, which counts from 0. */
typedef void (*staged_parallel_for)(void *pool, staged_task run, void *launch, int32_t count);
#endif

{newline.join(macros)}
#define {prefix}_WORKSPACE_{nbytes}(threads) \\
    ((size_t){most(interface.workspace_bytes)} + (size_t)(threads) * {most(interface.thread_bytes)})
{_about_sizes(interface, sizes) if sizes else ""}
/* Arrays are row-major, and none that is written may overlap another. Concurrent calls each need a
   workspace. With a null parallel_for, all runs on the calling thread. Returns a STAGED_ status. */
int32_t {interface.entry}(
{_indented(parameters)});

#ifdef __cplusplus
}}
#endif
#endif
"""


def _about_sizes(interface: Interface, parameters: list[str]) -> str:
    """A size's name is a Python identifier, so neither it nor a formula can end a comment."""
    conditions = "".join(f"\n     {condition}" for condition in interface.sizes.conditions)
    also = f"\n   These must hold too, where // rounds down:{conditions}\n  " if conditions else ""
    return f"""
#ifndef STAGED_TYPES_2
#define STAGED_TYPES_2
enum {{
    /* The sizes are refused. Nothing was read or written. */
    STAGED_OUT_OF_BOUNDS = {Status.OUT_OF_BOUNDS.value}
}};
#endif

/* Each size must lie from its _MIN to its _MAX, so 0 is refused.{also} */

/* Arrays are dense at their real sizes. One of 0 bytes may be null. */
typedef struct {{
{_indented(f"int64_t {member};" for member, _ in interface.layout())}
}} {interface.name}_layout;

/* What a call with these sizes needs, on 1 to {THREADS.high} threads. Returns a STAGED_ status. */
int32_t {interface.measure}(
{_indented([*parameters, f"int32_t threads, {interface.name}_layout *layout"])});
"""
