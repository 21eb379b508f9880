"""Inspects a canonical graph on data."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from edge8.calibration.data.batches import batch_size, whole_batches
from edge8.calibration.data.samples import Samples
from edge8.calibration.statistics.gather import Collector, Statistics
from edge8.calibration.statistics.probe import Probe, Reading
from edge8.exporters.boundary import Feed
from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.graph.nodes import name_of, op_of, operand
from edge8.exporters.ops.function import function_of
from edge8.exporters.progress import track
from edge8.reports.health.findings import judge
from edge8.reports.health.health import Health
from edge8.reports.health.layers import describe_layers
from edge8.reports.health.structure import structural_findings
from edge8.reports.health.sums import Sums, add_up
from edge8.reports.health.watched import Watched, find_watched

# Gradients are only judged by their order of magnitude, for which so many batches do.
PROBES = 32


def examine(name: str, model: ir.Model, samples: Samples) -> Health:
    watched, size = find_watched(model.graph), batch_size(model, samples)
    batches = track(
        whole_batches(model, samples, size), "Inspecting", math.ceil(len(samples) / size)
    )
    sums, each, whole = add_up(model, watched, batches), dict[str, float | None](), None
    if watched and all(one.finite for one in sums):
        found = _probe(model, sums, [*whole_batches(model, samples.spread(PROBES * size), size)])
        each = {name_of(row.value): _sqnr(found, _rounded(row)) for row in watched}
        whole = _sqnr(found, {value: None for row in watched for value in _rounded(row)})
    layers = describe_layers(sums, each, len(samples))
    findings = (*structural_findings(model.graph), *judge(layers, len(samples)))
    return Health(name, len(samples), whole, tuple(layers), findings)


def _probe(model: ir.Model, sums: Sequence[Sums], batches: Sequence[Feed]) -> Statistics:
    """The quantiser's own statistics. Each layer's gradient is summed on the way."""
    probe = Probe(Evaluator(model), batches[:4], seed=0, centred=False)
    collector = Collector(model, (), len(batches), False)
    trained, readers = probe.reaching_outputs(batches[0]), defaultdict(list)
    for one in sums:
        if one.site.source in trained and one.site.op != "Softmax":
            readers[one.site.source].append(one)

    def visit(reading: Reading) -> None:
        collector.visit(reading)
        for one in readers[reading.value] if reading.x.numel() else ():
            one.add_gradient(reading.gradient)

    probe.sweep(track(batches, "Predicting int8 noise", len(batches)), visit)
    return collector.finish()


def _rounded(site: Watched) -> list[ir.Value]:
    """An activation answers for its input too, unless it fuses with the layer before."""
    fuses = op_of(site.node) == "Activation" and function_of(site.node).clips_to
    reads = (site.is_activation or site.op == "Softmax") and not fuses
    return [site.value, operand(site.node)] if reads else [site.value]


def _sqnr(found: Statistics, values: Iterable[ir.Value]) -> float | None:
    noise = sum(found.plain[value].histogram.best[1] for value in values)
    return -10 * math.log10(noise) if 0 < noise < math.inf else None
