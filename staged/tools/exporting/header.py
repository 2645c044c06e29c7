"""What a caller of an exported function must pass, and the C header and manifest that say so."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass
from typing import Any

from staged.ir import dtypes
from staged.ir.dtypes import DType
from staged.ir.graph import TensorType

_C_TYPES = {"bool": "uint8_t", "float32": "float", "float64": "double"}


class Status(enum.IntEnum):
    OK = 0
    OUT_OF_RANGE = 1
    MISALIGNED = 2
    WRONG_WEIGHTS = 3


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


@dataclass(frozen=True)
class Tensor:
    #: As Python spells it.
    name: str
    #: "input", "output", or "donated" for an input that is overwritten with a result.
    role: str
    type: TensorType
    alignment: int
    #: Its position among the program's bases.
    base: int


@dataclass(frozen=True)
class Interface:
    name: str
    tensors: tuple[Tensor, ...]
    #: 0 where they are linked in, or there are none.
    weights_bytes: int
    weights_alignment: int
    #: The workspace has this many bytes, and then `thread_bytes` for each thread.
    workspace_bytes: int
    thread_bytes: int

    @property
    def entry(self) -> str:
        return f"{self.name}_run"

    def manifest(self) -> dict[str, Any]:
        return {
            "entry": self.entry,
            "tensors": [
                {
                    "name": tensor.name,
                    "role": tensor.role,
                    "dtype": dtypes.name(tensor.type.dtype),
                    "shape": list(tensor.type.shape),
                    "alignment": tensor.alignment,
                }
                for tensor in self.tensors
            ],
            "weights_bytes": self.weights_bytes,
            "weights_alignment": self.weights_alignment,
            "workspace_bytes": self.workspace_bytes,
            "thread_bytes": self.thread_bytes,
        }

    def header(self, target: str) -> str:
        prefix, parameters, sizes = self.name.upper(), [], []
        for at, tensor in enumerate(self.tensors):
            name = f"{tensor.role}{at}_{identifier(tensor.name)}".rstrip("_")
            pointee = "const " * (tensor.role == "input") + _c_type(tensor.type.dtype)
            parameters.append(
                f"{pointee} *{name}, /* {tensor.type}, aligned to {tensor.alignment} */"
            )
            sizes.append(f"#define {prefix}_{tensor.role.upper()}{at}_BYTES {tensor.type.nbytes}")
        if self.weights_bytes:
            parameters.append(
                f"const void *weights, /* The file, aligned to {self.weights_alignment} */"
            )
            sizes.append(f"#define {prefix}_WEIGHTS_BYTES {self.weights_bytes}")
        parameters.append("void *workspace, staged_parallel_for parallel_for, void *pool")
        statuses = (f"    STAGED_{s.name} = {s.value}, /* {_MEANINGS[s]} */" for s in Status)
        newline, indented = "\n", "\n    "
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
{newline.join(statuses)}
}};
typedef void (*staged_task)(void *launch, int32_t task, int32_t thread);
/* Calls run(launch, task, thread) once for each task below count, in any order, and returns when
   all have. Calls that overlap in time must differ in thread, which counts from 0. */
typedef void (*staged_parallel_for)(void *pool, staged_task run, void *launch, int32_t count);
#endif

{newline.join(sizes)}
#define {prefix}_WORKSPACE_BYTES(threads) \\
    ((size_t){self.workspace_bytes} + (size_t)(threads) * {self.thread_bytes})

/* Arrays are row-major, and none that is written may overlap another. Concurrent calls each need a
   workspace. With a null parallel_for, all runs on the calling thread. Returns a STAGED_ status. */
int32_t {self.entry}(
    {indented.join(parameters)});

#ifdef __cplusplus
}}
#endif
#endif
"""
