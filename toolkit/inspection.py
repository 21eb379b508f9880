"""`edge8.inspect`: the health of a float model's activations."""

import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from edge8.calibration.data.read import DataOptions
from edge8.exporters.graph.canonical import canonicalize
from edge8.exporters.runtimes.open import open_file
from edge8.output import PathLike, check_writable, staged
from edge8.reports.health.examine import examine
from edge8.reports.health.health import Health
from edge8.subject import Subject

DEFAULT_SAMPLES = 512


def inspect(
    model: Any,
    data: Any,
    *,
    weights: PathLike | None = None,
    options: DataOptions | None = None,
    out: PathLike | None = None,
) -> Health:
    """Run the model on the data, and describe and judge each layer.

    A module may be in the midst of training: it is captured in evaluation mode and left as it was.
    `out` is a .json file to write, or a folder for inspection.json.
    """
    options = options or DataOptions()
    subject = Subject.open(
        model, data, weights, replace(options, samples=options.samples or DEFAULT_SAMPLES)
    )
    source, samples = subject.source, subject.read()
    inputs = [*source.files, *samples.files]
    if out is not None:
        check_writable(json_path(out), inputs)
    name = Path(model).name if isinstance(model, str | os.PathLike) else type(model).__name__
    # A validation loop, which is a natural place to call this from, has gradients switched off.
    with torch.inference_mode(False), torch.enable_grad():
        captured = source.capture(samples.examples())
        if captured.state.pairs:
            with TemporaryDirectory() as folder:
                samples = subject.streamed(
                    samples, captured, open_file(captured.float_file(Path(folder)))
                )
        health = examine(name, canonicalize(captured.model), samples)
    if out is not None:
        with staged(json_path(out).parent, inputs) as stage:
            (stage / json_path(out).name).write_text(health.to_json(), "utf-8")
    return health


def json_path(out: PathLike) -> Path:
    return Path(out) if Path(out).suffix.lower() == ".json" else Path(out, "inspection.json")
