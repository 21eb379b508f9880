"""Networks that meet each limit of CMSIS-NN, and networks whose arenas have been measured."""

from dataclasses import replace

import torch
from layer_zoo import Program, resized
from small_networks import normal, pipeline_of, seeded
from torch import nn
from torch.nn import functional as F

from edge8.calibration.precision.cost_model import CostModel
from edge8.calibration.precision.frontier import Chooser
from edge8.exporters.plan.rewrites.finish import finish
from edge8.exporters.targets.micro import MICRO
from edge8.exporters.write import write_file


def of_ones(layer):
    nn.init.ones_(layer.weight)
    return layer


def chain(*layers):
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))


# By detour: the network, the shape of a sample, and the bits that it runs in.
LIMIT_CASES = {
    "as a convolution": (lambda: nn.Linear(16, 8), (16,), 16),
    "group by group": (lambda: nn.Conv2d(8, 8, 3, groups=2), (8, 6, 6), 16),
    "fitted": (lambda: nn.Conv1d(8, 8, 3, 2), (8, 40), 8),
    "in pairs": (lambda: of_ones(nn.Conv2d(64, 4, 3)), (64, 5, 5), 16),
    "in halves": (lambda: nn.Conv1d(1, 2, 3), (1, 33_000), 8),
    "longer kernel": (lambda: nn.ConvTranspose2d(4, 4, 1, 2), (4, 5, 5), 8),
    "one axis first": (lambda: chain(nn.Conv2d(2, 12, 1), nn.PixelShuffle(2)), (2, 6, 6), 8),
    "as a stack": (lambda: Program(lambda x: x[0].T.flatten()[None]), (3, 9400), 8),
    "axis by axis": (lambda: Program(lambda x: F.pad(x, (1,) * 8)), (2, 3, 4, 5), 8),
    "as products": (lambda: Program(resized("bilinear", scale_factor=2)), (3, 5, 5), 16),
    "flat": (lambda: Program(lambda x: torch.maximum(x, x[:, :1])), (4, 6), 8),
    "equal batches": (lambda: Program(lambda x: x @ x[:, :1]), (3, 4, 4), 8),
}
NETWORKS = {
    "dense": (lambda: chain(nn.Linear(32, 64), nn.Linear(64, 8)), (32,)),
    "deep": (lambda: chain(nn.Conv2d(256, 32, 3, 1, 1), nn.Conv2d(32, 8, 1)), (256, 4, 4)),
    "depthwise": (
        lambda: chain(nn.Conv2d(4, 32, 1), nn.Conv2d(32, 32, 5, 1, 2, groups=32)),
        (4, 8, 8),
    ),
    "one row": (lambda: chain(nn.Conv1d(8, 16, 5, 1, 2), nn.AvgPool1d(2)), (8, 64)),
    "transposed": (
        lambda: chain(nn.ConvTranspose2d(24, 8, 3, 2), nn.ConvTranspose2d(8, 4, 2, 2)),
        (24, 4, 4),
    ),
    "attention": (lambda: Program(lambda x: (x @ x.mT).softmax(-1) @ x), (12, 16)),
}


def written(build, shape, bits, path, **changes):
    """The module, its samples, and its file with every node in so many bits."""
    module, x = seeded(build), normal(8, *shape)
    pipeline = pipeline_of(module, x)
    wide = [*pipeline.statistics.model.graph] if bits == 16 else []
    chooser = Chooser(
        CostModel(pipeline.statistics, MICRO), wide, True, pipeline.narrow_ports(MICRO)
    )
    plan = finish(pipeline.draft(MICRO, chooser.assign(1e9)), pipeline.example)
    write_file(replace(plan, target=replace(MICRO, **changes)), path)
    return module, x, path
