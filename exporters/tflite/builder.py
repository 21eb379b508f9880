"""Emits TFLite operators. Each tensor knows the order of its axes and its encoding, and is
transposed or converted only when an op asks for another.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edge8.exporters.boundary import Array
from edge8.exporters.plan.choice import integer_bias
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.tflite.calls import FileOp, FileTensor
from edge8.exporters.tflite.file import Subgraph
from edge8.exporters.tflite.operators import working_type

Shape = tuple[int, ...]
FLOAT32 = np.dtype(np.float32)
# TFLite Micro's TRANSPOSE takes no more, so further axes move one at a time.
MOST_TRANSPOSED_AXES = 5


@dataclass(frozen=True, eq=False)
class Stored:
    """`shape` and `dtype` are the source's. The file holds `source.transpose(order)`.

    A constant has `data`, and enters the file only when an operator reads it. A layer's weights
    and bias are codes already, with `scales` along `axis`.
    """

    shape: Shape
    order: Shape
    dtype: np.dtype[Any] = FLOAT32
    encoding: Encoding | None = None
    index: int = -1
    data: Array | None = None
    scales: Array | None = None
    axis: int = 0

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def stored_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    @property
    def as_stored(self) -> Stored:
        return self.permuted(self.order)

    @property
    def in_file(self) -> FileTensor:
        codes = None if self.encoding else self.as_stored.data
        return FileTensor(
            (self.encoding or self).dtype.name,
            self.stored_shape,
            bool(self.encoding) if self.scales is None else len(self.scales),
            None if codes is None else np.ascontiguousarray(codes).reshape(-1).view(np.uint8),
        )

    def position(self, axis: int) -> int:
        """Where the file keeps one of the source's axes."""
        return self.order.index(axis % self.rank)

    def permuted(self, perm: Sequence[int]) -> Stored:
        """The source's Transpose, which moves nothing."""
        shape = tuple(self.shape[axis] for axis in perm)
        data = None if self.data is None else self.data.transpose(perm)
        return replace(self, shape=shape, order=tuple(map(list(perm).index, self.order)), data=data)


def plain(rank: int) -> Shape:
    return tuple(range(rank))


def channel_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def literal(array: Any, dtype: Any = None) -> Stored:
    data = np.asarray(array, FLOAT32 if isinstance(array, float) else dtype)
    return Stored(data.shape, plain(data.ndim), data.dtype, data=data)


def integers(values: Any) -> Stored:
    return literal(values, np.int32)


def scaled(codes: Array, scales: Array, axis: int) -> Stored:
    return replace(literal(codes), scales=scales, axis=axis)


def layer_operands(x: Stored, codes: Array, scales: Array, axis: int, bias: Array) -> list[Stored]:
    """The weights and the bias of an integer kernel that reads `x`."""
    offsets = scaled(*integer_bias(bias, x.encoding, scales), 0) if x.encoding else literal(bias)
    return [scaled(codes, scales, axis), offsets]


# Called as `detour(builder, op, result, options, *operands)`.
Detour = Callable[..., Stored]


class Builder:
    """`detour` gives another way to write an operator, if the target needs one."""

    def __init__(
        self, file: Subgraph, detour: Callable[[FileOp], Detour | None] | None = None
    ) -> None:
        self.file, self._detour = file, detour
        self.limited = detour is not None
        self.scope = ""  # the value being written, after which its helper tensors are named
        self.narrowed = False  # whether whole numbers were cut from 64 bits to 32 for it
        self._made: dict[tuple[Any, ...], Stored] = {}

    def declare(self, like: Stored) -> Stored:
        """Add a tensor to the file."""
        name, encoding = f"{self.scope}#{len(self.file.tensors)}", like.encoding
        data = None if like.data is None else like.data.transpose(like.order)
        if like.scales is not None and like.scales.ndim == 2 and data is not None:
            index = self.file.add_blocks(name, data, like.scales)
        elif encoding is None:
            stored = (like.stored_shape, like.dtype, like.scales, 0)
            index = self.file.add_tensor(name, *stored, like.axis, data)
        else:
            data = None if data is None else encoding.encode(data)
            rounding = encoding.dtype, encoding.scale, encoding.zero_point
            index = self.file.add_tensor(name, like.stored_shape, *rounding, data=data)
        return replace(like, index=index)

    def emit(
        self,
        op: str,
        inputs: Sequence[Stored | int],
        like: Stored,
        options: Any = None,
        version: int = 1,
        **changes: Any,
    ) -> Stored:
        """Add an operator whose result is as `like`, but for `changes`."""
        first = inputs[0]
        if isinstance(first, Stored) and (wide := working_type(op, first.dtype)) != first.dtype:
            inputs = [
                self.cast(x, wide) if isinstance(x, Stored) and x.dtype == first.dtype else x
                for x in inputs
            ]
            y = self.emit(op, inputs, replace(like, dtype=wide), options, version, **changes)
            return self.cast(y, changes.get("dtype", like.dtype))
        result = replace(like, data=None, **changes)
        if self._detour:
            operands = [x.as_stored for x in inputs if isinstance(x, Stored)]
            tensors = tuple(x.in_file for x in operands), (result.in_file,)
            if detour := self._detour(FileOp(self.scope, op, *tensors, options)):
                y = detour(self, op, result.as_stored, options, *operands)
                return self.restate(y, result.shape, result.order)
        indices = [x if isinstance(x, int) else self.index(x) for x in inputs]
        result = self.declare(result)
        self.file.add_operator(op, indices, result.index, options, version)
        return result

    def emit_several(
        self, op: str, inputs: Sequence[Stored], likes: Sequence[Stored]
    ) -> list[Stored]:
        indices = [*map(self.index, inputs)]
        results = [self.declare(replace(like, data=None)) for like in likes]
        self.file.add_operator(op, indices, [y.index for y in results])
        return results

    def once(self, key: tuple[Any, ...], make: Callable[..., Stored], *operands: Any) -> Stored:
        """What several nodes need alike is computed for the first."""
        if key not in self._made:
            self._made[key] = make(self, *operands)
        return self._made[key]

    def index(self, x: Stored) -> int:
        return x.index if x.data is None else self.declare(x).index

    def cast(self, x: Stored, to: Any) -> Stored:
        dtype = np.dtype(to)
        self.narrowed |= x.dtype == np.int64 and dtype == np.int32
        if x.data is not None:
            return replace(x, dtype=dtype, data=x.data.astype(dtype))
        if dtype.isbuiltin != 1 or np.uint64 in (dtype, x.dtype):
            raise NotImplementedError(f"TFLite does not cast {x.dtype.name} to {dtype.name}")
        return x if x.dtype == dtype else self.emit("CAST", [x], x, dtype=dtype)

    def convert(self, x: Stored, encoding: Encoding | None) -> Stored:
        """The tensor in an encoding, or in float."""
        if x.encoding == encoding:
            return x
        if x.data is not None:
            return replace(x, encoding=encoding)
        if (key := (x.index, encoding)) not in self._made:
            op = "QUANTIZE" if encoding else "DEQUANTIZE"
            self._made[key] = self.emit(op, [x], x, encoding=encoding)
        return replace(x, index=self._made[key].index, encoding=encoding)

    def encode_like(self, constant: Stored, other: Stored) -> Stored:
        """A constant that a lowering needs, in as many bits as the tensor that it meets."""
        bits = other.encoding and other.encoding.bits
        return self.convert(constant, Encoding.of_constant(constant.data, bits) if bits else None)

    def arrange(self, x: Stored, order: Sequence[int]) -> Stored:
        """The tensor with its axes stored in this order."""
        order = tuple(order)
        if x.order == order or x.data is not None:
            return replace(x, order=order)
        if [a for a in x.order if x.shape[a] > 1] == [a for a in order if x.shape[a] > 1]:
            return self.restate(x, x.shape, order)
        perm = tuple(x.position(axis) for axis in order)
        if (key := (x.index, perm)) not in self._made:
            self._made[key] = self._transpose(x, perm, order)
        return replace(x, index=self._made[key].index, order=order)

    def arrange_stepwise(self, x: Stored, order: Shape) -> Stored:
        """Put one axis in its place first, which takes a transpose of at most four."""
        first = next(a for a, b in zip(order, x.order, strict=True) if a != b)
        rest = [axis for axis in x.order if axis != first]
        rest.insert(order.index(first), first)
        return self.arrange(self.arrange(x, rest), order)

    def _transpose(self, x: Stored, perm: Shape, order: Shape) -> Stored:
        """Past four axes, those that move together are merged: kernels for more are slow."""
        moved = [position for position in perm if x.stored_shape[position] > 1]
        long = sorted(moved)
        starts = [
            p for i, p in enumerate(moved) if not i or long.index(p) != long.index(moved[i - 1]) + 1
        ]
        if len(starts) > MOST_TRANSPOSED_AXES and x.encoding:
            return self.arrange_stepwise(x, order)
        if x.rank <= 4 or len(starts) == x.rank:
            options = schema.TransposeOptionsT()
            return self.emit("TRANSPOSE", [x, integers(perm)], x, options, order=order)
        edges = [*sorted(starts), x.rank]
        sizes = [math.prod(x.stored_shape[start:end]) for start, end in pairwise(edges)]
        merged = self.restate(x, sizes, plain(len(sizes)))
        return self.restate(self.arrange(merged, list(map(edges.index, starts))), x.shape, order)

    def restate(self, x: Stored, shape: Sequence[int], order: Sequence[int]) -> Stored:
        """Read the same stored elements, in the same sequence, as another shape and order."""
        result = replace(x, shape=tuple(shape), order=tuple(order))
        if x.data is not None:
            stored = x.data.transpose(x.order).reshape(result.stored_shape)
            return replace(result, data=stored.transpose(np.argsort(order).tolist()))
        if result.stored_shape == x.stored_shape:
            return result
        options = schema.ReshapeOptionsT(list(result.stored_shape))
        return self.emit("RESHAPE", [x, integers(result.stored_shape)], result, options)

    def reshape(self, x: Stored, shape: Sequence[int]) -> Stored:
        """The source's Reshape. Axes stay where they are stored unless it merges across them."""
        if -1 in x.shape:  # only axes of one come or go around a length that values decide
            result = replace(x, shape=tuple(shape), order=plain(len(shape)))
            if shape.count(-1) > 1:
                raise NotImplementedError("several of its lengths depend on the input")
            return (
                x if x.shape == result.shape else self.emit("RESHAPE", [x, integers(shape)], result)
            )
        runs = _matching_runs(x.shape, shape)
        stored = [axis for axis in x.order if x.shape[axis] > 1]
        runs.sort(key=lambda run: stored.index(run[0][0]))
        kept = [axis for before, _ in runs for axis in before] == stored
        if not kept or stored == sorted(stored):
            if stored != sorted(stored):
                x = self.arrange(x, plain(x.rank))
            return self.restate(x, shape, plain(len(shape)))
        order = [axis for _, after in runs for axis in after]
        for axis in (axis for axis, size in enumerate(shape) if size == 1):
            order.insert(0 if axis == 0 else max(len(order) - 1, 0), axis)
        return self.restate(x, shape, order)

    def last(self, x: Stored, axis: int) -> Stored:
        """The tensor with this axis stored last, and the others as they were."""
        axis %= x.rank
        return self.arrange(x, (*(other for other in x.order if other != axis), axis))


def _matching_runs(old: Shape, new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """Pair the shortest runs of axes, other than those of size 1, that hold as many elements."""
    if 0 in old:
        raise NotImplementedError("it has an empty tensor")
    queues = [[axis for axis, size in enumerate(shape) if size > 1] for shape in (old, new)]
    runs: list[tuple[list[int], list[int]]] = []
    sizes = [1, 1]
    while queues[0] or queues[1]:
        if sizes[0] == sizes[1]:
            runs.append(([], []))
        side = int(sizes[0] > sizes[1])
        runs[-1][side].append(axis := queues[side].pop(0))
        sizes[side] *= (old, new)[side][axis]
    return runs
