"""From pixels to the model's input: size, channel order, mean and standard deviation."""

import logging
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from PIL import Image

from edge8.calibration.data.options import PRESETS, DataOptions, Size
from edge8.calibration.data.shapes import check_size, show
from edge8.exporters.boundary import Array, TensorSpec
from edge8.exporters.errors import Edge8Error

log = logging.getLogger(__name__)

IMAGENET_SIZE, IMAGENET_MARGIN = (224, 224), 256 / 224
ASK = (
    "edge8 does not guess how the model wants its pixels. Give --preprocess imagenet (ImageNet's "
    "mean and std), unit (0 to 1), signed (-1 to 1) or raw (0 to 255), or --mean and --std."
)


# Ultralytics' grey.
LETTERBOX_FILL = 114


@dataclass(frozen=True)
class Frame:
    """Where a picture lies in the model's input, in shares of the input's width and height."""

    start: tuple[float, float] = (0.0, 0.0)
    extent: tuple[float, float] = (1.0, 1.0)

    def place(self, corners: Array) -> Array:
        """From shares of the picture."""
        return np.asarray(np.tile(self.start, 2) + np.tile(self.extent, 2) * corners)

    def mask(self, classes: Array) -> Array:
        """The picture's mask over the whole input, with -1 where the picture is not."""
        for axis, start, extent in zip((1, 0), self.start, self.extent, strict=True):
            size = classes.shape[axis]
            places = np.arange(round(size / extent)) - round(start / extent * size)
            padded = np.insert(classes, size, -1, axis)
            classes = padded.take(np.where((places >= 0) & (places < size), places, size), axis)
        return classes


@dataclass(frozen=True)
class Geometry:
    """Resize, then keep the centre. With `cover`, the resizing is whatever fills that size.

    With `letterbox`, it is whatever fits in that size, and the rest is grey.
    """

    resize: Size | None
    crop: tuple[int, int] | None
    cover: float | None = None
    letterbox: bool = False
    interpolation: str = "bilinear"

    @classmethod
    def of(cls, options: DataOptions, wanted: tuple[int, int] | None) -> Self:
        return replace(
            cls._sized(options, wanted), interpolation=options.interpolation or "bilinear"
        )

    @classmethod
    def _sized(cls, options: DataOptions, wanted: tuple[int, int] | None) -> Self:
        side = options.resize if options.letterbox else options.crop
        crop = (side, side) if isinstance(side, int) else side
        stretched = None if isinstance(options.resize, int) else options.resize
        result = crop or stretched
        if wanted and result and tuple(result) != wanted:
            raise Edge8Error(
                f"--resize and --crop give images of {show(result)}, but the model takes "
                f"{show(wanted)}. Change them to that size."
            )
        if options.letterbox:
            if not (crop or wanted):
                raise Edge8Error("--letterbox needs the input's size. Give --resize HxW.")
            return cls(None, crop or wanted, letterbox=True)
        if options.resize or crop:
            return cls(options.resize, crop or wanted)
        if options.preprocess == "imagenet":
            return cls(None, wanted or IMAGENET_SIZE, IMAGENET_MARGIN)
        return cls(None, wanted, 1.0 if wanted else None)

    def scaled(self, height: int, width: int) -> tuple[int, int]:
        if self.letterbox and self.crop:
            factor = min(self.crop[0] / height, self.crop[1] / width)
            return max(round(height * factor), 1), max(round(width * factor), 1)
        if self.cover and self.crop and (height, width) != self.crop:
            factor = self.cover * max(self.crop[0] / height, self.crop[1] / width)
        elif isinstance(self.resize, int):
            factor = self.resize / min(height, width)
        else:
            return self.resize or (height, width)
        return int(height * factor + 1e-6), int(width * factor + 1e-6)

    def apply(self, image: Image.Image, scaled: tuple[int, int]) -> Array:
        height, width = self.crop or scaled
        method = Image.Resampling[
            "BOX" if self.interpolation == "area" else self.interpolation.upper()
        ]
        check_size((4, height, width), "the resized image")
        top, left = self._corner(scaled)
        if self.letterbox:
            canvas = Image.new(
                image.mode, (width, height), (*[LETTERBOX_FILL] * 3, 255)[: len(image.mode)]
            )
            canvas.paste(image.resize(scaled[::-1], method), (-left, -top))
            return np.asarray(canvas).reshape(height, width, -1)
        if height > scaled[0] or width > scaled[1]:
            raise Edge8Error(
                f"at {show(scaled)} it is too small to crop to {show((height, width))}. "
                f"Give --resize {max(height, width)} or more."
            )
        y, x = image.height / scaled[0], image.width / scaled[1]
        right, bottom = min((left + width) * x, image.width), min((top + height) * y, image.height)
        box = (left * x, top * y, right, bottom)
        resized = image.resize((width, height), method, box)
        return np.asarray(resized).reshape(height, width, -1)

    def _corner(self, scaled: tuple[int, int]) -> list[int]:
        """The input's top and left, in the resized picture."""
        spare = np.subtract(scaled, self.crop or scaled).tolist()
        return [int(n / 2) if self.letterbox else round(n / 2) for n in spare]

    def frame(self, height: int, width: int) -> Frame:
        scaled = self.scaled(height, width)
        (down, across), (top, left) = self.crop or scaled, self._corner(scaled)
        return Frame((-left / across, -top / down), (scaled[1] / across, scaled[0] / down))

    def record(self) -> dict[str, Any]:
        resize = self.resize
        if self.cover and self.crop:
            resize = int(min(self.crop) * self.cover + 1e-6)
        sizes = {"resize": resize, "letterbox" if self.letterbox else "crop": self.crop}
        record = {k: v if isinstance(v, int) else list(v) for k, v in sizes.items() if v}
        filled = {"fill": LETTERBOX_FILL} if self.letterbox else {}
        return (
            {**record, **filled, "interpolation": self.interpolation}
            if resize or filled
            else record
        )


@dataclass(frozen=True)
class Scaling:
    """`(pixel / 255 - mean) / std`, per channel in the model's own order."""

    spec: TensorSpec
    axis: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool

    @classmethod
    def of(cls, options: DataOptions, spec: TensorSpec, axis: int, channels: int) -> Self:
        integer = spec.dtype.kind != "f"
        if integer and (options.preprocess not in (None, "raw") or options.mean or options.std):
            raise Edge8Error(
                f"the model takes {spec.dtype} pixels as they are. Use --preprocess raw."
            )
        if not (integer or options.preprocess or options.mean or options.std):
            raise Edge8Error(ASK)
        preset = PRESETS[options.preprocess or ("raw" if integer else "unit")]
        mean, std = tuple(options.mean or preset[0]), tuple(options.std or preset[1])
        if {len(mean), len(std)} - {1, channels} or (options.bgr and channels < 3):
            raise Edge8Error(
                f"the model takes {channels} channel(s), which the preprocessing does not suit. "
                "Give --mean and --std one value for each, and --bgr only for colour."
            )
        if max(map(abs, mean)) > 1 or max(std) > 2:
            raise Edge8Error("--mean and --std are for pixels from 0 to 1. Divide them by 255.")
        order = _order(channels, options.bgr)
        mean, std = (tuple(np.resize(v, channels)[order].tolist()) for v in (mean, std))
        return cls(spec, axis, mean, std, options.bgr)

    def apply(self, pixels: Array, white: int = 255) -> Array:
        """Pixels are RGB, and in the model's layout."""
        if self.bgr:
            pixels = pixels.take(_order(len(self.mean), True), self.axis)
        if self.spec.dtype.kind != "f":
            return pixels
        mean, std = self._shaped(self.mean), self._shaped(self.std)
        gain, shift = (1 / (white * std)).astype("f4"), (mean / std).astype("f4")
        return np.asarray(pixels.astype("f4", order="C") * gain - shift)

    def undo(self, sample: Array) -> Array:
        """The pixels from 0 to 255 that would have given this sample."""
        return np.asarray((sample * self._shaped(self.std) + self._shaped(self.mean)) * 255)

    def record(self) -> dict[str, Any]:
        colour = {1: "grey", 3: "rgb", 4: "rgba"}[len(self.mean)]
        return {
            "input": self.spec.name,
            "channels": colour.replace("rgb", "bgr") if self.bgr else colour,
            "channel_axis": self.axis + 1,
            "mean": list(self.mean),
            "std": list(self.std),
        }

    def _shaped(self, values: tuple[float, ...]) -> Array:
        return np.reshape(values, (-1, 1, 1) if self.axis == 0 else -1)


def channel_axis(shape: tuple[int | str, ...]) -> int | None:
    """Where a sample of this shape has its channels, if it could be an image."""
    axes = (0, 2) if len(shape) == 3 else ()
    return next((axis for count in (3, 1, 4) for axis in axes if shape[axis] == count), None)


def fixed_size(spec: TensorSpec, axis: int) -> tuple[int, int] | None:
    height, width = spec.shape[2:] if axis == 0 else spec.shape[1:3]
    return (height, width) if isinstance(height, int) and isinstance(width, int) else None


def white_level(values: list[Array], scaling: Scaling, normalized: bool | None) -> int | None:
    """The value of white if these samples are pixels, or None if they are preprocessed already."""
    low, high = min(v.min() for v in values), max(v.max() for v in values)
    if normalized:
        return None
    if values[0].dtype.kind != "f" and low >= 0 and high <= 255:
        return 255
    if normalized is False:
        return 1 if high <= 1 else 255
    if _made_by(scaling, values):
        return None
    if low >= 0 and 1 < high <= 255 and all(_whole(sample, 0) for sample in values):
        return 255
    for name, (mean, std) in PRESETS.items() if low < 0 else ():
        if len(mean) in (1, len(scaling.mean)) and _made_by(
            replace(scaling, mean=mean, std=std), values
        ):
            raise Edge8Error(
                f"its values are just what --preprocess {name} makes of pixels, and the flags say "
                "otherwise. Give that one."
            )
    if low < 0 and all(np.abs(scaling.undo(sample) - 128).max() < 192 for sample in values):
        log.warning(
            "The arrays have negative values, so they are taken as preprocessed already. The mean "
            "and std are recorded, not applied; check that they are the ones that you used."
        )
        return None
    raise Edge8Error(
        f"its values run from {low:.4g} to {high:.4g}, which does not show whether they are "
        "preprocessed already. Add --normalized if so, or --no-normalized if they are pixels."
    )


def _made_by(scaling: Scaling, values: list[Array]) -> bool:
    """Whether undoing the scaling gives 8-bit pixels, within the error of float16."""
    return all(
        pixels.min() > -0.5 and pixels.max() < 255.5 and _whole(pixels, 0.2)
        for pixels in map(scaling.undo, values)
    )


def _whole(values: Array, tolerance: float) -> bool:
    return bool(np.abs(values - np.round(values)).max() <= tolerance)


def _order(channels: int, bgr: bool) -> list[int]:
    return [2, 1, 0, 3][:channels] if bgr else list(range(channels))
