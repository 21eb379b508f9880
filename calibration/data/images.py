"""A folder of images."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from edge8.calibration.data.folders import Listing
from edge8.calibration.data.layout import FLOAT
from edge8.calibration.data.matching import first_name, signature
from edge8.calibration.data.options import DataOptions
from edge8.calibration.data.pixels import Frame, Geometry, Scaling, channel_axis, fixed_size
from edge8.calibration.data.samples import Samples
from edge8.calibration.data.shapes import Expected, named_shapes, show
from edge8.calibration.data.stored import Spool
from edge8.exporters.boundary import Array, Feed, TensorSpec
from edge8.exporters.errors import Edge8Error
from edge8.exporters.sources.hints import Hints

MAX_PIXELS = 150_000_000
CACHE_BYTES = 2**31
FORMATS = ("JPEG", "PNG", "WEBP", "BMP")
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# So many images show the depth of all, and ink of this mean level would vanish on white.
LOOKED_AT, LIGHT_INK = 200, 224


def read_images(
    listing: Listing, expected: Expected, options: DataOptions, hints: Hints
) -> tuple[Samples, tuple[TensorSpec, ...]]:
    options = _with_hints(options, hints.images, expected)
    spec = _image_input(listing, expected, options)
    axis = channel_axis(spec.shape[1:])
    if axis is None:
        raise Edge8Error(
            f"the model's input {spec.name!r} is {show(spec.shape)}, which is not an image of 1, 3 "
            "or 4 channels. Give the data as arrays, or fix the channels with --shape."
        )
    channels = int(spec.shape[axis + 1])
    scaling = Scaling.of(options, spec, axis, channels)
    geometry = Geometry.of(options, fixed_size(spec, axis))
    # Calibration makes several passes, and decoding costs far more than reading back.
    cache, cached, first = Spool(), dict[int, int](), list[tuple[int, ...]]()

    white = functools.cache(lambda: _white_level(listing.files))

    def read(row: int) -> Feed:
        if row in cached:
            [pixels] = cache[cached[row]]
        else:
            pixels = decode(listing.files[row], MODES[channels], geometry, white)
            if len(cache) * pixels.nbytes < CACHE_BYTES:
                cached[row] = cache.append([pixels])
        first[:] = first or [pixels.shape[:2]]
        if pixels.shape[:2] != first[0] and not options.resize:
            raise Edge8Error(
                f"it is {show(pixels.shape[:2])} and another image is {show(first[0])}, and the "
                "model does not say what size it takes. Give --resize and --crop."
            )
        return {spec.name: scaling.apply(np.moveaxis(pixels, 2, axis))}

    def frame(row: int) -> Frame:
        with Image.open(listing.files[row], formats=FORMATS) as file:
            return geometry.frame(*_upright_size(file))

    samples = Samples(range(len(listing.files)), read, listing.name_of, listing.labels, frame=frame)
    return replace(
        samples,
        preprocessing={**geometry.record(), **scaling.record()},
        files=listing.files,
        classes=listing.classes,
        ragged=isinstance(geometry.resize, int) and not geometry.crop,
    ), (spec,)


def _with_hints(options: DataOptions, hints: Mapping[str, Any], expected: Expected) -> DataOptions:
    """The model's own settings, for each step of which the user has said nothing."""
    steps = (
        ("preprocess", "mean", "std", "bgr"),
        ("resize", "crop", "letterbox"),
        ("interpolation",),
    )
    unset = [k for step in steps if not any(getattr(options, k) for k in step) for k in step]
    own = {key: hints[key] for key in unset if key in hints}
    if options.letterbox is not None:
        own.pop("letterbox", None)
    elif hints.get("letterbox") and not options.crop:
        own["letterbox"] = True
    if options.letterbox and not options.resize and not hints.get("crop"):
        own["resize"] = hints.get("resize")
    shape = (
        expected[0].shape[1:]
        if isinstance(expected, Sequence)
        else next(iter(options.shapes.values()), ())[1:]
    )
    if (axis := channel_axis(shape)) is not None and "resize" in own:
        size = fixed_size(TensorSpec("", (1, *shape), FLOAT), axis)
        named = own.get("crop") or own["resize"]
        if size and size != (named if isinstance(named, tuple) else (named, named)):
            own |= {"resize": None if own.get("crop") else size, "crop": None}
    return replace(options, **own)


def _upright_size(file: Image.Image) -> tuple[int, int]:
    turned = file.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return file.size if turned else file.size[::-1]


def decode(
    path: Path, mode: str, geometry: Geometry, white: Callable[[], int] = lambda: 65535
) -> Array:
    """Upright 8-bit pixels, channels last. `white` gives the top level of 16-bit files."""
    too_large = f"it has over {MAX_PIXELS:,} pixels, which is the limit. Scale it down."
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:
                raise Edge8Error(too_large)
            scaled = geometry.scaled(*_upright_size(file))
            file.draft(None, (3 * max(scaled),) * 2)  # JPEG skips detail that resizing would lose
            image: Image.Image = file
            if (levels := _deep_levels(file, path)) is not None:  # which `convert` would clip
                image = Image.fromarray(np.round(levels / white() * 255).clip(0, 255).astype("u1"))
                image.info = file.info
            image = ImageOps.exif_transpose(image)
            image = image if mode == "RGBA" else _without_transparency(image)
            return geometry.apply(image.convert(mode), scaled)
    except Image.DecompressionBombError as fault:
        raise Edge8Error(too_large) from fault
    except (OSError, SyntaxError, ValueError) as fault:
        if isinstance(fault, OSError) and fault.errno:
            raise
        raise Edge8Error(
            "it is truncated, damaged, or not a JPEG, PNG, WebP or BMP image. Replace or remove it."
        ) from fault


def _deep_levels(file: ImageFile.ImageFile, path: Path) -> Array | None:
    """The levels of a PNG of 16 bits. Of colour, Pillow keeps one byte, so it is read twice."""
    if file.mode.startswith("I"):
        return np.asarray(file)
    with Image.open(path, formats=FORMATS) if file.format == "PNG" else nullcontext() as again:
        if again is None or again.tile[0].args != "RGB;16B":
            return None
        again.tile = [type(again.tile[0])(*again.tile[0][:3], "RGB;16L")]
        return np.asarray(np.asarray(file, np.uint16) << 8 | np.asarray(again))


def _white_level(files: Sequence[Path]) -> int:
    """Cameras and scanners put 10, 12 or 14 bits into files of 16. All images share one depth."""
    peak = 0
    for path in files[:: math.ceil(len(files) / LOOKED_AT)]:
        with suppress(Exception), Image.open(path, formats=FORMATS) as file:  # `decode` names it
            small = file.width * file.height <= MAX_PIXELS
            if small and (levels := _deep_levels(file, path)) is not None:
                peak = max(peak, int(levels.max()))
    return next((2**bits - 1 for bits in (8, 10, 12, 14) if 0 < peak < 2**bits), 65535)


def _without_transparency(image: Image.Image) -> Image.Image:
    """It is dropped, as training loaders do, unless a drawing has nothing else to show it."""
    if not image.has_transparency_data:
        return image
    pixels = np.asarray(image := image.convert("RGBA"))
    hidden, shown = pixels[pixels[..., 3] == 0], pixels[pixels[..., 3] > 0]
    if not (len(hidden) and len(shown)) or (hidden != hidden[0]).any():
        return image
    paper = "black" if shown[:, :3].mean() > LIGHT_INK else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, paper), image)


def _image_input(listing: Listing, expected: Expected, options: DataOptions) -> TensorSpec:
    forward, name = signature(expected), first_name(expected)
    if forward.required > 1:
        raise Edge8Error(
            f"images give one input, and the model takes {', '.join(forward.names)}. "
            "Give an .npz file with one array for each."
        )
    if isinstance(expected, Sequence):
        return expected[0]
    if shape := named_shapes(options.shapes, [name]).get(name):
        return TensorSpec(name, shape, FLOAT)
    try:
        pixels = decode(listing.files[0], "L", Geometry.of(options, None))
    except Edge8Error as fault:
        raise Edge8Error(f"{listing.name_of(0)}: {fault}") from fault
    size = pixels.shape[:2]
    # Without a size, the image may be a whole photograph, too large to try on the module.
    tried = (n for n in (3, 1) if forward.accepts({name: np.ones((1, n, *size), FLOAT)}))
    channels = next(tried, 3) if pixels.size <= 2**20 else 3
    return TensorSpec(name, ("batch", channels, "height", "width"), FLOAT)
