"""Stage objects, the verifiers, and what is generated for machines other than this one."""

import json
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged import Target, nn
from staged.errors import InternalError, TargetError
from staged.ir.graph import Graph, Var
from staged.ir.tensor_type import TensorType
from staged.ir.verify import verify
from staged.lower.kernel import verify_kernel
from staged.lower.loops import verify_loops
from staged.lower.spirv import grammar
from staged.support import host
from tests import cpu_only
from tests.harness import (
    SPIRV_TOOLS,
    assert_same,
    lowering_of,
    normal,
    on_each_target,
    run_python,
    tool,
)
from tests.transformer import block, block_params


def layer(w, x):
    return nn.softmax(x @ w)


ARGS = staged.freeze(normal(64, 128)), normal(48, 64)


@on_each_target
def test_every_stage_prints(target):
    f = staged.compile(layer, target=target, precision="float16")
    line = f"test_stages.py:{layer.__code__.co_firstlineno + 1}"
    assert f"dot(x, w, batch=0)  # {line}" in str(f.trace(*ARGS))
    assert "name=softmax" in str(f.trace(*ARGS).graph)
    lowered = f.lower(*ARGS)
    assert "convert(w, dtype=float16)" in lowered.as_text("precision")
    assert "reduce_max" in str(lowered.graph) and "softmax" not in str(lowered.graph)
    assert "packed for a contraction" in lowered.as_text("prepare")
    # The guard's own launches come first and last.
    assert len(lowered.kernels) == 5 and line in lowered.kernels[2]
    assert "fma(" in lowered.as_text("loops")
    assert "kernel1" in str(lowered.compile())
    assert_same(lowered.compile()(*ARGS), f(*ARGS))


def test_generated_code_is_the_same_in_every_process_and_holds_no_weights():
    program = """
        import hashlib, sys, staged
        from tests.transformer import block, block_params, normal
        params = staged.freeze({k: v * int(sys.argv[1]) for k, v in block_params(32, 2).items()})
        for target, form in ("cpu", "llvm"), ("vulkan", "spirv"):
            lowered = staged.compile(block, target=target).lower(params, normal(1, 9, 32))
            print(hashlib.sha256((lowered.as_text() + lowered.as_text(form)).encode()).hexdigest())
    """
    first, second = (run_python(program, seed, PYTHONHASHSEED=seed) for seed in "12")
    assert len(first.stdout.split()) == 2, first.stderr
    assert first.stdout == second.stdout


def test_the_verifiers_refuse_broken_programs():
    lowered = staged.compile(layer).lower(*ARGS)
    graph, lowering = lowered.graph, lowering_of(lowered)
    with pytest.raises(InternalError, match="not defined"):
        verify(replace(graph, nodes=graph.nodes[::-1]))
    wrong = Var(TensorType((1,), np.dtype("float32")))
    with pytest.raises(InternalError, match="should give"):
        verify(Graph(graph.inputs, (replace(graph.nodes[0], outputs=(wrong,)),), (wrong,)))
    kernel = lowering.launches[0].kernel
    short = replace(kernel.buffers[0], size=kernel.buffers[0].size - 1)
    with pytest.raises(InternalError, match="does not fit"):
        verify_kernel(replace(kernel, buffers=(short, *kernel.buffers[1:])))
    with pytest.raises(InternalError, match="invalid"):
        verify_loops(replace(lowering.functions[0], constants=()))


#: A vector that is stored on the stack, or read from it.
_SPILL = r"[xyz]mm\d+, -?\d*\(%r[sb]p|\(%r[sb]p\), %[xyz]mm|\b[qd]\d+, \[sp"


def innermost_loops(assembly):
    pattern = r"^(\.LBB\w+):.*\n((?:(?!\.LBB\w+:).*\n)*?)\s+(?:j\w+|b(?:\.\w+)?)\s+\1$"
    return [match[2] for match in re.finditer(pattern, assembly, re.MULTILINE)]


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize(
    ("features", "multiply_add", "per_step"),
    [("avx512", r"vfmadd.*zmm", 24), ("avx2", r"vfmadd.*ymm", 12), ("neon", r"fmla.*\.4s", 24)],
)
def test_the_register_tile_does_not_spill(features, multiply_add, per_step, precision):
    """These are compiled and read, not run."""
    target = Target.cpu(features=features, system="linux")
    f = staged.compile(layer, target=target, precision=precision)
    loop = max(innermost_loops(f.lower(*ARGS).as_text("assembly")), key=len)
    assert len(re.findall(multiply_add, loop)) == 4 * per_step
    assert not re.search(rf"{_SPILL}|call|\bbl\b", loop)


@pytest.mark.parametrize("l2_bytes", [1 << 19, 1 << 20])
def test_an_epilogue_s_constants_do_not_displace_the_sums(l2_bytes):
    def f(w, x):
        return staged.nn.gelu(x @ w, approximate=False).astype(np.float16)

    target = Target.cpu(features="avx512", threads=2, system="linux")
    target = replace(target, l1_bytes=48 << 10, l2_bytes=l2_bytes)
    arguments = staged.freeze(np.zeros((768, 3072), "f")), np.zeros((128, 768), "f")
    text = (
        staged.compile(f, target=target, precision="float16").lower(*arguments).as_text("assembly")
    )
    tiles = [x for x in innermost_loops(text) if x.count("vfmadd231ps") >= 96]
    assert tiles and not any(re.search(_SPILL, x) for x in tiles)


@pytest.mark.parametrize("features", ["avx512", "avx2", "baseline", "neon"])
def test_no_instruction_set_calls_a_library(features):
    def f(params, x, halves, wide):
        rest = [snp.sin(wide) ** snp.floor(wide), wide.astype(snp.float16), snp.sqrt(halves)]
        return block(params, x), rest, halves.astype(snp.uint64) // 3, halves.astype(snp.bfloat16)

    args = block_params(24, 2), normal(1, 7, 24), normal(19, dtype="f2"), normal(19, dtype="f8")
    target = Target.cpu(features=features, system="linux")
    lowered = staged.compile(f, target=target, precision=None).lower(*args)
    callees = re.findall(
        r"^\s+(?:callq?|bl|jmp|b)\s+([^.\s]\S*)", lowered.as_text("assembly"), re.M
    )
    assert callees and all(name.startswith("kernel") for name in callees)


def test_code_for_another_processor_is_refused_rather_than_run():
    features = "neon" if host.processor()[0] == "x86_64" else "avx2"
    with pytest.raises(TargetError, match="cannot run here"):
        staged.compile(layer, target=Target.cpu(features=features))(*ARGS)


def test_printed_spirv_assembles():
    f = staged.compile(lambda x: snp.where(x > 0, snp.log(x), -np.inf).max(1), target="vulkan")
    text = f.lower(normal(4, 8, dtype=np.float16)).as_text("spirv")
    command = [tool("spirv-as"), "--target-env", "vulkan1.1", "-o", "-", "-"]
    binary = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    assert subprocess.run([tool("spirv-val"), "-"], input=binary, check=False).returncode == 0


def test_spirv_numbers_match_the_khronos_grammar():
    cpu_only.needs("Khronos' grammar")
    folder = SPIRV_TOOLS / "include/spirv/unified1"
    core = json.loads((folder / "spirv.core.grammar.json").read_text())
    glsl = json.loads((folder / "extinst.glsl.std.450.grammar.json").read_text())
    opcodes = {entry["opname"][2:]: entry["opcode"] for entry in core["instructions"]}
    assert grammar.OPCODES.items() <= opcodes.items()
    assert grammar.GLSL.items() <= {e["opname"]: e["opcode"] for e in glsl["instructions"]}.items()
    kinds = {kind["kind"]: kind.get("enumerants") for kind in core["operand_kinds"]}
    for kind, ours in grammar.ENUMERANTS.items():
        assert (
            ours.items() <= {e["enumerant"]: int(str(e["value"]), 0) for e in kinds[kind]}.items()
        )
