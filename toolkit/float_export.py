"""`edge8.export`: a float ONNX or TFLite file, checked against its source."""

from pathlib import Path
from typing import Any

import numpy as np

from edge8.calibration.data.batches import example_batch
from edge8.calibration.data.read import DataOptions, read_samples
from edge8.calibration.data.shapes import example_feed
from edge8.exporters.boundary import Array
from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.canonical import canonicalize
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.sources.load import open_source
from edge8.exporters.write import write_float
from edge8.output import PathLike, check_writable, staged

# Float32 arithmetic in another order gives about 120 dB; a real fault gives far less than this.
LEAST_SQNR = 60.0


def export(
    model: Any,
    out: PathLike,
    data: Any = None,
    *,
    weights: PathLike | None = None,
    options: DataOptions | None = None,
) -> float:
    """Write `out`, an .onnx or .tflite file. Returns its SQNR against the source, in dB.

    The check runs on a sample of `data`, or on seeded random input if there is none.
    """
    path, options = Path(out), options or DataOptions()
    if path.suffix.lower() not in (".onnx", ".tflite"):
        raise Edge8Error(f"the suffix of {path} names no format. End it in .onnx or .tflite.")
    source = open_source(model, weights)
    samples = None if data is None else read_samples(data, source.expects, options)
    inputs = (*source.files, *(samples.files if samples else ()))
    check_writable(path, inputs)
    examples = samples.examples() if samples else [example_feed(source.expects, options.shapes)]
    captured = source.capture(examples)
    graph = canonicalize(captured.model)
    example = example_batch(graph, samples, options.shapes) if samples else examples[0]
    with staged(path.parent, inputs) as stage:
        write_float(graph, stage / path.name, example, **(samples.preprocessing if samples else {}))
        pairs = zip(captured.run(example), open_file(stage / path.name).run(example), strict=True)
        sqnrs = {
            spec.name: _sqnr(*pair) for spec, pair in zip(captured.outputs, pairs, strict=True)
        }
        name = min(sqnrs, key=sqnrs.__getitem__)
        if not sqnrs[name] >= LEAST_SQNR:
            raise Edge8Error(
                f"the exported {name!r} differs from the source's ({sqnrs[name]:.1f} dB), so "
                "nothing was written. Check that the model is deterministic, or give real "
                "samples as --data."
            )
    return sqnrs[name]


def _sqnr(expected: Array, found: Array) -> float:
    expected, found = expected.astype(float), found.astype(float).reshape(expected.shape)
    differs = (expected != found) & ~(np.isnan(expected) & np.isnan(found))
    noise = np.nan_to_num(np.square(expected[differs] - found[differs]).sum(), nan=1e300)
    signal = np.square(expected[np.isfinite(expected)]).sum()
    return float(10 * (np.log10(signal + 1e-30) - np.log10(noise))) if noise else np.inf
