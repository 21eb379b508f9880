"""What a layer's weights meet: the covariance of its input, weighted by where it matters."""

import itertools
import math

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional as F

from edge8.calibration.statistics.probe import rows
from edge8.exporters.boundary import Array
from edge8.exporters.graph.nodes import attributes, parameter
from edge8.exporters.tflite.windows import torch_pads

# Columns further apart than this are taken as independent, which keeps the cost linear.
WIDEST_BLOCK = 768
# A covariance from fewer rows than this for each column gains little over plain rounding.
ROWS_FOR_EACH_COLUMN = 5
# For each batch. A depthwise layer's rows are long, and each tells of few columns at a time.
FEWEST_ROWS, FEWEST_GROUPED_ROWS = 32, 8
# Rows are gathered until there are this many, to multiply or to hold out.
MOST_ROWS = 256
GOLDEN_RATIO = 0.6180339887  # steps of it spread the draws of successive batches evenly

Rows = list[tuple[Array, Array]]  # patches, and their weights


class Moments:
    """All results have a leading axis for the groups of a convolution.

    Unless `correlated`, only the mean and variance are found, which is far quicker.
    """

    def __init__(self, node: ir.Node, batches: int, correlated: bool = True) -> None:
        self._node, shape = node, parameter(node, 1).shape
        self._groups = attributes(node).get("group", 1)
        self._taps, channels = math.prod(shape[2:]), shape[1]
        count = min(math.ceil(self._taps * channels / WIDEST_BLOCK), channels)
        edges = [self._taps * (channels * i // count) for i in range(count + 1)]
        self.blocks = [slice(*pair) for pair in itertools.pairwise(edges) if correlated]
        fewest = FEWEST_ROWS if self._groups == 1 else FEWEST_GROUPED_ROWS
        self._wanted = max(
            math.ceil(ROWS_FOR_EACH_COLUMN * edges[1] * correlated / batches), fewest
        )
        self._most = MOST_ROWS if self._groups == 1 else min(4 * edges[1], MOST_ROWS)
        self._products: list[Array] = []
        self._pending: Rows = []
        self._held: Rows = []
        self._origin: Array | None = None
        self._sums = np.zeros((2, self._groups * self._taps * channels))  # of values and squares
        self._weight = self._phase = 0.0
        self.count = 0

    def add(self, x: Tensor, energy: Array, mean_energy: float, held_out: bool) -> None:
        """`energy` is the squared gradient at each position of the output.

        `mean_energy` is that of the gradients' sum over all positions.
        """
        weights = energy.astype(float)
        if not (total := weights.sum()) > 0:
            return
        chosen = np.flatnonzero(weights)
        if len(chosen) > self._wanted:  # draw positions in proportion to their weight
            self._phase = (self._phase + GOLDEN_RATIO) % 1
            marks = (np.arange(self._wanted) + self._phase) * (total / self._wanted)
            chosen = weights.cumsum()[:-1].searchsorted(marks)
            weights = np.full(self._wanted, total / self._wanted)
        else:
            weights = weights[chosen]
        # An error in the mean patch moves every position alike, and pooling does not shrink it.
        patches = patches_at(self._node, x, np.append(chosen, 0)).cpu().numpy()
        patches[-1] = (weights / total).astype(np.float32) @ patches[:-1]
        shares = np.append(weights, mean_energy).astype(np.float32)
        if held_out and self.blocks and sum(len(w) for _, w in self._held) < self._most:
            stride = math.ceil(4 * len(weights) / self._most)
            shares[:-1] *= stride
            kept = slice(len(weights) % stride, None, stride)
            self._held.append((patches[kept].copy(), shares[kept]))
            return
        self._pending.append((patches, shares))
        if not self.blocks or sum(len(w) for _, w in self._pending) >= self._most:
            self._flush()

    def _flush(self) -> None:
        if not self._pending:
            return
        patches, weights = _joined(self._pending)
        if self._origin is None:  # about the first mean, so that float32 keeps small variances
            self._origin = weights @ patches / weights.sum()
        patches -= self._origin
        self._sums[0] += weights @ patches
        self._weight += float(weights.sum())
        self.count += len(weights)
        patches *= np.sqrt(weights)[:, None]
        self._sums[1] += np.einsum("rc,rc->c", patches, patches)
        by_group = patches.reshape(len(patches), self._taps, self._groups, -1).transpose(2, 0, 1, 3)
        for i, block in enumerate(self.blocks):
            part = by_group[..., block.start // self._taps : block.stop // self._taps]
            part = np.ascontiguousarray(part).reshape(self._groups, len(patches), -1)
            if i < len(self._products):
                self._products[i] += part.mT @ part
            else:
                self._products.append(part.mT @ part)

    def _by_column(self, patches: Array) -> Array:
        """As [group, column, row], with the columns in the weights' order: channels, then taps."""
        by_tap = patches.reshape(len(patches), self._taps, -1)
        return by_tap.T.reshape(self._groups, -1, len(patches))

    def finish(self) -> None:
        """Turn the sums into `mean`, `variance`, `covariances` and `held`."""
        if not self.count and not self._pending:
            self._pending, self._held = self._held, []
        self._flush()
        if self._origin is None:
            return
        offset, squares = self._sums / self._weight
        mean = (offset + self._origin).astype(np.float32)
        columns = self._by_column(np.array([offset, mean, squares - offset**2], np.float32))
        offsets = columns[..., 0]
        self.mean = columns[..., 1]
        self.variance = columns[..., 2].clip(0)
        self.covariances = []
        for block in self.blocks:
            product, centre = self._products.pop(0), offsets[:, block]
            by_tap = product.reshape(self._groups, *2 * (self._taps, centre.shape[1] // self._taps))
            product = by_tap.transpose(0, 2, 1, 4, 3).reshape(product.shape)
            product /= self._weight
            product -= centre[:, :, None] * centre[:, None]
            self.covariances.append(torch.from_numpy(product))
        self.held: Tensor | None = None
        if self._held:
            patches, weights = _joined(self._held)
            spread = (patches - mean) * np.sqrt(weights)[:, None]
            self.held = torch.from_numpy(self._by_column(spread))


def patches_at(layer: ir.Node, x: Tensor, positions: Array) -> Tensor:
    """What the kernel covers at these positions of the output: taps, then channels."""
    settings, kernel = attributes(layer), parameter(layer, 1).shape[2:]
    if not kernel:
        return rows(x, -1).index_select(0, torch.from_numpy(positions).to(x.device))
    if any(pads := settings["pads"]):
        x = F.pad(x, torch_pads(pads))
    sizes, strides = x.shape[2:], settings["strides"]
    taps = np.indices(kernel).reshape(len(sizes), -1).T * settings["dilations"]
    result = (sizes - taps[-1] - 1) // strides + 1
    batch, *corner = np.unravel_index(positions, (len(x), *result))
    starts = np.ravel_multi_index((batch, *(np.transpose(corner) * strides).T), (len(x), *sizes))
    index = (starts[:, None] + np.ravel_multi_index(taps.T, sizes)).ravel()
    patches = rows(x, 1).index_select(0, torch.from_numpy(index).to(x.device))
    return patches.reshape(len(positions), -1)


def _joined(gathered: Rows) -> tuple[Array, Array]:
    """Empties the list."""
    patches, weights = (np.concatenate(parts) for parts in zip(*gathered, strict=True))
    gathered.clear()
    return patches, weights
