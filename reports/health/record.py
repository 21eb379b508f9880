"""What an inspection finds. Plain data; docs/inspect.md describes each field."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "not finite",
    "dead channels",
    "saturated",
    "vanishing gradient",
    "variance drift",
    "mean drift",
    "softmax twice",
    "stacked linear",
    "outlier channels",
    "hard for int8",
]


@dataclass(frozen=True)
class LayerHealth:
    """A figure that does not apply to the layer, or is not finite, is None."""

    name: str
    tensor: str
    op: str
    is_activation: bool
    is_output: bool
    finite: bool = True
    channels: int | None = None
    dead_channels: tuple[int, ...] = ()
    outlier_channels: tuple[int, ...] = ()
    outlier_ratio: float | None = None
    saturated: float | None = None
    sparsity: float | None = None
    mean: float | None = None
    variance: float | None = None
    mean_drift: float | None = None
    variance_drift: float | None = None
    mean_slope: float | None = None
    gradient: float | None = None
    int8_sqnr: float | None = None


@dataclass(frozen=True)
class Symptom:
    """One that is no `alarm` is only worth knowing: it is probably meant, or not yet certain."""

    kind: Kind
    layer: str
    message: str
    remedy: str
    alarm: bool = True
