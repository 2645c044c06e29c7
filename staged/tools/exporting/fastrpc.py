"""The two files through which an app calls a Hexagon export: its interface, and the DSP's side."""

from __future__ import annotations

from typing import NamedTuple

from staged.tools.exporting.header import Declarations
from staged.tools.exporting.interface import Built

_OPENING = "/* Exported by staged for FastRPC. It has not been run on a phone. */\n"
_MODES = {"input": "in", "donated": "inrout", "output": "rout"}


class _Parameter(NamedTuple):
    """As the interface declares it, and as Qualcomm's `qaic` maps that to C."""

    idl: str
    c: str


def remote_name(name: str) -> str:
    return f"{name}_fastrpc"


def _bytes(mode: str, name: str) -> _Parameter:
    pointer = f"{'const ' * (mode == 'in')}unsigned char *{name}"
    return _Parameter(f"{mode} sequence<octet> {name}", f"{pointer}, int {name}Len")


def sources(built: Built, uses_hvx: bool) -> tuple[str, str]:
    """The IDL file and the C file. A handle owns one workspace, and the weights if it has any."""
    interface, declared = built.interface, Declarations(built.interface)
    remote, tensors = remote_name(interface.name), interface.tensors
    run = [_Parameter(f"in long {name}", f"int {name}") for name in declared.size_names]
    run += map(_bytes, (_MODES[x.role] for x in tensors), declared.tensor_names)
    # FastRPC drops the outputs of a method that fails, and may replace its code.
    run.append(_Parameter("rout long status", "int *status"))
    methods = {"run": (run, _run(declared, uses_hvx))}
    if interface.weights_bytes:
        methods = {"set_weights": ([_bytes("in", "weights")], _set_weights(declared)), **methods}

    idl = [_OPENING, '#include "AEEStdDef.idl"\n#include "remote.idl"\n']
    idl.append(f"interface {remote} : remote_handle64 {{")
    glue = [_OPENING, built.header, _session(declared, uses_hvx)]
    for method, (parameters, body) in methods.items():
        in_idl, in_c = zip(*parameters, strict=True)
        idl.append(f"    AEEResult {method}(\n        " + ",\n        ".join(in_idl) + ");")
        listed = ",\n    ".join(["remote_handle64 handle", *in_c])
        glue.append(f"int {remote}_{method}(\n    {listed}) {{")
        glue.append(f"    Session *session = (Session *)(uintptr_t)handle;\n{body}}}\n")
    return "\n".join([*idl, "};", ""]), "\n".join(glue)


def _session(declared: Declarations, uses_hvx: bool) -> str:
    remote = remote_name(declared.interface.name)
    needed = f"{declared.prefix}_WORKSPACE_{declared.bytes}(1)"
    headers = ["AEEStdErr", *["qurt"] * uses_hvx, remote]
    includes = "\n".join(f'#include "{name}.h"' for name in headers)
    return f"""\
#include <stdlib.h>
#include <string.h>

{includes}

typedef struct {{
    void *workspace;
    unsigned char *block, *weights; /* The weights lie in the block, aligned. */
}} Session;

int {remote}_close(remote_handle64 handle) {{
    Session *session = (Session *)(uintptr_t)handle;
    free(session->workspace);
    free(session->block);
    free(session);
    return AEE_SUCCESS;
}}

int {remote}_open(const char *uri, remote_handle64 *handle) {{
    Session *session = calloc(1, sizeof *session);
    (void)uri;
    if (!session || !(session->workspace = malloc({needed}))) {{
        free(session);
        return AEE_ENOMEMORY;
    }}
    *handle = (remote_handle64)(uintptr_t)session;
    return AEE_SUCCESS;
}}
"""


def _set_weights(declared: Declarations) -> str:
    nbytes, alignment = f"{declared.prefix}_WEIGHTS_BYTES", declared.interface.weights_alignment
    return f"""\
    if (weightsLen != {nbytes})
        return AEE_EBADPARM;
    if (!session->block && !(session->block = malloc({nbytes} + {alignment})))
        return AEE_ENOMEMORY;
    session->weights = session->block + -(uintptr_t)session->block % {alignment};
    memcpy(session->weights, weights, {nbytes});
    return AEE_SUCCESS;
"""


def _run(declared: Declarations, uses_hvx: bool) -> str:
    interface, sizes, lines = declared.interface, declared.size_names, []
    if sizes:
        lines += [
            f"{interface.name}_layout layout;",
            f"if ((*status = {interface.measure}({', '.join(sizes)}, 1, &layout)) != STAGED_OK)",
            "    return AEE_SUCCESS;",
        ]
    for at, (tensor, name) in enumerate(zip(interface.tensors, declared.tensor_names, strict=True)):
        needed = f"{declared.prefix}_{tensor.role.upper()}{at}_BYTES"
        needed = f"layout.{tensor.role}{at}_bytes" if sizes else needed
        lines += [f"if ({name}Len < {needed})", "    return AEE_EBADPARM;"]
    arguments = [*sizes, *(f"(void *){name}" for name in declared.tensor_names)]
    if interface.weights_bytes:
        lines += ["if (!session->weights)", "    return AEE_EBADSTATE;"]
        arguments.append("session->weights")
    lines += ["if (qurt_hvx_lock(QURT_HVX_MODE_128B) != 0)", "    return AEE_EFAILED;"] * uses_hvx
    listed = ", ".join([*arguments, "session->workspace", "NULL", "NULL"])
    lines += [f"*status = {interface.entry}({listed});", *["qurt_hvx_unlock();"] * uses_hvx]
    return "".join(f"    {line}\n" for line in [*lines, "return AEE_SUCCESS;"])
