"""A model's inputs and outputs, and the record of them that each written file carries."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Feed = dict[str, Array]
Range = tuple[float, float]


METADATA_KEY = "edge8"
BATCH_AXIS = re.compile("(?i).*batch.*|[bn]")


@dataclass(frozen=True)
class TensorSpec:
    """An input or output as the source model has it. A named axis is dynamic."""

    name: str
    shape: tuple[int | str, ...]
    dtype: np.dtype[Any]
    batched: bool = True  # if not, the first axis is only that of the feed


class PartOf(NamedTuple):
    """The source's output that consecutive outputs make up, along an axis of the source's."""

    name: str
    axis: int


@dataclass(frozen=True)
class Port:
    """How a file holds a boundary tensor: `stored = source.transpose(permutation)`.

    An integer boundary has a scale: `real = scale * (stored - zero_point)`.
    """

    name: str
    permutation: tuple[int, ...]
    scale: float | None = None
    zero_point: int = 0
    part_of: str | None = None
    axis: int | None = None

    def record(self) -> dict[str, Any]:
        unused = () if self.part_of else ("part_of", "axis")
        return {k: v for k, v in asdict(self).items() if k not in unused} | {"layout": self.layout}

    @property
    def layout(self) -> str:
        return "source" if list(self.permutation) == sorted(self.permutation) else "channel-last"


@dataclass(frozen=True)
class Pixels:
    """An image input is `(pixel / 255 - mean) / std`.

    A file whose preprocessing record has `MARK` takes the pixels, and does that itself.
    """

    MARK: ClassVar[str] = "takes_pixels"

    input: str
    channel_axis: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Self:
        return cls(record["input"], record["channel_axis"], (*record["mean"],), (*record["std"],))

    @classmethod
    def taken(cls, record: Mapping[str, Any]) -> Self | None:
        """The input that a file with this record takes as raw pixels, if any."""
        return cls.of(record) if record.get(cls.MARK) else None

    def normalized(self, pixels: Array) -> Array:
        return np.asarray((pixels / 255 - self._shaped(self.mean)) / self._shaped(self.std), "f4")

    def raw(self, x: Array) -> Array:
        levels = np.rint(255 * (x * self._shaped(self.std) + self._shaped(self.mean)))
        return np.asarray(levels.clip(0, 255))

    def _shaped(self, values: tuple[float, ...]) -> Array:
        return np.reshape(values, (-1,) + (1,) * (3 - self.channel_axis))


@dataclass(frozen=True, eq=False)
class State:
    """Inputs, each with the output that gives it to the next run, and what they start at."""

    pairs: tuple[tuple[str, str], ...] = ()
    initial: Feed = field(default_factory=dict)

    @property
    def record(self) -> dict[str, Any]:
        return {name: x.tolist() for name, x in self.initial.items() if x.any()}


@dataclass(frozen=True)
class Lengths:
    """The inputs' axis that has each of the `sizes` in a signature of its own, the longest first.

    If `padded`, zeros after a shorter sample leave its results as they were.
    """

    axes: Mapping[str, int]
    sizes: tuple[int, ...]
    padded: bool

    @property
    def choices(self) -> list[dict[str, dict[int, int]]]:
        return [{name: {axis: size} for name, axis in self.axes.items()} for size in self.sizes]

    def examples(self, example: Feed) -> list[Feed]:
        return [
            {n: resized(x, sizes.get(n, {}), self.padded) for n, x in example.items()}
            for sizes in self.choices
        ]


@dataclass(frozen=True)
class Metadata:
    """Stored as JSON under `METADATA_KEY`. `target` is None in a float export."""

    target: str | None
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    state: tuple[tuple[str, str], ...] = ()
    initial_state: Mapping[str, Any] = field(default_factory=dict)
    lengths: Lengths | None = None

    def to_json(self) -> str:
        record = {
            key: value
            for key, value in asdict(self).items()
            if value or key in ("target", "preprocessing")
        }
        for side in ("inputs", "outputs"):
            record[side] = [port.record() for port in getattr(self, side)]
        return json.dumps(record)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return msgspec.json.decode(text, type=cls)


def joined[T](
    names: Sequence[str],
    outputs: Sequence[T],
    parts: Mapping[str, PartOf],
    join: Callable[[list[T], int], T] = np.concatenate,  # type: ignore[assignment]
) -> list[T]:
    """The source's outputs, from those of a graph or a file."""
    groups = defaultdict(list)
    for name, y in zip(names, outputs, strict=True):
        groups[parts.get(name, name)].append(y)
    return [join(ys, key.axis) if isinstance(key, PartOf) else ys[0] for key, ys in groups.items()]


def packed(nibbles: Array) -> Array:
    """Two to a byte along the last axis, the first in the low bits."""
    return np.asarray(nibbles[..., ::2] & 15 | nibbles[..., 1::2] << 4)


def covered(dtype: DTypeLike, scale: float, zero_point: int) -> Range:
    """What codes of this type can hold."""
    limits = np.iinfo(np.dtype(dtype).name)
    return scale * (limits.min - zero_point), scale * (limits.max - zero_point)


def unbatched(shapes: Mapping[str, Sequence[int | str]]) -> set[str]:
    """The inputs that have no batch axis first: scalars, settings, and most states.

    A feed gives them one all the same, of size one.
    """
    found, leads = set(), [1]
    for name, shape in shapes.items():
        named = [isinstance(size, str) and bool(BATCH_AXIS.fullmatch(size)) for size in shape]
        if not shape or (any(named) and not named[0] and shape[0] != 1):
            found.add(name)
        elif len(leads) == 1:
            leads.append(shape[0])  # type: ignore[arg-type]
        elif isinstance(shape[0], int) and shape[0] not in leads:
            found.add(name)
    return found


def batch_of(shapes: Mapping[str, Sequence[int | str]]) -> int | None:
    """The batch size, if inputs of these shapes fix it."""
    if unbatched(shapes):
        return 1
    return next((shape[0] for shape in shapes.values() if isinstance(shape[0], int)), None)


def without_batch(x: Array, rank: int | None) -> Array:
    return x.reshape(x.shape[1:]) if x.shape[:1] == (1,) and rank == x.ndim - 1 else x


def resized(x: Array, sizes: Mapping[int, int], padded: bool) -> Array:
    """Each axis is cut to its size; or filled up, with zeros if `padded`, and else by repeating."""
    x = x[tuple(slice(sizes.get(axis)) for axis in range(x.ndim))]
    widths = [(0, sizes.get(axis, length) - length) for axis, length in enumerate(x.shape)]
    return np.pad(x, widths, "constant" if padded or not x.size else "wrap") if sizes else x


def filled(feed: Feed, size: int) -> Feed:
    """A batch of the size that a model fixes, in which the samples of a short one repeat."""
    return {name: x if len(x) == size else x[np.arange(size) % len(x)] for name, x in feed.items()}


def fitting_batches(feed: Feed, specs: Iterable[TensorSpec]) -> Iterator[tuple[Feed, Fraction]]:
    """The feed in batches of the size that the inputs fix, each with its share of real samples."""
    specs = [*specs]
    if whole := [spec.name for spec in specs if feed[spec.name].ndim > len(spec.shape)]:
        for row in range(len(feed[whole[0]])):
            sample = {
                name: x[row : row + 1]
                if x.shape[:1] == feed[whole[0]].shape[:1] and len(feed[whole[0]]) > 1
                else x
                for name, x in feed.items()
            }
            yield (
                sample | {name: sample[name].reshape(feed[name].shape[1:]) for name in whole},
                Fraction(1),
            )
        return
    sizes = ((len(feed[spec.name]), spec.shape[0]) for spec in specs if spec.shape)
    count, size = next(((n, m) for n, m in sizes if isinstance(m, int) and n != m), (0, 0))
    if not count:
        yield feed, Fraction(1)
    for start in range(0, count, size or 1):
        part = {
            name: x[start : start + size] for name, x in feed.items() if x.shape[:1] == (count,)
        }
        yield feed | filled(part, size), Fraction(min(size, count - start), size)


def in_batches[K](
    run: Callable[[Feed], Mapping[K, Array]], feed: Feed, specs: Iterable[TensorSpec]
) -> dict[K, Array]:
    """Run any number of samples through a model whose inputs may fix the batch size."""
    parts = defaultdict(list)
    for batch, share in fitting_batches(feed, specs):
        for key, y in run(batch).items():
            parts[key].append(y[: math.ceil(len(y) * share)] if y.ndim else y)
    return {
        k: y[0] if len(y) == 1 else np.concatenate([*map(np.atleast_1d, y)])
        for k, y in parts.items()
    }
