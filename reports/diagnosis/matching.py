"""Which tensor of another tool's file stands for which value of the float model.

A shared name is taken on trust unless the numbers contradict it. Without one, two tensors match
if each is the other's nearest, by a clear margin. A tensor that the tool has rescaled or rotated
on purpose is left out, since its difference from the float value is no error.

Past a collapse nothing resembles the float model any more. So the float model is run again on the
file's own values, as far as they are matched, which brings the next layers within reach.
"""

import functools
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import onnx_ir as ir

from edge8.exporters.boundary import Array, Feed
from edge8.exporters.graph.nodes import name_of, op_of, sole_reader
from edge8.exporters.ops.function import following_function
from edge8.reports.diagnosis.replay import Replay

EXCERPT = 1024
FEWEST_ELEMENTS = 16
ALIKE = 0.1  # squared distance over variance: 10 dB
MARGIN = 2.0
SOUND_DB = 10.0
LOOK_AHEAD = 12
FOLLOWING_SECONDS = 5.0


@dataclass(frozen=True)
class Match:
    source: str
    channel_last: bool = False

    def read(self, trace: Mapping[str, Array]) -> Array:
        array = trace[self.source]
        return np.moveaxis(array, -1, 1) if self.channel_last else array


def is_ordinary(array: Array) -> bool:
    """Not a mask: files hold those as some other large negative number, to the same effect."""
    return array.dtype == "f4" and array.size > 0 and bool(max(array.max(), -array.min()) < 1e8)


def by_channel(array: Array) -> Array:
    """Channels by positions, judging by rank where the channels lie."""
    array = np.atleast_1d(array)
    axis = 1 if array.ndim > 3 else -1
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)


def match_own(values: Iterable[ir.Value], trace: Mapping[str, Array]) -> dict[str, Match]:
    """Our own files keep every name, but for a copy, or a ReLU that a rounding performs."""
    matches: dict[str, Match] = {}
    for value in values:
        name, node = name_of(value), value.producer()
        before = node.inputs[0] if node and node.inputs else None
        function = before and following_function(before)
        absorbed = op_of(node) == "Identity" or (function and function.clips_to)
        if name in trace:
            matches[name] = Match(name)
        elif absorbed and before and before.name in matches and sole_reader(before):
            matches[name] = matches.pop(name_of(before))
    return matches


def follow(
    model: Replay,
    names: Sequence[str],
    feed: Feed,
    trace: Mapping[str, Array],
    matches: Mapping[str, Match],
    output_sqnr: float,
) -> dict[str, Match]:
    """Extend the matches for as long as that finds more."""
    found, shapes = dict(matches), {n: v.shape for n, v in model.read(feed, names).items()}
    deadline = time.thread_time() + FOLLOWING_SECONDS
    stored: dict[str, Array] = {}
    while len(stored) < len(found) and time.thread_time() < deadline:
        for name in found.keys() - stored.keys():
            stored[name] = np.asarray(
                found[name].read(trace).reshape(shapes[name]), "f4", order="C"
            )
        values = model.read(feed, names, stored)
        taken = {match.source for match in found.values()}
        for name, match in match_by_content(values, trace):
            value = values[name]
            is_new = name not in found and match.source not in taken and is_ordinary(value)
            if is_new and not is_transformed(value, match.read(trace), output_sqnr):
                found[name] = match
        if len(found) == len(stored):
            found |= match_by_rounding(values, trace, found)
    return found


def match_by_rounding(
    values: Mapping[str, Array], trace: Mapping[str, Array], found: Mapping[str, Match]
) -> dict[str, Match]:
    """Where an outlier has set the range, rounding alone puts a tensor far from its float value.

    Just past the last match, look for a tensor that holds exactly the value's nearest codes.
    """

    def after(names: Sequence[str], taken: Collection[str]) -> Sequence[str]:
        start = max(index for index, name in enumerate(names) if name in taken) + 1
        return names[start : start + LOOK_AHEAD]

    sources = after(list(trace), {match.source for match in found.values()})
    for name, source in product(after(list(values), found), sources):
        value = values[name].ravel()
        levels = np.unique(trace[source]) if trace[source].size == value.size else np.empty(0)
        for match in views_of(source, trace[source]) if 1 < levels.size <= 256 else ():
            stored = match.read(trace).ravel()
            wrong = np.count_nonzero(abs(stored - value) > 0.6 * np.diff(levels).min())
            if wrong < 0.02 * (np.count_nonzero(stored) - FEWEST_ELEMENTS):
                return {name: match}
    return {}


def views_of(source: str, array: Array) -> list[Match]:
    return [Match(source), Match(source, channel_last=True)][: 1 + (array.ndim > 2)]


def match_foreign(
    values: Mapping[str, Array], trace: Mapping[str, Array], output_sqnr: float
) -> dict[str, Match]:
    """`values` and `trace` are the float model's and the file's tensors for one sample."""
    values = {name: array for name, array in values.items() if is_ordinary(array)}
    nearest = dict(match_by_content(values, trace))
    claimed = {match.source: name for name, match in nearest.items()}
    matches = {}
    for name, value in values.items():
        twin = values[claimed.get(name, name)]
        same_name = name in trace and trace[name].shape == value.shape
        if same_name and (twin is value or np.array_equal(twin.ravel(), value.ravel())):
            matches[name] = Match(name)
        elif name in nearest:
            matches[name] = nearest[name]
    return {
        name: match
        for name, match in matches.items()
        if not is_transformed(values[name], match.read(trace), output_sqnr)
    }


@functools.lru_cache
def picks(shape: tuple[int, ...]) -> tuple[Array, ...]:
    """The same positions in any shape of one size."""
    return np.unravel_index(np.random.default_rng(0).integers(np.prod(shape), size=EXCERPT), shape)


def excerpt(array: Array) -> Array:
    values = array[picks(array.shape)]
    return np.asarray(np.where(np.isfinite(values), values, 0), "f8")


def match_by_content(
    values: Mapping[str, Array], trace: Mapping[str, Array]
) -> Iterator[tuple[str, Match]]:
    # A reshape repeats its input's numbers: the first name stands for all.
    distinct: dict[int, dict[bytes, str]] = defaultdict(dict)
    for name, value in values.items():
        if value.size >= FEWEST_ELEMENTS:
            distinct[value.size].setdefault(excerpt(value).tobytes(), name)
    for size, named in distinct.items():
        views = [v for name, a in trace.items() if a.size == size for v in views_of(name, a)]
        if not views:
            continue
        ours = np.array([np.frombuffer(content) for content in named])
        theirs = np.array([excerpt(view.read(trace)) for view in views])
        squares = np.square(ours).sum(1)[:, None] + np.square(theirs).sum(1)
        distances = (squares - 2 * ours @ theirs.T).clip(0) / EXCERPT
        for row, name in enumerate(named.values()):
            column = int(distances[row].argmin())
            best, rivals = distances[row, column], np.delete(distances[:, column], row)
            if best < ALIKE * ours[row].var() and (rivals > MARGIN * best).all():
                yield name, views[column]


def is_transformed(value: Array, stored: Array, output_sqnr: float) -> bool:
    """Whether the two differ by design: by a scale and shift per channel, or beyond all relation
    in a file whose output is sound."""
    stored, sound = stored.reshape(value.shape), output_sqnr > SOUND_DB
    x, y = (by_channel(array)[:256, :512].astype("f8") for array in (stored, value))
    signal, noise = np.square(y).sum(), np.square(x - y).sum()
    if noise <= 1e-3 * signal:
        return False
    if noise > 0.5 * signal and sound:
        return True
    if x.shape[1] < FEWEST_ELEMENTS:  # too few to fit; the output would be worse if it were error
        return bool(sound and noise > signal * 10 ** ((10 - output_sqnr) / 10))
    x, y = x - x.mean(1, keepdims=True), y - y.mean(1, keepdims=True)
    xx, xy, yy = ((a * b).sum(1).clip(1e-30) for a, b in ((x, x), (x, y), (y, y)))
    explained = xy**2 / xx
    # Rounding blurs a channel, but does not keep its shape at another size.
    resized = (explained > 0.8 * yy) & (abs(np.log(xy / yy)) > 0.2) & (yy > 1e-20)
    return bool(yy.sum() - explained.sum() < 0.1 * noise or (sound and resized.mean() > 0.1))
