"""Picks each kernel's schedule from its sizes and the device's properties."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from staged.ir.dtypes import FLOAT16, FLOAT32
from staged.ir.index import Axis, volume
from staged.ir.scalar import Expr
from staged.ir.sizes import ceil_div, minimum, most
from staged.lower.kernel import Blocked, Buffer, Kernel
from staged.lower.looped import Looped
from staged.lower.schedules import general
from staged.lower.schedules.evaluation import Machine, Schedule, Writer
from staged.lower.schedules.fourier import length_of, line_axes, transform_line
from staged.lower.schedules.gpu import attention
from staged.lower.schedules.gpu.group_tile import GroupTile
from staged.lower.schedules.gpu.quads import LANES
from staged.lower.schedules.gpu.reductions import team_columns, team_rows
from staged.lower.schedules.gpu.register_tile import RegisterTile, SplitTile
from staged.lower.schedules.gpu.resident import Resident
from staged.lower.schedules.gpu.shared_tile import CooperativeTile, SharedTile, WorkgroupTile
from staged.lower.schedules.gpu.subgroup_tile import SubgroupTile
from staged.lower.schedules.gpu.team import WORKGROUP, Team
from staged.lower.schedules.lines import Crew
from staged.lower.schedules.sorting import sort_line
from staged.lower.schedules.windows import has_overlapping_windows, is_wide_enough, windows
from staged.targets.gpu_profile import GpuProfile, Style

#: Fewer invocations than this leave much of a GPU idle.
_BUSY = 8192
_WIDEST_WORKGROUP = 256
_GUARANTEED_SHARED_BYTES = 16384
_FEW_ROWS = 4
_FEWEST_BLOCKS, _FEW_KEYS = 32, 512
#: A part of a sum must be long enough to repay storing it and reading it back.
_SHALLOWEST_PART = 128


def _largest(axes: Sequence[Axis]) -> int:
    """How many points these axes have at their bounds, for which every choice is made."""
    return most(volume(axes))


def _power_of_two_within(limit: int) -> int:
    return 1 << max(limit, 1).bit_length() - 1


def _has_teams(profile: GpuProfile) -> bool:
    """Whether workgroups and shared memory are large enough for teams. Only a mask denies it."""
    return profile.workgroup_size >= WORKGROUP and profile.shared_bytes >= _GUARANTEED_SHARED_BYTES


def _likes_teams(profile: GpuProfile) -> bool:
    return _has_teams(profile) and profile.style is not Style.SOFTWARE


def tiles(kernel: Kernel, profile: GpuProfile) -> list[Schedule]:
    """The ways to run a product on this device. The first is the likeliest to be fastest."""
    _, rows, columns = (most(axis.size) for axis in kernel.axes)
    if kernel.codes and kernel.reductions[0].dtype == FLOAT32:
        return _group_tiles(kernel, profile)
    registers, split, shared = (
        kind(kernel, profile) for kind in (_register_tiles, _split_tiles, _shared_tiles)
    )
    if _likes_teams(profile) and split and (rows <= _FEW_ROWS or _largest(kernel.axes) < _BUSY):
        ranked = split + registers + shared
    elif profile.style is Style.DESKTOP and min(rows, columns) >= 16:
        ranked = shared + registers + split[:1]
    else:
        ranked = registers + shared + split[:1]
    return list(dict.fromkeys(ranked))


def _group_tiles(kernel: Kernel, profile: GpuProfile) -> list[Schedule]:
    rows, groups = most(kernel.axes[1].size), _largest(kernel.reductions[0].bound)
    alone: list[Schedule] = [GroupTile(min(height, rows)) for height in (4, 2)]
    split: list[Schedule] = [
        GroupTile(min(rows, _FEW_ROWS), team, profile.subgroup_operations)
        for team in (WORKGROUP, 16, 4)
        if _has_teams(profile) and team <= groups
    ]
    is_small = rows <= _FEW_ROWS or _largest(kernel.axes) < _BUSY
    return list(
        dict.fromkeys(split + alone if _likes_teams(profile) and is_small else alone + split[:1])
    )


def _register_tiles(kernel: Kernel, profile: GpuProfile) -> list[Schedule]:
    _, rows, columns = (most(axis.size) for axis in kernel.axes)
    is_large = profile.style is Style.DESKTOP and _largest(kernel.axes) >= 64 * _BUSY
    heights = (8, 4, 2) if is_large or profile.style is Style.SOFTWARE else (4, 8, 2)
    alone: list[Schedule] = [RegisterTile(min(height, rows)) for height in heights]
    size, is_word = profile.subgroup_size, kernel.reductions[0].dtype.itemsize == 4
    if not (profile.subgroup_shuffles and is_word) or -columns % (size * LANES) > columns // 2:
        return alone
    # A software driver loads lane by lane, and moves a value between lanes in one instruction.
    # Tiles of one height share a shader. Taller ones load less, and even ones waste no rows.
    short, tall = min(2 * size, 16, rows), ceil_div(rows, ceil_div(rows, min(5 * size, 40)))
    prefers_tall = profile.style is Style.SOFTWARE and not profile.compiles_slowly
    shuffled = [
        SubgroupTile(height, size) for height in (short, tall)[:: -1 if prefers_tall else 1]
    ]
    return [*shuffled, *alone[:2]] if profile.style is Style.SOFTWARE else [*alone, shuffled[0]]


def _split_tiles(kernel: Kernel, profile: GpuProfile) -> list[Schedule]:
    rows, quads = most(kernel.axes[1].size), ceil_div(_largest(kernel.reductions[0].bound), LANES)
    return [
        SplitTile(min(rows, _FEW_ROWS), team, profile.subgroup_operations)
        for team in (WORKGROUP, 32, 16, 4)
        if _has_teams(profile) and 2 * team <= quads
    ]


def _shared_tiles(kernel: Kernel, profile: GpuProfile) -> list[Schedule]:
    (_, rows, columns), (total,) = (most(axis.size) for axis in kernel.axes), kernel.reductions
    # Each pair has the larger tile first, which needs a large product to fill the device.
    order = 1 if _largest(kernel.axes) >= 128 * _BUSY and min(rows, columns) >= 64 else -1
    found: list[WorkgroupTile] = []
    if _takes_matrices(kernel, profile):
        # Four subgroups reuse the most. Narrow ones must be more, or their sums would spill.
        subgroup = _matrix_subgroup(profile)
        size = 4 * subgroup if subgroup >= 32 else _WIDEST_WORKGROUP
        found += [_cooperative(profile, side, side, size) for side in (64, 32)[::order]]
    found += [SharedTile(16, 8, 4, 2), SharedTile(8, 8, 4, 1)][::order]
    return [
        tile
        for tile in (*found, SharedTile(16, 16, 8, 2))
        if rows > _FEW_ROWS and tile.workgroup <= profile.workgroup_size
        if tile.shared_bytes(total.dtype) <= profile.shared_bytes
    ]


def _matrix_subgroup(profile: GpuProfile) -> int:
    return profile.matrix_subgroup_size or profile.subgroup_size


def _cooperative(profile: GpuProfile, height: int, width: int, size: int) -> CooperativeTile:
    """A tile of `height` by `width` for about `size` invocations, in a grid that is near square."""
    rows, columns = height // profile.matrix_shape[0], width // profile.matrix_shape[1]
    subgroup = _matrix_subgroup(profile)
    count = max(size // subgroup, 1)
    down = min(_power_of_two_within(math.isqrt(count)), rows)
    across = min(count // down, columns)
    repeats = rows // down, columns // across
    return CooperativeTile(profile.matrix_shape, subgroup, (down, across), repeats)


def _takes_matrices(kernel: Kernel, profile: GpuProfile) -> bool:
    operands = kernel.reductions[0].args[0].args
    return profile.cooperative_matrices and all(map(_is_float16, operands))


def _is_float16(operand: Expr) -> bool:
    return operand.dtype == FLOAT32 and operand.op == "convert" and operand.args[0].dtype == FLOAT16


def choose(kernel: Kernel, machine: Machine, profile: GpuProfile, widest: int = 0) -> Schedule:
    """The schedule for any kernel but a product. `widest` bounds the size of its workgroup."""
    widest = _power_of_two_within(min(widest or _WIDEST_WORKGROUP, profile.workgroup_size))
    usual = general.choose(kernel, machine)
    if kernel.line_op and _has_teams(profile):
        length = most(kernel.axes[-1].size) if kernel.line_op == "sorted" else length_of(kernel)
        size = min(_power_of_two_within(length // 4), widest)
        return partial(_lines_in_teams, size=size) if size > LANES else usual
    if usual is general.pointwise and has_overlapping_windows(kernel) and is_wide_enough(kernel):
        # Unrolled windows with unaligned 16-bit loads would take a driver seconds to compile.
        return usual if machine.is_ragged and kernel.axes[-1].size % LANES else windows
    if not kernel.reductions or kernel.mixes or not _likes_teams(profile):
        return usual
    terms = max(_largest(reduction.bound) for reduction in kernel.reductions)
    by_subgroups = profile.subgroup_operations
    if usual is general.rows:
        size = _power_of_two_within(max(terms, _largest(kernel.inner)) // (2 * LANES))
        size = widest if size > _WIDEST_WORKGROUP else min(size, WORKGROUP)
        return partial(team_rows, size=size, by_subgroups=by_subgroups) if size > 1 else usual
    vectors = ceil_div(_largest(kernel.axes), LANES)
    size = _power_of_two_within(min(terms // 8, _BUSY // vectors, WORKGROUP // min(vectors, 8)))
    return partial(team_columns, size=size, by_subgroups=by_subgroups) if size > 1 else usual


def _lines_in_teams(writer: Writer, size: int) -> None:
    kernel, is_sort = writer.kernel, writer.kernel.line_op == "sorted"
    team = Team(writer, volume(kernel.axes[:-1] if is_sort else line_axes(kernel)), size, size)
    (sort_line if is_sort else transform_line)(writer, team.job, Crew(writer.builder, team.each))


def attention_rows(
    profile: GpuProfile, batch: int, rows: int, row_scratch: Sequence[Buffer]
) -> int | None:
    """The rows in a block of attention. None where separate launches fill the device better."""
    blocks, keys = ceil_div(rows, attention.ROWS), max(most(x.size) for x in row_scratch)
    is_idle = most(batch * blocks) < _FEWEST_BLOCKS and keys > _FEW_KEYS
    if is_idle or not _likes_teams(profile):
        return None
    return minimum(ceil_div(rows, blocks), attention.ROWS)


def attention_tile(blocked: Blocked, profile: GpuProfile) -> WorkgroupTile:
    """The tile for both of its products."""
    size = _power_of_two_within(min(_WIDEST_WORKGROUP, profile.workgroup_size))
    across = attention.KEYS // LANES
    plain = SharedTile(size // across, across, attention.ROWS * across // size, 1)
    # Intel's matrices need an address for each row, and with two products those spill.
    has_matrices = all(_takes_matrices(blocked.stages[at], profile) for at in (0, -1))
    if not has_matrices or profile.matrix_subgroup_size:
        return plain
    tile = _cooperative(profile, attention.ROWS, attention.KEYS, size)
    fits = attention.ROWS <= tile.workgroup <= size
    return tile if fits and attention.shared_bytes(tile) <= profile.shared_bytes else plain


def depth_parts(profile: GpuProfile, kernel: Kernel) -> int:
    """Into how many parts, at most, a product's sums should be split to fill the device."""
    results, depth = _largest(kernel.axes), _largest(kernel.reductions[0].bound)
    enough = _BUSY * (64 if profile.style is Style.DESKTOP else 16)
    if not _likes_teams(profile) or most(kernel.axes[1].size) <= _FEW_ROWS:
        return 1
    return min(enough // results, depth // _SHALLOWEST_PART)


def loop_workgroup(looped: Looped, profile: GpuProfile) -> int:
    """The invocations that run a loop. A software driver takes its subgroups in turn anyway."""
    if not _likes_teams(profile):
        return min(profile.subgroup_size, profile.workgroup_size)
    is_tiny = all(most(stage.work) < _BUSY for stage in looped.stages)
    return _power_of_two_within(
        min(WORKGROUP if is_tiny else _WIDEST_WORKGROUP, profile.workgroup_size)
    )


def loop_stage(kernel: Kernel, machine: Machine, profile: GpuProfile) -> Schedule:
    """The schedule for a kernel in such a loop. Its products are too small to repay a tile."""
    if kernel.codes:
        return GroupTile(1) if kernel.reductions[0].dtype == FLOAT32 else RegisterTile(1)
    if kernel.line_op:
        return lambda writer: _lines_in_teams(writer, writer.builder.workgroup)
    untiled = replace(kernel, panel=None)

    def schedule(writer: Writer) -> None:
        writer = replace(writer, kernel=untiled)
        resident = Resident.of(writer) if profile.style is Style.SOFTWARE else None
        (resident or choose(untiled, machine, profile, WORKGROUP))(writer)

    return schedule
