"""`edge8.export`: a float ONNX or TFLite file, checked against its source."""

from pathlib import Path
from typing import Any

from edge8.calibration.data.batches import example_batch
from edge8.calibration.data.read import DataOptions, read_samples
from edge8.calibration.data.shapes import example_feed
from edge8.capture import require_match
from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.canonical import canonicalize
from edge8.exporters.graph.checking import Check
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.sources.load import open_source
from edge8.exporters.write import write_float
from edge8.output import PathLike, check_writable, staged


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
    samples = (
        None if data is None else read_samples(data, source.expects, options, hints=source.hints)
    )
    inputs = (*source.files, *(samples.files if samples else ()))
    check_writable(path, inputs)
    examples = samples.examples() if samples else [example_feed(source.expects, options.shapes)]
    captured = source.capture(examples)
    example = example_batch(captured.model, samples, options.shapes) if samples else examples[0]
    check = Check(captured.run, [example])
    graph = canonicalize(captured.model, check)
    with staged(path.parent, inputs) as stage:
        write_float(graph, stage / path.name, example, **(samples.preprocessing if samples else {}))
        return require_match(check, open_file(stage / path.name).run, captured)
