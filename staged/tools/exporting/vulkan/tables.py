"""A program and its shaders as the tables that runtime.c reads."""

from __future__ import annotations

import struct
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from staged.ir.dtypes import INT32
from staged.ir.sizes import maximum, most, varies
from staged.ir.sizes.evaluation import Arithmetic, computed
from staged.runtime.gpu import watchdog
from staged.runtime.vulkan import physical
from staged.targets.linking.packing import TensorBlock, aligned, weights_block
from staged.targets.program import ALIGNMENT, Jump, Place, Program, Shader, Space
from staged.tools.exporting.interface import Interface
from staged.tools.exporting.sizes import SizeParameters, check_computable

_CHUNK_BYTES = 256 << 20  # A device need not allow one allocation of more than 1 GiB.
_ROLES = {
    "input": ("INPUT", Space.ARGUMENT),
    "output": ("OUTPUT", Space.RESULT),
    "donated": ("STATE", Space.DONATED),
}


class CSizes:
    """Spells sizes in C, from the array `given`. `lines` must come before their uses."""

    def __init__(self, parameters: SizeParameters) -> None:
        self.lines: list[str] = []
        self._known: dict[Any, Any] = {x: f"given[{n}]" for n, x in enumerate(parameters.symbols)}
        forms = ["{0} + {1}", "{0} * {1}", "{0} / {1} - ({0} % {1} < 0)"]
        forms += ["{0} < {1} ? {0} : {1}", "{0} > {1} ? {0} : {1}"]
        self._using = Arithmetic(*(lambda *x, form=form: self._new(form, x) for form in forms))

    def _new(self, form: str, operands: Sequence[Any]) -> str:
        name = f"size{len(self.lines)}"
        self.lines.append(f"    int64_t {name} = {form.format(*operands)};")
        return name

    def spelled(self, size: int) -> str:
        check_computable([size])
        return str(computed(size, self._known, self._using))


def _table(type: str, name: str, rows: Iterable[Any]) -> str:
    """Each has a spare row at its end."""
    items = (f"{{{', '.join(map(str, x))}}}" if isinstance(x, tuple) else str(x) for x in rows)
    text = ", ".join([*items, "{0}" if type[0].isupper() or "struct" in type else "0"])
    body = textwrap.fill(text, 120, initial_indent="    ", subsequent_indent="    ")
    return f"static const {type} {name}[] = {{\n{body}\n}};"


def _options(shader: Shader) -> tuple[int, ...]:
    return int(bool(shader.sizes)), int(shader.full_subgroups), shader.subgroup_size or 0


def _offsets(sizes: Iterable[int], start: int = 0) -> list[int]:
    """Side by side, and then the end. Each gets some room, since a binding may not be empty."""
    found = [start]
    for size in sizes:
        found.append(found[-1] + maximum(aligned(size), ALIGNMENT))
    return found


class Tables:
    """The regions of memory are those that runtime.c names, and then the chunks of weights."""

    def __init__(self, program: Program, shaders: Sequence[Shader], interface: Interface) -> None:
        self._program, self._shaders, self._interface = program, shaders, interface
        self._values: dict[int, int] = {}
        self._bindings: list[tuple[Any, ...]] = []
        self._passed: list[int] = []
        self._slots = 0
        *mailed, end = _offsets(x.nbytes for x in (*program.arguments, *program.results))
        # Donated arrays outlive a call, so their places cannot follow its sizes.
        *kept, kept_bytes = _offsets(most(x.nbytes) for x in program.donated)
        self._places: dict[Space, list[tuple[str, int]]] = {
            Space.ARGUMENT: [("TENSORS", at) for at in mailed[: len(program.arguments)]],
            Space.RESULT: [("TENSORS", at) for at in mailed[len(program.arguments) :]],
            Space.DONATED: [("DONATED", at) for at in kept],
            Space.WEIGHT: [],
        }
        self._chunks: list[tuple[int, int]] = []
        self._divide(weights_block(program.weights))
        self._region_bytes = [program.arena_bytes, end, 0, 0, kept_bytes]

    def _divide(self, weights: TensorBlock) -> None:
        for offset, type in zip(weights.offsets, weights.types, strict=True):
            stop = offset + aligned(type.nbytes)
            if not self._chunks or stop - self._chunks[-1][0] > _CHUNK_BYTES:
                self._chunks.append((offset, 0))
            start = self._chunks[-1][0]
            self._chunks[-1] = start, stop - start
            self._places[Space.WEIGHT].append((f"DONATED + {len(self._chunks)}", offset - start))

    def _value(self, size: int) -> int:
        return self._values.setdefault(size, len(self._values))

    def _binding(self, place: Place, part: range) -> None:
        is_temporary = place.space is Space.ARENA
        region, offset = (
            ("ARENA", place.at) if is_temporary else self._places[place.space][place.at]
        )
        nbytes = self._value(maximum(aligned(place.nbytes), ALIGNMENT))
        self._bindings.append((region, self._value(offset), nbytes, part.start, len(part)))

    def _steps(self, numbers: dict[bytes, int]) -> Iterator[tuple[Any, ...]]:
        for step in self._program.steps:
            first = len(self._bindings)
            if isinstance(step, Jump):
                if step.unless:
                    self._binding(step.unless, range(INT32.itemsize))
                trips = -1 if step.trips is None else self._value(step.trips)
                yield -1, first if step.unless else -1, "{0}", 0, 0, 0, 0, 0, step.to, trips
                continue
            shader = self._shaders[step.kernel]
            for binding in shader.bindings:
                self._binding(step.buffers[binding.buffer], binding.span)
            groups = "{{{}, {}, {}}}".format(*map(self._value, shader.groups))
            passed = len(self._passed), len(shader.sizes), self._slots
            yield (
                numbers[shader.binary],
                first,
                groups,
                self._value(shader.work),
                *passed,
                shader.steps,
                0,
                0,
            )
            self._passed += map(self._value, shader.sizes)
            self._slots += aligned(len(shader.sizes) * INT32.itemsize)

    def _tensors(self) -> Iterator[tuple[Any, ...]]:
        """Those of the entry point, and then the guard's status if there is one."""
        program, tensors = self._program, self._interface.tensors
        listed = [(*_ROLES[tensor.role], tensor.position) for tensor in tensors]
        if sum(tensor.role == "output" for tensor in tensors) < len(program.results):
            listed.append(("ALARMS", Space.RESULT, len(program.results) - 1))
        types = {Space.ARGUMENT: program.arguments, Space.RESULT: program.results}
        sizes = [types.get(space, program.donated)[at].nbytes for _, space, at in listed]
        *on_host, self._region_bytes[2] = _offsets(sizes, ALIGNMENT)  # A flag comes first.
        for (role, space, at), nbytes, staged in zip(listed, sizes, on_host, strict=True):
            region, offset = self._places[space][at]
            yield role, region, *map(self._value, (offset, nbytes, staged))

    def in_c(self) -> str:
        distinct = {shader.binary: shader for shader in self._shaders}
        steps = list(self._steps({binary: at for at, binary in enumerate(distinct)}))
        tensors, self._region_bytes[3] = list(self._tensors()), self._slots
        regions = [self._value(maximum(nbytes, ALIGNMENT)) for nbytes in self._region_bytes]
        words = [[f"{x:#x}" for (x,) in struct.iter_unpack("<I", binary)] for binary in distinct]
        shaders = [
            (f"code{at}", len(words[at]), len(x.bindings), *_options(x))
            for at, x in enumerate(distinct.values())
        ]
        constants = {
            "SIZE_COUNT": len(self._interface.sizes.symbols),
            "VALUE_COUNT": len(self._values),
            "MOST_BINDINGS": max((len(x.bindings) for x in self._shaders), default=0),
            "MOST_STEPS": watchdog.MOST_STEPS,
        }
        kinds = ((type, watchdog.most_work(kind)) for type, kind in physical.KINDS.items())
        return "\n".join(
            [
                *(f"enum {{ {name} = {value} }};" for name, value in constants.items()),
                *(_table("uint32_t", f"code{at}", its) for at, its in enumerate(words)),
                _table("struct { uint32_t type; double most_work; }", "kinds", kinds),
                _table("Shader", "shaders", shaders),
                _table("Binding", "bindings", self._bindings),
                _table("Step", "steps", steps),
                _table("Tensor", "tensors", tensors),
                _table("Chunk", "chunks", self._chunks),
                _table("int32_t", "passed", self._passed),
                _table("int32_t", "region_bytes", regions),
                self._computing(),
            ]
        )

    def _computing(self) -> str:
        parameters = self._interface.sizes
        sizes, values = CSizes(parameters), [parameters.restated(x) for x in self._values]
        varying = [
            f"    values[{n}] = {sizes.spelled(x)};" for n, x in enumerate(values) if varies(x)
        ]
        return "\n".join(
            [
                _table("int64_t", "fixed_values", (0 if varies(x) else x for x in values)),
                "static void compute(const int64_t *given, int64_t *values) {",
                "    (void)given;",
                "    memcpy(values, fixed_values, VALUE_COUNT * sizeof *values);",
                *sizes.lines,
                *varying,
                "}",
            ]
        )
