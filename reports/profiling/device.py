"""A place where files are profiled, and this machine as one."""

from abc import ABC, abstractmethod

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


class ThisMachine(Device):
    address = "local"

    def check(self) -> None:
        """It is always there."""

    def profile(self, items: list[Item], settings: Settings) -> Profile:
        return Profile.of(self.address, run_here("whole_profile", items, settings))
