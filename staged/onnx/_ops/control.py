"""`If`, `Scan` and `Loop`. A subgraph arrives as a function that returns a list."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import staged.numpy as snp
from staged.errors import ShapeError, StagedError, UnsupportedError
from staged.frontend import (
    LONGEST_ARGUMENT,
    Array,
    constant_value,
    finds_sizes,
    found_size,
    maximum,
    settled_value,
    static_value,
    varies,
)
from staged.onnx._ops.shapes import integers
from staged.onnx._table import STATIC_HINT, DataDependent, counted, one, op, static
from staged.transforms.control_flow import cond, scan, while_loop

_Body = Callable[..., list[Array]]
_MOST_UNROLLED = 1000
#: More than a `scan` can count. Exporters write the largest integer for "no limit".
_UNLIMITED = 2**31 - 1


@op("If")
def _if(condition: Array, then_branch: _Body, else_branch: _Body) -> tuple[Array, ...]:
    condition = snp.reshape(condition, ())
    known = constant_value(condition)
    if known is not None and varies(known.item()):
        # One compilation can serve both branches, unless a shape may follow from the choice.
        with contextlib.suppress(StagedError):
            results = cond(condition, then_branch, else_branch)
            if all(map(_is_data, results)):
                return tuple(results)
        sides = (
            (then_branch, else_branch, 1 - known.item()),
            (else_branch, then_branch, known.item()),
        )
        for side in sides if finds_sizes() else ():
            with contextlib.suppress(StagedError):
                return _unless_empty(condition, *side)
        known = static_value(condition)
    elif known is None:
        try:
            return tuple(cond(condition, then_branch, else_branch))
        except StagedError as error:  # The branch that is not taken may not suit these shapes.
            if (known := static_value(condition)) is None:
                if (size := found_size(condition)) is not None:
                    return tuple(then_branch() if size > 0 else else_branch())
                if not (isinstance(error, ShapeError) and error.args[0].startswith("the branches")):
                    raise
                cause = f"a shape depends on data: {error.args[0]}"
                raise DataDependent(cause, STATIC_HINT) from None
    return tuple(then_branch() if known else else_branch())


def _unless_empty(condition: Array, empty: _Body, other: _Body, flag: int) -> tuple[Array, ...]:
    """For a branch that only gives empty results, as a detector's does when it has no boxes.

    The other branch always runs, and its results are cut to nothing where the size `flag` is 0.
    """
    blanks = cond(condition, empty, empty)  # For their types.
    if not all(not isinstance(x, list) and x.shape[:1] == (0,) for x in blanks):
        raise ShapeError("the branch is not empty")
    results = other()
    if [(x.shape[1:], x.dtype) for x in results] != [(x.shape[1:], x.dtype) for x in blanks]:
        raise ShapeError("the branches differ in more than a length")
    return tuple(x[: x.shape[0] * flag] for x in results)


def _is_data(x: Array) -> bool:
    return not isinstance(x, list) and (varies(*x.shape) or x.size > LONGEST_ARGUMENT)


@op("Scan")
def scan_op(
    *inputs: Array,
    body: _Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Array, ...]:
    count = len(inputs) - num_scan_inputs

    def step(state: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
        results = body(*state, *slices[1:], trip=slices[0])
        return results[:count], results[count:]

    def each(*columns: Sequence[Any]) -> Any:
        return itertools.zip_longest(*columns, fillvalue=0)

    given = each(inputs[count:], scan_input_axes, scan_input_directions)
    xs = [snp.moveaxis(x, axis, 0)[:: -1 if flips else 1] for x, axis, flips in given]
    state, ys = scan(step, list(inputs[:count]), [snp.arange(xs[0].shape[0]), *xs])
    found = each(ys, scan_output_axes, scan_output_directions)
    return *state, *(snp.moveaxis(y[:: -1 if flips else 1], 0, axis) for y, axis, flips in found)


@op("Loop")
def _loop(
    limit: Array = None, condition: Array = None, *initial: Array, body: _Body, outputs: int
) -> tuple[Array, ...]:
    """A `scan` if the trips can be counted, since that has a gradient.

    Otherwise it is a `while_loop`. If it stacks results, that only counts the trips for a `scan`.
    As a last resort it is unrolled.
    """
    condition = snp.asarray(True) if condition is None else snp.reshape(condition, ())
    limit = None if limit is None else snp.reshape(limit, ())
    stacks = outputs > len(initial)

    def run(trip: Array, *values: Array) -> list[Array]:
        return body(trip, *values, trip=trip)[: 1 + outputs]

    if not any(isinstance(value, list) for value in initial):
        with contextlib.suppress(DataDependent, ShapeError):
            return _counted(limit, condition, list(initial), run, stacks)
        with contextlib.suppress(DataDependent, ShapeError):
            trips, *state = _conditional(limit, condition, list(initial), run)
            return _scanned(counted(trips), list(initial), run) if stacks else tuple(state)
    return _unrolled(limit, condition, list(initial), run)


def _counted(
    limit: Array, condition: Array, initial: list[Array], body: _Body, stacks: bool
) -> tuple[Array, ...]:
    value_of = settled_value if stacks else constant_value
    trips, starts = None if limit is None else value_of(limit), value_of(condition)
    length: int = 0
    if starts is None or starts.item() != 0:
        is_found = trips is None and limit is not None and stacks and finds_sizes()
        if starts is None or not (is_found or (trips is not None and trips.item() < _UNLIMITED)):
            raise DataDependent("the loop cannot be counted")
        length = 2 if trips is None else maximum(trips.item(), 0) * starts.item()

    def to_the_end(*values: Array) -> list[Array]:
        results = body(*values)
        known = constant_value(results[0])
        if (known is None or known.item() < 1) and length > 1:
            raise DataDependent("the loop may end early")
        return results

    results = _scanned(length, initial, to_the_end)
    if trips is not None or starts is None or starts.item() == 0:
        return results
    # Those two trips have only shown that it never ends early.
    return _scanned(counted(snp.maximum(limit, 0)) * starts.item(), initial, body)


def _scanned(length: int, initial: list[Array], body: _Body) -> tuple[Array, ...]:
    def step(state: list[Array], trip: Array) -> tuple[list[Array], list[Array]]:
        _, *results = body(trip, snp.asarray(True), *state)
        return results[: len(state)], results[len(state) :]

    state, stacked = scan(step, initial, snp.arange(length, dtype=snp.int64))
    return *state, *stacked


def _conditional(
    limit: Array, condition: Array, initial: list[Array], body: _Body
) -> tuple[Array, ...]:
    """The number of trips, and the last state."""

    def test(state: list[Array]) -> Array:
        return state[1] if limit is None else snp.logical_and(state[1], snp.less(state[0], limit))

    def step(state: list[Array]) -> list[Array]:
        goes_on, *results = body(*state)
        return [snp.add(state[0], 1), snp.reshape(goes_on, ()), *results[: len(initial)]]

    trips, _, *state = while_loop(test, step, [integers(0), condition, *initial])
    return trips, *state


def _unrolled(limit: Array, condition: Array, state: list[Any], body: _Body) -> tuple[Array, ...]:
    """Traces each trip separately, for a loop whose shapes differ from trip to trip."""
    rows: list[list[Array]] = []
    while limit is None or len(rows) < static(limit):
        if static_value(condition) is None:
            raise DataDependent(
                "this Loop ends on data, and its shapes change or depend on data", STATIC_HINT
            )
        if not one(static(condition)):
            break
        if len(rows) == _MOST_UNROLLED:
            raise UnsupportedError(
                "this Loop's shapes change, so it must be written out: "
                f"the limit is {_MOST_UNROLLED:,} trips"
            )
        condition, *results = body(integers(len(rows)), condition, *state)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return *state, *map(snp.stack, zip(*rows, strict=True))
