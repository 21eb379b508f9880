"""Makes up for changed activations, layer by layer and in closed form.

Each layer in turn is given its input as the changed model computes it, and is moved by ridge
regression towards the result that it had in the original.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from edge8.calibration.rounding.moments import patches_at
from edge8.calibration.statistics.probe import rows
from edge8.exporters.boundary import Feed
from edge8.exporters.graph.evaluate import Evaluator, as_tensor
from edge8.exporters.graph.nodes import (
    attributes,
    name_of,
    operand,
    parameter,
    set_constant,
)
from edge8.exporters.ops.layers import (
    layer_axis,
    reads_any_scale,
    weight_from_matrix,
    weight_matrix,
)
from edge8.exporters.progress import track
from edge8.models.stand_ins import StandIn

# So many positions are drawn for each column of the weights, and so many at the least.
ROWS_FOR_EACH_COLUMN, FEWEST_ROWS = 16, 4096
# The ridge, as a share of each column's variance: its floor, and more for each column a row.
LEAST_DAMPING, DAMPING = 0.003, 1.0
# A wider layer has only its bias refitted, for the solve grows with the cube.
WIDEST = 4096


@torch.no_grad()
def refit(
    model: ir.Model, original: ir.Model, swaps: Mapping[str, StandIn], feeds: Sequence[Feed]
) -> None:
    """Changes the weights of `model`, which is the `original` with these swaps."""
    scaled = {operand(n).name: swaps[name_of(n)] for n in original.graph if n.name in swaps}
    ours, theirs = Evaluator(model), Evaluator(original)
    layers = {name_of(node) for node in model.graph if reads_any_scale(node)}
    random = np.random.default_rng(0)
    turns = zip(*(_in_turn(run, feeds, layers) for run in (ours, theirs)), strict=True)
    for (node, inputs), (old, old_inputs) in track(turns, "Refitting layers", len(layers)):
        stand_in = scaled.get(old.outputs[0].name, StandIn(""))
        wanted = (stand_in.slope * theirs.run(old, x)[0] + stand_in.bias for x in old_inputs)
        errors = (y - ours.run(node, x)[0] for x, y in zip(inputs, wanted, strict=True))
        _regress(node, [x[0] for x in inputs], errors, random)
        refitted = [as_tensor(parameter(node, position)) for position in (1, 2)]
        for operands in inputs:
            operands[1:] = refitted


def _in_turn(
    evaluate: Evaluator, feeds: Sequence[Feed], layers: set[str]
) -> Iterator[tuple[ir.Node, list[list[Any]]]]:
    """Runs all the feeds side by side, and stops before each layer with its operands in each."""
    for stops in zip(*(evaluate.stepwise(feed, []) for feed in feeds), strict=True):
        if name_of(node := stops[0][0]) in layers:
            yield node, [operands for _, operands in stops]


def _regress(
    node: ir.Node, inputs: Sequence[Tensor], errors: Iterator[Tensor], random: np.random.Generator
) -> None:
    weight, groups = weight_matrix(node), attributes(node).get("group", 1)
    width, taps = weight.shape[1], math.prod(parameter(node, 1).shape[2:])
    wanted = math.ceil(max(ROWS_FOR_EACH_COLUMN * width, FEWEST_ROWS) / len(inputs))
    patches, drawn, means = [], [], []
    for x, error in zip(inputs, errors, strict=True):
        table = rows(error, layer_axis(node)).nan_to_num(0, 0, 0)
        positions = random.choice(len(table), min(wanted, len(table)), replace=False)
        patches.append(patches_at(node, x, positions))
        drawn.append(table[positions])
        means.append(table.mean(0))
    x = torch.cat(patches).unflatten(1, (taps, groups, -1)).permute(2, 0, 3, 1).flatten(2)
    y = torch.cat(drawn).unflatten(1, (groups, -1)).transpose(0, 1)  # both are [group, row, column]
    centre, change = x.mean(1, keepdim=True), x.new_zeros(groups, width, y.shape[2])
    if width <= WIDEST:
        x = x - centre
        products = (x.mT @ x).double()
        variance = products.diagonal(dim1=1, dim2=2)
        damping = LEAST_DAMPING + DAMPING * width / x.shape[1]
        variance += damping * (variance + 0.1 * variance.mean(1, keepdim=True)) + 1e-30
        change = torch.linalg.solve(products, (x.mT @ y).double()).float()
    bias = torch.stack(means).mean(0) - (centre @ change).flatten()
    set_constant(node, 1, weight_from_matrix(node, weight + change.mT.flatten(0, 1).numpy()))
    set_constant(node, 2, parameter(node, 2) + bias.numpy())
