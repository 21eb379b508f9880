"""What the sessions of all runtimes share. Runs on devices too."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from edge8.exporters.runtimes.placement import PlacedOp

MIN_REPEATS, MAX_REPEATS = 3, 30
# The guess at a dynamic axis of an image, and of anything else.
IMAGE_SIDE, LENGTH = 224, 128

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    """`provider` applies to .onnx files and `delegate` to .tflite ones; `options` go to either."""

    threads: int = 1
    seconds: float = 5.0
    provider: str | None = None
    delegate: str | None = None
    options: dict[str, str] = field(default_factory=dict)
    dynamic_size: int | None = None


@dataclass(frozen=True)
class KernelTime:
    """Milliseconds in one kernel. `name` is empty where a delegate does not tell the layer."""

    name: str
    op: str
    ms: float
    delegated: bool


class Session(ABC):
    """A file on its runtime. It takes and gives arrays as the file stores them, in its order."""

    runtime: str  # its name and version
    inputs: list[tuple[list[int | None], Any]]  # each shape, with None if dynamic, and type
    accelerator: str | None = None
    random = False  # whether it has random ops
    emulated = False  # whether it is far slower than the device that it stands for

    @abstractmethod
    def bind(self, arrays: Sequence[Any]) -> Callable[[], list[Any]]:
        """A call that runs the file on these inputs."""

    @abstractmethod
    def placement(self) -> list[PlacedOp]: ...

    def rewind(self) -> None:  # noqa: B027
        """Start the random ops' draws again."""

    def kernel_times(self, seconds: float) -> list[KernelTime]:
        """On the inputs that were bound last; nothing if the runtime has no profiler."""
        return []


def made_up_inputs(inputs: Sequence[tuple[Any, Any]], dynamic_size: int | None = None) -> list[Any]:
    """For each shape and type: noise, or ones for indices and masks."""
    random, arrays = np.random.default_rng(0), []
    for shape, kind in inputs:
        size = dynamic_size or (IMAGE_SIDE if len(shape) == 4 else LENGTH)
        sizes = [(size if axis else 1) if n is None else n for axis, n in enumerate(shape)]
        dtype = np.dtype(kind)
        array: Any = random.random(sizes)
        if dtype.kind in "iu" and dtype.itemsize <= 2:
            array = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, sizes)
        elif dtype.kind != "f":
            array = np.ones(sizes)
        arrays.append(np.asarray(array, dtype))
    return arrays


def repeat(call: Callable[[], T], seconds: float) -> list[T]:
    """The results of enough calls for a median, as far as `seconds` allow."""
    end = time.perf_counter() + seconds
    results = [call() for _ in range(MIN_REPEATS)]
    while len(results) < MAX_REPEATS and time.perf_counter() < end:
        results.append(call())
    return results


def milliseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)
