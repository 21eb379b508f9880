"""What convolutions and pools share: images, and the window that slides over them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from edge8.exporters.boundary import Array
from edge8.exporters.graph.nodes import attributes
from edge8.exporters.tflite.builder import Builder, Shape, Stored, channel_last, plain
from edge8.exporters.tflite.pieces import join, pad_constant, take
from edge8.exporters.tflite.site import Site, fixed

NHWC = channel_last(4)
Ints = Sequence[int]


def torch_pads(pads: Ints) -> list[int]:
    """ONNX lists all beginnings, then all ends; torch lists pairs, last axis first."""
    half = len(pads) // 2
    return [pads[axis + side] for axis in reversed(range(half)) for side in (0, half)]


def as_image(out: Builder, x: Stored) -> Stored:
    """Channel-last with two spatial axes: a signal becomes an image one row high."""
    if x.rank not in (3, 4):
        raise NotImplementedError(f"it has {x.rank - 2} spatial axes, and edge8 writes up to 3")
    x = out.arrange(x, channel_last(x.rank))
    return out.restate(x, image_shape(x.shape), NHWC)


def frames_as_channels(out: Builder, x: Stored, frames: Array, groups: int) -> Stored:
    """A volume as a batch of images: one for each row of `frames`, which it has side by side.

    A frame that lies outside the volume is zeros. Each group of channels stays together.
    """
    batch, channels, depth, height, width = x.shape
    x, frames = (
        out.arrange(x, channel_last(5)),
        np.where((frames >= 0) & (frames < depth), frames, depth),
    )
    x = out.restate(x, (batch, depth, height * width * groups, channels // groups), plain(4))
    x = pad_constant(out, x, [(0, 0), (0, int(frames.max() == depth)), (0, 0), (0, 0)], 0)
    x = join(out, [take(out, x, tap.tolist(), 1) for tap in frames.T], 3)
    return out.restate(x, (batch * len(frames), channels * frames.shape[1], height, width), NHWC)


def from_image(at: Site, y: Stored) -> Stored:
    return at.out.restate(y, at.shape, channel_last(len(at.shape)))


def image_shape(shape: Shape) -> Shape:
    return (*shape[:2], *in_two_axes(shape[2:]))


def in_two_axes(sizes: Ints, fill: int = 1) -> Shape:
    return (fill,) * (2 - len(sizes)) + tuple(sizes)


@dataclass(frozen=True)
class Window:
    """A window over an image. `before` is its padding; the result's size implies the rest."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    result: Shape

    @classmethod
    def of(cls, at: Site, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints) -> Window:
        return cls(
            in_two_axes(kernel),
            in_two_axes(strides),
            in_two_axes(dilations),
            in_two_axes(pads[: len(kernel)], 0),
            image_shape(at.shape),
        )

    def overhang(self, x: Stored) -> list[int]:
        """How much padding the windows reach into, on both sides together."""
        axes = zip(
            self.kernel, self.strides, self.dilations, self.result[2:], x.shape[2:], strict=True
        )
        return [(n - 1) * s + (k - 1) * d + 1 - size for k, s, d, n, size in axes]

    def built_in_padding(self, x: Stored) -> int | None:
        """TFLite's own name for this padding, if it has one."""
        overhang = self.overhang(x)
        if not any(self.before) and max(overhang) <= 0:
            return int(schema.Padding.VALID)
        sizes = tuple(math.ceil(n / s) for n, s in zip(x.shape[2:], self.strides, strict=True))
        same = sizes == self.result[2:] and self.before == tuple(max(o, 0) // 2 for o in overhang)
        return int(schema.Padding.SAME) if same else None

    def pad(self, out: Builder, x: Stored, fill: float = 0.0) -> Stored:
        widths = [(b, max(o - b, 0)) for b, o in zip(self.before, self.overhang(x), strict=True)]
        return pad_constant(out, x, [(0, 0), (0, 0), *widths], fill)

    def padded(self, out: Builder, x: Stored, fill: float = 0.0) -> tuple[Stored, int]:
        padding = self.built_in_padding(x)
        return (self.pad(out, x, fill), schema.Padding.VALID) if padding is None else (x, padding)


def window_settings(at: Site, x: Stored, w: Stored | None = None, *_: Any) -> dict[str, Any]:
    """The node's attributes, with the pads that follow only from the example's size."""
    settings = attributes(at.node)
    kernel = settings["kernel_shape"] if w is None else fixed(w, "weight").shape[2:]
    mode, sized = settings.pop("auto_pad", ""), settings.pop("output_shape", None)
    if not (mode or sized):
        return settings
    few, many = np.array(at.shape[2:]), np.array(x.shape[2:])
    if "output_padding" in settings:  # a transposed convolution
        few, many = many, few - settings["output_padding"]
    reach = (np.array(kernel) - 1) * settings["dilations"] + 1
    total = np.maximum((few - 1) * settings["strides"] + reach - many, 0)
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return settings | {"pads": [*before.tolist(), *(total - before).tolist()]}
