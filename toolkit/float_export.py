"""`edge8.export`: a float ONNX or TFLite file, checked against its source."""

from pathlib import Path
from typing import Any

from edge8.calibration.data.batches import example_batch
from edge8.calibration.data.read import DataOptions
from edge8.calibration.data.shapes import example_feed
from edge8.capture import require_match
from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.canonical import canonicalize
from edge8.exporters.graph.checking import Check
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.write import write_float
from edge8.output import PathLike, check_writable, staged
from edge8.subject import Subject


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
    subject = Subject.open(model, data, weights, options)
    source, options = subject.source, subject.options
    samples = None if data is None else subject.read()
    inputs = (*source.files, *(samples.files if samples else ()))
    check_writable(path, inputs)
    any_batch = path.suffix.lower() == ".onnx" and not options.shapes
    examples = (
        samples.examples(any_batch=any_batch)
        if samples
        else [example_feed(source.expects, options.shapes)]
    )
    captured = source.capture(examples)
    example = example_batch(captured.model, samples, options.shapes) if samples else examples[0]
    if initial := captured.state.initial:  # zeros would hide a fault in how the state is read
        example = {name: x[:1] for name, x in example.items()} | initial
        results = captured.run(example)[-len(initial) :]
        example |= dict(zip(dict(captured.state.pairs), results, strict=True))
    check = Check(captured.run, [example])
    graph = canonicalize(captured.model, check)
    with staged(path.parent, inputs) as stage:
        write_float(
            graph,
            stage / path.name,
            example,
            captured.state,
            **(samples.preprocessing if samples else {}),
        )
        return require_match(check, open_file(stage / path.name).run, captured)
