"""Whether a device computes what this machine does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge8.exporters.boundary import Array, Feed
from edge8.exporters.runtimes.runner import Runner
from edge8.exporters.runtimes.session import Settings
from edge8.reports.metrics.intervals import decibels
from edge8.reports.profiling.device import Device

CHECKED_SAMPLES = 4
# Kernels round in ways of their own, so a device may have this many dB more noise than the host.
LEEWAY = 3.0
# Above this, the order of float additions is the only noise.
FLOAT_SQNR = 60.0


@dataclass(frozen=True)
class DeviceOutputs:
    """The worst output's SQNR against the float model, there and here, on the same samples."""

    samples: int
    identical: bool
    sqnr: float
    host_sqnr: float

    @property
    def match(self) -> bool:
        return self.sqnr >= min(self.host_sqnr - LEEWAY, FLOAT_SQNR)


def check_outputs(
    device: Device,
    settings: Settings,
    deployed: Path,
    runner: Runner,
    reference: Runner,
    feeds: Sequence[Feed],
) -> DeviceOutputs | None:
    """`deployed` is the runner's file, or its compiled form."""
    stored = [runner.stored_inputs(feed) for feed in feeds]
    if (results := device.outputs(deployed, stored, settings)) is None:
        return None
    there = [runner.decoded(result) for result in results]
    here = [runner.decoded(runner.session.bind(inputs)()) for inputs in stored]
    expected = [reference.run(feed) for feed in feeds]
    identical = all(
        all(map(np.array_equal, *pair, strict=True)) for pair in zip(there, here, strict=True)
    )
    return DeviceOutputs(len(feeds), identical, _sqnr(expected, there), _sqnr(expected, here))


def _sqnr(expected: Sequence[Sequence[Array]], found: Sequence[Sequence[Array]]) -> float:
    def energies(y: Array, z: Array) -> tuple[float, float]:
        y, z = (np.ravel(x).astype(float) for x in (y, z))
        y, z = y[: z.size], z[: y.size]  # a fixed batch is filled with repeats
        known = np.isfinite(y)
        errors = np.nan_to_num(y[known] - z[known], nan=math.inf).clip(-1e30, 1e30)
        return float(y[known] @ y[known]), float(errors @ errors)

    totals = np.sum(
        [[*map(energies, *pair, strict=True)] for pair in zip(expected, found, strict=True)], 0
    )
    return min(decibels(*pair) for pair in totals)
