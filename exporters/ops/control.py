"""Ops that give sizes or random numbers. ONNX Runtime evaluates most."""

import torch
from torch import Tensor

from edge8.exporters.ops.entry import Op, Trait

RANDOM = "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"


def shape(x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    return x.new_tensor(x.shape[start:end], dtype=torch.int64)


OPS = {
    **dict.fromkeys(RANDOM.split(), Op(traits=Trait.RANDOM)),
    "ConstantOfShape": Op(traits=Trait.EXPANDS | Trait.BROADCASTS),
    "Shape": Op(shape, traits=Trait.SIZES | Trait.INDIFFERENT, data=0),
    "Size": Op(traits=Trait.SIZES | Trait.INDIFFERENT),
}
