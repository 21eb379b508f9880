"""A place where files are profiled, and this machine as one."""

import base64
import io
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edge8.exporters.boundary import Array
from edge8.exporters.errors import blamed_on
from edge8.exporters.runtimes.session import Settings
from edge8.reports.profiling.bundle import run_here
from edge8.reports.profiling.item import Item
from edge8.reports.profiling.results import Profile


class Device(ABC):
    address: str
    suffixes: tuple[str, ...] = (".onnx", ".tflite")

    @abstractmethod
    def check(self) -> None:
        """Raise if the device cannot be reached. Cheap, so call it before long work."""

    @abstractmethod
    def profile(self, items: list[Item], settings: Settings) -> Profile: ...

    def outputs(
        self, path: Path, inputs: Sequence[Sequence[Array]], settings: Settings
    ) -> list[list[Array]] | None:
        """The file's outputs for each set of inputs, if the device can return them."""
        return None


class ScriptedDevice(Device):
    """One that has Python, and so can run the script."""

    @abstractmethod
    def ask(self, task: str, items: list[Item], settings: Settings) -> Any: ...

    def profile(self, items: list[Item], settings: Settings) -> Profile:
        answer = self.ask("whole_profile", items, settings)
        with blamed_on(self.address, "its answer cannot be read"):
            return Profile.of(self.address, answer)

    def outputs(
        self, path: Path, inputs: Sequence[Sequence[Array]], settings: Settings
    ) -> list[list[Array]]:
        with tempfile.TemporaryDirectory(prefix="edge8-") as folder:
            items = [Item(path.name, str(path), f"{folder}/{i}.npz") for i in range(len(inputs))]
            for item, arrays in zip(items, inputs, strict=True):
                np.savez(str(item.inputs), *arrays)
            answers = self.ask("outputs", items, settings)
        with blamed_on(self.address, "its answer cannot be read"):
            return [[*np.load(io.BytesIO(base64.b64decode(text))).values()] for text in answers]


class ThisMachine(ScriptedDevice):
    address = "local"

    def check(self) -> None:
        """It is always there."""

    def ask(self, task: str, items: list[Item], settings: Settings) -> Any:
        return run_here(task, items, settings)
