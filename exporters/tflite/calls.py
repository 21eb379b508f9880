"""An operator with its operands, as it is about to be written or as it is read from a file."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from edge8.exporters.boundary import Array


@dataclass(frozen=True, eq=False)
class FileTensor:
    """`scales` counts its scales. Only a constant has `data`, which is a flat array of bytes."""

    type: str
    shape: tuple[int, ...]
    scales: int = 0
    data: Array | None = None
    index: int = -1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * np.dtype(self.type).itemsize

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True, eq=False)
class FileOp:
    """`op` is a builtin's name or a custom op's code; `name` is that of its first output."""

    name: str
    op: str
    inputs: tuple[FileTensor, ...]
    outputs: tuple[FileTensor, ...]
    options: Any = None

    @property
    def type(self) -> str:
        return self.outputs[0].type
