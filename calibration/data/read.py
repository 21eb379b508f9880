"""Read whatever the user calls DATA, and check it before any long work."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edge8.calibration.data.arrays import Specs, read_array_folder, read_stream, read_whole
from edge8.calibration.data.folders import ARRAYS, IMAGES, SOUNDS, Listing, list_folder
from edge8.calibration.data.images import read_images
from edge8.calibration.data.labels import read_labels
from edge8.calibration.data.layout import arrange, convert
from edge8.calibration.data.matching import is_group, signature
from edge8.calibration.data.options import DataOptions
from edge8.calibration.data.pixel_arrays import preprocess_arrays
from edge8.calibration.data.samples import Samples
from edge8.calibration.data.shapes import Expected, with_shapes
from edge8.calibration.data.sheets import read_lines
from edge8.calibration.data.sounds import read_sounds
from edge8.calibration.data.stored import open_arrays
from edge8.calibration.data.tables import read_table
from edge8.calibration.data.text import read_text
from edge8.calibration.data.truth import is_truth, read_truth
from edge8.exporters.boundary import Feed, batch_of, unbatched
from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.progress import track
from edge8.exporters.sources.hints import Hints

__all__ = ["DataOptions", "Samples", "read_samples"]

TABLES = (".csv", ".tsv", ".txt")
KINDS = "an .npy or .npz file, a folder of images, sounds or .npy files, a .csv table, or text"
# Larger data is checked in part at once, and the rest as it is read.
CHECKED_IMAGES, CHECKED_SAMPLES = 1_000, 20_000


def read_samples(
    source: Any,
    inputs: Expected,
    options: DataOptions = DataOptions(),  # noqa: B008
    labels: Any = None,
    like: Samples | None = None,
    hints: Hints = Hints(),  # noqa: B008
) -> Samples:
    """`inputs` is `Source.expects`: a file's inputs, or what a module's forward takes.

    Validation data is read `like` the calibration data: a table's columns come in the same order,
    and class folders have the same numbers.
    """
    if like and "columns" in like.preprocessing:
        options = replace(options, columns=like.preprocessing["columns"])
    if isinstance(inputs, Sequence):
        inputs = with_shapes(inputs, options.shapes)
        whole = unbatched({spec.name: spec.shape for spec in inputs})
        inputs = [
            replace(s, shape=(1, *s.shape), batched=False) if s.name in whole else s for s in inputs
        ]
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if hints.tokenizer and not options.tokenizer and _is_text(source):
        options = replace(options, tokenizer=hints.tokenizer)
    labels_file = Path(labels) if isinstance(labels, str | os.PathLike) else None
    where, listing = str(path or "the data"), _listing(path, labels_file)
    images = listing is not None and listing.holds_images
    with blamed_on(where):
        if listing and images:
            samples, specs = read_images(listing, inputs, options, hints)
        elif listing and listing.holds_sounds:
            samples, specs = read_sounds(listing, inputs, options, hints)
        elif listing:
            samples, specs = read_array_folder(listing, inputs, options)
        elif path:
            samples, specs = _read_file(path, inputs, options)
        else:  # labels given apart are for every sample, so none may be passed over yet
            every = options if labels is None else replace(options, samples=None)
            samples, specs = _read_object(source, inputs, every)
        if not samples:
            remedy = "Give at least one." if path else "If it is a generator, it may be used up."
            raise Edge8Error(f"it holds no samples. {remedy}")
        if not images:
            own = samples.preprocessing
            samples = preprocess_arrays(samples, specs, options)
            samples = replace(samples, preprocessing={**own, **samples.preprocessing})
    if like and samples.labels is not None and set() < {*samples.classes} <= {*like.classes}:
        numbers = np.array([like.classes.index(name) for name in samples.classes])
        samples = replace(samples, labels=numbers[samples.labels], classes=like.classes)
    if labels is not None and is_truth(labels, hints.task):
        truth = read_truth(labels, samples, bool(listing), hints.task)
        samples = replace(samples, truth=truth, labels=None, classes=())
    elif labels is not None:
        samples = replace(samples, labels=read_labels(labels, samples, bool(listing)), classes=())
    samples = replace(samples, labels_named=labels is not None or bool(options.label_column))
    files = (*filter(None, (None if listing else path, labels_file)), *samples.files)
    samples = _conformed(replace(samples, files=files), specs, where)
    samples = samples.spread(options.samples or len(samples))
    checked = samples.spread(CHECKED_IMAGES if images else CHECKED_SAMPLES)
    for _ in track(checked, "Checking data", len(checked)):
        pass
    return samples


def _is_text(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix.lower() == ".txt"
    return isinstance(source, Sequence) and all(isinstance(item, str) for item in source[:1])


def _listing(path: Path | None, labels_file: Path | None) -> Listing | None:
    if path is None:
        return None
    if not path.exists():
        raise Edge8Error(f"the data {path} does not exist. Give {KINDS}.")
    if path.is_dir():
        return list_folder(path, labels_file)
    return Listing(path.parent, (path,)) if path.suffix.lower() in IMAGES + SOUNDS else None


def _read_file(path: Path, inputs: Expected, options: DataOptions) -> tuple[Samples, Specs]:
    suffix = path.suffix.lower()
    if suffix in ARRAYS:
        return read_whole(open_arrays(path), inputs, options)
    if options.tokenizer and suffix not in (".csv", ".tsv", ".json", ".jsonl"):
        return read_text(read_lines(path), inputs, options)
    if options.tokenizer:
        raise Edge8Error("--tokenizer reads plain text. Save one sample a line, in a .txt file.")
    if suffix == ".txt" and isinstance(inputs, Sequence) and inputs[0].dtype.kind == "i":
        raise Edge8Error("the model takes tokens. Give --tokenizer, or the tokens as .npy or .csv.")
    if suffix in TABLES:
        return read_table(path, inputs, options)
    if suffix in (".pt", ".pth", ".pkl", ".pickle"):
        raise Edge8Error("it is a pickle, and data is never unpickled. Save it with numpy.savez.")
    raise Edge8Error(f"it is not a kind of data that edge8 reads. Give {KINDS}.")


def _read_object(data: Any, inputs: Expected, options: DataOptions) -> tuple[Samples, Specs]:
    if isinstance(data, Mapping) or hasattr(data, "__array__") or _is_one_batch(data, inputs):
        return read_whole(data, inputs, options)
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise Edge8Error(
            f"a {type(data).__name__} is not data. Give a path, arrays, or an iterable of them."
        )
    return (read_text if options.tokenizer else read_stream)(data, inputs, options)


def _is_one_batch(data: Any, inputs: Expected) -> bool:
    """(ids, mask) or (x, y), as opposed to a sequence of batches or samples."""
    if not is_group(data) or not all(hasattr(part, "shape") for part in data):
        return False
    if signature(inputs).required > 1:
        return True
    if len(data) != 2:
        return False
    x, y = data
    unlike = x.dtype != y.dtype or x.shape[1:] != y.shape[1:]
    return len(x.shape) != len(y.shape) or (isinstance(data, tuple) and unlike)


def _conformed(samples: Samples, specs: Specs, where: str) -> Samples:
    def read(row: int) -> Feed:
        try:
            feed = samples.read(row)
            if not next(iter(feed.values())).size:
                raise Edge8Error(f"{specs[0].name} is empty. Remove that sample.")
            return {spec.name: convert(arrange(feed[spec.name], spec), spec) for spec in specs}
        except Edge8Error as fault:
            raise Edge8Error(f"{where}, {samples.name_of(row)}: {fault}") from fault

    dynamic = any(isinstance(axis, str) for spec in specs for axis in spec.shape[1:])
    batch_size = batch_of({spec.name: spec.shape for spec in specs}) or 1
    batch_size = batch_size if all(spec.batched for spec in specs) else 1
    return replace(samples, read=read, ragged=samples.ragged and dynamic, batch_size=batch_size)
