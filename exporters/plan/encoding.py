"""How real numbers are held as integer codes."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from edge8.exporters.boundary import Array

# Runtimes multiply two or three scales in float32, so none may come near underflow.
SMALLEST_SCALE = 1e-12


@dataclass(frozen=True)
class Encoding:
    """`real = scale * (code - zero_point)`, with signed codes. 16 bits have zero point 0."""

    scale: float
    zero_point: int = 0
    bits: int = 8

    def __post_init__(self) -> None:
        object.__setattr__(self, "zero_point", int(self.zero_point))
        object.__setattr__(self, "scale", float(np.float32(max(self.scale, SMALLEST_SCALE))))

    @classmethod
    def covering(cls, low: float, high: float, bits: int = 8) -> Self:
        """The finest encoding that holds `low`, `high` and an exact zero."""
        low, high = min(low, 0.0), max(high, 0.0)
        if low == high:
            high = 1.0
        if bits == 16:
            return cls(max(-low, high) / 32767, 0, 16)
        below = min(max(round(-255 * low / (high - low)), low < 0), 255 - (high > 0))
        return cls(max(-low / max(below, 1), high / max(255 - below, 1)), below - 128)

    @classmethod
    def of_constant(cls, values: Any, bits: int = 8) -> Self:
        return cls.covering(float(np.min(values)), float(np.max(values)), bits)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"int{self.bits}")

    @property
    def reach(self) -> tuple[int, int]:
        """How many steps from zero the lowest and the highest code lie."""
        half = 1 << (self.bits - 1)
        return -half - self.zero_point, half - 1 - self.zero_point

    @property
    def low(self) -> float:
        return self.scale * self.reach[0]

    @property
    def high(self) -> float:
        return self.scale * self.reach[1]

    @property
    def levels(self) -> Array:
        """The real value of every code, in order."""
        return self.low + self.scale * np.arange(2**self.bits)

    def within(self, low: float, high: float) -> bool:
        """Whether saturating to this encoding also clips to `low` and `high`."""
        slack = 1e-3 * self.scale
        return self.low >= low - slack and self.high <= high + slack

    def times(self, factor: float) -> Self:
        """The encoding under which the same codes mean `factor` times as much."""
        assert 0 < factor < math.inf
        return type(self)(self.scale * factor, self.zero_point, self.bits)

    def encode(self, values: Any) -> Array:
        limits = np.iinfo(self.dtype)
        codes = np.rint(np.asarray(values, np.float64) / self.scale) + self.zero_point
        return np.asarray(np.clip(codes, limits.min, limits.max), self.dtype)

    def round(self, values: Any) -> Array:
        return (self.encode(values).astype(np.float64) - self.zero_point) * self.scale


# Under these, a code is its own value.
CODES, WHOLE_NUMBERS = Encoding(1.0), Encoding(1.0, bits=16)


def in_16_bits(encoding: Encoding) -> Encoding:
    """One that holds every value of an int8 encoding exactly."""
    return encoding if encoding.bits == 16 else Encoding(encoding.scale / 128, 0, 16)
