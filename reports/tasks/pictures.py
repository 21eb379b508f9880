"""Samples as pictures, for the report's page."""

import base64
import colorsys
from io import BytesIO

import numpy as np
from PIL import Image

from edge8.calibration.data.pixels import channel_axis
from edge8.exporters.boundary import Array, Feed

SIDE = 360


def image_in(feed: Feed) -> Array | None:
    """The first sample of the first input that is an image, with its channels last."""
    for x in feed.values():
        if (axis := channel_axis(x.shape[1:])) is not None:
            return np.asarray(np.moveaxis(x[0], axis, 2))
    return None


def picture_of(image: Array, levels: tuple[float, float] | None = None) -> Image.Image:
    """`levels` are black and white, which are otherwise the image's own extremes."""
    black, white = levels or (float(image.min()), float(image.max()))
    pixels = (255 * (image[..., :3] - black) / ((white - black) or 1)).astype(np.uint8)
    picture = Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels).convert("RGB")
    factor = SIDE / max(picture.size)
    return picture.resize(
        (max(round(factor * picture.width), 1), max(round(factor * picture.height), 1))
    )


def colour(kind: int) -> tuple[int, int, int]:
    red, green, blue = colorsys.hsv_to_rgb((0.33 + 0.618 * kind) % 1, 0.9, 255)
    return int(red), int(green), int(blue)


def as_address(picture: Image.Image) -> str:
    picture.convert("RGB").save(file := BytesIO(), "JPEG", quality=80, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
