"""Where the files will run, and their time there."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from edge8.exporters.boundary import Feed
from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes import vela
from edge8.exporters.runtimes.ort_session import HEXAGON
from edge8.exporters.runtimes.session import Settings
from edge8.exporters.targets.target import Board, Runtime, Target
from edge8.output import PathLike
from edge8.reports.candidate import Written
from edge8.reports.profiling.device import Device
from edge8.reports.profiling.devices import find_device, profile_files
from edge8.reports.profiling.results import Profile

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hardware:
    """Where the files will run.

    `macs` and `memory_mode` describe an Ethos-U. `on` is "ssh://HOST" or "adb[://SERIAL]", a
    device to time the files on; the rest are as in `edge8.profile`.
    """

    macs: int | None = None
    memory_mode: str | None = None
    on: str | None = None
    python: str | None = None
    benchmark_model: PathLike | None = None
    delegate: PathLike | None = None

    def check(self, targets: list[Target]) -> None:
        """The cheap checks, before long work."""
        for target in targets:
            target.require()
        compiled = [target for target in targets if target.npu]
        if not compiled and (self.macs is not None or self.memory_mode):
            raise Edge8Error(
                "--macs and --memory-mode describe an Ethos-U. Add such a --target, or drop them."
            )
        for target in compiled:
            vela.configuration(target, Board(self.macs, self.memory_mode))
        device = self._device()
        if self.delegate and not self.on:
            raise Edge8Error("--delegate names a library on a device. Add --on, or drop it.")
        if self.on:
            reasons = [self._obstacle(target, device) for target in targets]
            if all(reasons):
                raise Edge8Error(f"--on has nothing to time: {reasons[0]}.")
            device.check()

    def timed(self, file: Written, float_file: Path, feed: Feed) -> Written:
        """The file with the device's figures, or with a note on why it has none."""
        if not (self.on and (target := file.target)):
            return file
        if (reason := self._obstacle(target, self._device())) is None:
            try:
                return replace(file, device=self._profile(target, file, float_file, feed))
            except Edge8Error as fault:
                reason = str(fault).replace(str(file.path), file.path.name).rstrip(".")
        note = f"{file.path.name} was not timed on {self.on}: {reason}."
        log.warning(note)
        return replace(file, notes=(note,))

    def _profile(self, target: Target, file: Written, float_file: Path, feed: Feed) -> Profile:
        device = self._device()
        library = str(self.delegate) if self.delegate and target.suffix == ".tflite" else None
        provider = HEXAGON if target.runtime == Runtime.QNN else None
        settings = Settings(provider=provider, delegate=library)
        if file.vela:
            return profile_files([file.vela.compiled], device, settings)
        if float_file.suffix in device.suffixes and not provider:
            try:
                return profile_files([float_file, file.path], device, settings, feed)
            except Edge8Error:  # many boards have no ONNX Runtime
                log.debug("the float model did not run on %s", self.on, exc_info=True)
        return profile_files([file.path], device, settings, feed)

    def _device(self) -> Device:
        tool = Path(self.benchmark_model) if self.benchmark_model else None
        return find_device(self.on, self.python, tool)

    def _obstacle(self, target: Target, device: Device) -> str | None:
        if target.runtime == Runtime.MICRO:
            return f"{target.name} runs in firmware, which edge8 cannot reach. Time it there"
        if target.npu and not self.delegate:
            return f"{target.name} needs the board's Ethos-U delegate. Give --delegate LIB"
        if target.suffix not in device.suffixes:
            return f"{device.address} runs no {target.suffix} file. Choose another target"
        return None
