"""The parts of a concatenated output, so that boxes cannot hide the loss of scores.

Each part is a recipe that undoes the graph's last reshapes and transposes on an output array, and
then cuts out one input of the Concat. Concats of concats are followed down.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from edge8.exporters.boundary import Array
from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.table import has

Undoing = Callable[[Array], Array]


@dataclass(frozen=True)
class Part:
    """A part of an output, and the steps that cut it out."""

    output: int
    name: str
    steps: tuple[Undoing, ...]

    def take(self, array: Array) -> Array:
        for step in self.steps:
            array = step(array)
        return array


def find_parts(model: ir.Model, infer: bool = True) -> list[Part]:
    if not any(map(ends_in_concat, model.graph.outputs)):
        return []
    if infer:  # a canonical graph has its shapes already
        ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
    return [
        Part(index, name, steps)
        for index, output in enumerate(model.graph.outputs)
        for name, steps in split(output, ())
    ]


def ends_in_concat(value: ir.Value | None) -> bool:
    node = value.producer() if value else None
    if node is None:
        return False
    return node.op_type == "Concat" or (
        (has(node, Trait.MOVES) or node.op_type == "Cast") and ends_in_concat(node.inputs[0])
    )


def split(value: ir.Value, steps: tuple[Undoing, ...]) -> Iterator[tuple[str, tuple[Undoing, ...]]]:
    """The leaves under a value; none if it is no concat, or its shapes are unknown."""
    node = value.producer()
    if node is None or not ends_in_concat(value):
        return
    pieces = [piece for piece in node.inputs if piece is not None]
    if node.op_type != "Concat":
        if (step := undo(node, pieces[0])) is not None:
            yield from split(pieces[0], (*steps, step))
        return
    axis = node.attributes["axis"].as_int()
    known = [length(piece, axis) for piece in pieces]
    along_batch = axis == 0 and value.shape is not None and len(value.shape) > 1
    if known.count(None) > 1 or along_batch:
        return
    for index, piece in enumerate(pieces):
        cut: tuple[Undoing, ...] = (*steps, partial(cut_out, axis=axis, lengths=known, index=index))
        yield from list(split(piece, cut)) or [(piece.name or str(index), cut)]


def length(value: ir.Value, axis: int) -> int | None:
    size = value.shape[axis] if value.shape is not None else None
    return size if isinstance(size, int) else None


def cut_out(array: Array, axis: int, lengths: list[int | None], index: int) -> Array:
    rest = array.shape[axis] - sum(filter(None, lengths))
    ends = np.cumsum([rest if size is None else size for size in lengths])
    return np.split(array, ends[:-1], axis)[index]


def undo(node: ir.Node, source: ir.Value) -> Undoing | None:
    if node.op_type == "Transpose":
        order = node.attributes.get_ints("perm")
        return lambda array: array.transpose(np.argsort(order).tolist() if order else None)
    if not has(node, Trait.RESHAPES):
        return lambda array: array
    if source.shape is None:
        return None
    inner = [size if isinstance(size, int) else -1 for size in source.shape[1:]]
    if inner.count(-1) > 1:
        return None
    # Samples come one at a time, whatever batch size the graph declares.
    return lambda array: array.reshape(1 if -1 in inner else -1, *inner)
