"""`RNN`, `GRU` and `LSTM`: one product for all the inputs, and then a `scan`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import staged.numpy as snp
from staged.frontend import Array
from staged.onnx._ops.quantization import dynamic_matmul
from staged.onnx._table import OPS, choice, op
from staged.transforms.control_flow import scan

#: The activations that a node may name: each one's op, and how many of alpha and beta it takes.
_ACTIVATIONS = {
    "relu": ("Relu", 0), "tanh": ("Tanh", 0), "sigmoid": ("Sigmoid", 0), "elu": ("Elu", 1),
    "leakyrelu": ("LeakyRelu", 1), "thresholdedrelu": ("ThresholdedRelu", 1),
    "hardsigmoid": ("HardSigmoid", 2), "softsign": ("Softsign", 0), "softplus": ("Softplus", 0),
}  # fmt: skip


class _Direction(NamedTuple):
    """What a cell needs for one direction of a recurrent layer, which may have two."""

    number: int
    #: The transposed weights that multiply the state, and their bias.
    weights: Array
    bias: Array
    activations: list[Callable[[Array], Array]]
    clipped: Callable[[Array], Array]
    #: A state times `weights`.
    times: Callable[[Array], Array]


#: (direction, this step's input after its product, the states) -> the next states.
_Cell = Callable[[_Direction, Array, list[Array]], list[Array]]
#: (the direction's number, whether it is the state's product and not the input's, that operand).
_Multiply = Callable[[int, bool, Array], Array]


def _activation(name: str, alphas: list[float], betas: list[float]) -> Callable[[Array], Array]:
    kind, count = choice("activation", name.lower(), _ACTIVATIONS)
    lists = list({"alpha": alphas, "beta": betas}.items())[:count]
    return functools.partial(OPS[kind].function, **{k: left.pop(0) for k, left in lists if left})


def _recurrence(
    cell: _Cell,
    usual: list[str],
    inputs: Sequence[Array],
    initial: list[Array],
    multiply: _Multiply | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> tuple[Array, ...]:
    x, w, r, bias, lengths = inputs
    x = snp.swapaxes(x, 0, 1) if layout else x
    (steps, batch, _), (_, gates, width) = x.shape, r.shape
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    backwards = choice("direction", direction, ways)
    alphas, betas = list(activation_alpha), list(activation_beta)
    functions = [_activation(name, alphas, betas) for name in activations or usual * len(backwards)]
    bias = snp.zeros((len(backwards), 2 * gates), x.dtype) if bias is None else bias
    zeros = snp.zeros((batch, width), x.dtype)
    is_live = None if lengths is None else snp.less(snp.arange(steps)[:, None], lengths)[..., None]

    times = multiply or (lambda at, is_state, x: snp.matmul(x, snp.transpose((w, r)[is_state][at])))

    def run(at: int) -> tuple[Array, ...]:
        way = _Direction(
            at,
            snp.transpose(r[at]),
            bias[at, gates:],
            functions[at * len(usual) :][: len(usual)],
            lambda x: x if clip is None else snp.clip(x, -clip, clip),
            functools.partial(times, at, True),
        )

        def step(states: list[Array], given: tuple[Array, Array]) -> tuple[list[Array], Array]:
            following, live = cell(way, given[0], states), given[1]
            if live is None:
                return following, following[0]
            pairs = zip(following, states, strict=True)
            return [snp.where(live, *pair) for pair in pairs], snp.where(live, following[0], 0)

        start = [zeros if s is None else s[:, at] if layout else s[at] for s in initial]
        projected = snp.add(times(at, False, x), bias[at, :gates])
        last, every = scan(step, start, (projected, is_live), reverse=backwards[at])
        if lengths is not None:
            last = [snp.where(snp.greater(lengths, 0)[:, None], state, 0) for state in last]
        return every, *last

    every, *last = zip(*map(run, range(len(backwards))), strict=True)
    sequence = snp.stack(every, 1)
    sequence = snp.moveaxis(sequence, 2, 0) if layout else sequence
    return sequence, *(snp.stack(states, layout) for states in last)


@op("RNN", multiplies=True, passes_to=_recurrence)
def _rnn(
    x: Array,
    w: Array,
    r: Array,
    b: Array = None,
    lengths: Array = None,
    h: Array = None,
    **options: Any,
) -> tuple[Array, ...]:
    def cell(way: _Direction, given: Array, states: list[Array]) -> list[Array]:
        return [way.activations[0](way.clipped(given + way.times(states[0]) + way.bias))]

    return _recurrence(cell, ["Tanh"], (x, w, r, b, lengths), [h], **options)


@op("GRU", multiplies=True, passes_to=_recurrence)
def _gru(
    x: Array, w: Array, r: Array, b: Array = None, lengths: Array = None, h: Array = None, *,
    linear_before_reset: int = 0, **options: Any,
) -> tuple[Array, ...]:  # fmt: skip
    def cell(way: _Direction, given: Array, states: list[Array]) -> list[Array]:
        (state,), (f, g), n = states, way.activations, 2 * r.shape[-1]

        def product(state: Array, part: slice) -> Array:
            return state @ way.weights[:, part] + way.bias[part]

        update, reset = snp.split(f(way.clipped(given[:, :n] + product(state, slice(n)))), 2, -1)
        rest = slice(n, None)
        held = reset * product(state, rest) if linear_before_reset else product(reset * state, rest)
        return [(1 - update) * g(way.clipped(given[:, n:] + held)) + update * state]

    return _recurrence(cell, ["Sigmoid", "Tanh"], (x, w, r, b, lengths), [h], **options)


@op("LSTM", multiplies=True, passes_to=_recurrence)
def _lstm(
    x: Array, w: Array, r: Array, b: Array = None, lengths: Array = None, h: Array = None,
    c: Array = None, peepholes: Array = None, multiply: _Multiply | None = None, *,
    input_forget: int = 0, **options: Any,
) -> tuple[Array, ...]:  # fmt: skip
    def cell(way: _Direction, given: Array, states: list[Array]) -> list[Array]:
        (state, memory), (f, g, squash) = states, way.activations
        sums = snp.split(given + way.times(state) + way.bias, 4, -1)

        def gate(at: int, memory: Array) -> Array:
            peep = None if peepholes is None else snp.split(peepholes[way.number], 3)[at]
            return f(way.clipped(sums[at] if peep is None else sums[at] + peep * memory))

        admitted = gate(0, memory)
        kept = 1 - admitted if input_forget else gate(2, memory)
        memory = kept * memory + admitted * g(way.clipped(sums[3]))
        return [gate(1, memory) * squash(memory), memory]

    usual = ["Sigmoid", "Tanh", "Tanh"]
    return _recurrence(cell, usual, (x, w, r, b, lengths), [h, c], multiply, **options)


@op("com.microsoft.DynamicQuantizeLSTM", passes_to=_recurrence)
def _quantised_lstm(*inputs: Array, input_forget: int = 0, **options: Any) -> tuple[Array, ...]:
    """The input is quantised as a whole, and the state at each step."""
    x, w, r, *others, w_scale, w_zero, r_scale, r_zero = inputs

    def multiply(at: int, is_state: bool, operand: Array) -> Array:
        weights = (r, r_scale, r_zero) if is_state else (w, w_scale, w_zero)
        return dynamic_matmul(operand, *(its[at] for its in weights))

    bias, lengths, h, c, peepholes = others
    w_rows, r_rows = map(snp.matrix_transpose, (w, r))
    options["input_forget"] = input_forget
    return _lstm(x, w_rows, r_rows, bias, lengths, h, c, peepholes, multiply, **options)
