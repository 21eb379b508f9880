"""Maxima and means over a window, or over all of space."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor
from torch.nn import functional as F

from edge8.exporters.boundary import Array
from edge8.exporters.graph.nodes import attributes, is_used, operand, shape_of
from edge8.exporters.onnx.builder import OnnxTensor
from edge8.exporters.onnx.site import OnnxSite
from edge8.exporters.ops.arithmetic import where_tflite
from edge8.exporters.ops.entry import Op, Scale, Trait, same_axes, view
from edge8.exporters.ops.layers import LONGEST_STRIDE, conv_tflite
from edge8.exporters.ops.taps import Taps
from edge8.exporters.plan.choice import Choice, Step, Steps, Weights
from edge8.exporters.plan.encoding import in_16_bits
from edge8.exporters.tflite.builder import FLOAT32, Stored, integers, literal, plain
from edge8.exporters.tflite.elementwise import binary, predicate, reduce_axes
from edge8.exporters.tflite.matrices import mix_taps
from edge8.exporters.tflite.pieces import take
from edge8.exporters.tflite.rows import by_channel, encoding_of
from edge8.exporters.tflite.site import Site
from edge8.exporters.tflite.windows import NHWC, Ints, Window, as_image, from_image, torch_pads

# The heights at which summing each column first saves cycles.
COLUMN_HEIGHTS = range(8, 129)


def max_pool(
    x: Tensor, *, kernel_shape: Ints, strides: Ints, pads: Ints, dilations: Ints, ceil_mode: int = 0
) -> Tensor:
    padding = list(pads[: len(strides)])
    if not _torch_can_pad(kernel_shape, pads):
        if ceil_mode:
            raise NotImplementedError
        x, padding = F.pad(x, torch_pads(pads), value=-torch.inf), [0] * len(strides)
    pool = getattr(torch, f"max_pool{len(strides)}d")
    y: Tensor = pool(x, kernel_shape, strides, padding, dilations, bool(ceil_mode))
    return y


def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    short = any(size < k for size, k in zip(x.shape[2:], kernel_shape, strict=True))
    if short or max(dilations) > 1 or not _torch_can_pad(kernel_shape, pads):
        raise NotImplementedError
    pool = getattr(F, f"avg_pool{len(strides)}d")
    padding = pads[: len(strides)]
    y: Tensor = pool(x, kernel_shape, strides, padding, bool(ceil_mode), bool(count_include_pad))
    return y


def _torch_can_pad(kernel_shape: Ints, pads: Ints) -> bool:
    sides = zip(kernel_shape, pads, pads[len(kernel_shape) :], strict=False)
    return all(before == after <= size // 2 for size, before, after in sides)


def global_average_pool(x: Tensor) -> Tensor:
    """Taken channel-last, so that its gradient lies in memory as its input does."""
    return x.movedim(1, -1).mean(list(range(1, x.ndim - 1)), keepdim=True).movedim(-1, 1)


def _pool(at: Site, op: str, x: Stored, window: Window, padding: int) -> Stored:
    options = schema.Pool2DOptionsT(padding, *window.strides[::-1], *window.kernel[::-1])
    return at.out.emit(op, [x], x, options, shape=window.result)


def _places(at: Site, axis: int, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints) -> Array:
    """For each result along a spatial axis, where its window's taps lie in the input."""
    starts = np.arange(at.shape[2 + axis]) * strides[axis] - pads[axis]
    return np.add.outer(starts, np.arange(kernel[axis]) * dilations[axis])


def _is_built_in(x: Stored, dilations: Ints) -> bool:
    """TFLite's pools have no dilation and no third axis, so such a pool goes axis by axis."""
    return x.rank <= 4 and max(dilations) == 1 and x.dtype == FLOAT32


def _inside(places: Array, size: int) -> Array:
    """A tap on the padding repeats another, which leaves the maximum as it is."""
    inside = (places >= 0) & (places < size)
    return np.where(inside, places, (places * inside).max(1, keepdims=True))


def _maxima_and_places(at: Site, x: Stored, *window: Ints) -> list[Stored]:
    """Axis by axis from the last, so that the first of equal values wins."""
    out, places = at.out, integers(np.arange(math.prod(x.shape)).reshape(x.shape))
    for axis in reversed(range(2, x.rank)):
        taps = _inside(_places(at, axis - 2, *window), x.shape[axis])
        (x, places), *others = [
            [take(out, y, tap.tolist(), axis) for y in (x, places)] for tap in np.sort(taps).T
        ]
        for other, own in others:
            places = where_tflite(at, predicate(out, "GREATER", other, x), own, places)
            x = binary(out, "MAXIMUM", x, other)
    return [x, out.cast(places, np.int64)]


def max_pool_tflite(
    at: Site,
    x: Stored,
    kernel_shape: Ints,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> Stored | list[Stored]:
    if len(at.shapes) > 1 and is_used(at.node.outputs[1]):
        if storage_order:
            raise NotImplementedError("it counts its indices by column")
        return _maxima_and_places(at, x, kernel_shape, strides, dilations, pads)
    if not _is_built_in(x, dilations):
        for axis, size in enumerate(x.shape[2:]):
            places = _inside(_places(at, axis, kernel_shape, strides, dilations, pads), size)
            x, *others = [take(at.out, x, tap.tolist(), 2 + axis) for tap in places.T]
            for other in others:
                x = binary(at.out, "MAXIMUM", x, other, x.encoding)
        return x
    x, window = as_image(at.out, x), Window.of(at, kernel_shape, strides, dilations, pads)
    lowest = x.encoding.low if x.encoding else float(np.finfo(np.float32).min)
    x, padding = window.padded(at.out, x, lowest)
    return from_image(at, _pool(at, "MAX_POOL_2D", x, window, padding))


def average_pool_tflite(
    at: Site,
    x: Stored,
    kernel_shape: Ints,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Stored:
    """Pad with zeros, then correct each window that should not have counted them."""
    out, counts = at.out, []
    if x.encoding and (wide := at.steps[0].encoding if at.steps else None):
        x = out.convert(x, wide)
    for axis, size in enumerate(x.shape[2:]):
        places = _places(at, axis, kernel_shape, strides, dilations, pads)
        inside = (places >= 0) & (places < size)
        counted = places < size + pads[len(strides) + axis] if count_include_pad else inside
        counts.append(counted.sum(1))
        if not _is_built_in(x, dilations) and places.shape != (size, 1):
            taps = Taps(places.clip(0, size - 1), inside / counts[-1][:, None])
            x = mix_taps(out, x, taps, 2 + axis)
    if not _is_built_in(x, dilations):
        return x
    x, window = as_image(out, x), Window.of(at, kernel_shape, strides, dilations, pads)
    padding = window.built_in_padding(x)
    if padding is not None and (padding == schema.Padding.VALID or not count_include_pad):
        return from_image(at, _pool(at, "AVERAGE_POOL_2D", x, window, padding))
    y = _pool(at, "AVERAGE_POOL_2D", window.pad(out, x), window, schema.Padding.VALID)
    factors = math.prod(window.kernel) / np.outer(counts[0] if len(counts) > 1 else 1, counts[-1])
    if (factors != 1).any():
        correction = literal(factors, np.float32)
        y = binary(out, "MUL", y, out.encode_like(correction, y), y.encoding)
    return from_image(at, y)


def _is_even(node: ir.Node) -> bool:
    """Whether every window of a pool over a signal or an image counts all its taps."""
    settings = attributes(node)
    counted = settings.get("count_include_pad") or not any(settings["pads"])
    return counted and not settings.get("ceil_mode") and len(settings["strides"]) <= 2


def pool_in_16_bits(node: ir.Node, choice: Choice) -> Steps | None:
    """TFLite's pool rounds to its input's step, which is too coarse for a mean of 8-bit codes."""
    reads = choice.read(0)
    if reads is None or (_is_even(node) and max(attributes(node)["strides"]) <= LONGEST_STRIDE):
        return None
    wide = Step("wide", "Convert", ("x",), encoding=in_16_bits(reads))
    return wide, Step("y", "AveragePool", ("wide",), attributes(node), wide.encoding)


def average_pool_in_integers(at: Site, x: Stored, kernel_shape: Ints, **settings: Any) -> Stored:
    """Where it can be, it is a depthwise layer, which rounds once and which XNNPACK takes."""
    if at.steps:
        return average_pool_tflite(at, x, kernel_shape, **settings)
    count, window = x.shape[1], {key: settings[key] for key in ("strides", "dilations", "pads")}
    # The kernel rounds twice, which shows unless its sums are large.
    codes = np.full((count, 1, *kernel_shape), 64, np.int8)
    weights = {1: Weights(codes, np.full(count, 1 / 64 / math.prod(kernel_shape)))}
    at = replace(at, weights=weights, choice=replace(at.choice, bias=np.zeros(count)))
    return conv_tflite(at, x, x, x, group=count, **window)


def average_pool_onnx(at: OnnxSite) -> OnnxTensor:
    """ONNX Runtime's integer pool has no dilation, not even the attribute, and counts what a
    rounded-up window overhangs as padding. So it must not see such a node's codes."""
    settings = attributes(at.node)
    if max(settings.get("dilations", [1])) == 1:
        settings.pop("dilations", None)
    misfits = "dilations" in settings or (
        settings.get("ceil_mode") and settings.get("count_include_pad")
    )
    return at.finish(
        "AveragePool", [(at.out.shielded if misfits else at.out.real)(at.read(0))], **settings
    )


def mean_by_columns(node: ir.Node, choice: Choice) -> Steps | None:
    """Summing each column first takes a third of the cycles on an Ethos-U55."""
    sizes = shape_of(operand(node))
    return () if len(sizes) == 4 and sizes[2] in COLUMN_HEIGHTS else None


def global_average_pool_tflite(at: Site, x: Stored) -> Stored:
    out = at.out
    if at.choice.form:
        x, (batch, channels, height, width) = out.arrange(x, NHWC), x.shape
        image, gain = out.restate(x, x.stored_shape, plain(4)), np.full(channels, 1 / height)
        columns = by_channel(out, image, gain, 0 * gain, encoding_of(x), height)
        x = out.restate(columns, (batch, channels, 1, width), NHWC)
    return reduce_axes(out, "MEAN", x, range(2, x.rank), at.writes)


def image_carries(node: ir.Node) -> Sequence[int]:
    """An op that works within each channel carries its scale."""
    before, after = operand(node).shape, node.outputs[0].shape
    return [0] if before and after and before[1:2] == after[1:2] else []


_BY_CHANNEL: dict[str, Any] = {"axes": same_axes, "carries": image_carries}
_SLIDES = Trait.POOLS | Trait.WINDOW

OPS = {
    "AveragePool": Op(
        average_pool, average_pool_tflite, _SLIDES, Scale.SUM, onnx=average_pool_onnx,
        integer_tflite=average_pool_in_integers, forms={"pool in 16 bits": pool_in_16_bits},
        **_BY_CHANNEL,
    ),
    "GlobalAveragePool": Op(
        global_average_pool, global_average_pool_tflite, Trait.POOLS, Scale.SUM,
        forms={"mean by columns": mean_by_columns}, **_BY_CHANNEL,
    ),
    "GlobalMaxPool": view(
        lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
        lambda at, x: reduce_axes(at.out, "REDUCE_MAX", x, range(2, x.rank), at.writes),
        Trait.POOLS, **_BY_CHANNEL,
    ),
    "MaxPool": view(max_pool, max_pool_tflite, _SLIDES, **_BY_CHANNEL),
}  # fmt: skip
