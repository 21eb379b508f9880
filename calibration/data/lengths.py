"""Samples of differing length, for files whose shapes are fixed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from edge8.calibration.data.samples import Samples
from edge8.calibration.statistics.signal import PADDING_MASK, real_positions
from edge8.exporters.boundary import Array, Feed, Lengths, resized
from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.checking import LEAST_SQNR, Run, sqnr

# With padding, each length is twice the one before.
SHORTEST, MOST_LENGTHS = 16, 4
# Without, a file takes the longest sample, and the lengths that so many per cent do not reach.
PERCENTILES = (100, 50, 10)
# By input, the size of each axis that is fixed, counted with the batch axis.
Sizes = Mapping[str, Mapping[int, int]]


def find_lengths(samples: Samples, asked: Sequence[int], run: Run) -> Lengths | None:
    """None unless the samples differ in one length, which may be that of several inputs."""
    shapes = [
        {name: x.shape for name, x in feed.items()}
        for feed in (samples if samples.ragged or asked else ())
    ]
    columns = {
        (name, axis): tuple(shape[name][axis] for shape in shapes)
        for name, first in (shapes[0].items() if shapes else ())
        for axis in range(len(first))
    }
    varying = {key: sizes for key, sizes in columns.items() if len({*sizes}) > 1}
    if asked and not varying and (masks := [k for k in columns if PADDING_MASK.fullmatch(k[0])]):
        varying = {
            key: sizes
            for key, sizes in columns.items()
            if key[1] == 0 and sizes == columns[masks[0]]
        }
    axes = {name: axis + 1 for name, axis in varying}
    if len({*varying.values()}) != 1 or len(axes) < len(varying):
        if asked:
            raise Edge8Error("--lengths needs samples that differ along one axis. Use --shape.")
        return None
    seen = next(iter(varying.values()))
    padded = _pads_exactly(next(samples.select([int(np.argmin(seen))]).batches(1)), axes, run)
    sizes = np.percentile(seen, PERCENTILES, method="higher").clip(1).tolist()
    if padded:
        longest = 1 << (max(*seen, SHORTEST) - 1).bit_length()
        longest = min(longest, max(*seen, samples.preprocessing.get("max_tokens", 0)))
        sizes = [
            longest,
            *(1 << n for n in range(longest.bit_length())[::-1] if SHORTEST <= 1 << n < longest),
        ][:MOST_LENGTHS]
    return Lengths(axes, (*sorted({*(asked or sizes)}, reverse=True),), padded)


def _pads_exactly(feed: Feed, axes: Mapping[str, int], run: Run) -> bool:
    """Whether zeros under a mask leave the results at the real positions as they were."""
    if not any(map(PADDING_MASK.fullmatch, axes)):
        return False
    longer = {
        n: resized(x, {axes[n]: x.shape[axes[n]] + 3}, True) if n in axes else x
        for n, x in feed.items()
    }

    def real(y: Array, given: Feed) -> Array:
        positions = real_positions(given, y.shape)
        return y if positions is None else y[positions]

    try:
        pairs = zip(run(feed), run(longer), strict=True)
    except Edge8Error:
        return False
    return all(sqnr(real(one, feed), real(other, longer)) > LEAST_SQNR for one, other in pairs)


def fitted(samples: Samples, choices: Sequence[Sizes], padded: bool) -> Samples:
    """Each sample in one of a file's shapes, of which the longest comes first.

    It is padded to the next longer one; or else cut to the next shorter, and repeated if none is.
    """
    if not any(choices[0].values()):
        return samples

    def read(row: int) -> Feed:
        feed = samples.read(row)
        spare = [
            [
                size - feed[name].shape[axis - 1]
                for name in sizes
                for axis, size in sizes[name].items()
            ]
            for sizes in choices
        ]
        if padded:
            chosen = max((i for i, more in enumerate(spare) if min(more) >= 0), default=0)
        else:
            chosen = min((i for i, more in enumerate(spare) if max(more) <= 0), default=-1)
        return {n: resized(x[None], choices[chosen].get(n, {}), padded)[0] for n, x in feed.items()}

    return replace(samples, read=read, ragged=len(choices) > 1)
