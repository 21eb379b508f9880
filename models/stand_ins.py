"""The nearest that one activation comes to another, with scales and shifts around it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import least_squares
from torch import Tensor

Curve = Callable[[Tensor], Tensor]

# Inputs are mostly of about this size, but the fit must hold for rare ones up to the reach.
SPREAD, REACH = 2.5, 24.0


class StandIn(NamedTuple):
    """`f(x) ≈ gain · name(slope · x + bias) + shift`, with a positive gain and slope."""

    name: str
    slope: float = 1.0
    bias: float = 0.0
    gain: float = 1.0
    shift: float = 0.0

    def around(self, curve: Curve) -> Curve:
        return lambda x: self.gain * curve(self.slope * x + self.bias) + self.shift


def fit_stand_in(
    function: Curve, name: str, curve: Curve, before: bool = True, shifted: bool = True
) -> StandIn:
    """The slope and bias are free if a layer comes `before`, and the shift if `shifted`."""
    x = torch.linspace(-REACH, REACH, 385, dtype=torch.float64, device="cpu")
    wanted = function(x)
    weights = (wanted.isfinite() / (1 + (x / SPREAD) ** 2)).sqrt()

    def stand_in(free: np.ndarray) -> StandIn:
        slope, bias, gain, shift = (free * [before, before, 1, shifted]).clip(-20, 20)
        return StandIn(name, *map(float, (np.exp(slope), bias, np.exp(gain), shift)))

    def errors(free: np.ndarray) -> np.ndarray:
        return ((stand_in(free).around(curve)(x) - wanted).nan_to_num(0, 0, 0) * weights).numpy()

    return stand_in(least_squares(errors, np.zeros(4), max_nfev=40).x)
