"""How tensors are held in integers, and the kernels that compute on them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    """There is a scale for the tensor, for each index along `axis`, or for each `block` of a row.

    A `dynamic` one is found as the model runs, for each row of channels. A `symmetric` one has its
    zero in the middle.
    """

    bits: int = 8
    axis: int | None = None
    block: int | None = None
    dynamic: bool = False
    symmetric: bool = False


@dataclass(frozen=True)
class Kernel:
    """How a node computes: the formats of its weights, its inputs and its result. None is float."""

    weights: Format | None = None
    inputs: Format | None = None
    result: Format | None = None

    @property
    def dynamic(self) -> bool:
        return bool(self.inputs and self.inputs.dynamic)

    @property
    def bits(self) -> int | None:
        """Those of the inputs, if the plan gives their encodings."""
        return self.inputs.bits if self.inputs and not self.inputs.dynamic else None

    @property
    def name(self) -> str:
        if self.inputs is None:
            return f"float, int{self.weights.bits} weights" if self.weights else "float"
        if self.dynamic:
            narrow = self.weights and self.weights.bits < 8
            return f"dynamic int{self.inputs.bits}" + ", 4-bit weights" * bool(narrow)
        return f"int{self.inputs.bits}" + ("" if self.result else ", float result")


BY_CHANNEL = Format(8, axis=0, symmetric=True)

IN_BLOCKS = Format(4, axis=0, block=32, symmetric=True)
FLOAT = Kernel()
INT8 = Kernel(BY_CHANNEL, Format(8), Format(8))
INT8_TO_FLOAT = Kernel(BY_CHANNEL, Format(8))
INT8_WEIGHTS = Kernel(BY_CHANNEL)
INT16 = Kernel(BY_CHANNEL, Format(16, symmetric=True), Format(16, symmetric=True))
DYNAMIC = Kernel(BY_CHANNEL, Format(8, dynamic=True))
SYMMETRIC_DYNAMIC = Kernel(BY_CHANNEL, Format(8, dynamic=True, symmetric=True))
