"""A folder of WAV and FLAC files."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edge8.calibration.data.folders import Listing
from edge8.calibration.data.layout import FLOAT
from edge8.calibration.data.matching import first_name, signature
from edge8.calibration.data.options import DataOptions
from edge8.calibration.data.samples import Samples
from edge8.calibration.data.shapes import MAX_SAMPLE_VALUES, Expected, named_shapes, show
from edge8.calibration.data.stored import Spool
from edge8.exporters.boundary import Array, Feed, TensorSpec
from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.progress import track
from edge8.exporters.sources.hints import Hints


def read_sounds(
    listing: Listing, expected: Expected, options: DataOptions, hints: Hints
) -> tuple[Samples, tuple[TensorSpec, ...]]:
    """A sample is a frame, if the model or --frame gives that a length, and else a whole file."""
    extractor = hints.extractor() if hints.extractor else None
    spec = _sound_input(listing, expected, options)
    rate = options.sample_rate or (extractor.sampling_rate if extractor else _own_rate(listing))
    lengths = [size for size in spec.shape[1:] if size != 1]
    if not extractor and len(lengths) != 1:
        raise Edge8Error(
            f"the model's input {spec.name!r} is {show(spec.shape)}, which is not one channel of "
            "sound. Give its features as arrays, or make them part of the model."
        )
    frame = options.frame or (lengths[0] if isinstance(lengths[0], int) and not extractor else None)
    hop, spool, names, origins = options.hop or frame, Spool(), list[str](), list[int]()
    if options.hop and not frame:
        raise Edge8Error("--hop is the step between frames. Give --frame as well.")
    for index, path in enumerate(track(listing.files, "Reading sound", len(listing.files))):
        sound = decode(path, rate)
        pieces: Any = [sound]
        if frame:
            padded = np.pad(sound, (0, max(frame - len(sound), 0)))
            pieces = np.lib.stride_tricks.sliding_window_view(padded, frame)[::hop]
        for number, piece in enumerate(pieces):
            if extractor:
                piece = extractor(piece, sampling_rate=rate, return_tensors="np")[
                    extractor.model_input_names[0]
                ][0]
            spool.append(
                [
                    piece
                    if extractor
                    else piece.reshape([1 if size == 1 else -1 for size in spec.shape[1:]])
                ]
            )
            when = f" at {number * (hop or 0) / rate:.2f} s" * (len(pieces) > 1)
            names.append(listing.name_of(index) + when)
            origins.append(index)
    record = {"sample_rate": rate, "channels": "mono"} | (
        {"frame": frame, "hop": hop} if frame else {}
    )
    record |= {"extractor": type(extractor).__name__} if extractor else {}
    labels = None if listing.labels is None else listing.labels[origins]

    def read(row: int) -> Feed:
        return {spec.name: spool[row][0]}

    samples = Samples(range(len(spool)), read, names.__getitem__, labels, record, listing.files)
    return replace(
        samples, classes=listing.classes, ragged=not frame, origin=origins.__getitem__
    ), (spec,)


def decode(path: Path, rate: int) -> Array:
    """One channel, from -1 to 1."""
    import soxr

    def read(file: Any) -> Array:
        if file.frames * max(file.channels, rate / file.samplerate) > MAX_SAMPLE_VALUES:
            raise Edge8Error(
                f"it has over {MAX_SAMPLE_VALUES:,} values, which is the limit. Cut it up."
            )
        sound = file.read(dtype="float32", always_2d=True).mean(1)
        if not len(sound):
            raise Edge8Error("it holds no sound. Remove it.")
        return np.asarray(
            sound if file.samplerate == rate else soxr.resample(sound, file.samplerate, rate)
        )

    return _opened(path, read)


def _opened[T](path: Path, read: Callable[[Any], T]) -> T:
    import soundfile

    damaged = "it is damaged, or not a WAV or FLAC file"
    with blamed_on(path, damaged, "Replace or remove it."), soundfile.SoundFile(path) as file:
        return read(file)


def _own_rate(listing: Listing) -> int:
    rates = sorted({_opened(path, lambda file: int(file.samplerate)) for path in listing.files})
    if len(rates) > 1:
        raise Edge8Error(
            f"its files have rates from {rates[0]} to {rates[-1]} Hz. Give --sample-rate."
        )
    return rates[0]


def _sound_input(listing: Listing, expected: Expected, options: DataOptions) -> TensorSpec:
    forward, name = signature(expected), first_name(expected)
    if forward.required > 1:
        raise Edge8Error(
            f"sound gives one input, and the model takes {', '.join(forward.names)}. "
            "Give the others with --set or --state."
        )
    if isinstance(expected, Sequence):
        return expected[0]
    if shape := named_shapes(options.shapes, [name]).get(name):
        return TensorSpec(name, shape, FLOAT)
    plain = forward.accepts({name: np.ones((1, options.frame or 16000), FLOAT)})
    return TensorSpec(name, ("batch", *[1] * (not plain), "length"), FLOAT)
