"""Finds near-copies, such as the frames of one scene, which count as one sample."""

from dataclasses import replace

import numpy as np

from edge8.calibration.data.samples import Samples
from edge8.exporters.boundary import Array, Feed

# So many values of each input stand for it.
PICKS = 128
# A near-copy lies within this share of the usual distance between two samples, and of its own size.
NEAR = 0.15
# Two pictures or signals are also alike if they differ by this share of their own contrast.
FAINT, SHORTEST_SIGNAL = 0.05, 32
# A sample is compared with so many of the first scenes and of the latest, which keeps time linear.
REMEMBERED = 256


def with_scenes(samples: Samples) -> Samples:
    if samples.scenes is not None:
        return samples
    picks, contrasts = map(np.array, zip(*map(_sketch, samples), strict=True))
    spread = picks.std(0, dtype=float)
    varying = max(int(np.count_nonzero(spread)), 1)
    # In few dimensions, samples fall near each other by chance.
    near = min(NEAR, (0.05 / len(samples)) ** (1 / varying)) ** 2
    weights, sizes = 1 / np.where(spread, spread, 1) ** 2, np.square(picks, dtype=float).sum(1)
    scenes, known, count = np.arange(len(samples)), np.zeros(2 * REMEMBERED, int), 0
    for index, own in enumerate(picks):
        firsts = known[: min(count, len(known))]
        squares = np.square(picks[firsts] - own, dtype=float)
        distances = squares.sum(1)
        alike = (squares @ weights <= near * 2 * varying) & (distances <= near * 2 * sizes[index])
        alike |= distances <= FAINT**2 * contrasts[index] * len(own)
        if alike.any():
            scenes[index] = firsts[alike.argmax()]
        else:
            known[count if count < REMEMBERED else REMEMBERED + count % REMEMBERED] = index
            count += 1
    return replace(samples, scenes=scenes)


def _sketch(feed: Feed) -> tuple[Array, float]:
    """A few of the sample's values, and the least variance that an input has along its length."""
    picks, contrasts = [], []
    for x in feed.values():
        picks.append(np.resize(x.flat[_places(x.size)], PICKS) if x.size > PICKS else _padded(x))
        long = x.ndim > 1 and x.dtype.kind == "f" and max(x.shape) >= SHORTEST_SIGNAL
        lines = np.moveaxis(x, np.argmax(x.shape), -1).reshape(-1, max(x.shape)) if long else None
        contrasts.append(
            0.0 if lines is None else float(lines[:: len(lines) // 16 + 1].var(1).min())
        )
    return np.concatenate(picks, dtype=np.float32), min(contrasts)


def _places(size: int) -> Array:
    return (np.random.default_rng(0).random(PICKS) * size).astype(int)


def _padded(x: Array) -> Array:
    return np.pad(x.ravel(), (0, PICKS - x.size))
