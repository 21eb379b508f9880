"""Arrays in memory or in files, and anything that yields them."""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from edge8.calibration.data.folders import Listing
from edge8.calibration.data.labels import as_classes
from edge8.calibration.data.layout import count_samples, infer_specs
from edge8.calibration.data.matching import match
from edge8.calibration.data.options import DataOptions
from edge8.calibration.data.samples import Samples
from edge8.calibration.data.shapes import Expected
from edge8.calibration.data.stored import Spool, StoredArray, check_spool_size, open_arrays
from edge8.exporters.boundary import Array, Feed, TensorSpec
from edge8.exporters.errors import Edge8Error
from edge8.exporters.progress import track

MAX_STREAMED_SAMPLES = 1_000_000

Specs = tuple[TensorSpec, ...]


class Batch:
    """Some samples, in one array for each input."""

    def __init__(self, arrays: Mapping[str, Array | StoredArray], specs: Specs) -> None:
        if missing := [spec.name for spec in specs if spec.name not in arrays]:
            raise Edge8Error(f"it lacks {missing[0]}. Give every sample the same inputs.")
        self.arrays = {spec.name: arrays[spec.name] for spec in specs}
        self.leads, self.count = count_samples({k: a.shape for k, a in arrays.items()}, specs)

    def __getitem__(self, index: int) -> Feed:
        return {
            name: array.part(index * bool(lead), lead)
            if isinstance(array, StoredArray)
            else np.array(array[np.unravel_index(index * bool(lead), array.shape[:lead])])
            for (name, array), lead in zip(self.arrays.items(), self.leads, strict=True)
        }


def read_whole(data: Any, expected: Expected, options: DataOptions) -> tuple[Samples, Specs]:
    """An array, or a tuple or dict of arrays, with the samples along the first axis."""
    arrays, label = _inputs(data, expected)
    specs = infer_specs(arrays, expected, options)
    batch = Batch(arrays, specs)
    labels = _classes(label, batch.count)
    return Samples(range(batch.count), batch.__getitem__, _numbered, labels, ragged=False), specs


def read_stream(items: Any, expected: Expected, options: DataOptions) -> tuple[Samples, Specs]:
    """Items are batches or lone samples. They are read once, and kept in a temporary file."""
    spool, labels, specs = Spool(), list[Array | None](), Specs()
    origins: list[int] = []
    # A data set holds lone samples, and a loader or generator usually batches.
    indexed = hasattr(items, "__getitem__") and isinstance(items, Sized)
    leads = (0, 1) if indexed and not isinstance(items, tuple | list) else (1, 0)
    total = len(items) if indexed else 0
    wanted = options.samples or math.inf
    if total:  # choose before reading
        chosen = Samples(range(total), lambda _: {}, str).spread(options.samples or total).rows
        items = track(map(items.__getitem__, chosen), "Reading data", len(chosen))
        total, wanted = len(chosen), math.inf
    for number, item in enumerate(items):
        try:
            arrays, label = _inputs(item, expected)
            specs = specs or infer_specs(arrays, expected, options, leads)
            batch = Batch(arrays, specs)
            labels.append(_classes(label, batch.count))
        except Edge8Error as fault:
            raise Edge8Error(f"item {number}: {fault}") from fault
        if not number:
            check_spool_size(total * sum(np.asarray(array).nbytes for array in arrays.values()))
        if len(spool) + batch.count > MAX_STREAMED_SAMPLES:
            raise Edge8Error(
                f"it yields over {MAX_STREAMED_SAMPLES:,} samples, which is the limit. "
                "Set --samples (in Python, `samples`)."
            )
        origins += [number] * batch.count
        for index in range(batch.count):
            spool.append(list(batch[index].values()))
        if len(spool) >= wanted:
            break

    def read(row: int) -> Feed:
        return dict(zip((spec.name for spec in specs), spool[row], strict=True))

    return Samples(
        range(len(spool)), read, _numbered, _joined(labels), origin=origins.__getitem__
    ), specs


def read_array_folder(
    listing: Listing, expected: Expected, options: DataOptions
) -> tuple[Samples, Specs]:
    """Each file holds one sample or several."""
    first, _ = _inputs(open_arrays(listing.files[0]), expected)
    specs = infer_specs(first, expected, options, _file_leads(first))

    @lru_cache(1)
    def opened(file: Path) -> tuple[Batch, Array | None]:
        content = open_arrays(file)
        try:
            arrays, label = _inputs(content, expected)
            batch = Batch(arrays, specs)
            return batch, _classes(label, batch.count)
        except Edge8Error as fault:
            raise Edge8Error(f"{file}: {fault}") from fault

    counts, labels = [], []
    for file in track(listing.files, "Reading data", len(listing.files)):
        counts.append(opened(file)[0].count)
        labels.append(opened(file)[1])
    starts = [0, *itertools.accumulate(counts)]

    def locate(row: int) -> tuple[int, int]:
        file = bisect.bisect_right(starts, row) - 1
        return file, row - starts[file]

    def read(row: int) -> Feed:
        file, index = locate(row)
        return opened(listing.files[file])[0][index]

    def name_of(row: int) -> str:
        file, index = locate(row)
        return listing.name_of(file) + (f"[{index}]" if counts[file] > 1 else "")

    samples = Samples(
        range(starts[-1]),
        read,
        name_of,
        _joined(labels),
        files=listing.files,
        origin=lambda row: locate(row)[0],
    )
    if listing.labels is not None and samples.labels is None:
        samples = replace(samples, labels=listing.labels.repeat(counts), classes=listing.classes)
    return samples, specs


def _file_leads(arrays: Mapping[str, Array | StoredArray]) -> tuple[int, int]:
    """A file is likeliest one sample, which may have been saved as a batch of one."""
    return (1, 0) if all(array.shape[:1] == (1,) for array in arrays.values()) else (0, 1)


def _inputs(item: Any, expected: Expected) -> tuple[dict[str, Array | StoredArray], Any]:
    parts, label = match(item, expected)
    return {name: _as_array(name, part) for name, part in parts.items()}, label


def _as_array(name: str, value: Any) -> Array | StoredArray:
    if isinstance(value, np.ndarray | StoredArray):
        array = value
    elif hasattr(value, "detach"):  # a tensor, recognised without importing torch
        value = value.detach().cpu()
        array = (value.float() if "bfloat" in str(value.dtype) else value).numpy()
    else:
        try:
            array = np.asarray(value)
        except ValueError:
            array = np.empty(0, object)
    if array.dtype.kind not in "fiub":
        raise Edge8Error(
            f"{name} is not an array of numbers. Give arrays or tensors; text needs --tokenizer."
        )
    return array


def _classes(label: Any, count: int) -> Array | None:
    """Targets that are not classes, such as masks, boxes or prices, are passed over."""
    try:
        labels = _as_array("the label", label)
    except Edge8Error:
        return None
    if len(labels.shape) > 2 or math.prod(labels.shape) > 2**26:
        return None
    labels = labels.part(0, 0) if isinstance(labels, StoredArray) else labels
    if labels.ndim == 1 and len(labels) != count and count > 1:
        raise Edge8Error(f"it has {count} samples and {len(labels)} labels. Give one for each.")
    classes = as_classes(labels.reshape(1, -1) if count == 1 else labels)
    return classes if classes is not None and len(classes) == count else None


def _joined(parts: Sequence[Array | None]) -> Array | None:
    known = [part for part in parts if part is not None]
    return np.concatenate(known) if known and len(known) == len(parts) else None


def _numbered(row: int) -> str:
    return f"sample {row}"
