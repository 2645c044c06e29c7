"""An export for Vulkan: one C file that holds the shaders, and a small runtime for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from typing import cast

from staged.ir.dtypes import NDArray
from staged.jit.compilation import Intermediates
from staged.targets.linking import packing
from staged.targets.program import Shader
from staged.targets.target import Target, VulkanTarget
from staged.tools.exporting.header import Declarations
from staged.tools.exporting.interface import Built, Interface
from staged.tools.exporting.vulkan.declarations import declarations
from staged.tools.exporting.vulkan.needs import Needs
from staged.tools.exporting.vulkan.tables import CSizes, Tables

_STATUSES = """
#ifndef STAGED_TYPES_3
#define STAGED_TYPES_3
enum {
    STAGED_NO_DEVICE = 5, /* There is no driver, or no device that has what the manifest lists. */
    STAGED_OUT_OF_MEMORY = 6, /* Nothing was written. */
    STAGED_DEVICE_FAILED = 7 /* The device was lost. Close the session, and open another. */
};
#endif
"""


def build(
    lowered: Intermediates, arrays: Sequence[NDArray], interface: Interface, target: Target
) -> Built:
    lowering, profile = lowered.lowering, cast(VulkanTarget, target).profile
    assert profile is not None
    shaders = cast(Sequence[Shader], lowered.backend.code(lowering.functions))
    block = packing.weights_block(lowering.program.weights)
    interface = replace(interface, weights_bytes=block.nbytes if arrays else 0)
    needs = Needs(shaders, lowering.functions, profile)
    tables = Tables(lowering.program, shaders, interface).in_c()
    opening = packing.weights_opening(tables)
    known = f"static const uint8_t weights_header[] = {{{', '.join(map(str, opening))}}};"
    head, _, tail = (
        resources.files(__name__).joinpath("runtime.c").read_text().partition("/* TABLES */")
    )
    declared, checks = Declarations(interface), needs.in_c()
    header = declared.header("Vulkan", _STATUSES, _functions(declared), "")
    parts = [
        header,
        "#include <stdlib.h>\n#include <string.h>",
        "typedef char needs_64_bit_pointers[sizeof(void *) == 8 ? 1 : -1];",
        declarations(head + checks + tail),
        f"#define SESSION {interface.name}_session",
        *(head, tables, known, checks, _accepts(interface), tail, _definitions(declared)),
    ]
    facts = {
        "target": {"platform": "vulkan", "features": needs.features, "limits": needs.limits},
        **{name: f"{interface.name}_{name}" for name in ("open", "close")},
    }
    weights = block.filled(arrays, opening) if arrays else None
    return Built(interface, "\n".join(parts).encode(), header, weights, facts, version=3)


def _signatures(declared: Declarations) -> tuple[str, str, str]:
    name, weights = declared.interface.name, declared.interface.weights_bytes
    opening = ["const void *weights, /* The file. It may be freed afterwards. */"] * bool(weights)
    opening += [f"const char *device, {name}_session **session"]
    running = [f"{name}_session *session,", *declared.sizes, *declared.tensors]
    before, _, after = running[-1].partition(",")
    return (
        declared.signature(f"{name}_open", opening),
        declared.signature(f"{name}_run", [*running[:-1], before + after]),
        f"void {name}_close({name}_session *session)",
    )


def _functions(declared: Declarations) -> str:
    name, (opening, running, closing) = declared.interface.name, _signatures(declared)
    return f"""\
typedef struct {name}_session {name}_session;

/* Takes the best device that can run it, and whose name holds `device` unless that is null.
   Returns a STAGED_ status. */
{opening};

/* Arrays are row-major. A donated one may be null after a call that gave it: it then stays on the
   device. A session takes one call at a time. Returns a STAGED_ status. */
{running};

{closing};"""


def _accepts(interface: Interface) -> str:
    """The conditions are computed only within the bounds, where nothing overflows."""
    symbols, sizes = interface.sizes.symbols, CSizes(interface.sizes)
    if not symbols:
        return ""
    outside = [f"given[{n}] < {x.low} || given[{n}] > {x.high}" for n, x in enumerate(symbols)]
    conditions = [
        f"{sizes.spelled(left)} {'==' if is_equality else '>='} {sizes.spelled(right)}"
        for left, right, is_equality in interface.sizes.conditions
    ]
    return "\n".join(
        [
            "static int accepts(const int64_t *given) {",
            f"    if ({' || '.join(outside)})\n        return 0;",
            *sizes.lines,
            f"    return {' && '.join(conditions) or 1};\n}}",
        ]
    )


def _definitions(declared: Declarations) -> str:
    interface, (opening, running, closing) = declared.interface, _signatures(declared)
    given = f"    const int64_t given[] = {{{', '.join([*declared.size_names, '0'])}}};"
    if interface.sizes.symbols:
        given += "\n    if (!accepts(given))\n        return STAGED_OUT_OF_BOUNDS;"
    pointers = "".join(f"(void *){name}, " for name in declared.tensor_names)
    text = f"""
{opening} {{
    return start({"weights" if interface.weights_bytes else "NULL"}, device, session);
}}

{running} {{
{given}
    void *const pointers[] = {{{pointers}NULL}};
    return call(session, given, pointers);
}}

{closing} {{ end(session); }}
"""
    if not interface.sizes.symbols:
        return text
    sizes = CSizes(interface.sizes)
    values = ", ".join(sizes.spelled(size) for _, its in interface.layout() for size in its)
    lines = "\n".join(sizes.lines)
    return f"""{text}
{declared.measuring} {{
{given}
    if (!layout)
        return STAGED_MISALIGNED;
{lines}
    const int64_t members[] = {{{values}}};
    memcpy(layout, members, sizeof members);
    return STAGED_OK;
}}
"""
