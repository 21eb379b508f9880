"""Makes new samples from a few. The float model labels them, so they need only be plausible."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from edge8.calibration.data.samples import Samples, shapes_of, stacked
from edge8.exporters.boundary import Array, Feed

# A picture has at least so many pixels each way, and a sound so many values.
LEAST_SIDE, SHORTEST_SOUND = 16, 128
# The chances of a crop, and that a second picture is pasted in.
CROPPING, PASTING = 0.3, 0.5
# A crop has at least this share of each side, and a wider view at most so many times a side.
LEAST_CROP, FURTHEST = 0.45, 1.4
# How far contrast, brightness and colour vary, and by how many dB a sound's level does.
TINT, LOUDNESS = 0.15, 6.0
# This share of the samples is taken as it is.
UNCHANGED = 0.1


def augmented_batch(samples: Samples, size: int, random: np.random.Generator) -> Feed:
    """A stream's state, and the frame that goes with it, stay as they are."""
    feeds = []
    for first, second in random.integers(len(samples), size=(size, 2)):
        feed, other = samples[int(first)], samples[int(second)]
        if not samples.state and random.random() > UNCHANGED:
            feed = {name: augmented(x, other[name], random) for name, x in feed.items()}
        feeds.append(feed)
    return stacked([f if shapes_of(f) == shapes_of(feeds[0]) else feeds[0] for f in feeds])


def augmented(x: Array, other: Array, random: np.random.Generator) -> Array:
    """A variant of one input of a sample. `other` is that input of another sample."""
    if x.dtype.kind != "f" or not x.size or np.isin(x, (0, 1)).all() or not np.isfinite(x).all():
        return x  # tokens, masks and flags have no neighbours
    other = other if other.shape == x.shape and np.isfinite(other).all() else x
    if (axis := _channel_axis(x.shape)) is not None:
        first, second = (
            torch.tensor(np.moveaxis(picture, axis, 0), dtype=torch.float32)
            for picture in (x, other)
        )
        y = np.moveaxis(_picture(first, second, random).numpy(), 0, axis)
    elif x.shape[-1:] == (x.size,) and x.size >= SHORTEST_SOUND:
        y = _sound(x, other, random)
    else:
        y = x + random.beta(0.4, 1.6) * (other - x)
    return np.asarray(y.clip(min(x.min(), other.min()), max(x.max(), other.max())), x.dtype)


def _channel_axis(shape: tuple[int, ...]) -> int | None:
    sides = {0: shape[1:], -1: shape[:-1]} if len(shape) == 3 else {}
    return next((a for a, size in sides.items() if shape[a] <= 4 and min(size) >= LEAST_SIDE), None)


def _picture(x: Tensor, other: Tensor, random: np.random.Generator) -> Tensor:
    y = _view(x, random)
    if random.random() < PASTING:
        window = _window(y, random.uniform(0.3, 0.8, 2), random)
        y[window] = _view(other, random)[window]
    gain, shift = (
        y.new_tensor(TINT * (random.normal() + random.normal(size=(len(y), 1, 1)) / 3))
        for _ in range(2)
    )
    return y.mean() + gain.exp() * (y - y.mean()) + shift * y.std()


def _view(x: Tensor, random: np.random.Generator) -> Tensor:
    """Moved, or seen from nearer or further, and perhaps mirrored.

    Crops alone would be softer than real pictures, and ranges would learn to clip sharp ones.
    """
    x = x.flip(-1) if random.random() < 0.5 else x
    if random.random() < CROPPING:
        shares = random.uniform(LEAST_CROP, 1) * np.exp(random.uniform(-0.12, 0.12, 2))
        return F.interpolate(
            x[_window(x, shares.clip(max=1), random)][None], x.shape[1:], mode="bicubic"
        )[0]
    stride = max(random.uniform(2 - FURTHEST, FURTHEST), 1)
    for axis, size in enumerate(x.shape[1:], 1):
        places = (stride * (np.arange(size) - size / 2) + size * random.uniform(0.2, 0.8)).astype(
            int
        )
        mirrored = np.abs((places + size - 1) % (2 * size - 2) - size + 1)
        x = x.index_select(axis, torch.from_numpy(mirrored))
    return x


def _window(x: Tensor, shares: Array, random: np.random.Generator) -> tuple[slice, ...]:
    sizes = np.ceil(shares * x.shape[1:]).astype(int)
    starts = random.integers(x.shape[1:] - sizes + 1)
    return slice(None), *map(slice, starts, starts + sizes, strict=True)


def _sound(x: Array, other: Array, random: np.random.Generator) -> Array:
    """Shifted a little, louder or softer, with another in the background."""
    shift = round(random.uniform(-0.1, 0.1) * x.size)
    gain = 10 ** (random.uniform(-LOUDNESS, LOUDNESS) / 20)
    return np.asarray(gain * (np.roll(x, shift, -1) + random.beta(0.3, 2) * other))
