"""How to read the user's data. Imports only the standard library, for the command line's sake."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from edge8.exporters.errors import Edge8Error

Preset = Literal["imagenet", "unit", "signed", "raw"]
Interpolation = Literal["bilinear", "bicubic", "lanczos", "area", "nearest"]
TaskName = Literal[
    "classification", "multi-label", "detection", "segmentation", "text", "embedding", "regression",
    "image", "sound", "signal",
]  # fmt: skip
TASK_NAMES = get_args(TaskName)
Size = int | tuple[int, int]

# Mean and standard deviation, for pixels scaled to 0..1.
PRESETS: dict[str, tuple[tuple[float, ...], tuple[float, ...]]] = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "unit": ((0.0,), (1.0,)),
    "signed": ((0.5,), (0.5,)),
    "raw": ((0.0,), (1 / 255,)),
}


@dataclass(frozen=True)
class DataOptions:
    """One field for each data flag; docs/data.md describes them.

    A size is one number, or height and width. `shapes` maps an input's name to its shape, batch
    axis included; the name may be empty if the model has one input.
    """

    preprocess: Preset | None = None
    resize: Size | None = None
    crop: Size | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    bgr: bool = False
    normalized: bool | None = None
    samples: int | None = None
    tokenizer: str | os.PathLike[str] | None = None
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    columns: Sequence[str] = ()
    label_column: str | None = None
    skip_columns: Sequence[str] = ()
    decimal: Literal["point", "comma"] | None = None
    header: bool | None = None
    letterbox: bool | None = None
    interpolation: Interpolation | None = None
    state: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    lengths: Sequence[int] = ()
    sample_rate: int | None = None
    frame: int | None = None
    hop: int | None = None

    def __post_init__(self) -> None:
        if self.preprocess is not None and self.preprocess not in PRESETS:
            raise Edge8Error(f"--preprocess {self.preprocess} is not one of {', '.join(PRESETS)}.")
        if self.interpolation not in (None, *get_args(Interpolation)):
            choices = ", ".join(get_args(Interpolation))
            raise Edge8Error(f"--interpolation {self.interpolation} is not one of {choices}.")
        if self.letterbox and self.crop:
            raise Edge8Error("--letterbox keeps the whole picture. Leave it or --crop out.")
        if not all(map(math.isfinite, self.mean or ())):
            raise Edge8Error("--mean must be finite, as in --mean 0.485,0.456,0.406.")
        if not all(0 < value < math.inf for value in self.std or ()):
            raise Edge8Error("--std must be above zero, as in --std 0.229,0.224,0.225.")
        counts = [("--resize", self.resize), ("--crop", self.crop), ("--samples", self.samples)]
        counts += [
            ("--sample-rate", self.sample_rate),
            ("--frame", self.frame),
            ("--hop", self.hop),
        ]
        for flag, count in [
            *counts,
            ("--lengths", self.lengths),
            *(("--shape", shape) for shape in self.shapes.values()),
        ]:
            numbers = count if isinstance(count, Sequence) else [count]
            if any(number is not None and number < 1 for number in numbers):
                raise Edge8Error(f"{flag} takes whole numbers from 1 up, not {count}.")
