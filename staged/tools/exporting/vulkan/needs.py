"""What an export's shaders need of a device, and the C that asks for just that."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from staged.ir.sizes import most
from staged.lower.loops import Loops, most_iterations
from staged.lower.spirv.grammar import ENUMERANTS, OPCODES
from staged.runtime.vulkan import physical
from staged.runtime.vulkan import structs as vk
from staged.targets.gpu_profile import LAVAPIPE_LOOP_LIMIT, GpuProfile
from staged.targets.program import Shader

#: The features behind each of SPIR-V's capabilities, and the operations on subgroups.
_FEATURES = {
    "Int64": ["shaderInt64"],
    "Float64": ["shaderFloat64"],
    "Float16": ["shaderFloat16"],
    "StorageBuffer8BitAccess": ["storageBuffer8BitAccess"],
    "StorageBuffer16BitAccess": ["storageBuffer16BitAccess"],
    "DotProduct": ["shaderIntegerDotProduct"],
    "VulkanMemoryModel": ["vulkanMemoryModel", "vulkanMemoryModelDeviceScope"],
    "CooperativeMatrixKHR": ["cooperativeMatrix"],
}
_OPERATIONS = {
    "GroupNonUniform": "SUBGROUP_BASIC",
    "GroupNonUniformArithmetic": "SUBGROUP_ARITHMETIC",
    "GroupNonUniformShuffle": "SUBGROUP_SHUFFLE",
}
_INDEPENDENCE = {"DenormPreserve": "denormBehavior", "RoundingModeRTE": "roundingMode"}
_CORE = vk.Features2, vk.Storage16BitFeatures, vk.Properties2, vk.SubgroupProperties
_MATRIX_CHECK = """
static int has_matrices(const Api *api, void *instance, void *physical) {{
    int32_t (*list)(void *, uint32_t *, void *);
    char name[] = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR";
    void *found = api->GetInstanceProcAddr(instance, name);
    CooperativeMatrixProperties offered[256];
    uint32_t count = 256, wanted[] = {{{}, {}, {}, 0, 0, 1, 1, 0, SCOPE_SUBGROUP}};
    for (uint32_t at = 0; at < count; at++)
        offered[at] = (CooperativeMatrixProperties){{IS(CooperativeMatrixProperties)}};
    memcpy(&list, &found, sizeof found);
    if (found && list(physical, &count, offered) >= 0)
        for (uint32_t at = 0; at < count; at++)
            if (!memcmp(offered[at].sizes, wanted, sizeof wanted))
                return 1;
    return 0;
}}
"""


def _declared(
    binary: bytes, instruction: str, kind: str, skipped: int
) -> Iterator[tuple[Any, ...]]:
    """Each such instruction's enumerant, by name, and the operands after it."""
    names = {number: name for name, number in ENUMERANTS[kind].items()}
    words, at = struct.unpack(f"<{len(binary) // 4}I", binary), 5
    while at < len(words):
        count, opcode = divmod(words[at], 1 << 16)
        if opcode == OPCODES[instruction]:
            yield names[words[at + 1 + skipped]], *words[at + 2 + skipped : at + count]
        at += count


class Needs:
    """Features, and conditions on properties in which `{name}` stands for the one of that name."""

    def __init__(
        self, shaders: Sequence[Shader], functions: Sequence[Loops], profile: GpuProfile
    ) -> None:
        binaries = {shader.binary for shader in shaders}
        used = {x for its in binaries for (x,) in _declared(its, "Capability", "Capability", 0)}
        modes = {x for its in binaries for x in _declared(its, "ExecutionMode", "ExecutionMode", 1)}
        self.features = [name for x in _FEATURES if x in used for name in _FEATURES[x]]
        self._matrices = profile.matrix_shape if "CooperativeMatrixKHR" in used else None
        self._conditions = [
            f"{{supportedOperations}} & {x}" for n, x in _OPERATIONS.items() if n in used
        ]
        self._conditions += ["{supportedStages} & SHADER_COMPUTE"] * ("GroupNonUniform" in used)
        if any(shader.full_subgroups for shader in shaders):
            self.features.append("computeFullSubgroups")
            self._conditions.append(f"{{subgroupSize}} == {profile.subgroup_size}")
        for size in {shader.subgroup_size for shader in shaders} - {None}:
            self.features.append("subgroupSizeControl")
            self._conditions.append(f"{{minSubgroupSize}} <= {size}")
        for mode, bits in sorted(x for x in modes if x[0] != "LocalSize"):
            self._conditions.append(f"{{{mode}}}[{bits // 32}]")
            if mode in _INDEPENDENCE and (mode, 32) not in modes:
                self._conditions.append(
                    f"{{{_INDEPENDENCE[mode]}Independence}} <= INDEPENDENT_WIDTHS"
                )
        workgroup = max((x[1] for x in modes if x[0] == "LocalSize"), default=0)
        #: The least that each must be.
        self.limits = {
            "maxPerStageDescriptorStorageBuffers": max(
                (len(x.bindings) for x in shaders), default=0
            ),
            "maxStorageBufferRange": max(
                (len(b.span) for x in shaders for b in x.bindings), default=0
            ),
            "maxComputeSharedMemorySize": max((x.shared_bytes for x in functions), default=0),
            "maxComputeWorkGroupInvocations": workgroup,
            "maxComputeWorkGroupSize[0]": workgroup,
            **{
                f"maxComputeWorkGroupCount[{n}]": max(
                    (most(x.groups[n]) for x in shaders), default=0
                )
                for n in range(3)
            },
        }
        self._conditions += [
            f"{{properties}}.limits.{x} >= {n}u" for x, n in self.limits.items() if n
        ]
        if any(most_iterations(x.body) > LAVAPIPE_LOOP_LIMIT for x in functions):
            self._conditions.append('strncmp({properties}.deviceName, "llvmpipe", 8)')

    def in_c(self) -> str:
        """Defines `extensions`, the chain of features from `wanted0`, and the function `suits`."""
        flags = _by_structure(self.features, vk.Features2)
        asked = [name.partition("}")[0] for x in self._conditions for name in x.split("{")[1:]]
        properties = _by_structure(asked, vk.Properties2)
        optional = (*physical.FEATURES.items(), *physical.PROPERTIES.items())
        names = dict.fromkeys(
            name.decode() for name, kind in optional if kind in flags | properties
        )
        extensions = "".join(f'"{name}", ' for name in names)
        owners = {
            name: f"{prefix}{at}.{name}"
            for prefix, its in (("has", flags), ("is", properties))
            for at, members in enumerate(its.values())
            for name in members
        }
        checks = [
            *(owners[x] for x in self.features),
            *(f"({x.format_map(owners)})" for x in self._conditions),
        ]
        checks += ["has_matrices(api, instance, physical)"] * bool(self._matrices)
        return "\n".join(
            [
                f"static const char *const extensions[] = {{{extensions}NULL}};",
                *(f"static const {line}" for line in _chain("wanted", flags)),
                _MATRIX_CHECK.format(*self._matrices) if self._matrices else "",
                "static int suits(const Api *api, void *instance, void *physical) {",
                *(f"    {x}" for x in _chain("has", dict.fromkeys(flags, ()))),
                *(f"    {x}" for x in _chain("is", dict.fromkeys(properties, ()))),
                "    api->GetPhysicalDeviceFeatures2(physical, &has0);",
                "    api->GetPhysicalDeviceProperties2(physical, &is0);",
                "    return " + " &&\n        ".join(["instance", *checks]) + ";\n}",
            ]
        )


def _by_structure(names: Sequence[str], head: Any) -> dict[Any, Sequence[str]]:
    kinds = (*_CORE, *physical.FEATURES.values(), *physical.PROPERTIES.values())
    found: dict[Any, list[str]] = defaultdict(list, {head: []})
    for name in dict.fromkeys(names):
        found[next(kind for kind in kinds if hasattr(kind, name))].append(name)
    return dict(found)


def _chain(prefix: str, structures: dict[Any, Sequence[str]]) -> Iterator[str]:
    """Linked structures with those flags set. The first is declared last."""
    for at, (kind, flags) in reversed(list(enumerate(structures.items()))):
        link = [f".pNext = &{prefix}{at + 1}"] * (at + 1 < len(structures))
        members = ", ".join([f"IS({kind.__name__})", *link, *(f".{x} = 1" for x in flags)])
        yield f"{kind.__name__} {prefix}{at} = {{{members}}};"
