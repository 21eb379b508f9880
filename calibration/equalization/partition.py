"""Parts the channels around a depthwise layer into loud and quiet ones, each with its own ranges.

A curved activation lets no scale for each channel through, so equalization cannot help there. Two
narrower blocks side by side take hardly longer than one.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from edge8.calibration.equalization.survey import Channels, Survey, survey
from edge8.calibration.statistics.probe import Probe
from edge8.exporters.boundary import Array, Feed
from edge8.exporters.graph.channels import mixes, partition, sharing_channels, touching
from edge8.exporters.graph.checking import Check, float_run
from edge8.exporters.graph.nodes import name_of, op_of
from edge8.exporters.ops.function import function_of
from edge8.exporters.ops.layers import is_depthwise, is_tied

# Vector kernels and NPUs work on so many channels at a time.
MULTIPLE = 16
MOST_PARTS = 4
# A cut must save this much noise, which is that of 35 dB.
WORTHWHILE = 3e-4
# The tensors that are parted must be so many times as large as the sums that this adds.
LEAST_RATIO = 4


def find_blocks(graph: ir.Graph) -> list[list[ir.Value]]:
    """The sets of tensors that can be parted, and that have a curved activation."""
    blocks, taken = [], set[ir.Value]()
    for node in filter(is_depthwise, graph):
        values = set() if node.outputs[0] in taken else sharing_channels(node)
        taken |= values
        nodes = touching(values)
        curved = any(op_of(n) == "Activation" and not function_of(n).homogeneous for n in nodes)
        looped = any(mixes(n) and {n.inputs[0], n.outputs[0]} <= values for n in nodes)
        if curved and not looped and not any(map(is_tied, nodes)):
            blocks.append(sorted(values, key=name_of))
    return blocks


def _readers(block: Sequence[ir.Value]) -> list[ir.Value]:
    return [node.outputs[0] for value in block for node in value.consumers() if mixes(node)]


def partitioned(
    model: ir.Model, blocks: Sequence[Sequence[ir.Value]], probe: Probe, batches: Sequence[Feed]
) -> ir.Model:
    """A copy, or the model itself if no cut pays."""
    folds = survey({v: 1 for block in blocks for v in (*block, *_readers(block))}, probe, batches)
    seen = folds[0].keys() & folds[1].keys()
    cuts = [
        (block, parts)
        for block in blocks
        if seen >= {*block, *_readers(block)}
        and len(parts := _parts(block, folds, WORTHWHILE * len(batches))) > 1
    ]
    if not cuts:
        return model
    whole, model = model, model.clone()
    values = ir.convenience.create_value_mapping(model.graph)
    places = {node: place for place, node in enumerate(model.graph)}
    for block, parts in cuts:
        own = {values[name_of(value)] for value in block}
        nodes = touching(own)
        if places.keys() >= {*nodes}:  # or else it shares a layer with a block that is parted
            partition(sorted(nodes, key=places.__getitem__), own, parts)
    common.RemoveUnusedNodesPass()(model)
    return model if Check(float_run(whole), batches[:1])(float_run(model)) else whole


def _parts(block: Sequence[ir.Value], folds: Sequence[Survey], least: float) -> list[Array]:
    def size(values: Iterable[ir.Value]) -> int:
        return sum(folds[0][v].count * len(folds[0][v].low) for v in values)

    if size(block) < LEAST_RATIO * size(_readers(block)):
        return []
    halves = [[fold[value] for value in block] for fold in folds]
    whole = [first + second for first, second in zip(*halves, strict=True)]

    def saving(part: Array) -> float:
        """That of a cut which has seen only half of the samples, so that luck does not count."""
        if len(part) < 2 * MULTIPLE:
            return 0.0
        return _noise(whole, part) - np.mean(
            [sum(_noise(whole, side) for side in _cut(half, part)) for half in halves]
        )

    parts = [np.arange(len(whole[0].low))]
    while len(parts) < MOST_PARTS and max(savings := [*map(saving, parts)]) > least:
        parts += _cut(whole, parts.pop(int(np.argmax(savings))))

    return [np.sort(part) for part in parts]


def _noises(tensors: Sequence[Channels], order: Array) -> Array:
    """That of the first n channels under one range, for each n."""
    spans = (
        np.maximum.accumulate(t.high[order].clip(0))
        + np.maximum.accumulate((-t.low[order]).clip(0))
        for t in tensors
    )
    weights = (t.sensitivity[order].cumsum() for t in tensors)
    return np.asarray(sum((s / 255) ** 2 / 12 * w for s, w in zip(spans, weights, strict=True)))


def _noise(tensors: Sequence[Channels], part: Array) -> float:
    return float(_noises(tensors, part)[-1])


def _cut(tensors: Sequence[Channels], part: Array) -> list[Array]:
    """The best cut in any of the orders."""
    places, trials = np.arange(MULTIPLE, len(part), MULTIPLE), []
    for key in _keys(tensors, part):
        order = part[key.argsort(stable=True)]
        noise = _noises(tensors, order)[places - 1] + _noises(tensors, order[::-1])[::-1][places]
        trials.append((noise.min(), np.split(order, [places[noise.argmin()]])))
    return min(trials, key=lambda trial: trial[0])[1]


def _keys(tensors: Sequence[Channels], part: Array) -> Iterator[Array]:
    """Each channel's range, and that over its sensitivity: in each tensor, and in all."""
    noises = np.array([_noise([t], part) for t in tensors])[:, None]
    spans = np.array([t.span(np.zeros(1))[part] for t in tensors]) ** 2 + 1e-30
    felt = np.array([t.sensitivity[part] for t in tensors]) + 1e-30
    loud, felt = (noises * x / x.max(1, keepdims=True) + 1e-300 for x in (spans, felt))
    for own, weight in chain(zip(loud, felt, strict=True), [(loud.sum(0), felt.sum(0))]):
        yield own
        yield own / weight
