"""LSTM, GRU and RNN. Each stays one node, so its weights are stored once and its length is free.

A TFLite file unrolls it, and every step reads the same weight tensors.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from edge8.exporters.boundary import Array
from edge8.exporters.ops.entry import Op, Trait
from edge8.exporters.tflite.builder import FLOAT32, Builder, Stored, literal, plain, scaled
from edge8.exporters.tflite.elementwise import binary, clamp, unary
from edge8.exporters.tflite.pieces import crop, join
from edge8.exporters.tflite.site import Site, fixed

# Where ONNX keeps each of torch's gates.
GATE_ORDER = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}
USUAL_ACTIVATIONS = {
    "LSTM": ("Sigmoid", "Tanh", "Tanh"),
    "GRU": ("Sigmoid", "Tanh"),
    "RNN": ("Tanh",),
}
# A step is about 15 operators.
MOST_STEPS = 2048
OPERATORS = {"Relu": "RELU", "Sigmoid": "LOGISTIC", "Tanh": "TANH"}
Product = Callable[[Stored], Stored]
State = tuple[Stored, ...]


def _run(
    op: str,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    linear_before_reset: int = 0,
    hidden_size: int = 0,
    **rare: object,
) -> tuple[Tensor, ...]:
    """torch's fused kernels, for the cases that they cover."""
    count, width = len(r), r.shape[2]
    unusual = bool(activations) and tuple(activations) != USUAL_ACTIVATIONS[op] * count
    unusual |= lengths is not None or peepholes is not None or any(rare.values())
    if unusual or direction == "reverse" or (op == "GRU" and not linear_before_reset):
        raise NotImplementedError
    x = x.transpose(0, 1) if layout else x
    given = [v.transpose(0, 1) if layout and v is not None else v for v in (h, c)]
    states = [x.new_zeros(count, x.shape[1], width) if v is None else v.contiguous() for v in given]
    b = x.new_zeros(count, 2 * r.shape[1]) if b is None else b
    weights = [
        weight.unflatten(0, (-1, width))[GATE_ORDER[op]].flatten(0, 1)
        for side in range(count)
        for weight in (w[side], r[side], *b[side].chunk(2))
    ]
    kernel = getattr(torch, "rnn_tanh" if op == "RNN" else op.lower())
    # Training mode keeps what the gradient needs; there is no dropout.
    start = states if op == "LSTM" else states[0]
    y, *last = kernel(x, start, weights, True, 1, 0.0, torch.is_grad_enabled(), count == 2, False)
    y = y.unflatten(2, (count, width))
    if layout:
        return tuple(result.transpose(0, 1) for result in (y, *last))
    return y.transpose(1, 2), *last


@dataclass(frozen=True)
class Matrix:
    """One direction's weights: floats, or int8 codes with a scale for each row."""

    values: Array
    scales: Array | None
    bias: Array

    def product(self, out: Builder, rows: slice = slice(None)) -> Product:
        """With int8 weights, the runtime rounds each row of the input as it arrives."""
        values, dynamic = self.values[rows], self.scales is not None
        scales = None if self.scales is None else self.scales[rows]
        weight = out.index(literal(values) if scales is None else scaled(values, scales, 0))
        bias = out.index(literal(self.bias[rows], FLOAT32))
        options = schema.FullyConnectedOptionsT(asymmetricQuantizeInputs=dynamic)

        def multiply(x: Stored) -> Stored:
            x, shape = out.arrange(x, plain(2)), (x.shape[0], len(values))
            version = 12 if dynamic else 1
            return out.emit("FULLY_CONNECTED", [x, weight, bias], x, options, version, shape=shape)

        return multiply


@dataclass(frozen=True)
class Cell:
    """Each method gives its op's step: from the input's product and a state to the next state."""

    out: Builder
    recurrence: Matrix
    activations: Sequence[str]
    clip: float
    linear_before_reset: int

    def activate(self, which: int, x: Stored) -> Stored:
        x = clamp(self.out, x, -self.clip, self.clip)
        return unary(self.out, OPERATORS[self.activations[which]], x)

    def gates(self, x: Stored, first: int, count: int = 1) -> Stored:
        width = self.recurrence.values.shape[1]
        return crop(self.out, x, (0, first * width), (x.shape[0], count * width))

    def rnn(self) -> Callable[[Stored, State], State]:
        recur = self.recurrence.product(self.out)
        return lambda x, state: (self.activate(0, binary(self.out, "ADD", x, recur(state[0]))),)

    def lstm(self) -> Callable[[Stored, State], State]:
        out, recur = self.out, self.recurrence.product(self.out)

        def step(x: Stored, state: State) -> State:
            sums = binary(out, "ADD", x, recur(state[0]))
            opened = self.activate(0, self.gates(sums, 0, 3))
            admit, emit, keep = (self.gates(opened, i) for i in range(3))
            news = binary(out, "MUL", admit, self.activate(1, self.gates(sums, 3)))
            c = binary(out, "ADD", binary(out, "MUL", keep, state[1]), news)
            return binary(out, "MUL", emit, unary(out, OPERATORS[self.activations[2]], c)), c

        return step

    def gru(self) -> Callable[[Stored, State], State]:
        out, split = self.out, 2 * self.recurrence.values.shape[1]
        recur_gates = self.recurrence.product(out, slice(split))
        recur_news = self.recurrence.product(out, slice(split, None))

        def step(x: Stored, state: State) -> State:
            (h,) = state
            opened = self.activate(0, binary(out, "ADD", self.gates(x, 0, 2), recur_gates(h)))
            keep, reset = self.gates(opened, 0), self.gates(opened, 1)
            if self.linear_before_reset:
                past = binary(out, "MUL", reset, recur_news(h))
            else:
                past = recur_news(binary(out, "MUL", reset, h))
            news = self.activate(1, binary(out, "ADD", self.gates(x, 2), past))
            kept = binary(out, "MUL", keep, binary(out, "SUB", h, news))
            return (binary(out, "ADD", news, kept),)

        return step


def _matrices(at: Site, w: Stored, r: Stored, b: Stored | None, side: int) -> Iterator[Matrix]:
    biases = np.split(np.zeros(2 * r.shape[1]) if b is None else fixed(b, "bias")[side], 2)
    for position, weight, bias in zip((1, 2), (w, r), biases, strict=True):
        if planned := at.weights.get(position):
            yield Matrix(planned.codes[side], planned.scales[side], bias)
        else:
            yield Matrix(fixed(weight, "weight")[side], None, bias)


def unroll(
    op: str,
    at: Site,
    x: Stored,
    w: Stored,
    r: Stored,
    b: Stored | None = None,
    lengths: Stored | None = None,
    h: Stored | None = None,
    c: Stored | None = None,
    peepholes: Stored | None = None,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    clip: float = np.inf,
    linear_before_reset: int = 0,
    input_forget: int = 0,
    hidden_size: int = 0,
) -> list[Stored]:
    out, (sides, _, width) = at.out, r.shape
    x = x.permuted((1, 0, 2)) if layout else x
    given = [v.permuted((1, 0, 2)) if layout and v else v for v in (h, c)]
    steps, batch, depth = x.shape
    names = np.reshape(activations or USUAL_ACTIVATIONS[op] * sides, (sides, -1)).tolist()
    if peepholes or input_forget or not set(activations) <= set(OPERATORS):
        raise NotImplementedError("it has peepholes, coupled gates or an unusual activation")
    if lengths and (fixed(lengths, "sequence length") != steps).any():
        raise NotImplementedError("its sequences differ in length")
    if steps > MOST_STEPS:
        raise NotImplementedError(f"it has {steps} steps, and edge8 unrolls {MOST_STEPS}")
    zeros = literal(np.zeros((sides, batch, width), FLOAT32))
    starts = [v or zeros for v in given[: 2 if op == "LSTM" else 1]]
    sequences, ends = [], []
    for side in range(sides):
        entry, recurrence = _matrices(at, w, r, b, side)
        step = getattr(Cell(out, recurrence, names[side], clip, linear_before_reset), op.lower())()
        products = entry.product(out)(out.reshape(x, (steps * batch, depth)))
        state = tuple(
            _rows(out, out.reshape(v, (sides * batch, width)), side, batch) for v in starts
        )
        results = {}
        for t in range(steps)[:: -1 if side or direction == "reverse" else 1]:
            state = step(_rows(out, products, t, batch), state)
            results[t] = state[0]
        sequences.append([results[t] for t in range(steps)])
        ends.append(state)
    last = [
        out.reshape(join(out, parts, 0), (sides, batch, width)) for parts in zip(*ends, strict=True)
    ]
    by_step = [h for at_step in zip(*sequences, strict=True) for h in at_step]
    y = out.reshape(join(out, by_step, 0), (steps, sides, batch, width))
    if layout:
        return [y.permuted((2, 0, 1, 3)), *(v.permuted((1, 0, 2)) for v in last)]
    return [y, *last]


def _rows(out: Builder, x: Stored, block: int, count: int) -> Stored:
    return crop(out, x, (block * count, 0), (count, x.shape[1]))


OPS = {
    op: Op(partial(_run, op), partial(unroll, op), Trait.RECURRENT | Trait.SEVERAL, weights=(1, 2))
    for op in GATE_ORDER
}
