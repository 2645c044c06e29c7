"""The exported entry point, in LLVM IR."""

from __future__ import annotations

import struct

from staged.ir.sizes import least, varies
from staged.targets.bases import in_base_order
from staged.targets.linking import packing
from staged.targets.linking.sizes import SizeWriter
from staged.targets.linking.steps import bases_table
from staged.targets.program import ALIGNMENT, Program
from staged.tools.exporting.interface import Interface, Status
from staged.tools.exporting.sized_entry import CHECKED_RUN, sized_functions

_LAUNCHING = """
%Call = type { ptr, ptr, ptr }         ; parallel_for, pool, scratch
%Launch = type { ptr, ptr, ptr, ptr }  ; kernel, bases, places, scratch

define internal void @task(ptr %launch, i32 %task, i32 %thread) nounwind {
  %fields = load %Launch, ptr %launch
  %kernel = extractvalue %Launch %fields, 0
  %bases = extractvalue %Launch %fields, 1
  %places = extractvalue %Launch %fields, 2
  %scratch = extractvalue %Launch %fields, 3
FIND_OWN_SCRATCH
  %wide = zext i32 %task to i64
  call void %kernel(ptr %bases, ptr %places, ptr %own, i64 %wide)
  ret void
}

define internal void @launch(ptr %call, i32 %step, ptr %kernel, i32 %tasks, ptr %bases, ptr %places)
    nounwind {
entry:
  %launch = alloca %Launch
  %fields = load %Call, ptr %call
  %parallel.for = extractvalue %Call %fields, 0
  %pool = extractvalue %Call %fields, 1
  %scratch = extractvalue %Call %fields, 2
  %first = insertvalue %Launch poison, ptr %kernel, 0
  %second = insertvalue %Launch %first, ptr %bases, 1
  %third = insertvalue %Launch %second, ptr %places, 2
  %all = insertvalue %Launch %third, ptr %scratch, 3
  store %Launch %all, ptr %launch
  %has.threads = icmp ne ptr %parallel.for, null
  %has.tasks = icmp ugt i32 %tasks, 1
  %shares = and i1 %has.threads, %has.tasks
  br i1 %shares, label %share, label %run
share:
  call void %parallel.for(ptr %pool, ptr @task, ptr %launch, i32 %tasks)
  ret void
run:
  %task = phi i32 [0, %entry], [%next, %run]
  call void @task(ptr %launch, i32 %task, i32 0)
  %next = add i32 %task, 1
  %more = icmp ult i32 %next, %tasks
  br i1 %more, label %run, label %end
end:
  ret void
}

define internal i1 @is_usable(ptr %pointer, i32 %alignment) nounwind {
  %address = ptrtoint ptr %pointer to i32
  %mask = sub i32 %alignment, 1
  %excess = and i32 %address, %mask
  %is.aligned = icmp eq i32 %excess, 0
  %exists = icmp ne ptr %pointer, null
  %both = and i1 %is.aligned, %exists
  ret i1 %both
}

define internal i1 @all_zero(ptr %words, i32 %count) nounwind {
entry:
  br label %test
test:
  %at = phi i32 [0, %entry], [%next, %look]
  %is.end = icmp eq i32 %at, %count
  br i1 %is.end, label %end, label %look
look:
  %place = getelementptr i32, ptr %words, i32 %at
  %word = load i32, ptr %place
  %next = add i32 %at, 1
  %is.zero = icmp eq i32 %word, 0
  br i1 %is.zero, label %test, label %end
end:
  ret i1 %is.end
}
"""
#: Where a thread's share varies, a call's scratch is a pair: the address, and that share's bytes.
_OWN_VARYING_SCRATCH = """\
  %pair = load { ptr, i64 }, ptr %scratch
  %start = extractvalue { ptr, i64 } %pair, 0
  %share = extractvalue { ptr, i64 } %pair, 1
  %before = zext i32 %thread to i64
  %offset = mul i64 %before, %share
  %own = getelementptr i8, ptr %start, i64 %offset"""


def workspace_bytes(program: Program, alarm_bytes: int) -> int:
    """Room to align it, the arena, and the guard's alarms."""
    return ALIGNMENT + program.arena_bytes + packing.aligned(alarm_bytes)


def entry_point(interface: Interface, program: Program, alarm_bytes: int, header: bytes) -> str:
    """It needs `@steps`, and the weights' symbol if they are linked in.

    Weights that are passed must start with `header`.
    """
    tensors = [f"%tensor{at}" for at in range(len(interface.tensors))]
    passed = ["%weights"] * bool(interface.weights_bytes)
    parameters = [*tensors, *passed, "%workspace", "%parallel.for", "%pool"]
    given, workspace = interface.sizes, interface.workspace
    assert workspace is not None
    sizes, lines = SizeWriter(given.symbols, "%given"), ["  %call = alloca %Call"]
    arena_bytes, alarm_bytes = given.restated((program.arena_bytes, alarm_bytes))

    def require(name: str, condition: str, failure: Status) -> None:
        lines.append(f"  {name} = {condition}")
        lines.append(
            f"  br i1 {name}, label {name}.holds, label %{failure.name}\n{name[1:]}.holds:"
        )

    scratch_start = sizes.wide(workspace.nbytes - ALIGNMENT)
    lines.append(f"""\
  %address = ptrtoint ptr %workspace to i32
  %negated = sub i32 0, %address
  %padding = and i32 %negated, {ALIGNMENT - 1}
  %arena = getelementptr i8, ptr %workspace, i32 %padding
  %alarms = getelementptr i8, ptr %arena, i64 {sizes.wide(arena_bytes)}
  %scratch = getelementptr i8, ptr %arena, i64 {scratch_start}""")
    scratch = "%scratch"
    own = f"  %own = getelementptr [{workspace.thread_bytes} x i8], ptr %scratch, i32 %thread"
    if varies(workspace.thread_bytes):
        scratch, own = "%pair", _OWN_VARYING_SCRATCH
        lines.append(f"""\
  %pair = alloca {{ ptr, i64 }}
  %start = insertvalue {{ ptr, i64 }} poison, ptr %scratch, 0
  %both = insertvalue {{ ptr, i64 }} %start, i64 {sizes.wide(workspace.thread_bytes)}, 1
  store {{ ptr, i64 }} %both, ptr %pair""")
    lines += [f"  %symbols = alloca [{len(program.symbols)} x i64]"] * bool(program.symbols)
    for at, symbol in enumerate(program.symbols):
        place = f"%symbol{at}"
        lines.append(f"  {place} = getelementptr i64, ptr %symbols, i32 {at}")
        lines.append(f"  store i64 {sizes.wide(given.traced[symbol])}, ptr {place}")
    named = sorted(zip(interface.tensors, tensors, strict=True), key=lambda its: its[0].position)
    inputs, donated, outputs = (
        [name for tensor, name in named if tensor.role == role]
        for role in ("input", "donated", "output")
    )
    outputs += ["%alarms"] * bool(alarm_bytes)
    weights = passed or [f"@{packing.WEIGHTS}" if program.weights else "null"]
    lines.append(bases_table(in_base_order(inputs, donated, outputs, weights, ["%arena"])))

    wanted = [
        (name, tensor.alignment, tensor.type.size)
        for name, tensor in zip(tensors, interface.tensors, strict=True)
        if tensor.type.size
    ]
    wanted += [("%workspace", 1, 1), *((name, interface.weights_alignment, 1) for name in passed)]
    for name, alignment, size in wanted:
        fits = f"call i1 @is_usable(ptr {name}, i32 {alignment})"
        if least(size) < 1:  # malloc(0) may give a null pointer.
            lines.append(f"  {name}.usable = {fits}")
            lines.append(f"  {name}.empty = icmp eq i64 {sizes.wide(size)}, 0")
            fits = f"or i1 {name}.usable, {name}.empty"
        require(f"{name}.fits", fits, Status.MISALIGNED)
    for at, (word,) in enumerate(struct.iter_unpack("<q", header * len(passed))):
        lines.append(f"  %header{at} = getelementptr i64, ptr %weights, i32 {at}")
        lines.append(f"  %word{at} = load i64, ptr %header{at}")
        require(f"%matches{at}", f"icmp eq i64 %word{at}, {word}", Status.WRONG_WEIGHTS)
    lines.append(f"""\
  %first = insertvalue %Call poison, ptr %parallel.for, 0
  %second = insertvalue %Call %first, ptr %pool, 1
  %all = insertvalue %Call %second, ptr {scratch}, 2
  store %Call %all, ptr %call
  call void @steps(ptr %bases, ptr %call{", ptr %symbols" * bool(program.symbols)})""")
    words = sizes.narrow(alarm_bytes // 4)
    require("%calm", f"call i1 @all_zero(ptr %alarms, i32 {words})", Status.OUT_OF_RANGE)
    lines += ["  br label %OK", *(f"{s.name}:\n  ret i32 {s.value}" for s in Status), "}", ""]
    pointers = ", ".join(f"ptr {name}" for name in parameters)
    if given.symbols:
        lines.append(sized_functions(interface, parameters))
        head = f"define internal i32 @{CHECKED_RUN}(ptr %given, {pointers}) nounwind {{"
    else:
        head = f"define i32 @{interface.entry}({pointers}) nounwind {{"
    return _LAUNCHING.replace("FIND_OWN_SCRATCH", own) + "\n".join([head, *sizes.lines, *lines])
