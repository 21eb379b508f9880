"""Samples in the batches that a graph takes."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from edge8.calibration.data.samples import Samples
from edge8.exporters.boundary import Feed, filled
from edge8.exporters.graph.nodes import fixed_batch

# Batches of small samples amortise Python's time, but each batch is only one probe.
FEWEST_PROBES = 64
BATCH_ELEMENTS = 1 << 16
LARGEST_BATCH = 16


def batch_size(model: ir.Model, samples: Samples) -> int:
    elements = sum(array.size for array in samples[0].values())
    free = min(len(samples) // FEWEST_PROBES, BATCH_ELEMENTS // max(elements, 1), LARGEST_BATCH)
    return fixed_batch(model) or max(free, 1)


def training_batch_size(model: ir.Model, samples: Samples) -> int:
    elements = sum(array.size for array in samples[0].values())
    free = 1 if samples.ragged else min(BATCH_ELEMENTS // max(elements, 1), 2 * LARGEST_BATCH)
    return fixed_batch(model) or max(free, 1)


def whole_batches(model: ir.Model, samples: Samples, size: int) -> Iterator[Feed]:
    """Where the model fixes the batch size, a short batch repeats its samples."""
    return (filled(feed, size) if fixed_batch(model) else feed for feed in samples.batches(size))


def example_batch(model: ir.Model, samples: Samples, shapes: Mapping[str, Sequence[int]]) -> Feed:
    """The batch whose shapes a TFLite file takes: of the largest sample, as many as are asked."""
    sized = samples if samples.ragged else [samples[0]]
    largest = max(sized, key=lambda feed: sum(x.size for x in feed.values()))
    size = fixed_batch(model) or next((shape[0] for shape in shapes.values()), 1)
    return {name: np.repeat(x[None], size, axis=0) for name, x in largest.items()}
