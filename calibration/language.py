"""Calibrates a language model layer by layer, and gives each layer 4 or 8 bits.

Activations are rounded as the file runs, token by token, so only the weights need calibrating. A
layer's cost is the KL divergence that its rounding adds, to second order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from edge8.calibration.equalization.rotation import MIX
from edge8.calibration.resources import return_freed_memory
from edge8.calibration.rounding.blocks import ROWS_AT_ONCE, dequantized, round_blocks
from edge8.exporters.boundary import Array, Feed
from edge8.exporters.graph.decoders import POSITIONS, width_of
from edge8.exporters.graph.evaluate import Evaluator, as_tensor
from edge8.exporters.graph.nodes import name_of, op_of, operand, parameter
from edge8.exporters.graph.program import Program
from edge8.exporters.ops.indexing import is_embedding
from edge8.exporters.plan.choice import Choice, Weights
from edge8.exporters.plan.formats import BY_CHANNEL, DYNAMIC, IN_BLOCKS, Format, Kernel
from edge8.exporters.plan.plan import Plan
from edge8.exporters.progress import track

# Each token counts at least this share of the mean, for its own gradient is one noisy draw.
LEAST_WEIGHT = 0.3


@dataclass(frozen=True)
class Rounded:
    format: Format
    weights: Weights
    cost: float

    @property
    def size(self) -> int:
        scales = self.weights.scales
        return self.weights.codes.size * self.format.bits // 8 + scales.size * (
            2 if self.format.block else 4
        )


@dataclass(frozen=True)
class Gradients:
    """A node's squared gradients, summed by token and by channel."""

    tokens: Tensor
    channels: Tensor


def _is_rounded(node: ir.Node) -> bool:
    return op_of(node) == "Linear" and not name_of(node).endswith(MIX)


def _weighted(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if _is_rounded(node) or is_embedding(node)]


def gradients_of(evaluate: Evaluator, feeds: Sequence[Feed], seed: int) -> dict[ir.Node, Gradients]:
    """The logits are pushed in a random direction whose covariance is the Fisher information."""
    nodes, random = (
        {n.outputs[0]: n for n in _weighted(evaluate.model.graph)},
        torch.Generator().manual_seed(seed),
    )
    # Made beforehand, for small tensors among the large ones keep the heap from shrinking.
    shape = len(feeds), feeds[0][POSITIONS].size
    found = {n: Gradients(torch.zeros(shape), torch.zeros(width_of(y))) for y, n in nodes.items()}

    def observe(value: ir.Value, x: Tensor) -> Tensor:
        def note(gradient: Tensor) -> None:
            energy = gradient.flatten(0, -2).square()
            found[nodes[value]].tokens[index] = energy.sum(1).cpu()
            found[nodes[value]].channels.add_(energy.sum(0).cpu())

        if value in nodes:
            (x := x if x.requires_grad else x.detach().requires_grad_()).register_hook(note)
        return x

    # What waits for the backward pass takes most of the memory, and need not be exact.
    in_half = torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.detach().bfloat16() if x.requires_grad else x,
        lambda x: x.float() if x.dtype == torch.bfloat16 else x,
    )
    for index, feed in enumerate(track(feeds, "Weighing the layers", len(feeds))):  # noqa: B007
        with torch.enable_grad(), in_half:
            (logits,) = evaluate(feed, observe)
        roots = logits.detach().softmax(-1).sqrt_()
        signs = torch.randint(2, roots.shape[-1:], generator=random) * 2.0 - 1
        rolled = torch.cat([signs, signs]).to(roots.device).unfold(0, len(signs), 1)
        pushes = rolled[: roots.shape[1]] * roots
        pushes -= roots.square_().mul_(pushes.sum(-1, True))
        del roots
        logits.backward(pushes)
        del logits, pushes
        return_freed_memory()
    return found


@torch.no_grad()
def layer_inputs(
    evaluate: Evaluator, feeds: Sequence[Feed]
) -> Iterator[tuple[ir.Value, list[Tensor]]]:
    """Each tensor that linear layers read, for all feeds. Only what is still needed is held."""
    graph = evaluate.model.graph
    held: dict[Any, list[Any]] = {
        x: [as_tensor(feed[name_of(x)], evaluate.device) for feed in feeds] for x in graph.inputs
    }
    last = {value: node for node in graph for value in node.inputs}
    final, given = _weighted(graph)[-1], set()
    for node in track(graph, "Rounding layer by layer", len(graph)):
        if _is_rounded(node) and (x := operand(node)) not in given:
            given.add(x)
            yield x, held[x]
        if node is final:  # the logits of all feeds would be the largest tensor by far
            return
        spent = [v for v in {*node.inputs} if last[v] is node and v in held]
        results = []
        for i in range(len(feeds)):
            operands = [
                held[x][i] if x in held else evaluate.constants.get(x) if x else None
                for x in node.inputs
            ]
            results.append(evaluate.run(node, operands))
            for value in spent:
                held[value][i] = None
        held |= {
            y: [*own] for y, own in zip(node.outputs, zip(*results, strict=True), strict=False)
        }


def round_layers(
    model: ir.Model, feeds: Sequence[Feed], widths: Sequence[int], seed: int, device: str
) -> dict[str, list[Rounded]]:
    """For each tensor of weights, its rounding in each of the widths that it can take."""
    evaluate, found = Evaluator(model, device), dict[str, list[Rounded]]()
    gradients = gradients_of(evaluate, feeds, seed) if min(widths) < 8 else {}
    return_freed_memory()

    def formats(width: int) -> list[Format]:
        blocks = width % (IN_BLOCKS.block or 1) == 0
        return [
            IN_BLOCKS if bits == 4 else BY_CHANNEL for bits in widths if bits == 8 or blocks
        ] or [BY_CHANNEL]

    def cost_of(value: ir.Value, weight: Array, rounded: Weights, products: Tensor | None) -> float:
        """To all that read the weights: as a layer, or as a table."""
        cost = 0.0
        for start in range(0, len(weight) * bool(gradients), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            errors = torch.from_numpy(dequantized(rounded, rows) - weight[rows])
            for node in value.consumers():
                own = gradients[node]
                if is_embedding(node):
                    cost += float(errors.square().sum() / weight.size * own.tokens.sum())
                elif products is not None:
                    cost += float((errors @ products).mul_(errors).sum(1) @ own.channels[rows])
        return cost

    for x, parts in layer_inputs(evaluate, feeds):
        layers = [node for node in x.consumers() if _is_rounded(node)]
        count = sum(part[..., 0].numel() for part in parts)
        shares = [
            gradients[n].tokens.flatten() / gradients[n].tokens.mean().clamp(min=1e-30)
            for n in layers
            if n in gradients
        ]
        weights = torch.stack(shares).mean(0) + LEAST_WEIGHT if shares else torch.ones(count)
        products = torch.zeros(2 * parts[0].shape[-1:], device=device)
        for part, own in zip(
            parts, (weights / weights.sum()).to(device).sqrt().chunk(len(parts)), strict=True
        ):
            rows = part.flatten(0, -2) * own[:, None]
            products.addmm_(rows.T, rows)
        products = products.cpu()
        return_freed_memory()
        for node in layers:
            weight, options = parameter(node, 1), found.setdefault(name_of(node.inputs[1]), [])
            for format in formats(weight.shape[1]) if not options else ():
                rounded = round_blocks(weight, format, products, count)
                options.append(
                    Rounded(format, rounded, cost_of(operand(node, 1), weight, rounded, products))
                )
    for node in filter(is_embedding, model.graph):
        table, options = parameter(node, 0), found.setdefault(name_of(node.inputs[0]), [])
        for format in formats(table.shape[1]) if not options else ():
            rounded = round_blocks(table, format)
            options.append(Rounded(format, rounded, cost_of(operand(node), table, rounded, None)))
    return found


def plan_within(
    model: ir.Model, options: dict[str, list[Rounded]], room: float
) -> tuple[Plan, int]:
    """Gives the weights' bytes too. Those widen first that save the most for their size."""
    chosen = {name: min(own, key=lambda option: option.size) for name, own in options.items()}
    wider = {name: max(own, key=lambda option: option.size) for name, own in options.items()}
    extra = {name: wider[name].size - chosen[name].size for name in options}
    used = sum(option.size for option in chosen.values())
    for name in sorted(options, key=lambda n: (wider[n].cost - chosen[n].cost) / max(extra[n], 1)):
        if used + extra[name] <= room:
            chosen[name], used = wider[name], used + extra[name]
    choices = {}
    for node in _weighted(model.graph):
        table = is_embedding(node)
        format = chosen[name_of(node.inputs[0 if table else 1])].format
        kernel = Kernel(format) if table else replace(DYNAMIC, weights=format)
        choices[name_of(node)] = Choice(
            kernel, bias=None if table else np.asarray(parameter(node, 2))
        )
    weights = {name: option.weights for name, option in chosen.items()}
    return Plan(Program.of(model), None, choices, weights), used
