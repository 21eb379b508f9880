"""Seeded random networks. Equal axes are common, for they hide a wrong permutation."""

import math
import random
from typing import ClassVar

import torch
from torch import nn
from torch.nn import functional as F

SEEDS = range(40)
SHAPES = [(1, 8, 8, 8), (1, 8, 8, 8), (1, 4, 9, 6), (1, 3, 12, 12), (1, 8, 8), (1, 6, 16)]
ACTIVATIONS = [F.relu, F.relu6, F.silu, F.gelu, F.hardswish, F.leaky_relu, F.elu, F.mish, F.tanh]


class Steps:
    """Each method draws a step for `x`. `others` are the earlier tensors, by index."""

    def __init__(self, draw, x, others):
        self.draw, self.x, self.others = draw, x, others
        self.channels, self.space = x.shape[1], x.ndim - 2

    def each_axis(self, *options):
        return [self.draw.choice(options) for _ in range(self.space)]

    def conv(self, kind="Conv"):
        draw = self.draw
        groups = draw.choice([1, 1, math.gcd(2, self.channels), self.channels])
        width = groups * draw.choice([1, 2]) if groups > 2 else draw.choice([4, 8, 8])
        return getattr(nn, f"{kind}{self.space}d")(
            self.channels, width, self.each_axis(1, 2, 3, 3), self.each_axis(1, 1, 2),
            self.each_axis(0, 1, 1), dilation=self.each_axis(1, 1, 2), groups=groups,
            bias=draw.random() < 0.7,
        )  # fmt: skip

    def pointwise(self):
        return getattr(nn, f"Conv{self.space}d")(self.channels, 8, 1)

    def transposed(self):
        return self.conv("ConvTranspose")

    def linear(self):
        return nn.Linear(self.x.shape[-1], 8)

    def activation(self):
        return self.draw.choice(ACTIVATIONS)

    def norm(self):
        norm = self.draw.choice([
            nn.LayerNorm(self.x.shape[-1]),
            nn.GroupNorm(math.gcd(2, self.channels), self.channels),
            getattr(nn, f"BatchNorm{self.space}d")(self.channels),
        ])  # fmt: skip
        nn.init.uniform_(norm.weight, 0.5, 2)
        nn.init.normal_(norm.bias, std=0.3)
        return norm if self.x.shape[-1] >= 6 else None

    def pool(self):
        kind, size = self.draw.choice(["Max", "Avg"]), self.draw.choice([2, 3])
        pool = getattr(nn, f"{kind}Pool{self.space}d")(
            size, self.draw.choice([1, 2]), self.draw.choice([0, 1])
        )
        pool.ceil_mode, pool.count_include_pad = (self.draw.random() < 0.5 for _ in range(2))
        return pool

    def resize(self):
        size, corners = self.each_axis(4, 5, 8, 12, 16), self.draw.random() < 0.5
        if self.draw.random() < 0.5:
            return nn.Upsample(size)
        return nn.Upsample(size, mode=["linear", "bilinear"][self.space - 1], align_corners=corners)

    def pad(self):
        widths = self.each_axis(0, 1, 2) + self.each_axis(0, 1)
        mode = self.draw.choice(["constant", "reflect", "replicate"])
        return lambda x: F.pad(x, widths, mode)

    def permute(self):
        order = self.draw.sample(range(1, self.x.ndim), self.x.ndim - 1)
        return lambda x: x.permute(0, *order)

    def reshape(self):
        if self.space == 2:
            first = self.draw.choice([1, 2])
            return lambda x: x.flatten(first, first + 1)
        return lambda x: x.reshape(1, x.shape[1], 2, -1)

    def cut(self):
        kept = self.draw.choice([slice(1, None), slice(None, -2), slice(None, None, 2)])
        index = (slice(None),) * self.draw.randrange(1, self.x.ndim) + (kept,)
        return lambda x: x[index]

    def gate(self):
        axis = self.draw.randrange(1, self.x.ndim)
        return lambda x: (parts := x.chunk(2, axis))[0] * parts[1].sigmoid()

    def affine(self):
        axis = self.draw.randrange(1, self.x.ndim)
        shape = (self.x.shape[axis],) + (1,) * (self.x.ndim - axis - 1)
        array = (torch.rand(self.draw.choice([shape, ()])) + 0.5) * self.draw.choice([1, -1])
        op = self.draw.choice([torch.add, torch.sub, torch.mul, torch.div])
        return lambda x: op(x, array)

    def reduce(self):
        axes = self.draw.sample(range(1, self.x.ndim), self.draw.choice([1, 2]))
        op = self.draw.choice([torch.mean, torch.amax])
        return lambda x: x + op(x, axes, keepdim=True)

    def attend(self):
        return lambda x: (x @ x.transpose(-1, -2) / x.shape[-1]).softmax(-1) @ x

    def join(self):
        axis = self.draw.randrange(1, self.x.ndim)
        alike = [i for i, other in enumerate(self.others) if other.shape == self.x.shape]
        ops = [torch.add, torch.sub, torch.mul, torch.maximum, lambda *xs: torch.cat(xs, axis)]
        return self.draw.choice(ops), self.draw.choice(alike)


KINDS = [name for name in vars(Steps) if not name.startswith(("_", "each"))]
KINDS += ["conv", "conv", "activation", "activation", "join", "join"]


class RandomNetwork(nn.Module):
    def __init__(self, seed, length=7):
        super().__init__()
        draw = random.Random(seed)
        torch.manual_seed(seed)
        self.shape, self.layers, self.steps, self.kinds = (
            draw.choice(SHAPES),
            nn.ModuleList(),
            [],
            [],
        )
        values = [torch.randn(self.shape)]
        while len(self.steps) < length:
            kind = draw.choice(KINDS if self.steps else ["conv", "linear"])
            made = getattr(Steps(draw, values[-1], values), kind)()
            step, *others = made if isinstance(made, tuple) else (made,)
            if isinstance(step, nn.Module):
                step.eval()
            try:
                y = step(values[-1], *(values[i] for i in others)).detach()
            except RuntimeError, TypeError:  # the step does not fit this shape
                continue
            if min(y.shape[1:]) > 1 and y.numel() < 4096 and y.std() > 0.02:
                values.append(y)
                self.steps.append((step, others))
                self.kinds.append(kind)
                self.layers.extend([step] if isinstance(step, nn.Module) else [])
        self.eval()

    def forward(self, x):
        values = [x]
        for step, others in self.steps:
            values.append(step(values[-1], *(values[i] for i in others)))
        return values[-1]


class RaggedNetwork(nn.Module):
    """A stack over a signal of any length, with gates and offsets that broadcast in each way."""

    def __init__(self, seed, width=8):
        super().__init__()
        draw = random.Random(seed)
        torch.manual_seed(seed)
        self.kinds = [draw.choice(list(self.JOINS)) for _ in range(4)]
        self.activations = [draw.choice([F.relu, F.silu, lambda x: x]) for _ in self.kinds]
        sizes = [draw.choice([1, 3]) for _ in range(5)]
        self.layers = nn.ModuleList(nn.Conv1d(width, width, k, padding=k // 2) for k in sizes)
        for layer in self.layers:  # uneven channels, so that equalization has work to do
            layer.weight.data *= torch.randn(width, 1, 1).exp()
        self.eval()

    JOINS: ClassVar = {
        "mask": lambda y, x, mask: y * mask,
        "mask first": lambda y, x, mask: mask * y,
        "gate": lambda y, x, mask: y * y.mean(2, keepdim=True).sigmoid(),
        "gate first": lambda y, x, mask: x.mean(2, keepdim=True) * y,
        "outer": lambda y, x, mask: y.mean(2, keepdim=True) * mask,
        "offset": lambda y, x, mask: y + x.mean(1, keepdim=True),
        "residual": lambda y, x, mask: y + x,
    }

    def forward(self, x, mask):
        for layer, kind, activation in zip(self.layers, self.kinds, self.activations, strict=False):
            x = self.JOINS[kind](activation(layer(x)), x, mask)
        return self.layers[-1](x)
