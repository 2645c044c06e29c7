"""An export's C header."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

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
    name = dtypes.name(dtypes.real_part(dtype))  # C and C++ spell complex types differently.
    return "uint16_t" if dtypes.is_narrow(dtype) else _C_TYPES.get(name, f"{name}_t")


def _parameter(role: str, position: int, name: str) -> str:
    """The prefix keeps a user's name apart from C's keywords, and from every other name."""
    return f"{role}{position}_{identifier(name)}".rstrip("_")


def _indented(lines: Iterable[str]) -> str:
    return "\n".join(f"    {line}" for line in lines)


class Declarations:
    """The parts that every export's header has. `sizes` and `tensors` are lines of parameters."""

    def __init__(self, interface: Interface) -> None:
        self.interface, self.prefix, symbols = (
            interface,
            interface.name.upper(),
            interface.sizes.symbols,
        )
        self.bytes = "MAX_BYTES" if symbols else "BYTES"
        self.size_names = [_parameter("size", at, x.name) for at, x in enumerate(symbols)]
        self.tensor_names = [_parameter(x.role, n, x.name) for n, x in enumerate(interface.tensors)]
        self.sizes = [
            f"int64_t {name}, /* {x.name}, from {x.low} to {x.high} */"
            for name, x in zip(self.size_names, symbols, strict=True)
        ]
        self.tensors = [
            f"{'const ' * (x.role == 'input')}{_c_type(x.type.dtype)} *{name}, "
            f"/* {x.type}, aligned to {x.alignment} */"
            for name, x in zip(self.tensor_names, interface.tensors, strict=True)
        ]
        last = f"{'int32_t threads, ' * bool(interface.workspace)}{interface.name}_layout *layout"
        self.measuring = self.signature(interface.measure, [*self.sizes, last])

    @staticmethod
    def signature(name: str, parameters: Iterable[str]) -> str:
        return f"int32_t {name}(\n{_indented(parameters)})"

    def _macros(self) -> Iterator[tuple[str, int]]:
        for at, symbol in enumerate(self.interface.sizes.symbols):
            yield from ((f"SIZE{at}_MIN", symbol.low), (f"SIZE{at}_MAX", symbol.high))
        for at, tensor in enumerate(self.interface.tensors):
            yield f"{tensor.role.upper()}{at}_{self.bytes}", most(tensor.type.nbytes)
        if self.interface.weights_bytes:
            yield "WEIGHTS_BYTES", self.interface.weights_bytes

    def header(self, target: str, types: str, functions: str, macros: str) -> str:
        """The whole file, with what is particular to the target."""
        prefix, has_sizes = self.prefix, bool(self.sizes)
        usual = "".join(f"#define {prefix}_{name} {value}\n" for name, value in self._macros())
        statuses = (f"STAGED_{s.name} = {s.value}, /* {text} */" for s, text in _MEANINGS.items())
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
{types}
{usual}{macros}{_about_sizes(self.interface, self.measuring) if has_sizes else ""}
{functions}

#ifdef __cplusplus
}}
#endif
#endif
"""


def _about_sizes(interface: Interface, measuring: str) -> str:
    """A size's name is a Python identifier, so neither it nor a formula can end a comment."""
    conditions = "".join(f"\n     {condition}" for condition in interface.sizes.conditions)
    also = f"\n   These must hold too, where // rounds down:{conditions}\n  " if conditions else ""
    threads = f", on 1 to {THREADS.high} threads" if interface.workspace else ""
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

/* What a call with these sizes needs{threads}. Returns a STAGED_ status. */
{measuring};
"""
