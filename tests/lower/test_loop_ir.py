"""The loop IR's operations are a closed set, and an emitter refuses what it cannot write."""

from dataclasses import replace

import numpy as np
import pytest

from staged.errors import InternalError
from staged.ir.dtypes import FLOAT32, INT32, UINT16
from staged.ir.index import ZERO, Axis
from staged.ir.sizes import Symbol
from staged.lower.builder import Builder
from staged.lower.kernel import Panel
from staged.lower.llvm.amx import AmxWriter
from staged.lower.llvm.emit import FunctionWriter
from staged.lower.llvm.hexagon import HexagonWriter, vector_routines
from staged.lower.loops import Atomic, Matrix, Memory, Opcode, verify_loops
from staged.lower.opencl.emit import KernelWriter
from staged.lower.spirv.emit import ShaderWriter
from staged.lower.values import VectorFloats
from staged.targets.dots import PairDot
from staged.targets.gpu_profile import GpuProfile

FLOATS, WORDS = Memory("b0", FLOAT32, 256, True), Memory("b1", INT32, 4, True)
HALVES = Memory("b2", UINT16, 8, False)
EMITTERS = {
    "llvm": lambda function: FunctionWriter(function, False),
    "amx": lambda function: AmxWriter(function, False),
    "hexagon": lambda function: HexagonWriter(function, False),
    "spirv": lambda function: ShaderWriter(function, GpuProfile()),
    "opencl": lambda function: KernelWriter(function, GpuProfile()),
}
FOR_HVX = {op for op in Opcode if op.name.startswith("HVX_")}
WITHOUT_ARGUMENTS = {Opcode.MEMBER, Opcode.SUBGROUP, Opcode.SUBGROUPS, Opcode.LEADS, Opcode.RANK}
FOR_MATRICES = {Opcode.ZERO_MATRIX, Opcode.MATRIX_MUL_ADD}
FOR_SHADERS = WITHOUT_ARGUMENTS | {
    Opcode.PACK_HALVES,
    Opcode.UNPACK_HALVES,
    Opcode.ACROSS_SUBGROUP,
    Opcode.BROADCAST,
    *FOR_MATRICES,
}
LACKS = {
    "llvm": FOR_SHADERS | FOR_HVX,
    "amx": (FOR_SHADERS - FOR_MATRICES) | FOR_HVX,
    "hexagon": FOR_SHADERS | {Opcode.DOT_PAIRS},
    "spirv": FOR_HVX | {Opcode.DOT_PAIRS, Opcode.SPREAD_BYTES},
    "opencl": (FOR_SHADERS - {Opcode.MEMBER})
    | FOR_HVX
    | {Opcode.DOT_PAIRS, Opcode.DOT_BYTES, Opcode.SPREAD_BYTES},
}


def written(write):
    builder = Builder(INT32, VectorFloats.EXACT, keeps_subnormals=False)
    write(builder)
    return builder.finish("kernel", [FLOATS, WORDS, HALVES])


def _matrix(builder):
    address = builder.matrix_at(FLOATS, ZERO, 16)
    return builder.load_here(address, FLOAT32, 1, Matrix("total", 16, 16))


def using(op):
    """An emitter does not check types, so three integer vectors do for any op."""
    detail = {Opcode.LANE: 0, Opcode.SHUFFLE: (1, 0, 3, 2), Opcode.ACROSS_SUBGROUP: "add"}.get(op)
    detail = {Opcode.SIZE: Symbol("n", 1, 9).size, Opcode.BROADCAST: 1}.get(op, detail)
    detail = PairDot.VDPBF16PS if op is Opcode.DOT_PAIRS else detail

    def write(builder):
        args = [] if op in WITHOUT_ARGUMENTS else [builder.load(WORDS, ZERO, 4)] * 3
        builder.emit(op, INT32, 4, *args, detail=detail)

    return written(write)


@pytest.mark.parametrize("emitter", EMITTERS)
def test_an_emitter_writes_each_op_or_refuses_it(emitter):
    for op in Opcode:
        if op in LACKS[emitter]:
            with pytest.raises(InternalError, match=rf"= {op}\(.* is not implemented"):
                EMITTERS[emitter](using(op))
        elif op in FOR_MATRICES:
            EMITTERS[emitter](written(lambda b, op=op: b.emit_here(op, *[_matrix(b)] * 4)))
        else:
            EMITTERS[emitter](using(op))


@pytest.mark.parametrize(
    ("emitter", "write"),
    [
        ("llvm", Builder.barrier),
        ("llvm", _matrix),
        ("llvm", lambda b: b.atomic(Atomic.AND, WORDS, ZERO, b.constant(1, INT32))),
        ("hexagon", lambda b: b.atomic(Atomic.OR, WORDS, ZERO, b.constant(1, INT32))),
        ("opencl", _matrix),
        ("opencl", lambda b: b.atomic(Atomic.OR, WORDS, ZERO, b.constant(1, INT32))),
        ("opencl", lambda b: b.load_pairs(HALVES, ZERO, 4)),
        ("spirv", lambda b: b.prefetch(FLOATS, ZERO)),
        ("spirv", lambda b: b.load_pairs(HALVES, ZERO, 4)),
    ],
)
def test_an_emitter_refuses_a_statement_that_it_lacks(emitter, write):
    with pytest.raises(InternalError, match="is not implemented"):
        EMITTERS[emitter](written(write))


def test_a_name_is_not_an_op():
    with pytest.raises(InternalError, match="invalid"):
        verify_loops(using("add"))


def test_a_value_must_be_defined_before_it_is_used():
    verify_loops(function := using(Opcode.ADD))
    for broken in replace(function, body=function.body[::-1]), replace(function, constants=()):
        with pytest.raises(InternalError, match="invalid"):
            verify_loops(broken)


def test_each_hvx_op_has_its_routine():
    routines = vector_routines(scalarised=False)
    assert all(f"@{op}(" in routines for op in FOR_HVX)


def test_ops_and_atomics_print_as_their_names():
    def write(builder):
        builder.atomic(Atomic.MAX, WORDS, ZERO, builder.load(WORDS, ZERO) >> 1)

    assert repr(written(write)).splitlines()[-2:] == [
        "  %4: int32 = shr(%2, 1)",
        "  b1[0 + 0] = atomic max %4",
    ]


@pytest.mark.parametrize("pairs", [False, True])
def test_a_panels_offsets_agree_with_its_packing(pairs):
    panel, depth, columns = Panel(4, pairs), 6, 12
    matrix = np.arange(depth * columns).reshape(depth, columns)
    shape, order = panel.arrangement(1, depth, columns)
    packed, steps = matrix.reshape(shape).transpose(order).ravel(), 2 if pairs else 1
    number, step = Axis("panel", 3), Axis("step", depth)
    offset = panel.offset(depth, number.index, step.index)
    for at in range(3):
        for k in range(0, depth, steps):
            row = packed[offset.evaluate({number: at, step: k}) :][: 4 * steps]
            assert list(row) == list(matrix[k : k + steps, 4 * at : 4 * at + 4].T.ravel())
