"""What training minimises: noise as a share of the signal, in the outputs and on the way there."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from edge8.calibration.statistics.focus import Focus
from edge8.calibration.statistics.signal import Signal, column_axis, real_positions
from edge8.calibration.training.layers import Variation, spreads
from edge8.exporters.boundary import Feed
from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.graph.nodes import is_live, operand
from edge8.exporters.ops.layers import layer_axis


class Teacher:
    """The float model. From `feeds`, each output and each layer's input learns its spread."""

    def __init__(
        self, model: ir.Model, feeds: Sequence[Feed], focus: Focus | None, device: str = "cpu"
    ) -> None:
        self._evaluate, self._focus, self.feeds = Evaluator(model, device), focus, feeds
        self.spreads = {node: own[0] for node, own in spreads(self._evaluate, feeds).items()}
        self._watched = {operand(node) for node in self.spreads}
        outputs = enumerate(model.graph.outputs)
        plain = [i for i, y in outputs if is_live(y) and not (focus and i in focus.outputs)]
        signals, masses = defaultdict[int, Signal](Signal), []
        for feed in feeds:
            exact = self(feed)[0]
            masses.append(focus.felt(exact, exact)[1] if focus else 0)
            for index in plain:
                signals[index].add_batch(exact[index].cpu().numpy(), feed)
        self._mass = float(np.mean(masses)) or 1.0
        self._weights = {
            index: signal.weights * len(feeds) ** 0.5
            for index, signal in signals.items()
            if 0 < signal.energy < 1e60
        }

    @torch.no_grad()
    def __call__(self, feed: Feed) -> tuple[list[Tensor], dict[ir.Value, Tensor]]:
        """The outputs, and the layers' inputs."""
        return watching(self._evaluate, feed, self._watched)

    def noise(self, ours: Sequence[Tensor], exact: Sequence[Tensor], feed: Feed) -> Tensor:
        """That of one batch's outputs, as the task feels it."""
        terms = [ours[0].new_zeros((), dtype=torch.float32)]
        for index, weights in self._weights.items():
            if ours[index].shape != exact[index].shape:
                continue
            error = torch.atleast_1d(ours[index] - exact[index]).nan_to_num(0, 0, 0)
            if (real := real_positions(feed, tuple(error.shape))) is not None:
                error = error[torch.tensor(real)][None]
            axis = column_axis(tuple(error.shape))
            if axis is None or weights.shape != (error.shape[axis],):
                axis, weights = -1, weights.min()
            terms.append((error.movedim(axis, -1) * error.new_tensor(weights)).square().sum())
        if self._focus:
            felt, wanted = (self._focus.felt(y, exact)[0] for y in (ours, exact))
            terms.append((felt - wanted).square().sum() / self._mass)
        return torch.stack(terms).sum()


def watching(
    evaluate: Evaluator, feed: Feed, watched: set[ir.Value]
) -> tuple[list[Tensor], dict[ir.Value, Tensor]]:
    seen: dict[ir.Value, Tensor] = {}
    return evaluate(feed, lambda v, x: seen.update({v: x}) if v in watched else None), seen


class InnerLoss:
    """Holds each layer's input to the teacher's, which tells far more than the outputs alone.

    Equalization and stand-ins rescale channels, so the teacher's are first given the same spread.
    """

    def __init__(self, teacher: Teacher, own: Mapping[ir.Node, Variation], device: str) -> None:
        theirs = {node.name: (operand(node), spread) for node, spread in teacher.spreads.items()}
        self._pairs: dict[ir.Value, tuple[ir.Value, int, Tensor, float]] = {}
        for node, spread in own.items():
            value, wanted = theirs[node.name]
            tiny = 1e-3 * spread.unit, 1e-3 * wanted.unit
            gain = (spread.deviation + tiny[0]) / (wanted.deviation + tiny[1])
            terms = np.array([gain, spread.mean - gain * wanted.mean], np.float32)
            energy = float(np.square(spread.unit).mean() + spread.mean.var())
            self._pairs[operand(node)] = (
                value,
                layer_axis(node),
                torch.tensor(terms).to(device),
                energy,
            )
        self.watched = set(self._pairs)

    def __call__(self, ours: Mapping[ir.Value, Tensor], exact: Mapping[ir.Value, Tensor]) -> Tensor:
        """The mean share of noise."""
        terms = []
        for own, (value, axis, (gain, shift), energy) in self._pairs.items():
            wanted = torch.addcmul(shift, exact[value].movedim(axis, -1), gain).movedim(-1, axis)
            if ours[own].shape == wanted.shape and wanted.numel():
                terms.append(torch.nn.functional.mse_loss(ours[own], wanted) / energy)
        return torch.stack(terms).nan_to_num(0, 0, 0).mean() if terms else torch.zeros(())
