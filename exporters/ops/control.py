"""Ops that give sizes or random numbers. ONNX Runtime evaluates most."""

import torch
from torch import Tensor

from edge8.exporters.ops.entry import Op, Trait
from edge8.exporters.ops.versions import RANDOM_OPS
from edge8.exporters.tflite import unsized


def shape(x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    return x.new_tensor(x.shape[start:end], dtype=torch.int64)


OPS = {
    **dict.fromkeys(RANDOM_OPS, Op(traits=Trait.RANDOM)),
    "ConstantOfShape": Op(traits=Trait.EXPANDS | Trait.BROADCASTS, unsized=unsized.filled),
    "Range": Op(unsized=unsized.count),
    "Shape": Op(shape, traits=Trait.SIZES | Trait.INDIFFERENT, data=0, unsized=unsized.shape),
    "Size": Op(traits=Trait.SIZES | Trait.INDIFFERENT),
}
