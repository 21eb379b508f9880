"""Small networks, quantised and run on a target's own runtime without the report."""

import numpy as np
import torch
from small_networks import pipeline_of, plan_at
from torch import nn

from edge8.exporters.runtimes.open import open_file
from edge8.exporters.targets.catalogue import find_target
from edge8.exporters.write import write_file


class Case:
    """A module and its samples, by input name. It is calibrated once, for every target."""

    def __init__(self, module, **data):
        self.module, self.data = module.eval(), data
        self.pipeline = pipeline_of(self.module, data)

    def write(self, name, folder, position=-1):
        self.plan = plan_at(self.pipeline, target := find_target(name), position)
        write_file(self.plan, path := folder / f"{name}{target.suffix}")
        return path

    def expected(self, feed):
        with torch.no_grad():
            return self.module(*map(torch.from_numpy, feed.values())).numpy()

    def sqnr(self, path, count=8):
        feed = {name: x[:count] for name, x in self.data.items()}
        return sqnr(self.expected(feed), open_file(path).run(feed)[0])


def sqnr(expected, found, axis=None):
    noise = np.square(expected - found).sum(axis) + 1e-30
    return 10 * np.log10(np.square(expected).sum(axis) / noise)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def sentences():
    random = np.random.default_rng(0)
    mask = np.arange(12) < random.integers(1, 13, (40, 1))
    return {"ids": random.integers(0, 100, (40, 12)), "mask": mask.astype(np.int64)}


class SpatialGate(nn.Module):
    def forward(self, x):
        return x * x.mean(1, keepdim=True).sigmoid()


class Maxout(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 64), nn.Linear(32, 8)

    def forward(self, x):
        h = self.first(x)
        largest = h.unflatten(-1, (32, 2)).amax(-1) + torch.maximum(*h.chunk(2, -1))
        return self.second(largest).softmax(-1)


class Encoder(nn.Module):
    """An embedding, one masked attention, and the unit vector of the unmasked tokens' mean."""

    def __init__(self, masking):
        super().__init__()
        self.masking, self.table = masking, nn.Embedding(100, 32)
        self.first, self.last = nn.LayerNorm(32), nn.RMSNorm(32)
        self.heads, self.merge = nn.Linear(32, 96), nn.Linear(32, 32)

    def masked(self, scores, mask):
        if self.masking == "mask by filling":
            return scores.masked_fill(mask == 0, -torch.inf)
        if self.masking == "mask by comparison":
            return scores + (mask < 1).float() * -1e4
        if self.masking == "mask by product":
            return scores + (1 - mask.float()) * -1e4
        return scores + torch.where(mask.bool(), 0.0, -3e38)

    def forward(self, ids, mask):
        x = self.first(self.table(ids))
        q, k, v = self.heads(x).reshape(-1, 12, 3, 2, 16).permute(2, 0, 3, 1, 4)
        attention = self.masked(q @ k.mT / 4, mask[:, None, None]).softmax(-1)
        x = self.last(x + self.merge((attention @ v).transpose(1, 2).flatten(2)))
        kept = mask[..., None].float()
        return nn.functional.normalize((x * kept).sum(1) / kept.sum(1))
