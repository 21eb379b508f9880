"""Spells recurrences and spectra in ops that integer kernels have, on a graph of fixed shapes."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from edge8.exporters.graph.nodes import (
    add_constant,
    attributes,
    constant_operand,
    insert,
    is_used,
    name_of,
    op_of,
    operand,
    parameter,
    shape_of,
    sole_reader,
)
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.function import function_of
from edge8.exporters.ops.recurrent import USUAL_ACTIVATIONS
from edge8.exporters.ops.spectra import dft_matrix, stft_kernel
from edge8.exporters.ops.table import has, is_recurrent

# A step is some 20 nodes, each of which is calibrated.
MOST_STEPS = 512
# Where a function is tried, to learn whether it is a square or a root.
PROBES = np.array([-30, -0.5, 1e-3, 2, 700])
Add = Callable[..., ir.Value]


def _adder(node: ir.Node) -> Add:
    """`add(op, *inputs, **attributes)` puts a node before this one. Shapes are inferred later."""
    numbers, like = itertools.count(), ir.val("", ir.DataType.FLOAT)

    def add(op: str, *inputs: Any, **settings: Any) -> ir.Value:
        return insert(node, op, inputs, like, f"{name_of(node)}#{op}{next(numbers)}", **settings)

    return add


def _replace(node: ir.Node, add: Add, *results: ir.Value) -> None:
    for old, new in zip(node.outputs, results, strict=False):
        if is_used(old):
            shaped = add("Reshape", new, np.array(shape_of(old), np.int64))
            shaped.shape, shaped.name, old.name = old.shape, old.name, f"{old.name}#replaced"
            old.replace_all_uses_with(shaped, replace_graph_outputs=True)


def applies(graph: ir.Graph) -> bool:
    return any(is_recurrent(n) or has(n, Trait.SPECTRUM) or _sums_squares(n) for n in graph)


def unroll_recurrences(graph: ir.Graph, most_steps: int = MOST_STEPS) -> None:
    """LSTM, GRU or RNN  =>  each step's layers and gates, over weights that the steps share"""
    for node in filter(is_recurrent, graph):
        settings, given = attributes(node), [*node.inputs, *[None] * 8]
        steps = shape_of(operand(node))[settings.get("layout", 0)]
        lengths, bias = (constant_operand(node, position) for position in (4, 3))
        whole = given[4] is None or (lengths is not None and (lengths == steps).all())
        usual = not ({"clip", "activation_alpha"} & {*settings} or settings.get("input_forget"))
        if (
            steps <= most_steps
            and whole
            and usual
            and not given[7]
            and (bias is not None or not given[3])
        ):
            _unroll(node, given[5:7], settings)


def _unroll(node: ir.Node, starts: list[ir.Value | None], settings: dict[str, Any]) -> None:
    add, op, (sides, rows, width) = _adder(node), op_of(node), parameter(node, 2).shape
    batch_first = settings.get("layout", 0)
    x, *starts = (
        v and (add("Transpose", v, perm=[1, 0, 2]) if batch_first else v)
        for v in (operand(node), *starts)
    )
    steps, batch = shape_of(operand(node))[:2][:: -1 if batch_first else 1]
    names = np.reshape(settings.get("activations") or USUAL_ACTIVATIONS[op] * sides, (sides, -1))
    biases = constant_operand(node, 3)
    biases = np.zeros((sides, 2 * rows)) if biases is None else biases
    sequences, ends = [], []
    for side in range(sides):
        gate, news, *squash = (
            [*map(str, names[side]), ""][:3] if op != "RNN" else [str(names[side][0])] * 2
        )
        entry, recurrence = (np.split(parameter(node, i)[side], rows // width) for i in (1, 2))
        before, after = biases[side].reshape(2, -1, width)
        drives = [add("Add", add("MatMul", x, w.T), b) for w, b in zip(entry, before, strict=True)]
        layers = [
            [add_constant(node, a) for a in pair] for pair in zip(recurrence, after, strict=True)
        ]
        h, c = (
            add("Gather", v, side) if v else add_constant(node, np.zeros((batch, width)))
            for v in starts
        )
        results = {}
        for t in range(steps)[:: -1 if side or settings.get("direction") == "reverse" else 1]:
            own = [add("Gather", drive, t) for drive in drives]
            past = [add("Gemm", h, *layer, transB=1) for layer in layers]
            sums = [add("Add", *pair) for pair in zip(own, past, strict=True)]
            if op == "LSTM":
                admit, emit, keep = (add(gate, total) for total in sums[:3])
                c = add("Add", add("Mul", keep, c), add("Mul", admit, add(news, sums[3])))
                h = add("Mul", emit, add(squash[0], c))
            elif op == "GRU":
                keep, reset = (add(gate, total) for total in sums[:2])
                if settings.get("linear_before_reset"):
                    recalled = add("Mul", reset, past[2])
                else:
                    recalled = add("Gemm", add("Mul", reset, h), *layers[2], transB=1)
                fresh = add(news, add("Add", own[2], recalled))
                h = add("Add", fresh, add("Mul", keep, add("Sub", h, fresh)))
            else:
                h = add(gate, sums[0])
            results[t] = h
        sequences.append([results[t] for t in range(steps)])
        ends.append((h, c))
    joins = [*itertools.chain(*zip(*sequences, strict=True))], *zip(*ends, strict=True)
    _replace(node, add, *(add("Concat", *parts, axis=batch_first) for parts in joins))


def spell_out_spectra(graph: ir.Graph) -> None:
    """STFT  =>  Conv;  DFT along the last axis of samples  =>  MatMul"""
    for node in graph:
        settings, x, y = attributes(node), node.inputs[0], node.outputs[0]
        if op_of(node) == "STFT" and x and (step := constant_operand(node, 1)) is not None:
            window, length = (constant_operand(node, position) for position in (2, 3))
            if window is None and (length is None or node.inputs[2]):
                continue
            add, (batch, samples, *parts) = _adder(node), shape_of(x)
            window = np.ones(np.asarray(length).item()) if window is None else window
            kernel = stft_kernel(window, math.prod(parts), shape_of(y)[2]).transpose(0, 2, 1)
            signal = add("Transpose", add("Reshape", x, [batch, samples, -1]), perm=[0, 2, 1])
            spectra = add("Conv", signal, kernel, strides=[step.item()])
            _replace(node, add, add("Transpose", spectra, perm=[0, 2, 1]))
        elif op_of(node) == "DFT" and x and shape_of(x)[:-2] == shape_of(y)[:-2]:
            axis, length = (constant_operand(node, position) for position in (2, 1))
            if axis is None or axis.item() % len(shape_of(x)) == len(shape_of(x)) - 2:
                size = None if length is None else length.item()
                matrix, add = (
                    dft_matrix(shape_of(x)[-2], shape_of(x)[-1], size, shape_of(y)[-2], **settings),
                    _adder(node),
                )
                _replace(
                    node, add, add("MatMul", add("Reshape", x, [-1, matrix.shape[1]]), matrix.T)
                )


def take_magnitudes(graph: ir.Graph) -> None:
    """f(a² + b²)  =>  f(n²), with n = ReduceL2(a, b)

    The squares of quiet sound vanish in 16 bits, where a length keeps its precision.
    """
    for node in graph:
        reader = sole_reader(node.outputs[0])
        if not (reader and _sums_squares(node)):
            continue
        add, parts = _adder(reader), [operand(square) for square in node.predecessors()]
        if parts[0].shape != parts[1].shape:
            continue
        pairs = add("Concat", *(add("Unsqueeze", part, [-1]) for part in parts), axis=-1)
        length, function = add("ReduceL2", pairs, [-1], keepdims=0), function_of(reader)
        gains = function.at(PROBES**2) / np.abs(PROBES)
        if np.allclose(gains, gains[0]):
            _replace(reader, add, add("Mul", length, gains[0]))
            continue
        values = {"x": add("Mul", length, length)}
        for step in function.steps:
            operands = [values[o] if isinstance(o, str) else o for o in step.operands]
            values[step.name] = add(step.op, *operands, **step.attributes)
        _replace(reader, add, values[function.steps[-1].name])


def _sums_squares(node: ir.Node) -> bool:
    terms = node.predecessors() if op_of(node) == "Add" else ()
    read = op_of(sole_reader(node.outputs[0])) == "Activation"
    return len(terms) == 2 and read and all(map(_squares, terms))


def _squares(node: ir.Node | None) -> bool:
    return bool(
        node
        and op_of(node) == "Activation"
        and np.allclose(function_of(node).at(PROBES), PROBES**2)
    )
